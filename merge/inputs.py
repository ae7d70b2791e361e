"""Opens the models that a merge reads, and shows each in the first one's layout."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from graft.core.errors import Problems
from graft.core.fingerprint import digest
from graft.core.progress import note, progress
from graft.merge.config import MergekitConfig
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.layers import draft_tensors, find_stacks
from graft.models.layout import in_layout_of
from graft.models.lookup import open_model
from graft.models.modules import is_in_decoder, is_multimodal
from graft.models.tokenizer.compare import group_tokenizers
from graft.models.vocabulary import VocabularyLayout
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

OPENED_AT_ONCE = 8  # reading remote headers is mostly waiting

T = TypeVar("T")


@dataclass(frozen=True)
class Inputs:
    """Each distinct model once. Those that are merged come first, and then those that only lend tokens.

    The output starts from the first model's config, and names its tensors as that model does.
    """

    models: list[Model]
    names: list[str]  # as the user wrote them
    configs: list[ModelConfig]  # empty for a bare file of tensors
    num_merged: int
    index: dict[str, int]  # of the model that each reference means

    @cached_property
    def weights(self) -> list[Checkpoint]:
        """Each model's weights, under the names and shapes that they have in the first model's layout."""
        first, *others = self.models
        weights, tables = [first.weights], [first.weights.tensors]
        for model in others:
            weights.append(in_layout_of(model, first))
            if weights[-1] is not model.weights:
                weights[-1].share_tables(tables)
        return weights

    @cached_property
    def tensors(self) -> list[Mapping[str, Tensor]]:
        return [weights.tensors for weights in self.weights]

    @cached_property
    def vocabularies(self) -> list[VocabularyLayout]:
        """What follows the vocabulary in each model. Fine-tunes share the first one's, as there may be hundreds."""
        first = VocabularyLayout(self.configs[0], self.tensors[0])
        return [
            first if tensors is self.tensors[0] or tensors == self.tensors[0] else VocabularyLayout(config, tensors)
            for config, tensors in zip(self.configs, self.tensors, strict=True)
        ]

    @cached_property
    def drafts(self) -> list[set[str]]:
        """The tensors of each model's draft (MTP) layers."""
        return self._for_each(draft_tensors)

    def _for_each(self, find: Callable[[ModelConfig, Mapping[str, Tensor]], T]) -> list[T]:
        """Calls `find` for each model, but only once for those that have the same config and tensors."""
        found: list[T] = []
        for i, (config, tensors) in enumerate(zip(self.configs, self.tensors, strict=True)):
            alike = (k for k in range(i) if self.tensors[k] is tensors and self.configs[k].values == config.values)
            twin = next(alike, None)
            found.append(find(config, tensors) if twin is None else found[twin])
        return found

    @cached_property
    def output_drafts(self) -> set[str]:
        """The draft layers' tensors that are no model's decoder layers. Only these can be written as drafts."""
        merged = list(zip(self.tensors, self.drafts, strict=True))[: self.num_merged]
        drafts = set().union(*(own for _, own in merged))
        return {name for name in drafts if all(name in own or name not in tensors for tensors, own in merged)}

    @property
    def have_one_depth(self) -> bool:
        """Whether the merged models' decoders have the same number of layers."""
        models = self._for_each(find_stacks)[: self.num_merged]
        return len({stack.depth for stacks in models for stack in stacks.values() if stack.is_decoder}) < 2

    @cached_property
    def is_text_only(self) -> list[bool]:
        """Whether each model is a text decoder with no other module."""
        return [
            bool(config) and not (is_multimodal(config) and any(not is_in_decoder(name, config) for name in tensors))
            for config, tensors in zip(self.configs, self.tensors, strict=True)
        ]

    def embedding(self, model: int) -> Tensor | None:
        name = self.vocabularies[model].embedding
        return self.tensors[model][name] if name else None

    def fixed_shape(self, model: int, tensor: Tensor) -> tuple[int, ...]:
        """Returns the part of the tensor's shape that does not depend on the model's vocabulary."""
        return tensor.shape[1:] if tensor.name in self.vocabularies[model].tensors else tensor.shape

    def listed(self, indices: list[int], most: int = 3) -> str:
        """Names these models for a message, as in "a, b, c and 2 more"."""
        shown = ", ".join(self.names[i] for i in indices[:most])
        return f"{shown} and {len(indices) - most} more" if len(indices) > most else shown


