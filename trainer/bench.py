"""One host's share of `graft doctor --bench`: the self-check, collectives, a training step, and a save and restore.

Every host takes the same decisions, since each figure that a decision rests on is the slowest host's.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from upath import UPath

from graft.core.errors import GraftError, InputError, Interrupted, JobError
from graft.core.hosts import Host
from graft.core.progress import begin, note
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.models.params import Role, param_table, parameter_count
from graft.trainer.config import TrainConfig
from graft.trainer.data import Batch
from graft.trainer.devices import all_gather, build_mesh, describe, matmul_precision, wait_for_all_hosts
from graft.trainer.orbax_arrays import load_arrays, save_arrays
from graft.trainer.planning.estimates import StepPlan, bytes_per_chip, flops_per_token
from graft.trainer.planning.step_plan import choose_precision
from graft.trainer.self_check import SelfCheck
from graft.trainer.self_check.kernels import Request
from graft.trainer.sharding import abstract_params, global_batch
from graft.trainer.stages import largest_trainable
from graft.trainer.topology import Topology
from graft.trainer.train_step import TrainStep
from graft.weights.training.manifest import Damaged

# The seconds for each part. With compiling they stay within five minutes.
SELF_CHECK_SECONDS, STEP_SECONDS, SAVE_SECONDS, LAST_START_SECONDS = 100, 30, 20, 220
TIMED_STEPS = 3
DOCUMENT_TOKENS = 700  # as on the web
FIRST_SAVE_BYTES = 10**8
SHARD_VALUES = {"cpu": 2**18, "gpu": 2**24, "tpu": 2**24}  # that each device holds in a collective
_POOR_USE = 0.3  # of the speed of plain matrix products, to foresee a step's time


@dataclass(frozen=True)
class BenchModel:
    arch: Architecture
    sequence_length: int
    sequences_per_device: int

    def config(self, devices: int) -> TrainConfig:
        shape = {"sequence_length": self.sequence_length, "batch_size": self.sequences_per_device * devices}
        return TrainConfig.model_validate({"model": "bench", "data": "bench", "steps": 1, **shape})


def bench_on_host(models: Sequence[BenchModel], folder: UPath, host: Host) -> Json:
    """Measures with the first of `models` that fits the memory and the time. It writes only in `folder`."""
    started = time.monotonic()
    request = Request(models[0].config(1), models[0].arch, always_experts=True)
    self_check = SelfCheck(request, host, seconds=SELF_CHECK_SECONDS)
    with self_check.use_devices() as topology:
        if topology.chip.platform == "cpu":
            self_check.check_here(topology)
        bench = _Bench(topology, self_check, started)
        return {
            "devices": describe(topology),
            "islands": topology.islands,
            "flags": {name: os.environ[name] for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS") if os.environ.get(name)},
            "self_check": {str(check): failure for check, failure in self_check.results.items()},
            "collectives": bench.attempt("collectives", bench.collectives),
            "training": bench.attempt("a training step", partial(bench.training, models)),
            "checkpoint": bench.attempt("a save and a restore", partial(bench.checkpoint, folder)),
            "seconds": time.monotonic() - started,
        }


@dataclass
class _Bench:
    topology: Topology
    self_check: SelfCheck
    started: float
    weights: dict[str, Array] = field(default_factory=dict)  # which `training` leaves for `checkpoint`

    def attempt(self, what: str, measure: Callable[[], Json]) -> Json:
        """Returns the figures, or else the error, so that one failure leaves the rest of the report."""
        if _slowest(time.monotonic() - self.started) > LAST_START_SECONDS:
            return {"error": "left out, because the earlier parts took all the time"}
        note(f"Measuring {what}.")
        begin("measuring")
        try:
            return measure()
        except Interrupted:
            raise
        except (GraftError, RuntimeError, ValueError, OSError) as error:
            if jax.process_count() > 1 and not isinstance(error, GraftError | jax.errors.JaxRuntimeError):
                raise  # perhaps on this host alone, for which the others would wait
            return {"error": " ".join((error.cause if isinstance(error, GraftError) else str(error)).split())[:500]}

    def collectives(self) -> Json:
        """Returns the bytes a second that each device sends: inside a slice or node, and between them."""
        groups, values = self.topology.islands, SHARD_VALUES[self.topology.chip.platform]
        inside = self.topology.devices // groups
        mesh = build_mesh({"data": groups, "fsdp": inside}, jax.devices(), self.topology.slices)
        part = values // inside
        operations = {  # with the values that a device holds before it, and sends in it
            "all_gather": (partial(jax.lax.all_gather, axis_name="fsdp", tiled=True), part, part * (inside - 1)),
            "reduce_scatter": (
                partial(jax.lax.psum_scatter, axis_name="fsdp", tiled=True),
                part * inside,
                part * (inside - 1),
            ),
            "all_reduce_between": (partial(jax.lax.psum, axis_name="data"), values, 2 * values * (1 - 1 / groups)),
        }
        figures, spec = {}, P(mesh.axis_names)
        for name, (operation, held, sent) in operations.items():
            if sent:
                run = jax.jit(jax.shard_map(operation, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
                x = jax.jit(partial(jnp.ones, held * mesh.size), out_shardings=NamedSharding(mesh, spec))()
                figures[name] = 4 * sent / _seconds_for(partial(run, x))
        return figures

    def training(self, models: Sequence[BenchModel]) -> Json:
        chip, matmul_flops = self.topology.chip, self._matmul_flops()
        model, plan = self._choose(models, matmul_flops)
        arch, config = model.arch, model.config(self.topology.devices)
        mesh = build_mesh(plan.mesh, jax.devices(), self.topology.slices)
        step = TrainStep(arch, plan.options, config.optimizer, largest_trainable(config, arch), mesh)
        with matmul_precision(plan.options.precision, chip):
            begin("compiling")
            before = time.monotonic()
            compiled = step.lower(plan.batch_shape(config)).compile()
            compile_seconds = time.monotonic() - before
        state = step.init_state(_random_params(arch, mesh))
        batch = global_batch(partial(_random_batch, model), 0, plan.batch_shape(config), mesh)
        losses = []

        def take_step() -> None:
            nonlocal state
            state, metrics = compiled(state, batch, np.float32(1e-5))  # low, so that the loss falls with no warm-up
            losses.append(float(metrics.loss))

        begin("measuring")
        speed = config.tokens_per_step / _seconds_for(take_step)
        self.weights = state.params
        if not losses[-1] < losses[0]:
            raise ValueError(f"The loss on one repeated batch did not fall: {losses}")
        flops = speed * flops_per_token(arch, config.sequence_length) / self.topology.devices
        return {
            "parameters": parameter_count(arch),
            "scaled_down": model is not models[0],
            "sequence_length": config.sequence_length,
            "batch_size": config.batch_size,
            "plan": str(plan),
            "compile_seconds": compile_seconds,
            "tokens_per_second": speed,
            "mfu": flops / chip.flops if chip.flops else None,
            "matmul_flops": matmul_flops,
            "share_of_matmul_flops": flops / matmul_flops,
        }

    def checkpoint(self, folder: UPath) -> Json:
        """Saves and restores a few weights, and then as many as the time allows. Restoring verifies checksums."""
        weights = self.weights or {"zeros": jax.jit(partial(jnp.zeros, 2**22), out_shardings=_everywhere())()}
        first = _round_trip(_smallest(weights, FIRST_SAVE_BYTES), folder / "first")
        more = _smallest(weights, first["bytes"] * SAVE_SECONDS / (first["save_seconds"] + first["restore_seconds"]))
        return _round_trip(more, folder / "second") if sum(x.nbytes for x in more.values()) > first["bytes"] else first

    def _matmul_flops(self) -> float:
        chip = self.topology.chip
        size = 1024 if chip.platform == "cpu" else 8192
        x = jnp.ones((size, size), choose_precision("auto", chip))
        product = jax.jit(jnp.matmul)
        flops = 2 * size**3 / _seconds_for(partial(product, x, x))
        return flops / jax.local_device_count() if chip.platform == "cpu" else flops  # CPU devices share the cores

    def _choose(self, models: Sequence[BenchModel], matmul_flops: float) -> tuple[BenchModel, StepPlan]:
        memory = self.topology.chip.memory
        if self.topology.chip.platform == "cpu":  # which other programs use too
            memory = -_slowest(-psutil.virtual_memory().available / 2) / jax.device_count()
        for model in models[:-1]:
            config = model.config(self.topology.devices)
            flops = config.tokens_per_step * flops_per_token(model.arch, model.sequence_length) / self.topology.devices
            if (TIMED_STEPS + 1) * flops / (_POOR_USE * matmul_flops) <= STEP_SECONDS:
                with suppress(InputError):
                    plan = self.self_check.plan(config, model.arch, self.topology)
                    if bytes_per_chip(config, model.arch, plan) <= memory:
                        return model, plan
        last = models[-1]
        return last, self.self_check.plan(last.config(self.topology.devices), last.arch, self.topology)


def _slowest(figure: float) -> float:
    return float(all_gather(np.float32(figure)).max())


def _seconds_for(run: Callable[[], object]) -> float:
    """Times a call, after one that warms up."""
    jax.block_until_ready(run())
    wait_for_all_hosts()
    started = time.perf_counter()
    jax.block_until_ready([run() for _ in range(TIMED_STEPS)])
    return _slowest(time.perf_counter() - started) / TIMED_STEPS


def _everywhere() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), "devices"), P())


def _random_params(arch: Architecture, mesh: Mesh) -> dict[str, Array]:
    table = param_table(arch)

    def draw() -> dict[str, Array]:
        return {
            name: jnp.ones(param.shape)
            if param.role is Role.NORM
            else jax.random.uniform(jax.random.key(seed), param.shape, minval=-0.03, maxval=0.03)
            for seed, (name, param) in enumerate(table.items())
        }

    return jax.jit(draw, out_shardings={name: x.sharding for name, x in abstract_params(table, mesh).items()})()


def _random_batch(model: BenchModel, numbers: Sequence[int]) -> Batch:
    length = model.sequence_length
    ids = np.array([np.random.default_rng(n).integers(model.arch.vocab_size, size=length + 1) for n in numbers])
    segments, positions = np.divmod(np.tile(np.arange(length), (len(numbers), 1)), DOCUMENT_TOKENS)
    return Batch(*(part.astype(np.int32) for part in (ids[:, :-1], ids[:, 1:], segments, positions)))


def _smallest(arrays: dict[str, Array], most_bytes: float) -> dict[str, Array]:
    """Returns the smallest arrays that fit these bytes together, and at least one."""
    names = sorted(arrays, key=lambda name: (arrays[name].nbytes, name))
    count = np.searchsorted(np.cumsum([arrays[name].nbytes for name in names]), most_bytes, "right")
    return {name: arrays[name] for name in names[: max(1, int(count))]}


def _round_trip(arrays: dict[str, Array], folder: UPath) -> Json:
    begin("saving")
    started = time.monotonic()
    sums, writing = save_arrays(folder, arrays)
    writing.result()
    save_seconds = _slowest(time.monotonic() - started)
    begin("loading")
    started = time.monotonic()
    abstract = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in arrays.items()}
    try:
        load_arrays(folder, abstract, sums)
    except Damaged as fault:
        raise JobError(f"The checkpoint came back damaged: {fault}.", "Check the storage.") from None
    size = sum(x.nbytes for x in arrays.values())
    return {"bytes": size, "save_seconds": save_seconds, "restore_seconds": _slowest(time.monotonic() - started)}
