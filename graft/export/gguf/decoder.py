"""Describes a text decoder in GGUF's keys and tensors. What llama.cpp would compute differently is refused."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np
from gguf import MODEL_TENSOR

from graft.core.errors import InputError, Problems
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder, check_tensors, find_layout
from graft.models.families import decoder_type, read_architecture
from graft.models.folder import Model
from graft.models.params import HEAD, PLAIN_LAYOUT, Role
from graft.models.rope import Rope
from graft.weights.reader import Checkpoint, float_rows

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
MAX_LAYERS = 512  # llama.cpp's limit
BLOCK_VALUES = 1 << 18  # quantizing makes several copies, which then stay in the processor's cache

# llama.cpp computes YaRN with these values, whatever the file says.
_FIXED_ROPE = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}
# The order in the file. A layer's biases follow its weights.
_TENSOR_ORDER = (
    *(MODEL_TENSOR.TOKEN_EMBD, MODEL_TENSOR.ATTN_NORM),
    *(MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K, MODEL_TENSOR.ATTN_V, MODEL_TENSOR.ATTN_OUT),
    *(MODEL_TENSOR.FFN_NORM, MODEL_TENSOR.FFN_GATE, MODEL_TENSOR.FFN_UP, MODEL_TENSOR.FFN_DOWN),
    *(MODEL_TENSOR.ATTN_Q_NORM, MODEL_TENSOR.ATTN_K_NORM, MODEL_TENSOR.OUTPUT_NORM, MODEL_TENSOR.OUTPUT),
)
_USE_HF = "Export it with --format hf."


@dataclass(frozen=True)
class GgufTensor:
    name: str
    source: str  # its name in the model
    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[np.ndarray]]  # whole rows in float32, in order


def read_exportable(model: Model) -> Architecture:
    """Returns the architecture of the model's text decoder, if llama.cpp implements all of it."""
    config = model.config
    if not config:
        _ = model.stored  # if this is no model at all, the reader's error says best what it is
    if decoder_type(config) not in ARCHITECTURES:
        what = f"is of the type `{config.model_type}`" if config.model_type else "has no config.json with a model_type"
        cause = f"{model.name} {what}, and graft writes GGUF only for {', '.join(ARCHITECTURES)}."
        raise InputError(cause, "Export it with --format hf, and try llama.cpp's convert_hf_to_gguf.py on that.")
    if (config.num_hidden_layers or 0) > MAX_LAYERS:
        cause = f"{config.source}: `num_hidden_layers` cannot be over {MAX_LAYERS} in llama.cpp."
        raise InputError(cause, _USE_HF)
    # The tensors, not the name of the class, show that this is a language model.
    architecture = read_architecture(config.without("architectures"), to_run=False)
    with Problems() as problems:
        for feature in _unsupported(architecture):
            target = architecture_name(architecture)
            problems.add(f"{model.name} has {feature}, which llama.cpp's `{target}` does not implement.", _USE_HF)
    return architecture


def context_length(architecture: Architecture) -> int:
    """Returns how many tokens llama.cpp computes rightly. It ignores these families' sliding windows."""
    windows = (layer.sliding_window for layer in architecture.layers if layer.sliding_window)
    return min([architecture.max_position_embeddings, *windows])


def architecture_name(architecture: Architecture) -> str:
    return gguf.MODEL_ARCH_NAMES[ARCHITECTURES[architecture.model_type]]


def decoder_keys(architecture: Architecture) -> Json:
    """Returns the GGUF keys that say what the decoder computes."""
    rope = _rope(architecture)
    keys: Json = {
        "vocab_size": architecture.vocab_size,
        "block_count": architecture.num_hidden_layers,
        "context_length": context_length(architecture),
        "embedding_length": architecture.hidden_size,
        "feed_forward_length": architecture.intermediate_size,
        "attention.head_count": architecture.num_attention_heads,
        "attention.head_count_kv": architecture.num_key_value_heads,
        "attention.key_length": architecture.head_dim,
        "attention.value_length": architecture.head_dim,
        "attention.layer_norm_rms_epsilon": architecture.rms_norm_eps,
        "rope.dimension_count": architecture.head_dim,
        "rope.freq_base": rope.rope_theta,
    }
    if rope.rope_type in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
    if rope.rope_type == "yarn":
        original = rope.original_max_position_embeddings or architecture.max_position_embeddings
        keys["rope.scaling.original_context_length"] = original
    return {f"{architecture_name(architecture)}.{key}": value for key, value in keys.items()}


