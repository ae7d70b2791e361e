"""A month of a random grant on a simulated clock: the real allocator and policy, and waiting for each fixed shape.

Each line's free chips, and the largest slice among them, change every few hours. A spot slice is preempted when the
free chips fall below what is held, and at random, in proportion to its size. Another team may hold a part of a line.
"""

import random
from bisect import bisect_right
from dataclasses import dataclass, replace
from types import SimpleNamespace

from graft.launch.clusters.backend import Progress
from graft.launch.clusters.tpu.allocator import PoolHistory, SliceAllocator
from graft.launch.clusters.tpu.backend import PATIENCE_SECONDS
from graft.launch.clusters.tpu.choice import rank
from graft.launch.clusters.tpu.grant import Line, Pool, SliceType
from graft.launch.clusters.tpu.slices import Listed, Phase, Refusal, Slice

HOUR, MONTH = 3600, 30 * 24 * 3600
START_SECONDS = 300  # from the queue to READY
RESTART_SECONDS = 600
LOST_SECONDS = 450  # of training, at a preemption: half of the time between two checkpoints
CLUSTER = "graft-month"


@dataclass
class World:
    lines: list
    speeds: dict
    others: dict  # by line: the pool of another team's slice
    capacity: dict  # by line: each time, the free chips from then on, and the largest slice
    preemptions: list  # each time, its line, and the chip that it hits

    @classmethod
    def random(cls, seed):
        chance, lines, others, capacity, preemptions = random.Random(seed), [], {}, {}, []
        for zone, generation in zip("abc", chance.sample(["v4", "v5e", "v6e"], chance.randint(1, 3)), strict=False):
            chips = chance.choice([32, 48, 64, 64, 128])
            lines.append(line := Line((f"europe-west4-{zone}",), generation, chips, spot=chance.random() < 0.8))
            if chance.random() < 0.25:
                others[line] = Pool(line.zones[0], SliceType(generation, 16), line.spot)
            scarcity, capacity[line] = chance.uniform(0.2, 0.8), []
            for time in [0, *_times(chance, 6 * HOUR)]:
                free = chips if chance.random() > scarcity else chance.choice([0, 0, chips // 4, chips // 2])
                capacity[line].append((time, free, chance.choice([16, 32, 32, 128])))
            if line.spot:
                preemptions += [(time, line, chance.randrange(chips)) for time in _times(chance, 12 * HOUR)]
        smallest = chance.choice([4, 8, 16])  # on which the model fits
        options = [option for line in lines for option in line.options() if option.pool.type.chips >= smallest]
        return cls(lines, rank(options, None), others, capacity, sorted(preemptions, key=lambda event: event[0]))


def _times(chance, mean):
    times = [chance.expovariate(1 / mean)]
    while times[-1] < MONTH:
        times.append(times[-1] + chance.expovariate(1 / mean))
    return times[:-1]


class Cloud:
    """A `SliceService` in memory, which asserts that no request leaves the grant."""

    def __init__(self, world):
        self.world, self.now, self.slices, self.asked_at, self.ready_at = world, 0.0, {}, {}, {}
        self.preemptions = list(reversed(world.preemptions))
        changes = [time for line in world.lines for time, *_ in world.capacity[line]]
        self.events = [*sorted([*changes, *(time for time, *_ in world.preemptions)]), MONTH]
        self.has_changed = False

    def requests(self, zone):
        other = [Listed("other", None, (pool,)) for pool in self.world.others.values() if pool.zone == zone]
        return other + [Listed(x.name, CLUSTER, (x.pool,)) for x in self.slices.values() if x.pool.zone == zone]

    def unqueued(self, zone):
        return []

    def find(self, zone, name, cluster):
        found = self.slices.get(key := f"{zone}/{name}")
        return replace(found, age=self.now - self.asked_at[key]) if found and found.phase is Phase.QUEUED else found

    def create(self, spec):
        [line] = [line for line in self.world.lines if line.allows(spec.pool)]
        held = [each.pool for each in self.slices.values() if line.holds(each.pool)]  # dead ones too
        held += [self.world.others[line]] if line in self.world.others else []
        assert sum(pool.type.chips for pool in (*held, spec.pool)) <= line.chips
        new = Slice(spec.name, spec.pool, Phase.QUEUED)
        assert new.key not in self.slices
        self.slices[new.key], self.asked_at[new.key], self.has_changed = new, self.now, True

    def delete(self, found, even_if_started):
        self.has_changed = True
        if self.slices[found.key].phase is not Phase.STARTING:
            del self.slices[found.key]

    def wait(self, longest):
        """Moves the clock on to when there may next be something to do, and returns the seconds that passed."""
        soon = [time for time in self.ready_at.values() if time > self.now]
        before, next_event = self.now, self.events[bisect_right(self.events, self.now)]
        self.now = min(next_event, self.now + (30 if self.has_changed else longest), *soon)
        self.has_changed = False
        while self.preemptions and self.preemptions[-1][0] <= self.now:
            _, line, chip = self.preemptions.pop()
            for found in self._granted(line):
                if 0 <= chip < found.pool.type.chips:
                    self._become(found, Phase.LOST)
                chip -= found.pool.type.chips
        for line in self.world.lines:
            self._follow_capacity(line)
        return self.now - before

    def _follow_capacity(self, line):
        changes = self.world.capacity[line]
        _, free, largest = changes[bisect_right(changes, self.now, key=lambda change: change[0]) - 1]
        for found in self._granted(line):
            if line.spot and found.pool.type.chips > free:
                self._become(found, Phase.LOST)
                continue
            free -= found.pool.type.chips
            if found.phase is Phase.STARTING and self.now >= self.ready_at[found.key]:
                self._become(found, Phase.READY)
        for found in list(self.slices.values()):
            if found.phase is Phase.QUEUED and line.holds(found.pool):
                if found.pool.type.chips <= min(free, largest):
                    free, self.ready_at[found.key] = free - found.pool.type.chips, self.now + START_SECONDS
                    self._become(found, Phase.STARTING)
                elif self.now - self.asked_at[found.key] > 5 * HOUR:
                    self._become(found, Phase.FAILED, refusal=Refusal("There is no capacity.", permanent=False))

    def _granted(self, line):
        return [x for x in self.slices.values() if x.phase in (Phase.STARTING, Phase.READY) and line.holds(x.pool)]

    def _become(self, found, phase, **more):
        self.slices[found.key], self.has_changed = replace(found, phase=phase, **more), True


class Training:
    """Counts work in seconds times speed, which is proportional to tokens."""

    def __init__(self):
        self.work = self.speed = self.seconds = 0

    def restart(self, speed, preempted=False):
        self.work += self.speed * max(0, self.seconds - RESTART_SECONDS - (LOST_SECONDS if preempted else 0))
        self.speed, self.seconds = speed, 0
        return self.work


def with_graft(world):
    """Returns a month's work. The loop is the controller's: it trains, restarts, and at the end releases."""
    cloud, training = Cloud(world), Training()
    history = PoolHistory(*PATIENCE_SECONDS)
    allocator = SliceAllocator(cloud, CLUSTER, world.lines, world.speeds, history, True, clock=lambda: cloud.now)
    speeds = {(option.pool, option.count): speed for option, speed in world.speeds.items()}
    while cloud.now < MONTH:
        allocator.observe()
        if allocator.loss:
            allocator.members = ()
            training.restart(0, preempted=True)
        progress = Progress(MONTH - cloud.now if training.seconds > RESTART_SECONDS else None, RESTART_SECONDS)
        use = allocator.step(lambda name, pool: SimpleNamespace(name=name, pool=pool), progress).use
        if use and use != allocator.in_use:
            allocator.members, cloud.has_changed = [each.key for each in use], True
            training.restart(speeds[use[0].pool, len(use)])
        waiting = [each for each in allocator.slices.values() if each.key not in allocator.members]
        turns = [history.patience(each.pool) - each.age + 1 for each in waiting if each.phase is Phase.QUEUED]
        has_spare = any(each.phase is Phase.READY for each in waiting)
        training.seconds += cloud.wait(120 if has_spare else min([HOUR, *(turn for turn in turns if turn > 0)]))
    for key, found in cloud.slices.items():
        cloud.slices[key] = replace(found, phase=Phase.READY) if found.phase is Phase.STARTING else found
    allocator.release()
    assert not cloud.slices
    return training.restart(0)


def with_fixed_shape(world, option):
    """Returns a month's work for someone who keeps asking for all the slices of one shape."""
    [line] = [line for line in world.lines if line.holds(option.pool)]
    if option.count * option.pool.type.chips > line.chips - 16 * (line in world.others):
        return 0
    preemptions = [event for event in world.preemptions if event[1] == line]
    cloud, training = Cloud(replace(world, lines=[line], preemptions=preemptions)), Training()
    while cloud.now < MONTH:
        for found in [each for each in cloud.slices.values() if not each.phase.is_live]:
            cloud.delete(found, True)
            training.restart(0, preempted=True)
        for name in map(str, range(option.count)):
            if f"{option.pool.zone}/{name}" not in cloud.slices:
                cloud.create(SimpleNamespace(name=name, pool=option.pool))
        if not training.speed and all(each.phase is Phase.READY for each in cloud.slices.values()):
            training.restart(world.speeds[option])
        training.seconds += cloud.wait(MONTH)
    return training.restart(0)


def compare(seed):
    """Returns graft's tokens over those of the best fixed shape in hindsight, and over those of the fastest shape."""
    world = World.random(seed)
    work, fixed = with_graft(world), {option: with_fixed_shape(world, option) for option in world.speeds}
    fastest = max((option for option in fixed if fixed[option]), key=world.speeds.get)
    return work / max(fixed.values()), work / fixed[fastest]
