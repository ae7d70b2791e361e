"""Gives a text decoder's tensors GGUF's names and llama.cpp's conventions. They are read a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.export.gguf.decoder import UNTIED_HEAD, refuse
from graft.export.gguf.file import HEAL, GgufTensor
from graft.export.gguf.rope import GgufRope
from graft.export.gguf.targets import Target, find_target
from graft.models.architecture import Architecture, DeltaNet
from graft.models.decoder import StoredDecoder, check_tensors, find_layout
from graft.models.folder import Model
from graft.models.params import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, Role
from graft.models.stored_layout import ParamTensor
from graft.models.tying import is_tied
from graft.weights.reader import Checkpoint, float_rows

BLOCK_VALUES = 1 << 18  # quantizing makes several copies, which then stay in the processor's cache
EXPERT_READ_VALUES = 1 << 21  # files may hold an expert transposed, and then each read passes over all of it

# Modules of the parameter table, or whole names, in their order in the file. A layer's biases follow its weights.
_NAMES = {
    "embed_tokens": "token_embd",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "norm": "output_norm",
    "lm_head": "output",
}
_XIELU = "mlp.act_fn."  # its few numbers go in keys
_MATRIX_ROLES = (Role.EMBEDDING, Role.HEAD, Role.PROJECTION)


@dataclass(frozen=True)
class _Source:
    """How to read one tensor of the parameter table for llama.cpp. The rows of a vector are its values."""

    name: str
    shape: tuple[int, ...]
    row_order: Sequence[range] = ()  # by default the stored one
    edit: Callable[[np.ndarray], np.ndarray] = lambda rows: rows
    group: int = 1  # `edit` gets a multiple of this many rows

    def blocks(self, weights: Checkpoint, expert: int) -> Iterator[np.ndarray]:
        height, width = self.shape[-2:] if len(self.shape) > 1 else (self.shape[0], 1)
        block = self.group * max(1, BLOCK_VALUES // (self.group * width))
        step = max(block, EXPERT_READ_VALUES // width) if len(self.shape) == 3 else block
        for run in self.row_order or [range(height)]:
            for first in run[::step]:
                start, stop = (width * (expert * height + row) for row in (first, min(first + step, run.stop)))
                rows = weights.read_flat(self.name, start, stop).reshape(-1, width)
                for top in range(0, len(rows), block):
                    yield self.edit(rows[top : top + block].astype(np.float32, copy=False))


def open_for_gguf(model: Model, architecture: Architecture) -> StoredDecoder:
    """Checks the stored tensors. A stored head is written, unless llama.cpp's architecture has no place for one."""
    layout, target = find_layout(model, architecture), find_target(architecture)
    is_stored = layout.tensor_name(HEAD) in model.weights.tensors
    if target.head != "tied":
        architecture = replace(architecture, tie_word_embeddings=architecture.tie_word_embeddings and not is_stored)
    elif not is_tied(model.config, model.weights):
        refuse(f"{model.name} has", architecture, [UNTIED_HEAD])
    decoder = StoredDecoder(model, architecture, layout)
    check_tensors(decoder)
    return decoder


def decoder_tensors(decoder: StoredDecoder) -> list[GgufTensor]:
    """Returns the file's tensors, in order."""
    architecture = decoder.architecture
    target = find_target(architecture)
    parts = [(name, part) for name, part in decoder.param_tensors.items() if _XIELU not in name]
    joined: dict[str, list[tuple[str, ParamTensor]]] = {}
    for name, part in sorted(parts, key=lambda item: _position(item[1])):
        joined.setdefault(_gguf_name(architecture, target, part), []).append((name, part))
    if target.head == "required" and architecture.tie_word_embeddings:
        joined["output.weight"] = [(name, part) for name, part in parts if part.param.name == EMBEDDING]

    tensors = [
        GgufTensor(name, "rope_scaling", divisors.shape, partial(iter, [divisors]), is_weight=False)
        for name, divisors in GgufRope(architecture, target).tensors().items()
    ]
    for gguf_name, members in joined.items():
        sources = [_source(architecture, target, name, part) for name, part in members]
        shape = sources[0].shape
        if len(sources) > 1:
            shape = (*shape[:-2], sum(source.shape[-2] for source in sources), shape[-1])
        is_matrix = members[0][1].param.role in _MATRIX_ROLES
        blocks = partial(_blocks, decoder.weights, sources)
        tensors.append(GgufTensor(gguf_name, sources[0].name, shape, blocks, stays_f32=not is_matrix))
    return tensors


