"""The decoder, as plain functions of its parameters. Each computes in the type of its input.

B batch, S sequence, D hidden size, H heads, K key-value heads, E head_dim, V vocabulary, I inputs, O outputs.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from graft.models.architecture import Architecture
from graft.models.params import EMBEDDING, FINAL_NORM, LAYER_PREFIX, Axis, param_table
from graft.models.rope import Rope
from graft.trainer.attention import attend
from graft.trainer.compute import ComputeOptions
from graft.trainer.sharding import constrain

Params = dict[str, Array]  # by their names in `param_table`. One layer's have no prefix and no layer axis.
CosSin = tuple[Array, Array]  # each [B, S, E / 2]
AttentionFn = Callable[[Array, Array, Array], Array]  # of queries, keys and values

_REMAT_POLICIES = {
    "light": jax.checkpoint_policies.save_only_these_names("projection", "attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def forward(
    arch: Architecture,
    options: ComputeOptions,
    params: Params,
    tokens_BS: Array,
    segments_BS: Array,
    positions_BS: Array,
) -> Array:
    """Returns the last hidden states. The head is left to the loss, which never holds all the logits."""
    specs = list(dict.fromkeys(arch.layers))  # one scan runs all layers, and each picks its kind of attention
    ropes = [rope_cos_sin(spec.rope, arch.head_dim, positions_BS) for spec in specs]
    kernel = partial(attend, options.attention, segments_BS=segments_BS, softcap=arch.attn_logit_softcapping)
    kernels = [partial(kernel, window=spec.sliding_window) for spec in specs]

    def scan_layer(x_BSD: Array, layer: tuple[Params, Array]) -> tuple[Array, None]:
        layer_params, kind = layer
        cos_sin = jax.tree.map(lambda *choices: jax.lax.select_n(kind, *choices), *ropes)
        return decoder_layer(arch, layer_params, x_BSD, cos_sin, partial(jax.lax.switch, kind, kernels)), None

    if options.remat != "none":
        scan_layer = jax.checkpoint(scan_layer, policy=_REMAT_POLICIES[options.remat], prevent_cse=False)
    stacks = {
        name.removeprefix(LAYER_PREFIX): params[name] for name, param in param_table(arch).items() if param.layers
    }
    x_BSD = scale_embeddings(arch, embed(params[EMBEDDING], tokens_BS), options.precision)
    x_BSD, _ = jax.lax.scan(scan_layer, x_BSD, (stacks, jnp.array([specs.index(spec) for spec in arch.layers])))
    return rms_norm(arch, params[FINAL_NORM], x_BSD)


def embed(embedding_VD: Array, tokens_BS: Array) -> Array:
    """Looks tokens up. Each device takes a few columns for many tokens, so none needs the whole matrix or gradient."""
    x_BSD = constrain(embedding_VD, None, "lookup_hidden")[constrain(tokens_BS, "lookup_batch", "sequence")]
    x_BSD = constrain(x_BSD, "lookup_batch", "sequence", "lookup_hidden")
    x_BSD = constrain(x_BSD, "batch", "sequence", "split_hidden")  # in one move, the compiler would gather it whole
    return constrain(x_BSD, "batch", "sequence", Axis.HIDDEN)


def scale_embeddings(arch: Architecture, embeddings_BSD: Array, precision: str) -> Array:
    """Turns embeddings into the first hidden states."""
    x_BSD = embeddings_BSD.astype(precision)
    return x_BSD if arch.embedding_scale == 1 else x_BSD * jnp.asarray(arch.embedding_scale, precision)


def decoder_layer(
    arch: Architecture, params: Params, x_BSD: Array, cos_sin: CosSin, attention_fn: AttentionFn
) -> Array:
    def norm(name: str, x_BSD: Array) -> Array:
        return rms_norm(arch, params[f"{name}_layernorm.weight"], x_BSD)

    attended_BSD = self_attention(arch, params, norm("input", x_BSD), cos_sin, attention_fn)
    if arch.post_norms:
        x_BSD += norm("post_attention", attended_BSD)
        return x_BSD + norm("post_feedforward", mlp(arch, params, norm("pre_feedforward", x_BSD)))
    x_BSD += attended_BSD
    return x_BSD + mlp(arch, params, norm("post_attention", x_BSD))


def self_attention(
    arch: Architecture, params: Params, x_BSD: Array, cos_sin: CosSin, attention_fn: AttentionFn
) -> Array:
    by_head = (*x_BSD.shape[:2], -1, arch.head_dim)
    q_BSHE, k_BSKE, v_BSKE = (linear(arch, params, f"self_attn.{name}_proj", x_BSD).reshape(by_head) for name in "qkv")
    if arch.qk_norm:
        q_BSHE = rms_norm(arch, params["self_attn.q_norm.weight"], q_BSHE)
        k_BSKE = rms_norm(arch, params["self_attn.k_norm.weight"], k_BSKE)
    y_BSHE = attention_fn(apply_rope(q_BSHE, cos_sin, arch.query_scale), apply_rope(k_BSKE, cos_sin), v_BSKE)
    return linear(arch, params, "self_attn.o_proj", y_BSHE.reshape(*x_BSD.shape[:2], -1))


def mlp(arch: Architecture, params: Params, x_BSD: Array) -> Array:
    gate = getattr(jax.nn, arch.activation)(linear(arch, params, "mlp.gate_proj", x_BSD))
    return linear(arch, params, "mlp.down_proj", gate * linear(arch, params, "mlp.up_proj", x_BSD))


def linear(arch: Architecture, params: Params, name: str, x_BSI: Array) -> Array:
    output_axis, input_axis = param_table(arch)[f"{LAYER_PREFIX}{name}.weight"].axes[-2:]
    weight_OI = constrain(params[f"{name}.weight"].astype(x_BSI.dtype), output_axis, input_axis)
    # As two plain matrices, the weight's gradient needs no transposed copy, which is slow on the CPU.
    y_BSO = jnp.einsum("ti,oi->to", x_BSI.reshape(-1, x_BSI.shape[-1]), weight_OI).reshape(*x_BSI.shape[:2], -1)
    y_BSO = checkpoint_name(constrain(y_BSO, "batch", "sequence", output_axis), "projection")
    bias_O = params.get(f"{name}.bias")
    return y_BSO if bias_O is None else y_BSO + bias_O.astype(y_BSO.dtype)


def rms_norm(arch: Architecture, weight: Array, x: Array) -> Array:
    x32 = x.astype(jnp.float32)
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + arch.rms_norm_eps)
    return (normed * (weight.astype(jnp.float32) + arch.norm_offset)).astype(x.dtype)


def rope_cos_sin(rope: Rope, head_dim: int, positions_BS: Array) -> CosSin:
    angles = positions_BS[..., None] * jnp.array(rope.frequencies(head_dim), jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def apply_rope(x_BSHE: Array, cos_sin: CosSin, scale: float = 1.0) -> Array:
    """Rotates channel i of each head together with channel i + E / 2, and multiplies by `scale`."""
    cos, sin = (scale * part[:, :, None] for part in cos_sin)
    first, second = jnp.split(x_BSHE, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BSHE.dtype)
