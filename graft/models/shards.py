"""Decides which files in a folder are the model's weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath, PureWindowsPath

from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note
from graft.core.storage import Json, list_names, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PIPELINE_INDEX = "model_index.json"

_NUMBERED = re.compile(r"(.+)-(\d+)-of-(\d+)((?:\.\w+)?\.(?:safetensors|bin))")
_VARIANT = re.compile(r"(model|diffusion_pytorch_model|pytorch_model)\.(\w+)\.(safetensors|bin)")
_DIFFUSERS = "diffusion_pytorch_model"
# What the loaders look for, in their order.
_USUAL = (SINGLE, f"{_DIFFUSERS}.safetensors", "pytorch_model.bin", f"{_DIFFUSERS}.bin")


@dataclass(frozen=True)
class Shards:
    names: list[str]
    warnings: tuple[str, ...] = ()  # why these may not be the files that were meant
    index: UPath | None = None  # if it was followed
    weight_map: dict[str, str] = field(default_factory=dict)
    rival: "Shards | None" = None  # other files that a loader would take for the model if these were not there

    def warnings_given(self, actual_map: dict[str, str]) -> tuple[str, ...]:
        """Returns the warnings, with one more if the index disagrees with the headers' map of tensors to files."""
        if not self.index or actual_map == self.weight_map:
            return self.warnings
        name = min(name for name, _ in actual_map.items() ^ self.weight_map.items())
        said, found = (place.get(name, "no file") for place in (self.weight_map, actual_map))
        return *self.warnings, f"{self.index} is stale: it puts {name} in {said}, and the headers put it in {found}."


class NoModel(InputError):
    """The folder does not hold one model. Other errors mean that it holds a damaged one."""


def find_shards(folder: UPath, names: Collection[str]) -> Shards:
    """Chooses among the folder's file `names` as transformers or diffusers would."""
    shards = _choose(folder, names)
    skipped = (name for name in names if re.match(r"consolidated.*\.safetensors$", name) and name not in shards.names)
    if first := min(skipped, default=None):
        note(f"Skipping {first} in {folder}: it holds the same weights under Mistral's own names.")
    return shards


def named_shards(folder: UPath, name: str, names: Collection[str]) -> Shards:
    """Returns the files that a named file or index stands for. One shard stands for its whole set."""
    if name.endswith(".json"):
        return indexed_shards(folder / name, names)
    for index in sorted(other for other in names if other.endswith(".json") and is_usual(other)):
        listed = Shards([])
        with suppress(InputError):  # a damaged index says nothing about this file
            listed = indexed_shards(folder / index, names)
        if name in listed.names and len(listed.names) > 1:
            if not is_usual(name):
                raise InputError(f"{folder / name} is only one part of a model.", f"Name its index, {folder / index}.")
            return listed
    if match := _NUMBERED.fullmatch(name):
        count = int(match[3])
        found = _numbered_sets(joined_name(name), names)[count]
        if len(found) < count:
            raise _incomplete(folder, count, found)
        return Shards(list(found))
    return Shards([name])


def stem_for(names: Sequence[str], config: Json) -> str:
    """Names the shards that replace the files `names`, so that the same library finds them."""
    single = joined_name(names[0]) if names else SINGLE
    if single.startswith(_DIFFUSERS) or "_class_name" in config:
        return _DIFFUSERS
    named_freely = not config and not is_usual(single) and all(joined_name(name) == single for name in names)
    return single.rpartition(".")[0] if named_freely or single.startswith("consolidated") else "model"


def is_usual(name: str) -> bool:
    """Whether transformers or diffusers look for this file, index or shard."""
    return joined_name(name) in _USUAL or bool(_VARIANT.fullmatch(joined_name(name)))


def has_weights(names: Collection[str]) -> bool:
    """Whether there are weights other than an adapter's."""
    return any(map(is_usual, names))


def is_one_of_several(name: str) -> bool:
    return bool((match := _NUMBERED.fullmatch(name)) and int(match[3]) > 1)


def _choose(folder: UPath, names: Collection[str]) -> Shards:
    sets = {joined_name(name) for name in names}
    variants = sorted(filter(_VARIANT.fullmatch, sets))
    others = sorted(name for name in sets if name.endswith(".safetensors") and not name.startswith("adapter_model"))
    for choices in (
        [name for name in _USUAL[:2] if name in sets][:1],
        [name for name in variants if name.endswith(".safetensors")],
        [name for name in _USUAL[2:] if name in sets][:1],
        variants,
        [name for name in others if not name.startswith("consolidated")],
        others,
    ):
        if len(choices) > 1:
            raise NoModel(f"{folder} holds several models: {', '.join(choices)}.", "Name the file or index to read.")
        if choices:
            return _files_of(folder, choices[0], names)
    raise _no_weights(folder, names)