def open_inputs(config: MergekitConfig, pins: Mapping[str, str]) -> Inputs:
    """Reads each model's config and headers. `pins` maps a reference to the model to open in its place."""
    tables: list[Any] = []
    one_at_a_time = threading.Lock()

    def open_with_headers(reference: str) -> Model:
        model = open_model(pins.get(reference, reference))
        _ = model.stored
        with one_at_a_time:  # each holds its own tables until it shares them
            model.weights.share_tables(tables)
        if model.owns_folder:
            model.config.check_spellings()
        return model

    models: list[Model] = []
    names: list[str] = []
    configs, index, seen = [], {}, {}
    with ThreadPoolExecutor(OPENED_AT_ONCE) as pool, Problems() as problems:
        futures = {reference: pool.submit(open_with_headers, reference) for reference in config.references()}
        for reference, future in futures.items():
            with problems.checking():
                model = future.result()
                identity = reference if reference.startswith("@") else model.pinned  # a stand-in is not its original
                may_be_base = config.base_model in index and identity not in seen and not reference.startswith("@")
                if may_be_base and reference in config.inputs() and _is_copy(model, models[0]):
                    note(f"{reference} is a copy of the base, {names[0]}, so they count as one model.")
                    seen[identity] = 0
                if identity not in seen:
                    configs.append(model.config if model.owns_folder else ModelConfig({}))
                    seen[identity] = len(models)
                    models.append(model)
                    names.append(reference)
                index[reference] = seen[identity]
    return Inputs(models, names, configs, len({index[reference] for reference in config.inputs()}), index)


def _is_copy(model: Model, base: Model) -> bool:
    """Whether one is on the Hub, and the other a copy of it. People replace a card's Hub id, and miss `base_model`."""
    ours, theirs = model.weights, base.weights
    if model.on_hub == base.on_hub or ours.tensors != theirs.tensors:
        return False
    # A fine-tune differs within a few reads, at the ends of its largest tensors. Only a copy is read whole.
    tensors = sorted(ours.tensors.values(), key=lambda tensor: -tensor.size)
    for tensor in tensors:
        span = tensor.name, max(0, tensor.size - 256), tensor.size
        if ours.read_flat(*span, ahead=False).tobytes() != theirs.read_flat(*span, ahead=False).tobytes():
            return False
    if len(group_tokenizers([model, base])) > 1:
        return False
    verdict = digest(*(f"{each.pinned} {each.weights.fingerprint}" for each in (model, base)))
    with suppress(OSError, RuntimeError):  # the second, if the user has no home
        if _verdict_file(verdict).exists():
            return True
    if not _have_same_bytes(ours, theirs, tensors):
        return False
    with suppress(OSError, RuntimeError):
        _verdict_file(verdict).parent.mkdir(parents=True, exist_ok=True)
        _verdict_file(verdict).touch()
    return True


def _verdict_file(name: str) -> Path:
    """Marks two versions of two models as equal, since a dry run, a launch and each resume would compare them again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graft", "copies", name)


def _have_same_bytes(ours: Checkpoint, theirs: Checkpoint, tensors: list[Tensor]) -> bool:
    blocks = (pair for each in tensors for pair in zip(ours.blocks(each.name), theirs.blocks(each.name), strict=True))
    with progress("Comparing a model with the base", sum(tensor.nbytes for tensor in tensors), "bytes") as bar:
        for (_, a), (_, b) in blocks:
            if a.tobytes() != b.tobytes():
                return False
            bar.advance(a.nbytes)
    return True
