"""Says what a run will get from its data: how many epochs and duplicates, and how many tokens at long positions."""

from collections import defaultdict
from dataclasses import dataclass

from graft.core.progress import note, warn
from graft.trainer.data.blocks import ROUND_GROWTH
from graft.trainer.data.sample import Sample
from graft.trainer.data.tokens import TOKEN
from graft.trainer.planning.run import PlannedRun
from graft.trainer.stages import plan_stages

LONG_SEQUENCE = 2048  # from this length on, graft warns if the documents fill no sequence even by half


@dataclass(frozen=True)
class DataPreview:
    epochs: dict[str, float | None]  # None for a source whose sample has no document that is long enough
    duplicates: dict[str, float]  # the share of each source's sample
    cache_bytes: int
    share_long: float  # of the tokens of the longest sequences, at `long_position` or past it


def preview_data(run: PlannedRun) -> DataPreview:
    """Estimates from a sample of the text, before it is tokenized."""
    data, position = run.run_data, long_position(run)
    samples: dict[int, tuple[str, Sample]] = {}
    tokens: dict[int, float] = defaultdict(float)
    share_long = 0.0
    for stage in plan_stages(run.config):
        settings, share = run.settings.at_stage(stage.index), 0.0
        numbers, length = data.numbers(settings), settings.sequence_length
        found = [data.sample(number, length) for number in numbers]
        weights = [source.weight for source in settings.data]
        if run.settings.mixes_by_size(stage.index):
            weights = [max(1, sample.tokens) for sample in found]
        for number, source, sample, weight in zip(numbers, settings.data, found, weights, strict=True):
            samples[number] = source.path, sample
            tokens[number] += weight / sum(weights) * len(stage.steps) * stage.tokens_per_step
            # A token's position is its place in its document or in its sequence, whichever is less.
            far_in_document = sum(max(0, each - position) for each in sample.lengths) / max(1, sum(sample.lengths))
            share += weight / sum(weights) * far_in_document * max(0, 1 - position / length)
        share_long = max(share_long, share)
    epochs: dict[str, float | None] = {}
    cached = 0.0
    for number, (path, sample) in samples.items():
        epochs[path] = (epochs.get(path) or 0) + tokens[number] / sample.tokens if sample.tokens else None
        cached += min(sample.tokens, tokens[number] * (1 + 1 / ROUND_GROWTH) + sample.first_round_tokens)
    duplicates = {path: sample.duplicates / max(1, sample.documents) for path, sample in samples.values()}
    return DataPreview(epochs, duplicates, int(cached * TOKEN.itemsize), share_long)


def long_position(run: PlannedRun) -> int:
    """Returns the position from which on a run with long sequences needs tokens, or 0 if its sequences are short."""
    length = run.config.sequence_length
    if length > run.old_context:
        return run.old_context
    return length // 2 if length >= LONG_SEQUENCE else 0


def report_long_positions(run: PlannedRun, share: float) -> None:
    """Says what `share` of the tokens lies at `long_position` or past it."""
    position = long_position(run)
    where = (
        f"the base's old context of {position:,} tokens" if position == run.old_context else f"position {position:,}"
    )
    if not share:
        warn(
            f"In a sample of the data, 0% of the tokens lie past {where}, though sequence_length is "
            f"{run.config.sequence_length:,}. Positions restart with each document, and the documents are too short. "
            "Add a source of long documents, which `min_document_tokens` selects."
        )
    elif position == run.old_context:
        note(f"About {share:.1%} of the tokens will lie past {where}. Only longer documents reach there.")
