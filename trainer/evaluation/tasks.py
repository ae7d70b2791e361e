"""Turns multiple-choice items into requests, as lm-evaluation-harness does, and their results into scores."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json
from graft.models.decoder import StoredDecoder
from graft.models.tokenizer.chat import ChatTemplate, read_chat_template, render_chat
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.evaluation.config import ScoringSettings
from graft.trainer.evaluation.packing import Packed, Request, pack_shared, shared_length
from graft.trainer.evaluation.task_files import Item
from graft.trainer.evaluation.texts import bits_per_byte

EXAMPLE_SEPARATOR = "\n\n"


class Choices(NamedTuple):
    requests: list[Request]
    joined_bytes: int  # at the end of the context, which are scored with each choice because a token spans the join
    is_cut: bool


class ItemScore(NamedTuple):
    log_probs: np.ndarray  # of each choice
    bytes: np.ndarray
    answer: int


@dataclass(frozen=True)
class TaskScore:
    items: list[ItemScore]

    @property
    def correct(self) -> np.ndarray:
        return np.array([item.log_probs.argmax() == item.answer for item in self.items])

    def figures(self) -> Json:
        by_bytes = [(item.log_probs / item.bytes).argmax() == item.answer for item in self.items]
        nats, size = np.sum([(-item.log_probs[item.answer], item.bytes[item.answer]) for item in self.items], axis=0)
        return accuracy(self.correct) | {
            "accuracy_by_bytes": float(np.mean(by_bytes)),
            "items": len(self.items),
            "chance": float(np.mean([1 / len(item.bytes) for item in self.items])),
            "answer_bits_per_byte": bits_per_byte(nats, size),
        }


def accuracy(by_item: np.ndarray) -> Json:
    """Returns the mean of the items' scores, or of their differences between two models, and its standard error."""
    error = by_item.std(ddof=1) / math.sqrt(len(by_item)) if len(by_item) > 1 else 0
    return {"accuracy": float(by_item.mean()), "standard_error": float(error)}


@dataclass(frozen=True)
class PackedTasks:
    packed: Packed
    items: dict[str, list[tuple[np.ndarray, int]]]  # each item's bytes of its choices, and its answer

    def score(self, log_probs: np.ndarray) -> dict[str, TaskScore]:
        stream = iter(log_probs)
        return {
            name: TaskScore([ItemScore(np.fromiter(islice(stream, len(item[0])), float), *item) for item in items])
            for name, items in self.items.items()
        }


def pack_tasks(decoder: StoredDecoder, tasks: Mapping[str, Sequence[Item]], settings: ScoringSettings) -> PackedTasks:
    """Tokenizes the items for one model, and packs all the tasks together."""
    max_length = settings.sequence_length or decoder.architecture.max_position_embeddings
    template = read_chat_template(decoder.model, decoder.tokenizer) if settings.chat_template and tasks else None
    if settings.chat_template and tasks and not template:
        warn(f"{decoder.model.name} has no chat template, so it is given the tasks as plain text.")
    requests, sizes, total = list[Request](), dict[str, list[tuple[np.ndarray, int]]](), 0
    with Problems() as problems:
        for name, items in tasks.items():
            sizes[name], cut = [], 0
            with problems.checking():
                for item, examples in islice(_with_examples(name, items, settings.num_fewshot or 0), settings.limit):
                    tokenizer, asked = _put(decoder, template, item, examples)
                    encoded = encode_choices(tokenizer, asked, max_length)
                    requests += encoded.requests
                    lengths = np.array([len(choice.encode()) for choice in asked.choices])
                    sizes[name].append((lengths + encoded.joined_bytes, item.answer))
                    cut, total = cut + encoded.is_cut, total + len(item.context.encode()) + int(lengths.sum())
            if cut:
                warn(f"{name}: {cut:,} of its items are over {max_length:,} tokens, and lose the start of the context.")
    return PackedTasks(pack_shared(decoder.architecture, requests, total), sizes)


def encode_choices(tokenizer: Tokenizer, item: Item, max_length: int) -> Choices:
    """Tokenizes the context and each choice as one text, and scores the tokens that follow the context's own.

    Whitespace at the end of the context counts as the start of the choices. If a token spans the join, every choice
    is scored from the last token that they all share with the context, so that all stand for the same text.
    """
    context = item.context.rstrip()
    encoded = tokenizer.encode([context, *(item.context + choice for choice in item.choices)])
    own, *joined = (with_start(tokenizer, ids, always=not context) for ids in encoded)
    shared = max(0, min(min(shared_length(own, ids), len(ids) - 1) for ids in joined))
    longest = max(map(len, joined))
    if longest - shared > max_length:
        cause = f"{item.where} has a choice of {longest - shared:,} tokens, and the limit is {max_length:,}."
        raise InputError(cause, "Shorten or remove that item, or raise sequence_length if you have set it.")
    before = own[:shared] or [tokenizer.start]
    requests = []
    for ids in joined:
        continuation = ids[shared:] or [tokenizer.start]
        room = max_length + 1 - len(continuation)
        requests.append(Request(before if len(before) <= room else before[-room:], continuation))
    spanned = tokenizer.decode(own[shared:]).replace("\ufffd", "?")  # a stray byte of a character is one byte
    return Choices(requests, len(spanned.encode()), any(request.context is not before for request in requests))


def with_start(tokenizer: Tokenizer, ids: list[int], always: bool = False) -> list[int]:
    """Puts BOS first if the tokenizer adds one, but never twice. `always` takes EOS if there is no BOS."""
    return [tokenizer.start, *ids] if (always or tokenizer.adds_bos) and ids[:1] != [tokenizer.start] else ids


def _with_examples(name: str, items: Sequence[Item], count: int) -> Iterator[tuple[Item, list[Item]]]:
    """Yields each item with others as its examples. Nearly all have the same ones, which are computed once."""
    if count >= len(items):
        cause = f"{name} has {len(items)} items, too few to give each {count} others as examples."
        raise InputError(cause, "Lower num_fewshot.")
    drawn = random.Random(0).sample(range(len(items)), count + 1)
    for number, item in enumerate(items):
        yield item, [items[other] for other in drawn if other != number][:count]


def _put(
    decoder: StoredDecoder, template: ChatTemplate | None, item: Item, examples: list[Item]
) -> tuple[Tokenizer, Item]:
    """Returns the item as the model is to read it, and the tokenizer for that. A minimal pair has no user's turn."""
    if not template or not item.context:
        solved = [each.context + each.choices[each.answer] for each in examples]
        return decoder.tokenizer, item._replace(context=EXAMPLE_SEPARATOR.join([*solved, item.context]))
    messages = []
    for each in examples:
        messages.append({"role": "user", "content": each.context})
        messages.append({"role": "assistant", "content": each.choices[each.answer].lstrip()})
    context = render_chat(decoder.model, template, [*messages, {"role": "user", "content": item.context}])
    choices = tuple(choice.lstrip() or choice for choice in item.choices)
    return replace(decoder.tokenizer.with_special_tokens(), adds_bos=False), Item(
        context, choices, item.answer, item.where
    )
