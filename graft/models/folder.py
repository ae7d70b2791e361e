"""A model's folder: its configs, its other files, and its weights, which open when they are first asked for."""

import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json, is_bucket, is_file, is_local, list_names, list_tree, read_json
from graft.models.config import CONFIG_FILE, ModelConfig
from graft.models.mxfp4 import Mxfp4Weights
from graft.models.quantized import Quantized, dequantized, promises_codes
from graft.models.shards import (
    PIPELINE_INDEX,
    NoModel,
    Shards,
    find_shards,
    has_weights,
    is_usual,
    named_shards,
)
from graft.weights.hub import snapshot as hub
from graft.weights.local_copy import LocalCopy
from graft.weights.reader import Checkpoint
from graft.weights.sources import RemoteFile
from graft.weights.training import is_training_checkpoint, model_files

SAMPLE_VALUES = 4096

# Opening a model of 90,000 tensors holds 50 MB for a moment. Only remote models gain from being opened together.
_opening_local = threading.Lock()


@dataclass(frozen=True)
class Model:
    """A model that `lookup.open_model` has found. Its files are read when they are first needed."""

    name: str  # as the user wrote it, for messages
    pinned: str  # opens the same model from any working directory, and after the Hub has moved on
    folder: UPath
    entry: UPath | None = None  # the file or index, if one was named
    snapshot: hub.Snapshot | None = field(default=None, compare=False)
    warnings: list[str] = field(default_factory=list, init=False, compare=False)  # about its files, once they are open
    _opened: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def config(self) -> ModelConfig:
        """The config that describes `weights`. It is empty if the model has none."""
        config = self.config_as_stored
        is_plain = config.is_fp8 or (promises_codes(config) and self.has_plain_weights)
        return config.without_quantization() if is_plain else config

    @property
    def config_as_stored(self) -> ModelConfig:
        """The config that describes `stored`, with any quantization settings."""
        if "config" not in self._opened:
            self._opened["config"] = self._read_config()
        return self._opened["config"]

    def _read_config(self) -> ModelConfig:
        config = ModelConfig(self.json(CONFIG_FILE), f"{self.name}/{CONFIG_FILE}")
        settled = config.settled()
        # A checkpoint's files have checksums, so nobody can correct them.
        return settled if settled != config and self.is_training_checkpoint else config

    @property
    def on_hub(self) -> bool:
        return self.snapshot is not None

    @property
    def made_from(self) -> "tuple[str, Sequence[Model]] | None":
        """For a merge that is not written, a digest of its settings and its inputs. Its own files are temporary."""
        return None

    def file(self, name: str) -> UPath:
        return self.folder / name

    def json(self, name: str) -> Json:
        """Reads one of the model's JSON files, or {} if it has no such file."""
        return read_json(self.file(name)) if is_file(self.file(name)) else {}

    @property
    def stored(self) -> Checkpoint:
        """The tensors as the files hold them, quantized or not. Opening them reads only headers."""
        # Python 3.11's cached_property has one lock for all instances, so threads would open models in turn.
        if "stored" not in self._opened:
            self._opened["stored"] = self._open_stored()
        return self._opened["stored"]

    @property
    def weights(self) -> Checkpoint:
        """The tensors as the model uses them."""
        if "weights" not in self._opened:
            self._opened["weights"] = dequantized(self.stored, self.config_as_stored, self.name)
        return self._opened["weights"]

    @property
    def has_plain_weights(self) -> bool:
        """Whether `weights` opens: the model is not quantized, or only to FP8 or MXFP4."""
        try:
            _ = self.weights
        except InputError:
            return False
        return True

    @property
    def copyable(self) -> Checkpoint:
        """`weights`, or the stored tensors if graft cannot compute with them, or if only their experts are MXFP4.

        `config` describes them, but lacks the quantization settings of MXFP4.
        """
        try:
            return self.stored if isinstance(self.weights, Mxfp4Weights) else self.weights
        except Quantized:
            if self.config_as_stored.is_fp8:
                raise
            return self.stored

    def weights_as(self, dtype: str) -> Checkpoint:
        """Returns `weights` with FP8 scaled straight to `dtype`, so that a cast rounds only once."""
        return dequantized(self.stored, self.config_as_stored, self.name, dtype)

    @property
    def owns_folder(self) -> bool:
        """Whether the folder's other files belong to this model. Those beside a lone file of tensors do not."""
        return not self.entry or is_usual(self.entry.name)

    @property
    def is_pipeline(self) -> bool:
        return not self.entry and PIPELINE_INDEX in self.file_names()

    @property
    def is_training_checkpoint(self) -> bool:
        return is_training_checkpoint(self.folder)

    def parts(self) -> dict[str, "Model"]:
        """Returns a diffusers pipeline's models by their folders, or else this model under ""."""
        if not self.is_pipeline:
            return {"": self}
        listed = self.json(PIPELINE_INDEX).keys() & {name.partition("/")[0] for name in self.tree() if "/" in name}
        parts = {name: self.part(name) for name in sorted(listed)}
        models = {
            name: part for name, part in parts.items() if has_weights(held := part.file_names()) or CONFIG_FILE in held
        }
        if not models:
            raise NoModel(f"The pipeline {self.name} holds no weights.", "Download its folders too.")
        return models

    def part(self, name: str) -> "Model":
        snapshot = self.snapshot.within(name) if self.snapshot else None
        return Model(f"{self.name.rstrip('/')}/{name}", f"{self.pinned}/{name}", self.folder / name, snapshot=snapshot)

    def tree(self) -> dict[str, int]:
        """Returns the sizes of the files in its folder and below, without hidden ones."""
        if self.is_training_checkpoint:
            return model_files(self.folder)
        sizes = self.snapshot.tree if self.snapshot else list_tree(self.folder)
        return {name: size for name, size in sizes.items() if "/." not in f"/{name}"}

    def fetch(self, names: list[str]) -> None:
        """Downloads these files of a Hub model into its folder, unless HF_HUB_OFFLINE is set."""
        if self.snapshot and not hub.is_offline():
            self.snapshot.download(names)

    def download(self) -> None:
        """Downloads a Hub model's weights into the Hub cache, and `weights` then reads them there."""
        if self.snapshot and self.stored.remote_bytes:
            self.snapshot.download([file.name for file in self.stored.files if isinstance(file, RemoteFile)])
            self._opened.clear()

    def kept_locally(self) -> "Model":
        """Returns the model for a job that reads its weights many times. Each byte is fetched only once."""
        self.download()
        if not is_bucket(self.folder):
            return self
        kept = replace(self)
        kept._opened["stored"] = LocalCopy(self.stored)
        return kept

    def file_names(self) -> Collection[str]:
        """Returns the names directly in its folder, or in its repository on the Hub."""
        return self.snapshot.sizes if self.snapshot else list_names(self.folder)

    def _open_stored(self) -> Checkpoint:
        if self.is_training_checkpoint:
            from graft.weights.training.saved import SavedState, SavedTensors

            return SavedTensors(SavedState(self.folder), "weights")
        with _opening_local if is_local(self.folder) and not self.snapshot else nullcontext():
            return self._open_shards()

    def _open_shards(self) -> Checkpoint:
        shards = self._shards(self.config_as_stored.weights_file)
        stored = self._open_files(shards.names)
        # On the Hub, the model is what its library reads, and the other files cannot be named.
        if shards.rival and not self.snapshot and not _look_alike(stored, self._open_files(shards.rival.names)):
            first, second = (each.index or self.folder / each.names[0] for each in (shards, shards.rival))
            cause = f"{self.name} holds two different models: {first.name} and {second.name}."
            raise InputError(cause, f"Name the one that you mean: {first} or {second}.")
        self.warnings[:] = shards.warnings_given(stored.weight_map())
        for warning in self.warnings:
            warn(warning)
        return stored

    def _open_files(self, names: list[str]) -> Checkpoint:
        if self.snapshot:
            return Checkpoint(map(self.snapshot.source, names), origin=self.snapshot.commit)
        return Checkpoint(self.folder / name for name in names)

    def _shards(self, configured: str | None) -> Shards:
        names = self.file_names()
        if not self.entry and not configured:
            return find_shards(self.folder, names)
        chosen = self.entry.name if self.entry else str(configured)
        if chosen not in names:
            raise InputError(f"{self.name} has no {chosen}, which its config.json names.", "Download or copy it.")
        return named_shards(self.folder, chosen, names)


def _look_alike(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether two sets of files hold the same tensors, going by their headers and the first values of each."""
    if one.tensors != other.tensors:
        return False
    starts = ((name, 0, min(tensor.size, SAMPLE_VALUES)) for name, tensor in one.tensors.items())
    return all(one.read_bytes(*start).tobytes() == other.read_bytes(*start).tobytes() for start in starts)
