"""A model's stacks of layers: which it stores, how many its config states, and which are draft layers.

Draft layers serve multi-token prediction (MTP). They are stored after the decoder's layers, as in DeepSeek and GLM, or
under a name of their own, as in Qwen. The decoder does not run them. Nothing here imports transformers.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from graft.models.config import TEXT_SECTION, ModelConfig
from graft.models.modules import is_in_decoder
from graft.models.tensor_names import place_of

_DEPTH_KEYS = (
    "num_hidden_layers",
    "n_layer",
    "num_layers",
    "n_layers",
    "num_transformer_layers",
    "num_blocks",
    "depth",
)
_KEYS_OF_HALVES = {  # of a model that has, or was cut from one that has, an encoder and a decoder
    "decoder": ("decoder_layers", "num_decoder_layers"),
    "encoder": ("encoder_layers", "num_encoder_layers"),
}
_DEPTH_KEY_BY_TYPE = {"longcat_flash": "num_layers", "xlstm": "num_blocks"}  # not `num_hidden_layers`
_COUNTS_HALF_LAYERS = ("dory",)  # in some of its files, so graft cannot tell its depth
DRAFT_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_DRAFT_NAME = re.compile(r"(^|\.)mtp\w*\.")
_DRAFT_PARTS = ("eh_proj.", "enorm.", "hnorm.", "shared_head.")
_TOWERS = {"vision_config": re.compile("vision|visual"), "audio_config": re.compile("audio")}


@dataclass(frozen=True)
class Stack:
    """The layers whose tensors are named `NAME.0.`, `NAME.1.` and so on."""

    name: str
    stored: tuple[int, ...]  # the numbers that have tensors, in order
    stated: int | None  # the config's count, or None if graft cannot tell which key holds it
    is_decoder: bool
    drafts: range = range(0)  # the draft layers that follow the decoder's

    @property
    def depth(self) -> int:
        """How many layers are stored, without the draft layers."""
        return self.drafts.start if self.drafts else self.stored[-1] + 1


def find_stacks(config: ModelConfig, names: Iterable[str]) -> dict[str, Stack]:
    """Returns the stacks that these tensors form, by name."""
    numbers: dict[str, set[int]] = defaultdict(set)
    parts: dict[tuple[str, int], set[str]] = defaultdict(set)
    for place in filter(None, map(place_of, names)):
        numbers[place.stack].add(place.layer)
        parts[place.stack, place.layer].add(place.rest)
    sections = {name: section_name(config, name) for name in numbers if not _DRAFT_NAME.search(f"{name}.")}

    stacks = {}
    for name, held in numbers.items():
        siblings = [other for other, section in sections.items() if section == sections.get(name)]
        is_sure = siblings == [name] or (len(siblings) == 2 and {*map(_half, siblings)} == _KEYS_OF_HALVES.keys())
        stated = _stated_depth(section_of(config, name), name) if is_sure else None
        is_decoder = is_sure and sections[name] == TEXT_SECTION and (len(siblings) == 1 or _half(name) == "decoder")
        drafts = range(0)
        if is_decoder and stated:
            extra = range(stated, max(held) + 1)
            unusual = parts[name, stated].difference(*(parts[name, number] for number in held if number < stated))
            has_draft_parts = any(part.startswith(_DRAFT_PARTS) for part in parts[name, stated])
            if has_draft_parts or (unusual and len(extra) <= draft_layers_stated(config)):
                drafts = extra
        stacks[name] = Stack(name, tuple(sorted(held)), stated, is_decoder, drafts)
    return stacks


def layer_count_problems(config: ModelConfig, names: Iterable[str]) -> Iterator[str]:
    """Yields a sentence if the decoder's stored layers are not those that the config states."""
    for stack in find_stacks(config, names).values():
        if not stack.is_decoder or stack.stated is None:
            continue
        if stack.depth != stack.stated:
            yield f"config.json states {stack.stated} layers, but {stack.name} has {stack.depth}."
        elif gaps := sorted(set(range(stack.depth)) - set(stack.stored)):
            yield f"config.json states {stack.stated} layers, but {stack.name}.{gaps[0]} has no tensors."


def draft_tensors(config: ModelConfig, names: Collection[str]) -> set[str]:
    """Returns those of the tensors that belong to draft layers."""
    stacks = find_stacks(config, names).values()
    prefixes = tuple(f"{stack.name}.{number}." for stack in stacks for number in stack.drafts)
    return {name for name in names if name.startswith(prefixes) or ("mtp" in name and _DRAFT_NAME.search(name))}


def draft_layers_stated(config: ModelConfig) -> int:
    """Returns how many draft layers the config announces. transformers keeps the number, but saves none of them."""
    counts = [section.values.get(key) for section in (config, config.text) for key in DRAFT_COUNT_KEYS]
    return max((count for count in counts if type(count) is int), default=0)


def draft_layers_stored(config: ModelConfig, names: Collection[str]) -> int:
    """Returns how many draft layers these tensors hold."""
    drafts = draft_tensors(config, names)
    numbers = {found[1] for name in drafts if (found := re.search(r"\.(\d+)\.", name))}
    return len(numbers) or min(len(drafts), 1)


def section_name(config: ModelConfig, stack: str) -> str:
    """Names the section of a wrapper's config that describes the stack. Any other config is its own text section."""
    for name, words in _TOWERS.items():
        if words.search(stack):
            return name
    return TEXT_SECTION if is_in_decoder(f"{stack}.0.", config) else "other"


def section_of(config: ModelConfig, stack: str) -> ModelConfig:
    """Returns the part of the config that describes the stack. It is empty if there is none."""
    name = section_name(config, stack)
    return config.text if name == TEXT_SECTION else config.section(name) or ModelConfig({}, config.source)


def depth_keys(section: ModelConfig, stack: str) -> list[str]:
    """Returns the keys that count the stack's layers. The first has the last word."""
    half = _half(stack)
    own = [key for key in _KEYS_OF_HALVES.get(half, ()) if type(section.values.get(key)) is int]
    if own and half == "decoder":
        return own
    standard = _DEPTH_KEY_BY_TYPE.get(section.model_type or "") or section.stored_key(_DEPTH_KEYS[0])
    stated = [key for key in dict.fromkeys([standard, *_DEPTH_KEYS]) if type(section.values.get(key)) is int]
    return list(dict.fromkeys(own + stated)) or [standard]


def _stated_depth(section: ModelConfig, stack: str) -> int | None:
    if section.model_type in _COUNTS_HALF_LAYERS:
        return None
    key = depth_keys(section, stack)[0]
    depth = section.values.get(key)
    if depth is None:  # Nemotron-H only lists its layers
        listed = section.values.get("layers_block_type") or section.values.get("hybrid_override_pattern")
        depth = len(listed) if isinstance(listed, list | str) else section.get(_DEPTH_KEYS[0])
    return depth if type(depth) is int else None


def _half(stack: str) -> str:
    return next((part for part in reversed(stack.split(".")) if part in _KEYS_OF_HALVES), "")