def decoder_tensors(model: Model, architecture: Architecture) -> list[GgufTensor]:
    """Checks the stored tensors, and returns the decoder's under GGUF's names. A stored head is always written."""
    layout = find_layout(model)
    if layout.tensor_name(HEAD) in model.weights.tensors:
        architecture = replace(architecture, tie_word_embeddings=False)
    decoder = StoredDecoder(model, architecture, layout)
    check_tensors(decoder)

    family = ARCHITECTURES[architecture.model_type]
    name_map = gguf.get_tensor_name_map(family, architecture.num_hidden_layers)
    tensors = {}
    for source, part in decoder.tensors.items():
        found = name_map.get_type_and_name(PLAIN_LAYOUT.tensor_name(part.param.name, part.layer), (".weight", ".bias"))
        assert found, f"gguf has no name for {source}"
        kind, name = found
        is_rotated = family == gguf.MODEL_ARCH.LLAMA and kind in (MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K)
        blocks = partial(_blocks, model.weights, source, architecture.head_dim if is_rotated else None)
        depth = part.layer
        if depth is None:
            depth = -1 if part.param.role is Role.EMBEDDING else architecture.num_hidden_layers
        position = depth, part.param.role is Role.BIAS, _TENSOR_ORDER.index(kind)
        tensors[position] = GgufTensor(name, source, part.param.tensor_shape, blocks)
    return [*_rope_tensors(architecture), *(tensors[position] for position in sorted(tensors))]


def rope_divisors(architecture: Architecture) -> list[float]:
    """Returns llama3's scaling, which llama.cpp takes as a divisor for each frequency. Other types have none."""
    rope = _rope(architecture)
    if rope.rope_type != "llama3":
        return []
    return (1 / rope.frequency_scales(architecture.head_dim)).astype(np.float32).tolist()


def _rope(architecture: Architecture) -> Rope:
    return architecture.layers[0].rope


def _rope_tensors(architecture: Architecture) -> list[GgufTensor]:
    divisors = np.array(rope_divisors(architecture), np.float32)
    name = f"{gguf.TENSOR_NAMES[MODEL_TENSOR.ROPE_FREQS]}.weight"
    return [GgufTensor(name, "rope_scaling", divisors.shape, lambda: iter([divisors]))] if len(divisors) else []


def _unsupported(architecture: Architecture) -> Iterator[str]:
    target, rope = architecture_name(architecture), _rope(architecture)
    if architecture.activation != "silu":
        yield f"a `hidden_act` of {architecture.activation}"
    if not 0 <= architecture.rms_norm_eps < 1:
        yield f"`rms_norm_eps: {architecture.rms_norm_eps}`"
    if any(layer.rope != rope for layer in architecture.layers):
        yield "another RoPE for some of its layers"
    for key, fixed in _FIXED_ROPE.items():
        if getattr(rope, key) != fixed:
            yield f"RoPE with `{key}: {getattr(rope, key)}`"
    if target != "llama" and rope.rope_type == "llama3":
        yield "llama3 RoPE"
    if target == "qwen2" and architecture.head_dim * architecture.num_attention_heads != architecture.hidden_size:
        yield "a head_dim of its own"
    if target == "qwen3" and architecture.biased_projections:
        yield "attention biases"


def _blocks(weights: Checkpoint, name: str, head_dim: int | None) -> Iterator[np.ndarray]:
    """Yields a tensor's rows. With `head_dim`, it reorders them for llama.cpp's RoPE.

    transformers rotates channel i of a head with channel i + d/2, and llama.cpp's Llama rotates neighbours.
    """
    tensor, group = weights.tensors[name], head_dim or 1
    step = group * max(1, BLOCK_VALUES // (group * tensor.row_size))
    for start in range(0, tensor.shape[0], step):
        rows = float_rows(weights, name, range(start, min(start + step, tensor.shape[0])))
        yield rows.reshape(-1, 2, group // 2, tensor.row_size).swapaxes(1, 2).reshape(rows.shape) if head_dim else rows
