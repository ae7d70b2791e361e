"""Matches a diffusers denoiser's tensors to its family's table."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from graft.core.errors import Problems
from graft.export.diffusion.family import Family
from graft.weights.header import Tensor

_BLOCK = re.compile(r"(\w+)\.(\d{1,4})\.")
_ENDINGS = ("", ".weight", ".bias")


def original_names(family: Family, tensors: dict[str, Tensor], model: str) -> dict[str, list[str]]:
    """Each original tensor, with those that it is joined from. A model that is not whole is refused."""
    joins: dict[str, list[str]] = {}
    lacking: list[str] = []
    for original, sources in _rows(family, tensors):
        found = {end: [name + end for name in sources] for end in _ENDINGS if any(n + end in tensors for n in sources)}
        lacking += [name for names in found.values() for name in names if name not in tensors]
        if not found.keys() - {".bias"} and (found or not any(part in original for part in family.optional)):
            lacking.append(sources[0])
        joins |= {original + end: names for end, names in found.items()}
    used = {name for names in joins.values() for name in names}
    unknown = [name for name in tensors if name not in used and not any(part in name for part in family.unused)]
    with Problems() as problems:
        if lacking:
            problems.add(f"{model} lacks {_some(lacking)}.", "Name the folder that holds all its shards.")
        if unknown:
            cause = f"{model} has {_some(unknown)}, which {family.name}'s original layout has no place for."
            problems.add(cause, "Merge any adapter in first. To join shards as they are, use `graft reshard`.")
    return joins


def _rows(family: Family, names: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """The table, with a block's rows once for each block up to the last that is stored."""
    counts: dict[str, int] = defaultdict(int)
    for block in filter(None, map(_BLOCK.match, names)):
        counts[block[1]] = max(counts[block[1]], int(block[2]) + 1)
    for original, sources in family.table.items():
        stack, is_block, _ = sources.partition(".N.")
        for number in range(counts[stack] if is_block else 1):
            yield original.replace(".N.", f".{number}."), sources.replace(".N.", f".{number}.").split()


def _some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
