"""A merge's weights, computed as they are read. They have the bytes that the written merge would have."""

import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Any

import numpy as np
from upath import UPath

from graft.core.hosts import usable_cores
from graft.merge.config import MergeConfig
from graft.merge.engine.passes import Gather, Pass, PassResult
from graft.merge.engine.reader import TileReader
from graft.merge.engine.schedule import refuse, warn_of_skipped
from graft.merge.engine.statistics import Statistics
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tensors import TensorResult, copy_tensor, merge_tensor, refusal_of_output, without_sources
from graft.merge.engine.tiling import choose_resources
from graft.merge.engine.worker import in_order, single_threaded_blas
from graft.weights.dtypes import NUMPY
from graft.weights.reader import Checkpoint

STATISTICS_SHARE = 1 / 4  # of `memory`
KEPT_PARTS = 2  # that were read only in part, since the next read often goes on there


def new_statistics(config: MergeConfig) -> Statistics:
    return Statistics(int(STATISTICS_SHARE * config.memory))


@dataclass
class _Window:
    """Takes those of a tensor's values that fall within `values`, which begins at `start`."""

    start: int = 0
    values: np.ndarray = field(default_factory=lambda: np.empty(0))

    def write(self, name: str, start: int, values: np.ndarray) -> None:
        first, stop = max(start, self.start), min(start + len(values), self.start + len(self.values))
        if first < stop:
            self.values[first - self.start : stop - self.start] = values[first - start : stop - start]


