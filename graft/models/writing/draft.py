"""What is about to be written: each tensor, where its values come from, and the files around them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.models import tensor_names
from graft.models.folder import Model
from graft.models.shards import stem_for
from graft.models.writing.side_files import Files, as_file, rewritten_config, side_files
from graft.weights.dtypes import NUMPY, is_float
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.splitting import DEFAULT_SHARD_SIZE
from graft.weights.writer import Writer


class Span(NamedTuple):
    """Values `start` to `stop` of a flattened tensor."""

    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class Copy:
    """An output tensor, which is its spans end to end, cast to its type."""

    tensor: Tensor
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Draft:
    """One set of shards. With `count` there are that many, and otherwise as many as `max_shard_size` needs."""

    weights: Checkpoint
    copies: list[Copy]
    stem: str = "model"
    folder: str = ""  # within the output
    max_shard_size: int = DEFAULT_SHARD_SIZE
    count: int | None = None

    def writer(self, out: UPath) -> Writer:
        tensors, metadata = [copy.tensor for copy in self.copies], self.weights.metadata
        return Writer(out / self.folder, tensors, self.max_shard_size, self.count, self.stem, metadata)


@dataclass
class FolderDraft:
    drafts: list[Draft]
    files: Files = field(default_factory=dict)


def draft_folder(
    model: Model,
    dtype: str | None = None,
    count: int | None = None,
    max_shard_size: int | None = None,
    bare: bool = False,
    edited: Mapping[str, Checkpoint] | None = None,
) -> FolderDraft:
    """A model or a whole pipeline as it is, but for its shards and the type of its floats.

    `bare` leaves out the other files. `edited` has weights to write in place of a part's own, by its folder.
    """
    parts = parts_to_write(model, bare)
    whole = FolderDraft([], side_files(model, parts) if model.is_pipeline else {})
    with Problems() as problems:
        for folder, part in parts.items():
            with problems.checking():
                weights = (edited or {}).get(folder) or (part.weights_as(dtype) if dtype else part.stored)
                if count and count > len(weights.tensors):
                    cause = f"{part.name} has {len(weights.tensors)} tensors, too few for {count} shards."
                    raise InputError(cause, "Ask for fewer. A tensor is never cut.")
                draft = draft_weights(part, weights, dtype)
                size = max_shard_size or DEFAULT_SHARD_SIZE
                whole.drafts.append(replace(draft, folder=folder, max_shard_size=size, count=count))
                whole.files |= {} if bare else in_folder(folder, files_for(part, weights, dtype))
    return whole


def parts_to_write(model: Model, bare: bool) -> dict[str, Model]:
    parts = model.parts()
    if bare and model.is_pipeline:
        names = ", ".join(part.name for part in parts.values())
        mend = f"Write a folder, name one of its models ({names}), or use `graft export --format single-file`."
        raise InputError(f"{model.name} is a pipeline of several models, and one file holds one.", mend)
    return parts


def draft_weights(model: Model, weights: Checkpoint, dtype: str | None = None) -> Draft:
    tensors = cast_tensors(weights.tensors.values(), dtype)
    names = [file.name for file in weights.files]
    stem = stem_for(names, model.stored_config if model.owns_folder else {})
    return Draft(weights, [Copy(tensor, (Span(tensor.name, 0, tensor.size),)) for tensor in tensors], stem)


def files_for(model: Model, weights: Checkpoint, dtype: str | None = None) -> Files:
    files = side_files(model)
    if "config.json" in files and (config := rewritten_config(model, weights, dtype)) is not None:
        files["config.json"] = as_file(config)
    return files


def cast_tensors(tensors: Iterable[Tensor], dtype: str | None) -> list[Tensor]:
    """Only floats change type. Mask constants such as -1e9, packed floats and their scales keep theirs."""
    tensors = list(tensors)
    if not dtype:
        return tensors
    packed = {t.dtype for t in tensors if is_float(t.dtype) and (t.dtype not in NUMPY or t.dtype == "F8_E8M0")}
    if packed:
        warn(f"Tensors stored as {' or '.join(sorted(packed))} cannot be cast, and are copied as they are.")
    return [
        replace(t, dtype=dtype)
        if is_float(t.dtype) and t.dtype not in packed and not tensor_names.is_mask_value(t.name)
        else t
        for t in tensors
    ]


def in_folder(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}" if folder else name: file for name, file in files.items()}
