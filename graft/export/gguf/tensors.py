"""A decoder's tensors under GGUF's names, and their values in llama.cpp's order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from graft.core.errors import Problems
from graft.export.gguf.decoder import Decoder
from graft.models.folder import Model
from graft.weights.derived import float_rows
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.reader import Checkpoint

BLOCK_VALUES = 1 << 18  # quantizing makes several copies, which then stay in the processor's cache
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class GgufTensor:
    name: str
    source: str  # its name in the model
    shape: Shape
    blocks: Callable[[], Iterator[np.ndarray]]  # whole rows in float32, in order


def gguf_tensors(model: Model, decoder: Decoder) -> list[GgufTensor]:
    expected = _expected(decoder)
    if decoder.tie_word_embeddings and HEAD not in model.weights.tensors:
        del expected[HEAD]
    _check(model, expected)
    tensors = []
    if decoder.rope.rope_type == "llama3":
        divisors = decoder.rope.llama3_divisors(decoder.head_size).astype(np.float32)
        tensors.append(GgufTensor("rope_freqs.weight", "rope_scaling", divisors.shape, lambda: iter([divisors])))
    for source, (name, shape) in expected.items():
        rotated = decoder.architecture == "llama" and (".attn_q." in name or ".attn_k." in name)
        blocks = partial(_blocks, model.weights, source, decoder.head_size if rotated else None)
        tensors.append(GgufTensor(name, source, shape, blocks))
    return tensors


def _expected(decoder: Decoder) -> dict[str, tuple[str, Shape]]:
    """Each of the model's tensors, with its name in GGUF and its shape."""
    width, layer = decoder.hidden_size, _layer(decoder)
    return {
        EMBEDDING: ("token_embd.weight", (decoder.vocab_size, width)),
        **{
            f"model.layers.{number}.{source}": (f"blk.{number}.{name}", shape)
            for number in range(decoder.num_hidden_layers)
            for source, (name, shape) in layer.items()
        },
        "model.norm.weight": ("output_norm.weight", (width,)),
        HEAD: ("output.weight", (decoder.vocab_size, width)),
    }


def _layer(decoder: Decoder) -> dict[str, tuple[str, Shape]]:
    width, inner, head = decoder.hidden_size, decoder.intermediate_size, decoder.head_size
    queries, keys = decoder.num_attention_heads * head, decoder.key_heads * head
    modules: dict[str, tuple[str, Shape]] = {
        "input_layernorm": ("attn_norm", (width,)),
        "self_attn.q_proj": ("attn_q", (queries, width)),
        "self_attn.k_proj": ("attn_k", (keys, width)),
        "self_attn.v_proj": ("attn_v", (keys, width)),
        "self_attn.o_proj": ("attn_output", (width, queries)),
        "post_attention_layernorm": ("ffn_norm", (width,)),
        "mlp.gate_proj": ("ffn_gate", (inner, width)),
        "mlp.up_proj": ("ffn_up", (inner, width)),
        "mlp.down_proj": ("ffn_down", (width, inner)),
    }
    if decoder.model_type == "qwen3":
        modules |= {f"self_attn.{part}_norm": (f"attn_{part}_norm", (head,)) for part in "qk"}
    weights = {f"{source}.weight": (f"{name}.weight", shape) for source, (name, shape) in modules.items()}
    return weights | {
        f"{source}.bias": (f"{name}.bias", shape[:1])
        for source, (name, shape) in modules.items()
        if _has_bias(decoder, source)
    }


def _has_bias(decoder: Decoder, module: str) -> bool:
    if decoder.model_type == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    biased = decoder.mlp_bias if module.startswith("mlp.") else decoder.attention_bias
    return decoder.model_type == "llama" and module.endswith("_proj") and bool(biased)


def _check(model: Model, expected: dict[str, tuple[str, Shape]]) -> None:
    found = model.weights.tensors
    present = [(found[name], shape) for name, (_, shape) in expected.items() if name in found]
    faults = {
        "lacks": [name for name in expected if name not in found],
        "has a tensor with no place in GGUF:": [n for n in found if n not in expected and not n.endswith(".inv_freq")],
        "has the wrong shape for": [f"{t.name} ({list(t.shape)}, not {list(s)})" for t, s in present if t.shape != s],
        "has quantized": [tensor.name for tensor, _ in present if tensor.dtype not in CONFIG_NAMES],
    }
    with Problems() as problems:
        for fault, names in faults.items():
            if names:
                cause = f"{model.name} {fault} {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1) + "."
                problems.add(cause, "Use the full weights that its config describes. `graft inspect` says more.")


def _blocks(weights: Checkpoint, name: str, head_size: int | None) -> Iterator[np.ndarray]:
    """transformers rotates row i of a head with row i + d/2, and llama.cpp's Llama rotates neighbours."""
    tensor, group = weights.tensors[name], head_size or 1
    step = group * max(1, BLOCK_VALUES // (group * tensor.row_size))
    for start in range(0, tensor.shape[0], step):
        rows = float_rows(weights, name, range(start, min(start + step, tensor.shape[0])))
        yield rows.reshape(-1, 2, group // 2, tensor.row_size).swapaxes(1, 2).reshape(rows.shape) if head_size else rows
