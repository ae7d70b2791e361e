"""The whole decoder: embeddings, a scan over each stack of layers, and the last norm.

B batch, S sequence, D hidden size, L layers, P size of a per-layer input.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.models.architecture import Architecture, Layer
from graft.models.params import EMBEDDING, PER_LAYER_EMBEDDING, embedding_names, param_table
from graft.models.stacks import Pattern, Stack, layer_patterns, layer_stacks
from graft.trainer.compute import ComputeOptions
from graft.trainer.model.layer import Mixing, SharedKV, decoder_layer, packed_mixing
from graft.trainer.model.lora import look_up
from graft.trainer.model.moe import RouterStats, router_stats
from graft.trainer.model.weights import Params, Weights

_REMAT_POLICIES = {
    "light": jax.checkpoint_policies.save_only_these_names("projection", "attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Activations(NamedTuple):
    """What a layer takes in, beside its parameters."""

    x_BSD: Array
    per_layer_BSLP: Array | None
    shared_kv: SharedKV


class _Sequences(NamedTuple):
    segments_BS: Array
    positions_BS: Array
    counted_BS: Array | None


_Carry = tuple[Array, SharedKV]
_LayerInputs = tuple[Params, Array, Array | None]  # parameters, the number of its variant, and its per-layer input
_ScanFn = Callable[[_Carry, _LayerInputs], tuple[_Carry, RouterStats | None]]


def forward(
    arch: Architecture,
    options: ComputeOptions,
    params: Params,
    tokens_BS: Array,
    segments_BS: Array,
    positions_BS: Array,
) -> Array:
    """Returns the last hidden states. The head is left to the loss, which never holds all the logits."""
    return forward_with_stats(arch, options, params, tokens_BS, segments_BS, positions_BS)[0]


def forward_with_stats(
    arch: Architecture,
    options: ComputeOptions,
    params: Params,
    tokens_BS: Array,
    segments_BS: Array,
    positions_BS: Array,
    counted_BS: Array | None = None,
) -> tuple[Array, RouterStats | None]:
    """Returns the last hidden states, and how each layer with experts routed the counted tokens, by default all."""
    embeddings = {name: look_up(params, name, tokens_BS, options.precision) for name in embedding_names(arch)}
    x_BSD, per_layer_BSLP, _ = first_activations(arch, params, embeddings)
    sequences = _Sequences(segments_BS, positions_BS, counted_BS)
    carry, stats = (x_BSD, _no_kv_yet(arch, x_BSD)), []
    for pattern in layer_patterns(arch):
        layer_fns = [_layer_fn(arch, options, stack, sequences) for stack in pattern.stacks]
        inputs = [_layer_inputs(arch, stack, params, per_layer_BSLP) for stack in pattern.stacks]
        carry, pattern_stats = _scan_pattern(pattern, layer_fns, inputs, carry)
        stats += pattern_stats
    return final_norm(arch, params, carry[0]), _in_layer_order(arch, stats)


def first_activations(arch: Architecture, params: Params, embeddings: dict[str, Array]) -> Activations:
    """Turns the tokens' embeddings, from each table in `embedding_names`, into the first layer's input."""
    x_BSD = embeddings[EMBEDDING]
    if arch.embedding_scale != 1:
        x_BSD *= jnp.asarray(arch.embedding_scale, x_BSD.dtype)
    if not arch.per_layer_embeddings:
        return Activations(x_BSD, None, {})
    weights, size = Weights(arch, param_table(arch), params), arch.per_layer_embeddings.size
    by_layer = (*x_BSD.shape[:2], arch.num_hidden_layers, size)
    projected_BSLP = weights.linear("per_layer_model_projection", x_BSD).reshape(by_layer) * arch.hidden_size**-0.5
    looked_up_BSLP = embeddings[PER_LAYER_EMBEDDING].reshape(by_layer) * size**0.5
    normed_BSLP = weights.norm("per_layer_projection_norm", projected_BSLP)
    return Activations(x_BSD, (normed_BSLP + looked_up_BSLP) * 2**-0.5, {})


def final_norm(arch: Architecture, params: Params, x_BSD: Array) -> Array:
    """Returns the last hidden states. They include the scale of the logits, so no head has to apply it."""
    return Weights(arch, param_table(arch), params).norm("norm", x_BSD, arch.logit_scale)


def _no_kv_yet(arch: Architecture, x_BSD: Array) -> SharedKV:
    """Returns placeholders for the shared keys and values, since what a scan carries cannot change shape."""
    shapes = {each.shared_kv: (each.num_kv_heads, each.head_dim) for each in arch.attentions if each.shared_kv}
    return {name: (jnp.zeros((*x_BSD.shape[:2], *shape), x_BSD.dtype),) * 2 for name, shape in shapes.items()}


def _variants(arch: Architecture, stack: Stack) -> list[Layer]:
    """Returns a stack's distinct layers. They differ only in their RoPE and window, so one scan can pick among them."""
    return list(dict.fromkeys(arch.layers[index] for index in stack.layers))