def joined_name(name: str) -> str:
    """Returns the name that a shard's set, or an index's, would have as a single file."""
    if match := re.fullmatch(r"(.+)(\.safetensors|\.bin)\.index(\.\w+)?\.json", name):
        return f"{match[1]}{match[3] or ''}{match[2]}"
    return match[1] + match[4] if (match := _NUMBERED.fullmatch(name)) else name


def _files_of(folder: UPath, single: str, names: Collection[str]) -> Shards:
    index = next((name for name in sorted(names) if name.endswith(".json") and joined_name(name) == single), None)
    if single in names and index:
        return _file_or_index(folder, single, index, names)
    if single in names:
        return Shards([single])
    if index:
        return indexed_shards(folder / index, names)
    if whole := _whole_set(single, names):
        return Shards(whole)
    if len(sets := _numbered_sets(single, names)) == 1:
        [(count, found)] = sets.items()
        if len(found) < count:
            raise _incomplete(folder, count, found)
    held = ", ".join(name for found in sets.values() for name in found)
    cause = f"{folder} has no index and no single whole set of shards, only: {held}."
    raise InputError(cause, "Keep the shards of one model in the folder.")


def _file_or_index(folder: UPath, single: str, index: str, names: Collection[str]) -> Shards:
    """Chooses as the model's library does between a single file and an index beside it."""
    alone = Shards([single])
    try:
        indexed = indexed_shards(folder / index, names)
    except InputError:
        if single.startswith(_DIFFUSERS):
            raise
        indexed = alone  # the index was left behind, and its shards are gone
    follows_index = single.startswith(_DIFFUSERS)
    shards, rival = (indexed, alone) if follows_index else (alone, indexed)
    chosen, other = (index, single) if follows_index else (single, index)
    warning = f"{folder} has both {chosen} and {other}. Reading the first, as its library does."
    return replace(shards, warnings=(warning, *shards.warnings), rival=rival if rival.names != shards.names else None)


def _incomplete(folder: UPath, count: int, found: dict[str, int]) -> InputError:
    absent = next(n for n in range(1, count + 1) if n not in found.values())
    cause = f"{folder} has only {len(found)} of {count} shards: {', '.join(found)}."
    return InputError(cause, f"Put shard {absent} and any others there, under their original names.")


def indexed_shards(index: UPath, names: Collection[str]) -> Shards:
    """Returns the files that an index lists. Their own headers decide which tensors they hold."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise InputError(f"{index} has no weight_map of tensors to files.", "Delete it, or download it again.")
    weight_map = {tensor: name.removeprefix("./") for tensor, name in weight_map.items()}
    listed = sorted(set(weight_map.values()))
    for name in listed:
        if name == ".." or name != PurePosixPath(name).name or name != PureWindowsPath(name).name:
            raise InputError(f"{index} points outside its folder, at {name}.", "Delete it, or download it again.")
    missing = [name for name in listed if name not in names]
    whole = _whole_set(joined_name(index.name), names)
    if whole and (missing or set(listed) < set(whole)):
        warning = f"{index} is stale: it does not list the whole set of shards beside it. Reading that set."
        return Shards(whole, (warning,))
    if missing:
        raise InputError(f"{index} lists files that are missing: {', '.join(missing)}.", "Download or copy them.")
    return Shards(listed, (), index, weight_map)


def _whole_set(single: str, names: Collection[str]) -> list[str]:
    """Returns the one complete `-of-N` set that stands for `single`, or [] if there is none or several."""
    whole = [list(found) for count, found in _numbered_sets(single, names).items() if len(found) == count]
    return whole[0] if len(whole) == 1 else []


def _numbered_sets(single: str, names: Collection[str]) -> dict[int, dict[str, int]]:
    """Returns, for each N, the `-of-N` shards of `single` with their numbers."""
    sets: dict[int, dict[str, int]] = defaultdict(dict)
    for name in sorted(names):
        if (match := _NUMBERED.fullmatch(name)) and joined_name(name) == single:
            sets[int(match[3])][name] = int(match[2])
    return sets


def _no_weights(folder: UPath, names: Collection[str]) -> NoModel:
    if PIPELINE_INDEX in names:
        return NoModel(f"{folder} is a pipeline of several models.", "Name the folder of one, as in transformer/.")
    if inner := next((name for name in ("model", "transformer") if name in names), None):
        return NoModel(f"{folder} holds no weights.", f"Did you mean {folder / inner}?")
    if steps := [int(name) for name in list_names(folder / "checkpoints") if name.isdecimal()]:
        return NoModel(f"{folder} holds no weights.", f"Did you mean {folder / 'checkpoints' / str(max(steps))}?")
    if ".graft" in names:
        return NoModel(f"{folder} holds no finished model.", "Run the command that writes it again, to finish it.")
    if any(name.endswith(".gguf") for name in names):
        return NoModel(f"{folder} holds only GGUF files.", "Use the model that they were converted from.")
    return NoModel(f"{folder} holds no weights.", f"Name the folder that holds {SINGLE} or its shards.")
