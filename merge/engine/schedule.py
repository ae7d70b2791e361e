"""Deals a plan out to hosts, and records what they finish."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from graft.core.errors import Problems
from graft.core.hosts import Hosts
from graft.core.progress import Bar, progress, warn
from graft.merge.engine.passes import PassResult
from graft.merge.engine.state import MergeState
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tensors import TensorResult, merge_tensor
from graft.merge.engine.tiling import max_passes, tiling
from graft.merge.engine.worker import MergeWorker

TASK_BYTES = 4 << 30  # of input. Work is recorded task by task, so a crash loses at most this on each host.
TASKS_PER_HOST = 6  # at the least


def run_plan(
    plans: list[TensorPlan], names: Sequence[str], worker: MergeWorker, state: MergeState, hosts: Hosts
) -> None:
    """Merges the tensors that the state lacks. Embedding and head go first: damage is most often there."""
    left = [plan for plan in plans if plan.output.name not in state.done]
    total = sum(plan.input_bytes for plan in plans)
    with progress("merge", total, "bytes", total - sum(plan.input_bytes for plan in left)) as bar:
        for first in (True, False):
            verdicts: list[TensorResult] = []
            for finished in _run([plan for plan in left if plan.has_token_rows == first], worker, hosts, bar):
                state.record(finished)
                verdicts += [verdict for verdict in finished if not verdict.done]
                for finding in (finding for verdict in finished if verdict.done for finding in verdict.findings):
                    warn(f"{names[finding.donor]} is left out of {finding.tensor}, where it holds {finding.problem}.")
                if verdicts and not first:
                    break
            _refuse(verdicts, names)


def _run(plans: list[TensorPlan], worker: MergeWorker, hosts: Hosts, bar: Bar) -> Iterator[list[TensorResult]]:
    share = sum(plan.input_bytes for plan in plans) / hosts.count
    task_bytes = min(TASK_BYTES, share / TASKS_PER_HOST)
    # A tensor that stays on one host is read once. One host alone splits it only to show progress.
    most_bytes = TASK_BYTES if hosts.count == 1 else share / 2
    batches: list[list[TensorPlan]] = []
    room = 0.0
    for plan in sorted(plans, key=lambda plan: -plan.input_bytes):
        if plan.input_bytes > most_bytes and not plan.is_copied and tiling(plan).parts > 1:
            before = bar.done
            run = partial(_split_pass, worker, hosts, bar, before + plan.input_bytes)
            verdict = merge_tensor(plan, run, worker.absurd_ratio, worker.skip_bad)
            bar.advance(before + plan.input_bytes - bar.done)
            yield [verdict]
        elif batches and plan.input_bytes <= room:
            batches[-1].append(plan)
            room -= plan.input_bytes
        else:
            batches.append([plan])
            room = task_bytes - plan.input_bytes
    if batches:
        for index, verdicts in hosts.spread(worker.merge_tensors, batches):
            bar.advance(sum(plan.input_bytes for plan in batches[index]))
            yield verdicts


def _split_pass(
    worker: MergeWorker, hosts: Hosts, bar: Bar, bar_end: float, plan: TensorPlan, totals: list[np.ndarray]
) -> PassResult:
    parts = tiling(plan).parts
    count = min(parts, hosts.count * math.ceil(plan.input_bytes / TASK_BYTES / hosts.count))
    tasks = [(plan, totals, range(parts * i // count, parts * (i + 1) // count)) for i in range(count)]

    def in_order() -> Iterator[PassResult]:
        early, next_index = {}, 0
        for index, outcome in hosts.spread(worker.run_parts, tasks):
            early[index] = outcome
            bar.advance(min(plan.input_bytes / count / max_passes(plan), bar_end - bar.done))
            while next_index in early:
                yield early.pop(next_index)
                next_index += 1

    return PassResult.joined(in_order())


def _refuse(verdicts: list[TensorResult], names: Sequence[str]) -> None:
    skip = "Add `on_bad_donor: skip` and run again, to keep the finished work and leave it out of that tensor."
    with Problems() as problems:
        for verdict in verdicts:
            for finding in verdict.findings:
                cause = f"{names[finding.donor]}: {finding.tensor} holds {finding.problem}."
                more, mend = verdict.failure or ("", skip)
                meant = " If the value is meant, raise `absurd_ratio`." * finding.problem.startswith("a value")
                problems.add(f"{cause} {more}".strip(), mend + meant)
            if verdict.failure and not verdict.findings:
                problems.add(*verdict.failure)
