"""`graft moe`: builds a mixture of experts from dense models."""

import numpy as np

from graft.core.errors import Problems
from graft.core.storage import Json, Location
from graft.merge.moe.config import MoeConfig
from graft.merge.moe.plan import open_decoders, plan_mixture
from graft.merge.moe.routers import encode_prompts, router_weights
from graft.models.decoder import StoredDecoder
from graft.models.output import ModelOutput
from graft.models.writing.completion import is_complete
from graft.models.writing.destinations import check_room, hub_pins, result_without_inputs, write_folder
from graft.models.writing.inputs import open_inputs
from graft.trainer.hardware import temporary_env

__all__ = ["MoeConfig", "moe"]


def moe(config: MoeConfig, out: Location) -> Json:
    """Writes a Mixtral or Qwen3-MoE model, whose experts are the MLPs of dense models. Call it again to resume.

    Args:
        config: The base, the experts, and how to set the routers.
        out: The output folder.

    Returns:
        The keys that `reshard` returns, and `model_type`, `experts`, `experts_per_token` and `parameters`.

    Raises:
        InputError: The models do not fit together, the settings are wrong, or `out` holds something else.
        JobError: Reading or writing failed.
    """
    output = ModelOutput(out, "moe", config)
    if result := result_without_inputs(output):
        return result
    with Problems() as problems:
        with problems.checking():
            config.check()
        models = open_inputs(output)
        decoders = open_decoders(config, models)
    with Problems() as problems:
        with problems.checking():
            prompts = encode_prompts(config, decoders[config.base_model])
        folder, weights = plan_mixture(config, decoders)
    if not is_complete(output.path):
        check_room(output, sum(tensor.nbytes for tensor in weights.tensors.values()))
        weights.routers = router_weights(config, decoders[config.base_model], prompts, _mlp_inputs)
    details = {
        "model_type": folder.configs[""].model_type,
        "experts": len(config.experts),
        "experts_per_token": config.experts_per_token,
        "parameters": sum(tensor.size for tensor in weights.tensors.values()),
    }
    return write_folder(output, folder, hub_pins(*models.values()), details)


def _mlp_inputs(base: StoredDecoder, sequences: list[list[int]], average: bool) -> list[np.ndarray]:
    with temporary_env():  # importing JAX sets variables
        from graft.trainer.mlp_inputs import mlp_inputs

        return mlp_inputs(base, sequences, average)
