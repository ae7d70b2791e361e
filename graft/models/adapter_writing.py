"""Writes a PEFT adapter: LoRAs, modules that are saved whole, and the embeddings of some tokens.

    plan = AdapterPlan(base, ranks={"model.layers.0.mlp.up_proj.weight": 16})
    writer = plan.start(out)
    for key, values in plan.factors(name, left, right).items():
        writer.write(key, 0, values)
    plan.finish(out, writer)

Callers use the names in the base's files. peft uses those of the running model, and this module translates.
Experts are fused, as transformers 5 runs them, and are named as `layout.as_loaded` names them.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from upath import UPath

from graft.core.storage import Json, remove_tree, write_whole
from graft.models.adapted import ADAPTER_CONFIG
from graft.models.adapter import WRAPPED, wrapping_order
from graft.models.card import public_names
from graft.models.conversions import Conversions, conversions_of
from graft.models.folder import Model
from graft.models.layout import as_loaded
from graft.models.module_types import has_transposed_experts, is_bare_model, is_causal_lm
from graft.models.params import FINAL_NORM
from graft.models.tensor_names import is_embedding, is_head, is_indexed_by_token
from graft.models.writing.folder import finish_folder
from graft.models.writing.side_files import Files, json_file
from graft.weights.header import Tensor
from graft.weights.writer import Writer

_PREFIX = "base_model.model."


@dataclass(frozen=True)
class AdapterPlan:
    """What an adapter holds, by the names of the base's tensors.

    For a tied head to follow a saved embedding, save the head too: peft reads both, even with `ensure_weight_tying`.
    """

    base: Model
    ranks: Mapping[str, int]  # of each matrix that gets a LoRA
    scale: float = 1.0  # alpha / rank, for every LoRA
    saved: Mapping[str, Tensor] = field(default_factory=dict)  # all the tensors of each module that is replaced whole
    # Those of `saved` that peft loads over the base's own, and not into a copy of their module.
    in_place: Collection[str] = ()
    tokens: Mapping[str, range] = field(default_factory=dict)  # the ids whose embeddings are replaced in a matrix
    dtype: str = "F32"  # of the factors, and of those embeddings
    fan_in_fan_out: bool = False  # whether linear layers are stored as [inputs, outputs], as GPT-2's are
    more_settings: Json = field(default_factory=dict)  # for adapter_config.json

    def parameter(self, name: str) -> str:
        """Returns a stored tensor's name in the running model. A `*` may stand for its layer."""
        is_final_norm = name.endswith(f"model.{FINAL_NORM}") and not self.base.config.is_wrapper
        loaded = name if is_final_norm else self._conversions.load(name).parameter  # a rule for layers may match it
        return loaded if is_head(loaded) else self._missing_prefix + loaded

    def module(self, name: str) -> str:
        return self.parameter(name).rpartition(".")[0]

    def factor_keys(self, name: str) -> tuple[str, str]:
        """Returns the keys of a matrix's A and B."""
        kind, end = ("embedding_", "") if _is_lookup(name) else ("", ".weight")
        module = self.module(name)
        outer = self._loras_on[module][::-1].index(name) if name in self.ranks else 0
        start = f"{_PREFIX}{module}{WRAPPED * outer}.lora_{kind}"
        return f"{start}A{end}", f"{start}B{end}"

    def saved_key(self, name: str) -> str:
        path = self.parameter(name).split(".")
        wrappers = (len(self._loras_on.get(".".join(path[: depth + 1]), ())) for depth in range(len(path)))
        return _PREFIX + ".".join(step + WRAPPED * count for step, count in zip(path, wrappers, strict=True))

    def tokens_key(self, name: str) -> str:
        """Returns the key of the embeddings. Despite its name, it holds their values and not a difference."""
        return f"{_PREFIX}{self.module(name)}.token_adapter.trainable_tokens_delta"

    def factors(self, name: str, left: np.ndarray, right: np.ndarray) -> dict[str, np.ndarray]:
        """Returns A and B by their keys, for a LoRA that adds `scale * left @ right` to the matrix as it is stored.

        For fused experts these are one expert's. The file joins the rows of all As, and interleaves the Bs' columns.
        """
        a, b = self.factor_keys(name)
        return {a: left.T, b: right.T} if self._is_transposed(name) else {a: right, b: left}

    @cached_property
    def tensors(self) -> list[Tensor]:
        stored, tensors = self.base.weights.tensors, []
        for name, rank in self.ranks.items():
            *experts, rows, columns = self._shape(name)
            outputs, inputs = (columns, rows) if self._is_transposed(name) else (rows, columns)
            (a, b), size = self.factor_keys(name), rank * math.prod(experts)
            tensors += [Tensor(a, self.dtype, (size, inputs)), Tensor(b, self.dtype, (outputs, size))]
        for name, ids in self.tokens.items():
            tensors.append(Tensor(self.tokens_key(name), self.dtype, (len(ids), stored[name].shape[1])))
        return tensors + [Tensor(self.saved_key(name), each.dtype, each.shape) for name, each in self.saved.items()]

    @cached_property
    def settings(self) -> Json:
        """The content of adapter_config.json. A key that is off is left out, since an older peft may not know it."""
        [(rank, _)] = Counter(self.ranks.values()).most_common(1) or [(8, 0)]
        others = {re.escape(self._target(name)): each for name, each in self.ranks.items() if each != rank}
        snapshot = self.base.snapshot
        # An adapter is made to be shared, so a local base is named as its card names it.
        [base_name] = [self.base.pinned.rpartition("@")[0]] if snapshot else public_names([self.base])
        optional = {
            "revision": snapshot and snapshot.commit,
            "rank_pattern": others,
            "alpha_pattern": {pattern: self._alpha(each) for pattern, each in others.items()},
            "fan_in_fan_out": self.fan_in_fan_out,
            "modules_to_save": list(
                dict.fromkeys(self.module(name) for name in self.saved if name not in self.in_place)
            ),
            "bias": "lora_only"
            if any(self.saved_key(name).endswith(f"{WRAPPED}.bias") for name in self.saved)
            else None,
            "target_parameters": [self._target(name) for name in self.ranks if self._is_experts(name)],
            "trainable_token_indices": {self.module(name): list(ids) for name, ids in self.tokens.items()},
        }
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if is_causal_lm(self.base.config) else None,
            "base_model_name_or_path": base_name,
            "r": rank,
            "lora_alpha": self._alpha(rank),
            # Whole names, since a short one would also match the modules of a vision tower, or fused experts.
            "target_modules": [self._target(name) for name in self.ranks if not self._is_experts(name)],
        } | {key: value for key, value in (optional | self.more_settings).items() if value}

    def writer(self, out: UPath) -> Writer:
        return Writer(out, self.tensors, count=1, stem="adapter_model")

    def start(self, out: UPath) -> Writer:
        """Makes the folder look incomplete, and creates the unfinished file of tensors."""
        remove_tree(out / ADAPTER_CONFIG)
        (writer := self.writer(out)).create()
        return writer

    def finish(self, out: UPath, writer: Writer, files: Files | None = None) -> list[str]:
        """Completes the folder, with side files such as a tokenizer's. Returns the names of all its files."""
        names = finish_folder(out, [writer], files or {}, check=False)
        write_whole(out / ADAPTER_CONFIG, json_file(self.settings))  # last, since loaders know an adapter by it
        return [*names, ADAPTER_CONFIG]

    def _alpha(self, rank: int) -> float:
        alpha = round(self.scale * rank, 10)
        return int(alpha) if alpha == int(alpha) else alpha

    def _shape(self, name: str) -> tuple[int, ...]:
        """A tied head is not stored, and has the embedding's shape."""
        return self._loaded[name if name in self._loaded else next(filter(is_embedding, self._loaded))].shape

    def _is_experts(self, name: str) -> bool:
        return len(self._shape(name)) == 3

    def _target(self, name: str) -> str:
        return self.parameter(name) if self._is_experts(name) else self.module(name)

    @cached_property
    def _loaded(self) -> Mapping[str, Tensor]:
        return as_loaded(self.base.weights, self.base.config).tensors

    @cached_property
    def _loras_on(self) -> dict[str, list[str]]:
        """The matrices of each module that have a LoRA. peft wraps the module once for each, in this order."""
        found: dict[str, list[str]] = {}
        for name in sorted(self.ranks, key=lambda name: wrapping_order(self.parameter(name))):
            found.setdefault(self.module(name), []).append(name)
        return found

    def _is_transposed(self, name: str) -> bool:
        if self._is_experts(name):
            return has_transposed_experts(self.base.config)
        return _is_lookup(name) or (self.fan_in_fan_out and not is_head(name))

    @cached_property
    def _conversions(self) -> Conversions:
        return _KeepingPrefixes(**vars(conversions_of(self.base.config)))

    @cached_property
    def _missing_prefix(self) -> str:
        """What transformers puts before the names of a decoder that was saved without its head's class."""
        conversions, prefix = self._conversions, f"{self._conversions.prefix}."
        has_head_class = bool(conversions.rules and conversions.prefix) and not is_bare_model(self.base.config)
        starts = {conversions.load(name).parameter.partition(".")[0] for name in self.base.weights.tensors}
        has_prefix = bool(starts & {conversions.prefix, "model", "language_model"})
        return prefix if has_head_class and not has_prefix else ""


class _KeepingPrefixes(Conversions):
    def without_prefix(self, name: str) -> str:
        return name


def _is_lookup(name: str) -> bool:
    return is_indexed_by_token(name) and not is_head(name)
