"""The second block of a layer: an MLP, a mixture of experts, or both.

B batch, S sequence, D hidden size, I intermediate size.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from graft.models.architecture import Activation, Experts, Layer
from graft.trainer.model import moe
from graft.trainer.model.expert_kernels import ExpertWeights
from graft.trainer.model.weights import Weights, normalize


def feed_forward(
    layer: Layer, weights: Weights, kernel: str, x_BSD: Array, residual_BSD: Array
) -> tuple[Array, moe.Routing | None]:
    """Returns the block's output for the normed input `x_BSD`, and the routing if it has experts."""
    if layer.mlp and layer.experts:
        dense_BSD = mlp(weights, "mlp", layer.mlp.activation, x_BSD)
        return _beside_mlp(layer.experts, weights, kernel, dense_BSD, residual_BSD)
    if layer.experts:
        routing = _route(layer.experts, weights, x_BSD)
        return _experts(layer.experts, weights, kernel, x_BSD, routing), routing
    assert layer.mlp
    return mlp(weights, "mlp", layer.mlp.activation, x_BSD), None


def mlp(weights: Weights, name: str, activation: Activation, x_BSD: Array) -> Array:
    if activation == "xielu":
        hidden_BSI = _xielu(weights, f"{name}.act_fn", weights.linear(f"{name}.up_proj", x_BSD))
    else:
        hidden_BSI = _glu(activation, *weights.linears([f"{name}.gate_proj", f"{name}.up_proj"], x_BSD))
    return weights.linear(f"{name}.down_proj", hidden_BSI)


def activate(activation: Activation, x: Array) -> Array:
    return {"silu": jax.nn.silu, "gelu": jax.nn.gelu}[activation](x)


def _glu(activation: Activation, gate: Array, up: Array) -> Array:
    return activate(activation, gate) * up


def _xielu(weights: Weights, name: str, x: Array) -> Array:
    """xIELU (arXiv:2411.13010): a parabola above zero and an integrated ELU below it, each with a learned slope."""
    alpha_p, alpha_n, beta, eps = (weights.params[f"{name}.{key}"] for key in ("alpha_p", "alpha_n", "beta", "eps"))
    x32 = x.astype(jnp.float32)
    above = jax.nn.softplus(alpha_p) * x32 * x32
    below = (beta + jax.nn.softplus(alpha_n)) * (jnp.expm1(jnp.minimum(x32, eps)) - x32)
    return (jnp.where(x32 > 0, above, below) + beta * x32).astype(x.dtype)


def _route(experts: Experts, weights: Weights, x_BSD: Array) -> moe.Routing:
    params = weights.params
    return moe.route(x_BSD, params["mlp.gate.weight"], experts.top_k, experts.normalize, params.get("mlp.gate.bias"))


def _experts(experts: Experts, weights: Weights, kernel: str, x_BSD: Array, routing: moe.Routing) -> Array:
    glu: Callable[[Array, Array], Array] = partial(_glu, experts.activation)
    if experts.activation == "clamped_swiglu":
        glu = partial(moe.clamped_swiglu, alpha=experts.swiglu_alpha, limit=experts.swiglu_limit)
    names = [f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")]
    matrices, biases = (
        (weights.params[f"{name}.weight"] for name in names),
        (weights.params.get(f"{name}.bias") for name in names),
    )
    y_BSD = moe.experts(kernel, glu, ExpertWeights(*matrices, *biases), x_BSD, routing)
    if not experts.shared_size:
        return y_BSD
    gate_BS1 = jax.nn.sigmoid(weights.linear("mlp.shared_expert_gate", x_BSD))
    return y_BSD + gate_BS1 * mlp(weights, "mlp.shared_expert", experts.activation, x_BSD)


def _beside_mlp(
    experts: Experts, weights: Weights, kernel: str, dense_BSD: Array, residual_BSD: Array
) -> tuple[Array, moe.Routing]:
    """Gemma 4's experts. They and their router each norm the residual stream, and their output joins the MLP's."""
    arch, params = weights.arch, weights.params
    routing = _route(experts, weights, normalize(arch, residual_BSD, params["router.scale"] * arch.hidden_size**-0.5))
    chosen_BSKN = jax.nn.one_hot(routing.experts_BSK, experts.num_experts)  # a gather's gradient would be a scatter
    scales_BSK = jnp.sum(chosen_BSKN * params["router.per_expert_scale"], axis=-1)
    scaled = routing._replace(weights_BSK=routing.weights_BSK * scales_BSK)
    y_BSD = _experts(experts, weights, kernel, weights.norm("pre_feedforward_layernorm_2", residual_BSD), scaled)
    dense_BSD = weights.norm("post_feedforward_layernorm_1", dense_BSD)
    return dense_BSD + weights.norm("post_feedforward_layernorm_2", y_BSD), routing
