"""Decomposes each matrix's difference, and keeps the factors in a scratch file until all their ranks are known."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.hosts import usable_cores
from graft.core.progress import note, progress
from graft.core.records import RecordFormat
from graft.core.sizes import format_size
from graft.merge.extraction.pair import BLOCK_VALUES, LEAST_ROWS
from graft.merge.extraction.plan import ExtractionPlan
from graft.merge.extraction.svd import truncated_svd, working_bytes
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.writer import Writer

PROGRESS_RECORD = RecordFormat("record of decomposed matrices")
SAVE_EVERY_SECONDS = 10
HELD_VALUES = 1 << 24  # a larger difference is read again for each pass
PROCESS_BYTES = 250 << 20  # Python, its libraries and the tokenizers


@dataclass
class Spectrum:
    """Of one tensor's difference. For fused experts, the figures are sums over the experts."""

    total: float  # the squared norm
    squares: list[float]  # of the singular values, from the largest down. Those that were dropped are 0

    def __add__(self, other: "Spectrum") -> "Spectrum":
        return Spectrum(self.total + other.total, np.add(self.squares, other.squares).tolist())

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.squares))


class Factors:
    """The factors of every matrix at the full rank: A as [experts, rank, inputs], and B as [experts, outputs, rank]."""

    def __init__(self, plan: ExtractionPlan, folder: UPath) -> None:
        self.plan, self.folder, self.adapter = plan, folder, plan.largest_adapter()
        self.shapes = {name: plan.pair.old.tensors[name].shape for name in plan.matrices}
        self.threads = self._count_threads()
        planned, tensors = {tensor.name: tensor for tensor in self.adapter.tensors}, []
        for name, rank in self.adapter.ranks.items():
            (a, b), count = (planned[key] for key in self.adapter.factor_keys(name)), math.prod(self.shapes[name][:-2])
            tensors.append(Tensor(f"A:{name}", a.dtype, (count, rank, a.shape[1])))
            tensors.append(Tensor(f"B:{name}", b.dtype, (count, b.shape[0], rank)))
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.writer = Writer(folder, tensors, count=1, stem="factors")

    def compute(self) -> tuple[dict[str, Spectrum], Checkpoint]:
        """Decomposes the matrices that an earlier attempt has not. Returns the spectra, and the factors."""
        from threadpoolctl import threadpool_limits

        units = [(name, each) for name, shape in self.shapes.items() for each in range(math.prod(shape[:-2]))]
        path = self.folder / "progress.json"
        record = PROGRESS_RECORD.read(path) if self.writer.can_resume() else {}
        spectra = {name: Spectrum(**stored) for name, stored in record.get("spectra", {}).items()}
        if done := record.get("done", 0):
            note(f"Resuming: {done:,} of {len(units):,} matrices are decomposed.")

        def save() -> float:
            self.writer.sync()
            PROGRESS_RECORD.write(path, {"done": done, "spectra": {key: asdict(each) for key, each in spectra.items()}})
            return time.monotonic()

        if not done:
            PROGRESS_RECORD.write(path, {})  # what an earlier record says of a lost file must not hold for the new one
        self.writer.create()
        saved_at, pool = time.monotonic(), ThreadPoolExecutor(self.threads)
        # One thread for each matrix, and none inside BLAS, gives the same bytes with any number of them.
        with threadpool_limits(1), progress("decompose", len(units), "matrices", done) as bar:
            try:
                for name, spectrum in pool.map(self._decompose, units[done:]):
                    spectra[name] = spectra[name] + spectrum if name in spectra else spectrum
                    done += 1
                    if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                        saved_at = save()
                    bar.advance()
            finally:
                pool.shutdown(cancel_futures=True)
        save()
        self.writer.finish()
        return spectra, Checkpoint(self.folder / shard for shard in self.writer.shards)

    def _decompose(self, unit: tuple[str, int]) -> tuple[str, Spectrum]:
        (name, matrix), pair, config = unit, self.plan.pair, self.plan.config
        *_, rows, columns = self.shapes[name]
        read = partial(pair.differences, name, matrix)
        held = list(read()) if rows * columns <= HELD_VALUES else None

        def blocks() -> Iterable[np.ndarray]:
            return held or read()

        total, rank = sum(pair.squared_norm(name, block) for block in blocks()), self.adapter.ranks[name]
        if total:
            random = np.random.default_rng([config.seed, xxhash.xxh3_64_intdigest(name.encode()), matrix])
            left, values, right = truncated_svd(blocks, (rows, columns), rank, random, config.sv_epsilon)
        else:
            left, values, right = np.zeros((rows, rank)), np.zeros(rank), np.zeros((rank, columns))
        a, b = self.adapter.factors(name, left, right).values()
        share = 0.5 if config.distribute_scale else 1
        a *= values[:, None] ** share
        b *= values ** (1 - share)
        for kind, factor in (("A", a), ("B", b)):
            self.writer.write(f"{kind}:{name}", matrix * factor.size, factor)
        return name, Spectrum(total, np.square(values).tolist())

    def _count_threads(self) -> int:
        config = self.plan.config

        def thread_bytes(shape: tuple[int, ...]) -> int:
            *_, rows, columns = shape
            held = rows * columns if rows * columns <= HELD_VALUES else 0
            block = max(BLOCK_VALUES, LEAST_ROWS * columns)
            return 4 * held + 20 * block + working_bytes((rows, columns), config.rank)

        needed = max(map(thread_bytes, self.shapes.values()))
        if config.memory < PROCESS_BYTES + needed:
            cause = f"Rank {config.rank:,} needs about {format_size(PROCESS_BYTES + needed)} of memory for this model."
            raise InputError(cause, f"Lower --rank, or give --memory {math.ceil((PROCESS_BYTES + needed) / 2**20)}MiB.")
        return min(config.threads or usable_cores(), (config.memory - PROCESS_BYTES) // needed)
