"""The documents that `valid_fraction` holds out. Some of each source are kept in `OUT/valid/`, and scored."""

import json
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from upath import UPath

from graft.core.corpus_files import look_at
from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.redaction import redact
from graft.core.storage import is_file, write_whole
from graft.trainer.config import TrainConfig
from graft.trainer.data.encoders import ChatEncoder, Encoder, encoder_for
from graft.trainer.data.held_out import HeldOut
from graft.trainer.data.mixture import to_batch
from graft.trainer.data.pins import Pin
from graft.trainer.data.reading import BlockReader
from graft.trainer.data.sources import DataSource, Document, as_record, plain_text, short_names
from graft.trainer.data.tokens import DOCUMENT_START
from graft.trainer.evaluation.texts import PackedText, pack
from graft.trainer.run_data import RunData

FOLDER = "valid"
SCANNED_BYTES = 256 << 20  # of a source, at most


def held_out_texts(data: RunData, stage: TrainConfig, out: UPath) -> dict[str, PackedText]:
    """Returns each source's held-out text by its name in the metrics, in sequences of a stage's length."""
    if not stage.valid_fraction:
        return {}
    names, texts = source_names(stage), {}
    sources = {redact(source.path): source for source in reversed(stage.sources)}
    for number, entry in enumerate(data.sources.entries):
        if not (source := sources.pop(entry.get("path", ""), None)):
            continue
        name, pin = names[source.path], data.sources.pins.get(number)
        if not is_file(file := out / FOLDER / f"{name}-{entry['content'][:8]}.jsonl") and isinstance(pin, Pin):
            documents = _find(pin, stage.valid_fraction, stage.evaluation.max_bytes)
            lines = (json.dumps(as_record(each), ensure_ascii=False, default=str) + "\n" for each in documents)
            write_whole(file, "".join(lines).encode())
        encoder = encoder_for(source, data.tokenizer, data.chat, stage.sequence_length)
        if is_file(file) and (packed := _packed(encoder, file, stage.sequence_length)):
            texts[name] = packed
        else:
            warn(f"`valid_fraction` holds out no document of {source.path}, so that source gets no score.")
    if not texts and not stage.valid:
        raise InputError("`valid_fraction` holds out no document at all.", "Raise it, or name a file under `valid`.")
    return texts


def source_names(config: TrainConfig) -> dict[str, str]:
    """Returns each source's name in the metrics, by its path."""
    paths = list(dict.fromkeys(source.path for source in config.sources))
    return dict(zip(paths, short_names(paths, list(config.valid) if config.valid_fraction else []), strict=True))


def _find(pin: Pin, fraction: float, max_bytes: int) -> Iterator[Document]:
    """Yields the held-out documents of the first blocks, which do not depend on the run's budget."""
    blocks, held_out, size = pin.blocks, HeldOut(fraction=fraction), 0
    last = max(blocks.rounds[0], blocks.covering(min(SCANNED_BYTES, 2 * max_bytes / fraction)))
    lenient = pin.source.model_copy(update={"on_bad_record": "skip"})
    for first, end in pairwise([0, *sorted({min(last, blocks.rounds[0] * 8**power) for power in range(8)})]):
        for _, document in BlockReader(lenient, list(blocks.by_file(blocks.order[first:end]))):
            if held_out.reason(document):
                yield document
                if (size := size + len(plain_text(document).encode())) >= max_bytes:
                    return


def _packed(encoder: Encoder, file: UPath, length: int) -> PackedText | None:
    tokenizer = encoder.tokenizer
    kind = "text" if encoder.source.format == "lines" else encoder.source.format
    pin = Pin(DataSource(path=str(file), format=kind, on_bad_record="skip"), [look_at(str(file))])
    documents = list(BlockReader(pin.source, list(pin.blocks.by_file(pin.blocks.order)), prepare=encoder.prepare))
    if not isinstance(encoder, ChatEncoder):
        texts = [tokenizer.decode(each) if kind == "tokens" else each for _, each in documents]
        tokenizer = tokenizer.with_special_tokens() if kind == "tokens" or encoder.source.special_tokens else tokenizer
        return pack(tokenizer, texts, length) if texts else None
    sequences = [row for _, tokens, _ in encoder.encode(documents) for row in tokens.reshape(-1, length)]
    if not sequences:
        return None
    batch = to_batch(np.pad(sequences, ((0, 0), (0, 1)), constant_values=DOCUMENT_START))
    answers = tokenizer.backend.decode_batch([row[row >= 0].tolist() for row in batch.targets])
    return PackedText(batch, max(1, sum(len(text.encode()) for text in answers)))
