"""Takes one tensor through its passes, and judges what they find."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from graft.merge.engine.health import BadTensor, InputStats
from graft.merge.engine.passes import PassResult, fits
from graft.merge.engine.tensor_plan import EmbeddingOverride, TensorPlan
from graft.merge.methods.linear import Linear
from graft.models.health import LEAST_SCALE
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.reader import Checkpoint
from graft.weights.writer import Writer

RunPass = Callable[[TensorPlan, list[np.ndarray]], PassResult]


@dataclass
class TensorResult:
    tensor: str
    findings: list[BadTensor] = field(default_factory=list)  # if the tensor is done, these donors were left out
    done: bool = False
    failure: tuple[str, str] | None = None  # a cause and a mend, where leaving a donor out would not help
    donors: list[int] = field(default_factory=list)
    distances: tuple[np.ndarray, np.ndarray] | None = None  # between `donors`


def merge_tensor(plan: TensorPlan, run: RunPass, absurd_ratio: float, skip_bad: bool) -> TensorResult:
    name = plan.output.name
    verdict = TensorResult(name)
    outcome = run(plan, [])
    survey = InputStats.joined(outcome.surveys)
    if bad := survey.findings(plan, absurd_ratio):
        verdict.findings = list(bad.values())
        try:
            plan = _without(plan, set(bad))
        except ValueError as error:
            return replace(verdict, failure=(f"{name} cannot do without it: {error}.", "Repair or replace the model."))
        if not skip_bad:
            return verdict
        outcome = run(plan, [])
        survey = InputStats.joined(outcome.surveys)
    totals = []
    while outcome.sums:
        totals.append(reduce(np.add, outcome.sums))
        outcome = run(plan, totals)

    if bad and plan.given and not outcome.peak <= absurd_ratio * max(survey.peaks.max(), LEAST_SCALE):
        verdict.failure = f"The damage in {name} is in a row that no other donor has.", "Repair or remove the model."
    elif not np.isfinite(outcome.peak):
        verdict.failure = f"Merging {name} gives a value that is not finite.", "Check the weights and parameters."
    elif not fits(outcome.peak, plan.output.dtype):
        cause = f"Merging {name} gives {outcome.peak:.3g}, which overflows {CONFIG_NAMES[plan.output.dtype]}."
        verdict.failure = cause, "Set `out_dtype: bfloat16` or `float32`, and merge into a new folder."
    else:
        verdict.done, verdict.donors = True, [source.donor for source in plan.sources]
        verdict.distances = survey.distances(plan.output.size)
    return verdict


def _without(plan: TensorPlan, bad: set[int]) -> TensorPlan:
    sources = tuple(source for i, source in enumerate(plan.sources) if i not in bad)
    if not sources or (plan.has_base and 0 in bad):
        raise ValueError("it is the base" if sources else "no sound donor is left")
    given = dict(plan.given)
    if all(source.rows is not None for source in sources):  # rows that only a bad donor has still come from it
        orphaned = np.all([source.rows < 0 for source in sources if source.rows is not None], axis=0)
        for source in (plan.sources[i] for i in sorted(bad)):
            rows = np.arange(len(orphaned)) if source.rows is None else source.rows
            for row in np.flatnonzero(orphaned & (rows >= 0)):
                given.setdefault(int(row), EmbeddingOverride(source.donor, source.tensor.name, int(rows[row])))
    kept = [i - plan.has_base for i in range(plan.has_base, len(plan.sources)) if i not in bad]
    if len(kept) >= plan.method.models[0]:
        return replace(plan, sources=sources, given=given, method=plan.method.among(kept))
    last_alone = Linear(weight=np.eye(len(sources))[-1])  # the base stays, to fill rows that the last one lacks
    return replace(plan, sources=sources, given=given, method=last_alone, has_base=False)


def copy_tensor(plan: TensorPlan, donors: Sequence[Checkpoint], writer: Writer) -> TensorResult:
    """Integers and booleans are buffers, such as position ids. They cannot be blended, so they must be equal."""
    first, *others = plan.sources
    for start, values in donors[first.donor].blocks(first.tensor.name):
        for other in others:
            if not np.array_equal(values, donors[other.donor].read_flat(other.tensor.name, start, start + len(values))):
                finding = BadTensor(other.donor, other.tensor.name, "other integers than the first model's")
                failure = f"{plan.output.name} cannot be merged.", "Use unquantized models of one architecture."
                return TensorResult(plan.output.name, [finding], failure=failure)
        writer.write(plan.output.name, start, values)
    return TensorResult(plan.output.name, done=True)
