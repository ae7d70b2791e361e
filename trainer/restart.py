"""Going on from another run's optimizer state: that of a training checkpoint, or of an export that has it."""

from graft.core.errors import InputError
from graft.core.output import differences
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.optimizer_state import Moments, has_moments, open_moments
from graft.trainer.config import TrainConfig
from graft.trainer.stages import last_step

_AFRESH = "set `restart: false` to train these weights from step 0"


def restart_point(config: TrainConfig, model: Model) -> Moments | None:
    """The state that a run with no checkpoint of its own goes on from, if its model brings one."""
    if config.restart is False or not (config.restart or has_moments(model)):
        return None
    moments = open_moments(model)
    saved = f"{model.name} holds the optimizer state of step {moments.step}"
    if moments.step > last_step(config):
        raise InputError(f"{saved}, past this run's end.", f"Ask for more steps, or {_AFRESH}.")
    if (name := moments.settings["optimizer"]["name"]) != config.optimizer.name:
        raise InputError(f"{saved}, for {name}.", f"Keep that optimizer, or {_AFRESH}.")
    settings = moments.settings_given(source.path for source in config.data)
    if not config.restart and (changes := changed_since(settings, config)):
        raise InputError(
            f"{saved}, from other settings:{changes}", f"Set `restart: true` to go on with it, or {_AFRESH}."
        )
    return moments


def changed_since(settings: Json, config: TrainConfig) -> str:
    """A line for each change from a saved run's settings that would alter its rows or its mathematics."""
    safe = (*config.changeable_keys, "model", "restart")
    return "".join(f"\n    {change}" for change in differences(settings, config.model_dump(mode="json"), safe))
