"""Reads every value of one or several models, to find bad values and to measure how far apart the models are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from graft.core.progress import progress
from graft.models import tensor_names
from graft.models.checks import Finding, as_findings, index_in, weights_to_check
from graft.models.folder import Model
from graft.models.health import HEAL_FIX, TensorStats, as_float64, is_checkable, scan, squared_distances
from graft.models.writing.copying import THREADS
from graft.models.writing.plan import own_config
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

F16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
AT_ONCE = 256  # tensors, whose results wait in memory

_KINDS = {
    "non-finite": ("NaN or infinite", HEAL_FIX),
    "absurd": ("absurdly large", HEAL_FIX),
    "f16-overflow": ("too large for float16", "Keep it in bfloat16 or float32, in GGUF too."),
}


@dataclass(frozen=True)
class _Subject:
    """A model whose values are checked."""

    name: str
    model_type: str | None
    weights: Checkpoint


@dataclass
class _TensorResult:
    findings: list[Finding] = field(default_factory=list)
    healthy: dict[int, TensorStats] = field(default_factory=dict)  # by model
    nbytes: int = 0


def check_values(models: Sequence[Model]) -> tuple[list[Finding], np.ndarray]:
    """Returns the findings, and each pair's relative distance as a merge estimates it: NaN if they share no tensor."""
    subjects = [_Subject(model.name, own_config(model).model_type, weights_to_check(model)) for model in models]
    tensors = [tensor for subject in subjects for tensor in subject.weights.tensors.values() if is_checkable(tensor)]
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    findings, sums = [], np.zeros((2, len(models), len(models)))
    with progress("read", sum(t.nbytes for t in tensors), "bytes") as bar, ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(names), AT_ONCE):
            for result in pool.map(partial(_check_tensor, subjects), names[first : first + AT_ONCE]):
                findings += result.findings
                if len(result.healthy) > 1:
                    _add_distances(sums, result.healthy)
                bar.advance(result.nbytes)
    with np.errstate(invalid="ignore"):
        return findings, np.sqrt(sums[0] / sums[1])


def _check_tensor(subjects: Sequence[_Subject], name: str) -> _TensorResult:
    """Checks one tensor in each model.

    Only models of one type are a measure for each other: a healthy norm is 0.3 in one type, and 400 in another.
    """
    result, stats = _TensorResult(), {}
    for index, subject in enumerate(subjects):
        tensor = subject.weights.tensors.get(name)
        if tensor and is_checkable(tensor):
            result.nbytes += tensor.nbytes
            with as_findings(result.findings, subject.name, "file"):
                stats[index] = scan(subject.weights, name)
    for index, own in stats.items():
        relatives = [
            other
            for k, other in stats.items()
            if k != index
            and subjects[k].model_type == subjects[index].model_type
            and tensor_names.shapes_agree(name, own.tensor.shape, other.tensor.shape)
        ]
        fault = own.fault(relatives)
        if not fault:
            result.healthy[index] = own
        if fault or own.peak >= F16_OVERFLOW:
            result.findings += _count_bad_values(subjects[index], own.tensor, fault.bound if fault else np.inf)
    return result


def _count_bad_values(subject: _Subject, tensor: Tensor, bound: float) -> Iterator[Finding]:
    """Reads a suspect tensor again, to count each kind of bad value and find the first."""
    counts: Counter[str] = Counter()
    firsts: dict[str, tuple[int, float]] = {}
    for start, block in subject.weights.blocks(tensor.name):
        values = as_float64(block)
        sizes = np.abs(values)
        finite = np.isfinite(sizes)
        masks = ~finite, finite & (sizes > bound), finite & (sizes <= bound) & (sizes >= F16_OVERFLOW)
        for kind, mask in zip(_KINDS, masks, strict=True):
            if count := int(np.count_nonzero(mask)):
                counts[kind] += count
                firsts.setdefault(kind, (start + int(mask.argmax()), float(values[mask.argmax()])))
    for kind, (position, value) in firsts.items():
        (quality, fix), count = _KINDS[kind], counts[kind]
        amount = f"{count:,} values that are {quality}, first" if count > 1 else f"a value that is {quality}:"
        cause = f"{tensor.name} holds {amount} {value:g} at {index_in(tensor, position)}."
        if kind == "absurd" and abs(value) >= F16_OVERFLOW:
            cause += " It would overflow float16."
        yield Finding(subject.name, kind, cause, fix, tensor.name)


def _add_distances(sums: np.ndarray, stats: dict[int, TensorStats]) -> None:
    for shape in {each.tensor.shape for each in stats.values()}:
        samples = {index: each.sample for index, each in stats.items() if each.tensor.shape == shape}
        distances = squared_distances(np.stack(list(samples.values())), int(np.prod(shape)))
        sums[np.ix_([0, 1], list(samples), list(samples))] += distances
