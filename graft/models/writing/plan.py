"""Plans for copying a model: each output tensor, where its values come from, and the files around them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.progress import note
from graft.core.storage import is_file, read_json
from graft.models import tensor_names
from graft.models.adapted import WithAdapter
from graft.models.config import CONFIG_FILE, ModelConfig
from graft.models.folder import Model
from graft.models.mxfp4 import mxfp4_weights
from graft.models.shards import stem_for
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.tying import is_falsely_tied
from graft.models.writing.self_check import check_output, model_in
from graft.models.writing.side_files import Files, for_plain_weights, json_file, side_files
from graft.weights.dtypes import NUMPY, is_float
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint
from graft.weights.writer import DEFAULT_SHARD_SIZE, Writer


class Span(NamedTuple):
    """Values `start` to `stop` of a flattened tensor."""

    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class TensorCopy:
    """An output tensor. Its values are its spans, one after the other, cast to its dtype."""

    tensor: Tensor
    spans: tuple[Span, ...]

    @staticmethod
    def whole(tensor: Tensor) -> "TensorCopy":
        """Copies all of the source's tensor of the same name."""
        return TensorCopy(tensor, (Span(tensor.name, 0, tensor.size),))


@dataclass(frozen=True)
class WritePlan:
    """One set of shards. With `count` there are that many, and otherwise as many as `max_shard_size` needs."""

    weights: Checkpoint
    copies: list[TensorCopy]
    stem: str = "model"
    folder: str = ""  # within the output
    max_shard_size: int = DEFAULT_SHARD_SIZE
    count: int | None = None
    inputs: tuple[Model, ...] = ()  # the models that `weights` reads
    metadata: dict[str, str] | None = None  # for the headers, in place of that of `weights`
    only_finite: bool = False  # whether a NaN or an infinity stops the job

    @property
    def tensors(self) -> list[Tensor]:
        return [copy.tensor for copy in self.copies]

    def writer(self, out: UPath) -> Writer:
        metadata = self.weights.metadata if self.metadata is None else self.metadata
        return Writer(out / self.folder, self.tensors, self.max_shard_size, self.count, self.stem, metadata)


@dataclass
class FolderPlan:
    """A whole output folder: a set of shards for each model in it, and its other files, configs included."""

    plans: list[WritePlan]
    files: Files = field(default_factory=dict)
    source: Model | None = None  # whose files they are
    configs: dict[str, ModelConfig] = field(default_factory=dict)  # by folder, of the models that have one
    is_export: bool = False
    # Cleaned copies that are written in place of some `files`. A job knows its input by the originals.
    cleaned: Files = field(default_factory=dict)
    may_mismatch: bool = False  # only for a command that reports each mismatch itself

    def check(self) -> None:
        """Refuses the plan if the tensors, config and tokenizer of a model in it would disagree."""
        with Problems() as problems:
            for part in self.source.parts().values() if self.source and self.files else ():
                with problems.checking():
                    require_one_spelling(TokenizerFiles(part))
            for plan in self.plans:
                with problems.checking(plan.folder):
                    check_output(plan.tensors, *model_in(self.files, plan.folder))


def plan_folder(
    model: Model,
    dtype: str | None = None,
    count: int | None = None,
    max_shard_size: int | None = None,
    weights_only: bool = False,
    edited: Mapping[str, Checkpoint] | None = None,
) -> FolderPlan:
    """Plans a copy of a model or of a whole pipeline, with new shards and perhaps a new dtype.

    `edited` has weights to write in place of a part's own, by the part's folder.
    """
    parts = parts_to_write(model, weights_only)
    whole = FolderPlan([], side_files(model, unchanged=True) if model.is_pipeline else {}, model)
    with Problems() as problems:
        for folder, part in parts.items():
            with problems.checking():
                weights = (edited or {}).get(folder) or (part.weights_as(dtype) if dtype else part.stored)
                if count and count > len(weights.tensors):
                    cause = f"{part.name} has {len(weights.tensors)} tensors, too few for {count} shards."
                    raise InputError(cause, "Ask for fewer shards. A tensor is never split.")
                plan = plan_weights(part, weights, dtype)
                size = max_shard_size or DEFAULT_SHARD_SIZE
                whole.plans.append(replace(plan, folder=folder, max_shard_size=size, count=count))
                if not weights_only:
                    config = _config_of(part, weights, dtype)
                    files = _files_of(part, config)
                    if not _keeps_codes(part, weights, dtype):
                        files = for_plain_weights(part, files)
                    if config is not None:
                        whole.configs[folder] = config
                    whole.files |= {path_in(folder, name): files[name] for name in sorted(files)}
    return whole


