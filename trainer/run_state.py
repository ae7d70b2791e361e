"""Where a run stands, apart from its weights and its optimizer. Checkpoints and exports store it.

docs/formats.md gives the stored form.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from upath import UPath

from graft.core.config import validate
from graft.core.output import reading_before_formats
from graft.core.records import RecordFormat
from graft.core.storage import Json, read_json
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mix
from graft.trainer.data.mixture import Cursor
from graft.trainer.divergence import BatchLoss, Health
from graft.trainer.stages import Anchor, StageUsage, TrainStage, is_milestone, plan_stages, stage_at
from graft.weights.training import RUN_STATE, TRAIN_CONFIG
from graft.weights.training.manifest import Manifest

_FORMAT = RecordFormat("run state", version=2, migrations={1: lambda stored: stored})  # `from_json` fills in the rest


@dataclass(frozen=True)
class RunState:
    step: int = 0
    sequences: int = 0  # read so far, and so the number of the next one
    tokens: int = 0  # trained on, which leaves out those of skipped steps
    skipped_steps: int = 0
    stages: tuple[StageUsage, ...] = ()
    learning_rate: float = 0.0  # of the last step
    peak_rate: float = 0.0  # of the last step's stage
    anchor: Anchor | None = None
    health: Health = field(default_factory=Health)
    sources: Json = field(default_factory=dict)  # as `RunSources` stores them
    mix: Mix = field(default_factory=Mix)
    epoch_tokens: tuple[int, ...] = ()  # in the data of each stage whose budget is in epochs
    raw_text: bool = False  # begun by graft 0.1.0, which composed no Unicode and ignored `add_bos_token`
    dtypes: Mapping[str, str] = field(default_factory=dict)  # each tensor's, in the model that training began with

    def after_step(self, config: TrainConfig, stage: TrainStage, loss: float | None) -> "RunState":
        """Counts the next step. Its loss is None if `skip_steps` holds it, and NaN if it was non-finite."""
        step, run = self.step + 1, self
        if loss is None:
            run = replace(run, skipped_steps=run.skipped_steps + 1)
        elif math.isnan(loss):
            run = replace(run, skipped_steps=run.skipped_steps + 1, health=run.health.after_non_finite(step))
        else:
            health = run.health.after_loss(step, BatchLoss(run.sequences, loss))
            run = replace(run, tokens=run.tokens + config.tokens_per_step, health=health)
        stages = [*run.stages, *[StageUsage(0, 0)] * (stage.index + 1 - len(run.stages))]
        used = stages[stage.index]
        stages[stage.index] = StageUsage(used.steps + 1, used.tokens + config.tokens_per_step, config.tokens_per_step)
        return replace(
            run,
            step=step,
            sequences=run.sequences + config.batch_size,
            stages=tuple(stages),
            learning_rate=stage.learning_rate(step),
            peak_rate=stage.peak_rate,
        )

    def plan(self, config: TrainConfig) -> list[TrainStage]:
        """Returns the stages of `config` for a run that stands here."""
        return plan_stages(config, self.stages, self.anchor, self.epoch_tokens)

    def stages_left(self, config: TrainConfig) -> list[TrainStage]:
        """Returns the stages that have steps left, or else the last one."""
        stages = self.plan(config)
        return [stage for stage in stages if stage.steps[-1] > self.step] or stages[-1:]

    def last_step(self, config: TrainConfig) -> int:
        return self.plan(config)[-1].steps[-1]

    def with_schedule_of(self, config: TrainConfig) -> "RunState":
        """Keeps the learning rate from jumping if the schedule has changed at this step. A lower peak holds at once."""
        for run in (self, replace(self, anchor=None)):
            stage = stage_at(run.plan(config), self.step)
            if not self.step or math.isclose(stage.learning_rate(self.step), self.learning_rate, rel_tol=1e-3):
                return run
        return replace(self, anchor=Anchor(self.step, self.learning_rate * min(1, stage.peak_rate / self.peak_rate)))

    def to_json(self) -> Json:
        health = self.health
        return _FORMAT.versioned(
            {
                "step": self.step,
                "sequences": self.sequences,
                "tokens": self.tokens,
                "skipped_steps": self.skipped_steps,
                "stages": self.stages,
                "learning_rate": self.learning_rate,
                "peak_rate": self.peak_rate,
                "rewarmup": self.anchor,
                "healthy_step": health.healthy_step,
                "baseline": health.baseline,
                "recent_losses": health.recent,
                "high_loss_steps": health.high_loss_steps,
                "non_finite_steps": health.non_finite_steps,
                "non_finite_streak": health.non_finite_streak,
                "sources": self.sources,
                "mix": asdict(self.mix),
                "epoch_tokens": self.epoch_tokens,
                "raw_text": self.raw_text,
                "dtypes": dict(self.dtypes),
            }
        )

    @staticmethod
    def from_json(stored: Json | None, step: int, settings: Json) -> "RunState":
        """Reads the stored form. A checkpoint that has none stands where its step and its settings imply."""
        if not stored:
            return _implied_by(step, settings)
        stored = _FORMAT.migrate(stored, RUN_STATE)
        if "mix" not in stored:
            stored |= _of_version_1(stored, settings)
        mix = stored["mix"]
        cursors = tuple((number, Cursor(*cursor)) for number, cursor in mix["cursors"])
        health = Health(
            healthy_step=stored["healthy_step"],
            baseline=BatchLoss(*stored["baseline"]) if stored["baseline"] else None,
            recent=tuple(BatchLoss(*batch) for batch in stored["recent_losses"]),
            high_loss_steps=stored["high_loss_steps"],
            non_finite_steps=stored["non_finite_steps"],
            non_finite_streak=tuple(stored["non_finite_streak"]),
        )
        return RunState(
            step=stored["step"],
            sequences=stored["sequences"],
            tokens=stored["tokens"],
            skipped_steps=stored["skipped_steps"],
            stages=tuple(StageUsage(*used) for used in stored["stages"]),
            learning_rate=stored["learning_rate"],
            peak_rate=stored["peak_rate"],
            anchor=Anchor(*stored["rewarmup"]) if stored["rewarmup"] else None,
            health=health,
            sources=stored["sources"],
            mix=Mix(mix["length"], tuple(map(tuple, mix["weights"])), mix["first_sequence"], cursors),
            epoch_tokens=tuple(stored["epoch_tokens"]),
            raw_text=stored["raw_text"],
            dtypes=stored["dtypes"],
        )


def read_run_state(checkpoint: UPath, manifest: Manifest) -> RunState:
    stored = read_json(checkpoint / RUN_STATE) if RUN_STATE in manifest.files else None
    return RunState.from_json(stored, manifest.step, read_json(checkpoint / TRAIN_CONFIG))


def is_kept(checkpoint: UPath, run: RunState) -> bool:
    """Whether a checkpoint is a milestone by its own settings, as when the run had once ended there."""
    config = saved_config(read_json(checkpoint / TRAIN_CONFIG))
    return is_milestone(run.step, config.checkpoint, run.plan(config))


def saved_config(settings: Json) -> TrainConfig:
    """Parses the settings that were saved with a checkpoint. An export's name no model."""
    return validate(TrainConfig, {"model": "unknown"} | settings, TRAIN_CONFIG)


