"""Gets and releases a cluster's slices: it looks at what exists, and carries out what `choice` decides.

Slices are found by their label, so a new process adopts whatever the last one asked for.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from graft.core.errors import InputError, JobError
from graft.core.progress import note, warn
from graft.launch.clusters.backend import Progress
from graft.launch.clusters.tpu.choice import NOT_STARTED, Decision, Situation, Speeds, decide
from graft.launch.clusters.tpu.grant import Line, Pool
from graft.launch.clusters.tpu.slices import Phase, Refusal, Slice, SliceService, SliceSpec, slice_name
from graft.launch.clusters.tpu.startup import ORPHAN_SECONDS

PAUSE_SECONDS = 60  # before a pool that refused is asked again
REST_SECONDS = 3600  # before a pool is asked again whose slice was of no use
POLL_SECONDS = 5
ADDRESS_FIX = "Raise the region's quota of in-use IP addresses to one for each host, or set `internal_ips: true`."


@dataclass
class PoolHistory:
    """What this process has learned about the pools."""

    first_patience: float
    longest_patience: float
    passed_over: list[Pool] = field(default_factory=list)
    misses: Counter[Pool] = field(default_factory=Counter)
    closed_until: dict[Pool, float] = field(default_factory=dict)
    refusals: dict[Pool, Refusal] = field(default_factory=dict)
    proven: set[Pool] = field(default_factory=set)  # those that have given a slice

    def patience(self, pool: Pool) -> float:
        """Doubles with each turn, since a request that is withdrawn loses its place in the queue."""
        return min(self.first_patience * 2 ** min(self.misses[pool], 20), self.longest_patience)

    def pass_over(self, pool: Pool, closed_until: float = 0) -> None:
        self.passed_over = [*(other for other in self.passed_over if other != pool), pool]
        self.closed_until[pool] = max(closed_until, self.closed_until.get(pool, 0))

    def delivered(self, pool: Pool) -> None:
        """Lets the pool's line start again from its fastest shape in that zone."""
        self.proven.add(pool)
        line = Line((pool.zone,), pool.type.generation, 0, pool.spot)
        self.passed_over = [other for other in self.passed_over if not line.holds(other)]
        self.misses = Counter({other: count for other, count in self.misses.items() if not line.holds(other)})