def parts_to_write(model: Model, weights_only: bool) -> dict[str, Model]:
    """Returns the models to write, by folder. A pipeline is refused if the output is one file."""
    parts = model.parts()
    if weights_only and model.is_pipeline:
        names = ", ".join(part.name for part in parts.values())
        fix = f"Write a folder, name one of its models ({names}), or use `graft export --format single-file`."
        raise InputError(f"{model.name} is a pipeline of several models, and one file holds one.", fix)
    return parts


def plan_weights(model: Model, weights: Checkpoint, dtype: str | None = None) -> WritePlan:
    """Plans a copy of all the `weights`, in shards that the model's library will find."""
    tensors = _cast(weights.tensors.values(), dtype) if dtype else weights.tensors.values()
    stem = stem_for([file.name for file in weights.files], own_config(model).values)
    return WritePlan(weights, list(map(TensorCopy.whole, tensors)), stem, inputs=(model,))


def own_config(model: Model) -> ModelConfig:
    """Returns the config of the stored tensors. A lone file has none, even if it lies beside one."""
    return model.config_as_stored if model.owns_folder else ModelConfig({})


def path_in(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _keeps_codes(model: Model, weights: Checkpoint, dtype: str | None) -> bool:
    """Whether the output holds the model's FP8 values, or its other codes, with their scales not applied."""
    if dtype or weights.tensors.keys() != model.stored.tensors.keys():
        return False
    is_fp8 = any(tensor.dtype.startswith("F8") for tensor in weights.tensors.values())
    return not model.has_plain_weights or is_fp8 or bool(mxfp4_weights(weights.tensors))


def _config_of(model: Model, weights: Checkpoint, dtype: str | None) -> ModelConfig | None:
    """Returns the config that describes the output, or None if the model has none."""
    if not model.owns_folder or not is_file(model.file(CONFIG_FILE)):
        return None
    config = model.config_as_stored if _keeps_codes(model, weights, dtype) else model.config
    if is_falsely_tied(config, weights):
        note(f"{model.name} ties its head to its embedding, but they differ. Writing `tie_word_embeddings: false`.")
        config = config.with_tied(False)
    return config.with_dtype(dtype)


def _files_of(model: Model, config: ModelConfig | None) -> Files:
    """Returns the side files and the config. config.json keeps its bytes if it still describes the output."""
    files = side_files(model, unchanged=not isinstance(model, WithAdapter))
    if config is None:
        return files
    stored = model.file(CONFIG_FILE)
    values = config.to_json()
    return files | {CONFIG_FILE: stored if values == read_json(stored) else json_file(values)}


def _cast(tensors: Iterable[Tensor], dtype: str) -> list[Tensor]:
    """Gives floats the new dtype. Mask constants such as -1e9, packed floats and their scales keep theirs."""
    tensors = list(tensors)
    packed = {t.dtype for t in tensors if is_float(t.dtype) and (t.dtype not in NUMPY or t.dtype == "F8_E8M0")}
    if packed:
        note(f"Tensors stored as {' or '.join(sorted(packed))} cannot be cast, and are copied as they are.")

    def can_cast(tensor: Tensor) -> bool:
        return is_float(tensor.dtype) and tensor.dtype not in packed and not tensor_names.is_mask_value(tensor.name)

    return [replace(tensor, dtype=dtype) if can_cast(tensor) else tensor for tensor in tensors]
