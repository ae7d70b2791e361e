"""Computes the log-probabilities of packed requests, a layer at a time.

A model that is not kept in memory is read once for all of them. Their activations wait between layers, in memory up to
a limit, and past it on disk.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, tee
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graft.core.storage import free_bytes, locate
from graft.models.architecture import Architecture
from graft.models.params import embedding_names, param_table
from graft.trainer.devices import all_gather
from graft.trainer.evaluation.packing import USUAL_LENGTH, LogProbs, Packed, Sequences
from graft.trainer.evaluation.suite import Scores, Suite
from graft.trainer.evaluation.texts import TextScore
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.log_probs import Targets, take_states
from graft.trainer.spill import SpillingList

MEMORY_BYTES = 400_000_000  # of activations, on each device
DISK_SHARE = 0.25  # of TMPDIR's free space. If the activations need more, the model is read again
ACCELERATOR_TOKENS = 8192  # in a device's share of a batch. A CPU is faster with fewer, which stay in its caches


class _Batch(NamedTuple):
    sequences: Sequences
    text_bytes: float
    activation_bytes: int  # on each device


def tokens_per_device() -> int:
    return USUAL_LENGTH if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS


def score_suite(model: LayerwiseModel, suite: Suite, advance: Callable[[float], None]) -> Scores:
    parts, ahead = tee((name, part) for name, text in suite.texts.items() for part in text)
    results = score_packed(model, chain([suite.tasks.packed], (part.packed for _, part in ahead)), advance)
    tasks, by_part = suite.tasks.score(next(results).sums), {name: list[TextScore]() for name in suite.texts}
    for (name, part), result in zip(parts, results, strict=True):
        by_part[name].append(part.score(result.sums))
    return Scores({name: TextScore.joined(scores) for name, scores in by_part.items()}, tasks)


def score_packed(
    model: LayerwiseModel, packs: Iterable[Packed], advance: Callable[[float], None]
) -> Iterator[LogProbs]:
    """Yields the results of each pack. `advance` gets the bytes of text that the work just done stands for."""
    packs, ahead = tee(packs)
    passes = _passes(model, (batch for packed in ahead for batch in _batches(model, packed)))
    results = (result for batches in passes for result in _one_pass(model, batches, advance))
    for packed in packs:
        yield packed.log_probs(results)


def _batches(model: LayerwiseModel, packed: Packed) -> list[_Batch]:
    batches = list(packed.batches(model.batch_shards, tokens_per_device()))
    per_token = _values_per_token(model.arch) * jnp.dtype(model.precision).itemsize
    return [
        _Batch(each, packed.bytes / len(batches), per_token * each.tokens_BS.size // model.batch_shards)
        for each in batches
    ]


def _values_per_token(arch: Architecture) -> int:
    """Counts what passes from layer to layer: the hidden state, per-layer inputs, and shared keys and values."""
    shared = {each.shared_kv: 2 * each.num_kv_heads * each.head_dim for each in arch.attentions if each.shared_kv}
    return sum(param_table(arch)[name].shape[1] for name in embedding_names(arch)) + sum(shared.values())


def _passes(model: LayerwiseModel, batches: Iterable[_Batch]) -> Iterator[list[_Batch]]:
    """Groups the batches that go through each layer together."""
    room = 0.0
    if not model.keeps_weights:
        disk = DISK_SHARE * (free_bytes(locate(tempfile.gettempdir())) or 0) / jax.local_device_count()
        room = MEMORY_BYTES + float(all_gather(disk).min())  # the hosts must agree
    group, used = list[_Batch](), 0
    for batch in batches:
        if group and used + batch.activation_bytes > room:
            yield group
            group, used = [], 0
        group.append(batch)
        used += batch.activation_bytes
    if group:
        yield group


def _one_pass(
    model: LayerwiseModel, batches: list[_Batch], advance: Callable[[float], None]
) -> list[tuple[np.ndarray, np.ndarray]]:
    sequences, size = [batch.sequences for batch in batches], sum(batch.text_bytes for batch in batches)
    in_memory = max(1, int((np.cumsum([batch.activation_bytes for batch in batches]) <= MEMORY_BYTES).sum()))
    head_share = 1 / (model.arch.num_hidden_layers + 1)
    packings = [(each.segments_BS, each.positions_BS) for each in sequences]
    targets = [Targets(each.sources_BE, each.targets_BE) for each in sequences]
    with SpillingList(in_memory) as states:
        states.extend(map(model.first_activations, model.look_up([each.tokens_BS for each in sequences])))
        model.run_layers(states, packings, lambda share: advance(size * share * (1 - head_share)), attention="tree")
        for i, each in enumerate(sequences):
            x_BSD = states[i].x_BSD
            with model.on_mesh():
                x_BND = take_states(x_BSD, each.scored_BN)
            states[i] = model.final_norm(x_BND)
        sums = model.head_sums(states, targets)
    for each_sums in sums:
        model.require_finite(each_sums.log_z_BN, "its head")
    advance(size * head_share)
    return [each_sums.log_probs(each) for each_sums, each in zip(sums, targets, strict=True)]
