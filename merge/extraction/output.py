"""Writes the adapter from the factors and the whole tensors, and says how much of the change it keeps."""

from collections.abc import Mapping

import numpy as np
from upath import UPath

from graft.core.progress import progress, warn
from graft.core.storage import Json
from graft.merge.extraction.config import SAFE_KEYS
from graft.merge.extraction.factors import Spectrum
from graft.merge.extraction.pair import Pair
from graft.merge.extraction.plan import ExtractionPlan
from graft.models.adapter_writing import AdapterPlan
from graft.models.card import Card, new_card, public_settings
from graft.models.tokenizer.files import GENERATION_CONFIG, is_tokenizer_file
from graft.models.writing.cards import adapter_card_files
from graft.models.writing.side_files import Files, licence_files, side_files
from graft.weights.reader import BLOCK_VALUES, Checkpoint
from graft.weights.writer import Writer


def adapter_files(pair: Pair) -> Files:
    """Returns the model's tokenizer and stop tokens, which may not be the base's, and the licences of both."""
    own = side_files(pair.model)
    needed = {name: file for name, file in own.items() if is_tokenizer_file(name) or name == GENERATION_CONFIG}
    return needed | licence_files([pair.model, pair.base])


def write_adapter(
    out: UPath, plan: ExtractionPlan, spectra: Mapping[str, Spectrum], factors: Checkpoint, files: Files
) -> Json:
    """Writes the adapter's folder. Returns the job's result."""
    pair = plan.pair
    ranks = {name: spectrum.rank for name, spectrum in spectra.items() if spectrum.rank}
    changed = list(filter(pair.has_changed, plan.whole))
    if not changed and not any(spectrum.total for spectrum in spectra.values()):
        warn(f"{pair.model.name} equals {pair.base.name} in all that was compared, so the adapter changes nothing.")
    adapter = plan.adapter(ranks or {plan.matrices[0]: 1}, changed)  # peft needs a LoRA, even one of zeros
    writer = adapter.start(out)
    with progress("write", len(adapter.ranks) + len(adapter.saved), "tensors") as bar:
        for name in adapter.ranks:
            _copy_factors(name, factors, adapter, writer)
            bar.advance()
        for name in adapter.saved:
            for start, values in pair.new_blocks(name):
                writer.write(adapter.saved_key(name), start, values)
            bar.advance()
    is_resized = pair.embedding is not None and pair.is_resized(pair.embedding)
    shares = _shares_kept(plan, spectra)
    return {
        "adapter": str(out),
        "files": adapter.finish(out, writer, files | adapter_card_files(_card(plan, shares["kept"]))),
        "bytes": sum(tensor.nbytes for tensor in adapter.tensors),
        "vocab_size": pair.new.tensors[str(pair.embedding)].shape[0] if is_resized else None,
        **shares,
        "whole": [plan.parameters[name] for name in adapter.saved],
        "left_out": [plan.parameters[name] for name in plan.left_out],
    }


def _card(plan: ExtractionPlan, kept: float) -> Card:
    command, models = "extract-lora", [plan.pair.base, plan.pair.model]
    summary = f"The LoRAs keep {kept:.1%} of the squared difference between the two models' matrices."
    card = new_card(command, public_settings(plan.config, models, SAFE_KEYS), models, [summary])
    return card.updated(base_models=new_card(command, {}, models[:1]).base_models)  # only what it is applied to


def _copy_factors(name: str, factors: Checkpoint, adapter: AdapterPlan, writer: Writer) -> None:
    """Cuts a matrix's factors to its rank. peft joins the rows of the experts' As, and interleaves the Bs' columns."""
    (a_key, b_key), rank = adapter.factor_keys(name), adapter.ranks[name]
    (count, full_rank, inputs), (_, outputs, _) = (factors.tensors[f"{kind}:{name}"].shape for kind in "AB")
    for expert in range(count):
        start = expert * full_rank * inputs
        writer.write(a_key, expert * rank * inputs, factors.read_flat(f"A:{name}", start, start + rank * inputs))
    step = max(1, BLOCK_VALUES // (count * full_rank))
    for first in range(0, outputs, step):
        size = min(step, outputs - first) * full_rank
        starts = ((expert * outputs + first) * full_rank for expert in range(count))
        parts = [factors.read_flat(f"B:{name}", at, at + size).reshape(-1, full_rank)[:, :rank] for at in starts]
        writer.write(b_key, first * rank * count, np.stack(parts, axis=-1))


def _shares_kept(plan: ExtractionPlan, spectra: Mapping[str, Spectrum]) -> Json:
    """Returns the shares of the squared differences that the LoRAs keep, and that smaller ranks would."""
    differing = {name: spectrum for name, spectrum in spectra.items() if spectrum.total}
    top = max((spectrum.rank for spectrum in differing.values()), default=0)

    def kept(of: list[Spectrum], rank: int) -> float:
        total = sum(each.total for each in of)
        return min(1.0, sum(sum(each.squares[:rank]) for each in of) / total) if total else 1.0

    everything = list(differing.values())
    smaller = [1 << power for power in range(top.bit_length()) if 1 << power < top]
    return {
        "kept": kept(everything, top),
        "kept_by_rank": {str(rank): kept(everything, rank) for rank in smaller},
        "matrices": [
            {"name": plan.parameters[name], "rank": each.rank, "norm": each.total**0.5, "kept": kept([each], top)}
            for name, each in differing.items()
        ],
    }
