"""Shares a merge's tensors among hosts, and records what they finish."""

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
from graft.weights.remote.scratch import scratch_bytes

TASK_BYTES = 4 << 30  # of input. Work is recorded task by task, so a crash loses at most this on each host.
TASKS_PER_HOST = 6  # at least
LAST_TASK_SHARE = 1 / 4  # of a full task. On several hosts the tasks shrink to this, so that all end together
READ_BYTES = 128 << 10  # what the wait for one read costs, as bytes


def run_plan(
    plans: list[TensorPlan], names: Sequence[str], worker: MergeWorker, state: MergeState, hosts: Hosts
) -> None:
    """Merges the tensors that are not done yet. `names` are the input models', for messages.

    The embedding and the head go first, and are both checked before the merge stops: damage is most often there.
    """
    left = [plan for plan in plans if plan.output.name not in state.done]
    total = sum(plan.input_bytes for plan in plans)
    with progress("merge", total, "bytes", total - sum(plan.input_bytes for plan in left)) as bar:
        for indexed_by_token in (True, False):
            failed: list[TensorResult] = []
            chosen = [plan for plan in left if plan.indexed_by_token == indexed_by_token]
            for results in _run(chosen, worker, hosts, bar):
                state.record(results)
                failed += [result for result in results if not result.done]
                warn_of_skipped(results, names)
                if failed and not indexed_by_token:
                    break
            refuse(failed, names)


def _run(plans: list[TensorPlan], worker: MergeWorker, hosts: Hosts, bar: Bar) -> Iterator[list[TensorResult]]:
    """Yields the results of each task as it ends. Large tensors are split between tasks, and the rest are batched."""
    share = sum(plan.input_bytes for plan in plans) / hosts.count
    # A tensor that stays on one host is read once. One host alone splits it only to show progress.
    max_bytes = TASK_BYTES if hosts.count == 1 else share / 2
    whole = []
    for plan in sorted(plans, key=lambda plan: -plan.input_bytes):
        if plan.input_bytes > max_bytes and not plan.is_copied and tiling(plan).parts > 1:
            before = bar.done
            run = partial(_split_pass, worker, hosts, bar, before + plan.input_bytes)
            result = merge_tensor(plan, run, worker.absurd_ratio, worker.skip_bad)
            bar.advance(before + plan.input_bytes - bar.done)
            yield [result]
        else:
            whole.append(plan)
    if batches := _batches(whole, hosts.count):
        for index, results in hosts.spread(worker.merge_tensors, batches):
            bar.advance(sum(plan.input_bytes for plan in batches[index]))
            yield results


def _batches(plans: list[TensorPlan], host_count: int) -> list[list[TensorPlan]]:
    """Groups tensors into tasks, in order."""
    costs = [plan.input_bytes + READ_BYTES * len(plan.sources) for plan in plans]
    left, room = sum(costs), 0.0
    full = min(TASK_BYTES, left / host_count / TASKS_PER_HOST)
    if host_count == 1 and left > TASK_BYTES:  # the disk and the threads are idle between two tasks
        full = TASK_BYTES
    smallest = full if host_count == 1 else LAST_TASK_SHARE * full
    batches: list[list[TensorPlan]] = []
    for plan, cost in zip(plans, costs, strict=True):
        if cost > room:
            batches.append([])
            room = min(full, max(smallest, left / host_count / 2))
        batches[-1].append(plan)
        left, room = left - cost, room - cost
    return batches


def _split_pass(
    worker: MergeWorker, hosts: Hosts, bar: Bar, bar_end: float, plan: TensorPlan, totals: list[np.ndarray]
) -> PassResult:
    """Runs one pass over a tensor whose parts are shared among the hosts."""
    parts = tiling(plan).parts
    # With one task each, a host gets the same parts in every pass, and finds them in its scratch space.
    is_cached = hosts.count > 1 and plan.input_bytes / hosts.count <= scratch_bytes()
    count = min(parts, hosts.count * (1 if is_cached else math.ceil(plan.input_bytes / TASK_BYTES / hosts.count)))
    tasks = [(plan, totals, range(parts * i // count, parts * (i + 1) // count)) for i in range(count)]

    def in_order() -> Iterator[PassResult]:
        early, next_index = {}, 0
        for index, result in hosts.spread(worker.run_parts, tasks):
            early[index] = result
            bar.advance(min(plan.input_bytes / count / max_passes(plan), bar_end - bar.done))
            while next_index in early:
                yield early.pop(next_index)
                next_index += 1

    return PassResult.joined(in_order())


def warn_of_skipped(results: list[TensorResult], names: Sequence[str]) -> None:
    for bad in (bad for result in results if result.done for bad in result.bad_inputs):
        warn(f"{names[bad.model]} is left out of {bad.tensor}, where it holds {bad.problem}.")


def refuse(failed: list[TensorResult], names: Sequence[str]) -> None:
    """Reports every tensor that could not be merged."""
    skip = "Add `on_bad_donor: skip` and run again, to keep the finished work and leave it out of that tensor."
    with Problems() as problems:
        for result in failed:
            for bad in result.bad_inputs:
                cause, fix = f"{names[bad.model]}: {bad.tensor} holds {bad.problem}.", skip
                if result.refusal:
                    cause, fix = f"{cause} {result.refusal.cause}", result.refusal.fix
                if bad.is_absurd:
                    fix += " If the value is intended, raise `absurd_ratio`."
                problems.add(cause, fix)
            if result.refusal and not result.bad_inputs:
                problems.add(*result.refusal)
