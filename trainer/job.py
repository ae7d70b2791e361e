"""One host's share of `graft train`: start or resume, run the stages, export."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import jax
from upath import UPath

from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.core.output import PRIVATE
from graft.core.progress import begin, note, progress, warn
from graft.core.sizes import format_size
from graft.core.storage import is_local
from graft.models.lookup import open_model
from graft.models.tokenizer.new_rows import read_new_rows
from graft.trainer.batches import global_batch
from graft.trainer.checkpoints.store import Checkpoints
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mixture, Rows, TokenizedSource, prefetch
from graft.trainer.devices import build_mesh, describe, is_first_host, keep_float32, start_jax
from graft.trainer.evaluation.validation import Validate
from graft.trainer.export import export_model
from graft.trainer.hooks import Profile, Report, Save, StopWhenDiverged, noticing_sigterm
from graft.trainer.loading import load_moments, load_weights
from graft.trainer.loop import Hook, train_stage
from graft.trainer.metrics import MetricsLog
from graft.trainer.model.stored import StoredDecoder, open_decoder
from graft.trainer.planning.choices import Layout
from graft.trainer.planning.layout import choose_layout
from graft.trainer.planning.machines import Machine
from graft.trainer.planning.memory import bytes_per_chip
from graft.trainer.planning.speed import flops_per_token
from graft.trainer.restart import restart_point
from graft.trainer.stages import Stage, plan_stages, trainable
from graft.trainer.step import Learner, State


@dataclass(frozen=True)
class TrainJob:
    config: TrainConfig
    sources: list[TokenizedSource]
    out: UPath
    profile: bool = False


def train_on_host(job: TrainJob, host: Host) -> str:
    """Returns the devices' description."""
    run = Run(job, host)
    run.train()
    begin("exporting")
    export_model(run.state.weights, run.mesh, run.stored, job.out / "model", job.config.out_dtype)
    return describe(run.machine)


def check_on_host(job: TrainJob, host: Host) -> None:
    """Shows that JAX can use the devices, and that the config suits them."""
    _set_up(job, host)


def _set_up(job: TrainJob, host: Host) -> tuple[StoredDecoder, Machine, Layout]:
    # Hosts must share their compiled programs, and a spot slice's disks vanish with it.
    cache = None if is_local(job.out) and host.count == 1 else str(job.out / PRIVATE / "xla")
    machine = start_jax(job.config.accelerator, host, cache)
    stored = open_decoder(open_model(job.config.model))
    layout = choose_layout(job.config, stored.architecture, machine)
    keep_float32(layout.compute.precision, machine.chip)
    if (size := bytes_per_chip(job.config, stored.architecture, layout)) > machine.chip.memory:
        need, have = format_size(size), format_size(machine.chip.memory)
        warn(f"Each device needs about {need} and has {have}. `graft plan` says what to change.")
    return stored, machine, layout


class Run:
    def __init__(self, job: TrainJob, host: Host) -> None:
        self.job, self.config = job, job.config
        self.stored, self.machine, self.layout = _set_up(job, host)
        note(f"Training on {describe(self.machine)}: {self.layout}.")
        self.mesh = build_mesh(self.layout.mesh, jax.devices(), self.machine.slices)
        self.stages = plan_stages(self.config)
        self.last_step = self.stages[-1].steps[-1]
        self.mixture = Mixture(job.sources, self.config.sequence_length, self.config.seed)
        self.checkpoints = Checkpoints(job.out / "checkpoints", self.config, self.stored)
        self.step, self.state = self._resume_or_start()

    def _resume_or_start(self) -> tuple[int, State]:
        """From the newest good checkpoint, or else from the model, with any optimizer state that it brings."""
        begin("loading")
        if restored := self.checkpoints.restore(self._template_at):
            note(f"Resuming after step {restored[0]}, with its optimizer state.")
            return restored
        if jax.process_count() == 1:  # on several hosts, each reads only its own rows from the Hub
            self.stored.model.download()
        weights = load_weights(self.stored, self.mesh)
        if not (saved := restart_point(self.config, self.stored.model)):
            return 0, State(weights, None)
        moments = load_moments(saved.tensors, self._template_at(saved.step))
        note(f"Going on after step {saved.step}, with the optimizer state that came with the model.")
        return saved.step, State(weights, moments)

    def train(self) -> None:
        shape = self.layout.batch_shape(self.config)
        with ExitStack() as stack:
            hooks = self._hooks(stack)
            for stage in self.stages:
                if self.step >= stage.steps[-1]:
                    continue
                begin("compiling")
                learner = self._learner(stage)
                if self.step < stage.steps[0]:
                    self.state = State(self.state.weights, None)  # frees the last stage's moments first
                    self.state = learner.start(self.state.weights)
                    if self.step:
                        note("A new stage starts with fresh optimizer state and its own warm-up.")
                with closing(prefetch(self._batches(range(self.step + 1, stage.steps.stop)))) as batches:
                    self.state = train_stage(stage, learner, self.state, batches, shape, self.config.skips, hooks)
                self.step = stage.steps[-1]
            begin("saving")
            self.checkpoints.wait()

    def _learner(self, stage: Stage) -> Learner:
        model = self.stored.architecture
        learning = trainable(stage.parts, model, read_new_rows(self.stored.model))
        return Learner(model, self.layout.compute, self.config.optimizer, learning, self.mesh)

    def _template_at(self, step: int) -> State:
        if step > self.last_step:
            raise InputError(f"{self.job.out} has a checkpoint of step {step}.", f"Ask for at least {step} steps.")
        return self._learner(next(stage for stage in self.stages if step in stage.steps)).template()

    def _batches(self, steps: range) -> Iterator[tuple[int, Rows]]:
        shape = self.layout.batch_shape(self.config)
        for step in steps:
            yield step, global_batch(self.mixture.rows, (step - 1) * self.config.batch_size, shape, self.mesh)

    def _hooks(self, stack: ExitStack) -> list[Hook]:
        config, chip, out = self.config, self.machine.chip, self.job.out
        log = stack.enter_context(MetricsLog(out, self.step, config.logging.wandb_project)) if is_first_host() else None
        bar = stack.enter_context(progress("train", self.last_step, "steps", self.step))
        flops = flops_per_token(self.stored.architecture, config.sequence_length)
        hooks: list[Hook] = [
            Validate(config, self.stored, self.layout.compute, self.mesh, config.batch_size // self.layout.passes),
            Report(bar, log, chip.flops and chip.flops * self.machine.devices / flops),
            StopWhenDiverged(config.max_bad_steps, self.checkpoints),
            Save(config.checkpoint, self.checkpoints, log, self.last_step, stack.enter_context(noticing_sigterm())),
        ]
        return [Profile(out / "profile", self.step + 1, self.last_step), *hooks] if self.job.profile else hooks
