"""Compares the chosen attention and expert kernels, values and gradients, with the plain ones on a small input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.errors import GraftError
from graft.models.architecture import Architecture
from graft.trainer.attention import attend
from graft.trainer.attention.splash import MAX_FUSED_BLOCKS
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import TrainConfig
from graft.trainer.model.expert_kernels import KERNELS, ExpertWeights
from graft.trainer.planning.step_plan import choose_kernels
from graft.trainer.topology import Chip

TOLERANCE = 0.03  # of the norm. Rounding to bfloat16 gives under 0.01
STATE = b"graft-self-check "  # starts a child's lines, among whatever the libraries print

_PLAIN = ComputeOptions()


class Check(StrEnum):
    FLAGS = "compiler flags"
    TUNED_ATTENTION = "tuned attention"
    ATTENTION = "attention"
    EXPERTS = "experts"


Results = dict[Check, str | None]  # why each check failed, or None if it passed


@dataclass(frozen=True)
class Request:
    config: TrainConfig
    arch: Architecture
    always_experts: bool = False  # check the expert kernel for a model without experts too


def without_failed(options: ComputeOptions, results: Results) -> ComputeOptions:
    """Returns the options with the plain version of each kernel that failed."""
    if results.get(Check.TUNED_ATTENTION) or results.get(Check.ATTENTION):
        options = _untuned(options)
    if results.get(Check.ATTENTION):
        options = replace(options, attention=_PLAIN.attention)
    return replace(options, experts=_PLAIN.experts) if results.get(Check.EXPERTS) else options


def _untuned(options: ComputeOptions) -> ComputeOptions:
    return replace(options, splash_block=_PLAIN.splash_block, packed_layout=_PLAIN.packed_layout)


def pending_checks(request: Request, chip: Chip, results: Results) -> Iterator[tuple[Check, Callable[[], str | None]]]:
    """Yields each check that has no result yet, with the function that gives one. Store it before taking the next."""
    options = choose_kernels(request.config, request.arch, chip)
    is_tuned = options != _untuned(options)
    if is_tuned and Check.TUNED_ATTENTION not in results:
        yield Check.TUNED_ATTENTION, partial(_failure_of, _check_attention, request, options)
    is_needed = results[Check.TUNED_ATTENTION] if is_tuned else options.attention != _PLAIN.attention
    if is_needed and Check.ATTENTION not in results:
        yield Check.ATTENTION, partial(_failure_of, _check_attention, request, _untuned(options))
    if (request.always_experts or request.arch.expert_blocks) and Check.EXPERTS not in results:
        yield Check.EXPERTS, partial(_failure_of, _check_experts, request, options)


class _Mismatch(Exception):
    pass


def _failure_of(check: Callable[..., None], request: Request, options: ComputeOptions) -> str | None:
    try:
        check(request, options)
    except _Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # JAX, Pallas and cuDNN each refuse a kernel with errors of their own
        if isinstance(error, GraftError):  # a signal has stopped the job
            raise
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


def _check_attention(request: Request, options: ComputeOptions) -> None:
    """Checks each kind of attention in the model, with its own head size and window."""
    # This many blocks are enough for splash to choose the same block sizes and backward kernel as in training.
    length = min(request.config.sequence_length, (MAX_FUSED_BLOCKS + 1) * options.splash_block)
    starts = [[length // 7, length // 7 + 1, length // 2 + 3], [length - 5]]  # of the later documents
    segments = jnp.array([np.searchsorted(each, np.arange(length), "right") for each in starts], jnp.int32)

    def run(options: ComputeOptions, window: int | None, softcap: float | None, x: dict[str, Array]) -> Array:
        return attend(options, x["q"], x["k"], x["v"], segments, window, softcap, x.get("sinks"))

    layers = request.arch.attentions
    kinds = {(a.num_heads // a.num_kv_heads, a.head_dim, a.sliding_window, a.softcap, a.sinks) for a in layers}
    for group, size, window, softcap, has_sinks in kinds:
        inputs = {name: _normal(name, 2, length, 2, size) for name in "kv"}
        inputs["q"] = _normal("q", 2, length, 2 * group, size) * 2 * size**-0.5
        if has_sinks:
            inputs["sinks"] = _normal("sinks", 2 * group)
        kernel, plain = (partial(run, each, window, softcap) for each in (options, _PLAIN))
        _compare(options.attention, kernel, plain, inputs, options.precision)


def _check_experts(request: Request, options: ComputeOptions) -> None:
    """Checks uneven routing: one expert has no token, and some choices are for an expert on another device."""
    tokens, experts, hidden, intermediate = 512, 8, min(512, request.arch.hidden_size), 256
    shares, random = np.array([8, 4, 0, 2, 1, 1, 1, 1, 2]) / 20, np.random.default_rng(0)
    chosen = jnp.array([random.choice(experts + 1, 2, replace=False, p=shares) for _ in range(tokens)], jnp.int32)
    inputs = {name: _normal(name, experts, intermediate, hidden) * hidden**-0.5 for name in ("gate", "up")}
    inputs |= {"down": _normal("down", experts, hidden, intermediate), "x": _normal("x", tokens, hidden)}
    inputs["routing weights"] = _normal("routing", tokens, 2)

    def run(kernel: str, x: dict[str, Array]) -> Array:
        weights, scales = ExpertWeights(x["gate"], x["up"], x["down"]), x["routing weights"].astype(jnp.float32)
        return KERNELS[kernel](lambda gate, up: jax.nn.silu(gate) * up, weights, x["x"], chosen, scales)

    _compare(options.experts, partial(run, options.experts), partial(run, "dense"), inputs, options.precision)


def _normal(name: str, *shape: int) -> np.ndarray:
    return np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)


def _compare(name: str, kernel: Callable, plain: Callable, inputs: dict[str, np.ndarray], precision: str) -> None:
    """Raises _Mismatch unless the kernel agrees with the plain one, which gets the same rounded inputs in float32."""

    def results(function: Callable, x: dict[str, Any]) -> dict[str, Array]:
        y, backward = jax.vjp(function, x)
        (grads,) = backward(jnp.cos(jnp.arange(y.size, dtype=jnp.float32)).reshape(y.shape).astype(y.dtype))
        return {"result": y} | {f"gradient for {key}": grad for key, grad in grads.items()}

    rounded = {key: jnp.asarray(values, precision) for key, values in inputs.items()}
    with jax.default_matmul_precision("highest" if precision == "float32" else None):
        found = jax.device_get(jax.jit(partial(results, kernel))(rounded))
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(jax.jit(partial(results, plain))(jax.tree.map(jnp.float32, rounded)))
    for key in sorted(expected, reverse=True):  # the result first
        error = np.linalg.norm(found[key].astype(np.float32) - expected[key]) / np.linalg.norm(expected[key])
        if not error <= TOLERANCE:  # NaN fails too
            raise _Mismatch(f"the {name} kernel's {key} differs from the plain one's by {error:.0%}")
