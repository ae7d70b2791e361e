"""`graft extract-lora`: writes the difference between a model and its base as a PEFT adapter."""

from graft.core.storage import Json, Location, remove_tree
from graft.merge.extraction.config import SAFE_KEYS, ExtractLoraConfig
from graft.merge.extraction.factors import Factors
from graft.merge.extraction.output import adapter_files, write_adapter
from graft.merge.extraction.pair import Pair
from graft.merge.extraction.plan import ExtractionPlan
from graft.models.output import ModelOutput
from graft.models.writing.completion import is_complete, mark_complete
from graft.models.writing.destinations import check_room, hub_pins, undone_by_overflow
from graft.models.writing.inputs import open_inputs
from graft.trainer.hardware import temporary_env

__all__ = ["ExtractLoraConfig", "extract_lora"]


def extract_lora(config: ExtractLoraConfig, out: Location) -> Json:
    """Writes a LoRA adapter that turns the base into the model, as nearly as its rank allows. Call it again to resume.

    Args:
        config: The two models, and the rank.
        out: The adapter's folder.

    Returns:
        `adapter` (the output), its `files` and `bytes`, and `kept`: the share of the matrices' squared difference that
        it keeps. `kept_by_rank` gives that for smaller ranks, and `matrices` each one's `name`, `rank`, `norm` and
        `kept`. `whole` and `left_out` name the other tensors. `vocab_size` is None unless the base must be resized.

    Raises:
        InputError: The models do not fit together, the settings are wrong, or `out` holds something else.
        JobError: Reading or writing failed.
    """
    output = ModelOutput(out, "extract-lora", config, SAFE_KEYS)
    scratch = output.private / "factors"
    if is_complete(output.path):
        output.check()
        output.check_inputs()
        remove_tree(scratch)  # of a run that was killed at its very end
        return output.result or {}
    models = open_inputs(output)
    pair = Pair(models[config.model], models[config.base])
    plan = ExtractionPlan(config, pair)
    factors, files = Factors(plan, scratch), adapter_files(pair)
    check_room(output, factors.nbytes + sum(tensor.nbytes for tensor in factors.adapter.tensors))
    with undone_by_overflow(output, [factors.adapter.writer(output.path)]), output.claim():
        output.remember("pins", lambda: hub_pins(*models.values()))
        output.reopen()
        with temporary_env():  # importing threadpoolctl sets a variable
            spectra, stored = factors.compute()
        result = mark_complete(output, write_adapter(output.path, plan, spectra, stored, files))
        remove_tree(scratch)
        return result
