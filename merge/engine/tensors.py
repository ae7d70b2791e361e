"""Takes one tensor through its passes, and checks its inputs and its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from graft.merge.engine.health import BadTensor, InputStats
from graft.merge.engine.passes import PassResult, Sink, fits
from graft.merge.engine.tensor_plan import EmbeddingOverride, TensorPlan
from graft.merge.methods.linear import Linear
from graft.models.health import LEAST_SCALE, squared_distances
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

RunPass = Callable[[TensorPlan, list[np.ndarray]], PassResult]


class Refusal(NamedTuple):
    cause: str
    fix: str


@dataclass
class TensorResult:
    """What became of one output tensor."""

    tensor: str
    bad_inputs: list[BadTensor] = field(default_factory=list)  # if the tensor is done, these were left out
    done: bool = False
    refusal: Refusal | None = None  # set where leaving an input out would not help
    models: list[int] = field(default_factory=list)  # those that were merged
    distances: tuple[np.ndarray, np.ndarray] | None = None  # `squared_distances` between `models`


def merge_tensor(plan: TensorPlan, run: RunPass, absurd_ratio: float, skip_bad: bool) -> TensorResult:
    """Runs passes until the tensor is written. The first pass also checks the health of its inputs."""
    name = plan.output.name
    last_pass = run(plan, [])
    stats = InputStats.joined(last_pass.stats)
    bad = stats.bad_tensors(plan, absurd_ratio)
    result = TensorResult(name, list(bad.values()))
    if bad:
        try:
            plan = without_sources(plan, set(bad))
        except ValueError as error:
            result.refusal = Refusal(f"{name} cannot do without it: {error}.", "Repair or replace the model.")
            return result
        if not skip_bad:
            return result
        last_pass = run(plan, [])
        stats = InputStats.joined(last_pass.stats)
    totals = []
    while last_pass.sums:
        totals.append(reduce(np.add, last_pass.sums))
        last_pass = run(plan, totals)

    peak = last_pass.peak
    if bad and plan.overrides and not peak <= absurd_ratio * max(stats.peaks.max(), LEAST_SCALE):
        cause = f"The damage in {name} is in a token that no other model has."
        result.refusal = Refusal(cause, "Repair or remove the model.")
    elif refusal := refusal_of_output(plan.output, peak):
        result.refusal = refusal
    else:
        result.done, result.models = True, [source.model for source in plan.sources]
        result.distances = squared_distances(stats.samples, plan.output.size)
    return result


def refusal_of_output(output: Tensor, peak: float) -> Refusal | None:
    """Refuses a merged tensor whose largest magnitude is not finite in its type."""
    if not np.isfinite(peak):
        return Refusal(f"Merging {output.name} gives a value that is not finite.", "Check the weights and parameters.")
    if not fits(peak, output.dtype):
        cause = f"Merging {output.name} gives {peak:.3g}, which overflows {CONFIG_NAMES[output.dtype]}."
        return Refusal(cause, "Set `out_dtype: bfloat16` or `float32`, and merge into a new folder.")
    return None


def without_sources(plan: TensorPlan, bad: set[int]) -> TensorPlan:
    """Returns the plan without the sources at these positions. Raises ValueError if it needs them."""
    sources = tuple(source for i, source in enumerate(plan.sources) if i not in bad)
    if not sources:
        raise ValueError("no healthy model is left")
    if plan.has_base and 0 in bad:
        raise ValueError("it is the base")
    rest = replace(plan, sources=sources, overrides=dict(plan.overrides))
    missing = rest.missing_tokens()  # those that only a bad input has still come from it
    for source in (plan.sources[i] for i in sorted(bad)):
        their_ids = missing if source.token_ids is None else source.token_ids[missing]
        for token_id, their_id in zip(missing.tolist(), their_ids.tolist(), strict=True):
            if their_id >= 0:
                rest.overrides.setdefault(token_id, EmbeddingOverride(source.model, source.tensor.name, their_id))
    first = 1 if plan.has_base else 0
    kept = [i - first for i in range(first, len(plan.sources)) if i not in bad]
    if len(kept) >= plan.method.models[0]:
        return replace(rest, method=plan.method.among(kept))
    copy_last = Linear(weight=np.eye(len(sources))[-1])  # the base stays, to fill in tokens that the last one lacks
    return replace(rest, method=copy_last, has_base=False)


def copy_tensor(plan: TensorPlan, checkpoints: Sequence[Checkpoint], writer: Sink) -> TensorResult:
    """Copies a buffer, such as position ids. Integers and booleans cannot be blended, so the inputs must be equal."""
    name = plan.output.name
    first, *others = plan.sources
    for start, values in checkpoints[first.model].blocks(first.tensor.name):
        for other in others:
            theirs = checkpoints[other.model].read_flat(other.tensor.name, start, start + len(values))
            if not np.array_equal(values, theirs):
                bad = BadTensor(other.model, other.tensor.name, "other integers than the first model's")
                refusal = Refusal(f"{name} cannot be merged.", "Use unquantized models of one architecture.")
                return TensorResult(name, [bad], refusal=refusal)
        writer.write(name, start, values)
    return TensorResult(name, done=True)
