"""What a grant allows: types of slices, the lines that hold them, and the shapes that a job can take."""

import re
from dataclasses import dataclass

from graft.launch.clusters.backend import Shape

GB = 10**9
HOST_DISK = 100 * GB
MAX_SLICES = 16


@dataclass(frozen=True)
class Generation:
    api_name: str
    runtime_version: str
    cores_in_name: int  # for each chip: v4-32 has 16 chips, and v5e-32 has 32
    memory_per_chip: int  # of the host
    sizes: tuple[int, ...]  # the chips of the slices that a grant is divided into
    has_multislice: bool = True
    needs_huge_pages: bool = True


_FLAT_SIZES, _CUBE_SIZES = (1, 4, 8, 16, 32, 64, 128, 256), (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
GENERATIONS = {
    "v2": Generation("v2", "tpu-ubuntu2204-base", 2, 83 * GB, (4, 16, 64, 128, 256), False, False),
    "v3": Generation("v3", "tpu-ubuntu2204-base", 2, 83 * GB, (4, 16, 32, 64, 128, 256, 512, 1024), False, False),
    "v4": Generation("v4", "tpu-ubuntu2204-base", 2, 100 * GB, _CUBE_SIZES, needs_huge_pages=False),
    "v5e": Generation("v5litepod", "v2-alpha-tpuv5-lite", 1, 48 * GB, _FLAT_SIZES),
    "v5p": Generation("v5p", "v2-alpha-tpuv5", 2, 112 * GB, _CUBE_SIZES),
    "v6e": Generation("v6e", "v2-alpha-tpuv6e", 1, 176 * GB, _FLAT_SIZES),
}


def generation_name(name: str) -> str:
    return name.lower().replace("v5litepod", "v5e")


@dataclass(frozen=True)
class SliceType:
    generation: str
    chips: int

    @classmethod
    def parse(cls, name: str) -> "SliceType | None":
        """Reads a name such as v4-32 or v5litepod-16. Returns None for any other."""
        match = re.fullmatch(r"(\w+)-0*([1-9]\d{0,4})", generation_name(name), re.ASCII)
        if not match or match[1] not in GENERATIONS:
            return None
        chips, odd_cores = divmod(int(match[2]), GENERATIONS[match[1]].cores_in_name)
        return None if odd_cores else cls(match[1], chips)

    def __str__(self) -> str:
        return f"{self.generation}-{self.size}"

    @property
    def size(self) -> int:
        """The number in its name, which is also what it counts against a quota."""
        return self.chips * GENERATIONS[self.generation].cores_in_name

    @property
    def api_name(self) -> str:
        return f"{GENERATIONS[self.generation].api_name}-{self.size}"

    @property
    def hosts(self) -> int:
        return 1 if self.size <= 8 else self.chips // 4

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts


@dataclass(frozen=True)
class Pool:
    """Slices of one type and kind in one zone. Only such slices can train together."""

    zone: str
    type: SliceType
    spot: bool


@dataclass(frozen=True)
class Option:
    """A shape that a job can take: so many slices of a pool."""

    pool: Pool
    count: int

    @property
    def target(self) -> str:
        return f"{self.count}x{self.pool.type}" if self.count > 1 else str(self.pool.type)

    @property
    def hosts(self) -> int:
        return self.count * self.pool.type.hosts

    def to_shape(self) -> Shape:
        pool = self.pool
        memory = GENERATIONS[pool.type.generation].memory_per_chip * pool.type.chips_per_host
        return Shape(self.target, self.hosts, "tpu", memory, HOST_DISK, pool.zone, pool.spot)


@dataclass(frozen=True)
class Line:
    """So many chips of one generation and kind. With several zones, the chips count for all of them together."""

    zones: tuple[str, ...]
    generation: str
    chips: int
    spot: bool
    reservation: str | None = None
    slice_chips: int | None = None  # if the size of its slices is fixed

    def holds(self, pool: Pool) -> bool:
        """Whether the pool's slices count against this line."""
        return pool.zone in self.zones and (pool.type.generation, pool.spot) == (self.generation, self.spot)

    def allows(self, pool: Pool) -> bool:
        chips = pool.type.chips
        return self.holds(pool) and chips <= self.chips and self.slice_chips in (None, chips)

    def options(self) -> list[Option]:
        """Lists every shape of the line, those of the largest slices first."""
        generation, options = GENERATIONS[self.generation], []
        for chips in [self.slice_chips] if self.slice_chips else reversed(generation.sizes):
            most = self.chips // chips
            if not self.slice_chips:
                most = min(most, MAX_SLICES if generation.has_multislice and chips >= 4 else 1)
            pools = [Pool(zone, SliceType(self.generation, chips), self.spot) for zone in self.zones]
            options += [Option(pool, count) for pool in pools for count in range(most, 0, -1)]
        return options
