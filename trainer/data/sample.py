"""Reads the first blocks of a source, to check it and to estimate what it holds before it is tokenized."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from graft.core.corpus import format_of, open_stream
from graft.core.corpus_files import spread
from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import locate
from graft.models.tokenizer.conversations import special_token_pattern
from graft.trainer.data.blocks import COMPRESSION_RATIO, Blocks
from graft.trainer.data.cache import nothing_to_train_on
from graft.trainer.data.encoders import ChatEncoder, Encoder, TextEncoder
from graft.trainer.data.held_out import HeldOut, hash_of
from graft.trainer.data.pins import Pin
from graft.trainer.data.reading import BlockReader, check_bad_share
from graft.trainer.data.sources import Document

SAMPLE_BYTES, SAMPLE_BLOCKS = 8 << 20, 256
TOKENIZED_DOCUMENTS, TOKENIZED_CHARACTERS = 100, 100_000


@dataclass(frozen=True)
class Sample:
    lengths: list[float]  # the tokens of each document that would be trained on
    tokens: float  # in the whole source
    first_round_tokens: float  # the least that a run tokenizes
    documents: int
    duplicates: int  # documents that repeat an earlier one of the sample
    is_whole: bool


def sample_source(pin: Pin, encoder: Encoder, held_out: HeldOut) -> Sample:
    """Samples a source, and refuses it if that shows that it cannot be trained on."""
    source, blocks, hashes = pin.source, pin.blocks, set()
    count = max(blocks.rounds[0], min(SAMPLE_BLOCKS, blocks.covering(SAMPLE_BYTES)))
    count = len(blocks.order) if len(blocks.order) <= 2 * count and blocks.bytes.sum() <= 2 * SAMPLE_BYTES else count

    def noted(document: Document, where: str) -> tuple[Document, str]:
        hashes.add(hash_of(document))
        return document, where

    reader = BlockReader(source, list(blocks.by_file(blocks.order[:count])), held_out, noted)
    documents = [each for _, each in reader]
    pin.confirm({number: facts.checksum for number, facts in reader.facts.items()})
    counts, is_whole = reader.counts, count == len(blocks.order)
    check_bad_share(source, counts, reader.first_error.cause if reader.first_error else None)
    if isinstance(encoder, TextEncoder) and source.special_tokens is None:
        _refuse_rendered_chat(encoder, [str(document) for document, _ in documents])
    if isinstance(encoder, ChatEncoder) and any(map(_has_system, documents)) and encoder.chat.leaves_out_system():
        warn(f"The chat template leaves out the system messages of {source.path}, as it does in transformers.")
    lengths = _lengths(encoder, documents, counts)
    if not lengths and is_whole and not counts["short"] and len(documents) <= TOKENIZED_DOCUMENTS:
        raise nothing_to_train_on(encoder, counts)  # only tokenizing tells exactly which documents are too short
    per_byte = sum(lengths) / blocks.bytes_of_first(count)
    tokens, least = per_byte * _text_bytes(blocks), per_byte * blocks.bytes_of_first(blocks.rounds[0])
    return Sample(lengths, tokens, least, len(documents), len(documents) - len(hashes), is_whole)


def _text_bytes(blocks: Blocks) -> float:
    """Corrects the nominal size of the compressed files whose sample cannot show how full their blocks are."""
    from_start = np.flatnonzero(blocks.is_read_from_start).tolist()
    files, stored, unpacked = [blocks.files[index] for index in from_start], 0, 0
    for path in (locate(file.path) for file in spread(files, 4)):
        with open_stream(path) as raw, format_of(path)[1](raw) as stream:
            unpacked += len(stream.read(SAMPLE_BYTES))
            stored += raw.tell()
    return blocks.bytes.sum() + sum(file.size for file in files) * (unpacked / max(1, stored) - COMPRESSION_RATIO)


def _refuse_rendered_chat(encoder: Encoder, texts: list[str]) -> None:
    pattern = special_token_pattern(encoder.tokenizer.special_ids)
    marked = [markers for text in spread(texts, 1000) if len(markers := pattern.findall(text, 0, 100_000)) > 1]
    if len(marked) > min(len(texts), 1000) / 2:
        raise InputError(
            f"Most documents of {encoder.source.path} spell special tokens, such as {marked[0][0]}.",
            "If they are rendered chat, set `special_tokens: true` for this source, and `chat_template` if the model "
            "has none. To train on them as plain text, set `special_tokens: false`.",
        )


def _has_system(document: tuple[Any, str]) -> bool:
    return bool(document[0].messages[0]["role"] == "system")


def _lengths(encoder: Encoder, documents: list[tuple[Any, str]], counts: Counter[str]) -> list[float]:
    """Estimates each document's tokens from a few of them."""
    some = spread(documents, TOKENIZED_DOCUMENTS)
    prepared = []
    for document, where in some:
        try:
            prepared.append(encoder.prepare(document, where))
        except InputError:
            if encoder.source.on_bad_record != "skip":
                raise
    if isinstance(encoder, ChatEncoder):
        examples = encoder.examples((rendered for each in prepared for rendered in each), counts)
        found = [float(len(example)) for example in examples]
        return list(islice(cycle(found), len(found) * len(documents) // max(1, len(some))))
    per_item, marks = 1.0, 0
    if isinstance(encoder, TextEncoder):
        texts = [text[: TOKENIZED_CHARACTERS // len(some)] for text in prepared]
        per_item = sum(map(len, encoder.tokenizer.encode(texts))) / max(1, sum(map(len, texts)))
        marks = len(encoder.tokenizer.documents([""])[0])
    lengths = [len(document) * per_item + marks for document, _ in documents]
    kept = [length for length in lengths if length >= encoder.source.min_document_tokens]
    counts["short"] += len(lengths) - len(kept)
    return kept
