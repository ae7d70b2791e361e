"""Says what a run will get from its data: how many epochs, and how many tokens at long positions."""

from dataclasses import dataclass
from statistics import mean
from typing import TypeVar

from upath import UPath

from graft.core.corpus import find_files, format_of, open_stream, text_of
from graft.core.progress import note, warn
from graft.core.storage import translate_storage_errors
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.trainer.data import DataSource
from graft.trainer.planning.run import PlannedRun

SAMPLED_FILES = 4
MEASURED_FILES = 32  # the others are taken to be as large as these
SAMPLE_BYTES = 2 << 20  # of each sampled file, as stored
TOKENIZED_CHARACTERS = 50_000  # of each sampled file
LONG_SEQUENCE = 2048  # from this length on, graft warns if the documents fill no sequence even by half

T = TypeVar("T")


@dataclass(frozen=True)
class DataPreview:
    epochs: dict[str, float | None]  # None for a source whose sample has no document that is long enough
    past_old_context: float | None  # the share of the tokens, if the run extends the context


def preview_data(run: PlannedRun) -> DataPreview:
    """Estimates from a sample of the text, before it is tokenized. It reports long positions as the run will."""
    config, tokenizer, position = run.config, load_tokenizer(open_model(run.config.model)), long_position(run)
    epochs: dict[str, float | None] = {}
    share_past = 0.0
    for source in config.data:
        weight = source.weight / sum(each.weight for each in config.data)
        lengths, tokens = _sample(source, tokenizer)
        if not lengths:
            epochs[source.path] = None
            continue
        epochs[source.path] = (epochs.get(source.path) or 0) + weight * run.steps * config.tokens_per_step / tokens
        # A token's position is its place in its document or in its sequence, whichever is less.
        far_in_document = sum(max(0, length - position) for length in lengths) / sum(lengths)
        share_past += weight * far_in_document * (1 - position / config.sequence_length)
    if position:
        report_long_positions(run, share_past)
    return DataPreview(epochs, share_past if position == run.old_context else None)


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


def _sample(source: DataSource, tokenizer: Tokenizer) -> tuple[list[float], float]:
    """Returns the tokens in each of some documents that the source keeps, and an estimate of those in all of them."""
    files = find_files(source.path)
    sampled, lengths, tokens = _spread(files, SAMPLED_FILES), [], 0.0
    for file in sampled:
        documents, share = _first_documents(file, source.text_field)
        kept = [length for length in _lengths(documents, tokenizer) if length >= source.min_document_tokens]
        lengths += kept
        tokens += sum(kept) / share
    all_bytes = len(files) * mean(map(_size, _spread(files, MEASURED_FILES)))
    return lengths, tokens * all_bytes / max(1, sum(map(_size, sampled)))


def _lengths(documents: list[str], tokenizer: Tokenizer) -> list[float]:
    """Estimates each document's tokens from its characters."""
    some = _spread(documents, 50)
    texts = [document[: TOKENIZED_CHARACTERS // len(some)] for document in some]
    per_character = sum(map(len, tokenizer.encode(texts))) / max(1, sum(map(len, texts)))
    marks = len(tokenizer.documents([""])[0])  # the tokens that start and end a document
    return [len(document) * per_character + marks for document in documents]


def _first_documents(file: UPath, text_field: str) -> tuple[list[str], float]:
    """Returns a file's first documents, and the share of the file that they are."""
    read, decompress = format_of(file)
    documents, characters = [], 0
    with open_stream(file) as stored, decompress(stored) as stream:
        records, size = _parquet_records(file), _size(file)
        for document in (text_of(record, text_field) for record in read(stream, file, [text_field])):
            documents.append(document)
            characters += len(document)
            if characters > SAMPLE_BYTES and (records or (SAMPLE_BYTES < stored.tell() < size)):
                share = len(documents) / records if records else stored.tell() / size
                break
        else:
            share = 1
    return [document for document in documents if document.strip()], share


def _parquet_records(file: UPath) -> int | None:
    """Returns the number of records of a Parquet file, whose bytes are not read in order."""
    if ".parquet" not in map(str.lower, file.suffixes):
        return None
    from pyarrow import parquet

    with open_stream(file) as stored, format_of(file)[1](stored) as stream:
        return parquet.ParquetFile(stream).metadata.num_rows


def _size(file: UPath) -> int:
    with translate_storage_errors(file):
        return file.fs.size(file.path)


def _spread(items: list[T], count: int) -> list[T]:
    """Picks at most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
