"""What a tensor's name says about its place in a model. No list of architectures is needed."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_LAYER = re.compile(r"((?:.*?\.)??(?:h|\w*layers?|\w*blocks?))\.(\d+)\.(.+)")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight$")
_HEAD = re.compile(r"((^|\.)(lm_head|embed_out)|^output)\.weight$")
_OTHERS_BY_TOKEN = re.compile(r"(^|\.)(lm_head\.bias|embed_tokens_per_layer\.weight)$")
_RECOMPUTED = re.compile(
    r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.(attn|attention)\.bias|\.masked_bias|\.position_ids)$"
)


class Place(NamedTuple):
    stack: str  # as in model.layers
    layer: int
    rest: str


@lru_cache(1 << 17)
def place_of(name: str) -> Place | None:
    match = _LAYER.fullmatch(name)
    return Place(match[1], int(match[2]), match[3]) if match else None


def stacks_of(names: Iterable[str]) -> dict[str, int]:
    """Counts the layers of each stack."""
    depths: dict[str, int] = {}
    for place in filter(None, map(place_of, names)):
        depths[place.stack] = max(depths.get(place.stack, 0), place.layer + 1)
    return depths


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name)) and not place_of(name)


def is_indexed_by_token(name: str) -> bool:
    return is_embedding(name) or is_head(name) or bool(_OTHERS_BY_TOKEN.search(name))


def shapes_agree(name: str, one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether relatives could hold the tensor in these two shapes: only their vocabularies may differ."""
    return one[1:] == other[1:] if is_indexed_by_token(name) else one == other


def comes_before_layers(name: str) -> bool:
    return is_embedding(name) or (bool(re.search(r"embed|wpe|\.pre_", name)) and not is_head(name))


def is_recomputed(name: str) -> bool:
    """Whether this is a buffer that some versions of transformers save, and that all compute again."""
    return bool(_RECOMPUTED.search(name))


def is_mask_value(name: str) -> bool:
    """Whether this is the attention mask's constant of -1e9 or -inf, which older checkpoints store."""
    return name.endswith(".masked_bias")


def natural_order(name: str) -> list[str | int]:
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", name))]
