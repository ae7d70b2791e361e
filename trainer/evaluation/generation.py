"""Generates text with a key-value cache, for several prompts at once.

B texts, S new tokens, T the positions that the cache has room for.
"""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from graft.core.progress import progress
from graft.trainer.evaluation.packing import longrope_lengths, padded_size, shared_length
from graft.trainer.evaluation.sampling import Prompt
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.model.cache import Cache, NewTokens, cache_axes, empty_cache

CACHE_BYTES = 2_000_000_000  # on each device. It bounds the batch
MAX_BATCH = 32  # on each device, of a model in memory. One that is read for each token takes all that the cache holds
PROMPT_TOKENS = 512  # that a device takes at once
MIN_CACHE_LENGTH = 256


def generate(model: LayerwiseModel, prompts: Sequence[Prompt], seed: int = 0) -> list[list[int]]:
    """Returns the answer to each prompt. Its last token is a stop token if the model chose to stop."""
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids) - prompts[i].max_new_tokens)
    answers: dict[int, list[int]] = {}
    with progress("generate", len(prompts), "answers") as bar:
        while order:
            size = _batch_size(model, prompts[order[0]])
            batch, order = order[:size], order[size:]
            chosen, counted = [prompts[i] for i in batch], 0.0
            for so_far in Generator(model, len(batch)).stream(chosen, np.random.default_rng([seed, len(order)])):
                done = len(batch) * max(map(len, so_far)) / max(prompt.max_new_tokens for prompt in chosen)
                bar.advance(done - counted)
                counted = done
            answers |= zip(batch, so_far, strict=True)
            bar.advance(len(batch) - counted)
    return [answers[i] for i in range(len(prompts))]


def _batch_size(model: LayerwiseModel, longest: Prompt) -> int:
    length = _cache_length(len(longest.ids) + longest.max_new_tokens)
    per_text = sum(x.nbytes for layer in model.arch.layers for x in empty_cache(layer, 1, length, model.precision))
    fitting = max(1, CACHE_BYTES // per_text)
    return model.batch_shards * (min(fitting, MAX_BATCH) if model.keeps_weights else fitting)


def _cache_length(tokens: int) -> int:
    return max(MIN_CACHE_LENGTH, 1 << (tokens - 1).bit_length())


class Generator:
    """Continues `count` texts. It keeps what it has read, so a text that goes on is not read again."""

    def __init__(self, model: LayerwiseModel, count: int) -> None:
        self.model, self._rows = model, math.ceil(count / model.batch_shards) * model.batch_shards
        self._longrope_lengths = longrope_lengths(model.arch)
        self._read: list[list[int]] = []  # the texts that the caches hold
        self._caches: list[Cache] = []
        self._length = 0

    def stream(self, prompts: Sequence[Prompt], random: np.random.Generator) -> Iterator[list[list[int]]]:
        """Yields the answers so far, each time that those which have not ended are a token longer."""
        tokenizer, answers = self.model.decoder.tokenizer, [list[int]() for _ in prompts]
        running = list(range(len(prompts)))
        while running:
            texts = {i: prompts[i].ids + answers[i] for i in running}
            logits_BV = self.next_logits(texts)
            for i, text in texts.items():
                answers[i].append(prompts[i].sampling.choose(logits_BV[i], text, random))
            running = [i for i in running if not prompts[i].is_answered(answers[i], tokenizer)]
            yield answers

    def next_logits(self, texts: dict[int, list[int]]) -> np.ndarray:
        """Returns the logits of the token after each text, by its row. Those of other rows mean nothing."""
        model, read = self.model, self._read or [[] for _ in range(self._rows)]
        if not self._read:
            self._caches = []
        self._read = []  # an interruption would leave the caches half written
        self._make_room(max(map(len, texts.values())))
        starts_B = np.array([self._reusable(old, texts[i]) if i in texts else len(old) for i, old in enumerate(read)])
        read = [texts.get(i, old) for i, old in enumerate(read)]
        lengths_B = np.array([len(text) for text in read])

        parts = list(self._parts(starts_B, lengths_B))
        batches = [_tokens(read, new, size) for new, size in parts]
        inputs = [model.first_activations(embeddings) for embeddings in model.look_up(batches)]
        last = model.run_cached_layers(inputs, [new for new, _ in parts], self._caches)
        logits_BV = model.logits(model.final_norm(last.x_BSD))
        model.require_finite(logits_BV[list(texts)], "its logits")
        self._read = read
        return logits_BV

    def _reusable(self, old: list[int], text: list[int]) -> int:
        """Returns for how many of the text's tokens the cache is right. The last one is always run."""
        shared = min(shared_length(old, text), len(text) - 1)
        must_go_back = shared < len(old) and self.model.arch.delta_nets
        changes_rope = any((len(old) > length) != (len(text) > length) for length in self._longrope_lengths)
        return 0 if must_go_back or changes_rope else shared

    def _parts(self, starts_B: np.ndarray, lengths_B: np.ndarray) -> Iterator[tuple[NewTokens, int]]:
        """Cuts the new tokens into batches, and yields each with its length. The last holds each text's last token."""
        stops_B = np.maximum(starts_B, lengths_B - 1)
        if longest := int((stops_B - starts_B).max()):
            size = padded_size(min(longest, max(1, PROMPT_TOKENS * self.model.batch_shards // self._rows)), 32)
            for offset in range(0, longest, size):
                first_B = np.minimum(starts_B + offset, stops_B)
                yield NewTokens(first_B, np.minimum(size, stops_B - first_B), lengths_B), size
        yield NewTokens(stops_B, lengths_B - stops_B, lengths_B), 1

    def _make_room(self, tokens: int) -> None:
        model, length = self.model, _cache_length(tokens)
        if not self._caches:
            for layer in model.arch.layers:
                one, other = empty_cache(layer, self._rows, length, model.precision)
                self._caches.append(
                    (model.to_devices(one, *cache_axes(layer)), model.to_devices(other, *cache_axes(layer)))
                )
        elif length > self._length:
            padding = (0, 0), (0, 0), (0, length - self._length), (0, 0)
            for number, layer in enumerate(model.arch.layers):
                if layer.attention:
                    self._caches[number] = jax.tree.map(lambda x: jnp.pad(x, padding), self._caches[number])
        else:
            return
        self._length = length


def _tokens(texts: list[list[int]], new: NewTokens, size: int) -> np.ndarray:
    tokens_BS = np.zeros((len(texts), size), np.int32)
    for tokens_S, text, start, count in zip(tokens_BS, texts, new.starts_B, new.counts_B, strict=True):
        tokens_S[:count] = text[start : start + count]
    return tokens_BS