class MergedWeights(Checkpoint):
    """The first read of a tensor checks its inputs and finds its statistics. Any read computes the parts it covers."""

    def __init__(
        self,
        plans: Sequence[TensorPlan],
        inputs: Sequence[Checkpoint],
        names: Sequence[str],
        config: MergeConfig,
        fingerprint: str,
        statistics: Statistics | None = None,
    ) -> None:
        super().__init__([])
        self.plans, self.inputs, self.names, self.config = {p.output.name: p for p in plans}, inputs, names, config
        self.tensors = {name: plan.output for name, plan in self.plans.items()}
        self.fingerprint, self.metadata = fingerprint, {"format": "pt"}
        self.remote_bytes = sum(each.remote_bytes for each in inputs)
        self._statistics, self._cores = statistics or new_statistics(config), config.threads or usable_cores()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by size. Their threads hold buffers, and end with this object
        self._lock = threading.Lock()
        self._latest: tuple[str, TileReader, list[np.ndarray]] | None = None
        self._kept: dict[tuple[str, int], _Window] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MergedWeights, (list(self.plans.values()), self.inputs, self.names, self.config, self.fingerprint)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        plan = self.plans[name]
        if not 0 <= start <= stop <= plan.output.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        with self._lock, single_threaded_blas():
            if plan.is_copied:
                if name not in self._statistics.bad_inputs:
                    self._accept(copy_tensor(plan, self.inputs, _Window()))
                    self._statistics.bad_inputs[name] = set()
                first = plan.sources[0]
                values = self.inputs[first.model].read_flat(first.tensor.name, start, stop, ahead=ahead)
                return self._filled(out, values.astype(NUMPY[plan.output.dtype], copy=False))
            out = np.empty(stop - start, NUMPY[plan.output.dtype]) if out is None else out
            if start < stop:
                self._compute(name, _Window(start, out.view(NUMPY[plan.output.dtype]).reshape(stop - start)))
            return out

    @staticmethod
    def _filled(out: np.ndarray | None, values: np.ndarray) -> np.ndarray:
        if out is None:
            return values
        out.view(values.dtype).reshape(values.shape)[:] = values
        return out

    def _compute(self, name: str, wanted: _Window) -> None:
        """Merges whole parts, since a method that ranks values must see a part's tiles in order."""
        if not self._latest or self._latest[0] != name:
            reader = self._reader(self._healthy(self.plans[name].unpacked()))
            self._latest = name, reader, self._totals(reader)
        _, reader, totals = self._latest
        stop, windows = wanted.start + len(wanted.values), {}
        for part in range(wanted.start // reader.tiling.part, -(-stop // reader.tiling.part)):
            begin, end = reader.tiling.span(part)
            if kept := self._kept.get((name, part)):
                wanted.write(name, kept.start, kept.values)
            elif wanted.start <= begin and end <= stop:
                windows[part] = wanted
            else:
                windows[part] = _Window(begin, np.empty(end - begin, wanted.values.dtype))
        last_pass = Pass(reader, totals, _ByPart(windows, reader.tiling.part), self.config.seed, checks_health=False)
        if refusal := refusal_of_output(reader.plan.output, self._run(last_pass, list(windows)).peak):
            self._accept(TensorResult(name, refusal=refusal))
        for part, window in windows.items():
            if window is not wanted:
                wanted.write(name, window.start, window.values)
                self._kept = dict([*self._kept.items(), ((name, part), window)][-KEPT_PARTS:])

    def _healthy(self, plan: TensorPlan) -> TensorPlan:
        """Returns the plan without its bad inputs, or refuses them, as a merge does."""
        name, bad_inputs = plan.output.name, self._statistics.bad_inputs

        def run(current: TensorPlan, totals: list[np.ndarray]) -> PassResult:
            this = Pass(self._reader(current), totals, _Window(), self.config.seed)
            if not isinstance(this.step, Gather):
                return PassResult() if totals and current is plan else self._run(this)
            result = self._run(this)
            self._statistics.put(*_key(current, len(totals), this.step), reduce(np.add, result.sums))
            return result

        if name not in bad_inputs:
            result = merge_tensor(plan, run, self.config.absurd_ratio, self.config.on_bad_donor == "skip")
            self._accept(result)
            bad = {(each.model, each.tensor) for each in result.bad_inputs}
            bad_inputs[name] = {i for i, source in enumerate(plan.sources) if (source.model, source.tensor.name) in bad}
        return without_sources(plan, bad_inputs[name]) if bad_inputs[name] else plan

    def _totals(self, reader: TileReader) -> list[np.ndarray]:
        """Returns the totals of all passes but the last."""
        totals: list[np.ndarray] = []
        while True:
            this = Pass(reader, totals, _Window(), self.config.seed, checks_health=False)
            if not isinstance(this.step, Gather):
                return totals
            key = _key(reader.plan, len(totals), this.step)
            if (total := self._statistics.get(*key)) is None:
                self._statistics.put(*key, total := reduce(np.add, self._run(this).sums))
            totals = [*totals, total]

    def _reader(self, plan: TensorPlan) -> TileReader:
        memory = int((1 - STATISTICS_SHARE) * self.config.memory)
        return TileReader(plan, self.inputs, choose_resources(plan, memory, self._cores, UPath()))

    def _run(self, this: Pass, parts: Sequence[int] | None = None) -> PassResult:
        threads = this.reader.resources.threads
        if threads not in self._pools:
            self._pools = {threads: ThreadPoolExecutor(threads)}
        parts = range(this.reader.tiling.parts) if parts is None else parts
        result = PassResult.joined(in_order(self._pools[threads], this.over, parts, threads + 1))
        this.reader.require_unchanged()
        return result

    def _accept(self, result: TensorResult) -> None:
        if not result.done:
            refuse([result], self.names)
        warn_of_skipped([result], self.names)


@dataclass
class _ByPart:
    windows: dict[int, _Window]
    part_size: int

    def write(self, name: str, start: int, values: np.ndarray) -> None:
        self.windows[start // self.part_size].write(name, start, values)


def _key(plan: TensorPlan, number: int, gather: Gather) -> tuple[Hashable, Hashable]:
    """Returns what names a pass's total, and the parameters that the total depends on."""
    method = plan.method
    names = [] if gather.fixed else [each.name for each in fields(method) if each.name not in method.only_in_last_pass]
    given = tuple((name, np.asarray(getattr(method, name)).tobytes()) for name in names)
    return (plan.output.name, len(plan.sources), number), (gather.fixed, given)
