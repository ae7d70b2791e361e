"""Decides which slices a job uses, asks for and gives back. It calls nothing, and reads no clock.

A request that waits holds quota, so a line cannot wait for one slice of 64 chips and two of 32 at once. Each line waits
for one pool at a time, the fastest first, and tries the next when that does not come. All lines wait side by side.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from graft.launch.clusters.backend import Progress, Workload
from graft.launch.clusters.tpu.grant import Line, Option, Pool
from graft.launch.clusters.tpu.slices import Phase, Slice
from graft.trainer.topology import parse_target

GATHER_SECONDS = 180  # that a ready slice waits for a faster shape whose slices are starting
IDLE_SECONDS = 900  # that a billed slice is kept without being of use: a job that is starting needs most of it
NOT_STARTED = Progress(seconds_left=None, restart_seconds=600)
_SLICE_EFFICIENCY = 0.98  # for each further slice, where the planner has not said

Speeds = Mapping[Option, float]  # in any unit. A shape that the job cannot use is missing


def rank(options: Sequence[Option], workload: Workload | None) -> dict[Option, float]:
    """Returns the speeds of those options that the work can use: by the plan, or else by hosts or peak FLOPs."""
    hours, hosts = (workload.hours, workload.hosts) if workload else (None, None)
    if hours is not None:
        options = [option for option in options if option.target in hours]
    if hosts:  # more would be idle
        fewest = min((option.hosts for option in options if option.hosts >= hosts), default=None)
        options = [option for option in options if option.hosts == fewest]

    def speed(option: Option) -> float:
        if hours is not None:
            return 1 / max(hours[option.target], 1e-12)
        if workload and workload.is_merge:  # which needs only the hosts' processors and network
            return option.hosts
        topology = parse_target(str(option.pool.type))
        return (topology.chip.flops or 1) * topology.devices * option.count * _SLICE_EFFICIENCY ** (option.count - 1)

    return {option: speed(option) for option in options}


@dataclass(frozen=True)
class Situation:
    lines: Sequence[Line]
    speeds: Speeds
    slices: Sequence[Slice]  # the job's own, in any phase
    others: Sequence[Pool] = ()  # one for each slice of someone else that counts against the grant
    in_use: Sequence[Slice] = ()
    progress: Progress = NOT_STARTED
    idle: Mapping[str, float] = field(default_factory=dict)  # seconds, by the key of each billed slice
    patience: Mapping[Pool, float] = field(default_factory=dict)  # seconds to wait in its queue
    passed_over: Sequence[Pool] = ()  # those that did not deliver, the latest last
    closed: Collection[Pool] = ()  # those that must not be asked at the moment


@dataclass
class Decision:
    use: Sequence[Slice]  # if a job that is running has others, it should restart on these
    create: list[Pool] = field(default_factory=list)
    delete: list[Slice] = field(default_factory=list)
    give_up: list[Pool] = field(default_factory=list)  # whose turn has ended


def decide(now: Situation) -> Decision:
    decision = Decision(_slices_to_use(now))
    kept = {each.key: each for each in (*now.in_use, *decision.use)}
    for line in now.lines:
        kept |= {each.key: each for each in _pursue(now, line, list(kept.values()), decision)}
    # One that is ENDING is left until it says why.
    decision.delete = [each for each in now.slices if each.key not in kept and each.phase is not Phase.ENDING]
    return decision


def fastest(speeds: Speeds, slices: Iterable[Slice]) -> list[Slice]:
    """Returns the fastest set of these slices that can work together, which may be empty."""
    pools: dict[Pool, list[Slice]] = {}
    for each in sorted(slices, key=lambda each: (len(each.name), each.name)):
        pools.setdefault(each.pool, []).append(each)
    option = _best(speeds, {pool: len(members) for pool, members in pools.items()})
    return pools[option.pool][: option.count] if option else []


def _slices_to_use(now: Situation) -> Sequence[Slice]:
    ready = fastest(now.speeds, (each for each in now.slices if each.phase is Phase.READY))
    if now.in_use:
        can_restart = ready and now.progress.seconds_left is not None
        is_better = can_restart and now.progress.restart_pays(_speed(now, now.in_use), _speed(now, ready))
        return ready if is_better else now.in_use
    coming = fastest(now.speeds, (each for each in now.slices if each.phase.is_live and each.phase is not Phase.QUEUED))
    if ready and now.progress.restart_pays(_speed(now, ready), _speed(now, coming)):
        return ready if any(now.idle.get(each.key, 0) >= GATHER_SECONDS for each in ready) else []
    return ready


def _pursue(now: Situation, line: Line, kept: list[Slice], decision: Decision) -> list[Slice]:
    """Adds the line's new requests to the decision, and returns the slices that it goes on waiting with."""
    own = [each for each in now.slices if line.holds(each.pool)]
    used = [each for each in kept if line.holds(each.pool)]
    allowed = line.chips - sum(pool.type.chips for pool in now.others if line.holds(pool))
    goals = _goals(now, line, used, allowed - _chips(used), _speed(now, decision.use))
    pending = [each for each in own if each.phase.is_live and each not in used and each.pool in goals]
    pending.sort(key=lambda each: (each.phase.value, -each.age))
    askable = [pool for pool in goals if pool not in now.closed]
    if not pending and not askable:
        return []
    pool = pending[0].pool if pending else askable[0]
    missing = goals[pool].count - sum(each.pool == pool for each in used)
    pending = [each for each in pending if each.pool == pool][:missing]
    if _has_waited_too_long(now, pending, has_other_choice=any(other != pool for other in askable)):
        decision.give_up.append(pool)
        return []
    if pool in askable:
        decision.create += [pool] * min(missing - len(pending), (allowed - _chips(own)) // pool.type.chips)
    return pending


def _goals(now: Situation, line: Line, used: list[Slice], free_chips: int, speed: float) -> dict[Pool, Option]:
    """Returns each pool's best shape that the line has room for, if it is worth a restart, in the order of asking."""
    options = []
    for pool in dict.fromkeys(option.pool for option in now.speeds if line.holds(option.pool)):
        most = sum(each.pool == pool for each in used) + max(0, free_chips) // pool.type.chips
        option = _best(now.speeds, {pool: most})
        if option and now.progress.restart_pays(speed, now.speeds[option]):
            options.append(option)
    turns = {pool: turn for turn, pool in enumerate(now.passed_over)}
    options.sort(key=lambda option: (turns.get(option.pool, -1), -now.speeds[option], option.count))
    return {option.pool: option for option in options}


def _has_waited_too_long(now: Situation, pending: list[Slice], has_other_choice: bool) -> bool:
    if billed := [each for each in pending if each.phase.is_billed]:
        return max(now.idle.get(each.key, 0) for each in billed) > IDLE_SECONDS
    late = [each.phase is Phase.QUEUED and each.age > now.patience.get(each.pool, math.inf) for each in pending]
    return has_other_choice and bool(late) and all(late)


def _best(speeds: Speeds, most: Mapping[Pool, int]) -> Option | None:
    possible = [Option(pool, count) for pool, limit in most.items() for count in range(1, limit + 1)]
    usable = [option for option in possible if option in speeds]
    return max(usable, key=lambda option: (speeds[option], -option.count), default=None)


def _speed(now: Situation, slices: Sequence[Slice]) -> float:
    return now.speeds.get(Option(slices[0].pool, len(slices)), 0) if slices else 0


def _chips(slices: Iterable[Slice]) -> int:
    return sum(each.pool.type.chips for each in slices)
