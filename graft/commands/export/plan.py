"""What the formats have in common."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from upath import UPath

from graft.commands.export.config import ExportConfig
from graft.core.output import Output
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.writing.draft import Draft
from graft.weights.header import Tensor


@dataclass(frozen=True)
class Plan:
    """An export that has passed every check that needs no values."""

    source: str  # a digest that changes when anything that is exported does
    largest_file: int  # in bytes
    write: Callable[[Output], Json]  # returns `model`, `files`, `bytes` and the `facts`


def facts(config: ExportConfig, dtype: str, advice: Sequence[str] = ()) -> Json:
    return {"format": config.format, "dtype": dtype, "advice": list(advice)}


def pins(model: Model) -> Json:
    return {model.name: model.pinned} if model.on_hub else {}


def main_dtype(tensors: Iterable[Tensor]) -> str:
    """The type of most of the values."""
    sizes = Counter({"F32": 0})
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


def largest_file(drafts: Iterable[Draft]) -> int:
    return max(header.file_size for draft in drafts for _, header in draft.writer(UPath()).shards.values())
