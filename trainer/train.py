"""One host's share of `graft train`: start or resume, run the training loop for each stage, and write the model."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from graft.core.errors import InputError, JobError
from graft.core.hosts import Host
from graft.core.output import PRIVATE
from graft.core.progress import begin, enter_phase, note, progress, spending, warn
from graft.core.storage import Json, is_local, remove_tree
from graft.models.card import Card
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.fingerprint import fingerprint_reference
from graft.models.lookup import open_model
from graft.models.optimizer_state import open_optimizer_state
from graft.models.tokenizer.files import is_tokenizer_file
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.trainer.card import final_card, starting_card
from graft.trainer.checkpoint import CheckpointManager
from graft.trainer.data import Batch, prefetch
from graft.trainer.devices import (
    build_mesh,
    describe,
    is_first_host,
    matmul_precision,
    require_held_devices,
)
from graft.trainer.divergence import Diverged, DivergenceDetector, Health
from graft.trainer.evaluation.validation import TaskScorer, Validate
from graft.trainer.hooks import Hook, LogMetrics, Profile, SaveCheckpoint, catch_stop_signals
from graft.trainer.job import TrainJob
from graft.trainer.lora_run import LoraRun
from graft.trainer.metrics import MetricsLog
from graft.trainer.model import Params
from graft.trainer.model_io import CarriedFiles, copy_carried, load_opt_state, load_params, write_model, writing_model
from graft.trainer.planning.estimates import StepPlan, flops_per_token
from graft.trainer.planning.step_plan import require_fit
from graft.trainer.resume import RunHistory
from graft.trainer.run_state import RunState
from graft.trainer.self_check import Request, SelfCheck
from graft.trainer.sharding import global_batch
from graft.trainer.stages import TrainStage, is_milestone, lora_table, stage_at, trainable_params
from graft.trainer.step_queue import MaxOverHosts, StepQueue
from graft.trainer.topology import Topology
from graft.trainer.train_step import StepMetrics, TrainState, TrainStep, all_finite, eval_step
from graft.weights.dtypes import parse_dtype
from graft.weights.reader import Checkpoint
from graft.weights.training import CARRIED, saved_steps


def train_on_host(job: TrainJob, host: Host) -> Json:
    """Trains one segment, and writes the model after the last. Returns the command's result, or else {}.

    If the run diverges, it returns the `cause` and the `fix` under `diverged`, so that a sweep's hosts can go on.
    """
    with _planned_devices(job, host) as (topology, plan):
        trainer = Trainer(job, topology, plan)
        if trainer.run.step < trainer.segment.steps.start - 1:  # its checkpoint was damaged
            return {}
        try:
            trainer.train()
        except Diverged as diverged:
            return {
                "diverged": {"cause": f"{diverged.cause} {trainer.save_last_healthy(diverged)}", "fix": diverged.fix}
            }
        if not trainer.segment.is_last:
            return {}
        with spending("save"):
            trainer.write_model()
        run = trainer.run
        return {
            **({"adapter": str(job.out / "adapter")} if trainer.lora else {}),
            "steps": run.step,
            "tokens": run.tokens,
            "skipped_steps": run.skipped_steps,
            "device": describe(topology),
        }


def check_on_host(job: TrainJob, host: Host) -> None:
    """Checks that JAX can use the devices, that the config suits them, and that this host can read the model."""
    with _planned_devices(job, host) as (topology, _):
        for stage in job.config.shapes[:-1]:
            require_fit(stage, job.architecture, topology)
        _open_decoder(job)


def _open_decoder(job: TrainJob) -> tuple[StoredDecoder, bool]:
    """Returns the job's model and True, or if that is gone, the newest checkpoint in its place and False.

    A job is run again after each preemption, and by then even a checkpoint that stood in for the model may be pruned.
    """
    try:
        decoder = open_decoder(open_model(job.config.model), job.architecture)
        return decoder.with_rope(job.config.rope, job.config.longest_sequence), True
    except InputError:
        for folder, run in RunHistory(job.out).intact_checkpoints():
            if run.dtypes:  # a checkpoint of version 1, or of an adapter, does not record the types to write
                return open_decoder(open_model(folder), job.architecture), False
        raise


@contextmanager
def _planned_devices(job: TrainJob, host: Host) -> Iterator[tuple[Topology, StepPlan]]:
    # Hosts must share their compiled programs, and a spot slice's disks vanish with it.
    cache_dir = None if is_local(job.out) and host.count == 1 else str(job.out / PRIVATE / "xla")
    config = job.stage_config
    check = SelfCheck(Request(config, job.architecture), host)
    with check.use_devices(cache_dir) as topology:
        require_held_devices(topology)
        plan = check.plan(config, job.architecture, topology)
        with matmul_precision(plan.options.precision, topology.chip):
            yield topology, plan


@dataclass(frozen=True)
class _FinishedStep:
    metrics: Json
    seconds: float
    data_wait: float
    is_newest: bool  # False if the next step has started, and so the trainer's state is already that step's


class Trainer:
    """A run on this host. It starts from the newest good checkpoint, or else from the model."""

    run: RunState
    state: TrainState
    stages: list[TrainStage]
    last_step: int

    def __init__(self, job: TrainJob, topology: Topology, plan: StepPlan) -> None:
        self.decoder, has_model = _open_decoder(job)
        self.job = job if has_model else replace(job, start=None)
        assert job.segment
        self.config, self.topology, self.plan = job.stage_config, topology, plan
        note(f"Training on {describe(topology)}: {plan}.")
        self.mesh = build_mesh(plan.mesh, jax.devices(), topology.slices)
        self.segment, self.mixture = job.segment, job.segment.mixture
        self.eval_step = partial(eval_step, self.decoder.architecture, plan.options, self.mesh)
        self.microbatch_size = self.config.batch_size // plan.grad_accum_steps
        begin("loading")
        self.new_token_ids = read_new_token_ids(self.decoder.model)
        self.lora = self._load_base()
        self.carried = CarriedFiles({}, Checkpoint([]), Card())
        if is_first_host():
            card = starting_card(self.job, self.decoder.model)
            self.carried = copy_carried(self.decoder, None if self.lora else job.out / PRIVATE, card)
            if job.tokenizer_files:
                others = {name: file for name, file in self.carried.side_files.items() if not is_tokenizer_file(name)}
                self.carried = replace(self.carried, side_files=others | dict(job.tokenizer_files))
        if has_model:
            self._require_same_model()
        self.checkpoints = CheckpointManager(job.out / "checkpoints", job.config, self.decoder, self.carried, self.lora)
        self._resume_or_start()

    def train(self) -> None:
        with ExitStack() as stack:
            hooks, save = self._hooks(stack)
            longest_wait = MaxOverHosts(self.mesh)
            stack.enter_context(spending("step"))
            asks = [save.needs_state, *(hook.needs_state for hook in hooks)]
            steps = self._steps(
                self.segment.steps.stop - 1, lambda step: any(needs_state(step) for needs_state in asks)
            )
            for step in stack.enter_context(closing(steps)):
                [data_wait] = longest_wait(step.data_wait, wait=step.is_newest)
                enter_phase("step", data_wait)
                for hook in hooks:
                    state = (
                        self.state._replace(params=self._model_params)
                        if hook.needs_state(self.run.step)
                        else self.state
                    )
                    hook(self.run.step, state, step.metrics)
                self._check_health()
                save(self.run, self.state if step.is_newest else None, step.seconds)
            with spending("save"):
                begin("saving")
                self.checkpoints.wait_on_all_hosts()

    def save_last_healthy(self, diverged: Diverged) -> str:
        """Leaves the last healthy state as the newest checkpoint. Returns a sentence that names it.

        That state has left the devices by the time that a divergence shows, so the steps up to it are taken again.
        """
        step, folder = diverged.healthy_step, self.checkpoints.folder
        begin("saving")
        self.checkpoints.discard_after(step)
        if step not in saved_steps(folder) and step > (self.job.start.step if self.job.start else 0):
            note(f"{diverged.cause} Going back to save step {step}, the last healthy one.")
            self.state = TrainState({}, None)  # frees the devices
            # The starting model may be gone, or the steps may not repeat exactly.
            with suppress(InputError, Diverged), spending("lost"):
                self._resume_or_start()
                for _ in self._steps(step):
                    self._check_health()
                begin("saving")
                self.checkpoints.save(replace(self.run, health=replace(self.run.health, healthy_step=step)), self.state)
            self.checkpoints.wait_on_all_hosts()
        saved = saved_steps(folder)
        return f"The last healthy state is {folder / str(saved[0]) if saved else 'the starting model'}."

    def write_model(self) -> None:
        begin("exporting")
        if not all_finite(self.state.params):  # of a last checkpoint that was copied in
            cause = f"The weights of step {self.run.step} are not finite, so no model was written."
            raise JobError(cause, "Use an earlier checkpoint, or start a new run with a lower learning rate.")
        dtypes, chosen, out = self._dtypes(self.run), self.config.out_dtype, self.job.out
        if chosen:
            dtypes = dict.fromkeys(dtypes, parse_dtype(chosen))
        if is_first_host():
            self.carried = replace(self.carried, card=final_card(self.carried.card, self.run, out))
        if self.lora:
            self._require_same_model()
            self.lora.write_adapter(self.state.params, out / "adapter", self.carried)
            with writing_model(self.decoder, self.carried, out / "model", dtypes) as writer:
                self.lora.write_merged(out / "adapter", writer, dtypes)
                self._require_same_model()
        else:
            write_model(self.state.params, self.mesh, self.decoder, self.carried, out / "model", dtypes)
        if is_first_host():
            remove_tree(out / PRIVATE / CARRIED)

    @property
    def _model_params(self) -> Params:
        """The parameters that the decoder runs on. With LoRA, the state has only the adapter's."""
        return self.lora.model_params(self.state.params) if self.lora else self.state.params

    def _dtypes(self, run: RunState) -> dict[str, str]:
        """Returns the type of each tensor in the model that training began with."""
        known = self.job.start.dtypes if self.lora and self.job.start else run.dtypes
        return {name: known.get(name, self.decoder.model.weights.tensors[name].dtype) for name in self.decoder.tensors}

    def _steps(
        self, last: int, needs_state: Callable[[int], bool] = lambda step: False
    ) -> Generator[_FinishedStep, None, None]:
        """The training loop. It takes the steps up to `last`, and yields each once its metrics are on the host.

        A step overwrites the state. So it starts before the one before it is yielded, unless that state is needed.
        """
        for stage in self.stages:
            steps = range(self.run.step + 1, min(last, stage.steps[-1]) + 1)
            if not steps:
                continue
            with (
                closing(prefetch(self._batches(self.run.sequences, len(steps)))) as batches,
                closing(StepQueue(self._start_stage(stage), batches)) as queue,
            ):
                for step in steps:
                    self.state = queue.start(self.state, stage.learning_rate(step), self.config.skips(step))
                    if len(queue) > 1:
                        yield self._finish_step(stage, queue)
                    is_checked = self._detector.needs_weights(step, self.run.health)
                    if step in (steps[0], steps[-1]) or is_checked or needs_state(step):
                        yield self._finish_step(stage, queue)

    def _finish_step(self, stage: TrainStage, queue: StepQueue) -> _FinishedStep:
        step, result, loss = self.run.step + 1, queue.finish(), None
        line: Json = {"step": step, "loss": None, "tokens_per_second": 0.0, "learning_rate": stage.learning_rate(step)}
        if result.metrics is None:
            line["skipped"] = "skip_steps"
        else:
            line["tokens_per_second"] = self.config.tokens_per_step / result.seconds
            if result.metrics.applied:
                loss = float(result.metrics.loss)
                line |= {"loss": loss, "gradient_norm": float(result.metrics.grad_norm)}
                line |= {name: float(value) for name, value in result.metrics.experts.items()}
                line |= self._source_losses(*np.reshape(result.metrics.by_sequence, (2, -1)))
            else:
                warn(f"Step {step} has a non-finite loss or gradient, so it was skipped.")
                line["skipped"], loss = "non-finite", math.nan
        self.run = self.run.after_step(self.config, stage, loss)
        line["tokens"] = self.run.tokens
        return _FinishedStep(line, result.seconds, result.data_wait, is_newest=len(queue) == 0)

    def _source_losses(self, nats_B: np.ndarray, targets_B: np.ndarray) -> Json:
        """Returns the loss of each source in the next step's batch, if the run has several."""
        if len({source.path for source in self.config.sources}) == 1:
            return {}
        places = (self.mixture.source_of(self.run.sequences + index) for index in range(len(nats_B)))
        names = np.array([self.segment.source_names[place] for place in places])
        own = {name: names == name for name in dict.fromkeys(names[targets_B > 0].tolist())}
        return {f"loss/{name}": float(nats_B[rows].sum() / targets_B[rows].sum()) for name, rows in own.items()}

    @property
    def _detector(self) -> DivergenceDetector:
        return DivergenceDetector(
            self.config, self.last_step, self._batch_loss, lambda: bool(all_finite(self.state.params))
        )

    def _check_health(self) -> None:
        self.run = replace(self.run, health=self._detector.check(self.run.step, self.run.health))

    @spending("eval")
    def _batch_loss(self, first_sequence: int) -> float:
        shape, sums = (self.microbatch_size, self.config.sequence_length), np.zeros(2)
        params = self._model_params
        for first in range(first_sequence, first_sequence + self.config.batch_size, self.microbatch_size):
            begin("evaluating")
            sums += self.eval_step(params, global_batch(self.mixture.batch, first, shape, self.mesh))
        return float(sums[0] / max(1, sums[1]))

    @spending("compile")
    def _start_stage(self, stage: TrainStage) -> Callable[..., tuple[TrainState, StepMetrics]]:
        """Gives a stage fresh optimizer state, unless it is being resumed, and compiles its step."""
        begin("compiling")
        train_step = self._train_step(stage)
        if self.run.step < stage.steps[0]:
            self.state = TrainState(self.state.params, None)  # frees the previous stage's optimizer state first
            self.state = train_step.init_state(self.state.params)
            if self.run.step:
                note("A new stage starts with fresh optimizer state and its own warm-up.")
        note(f"Compiling steps {stage.steps[0]} to {stage.steps[-1]}, which train: {', '.join(stage.parts)}.")
        begin("compiling")
        compiled = train_step.lower(self.plan.batch_shape(self.config)).compile()
        base = [self.lora.frozen] if self.lora else []
        return lambda *inputs: compiled(*inputs, *base)

    def _resume_or_start(self) -> None:
        begin("loading")
        if restored := self.checkpoints.restore(self._abstract_state):
            note(f"Resuming after step {restored[0].step}, with its optimizer state.")
        run, self.state = restored or self._load_model()
        dtypes = {} if self.lora else self._dtypes(run)  # without them, a checkpoint never stands in for the model
        run = replace(run, sources=self.segment.sources, epoch_tokens=self.segment.epoch_tokens, dtypes=dtypes)
        if run.step and run.step == self.segment.steps.start - 1:  # a divergence cannot go back to other settings
            run = replace(run, health=replace(run.health, healthy_step=run.step))
        if run.mix != self.mixture.mix:  # earlier batches can no longer be scored
            run = replace(run, mix=self.mixture.mix, health=Health(healthy_step=run.step))
        self.run = run.with_schedule_of(self.config)
        self.stages, self.last_step = self.run.plan(self.config), self.run.last_step(self.config)
        if self.run.anchor and self.run.anchor != run.anchor:
            note(f"The schedule has changed, so the learning rate goes on from {self.run.anchor.learning_rate:.2g}.")

    def _load_model(self) -> tuple[RunState, TrainState]:
        start, model = self.job.start, self.decoder.model
        if not start:
            raise InputError(f"{self.job.out} has lost its checkpoints and its starting model.", "Put one back.")
        if self.lora:
            return start, TrainState(self.lora.initial_params(self.config.seed), None)
        self._download()
        params, opt_state = load_params(self.decoder, self.mesh), None
        if start.step:
            opt_state = load_opt_state(open_optimizer_state(model).tensors, self.decoder, self._abstract_state(start))
            note(f"Continuing after step {start.step}, with the optimizer state that came with the model.")
        self._require_same_model()
        self._require_finite(params)
        return start, TrainState(params, opt_state)

    def _load_base(self) -> LoraRun | None:
        """Loads the frozen weights of a LoRA run. No checkpoint holds them, so every attempt reads the model."""
        if not (table := lora_table(self.config, self.decoder.architecture, self.new_token_ids)):
            return None
        self._download()
        lora = LoraRun(table, self.decoder, self.mesh, self.plan.options.precision, self.job.out)
        self._require_finite(lora.frozen)
        if self.new_token_ids and not (table.whole or table.extended):
            note("The embeddings of the model's new tokens stay frozen. `lora.new_tokens: true` trains them too.")
        return lora

    def _download(self) -> None:
        if jax.process_count() == 1:  # on several hosts, each reads only its own part from the Hub
            self.decoder.model.download()

    def _require_finite(self, params: Params) -> None:
        if not all_finite(params):
            fix = "Find them with `graft inspect`, and `graft heal`."
            raise InputError(f"{self.decoder.model.name} has non-finite weights.", fix)

    def _require_same_model(self) -> None:
        """Refuses a model that was replaced while it was read, or that differs between hosts."""
        if fingerprint_reference(self.config.model).content != self.job.model_content:
            cause = f"Host {jax.process_index()} has another {self.config.model} than the one that graft checked."
            raise InputError(cause, "Give every host the same files, let any writing to them end, and run again.")

    def _train_step(self, stage: TrainStage) -> TrainStep:
        arch, new_ids, lora = self.decoder.architecture, self.new_token_ids, self.lora.table if self.lora else None
        trainable = trainable_params(stage.parts, arch, new_ids, stage.layers, lora)
        return TrainStep(arch, self.plan.options, self.config.optimizer, trainable, self.mesh, new_ids, lora)

    def _abstract_state(self, run: RunState) -> TrainState:
        return self._train_step(stage_at(run.plan(self.config), run.step)).abstract_state()

    def _batches(self, first_sequence: int, count: int) -> Iterator[Batch]:
        shape, size = self.plan.batch_shape(self.config), self.config.batch_size
        for first in range(first_sequence, first_sequence + count * size, size):
            yield global_batch(self.mixture.batch, first, shape, self.mesh)

    def _validation(self) -> Validate:
        config, decoder, size = self.config, self.decoder, self.microbatch_size
        tasks = TaskScorer(config, decoder, self.plan.options, self.mesh) if config.tasks else None
        held_out = self.segment.held_out
        return Validate(config, decoder.tokenizer, self.eval_step, self.mesh, size, self.last_step, held_out, tasks)

    def _hooks(self, stack: ExitStack) -> tuple[list[Hook], SaveCheckpoint]:
        config, chip, out, step = self.config, self.topology.chip, self.job.out, self.run.step
        signals = stack.enter_context(catch_stop_signals())
        log = stack.enter_context(MetricsLog(out, step, config.logging.wandb_project)) if is_first_host() else None
        bar = stack.enter_context(progress("train", self.last_step, "steps", step))
        flops = flops_per_token(self.decoder.architecture, config.sequence_length, frozen=bool(self.lora))
        validate = self._validation()
        if step == 0 and (scores := validate.score(0, self._model_params)) and log:
            line = {"step": 0, "loss": None, "tokens_per_second": 0.0, "learning_rate": 0.0, "tokens": 0}
            log.write(line | scores | {"time": round(time.time(), 3)})
        hooks: list[Hook] = [
            validate,
            LogMetrics(bar, log, chip.flops * self.topology.devices / flops if chip.flops else None),
        ]
        last = self.segment.steps.stop - 1
        if self.job.profile:
            hooks.insert(0, Profile(out / "profile", step + 1, last))
        is_kept = partial(is_milestone, checkpoint=config.checkpoint, stages=self.stages)
        return hooks, SaveCheckpoint(
            config.checkpoint,
            self.checkpoints,
            log,
            last,
            self.segment.is_last,
            is_kept,
            signals,
            MaxOverHosts(self.mesh),
        )
