"""One host's share of `graft eval`: one model, on one device."""

from collections.abc import Callable

from graft.core.corpus import read_corpus
from graft.core.hosts import Host
from graft.core.progress import note, progress
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.lookup import open_model
from graft.models.params import embedding_names, param_table
from graft.models.tokenizer.chat import encode_prompt
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import Batch
from graft.trainer.devices import matmul_precision, use_devices
from graft.trainer.evaluation.config import DEFAULT_LENGTH, EvalConfig
from graft.trainer.evaluation.texts import Score, group_documents, pack
from graft.trainer.layerwise import LayerwiseModel, fits_in_memory
from graft.trainer.planning.step_plan import choose_precision

HIDDEN_STATE_BYTES = 400_000_000  # bounds how much text passes through a layer each time that it is read


def evaluate_model(config: EvalConfig, reference: str, arch: Architecture) -> Json:
    with use_devices(config.accelerator, Host()) as topology:
        stored, chip = open_model(reference), topology.chip
        precision = choose_precision(config.precision, chip)
        keep_weights = fits_in_memory(arch, chip, precision)
        if keep_weights:
            stored.download()
        else:
            stored = stored.kept_locally()
        decoder = open_decoder(stored, arch)
        note(f"Evaluating {reference} on {chip.name}, in {precision}.")
        model = LayerwiseModel(decoder, precision, keep_weights)
        length = config.sequence_length or min(DEFAULT_LENGTH, arch.max_position_embeddings)
        with matmul_precision(precision, chip):
            scores = {
                name: _score(model, decoder.tokenizer, name, path, config.text_field, length).figures()
                for name, path in config.text.items()
            }
            samples = [_sample(model, decoder, prompt, config.max_new_tokens) for prompt in config.prompt]
    return {"model": reference, "text": scores, "samples": samples}


def _score(model: LayerwiseModel, tokenizer: Tokenizer, name: str, path: str, field: str, length: int) -> Score:
    total = Score()
    batch_size = max(1, HIDDEN_STATE_BYTES // (4 * length * _values_per_token(model.arch)))
    with progress(f"score {name}", sum(len(text.encode()) for text in read_corpus(path, field)), "bytes") as bar:
        for documents in group_documents(read_corpus(path, field), 1_000_000):
            text = pack(tokenizer, documents, length, shrink=True)
            count, nats = len(text.sequences.tokens), 0.0
            for first in range(0, count, batch_size):
                batch = Batch(*(part[first : first + batch_size] for part in text.sequences))
                nats += model.summed_loss(batch, _scaled(bar.advance, text.bytes * len(batch.tokens) / count))
            total += text.score(nats)
    return total


def _values_per_token(arch: Architecture) -> int:
    """Counts what passes from layer to layer: the hidden state, per-layer inputs, and shared keys and values."""
    shared = {each.shared_kv: 2 * each.num_kv_heads * each.head_dim for each in arch.attentions if each.shared_kv}
    return sum(param_table(arch)[name].shape[1] for name in embedding_names(arch)) + sum(shared.values())


def _scaled(advance: Callable[[float], None], size: float) -> Callable[[float], None]:
    return lambda share: advance(share * size)


def _sample(model: LayerwiseModel, decoder: StoredDecoder, prompt: str, max_new_tokens: int) -> Json:
    tokenizer = decoder.tokenizer
    answer = model.generate(encode_prompt(decoder.model, tokenizer, prompt), tokenizer.stop_ids, max_new_tokens)
    stopped = answer[-1] in tokenizer.stop_ids
    return {"prompt": prompt, "answer": tokenizer.decode(answer[:-1] if stopped else answer), "stopped": stopped}