def xielu_keys(decoder: StoredDecoder) -> Json:
    """Returns the numbers of Apertus's activation, each as a list over the layers."""
    keys: dict[str, list[float]] = {}
    for name in decoder.param_tensors:
        if _XIELU in name:
            value = float(float_rows(decoder.weights, name).item())
            if not math.isfinite(value):
                raise InputError(f"{name} holds a value that is not finite ({value}).", HEAL)
            keys.setdefault(f"xielu.{name.rpartition('.')[2]}", []).append(value)
    return keys


def _module(part: ParamTensor) -> str:
    return part.param.local_name.removesuffix(".weight").removesuffix(".bias")


def _position(part: ParamTensor) -> tuple[float, bool, int]:
    depth = math.inf if _module(part) in ("norm", "lm_head") else -1
    return depth if part.layer is None else part.layer, part.param.role is Role.BIAS, list(_NAMES).index(_module(part))


def _gguf_name(architecture: Architecture, target: Target, part: ParamTensor) -> str:
    module = _module(part)
    feeds_mlp = module == "post_attention_layernorm" and architecture.norm_placement == "pre"
    name = target.names.get(module, "ffn_norm" if feeds_mlp else _NAMES[module])
    name += part.param.local_name.removeprefix(module)
    return name if part.layer is None else f"blk.{part.layer}.{name}"


def _source(architecture: Architecture, target: Target, name: str, part: ParamTensor) -> _Source:
    module, source = _module(part), _Source(name, part.param.tensor_shape)
    layer = None if part.layer is None else architecture.layers[part.layer]
    if layer and layer.delta_net and module.startswith("linear_attn."):
        return _delta_net_source(layer.delta_net, module.removeprefix("linear_attn."), source)
    if part.param.name == PER_LAYER_EMBEDDING:  # it may have rows for ids that do not exist
        return replace(source, shape=(architecture.vocab_size, source.shape[1]))
    if module == "mlp.shared_expert_gate":
        return replace(source, shape=source.shape[1:])

    offset, scale = architecture.norm_offset if part.param.role is Role.NORM else 0.0, 1.0
    if layer and (attention := layer.attention):
        is_rotated = module in ("self_attn.q_proj", "self_attn.k_proj")
        if is_rotated and target.interleaved_rope and not attention.interleaved_rope:
            return replace(source, edit=partial(_interleave, attention.head_dim), group=attention.head_dim)
        if target.query_scale and module == ("self_attn.q_norm" if attention.qk_norm else "self_attn.q_proj"):
            scale = attention.query_scale / target.query_scale(architecture)
    if offset or scale != 1:
        return replace(source, edit=lambda rows: (rows + offset) * scale)
    return source


def _interleave(head_dim: int, rows: np.ndarray) -> np.ndarray:
    """Reorders each head's rows for a RoPE that rotates neighbours. transformers rotates channel i with i + d/2."""
    return rows.reshape(-1, 2, head_dim // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def _delta_net_source(net: DeltaNet, module: str, source: _Source) -> _Source:
    """In transformers a key head serves neighbouring value heads. In llama.cpp the key heads take turns."""
    heads = np.arange(net.num_value_heads).reshape(net.num_key_heads, -1).T.ravel().tolist()

    def by_head(size: int, start: int = 0) -> list[range]:
        return [range(start), *(range(start + head * size, start + (head + 1) * size) for head in heads)]

    match module:
        case "in_proj_qkv" | "conv1d":
            order = by_head(net.value_head_dim, start=2 * net.num_key_heads * net.key_head_dim)
            return replace(source, shape=(source.shape[0], source.shape[-1]), row_order=order)
        case "in_proj_z":
            return replace(source, row_order=by_head(net.value_head_dim))
        case "in_proj_a" | "in_proj_b" | "dt_bias":
            return replace(source, row_order=by_head(1))
        case "A_log":
            return replace(source, row_order=by_head(1), edit=lambda rows: -np.exp(rows))
        case "out_proj":
            columns = [column for run in by_head(net.value_head_dim) for column in run]
            return replace(source, edit=lambda rows: rows.take(columns, axis=1))
    return source  # its norm multiplies by the weight alone, unlike the model's others


def _blocks(weights: Checkpoint, sources: list[_Source]) -> Iterator[np.ndarray]:
    for expert in range(math.prod(sources[0].shape[:-2])):
        for source in sources:
            yield from source.blocks(weights, expert)
