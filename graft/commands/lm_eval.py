"""A graft model for the Python API of lm-evaluation-harness. It needs the `lm-eval` extra."""

from typing import Any

from graft.core.config import validate
from graft.core.hosts import THIS_PROCESS
from graft.core.storage import Location
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.trainer.evaluation.config import ModelSettings
from graft.trainer.evaluation.harness_model import HarnessModel
from graft.trainer.evaluation.runner import Runner

__all__ = ["GraftLM"]


class GraftLM(HarnessModel):
    """A model to pass to `lm_eval.simple_evaluate`. Its weights are read at the first request.

    Args:
        model: A folder, a checkpoint, a Hub id, a bucket URL, or BASE+ADAPTER.
        settings: `sequence_length`, `precision`, `accelerator` and `memory`, as for `graft eval`.

    Raises:
        InputError: The model cannot be read, or a setting is wrong.
    """

    def __init__(self, model: Location, **settings: Any) -> None:
        chosen, decoder = validate(ModelSettings, settings, "GraftLM"), open_decoder(open_model(model))
        runner = Runner(decoder.model.pinned, chosen, decoder.architecture)
        super().__init__(decoder, runner, THIS_PROCESS, chosen.sequence_length)
