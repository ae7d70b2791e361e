"""What every export format gives the command."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from upath import UPath

from graft.core.output import Output
from graft.core.storage import Json
from graft.export.local_paths import cleaned_metadata
from graft.models.writing.plan import WritePlan
from graft.weights.header import Tensor


@dataclass(frozen=True)
class Uploaded:
    """An earlier export, as the Hub has it."""

    source: str
    sha256: Mapping[str, str | None]  # of each file. The Hub knows it only for large ones


@dataclass(frozen=True)
class ExportPlan:
    """An export that has passed every check that needs no values."""

    source: str  # a digest that changes when anything that is exported does. The Hub's record stores it
    dtype: str  # of most values. `source` may not cover it
    largest_file: int  # in bytes
    write: Callable[[Output], Json]  # returns `model`, `files` and `bytes`, with the `export_details`
    side_files: Collection[str] = ()  # the paths of what it writes beside the weights
    is_same_as: Callable[[Uploaded], bool] = lambda uploaded: False  # asked if `source` differs


def export_details(format: str, dtype: str, advice: Sequence[str] = ()) -> Json:
    """Returns the keys that an export's result has beyond those of a copy."""
    return {"format": format, "dtype": dtype, "advice": list(advice)}


def for_export(plan: WritePlan) -> WritePlan:
    """Returns a plan that writes only finite values, and no local path in its headers."""
    return replace(plan, only_finite=True, metadata=cleaned_metadata(plan.weights.metadata))


def main_dtype(tensors: Iterable[Tensor]) -> str:
    """Returns the dtype of most of the values."""
    sizes = Counter({"F32": 0})
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


def largest_file(plans: Iterable[WritePlan]) -> int:
    return max(header.file_size for plan in plans for _, header in plan.writer(UPath()).shards.values())
