"""Estimates how many epochs a run takes of each source, from a sample of text that is not tokenized yet."""

from statistics import mean
from typing import TypeVar

from upath import UPath

from graft.core.corpus import find_files, format_of, open_stream
from graft.core.storage import translate_storage_errors
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import DataSource
from graft.trainer.planning.run import PlannedRun

SAMPLED_FILES = 4
MEASURED_FILES = 32  # the others are taken to be as large as these
SAMPLE_BYTES = 2 << 20  # of each sampled file, as stored
TOKENIZED_CHARACTERS = 50_000  # of each sampled file

T = TypeVar("T")


def estimate_epochs(run: PlannedRun, tokenizer: Tokenizer) -> dict[str, float | None]:
    """Returns the epochs of each source, or None for one whose sample has no document that is long enough."""
    config = run.config
    tokens_by_weight = run.steps * config.tokens_per_step / sum(source.weight for source in config.data)
    epochs: dict[str, float | None] = {}
    for source in config.data:
        tokens, earlier = _source_tokens(source, tokenizer), epochs.get(source.path) or 0
        epochs[source.path] = earlier + source.weight * tokens_by_weight / tokens if tokens else None
    return epochs


def _source_tokens(source: DataSource, tokenizer: Tokenizer) -> float:
    files = find_files(source.path)
    sampled = _spread(files, SAMPLED_FILES)
    tokens = sum(_file_tokens(file, source, tokenizer) for file in sampled)
    all_bytes = len(files) * mean(map(_size, _spread(files, MEASURED_FILES)))
    return tokens * all_bytes / max(1, sum(map(_size, sampled)))


def _file_tokens(file: UPath, source: DataSource, tokenizer: Tokenizer) -> float:
    documents, share = _first_documents(file, source.text_field)
    if not documents:
        return 0
    some = _spread(documents, 50)
    texts = [document[: TOKENIZED_CHARACTERS // len(some)] for document in some]
    per_character = sum(map(len, tokenizer.encode(texts))) / sum(map(len, texts))
    marks = len(tokenizer.documents([""])[0])  # the tokens that start and end a document
    lengths = [len(document) * per_character + marks for document in documents]
    return sum(length for length in lengths if length >= source.min_document_tokens) / share


def _first_documents(file: UPath, text_field: str) -> tuple[list[str], float]:
    """Returns a file's first documents, and the share of the file that they are."""
    read, decompress = format_of(file)
    documents, characters = [], 0
    with open_stream(file) as stored, decompress(stored) as stream:
        records = _parquet_records(file)
        for document in read(stream, file, text_field):
            documents.append(document)
            characters += len(document)
            if characters > SAMPLE_BYTES and (records or stored.tell() > SAMPLE_BYTES):
                share = len(documents) / records if records else stored.tell() / _size(file)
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
