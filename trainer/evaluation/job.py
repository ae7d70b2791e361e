"""One host's share of `graft eval`: one model, on one device."""

import os
from collections.abc import Callable

from graft.core.corpus import read_corpus
from graft.core.hosts import Host
from graft.core.progress import note, progress
from graft.core.storage import Json
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.trainer.data import Rows
from graft.trainer.devices import keep_float32, start_jax
from graft.trainer.evaluation.config import EvalConfig
from graft.trainer.evaluation.sampling import continue_greedily
from graft.trainer.evaluation.streamed import StreamedDecoder, fits
from graft.trainer.evaluation.texts import Score, groups, pack
from graft.trainer.model.stored import StoredDecoder, open_decoder
from graft.trainer.planning.layout import choose_precision

HIDDEN_STATE_BYTES = 400_000_000  # how much text passes through a layer for each reading of it
DEFAULT_LENGTH = 2048
# Without these, libtpu waits for every other host of its slice to start too.
_ONE_TPU_CHIP = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}


def evaluate_model(config: EvalConfig, reference: str, in_slice: bool) -> Json:
    if in_slice:
        os.environ.update(_ONE_TPU_CHIP)
    chip = start_jax(config.accelerator, Host()).chip
    stored = open_decoder(open_model(reference))
    stored.model.download()
    precision = choose_precision(config.precision, chip)
    keep_float32(precision, chip)
    note(f"Evaluating {reference} on {chip.name}, in {precision}.")
    decoder = StreamedDecoder(stored, precision, resident=fits(stored.architecture, chip))
    length = config.sequence_length or min(DEFAULT_LENGTH, stored.architecture.context)
    return {
        "model": reference,
        "text": {
            name: _score(decoder, stored, name, path, config.text_field, length).figures()
            for name, path in config.text.items()
        },
        "samples": [_sample(decoder, stored, prompt, config.max_new_tokens) for prompt in config.prompt],
    }


def _score(decoder: StreamedDecoder, stored: StoredDecoder, name: str, path: str, field: str, length: int) -> Score:
    total = Score()
    most_rows = max(1, HIDDEN_STATE_BYTES // (4 * length * stored.architecture.width))
    with progress(f"score {name}", sum(len(text.encode()) for text in read_corpus(path, field)), "bytes") as bar:
        for documents in groups(read_corpus(path, field), 1_000_000):
            text = pack(stored.codec, documents, length, shrink=True)
            count, nats = len(text.rows.tokens), 0.0
            for first in range(0, count, most_rows):
                rows = Rows(*(part[first : first + most_rows] for part in text.rows))
                nats += decoder.nats(rows, _scaled(bar.advance, text.bytes * len(rows.tokens) / count))
            total += text.score(nats)
    return total


def _scaled(advance: Callable[[float], None], size: float) -> Callable[[float], None]:
    return lambda share: advance(share * size)


def _sample(decoder: StreamedDecoder, stored: StoredDecoder, prompt: str, limit: int) -> Json:
    codec = stored.codec
    answer = continue_greedily(decoder, encode_prompt(stored.model, codec, prompt), codec.stop_ids, limit)
    stopped = answer[-1] in codec.stop_ids
    return {"prompt": prompt, "answer": codec.decode(answer[: len(answer) - stopped]), "stopped": stopped}
