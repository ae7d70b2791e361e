"""A mixture of experts: the router, the experts on a mesh, and the balance loss.

B batch, S sequence, D hidden size, N experts, K choices of a token, I an expert's intermediate size, L layers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.params import Axis
from graft.trainer.model.expert_kernels import KERNELS, ExpertWeights, Glu
from graft.trainer.model.fsdp import plan_gather
from graft.trainer.model.matmul import matmul
from graft.trainer.sharding import compute_spec, constrain, is_sharded, shard_map

_MATRIX_AXES = {
    "gate_NID": (Axis.EXPERT, Axis.MLP, Axis.HIDDEN),
    "up_NID": (Axis.EXPERT, Axis.MLP, Axis.HIDDEN),
    "down_NDI": (Axis.EXPERT, Axis.HIDDEN, Axis.MLP),
}


class Routing(NamedTuple):
    probs_BSN: Array
    experts_BSK: Array
    weights_BSK: Array  # of the chosen experts' outputs


class RouterStats(NamedTuple):
    """Sums over each sequence's tokens. The decoder stacks them on a first axis of layers."""

    counts_BN: Array  # tokens that chose each expert
    probs_BN: Array


def route(x_BSD: Array, router_ND: Array, top_k: int, normalize: bool, bias_N: Array | None = None) -> Routing:
    """Chooses each token's experts, in float32. `normalize` makes the weights of its choices sum to 1."""
    logits_BSN = matmul(x_BSD.astype(jnp.float32), constrain(router_ND.astype(jnp.float32), None, None))
    logits_BSN = constrain(logits_BSN if bias_N is None else logits_BSN + bias_N, "batch", "sequence", None)

    def choose(logits_BSN: Array) -> Routing:
        probs_BSN = jax.nn.softmax(logits_BSN)
        experts_BSK = jax.lax.top_k(jax.lax.stop_gradient(logits_BSN), top_k)[1]
        chosen_BSKN = experts_BSK[..., None] == jnp.arange(len(router_ND))  # a gather's gradient would be a scatter
        weights_BSK = jnp.sum(jnp.where(chosen_BSKN, probs_BSN[..., None, :], 0), axis=-1)
        if normalize:
            weights_BSK /= weights_BSK.sum(axis=-1, keepdims=True)
        return Routing(probs_BSN, experts_BSK, weights_BSK)

    if not is_sharded():
        return choose(logits_BSN)
    tokens = compute_spec("batch", "sequence")  # for top_k, the compiler would gather every device's tokens
    return shard_map(choose, (tokens,), tokens)(logits_BSN)


def experts(kernel: str, glu: Glu, weights: ExpertWeights, x_BSD: Array, routing: Routing) -> Array:
    """Returns the weighted sum of each token's experts. The weights come in the type and sharding that they rest in."""
    down_bias_ND = weights.down_bias_ND
    weights = weights._replace(down_bias_ND=None, **{n: getattr(weights, n).astype(x_BSD.dtype) for n in _MATRIX_AXES})
    run = _on_mesh if is_sharded() else _on_one_device
    y_BSD = run(kernel, glu, weights, x_BSD, routing.experts_BSK, routing.weights_BSK)
    if down_bias_ND is None:
        return y_BSD
    weights_BSN = jnp.sum(jax.nn.one_hot(routing.experts_BSK, len(down_bias_ND)) * routing.weights_BSK[..., None], -2)
    return y_BSD + (weights_BSN @ constrain(down_bias_ND, None, None)).astype(y_BSD.dtype)


def _on_one_device(kernel: str, glu: Glu, weights: ExpertWeights, *by_token: Array, shards: int = 1) -> Array:
    y_TD = KERNELS[kernel](glu, weights, *(array.reshape(-1, array.shape[-1]) for array in by_token), shards)
    return y_TD.reshape(by_token[0].shape)


def _on_mesh(kernel: str, glu: Glu, weights: ExpertWeights, *by_token: Array) -> Array:
    """Along `expert`, devices share their tokens, and each runs its own experts. Other axes gather the weights."""
    gathers = {
        name: plan_gather(getattr(weights, name).shape, axes, compute_spec(*axes))
        for name, axes in _MATRIX_AXES.items()
    }

    def on_each_device(weights: ExpertWeights, by_token: tuple[Array, ...]) -> Array:
        weights = weights._replace(**{name: gather(getattr(weights, name)) for name, gather in gathers.items()})
        x_BSD, experts_BSK, weights_BSK = jax.lax.all_gather(by_token, "expert", tiled=True)
        held = len(weights.gate_NID)
        experts_BSK -= jax.lax.axis_index("expert") * held
        experts_BSK = jnp.where((experts_BSK >= 0) & (experts_BSK < held), experts_BSK, held)
        y_BSD = _on_one_device(
            kernel, glu, weights, x_BSD, experts_BSK, weights_BSK, shards=jax.lax.axis_size("expert")
        )
        return jax.lax.psum_scatter(y_BSD, "expert", tiled=True)[None]

    weight_specs: dict[str, Any] = {name: gather.in_spec for name, gather in gathers.items()}
    weight_specs |= dict.fromkeys(("gate_bias_NI", "up_bias_NI"), compute_spec(Axis.EXPERT, Axis.MLP))
    in_specs = (ExpertWeights(**weight_specs), compute_spec("batch", "sequence"))
    partial_sums = shard_map(on_each_device, in_specs, compute_spec(Axis.MLP, "batch", "sequence"))(weights, by_token)
    return constrain(partial_sums.sum(axis=0), "batch", "sequence", Axis.HIDDEN)


def clamped_swiglu(gate: Array, up: Array, alpha: float, limit: float) -> Array:
    """The activation of gpt-oss's experts."""
    gate = jnp.minimum(gate, limit)
    return (jnp.clip(up, -limit, limit) + 1) * gate * jax.nn.sigmoid(alpha * gate)


def router_stats(routing: Routing, counted_BS: Array | None = None) -> RouterStats:
    """Sums one layer's routing over the counted tokens, by default all."""
    counts_BSN = jax.nn.one_hot(routing.experts_BSK, routing.probs_BSN.shape[-1]).sum(axis=-2)
    counted_BSN = None if counted_BS is None else counted_BS[..., None]
    return RouterStats(*(jnp.sum(by_token, axis=1, where=counted_BSN) for by_token in (counts_BSN, routing.probs_BSN)))


def summed_balance_loss(stats: RouterStats, tokens_B: Array) -> Array:
    """Returns each sequence's balance loss times its counted tokens, summed. Even routing gives top_k for each token.

    The loss is transformers' (Switch Transformer, arXiv:2101.03961), with all layers pooled: N x the sum over experts
    of the share of tokens that chose it times its mean probability. It is taken for each sequence, as in MaxText.
    Pooled over a microbatch, it would change with the mesh and with gradient accumulation.
    """
    counts_BN, probs_BN = (by_layer.mean(axis=0) for by_layer in stats)
    return counts_BN.shape[-1] * jnp.sum(jnp.sum(counts_BN * probs_BN, axis=-1) / jnp.maximum(1, tokens_B))


def load_metrics(counts_LN: Array) -> dict[str, Array]:
    """Describes a step's routing, over the experts of all layers. A load of 1 is an even share of the tokens."""
    load_LN = counts_LN * counts_LN.shape[-1] / jnp.maximum(1, counts_LN.sum(axis=-1, keepdims=True))
    return {
        "expert_load_max": load_LN.max(),
        "expert_load_min": load_LN.min(),
        "unused_experts": jnp.sum(counts_LN == 0),
    }
