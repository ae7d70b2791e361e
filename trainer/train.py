"""One host's share of `graft train`: start or resume, run the training loop for each stage, and write the model."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import jax
import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.core.output import PRIVATE
from graft.core.progress import begin, note, progress, warn
from graft.core.sizes import format_size
from graft.core.storage import Json, is_local
from graft.models.architecture import Architecture
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.models.writing.side_files import side_files
from graft.trainer.checkpoint import CheckpointManager
from graft.trainer.config import TrainConfig
from graft.trainer.data import Batch, Mixture, TokenizedSource, prefetch
from graft.trainer.devices import build_mesh, describe, is_first_host, matmul_precision, use_devices
from graft.trainer.evaluation.validation import Validate
from graft.trainer.hooks import Hook, LogMetrics, Profile, SaveCheckpoint, StopWhenDiverged, catch_sigterm
from graft.trainer.metrics import MetricsLog
from graft.trainer.model_io import load_opt_state, load_params, write_model
from graft.trainer.planning.estimates import StepPlan, bytes_per_chip, flops_per_token
from graft.trainer.planning.step_plan import plan_step
from graft.trainer.resume import restart_point
from graft.trainer.sharding import global_batch
from graft.trainer.stages import TrainStage, plan_stages, trainable_params
from graft.trainer.topology import Topology
from graft.trainer.train_step import TrainState, TrainStep


@dataclass(frozen=True)
class TrainJob:
    config: TrainConfig
    architecture: Architecture  # read once by the command, so that no host imports transformers
    out: UPath
    sources: Sequence[TokenizedSource] = ()
    profile: bool = False


def train_on_host(job: TrainJob, host: Host) -> str:
    """Trains to the last step and writes the model. Returns a description of the devices."""
    with _planned_devices(job, host) as (topology, plan):
        trainer = Trainer(job, topology, plan)
        trainer.train()
        trainer.write_model()
        return describe(topology)


def check_on_host(job: TrainJob, host: Host) -> None:
    """Checks that JAX can use the devices, that the config suits them, and that this host can read the model."""
    with _planned_devices(job, host):
        open_decoder(open_model(job.config.model), job.architecture)


@contextmanager
def _planned_devices(job: TrainJob, host: Host) -> Iterator[tuple[Topology, StepPlan]]:
    # Hosts must share their compiled programs, and a spot slice's disks vanish with it.
    cache_dir = None if is_local(job.out) and host.count == 1 else str(job.out / PRIVATE / "xla")
    with use_devices(job.config.accelerator, host, cache_dir) as topology:
        plan = plan_step(job.config, job.architecture, topology)
        size = bytes_per_chip(job.config, job.architecture, plan)
        if size > topology.chip.memory:
            need, have = format_size(size), format_size(topology.chip.memory)
            warn(f"Each device needs about {need} and has {have}. `graft plan` says what to change.")
        with matmul_precision(plan.options.precision, topology.chip):
            yield topology, plan


class Trainer:
    """A run on this host. It starts from the newest good checkpoint, or else from the model."""

    def __init__(self, job: TrainJob, topology: Topology, plan: StepPlan) -> None:
        self.job, self.config, self.topology, self.plan = job, job.config, topology, plan
        self.decoder = open_decoder(open_model(self.config.model), job.architecture)
        note(f"Training on {describe(topology)}: {plan}.")
        self.mesh = build_mesh(plan.mesh, jax.devices(), topology.slices)
        self.stages = plan_stages(self.config)
        self.last_step = self.stages[-1].steps[-1]
        self.mixture = Mixture(job.sources, self.config.sequence_length, self.config.seed)
        self.side_files = side_files(self.decoder.model) if is_first_host() else {}
        self.checkpoints = CheckpointManager(job.out / "checkpoints", self.config, self.decoder, self.side_files)
        self.step, self.state = self._resume_or_start()

    def train(self) -> None:
        with ExitStack() as stack:
            hooks = self._hooks(stack)
            for stage in self.stages:
                if self.step < stage.steps[-1]:
                    self._train_stage(stage, hooks)
            begin("saving")
            self.checkpoints.wait()

    def write_model(self) -> None:
        begin("exporting")
        out, dtype = self.job.out / "model", self.config.out_dtype
        write_model(self.state.params, self.mesh, self.decoder, self.side_files, out, dtype)

    def _train_stage(self, stage: TrainStage, hooks: Sequence[Hook]) -> None:
        """The training loop. Logging, evaluating and saving are hooks."""
        with closing(prefetch(self._batches(range(self.step + 1, stage.steps.stop)))) as batches:
            train_step = self._start_stage(stage)
            started, warm = time.perf_counter(), False
            for step, batch in batches:
                begin("taking a step" if warm else "taking a first step", brief=warm)
                learning_rate = stage.learning_rate(step)
                metrics: Json = {"step": step, "loss": None, "tokens_per_second": 0.0, "learning_rate": learning_rate}
                if self.config.skips(step):
                    metrics["skipped"] = "skip_steps"
                else:
                    self.state, step_metrics = train_step(self.state, batch, np.float32(learning_rate))
                    loss, grad_norm, applied = jax.device_get(step_metrics)
                    warm = True
                    metrics["tokens_per_second"] = batch.tokens.size / (time.perf_counter() - started)
                    if applied:
                        metrics |= {"loss": float(loss), "gradient_norm": float(grad_norm)}
                    else:
                        metrics["skipped"] = "non-finite"
                self.step = step
                for hook in hooks:
                    hook(step, self.state, metrics)
                begin("reading data", brief=True)
                started = time.perf_counter()

    def _start_stage(self, stage: TrainStage) -> jax.stages.Compiled:
        """Gives a stage fresh optimizer state, unless it is being resumed, and compiles its step."""
        begin("compiling")
        train_step = self._train_step(stage)
        if self.step < stage.steps[0]:
            self.state = TrainState(self.state.params, None)  # frees the previous stage's optimizer state first
            self.state = train_step.init_state(self.state.params)
            if self.step:
                note("A new stage starts with fresh optimizer state and its own warm-up.")
        note(f"Compiling steps {stage.steps[0]} to {stage.steps[-1]}, which train: {', '.join(stage.parts)}.")
        begin("compiling")
        return train_step.lower(self.plan.batch_shape(self.config)).compile()

    def _resume_or_start(self) -> tuple[int, TrainState]:
        begin("loading")
        if restored := self.checkpoints.restore(self._abstract_state_at):
            note(f"Resuming after step {restored[0]}, with its optimizer state.")
            return restored
        if jax.process_count() == 1:  # on several hosts, each reads only its own part from the Hub
            self.decoder.model.download()
        params = load_params(self.decoder, self.mesh)
        saved = restart_point(self.config, self.decoder.model)
        if not saved:
            return 0, TrainState(params, None)
        opt_state = load_opt_state(saved.tensors, self.decoder, self._abstract_state_at(saved.step))
        note(f"Continuing after step {saved.step}, with the optimizer state that came with the model.")
        return saved.step, TrainState(params, opt_state)

    def _train_step(self, stage: TrainStage) -> TrainStep:
        arch = self.decoder.architecture
        trainable = trainable_params(stage.parts, arch, read_new_token_ids(self.decoder.model))
        return TrainStep(arch, self.plan.options, self.config.optimizer, trainable, self.mesh)

    def _abstract_state_at(self, step: int) -> TrainState:
        if step > self.last_step:
            raise InputError(f"{self.job.out} has a checkpoint of step {step}.", f"Ask for at least {step} steps.")
        return self._train_step(next(stage for stage in self.stages if step in stage.steps)).abstract_state()

    def _batches(self, steps: range) -> Iterator[tuple[int, Batch]]:
        shape = self.plan.batch_shape(self.config)
        for step in steps:
            yield step, global_batch(self.mixture.batch, (step - 1) * self.config.batch_size, shape, self.mesh)

    def _hooks(self, stack: ExitStack) -> list[Hook]:
        config, chip, out = self.config, self.topology.chip, self.job.out
        log = stack.enter_context(MetricsLog(out, self.step, config.logging.wandb_project)) if is_first_host() else None
        bar = stack.enter_context(progress("train", self.last_step, "steps", self.step))
        flops = flops_per_token(self.decoder.architecture, config.sequence_length)
        microbatch_size = config.batch_size // self.plan.grad_accum_steps
        got_sigterm = stack.enter_context(catch_sigterm())
        hooks: list[Hook] = [
            Validate(config, self.decoder, self.plan.options, self.mesh, microbatch_size),
            LogMetrics(bar, log, chip.flops * self.topology.devices / flops if chip.flops else None),
            StopWhenDiverged(config.max_bad_steps, self.checkpoints),
            SaveCheckpoint(config.checkpoint, self.checkpoints, log, self.last_step, got_sigterm),
        ]
        return [Profile(out / "profile", self.step + 1, self.last_step), *hooks] if self.job.profile else hooks
