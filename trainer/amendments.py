"""Changes to a run that is under way. Each holds from a checkpoint on, and the job record keeps what held before it."""

from collections.abc import Sequence

from graft.core.errors import InputError, Problems
from graft.core.output import changed_settings
from graft.core.storage import Json
from graft.trainer.config import FREE_KEYS, TrainConfig
from graft.trainer.run_state import RunState, saved_config
from graft.trainer.stages import adapter_embeddings

_SCHEDULE = ("learning_rate", "warmup_steps", "schedule", "final_rate_share", "decay_share", "new_token_lr_scale")
_REGULARIZATION = ("weight_decay", "clip_norm", "z_loss", "balance_loss", "beta1", "beta2", "epsilon")
AMENDABLE_KEYS = (
    *("steps", "tokens", "epochs", "stages", "data", "batch_size", "sequence_length"),
    *(f"optimizer.{key}" for key in (*_SCHEDULE, *_REGULARIZATION)),
)


def amended(history: Sequence[Json], stored: Json, config: TrainConfig, step: int) -> list[Json]:
    """Returns the history with the change from the `stored` settings to `config`, which holds after `step`.

    It replaces any amendment at that step or later, since no checkpoint holds what they led to.
    """
    before = next((each["settings"] for each in history if each["step"] >= step), stored)
    changes = changed_settings(before, config, ["model", *FREE_KEYS])
    earlier = [each for each in history if each["step"] < step]
    return [*earlier, {"step": step, "changes": changes, "settings": before}] if changes else earlier


def config_after(step: int, history: Sequence[Json], config: TrainConfig) -> tuple[TrainConfig, int | None]:
    """Returns the config that holds after a step, and the last step for which it does, unless it is the newest."""
    for each in history:
        if each["step"] > step:
            present = {key: getattr(config, key) for key in ("model", *FREE_KEYS)}
            return saved_config(each["settings"]).model_copy(update=present), each["step"]
    return config, None


def check_amendment(old: TrainConfig, new: TrainConfig, run: RunState) -> None:
    """Refuses changes to what the run has done already."""
    stages = run.plan(new)
    with Problems() as problems:
        if old.rope and old.longest_sequence != new.longest_sequence:
            fix = "Keep the longest `sequence_length`, or start a new run from this one's checkpoint."
            problems.add("The run's `rope` was set up for another sequence length.", fix)
        if run.step:
            with problems.checking():
                check_same_embeddings(old, new)
        for was in (stage for stage in run.plan(old) if stage.steps[0] <= run.step):
            now, name = stages[was.index] if was.index < len(stages) else None, f"Stage {was.index + 1}"
            if not now or (now.parts, now.layers) != (was.parts, was.layers):
                cause = f"{name} has begun, so what it trains cannot change."
                problems.add(cause, f"Keep it, end it at step {run.step} or later, and add a stage after it.")
            elif was.steps[-1] < run.step and now.steps != was.steps:
                problems.add(f"{name} has ended, after {len(was.steps):,} steps.", "Keep its budget as it was.")
            elif now.steps[-1] < run.step <= was.steps[-1]:
                taken = run.step - was.steps[0] + 1
                problems.add(f"{name} has taken {taken:,} steps already.", f"Give it at least {taken:,}.")


def check_same_embeddings(old: TrainConfig, new: TrainConfig) -> None:
    """Refuses stages that would change which embeddings an adapter holds. Its checkpoints have them from step 1."""
    was, now = (", ".join(adapter_embeddings(config)) or "no embeddings" for config in (old, new))
    if old.lora == new.lora and was != now:
        fix = "Have the stages name the same embeddings as before. To train others, start a new run from this model."
        raise InputError(f"The adapter holds {was}, and with these stages it would hold {now}.", fix)