def _layer_inputs(arch: Architecture, stack: Stack, params: Params, per_layer_BSLP: Array | None) -> _LayerInputs:
    """Returns the inputs of all the layers in a stack, along a first axis."""
    own = {name.removeprefix(stack.prefix): array for name, array in params.items() if name.startswith(stack.prefix)}
    variants = _variants(arch, stack)
    variant_L = jnp.array([variants.index(arch.layers[index]) for index in stack.layers])
    per_layer_LBSP = None
    if per_layer_BSLP is not None:
        per_layer_LBSP = jnp.moveaxis(per_layer_BSLP, 2, 0)[np.array(stack.layers)]
    return own, variant_L, per_layer_LBSP


def _layer_fn(arch: Architecture, options: ComputeOptions, stack: Stack, sequences: _Sequences) -> _ScanFn:
    """Returns the function that runs any one layer of a stack."""
    variants = _variants(arch, stack)
    mixings = [packed_mixing(arch, each, options, sequences.segments_BS, sequences.positions_BS) for each in variants]

    def run(carry: _Carry, inputs: _LayerInputs) -> tuple[_Carry, RouterStats | None]:
        (x_BSD, shared_kv), (layer_params, variant, per_layer_BSP) = carry, inputs
        mixing = Mixing(
            partial(jax.lax.switch, variant, [each.mix for each in mixings]),
            jax.tree.map(partial(jax.lax.select_n, variant), *(each.rotary for each in mixings)),
        )
        output = decoder_layer(arch, variants[0], options, mixing, layer_params, x_BSD, per_layer_BSP, shared_kv)
        stats = router_stats(output.routing, sequences.counted_BS) if output.routing else None
        return (output.x_BSD, output.shared_kv), stats

    if options.remat != "none":
        run = jax.checkpoint(run, policy=_REMAT_POLICIES[options.remat], prevent_cse=False)

    def scan_layer(carry: _Carry, inputs: _LayerInputs) -> tuple[_Carry, RouterStats | None]:
        # Unchanged keys and values go around the checkpoint, or the scan would keep a copy for each layer.
        (x_BSD, new_kv), stats = run(carry, inputs)
        return (x_BSD, carry[1] | new_kv), stats

    return scan_layer


def _scan_pattern(
    pattern: Pattern, layer_fns: list[_ScanFn], inputs: list[_LayerInputs], carry: _Carry
) -> tuple[_Carry, list[RouterStats | None]]:
    """Runs a pattern's layers. Each kind of layer is compiled once, however often it repeats."""

    def run_once(carry: _Carry, inputs: list[_LayerInputs]) -> tuple[_Carry, list[RouterStats | None]]:
        stats = []
        for layer_fn, stack_inputs in zip(layer_fns, inputs, strict=True):
            carry, stack_stats = jax.lax.scan(layer_fn, carry, stack_inputs)
            stats.append(stack_stats)
        return carry, stats

    if pattern.repeats == 1:
        return run_once(carry, inputs)
    by_repeat = jax.tree.map(lambda array: array.reshape(pattern.repeats, -1, *array.shape[1:]), inputs)
    carry, stats = jax.lax.scan(run_once, carry, by_repeat)
    return carry, jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), stats)


def _in_layer_order(arch: Architecture, by_stack: list[RouterStats | None]) -> RouterStats | None:
    routed = [(stack.layers, stats) for stack, stats in zip(layer_stacks(arch), by_stack, strict=True) if stats]
    if not routed:
        return None
    layers, stats = zip(*routed, strict=True)
    order = np.argsort(np.concatenate(layers))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[order], *stats)