@dataclass
class SliceAllocator:
    service: SliceService
    cluster: str
    lines: Sequence[Line]
    speeds: Speeds
    history: PoolHistory
    is_shared: bool  # whether the slices of others count against the lines
    clock: Callable[[], float] = time.time  # which runs on while a laptop sleeps
    wrap_up_time: float = math.inf  # from then on, even a slice at work may delete itself for the deadline

    is_persistent: bool = False  # the cluster outlives its jobs, so it keeps the slices that one of them does not need
    members: Sequence[str] = ()  # the keys of the slices that are in use
    slices: dict[str, Slice] = field(default_factory=dict)  # as last seen, by key
    others: list[Pool] = field(default_factory=list)
    foreign: set[str] = field(default_factory=set)  # the keys that others have taken
    leaving: dict[str, Phase] = field(default_factory=dict)  # being deleted by this process, since that phase
    idle_since: dict[str, float] = field(default_factory=dict)
    vouched: dict[str, float] = field(default_factory=dict)  # when a live slice was last known to be no orphan

    @property
    def in_use(self) -> list[Slice]:
        return [self.slices[key] for key in self.members if key in self.slices]

    @property
    def loss(self) -> str | None:
        """Says what has become of a slice that was in use, if one has gone."""
        for key in self.members:
            if key not in self.slices:
                return f"The slice {key} has gone"
            if not (found := self.slices[key]).phase.is_billed:
                return f"{found} {'was preempted' if found.phase is Phase.ENDING else found.detail}"
        return None

    def observe(self) -> None:
        """Reads the state of the slices, and changes nothing. Raises JobError if a person has deleted one."""
        self._read()
        now = self.clock()
        for key, when in list(self.vouched.items()):
            found = self.slices.get(key)
            if found and found.phase.is_live:
                continue
            may_delete_itself = now >= min(when + ORPHAN_SECONDS / 2, self.wrap_up_time)
            by_hand = (not found or found.phase is Phase.REMOVED) and not may_delete_itself
            if by_hand and (key in self.members or not self.members):
                cause = f"Someone has stopped or deleted the slice {key}, so graft does not ask for another."
                raise JobError(cause, "Run the same command to resume on a new slice.")
            del self.vouched[key]
        for key, found in self.slices.items():
            if found.phase.is_live and not (found.phase.is_billed and key in self.vouched):
                self.vouched[key] = now
            if found.phase.is_billed and key not in self.idle_since:
                self.history.delivered(found.pool)
            if found.phase.is_billed and (key in self.members or key not in self.idle_since):
                self.idle_since[key] = now
        self.idle_since = {key: when for key, when in self.idle_since.items() if key in self.slices}

    def vouch(self) -> None:
        """Notes that the slices in use are at work, so that they will not delete themselves for a while."""
        self.vouched |= {each.key: self.clock() for each in self.in_use if each.phase.is_live}

    def step(self, spec: Callable[[str, Pool], SliceSpec], progress: Progress = NOT_STARTED) -> Decision:
        """Takes one step towards the best slices, from what was last observed. `spec` takes a slice's name."""
        self._refuse_foreign_slices()
        for found in self.slices.values():
            if found.refusal:
                self._on_refusal(found.pool, found.refusal)
        now = self.clock()
        decision = decide(self._situation(now, progress))
        if self.is_persistent:
            pools = {option.pool for option in self.speeds}
            decision.delete = [x for x in decision.delete if not (x.phase is Phase.READY and x.pool in pools)]
        for pool in decision.give_up:
            was_billed = any(each.pool == pool and each.phase.is_billed for each in decision.delete)
            self.history.pass_over(pool, now + REST_SECONDS if was_billed else 0)
            self.history.misses[pool] += 1
        self.delete(decision.delete)
        decision.create = self._create(decision.create, spec)
        if not self.slices and not decision.create:
            self._refuse_if_hopeless()
        return decision

    def delete(self, slices: Iterable[Slice]) -> None:
        for found in slices:
            phase = self.leaving.setdefault(found.key, found.phase)
            self.vouched.pop(found.key, None)
            self.service.delete(found, even_if_started=phase is not Phase.QUEUED)

    def release(self) -> None:
        """Deletes the slices, and returns once they have gone, since a dead slice holds quota too."""
        self.members, self.vouched = (), {}
        announced: set[str] = set()
        while self._read():
            for found in self.slices.values():
                self.leaving[found.key] = Phase.REMOVED
                if found.key not in announced:
                    note(f"Deleting the slice {found.name} in {found.pool.zone}.")
            self.delete(self.slices.values())
            if announced >= self.slices.keys():
                time.sleep(POLL_SECONDS)
            announced |= self.slices.keys()

    def refusal_reasons(self) -> str:
        refusals = sorted(self.history.refusals.items(), key=lambda pair: pair[0].zone)
        return "; ".join(dict.fromkeys(f"{pool.zone}: {why.reason.rstrip('.')}" for pool, why in refusals))

    def _read(self) -> Collection[Slice]:
        slices: dict[str, Slice] = {}
        others, foreign = [], set()
        for zone in dict.fromkeys(zone for line in self.lines for zone in line.zones):
            listed = self.service.requests(zone) + (self.service.unqueued(zone) if self.is_shared else [])
            foreign |= {f"{zone}/{each.name}" for each in listed if each.cluster != self.cluster}
            others += [pool for each in listed if each.cluster != self.cluster for pool in each.pools]
            names = {each.name for each in listed if each.cluster == self.cluster}
            names |= {each.name for each in self.slices.values() if each.pool.zone == zone}  # a list may lag behind
            found = (self.service.find(zone, name, self.cluster) for name in sorted(names))
            slices |= {each.key: each for each in found if each}
        # A request may leave the queue just as it is withdrawn, and is then worth keeping.
        granted = {key for key, each in slices.items() if each.phase.is_live and each.phase is not Phase.QUEUED}
        self.leaving = {
            key: phase
            for key, phase in self.leaving.items()
            if key in slices and not (phase is Phase.QUEUED and key in granted)
        }
        slices |= {key: replace(slices[key], phase=Phase.REMOVED, refusal=None) for key in self.leaving}
        self.slices, self.others, self.foreign = slices, others if self.is_shared else [], foreign
        return slices.values()

    def _situation(self, now: float, progress: Progress) -> Situation:
        history = self.history
        return Situation(
            self.lines,
            self.speeds,
            list(self.slices.values()),
            self.others,
            self.in_use,
            progress,
            idle={key: now - when for key, when in self.idle_since.items()},
            patience={each.pool: history.patience(each.pool) for each in self.slices.values()},
            passed_over=history.passed_over,
            closed={pool for pool, until in history.closed_until.items() if now < until},
        )

    def _create(self, pools: list[Pool], spec: Callable[[str, Pool], SliceSpec]) -> list[Pool]:
        """Asks for slices, and returns the pools of those that were not refused."""
        asked, refused = [], set()
        for pool in (pool for pool in pools if pool not in refused):
            # The first free name, so that a request whose answer was lost is only repeated.
            names = (slice_name(self.cluster, index) for index in itertools.count())
            name = next(name for name in names if f"{pool.zone}/{name}" not in {*self.slices, *self.foreign})
            try:
                self.service.create(spec(name, pool))
            except Refusal as refusal:
                self._on_refusal(pool, refusal)
                refused.add(pool)
            else:
                new = Slice(name, pool, Phase.QUEUED, "was asked for")
                self.slices[new.key] = new
                asked.append(pool)
        return asked

    def _on_refusal(self, pool: Pool, refusal: Refusal) -> None:
        pause = math.inf if refusal.permanent else PAUSE_SECONDS
        has_others = any(each.phase.is_live for each in self.slices.values())
        if refusal.of_addresses and has_others:
            pause = REST_SECONDS  # the job's other slices may be what holds them
        elif refusal.of_addresses and pool in self.history.proven:
            pause = PAUSE_SECONDS  # the quota was enough before, so it is only in use
        goes_on = pause < math.inf or has_others or any(option.pool != pool for option in self.speeds)
        if refusal.permanent and goes_on and self.history.refusals.get(pool) != refusal:
            fix = f" {ADDRESS_FIX}" if refusal.of_addresses else ""
            warn(f"{pool.zone} gives no further {pool.type}: {refusal.reason.rstrip('.')}.{fix}")
        self.history.refusals[pool] = refusal
        self.history.pass_over(pool, self.clock() + pause)

    def _refuse_if_hopeless(self) -> None:
        pools = dict.fromkeys(option.pool for option in self.speeds)
        if all(self.history.closed_until.get(pool) == math.inf for pool in pools):
            types = " or ".join(dict.fromkeys(str(pool.type) for pool in pools))
            fix = "Check the types, the zones and `spot` in the cluster file against your grant or quota."
            if any(refusal.of_addresses for refusal in self.history.refusals.values()):
                fix = ADDRESS_FIX
            raise InputError(f"No zone will give a {types}. {self.refusal_reasons()}.", fix)

    def _refuse_foreign_slices(self) -> None:
        """Refuses to work beside a slice that has the cluster's name and is not what the cluster file says."""
        for key in sorted(self.foreign):
            zone, _, name = key.partition("/")
            if name == self.cluster:
                cause = f"A queued resource named {name} exists in {zone}, and graft did not make it."
                raise InputError(cause, "Delete it, or use another name: a job's comes from its output folder.")
        for found in self.slices.values():
            if found.phase.is_billed and not any(line.allows(found.pool) for line in self.lines):
                kind = "spot" if found.pool.spot else "on demand"
                cause = f"{found} ({kind}) is not a slice that the cluster file allows."
                raise InputError(cause, "Release it with `graft cluster down`, and run this again.")