def _of_version_1(stored: Json, settings: Json) -> Json:
    """Returns the keys that version 1 lacks. Its run had one mix, whose sources it knew by their files' checksums."""
    config, data = saved_config(settings), []
    for number, source in enumerate(settings["data"]):
        files = [{"size": size, "checksum": checksum} for size, checksum in (stored["data"] or {number: []})[number]]
        data.append(
            {"reading": reading_before_formats(source)} | ({"files": files} if files else {"named": source["path"]})
        )
    return {
        "peak_rate": plan_stages(config)[max(0, len(stored["stages"]) - 1)].peak_rate,
        "sources": {"data": data},
        "mix": asdict(Mix(config.sequence_length, tuple(enumerate(source.weight for source in config.data)))),
        "epoch_tokens": [],
    }


def _implied_by(step: int, settings: Json) -> RunState:
    config = saved_config(settings)
    stages = plan_stages(config)
    counts = [min(step, stage.steps[-1]) - stage.steps[0] + 1 for stage in stages if stage.steps[0] <= step]
    skipped = sum(map(config.skips, range(1, step + 1))) if config.skip_steps else 0
    run = RunState(
        step=step,
        sequences=step * config.batch_size,
        tokens=(step - skipped) * config.tokens_per_step,
        skipped_steps=skipped,
        stages=tuple(StageUsage(count, count * config.tokens_per_step) for count in counts),
        learning_rate=stage_at(stages, step).learning_rate(step),
        health=Health(healthy_step=step),
        raw_text=True,
    )
    stored: Json = run.to_json() | {"data": []}
    return RunState.from_json(stored | _of_version_1(stored, settings), step, settings)
