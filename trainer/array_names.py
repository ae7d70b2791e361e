"""The names under which a training state is stored. They belong to the checkpoint format and must not change.

An array is `weights:PARAM`, or `optimizer:SLOT` or `optimizer:SLOT:PARAM`. PARAM is a name in the parameter
table, as in `layers.mlp.up_proj.weight`. With LoRA, it is one in the adapter's table. `_slots` spells out
each optimizer's SLOTs.
"""

from dataclasses import replace
from typing import Any

import jax
import optax

from graft.models.decoder import StoredDecoder
from graft.models.lora_table import LoraTable
from graft.models.params import param_table
from graft.trainer.train_step import TrainState
from graft.weights.training.manifest import OPTIMIZER, WEIGHTS, TensorNames


def to_arrays(state: TrainState) -> dict[str, Any]:
    """Returns the state's arrays by their stored names."""
    arrays = {f"{WEIGHTS}:{param}": array for param, array in state.params.items()}
    for slot, value in _slots(state.opt_state).items():
        if isinstance(value, dict):
            used = {param: array for param, array in value.items() if not isinstance(array, optax.MaskedNode)}
            arrays |= {f"{OPTIMIZER}:{slot}:{param}": array for param, array in used.items()}
        else:
            arrays[f"{OPTIMIZER}:{slot}"] = value
    assert len(arrays) == len(jax.tree.leaves(state)), "a part of the optimizer's state has no stored name"
    return arrays


def from_arrays(arrays: dict[str, Any], like: TrainState) -> TrainState:
    """Builds a state of the same structure as `like` from arrays by their stored names."""
    leaves, structure = jax.tree.flatten(like)
    positions = to_arrays(jax.tree.unflatten(structure, range(len(leaves))))
    return jax.tree.unflatten(structure, [arrays[name] for name in sorted(positions, key=positions.__getitem__)])


def tensor_names(state: TrainState, decoder: StoredDecoder, lora: LoraTable | None = None) -> dict[str, TensorNames]:
    """Returns, for each array, the names that it has in safetensors, with the prefixes of the decoder's own files.

    Weights are fused or split as in those files. The optimizer's state, which only graft reads, is as in the table.
    An adapter's arrays have PEFT's keys.
    """
    arch, layout, names = decoder.architecture, decoder.layout, {}
    table, keys = (lora.params, lora.tensor_names(decoder)) if lora else (param_table(arch), {})
    for name, array in to_arrays(state).items():
        _, *slot, last = name.split(":")
        param = table.get(last)
        if not param or (slot and param.layers and array.ndim < 2):  # a step count, or Adafactor's placeholder
            names[name] = TensorNames(":".join([*slot, last]))
            continue
        if last in keys:
            names[name] = replace(keys[last], pattern=":".join([*slot, keys[last].pattern]))
            continue
        local_name, placement = (param.local_name, None) if slot else layout.place(arch, param)
        pattern = ":".join([*slot, layout.tensor_name(local_name, "*" if param.layers else None)])
        names[name] = TensorNames(pattern, (param.layers,) if param.layers else (), placement)
    return names


def _slots(opt_state: optax.OptState) -> dict[str, Any]:
    """Returns the parts of an optimizer's state by their stored names. Each is one array, or one for each parameter."""
    kinds = (optax.ScaleByAdamState, optax.FactoredState, optax.contrib.MuonState)
    states = {type(node): node for node in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))}
    adam, adafactor, muon = map(states.get, kinds)
    if adam and muon:
        return {
            "adam:count": adam.count,
            "adam:mu": adam.mu,
            "adam:nu": adam.nu,
            "muon:count": muon.count,
            "muon:mu": muon.mu,
            "muon:ns_coeffs": muon.ns_coeffs,
        }
    if adam:
        return {"count": adam.count, "mu": adam.mu, "nu": adam.nu}
    if adafactor:
        return {"count": adafactor.count, "v_row": adafactor.v_row, "v_col": adafactor.v_col, "v": adafactor.v}
    return {}
