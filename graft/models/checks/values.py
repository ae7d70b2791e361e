"""Reads every value of one or several models: which are bad, and how far apart the models are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from graft.core.progress import progress
from graft.models import tensor_names
from graft.models.checks.findings import Finding, as_findings
from graft.models.checks.scan import Scan, can_be_bad, judged_weights, place_in, scan, widened
from graft.models.checks.structure import own_config
from graft.models.folder import Model
from graft.models.health import ABSURD_RATIO, LEAST_SCALE
from graft.models.writing.copying import THREADS

F16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
AT_ONCE = 256  # tensors, whose results wait in memory

_HEAL = "Run `graft heal`, with the model that this one came from as --reference if you have it."
_KINDS = {
    "non-finite": ("NaN or infinite", _HEAL),
    "absurd": ("absurdly large", _HEAL),
    "f16-overflow": ("too large for float16", "Keep it in bfloat16 or float32, in GGUF too."),
}


@dataclass
class _Verdict:
    findings: list[Finding] = field(default_factory=list)
    sound: dict[int, Scan] = field(default_factory=dict)  # by model
    nbytes: int = 0


def examine_values(models: Sequence[Model]) -> tuple[list[Finding], np.ndarray]:
    """The findings, and each pair's relative distance as a merge estimates it: NaN if they share no tensor."""
    tensors = [t for model in models for t in judged_weights(model).tensors.values() if can_be_bad(t)]
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    families = [own_config(model).get("model_type") for model in models]
    findings, sums = [], np.zeros((2, len(models), len(models)))
    with progress("read", sum(t.nbytes for t in tensors), "bytes") as bar, ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(names), AT_ONCE):
            for verdict in pool.map(partial(_judge, models, families), names[first : first + AT_ONCE]):
                findings += verdict.findings
                if len(verdict.sound) > 1:
                    _add_distances(sums, verdict.sound)
                bar.advance(verdict.nbytes)
    with np.errstate(invalid="ignore"):
        return findings, np.sqrt(sums[0] / sums[1])


def _judge(models: Sequence[Model], families: Sequence[object], name: str) -> _Verdict:
    """Only models of one family are a measure for each other: a sound norm is 0.3 in one, and 400 in another."""
    verdict, scans = _Verdict(), {}
    for index, model in enumerate(models):
        if (tensor := (weights := judged_weights(model)).tensors.get(name)) and can_be_bad(tensor):
            verdict.nbytes += tensor.nbytes
            with as_findings(verdict.findings, model.name, "file"):
                scans[index] = scan(weights, name)
    for index, own in scans.items():
        kin = (other for k, other in scans.items() if k != index and families[k] == families[index])
        related = [other for other in kin if tensor_names.shapes_agree(name, own.tensor.shape, other.tensor.shape)]
        bound = np.inf if own.peak <= ABSURD_RATIO * LEAST_SCALE else own.bound(related)
        if own.is_sound(bound):
            verdict.sound[index] = own
        if not own.is_sound(bound) or own.peak >= F16_OVERFLOW:
            verdict.findings += _look_closer(models[index], own, bound)
    return verdict


def _look_closer(model: Model, scanned: Scan, bound: float) -> Iterator[Finding]:
    tensor = scanned.tensor
    counts: Counter[str] = Counter()
    firsts: dict[str, tuple[int, float]] = {}
    for start, values in judged_weights(model).blocks(tensor.name):
        sizes = np.abs(values := widened(values))
        finite = np.isfinite(sizes)
        masks = ~finite, finite & (sizes > bound), finite & (sizes <= bound) & (sizes >= F16_OVERFLOW)
        for kind, mask in zip(_KINDS, masks, strict=True):
            if count := int(np.count_nonzero(mask)):
                counts[kind] += count
                firsts.setdefault(kind, (start + int(mask.argmax()), float(values[mask.argmax()])))
    for kind, (position, value) in firsts.items():
        (quality, mend), count = _KINDS[kind], counts[kind]
        amount = f"{count:,} values that are {quality}, first" if count > 1 else f"a value that is {quality}:"
        cause = f"{tensor.name} holds {amount} {value:g} at {place_in(tensor, position)}."
        overflows = kind == "absurd" and abs(value) >= F16_OVERFLOW
        yield Finding(model.name, kind, cause + " It would overflow float16." * overflows, mend, tensor.name)


def _add_distances(sums: np.ndarray, scans: dict[int, Scan]) -> None:
    from graft.merge.engine.health import InputStats

    for shape in {each.tensor.shape for each in scans.values()}:
        alike = {index: each for index, each in scans.items() if each.tensor.shape == shape}
        survey = InputStats(
            np.array([each.peak for each in alike.values()]), np.stack([each.sample for each in alike.values()])
        )
        sums[np.ix_([0, 1], list(alike), list(alike))] += survey.distances(int(np.prod(shape)))
