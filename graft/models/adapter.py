"""A base model with a PEFT adapter: matches each of the adapter's tensors to the base's, before any value is read."""

import json
import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from graft.core.errors import InputError, Problems
from graft.core.fingerprint import digest
from graft.core.storage import Json
from graft.models.config import ModelConfig
from graft.models.tensor_names import is_embedding
from graft.weights.dtypes import is_float
from graft.weights.lora import Lora
from graft.weights.reader import Checkpoint, Derived, float_rows

HEAD = "lm_head.weight"

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_UNSUPPORTED = ("alora_invocation_tokens", "use_qalora", "layer_replication", "target_parameters")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MERGE_IT = "Merge it into its base with peft, and name the result."
_CHECK_THE_BASE = "Check that it was trained on this base model."


class Adapted(Derived):
    """A base model's weights with an adapter applied as they are read."""

    def __init__(self, base: Checkpoint, adapter: Checkpoint, settings: Json, name: str) -> None:
        super().__init__(base)
        _check_supported(settings, name)
        self.adapter, self.settings, self.name = adapter, settings, name
        self.files = base.files + adapter.files
        self.fingerprint = digest(base.fingerprint, adapter.fingerprint, json.dumps(settings, sort_keys=True))
        self.remote_bytes += adapter.remote_bytes
        self.unties_head = False
        self.vocab_size: int | None = None  # if the adapter brings an embedding
        self.origins: dict[str, tuple[Checkpoint, str]] = {}
        self.loras: dict[str, Lora] = {}
        # Not T5's `shared`: untying it would also change how its head is scaled.
        self.embedding = next((n for n in base.tensors if is_embedding(n) and not n.endswith("shared.weight")), None)

        saved: dict[str, str] = {}
        factors: dict[str, dict[str, str]] = defaultdict(dict)
        for key in adapter.tensors:
            short = key.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(short):
                factors[match[1]][match[2]] = key
            elif ".original_module." not in key:  # the frozen copy beside one of `modules_to_save`
                saved[self._in_base(re.sub(r"\.(base_layer|modules_to_save)\.", ".", short))] = key
        changed = [*saved, *(self._in_base(f"{module}.weight") for module in factors)]
        self._untie(saved, set(changed))
        if unused := [tensor for tensor in changed if tensor not in self.tensors]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise InputError(f"{name} changes tensors that its base lacks: {unused[0]}{more}.", _CHECK_THE_BASE)
        for tensor, key in saved.items():
            self._replace(tensor, key)
        for module, keys in factors.items():
            self._add_lora(module, keys)
        self.computed = {*self.origins, *self.loras}
        if self.embedding in saved:
            self._resize_vocabulary(self.embedding)

    def adapt_config(self, config: ModelConfig) -> ModelConfig:
        """Returns the base's config with what the adapter changes in it."""
        if self.unties_head:
            config = config.with_tied(False)
        return config.with_vocab_size(self.vocab_size) if self.vocab_size else config

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        weight = partial(float_rows, *self.origins.get(name, (self.base, name)), ahead=ahead)
        return self.loras[name].apply(weight, rows) if name in self.loras else weight(rows)

    def _in_base(self, name: str) -> str:
        """Returns the base's name for a tensor. Some checkpoints, such as GPT-2's, omit each name's first part."""
        short = name.partition(".")[2]
        return short if name not in self.tensors and short in self.tensors else name

    def _untie(self, saved: dict[str, str], changed: set[str]) -> None:
        """Separates a tied head from the embedding if the adapter changes either: PEFT trains only the one named."""
        embedding = self.embedding
        if not embedding or not changed & {HEAD, embedding}:
            return
        if self.settings.get("ensure_weight_tying") and HEAD not in changed:
            return
        self.unties_head = True
        if HEAD not in self.tensors:
            resized = ".base_layer." in saved.get(embedding, "")
            self.origins[HEAD] = (self.adapter, saved[embedding]) if resized else (self.base, embedding)
            shape = self.origins[HEAD][0].tensors[self.origins[HEAD][1]].shape
            self.tensors[HEAD] = replace(self.tensors[embedding], name=HEAD, shape=shape)

    def _replace(self, name: str, key: str) -> None:
        old, new = self.tensors[name], self.adapter.tensors[key]
        free = int(name in (HEAD, "lm_head.bias", self.embedding))  # the vocabulary may grow
        if old.shape[free:] != new.shape[free:] or not is_float(old.dtype):
            cause = (
                f"{self.name}: {key} is {new.dtype} {list(new.shape)}, and the base's {old.dtype} {list(old.shape)}."
            )
            raise InputError(cause, _CHECK_THE_BASE)
        self.tensors[name], self.origins[name] = replace(old, shape=new.shape), (self.adapter, key)

    def _resize_vocabulary(self, embedding: str) -> None:
        rows = self.vocab_size = self.tensors[embedding].shape[0]
        if HEAD in self.tensors and self.tensors[HEAD].shape[0] != rows:
            cause = f"{self.name} has {rows} embeddings, but its head has {self.tensors[HEAD].shape[0]}."
            raise InputError(cause, "Save the adapter with both, as in modules_to_save=['embed_tokens', 'lm_head'].")

    def _add_lora(self, module: str, keys: dict[str, str]) -> None:
        tensor = self.tensors[self._in_base(f"{module}.weight")]
        kind = "embedding_" if "embedding_A" in keys else ""
        expected = {f"{kind}A", f"{kind}B"}
        if self.settings.get("use_dora"):
            expected.add("magnitude_vector")
        if keys.keys() != expected:
            cause = f"{self.name}: {module} has {_listed(keys)}, but its settings call for {_listed(expected)}."
            raise InputError(cause, "Download or copy the adapter again.")
        a, b = self.adapter.tensors[keys[f"{kind}A"]], self.adapter.tensors[keys[f"{kind}B"]]
        rank, alpha = self._setting(module, "r", "rank_pattern"), self._setting(module, "lora_alpha", "alpha_pattern")
        if not rank or a.shape[:1] != (rank,) or b.row_size != rank or not b.shape:
            cause = f"{self.name}: {module} should have rank {rank}, but A is {list(a.shape)} and B is {list(b.shape)}."
            raise InputError(cause, "Use the adapter_config.json that was saved with these weights.")
        flipped = (*a.shape[1:], b.shape[0]) == tensor.shape
        transposed = bool(kind or (self.settings.get("fan_in_fan_out") and flipped))
        magnitude = keys.get("magnitude_vector")
        fits = flipped if transposed else (b.shape[0], *a.shape[1:]) == tensor.shape
        if not fits or not is_float(tensor.dtype) or (magnitude and self.adapter.tensors[magnitude].size != b.shape[0]):
            cause = (
                f"{self.name}: A {list(a.shape)} and B {list(b.shape)} do not fit {tensor.name} {list(tensor.shape)}."
            )
            raise InputError(cause, _CHECK_THE_BASE)
        scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        self.loras[tensor.name] = Lora(self.adapter, a.name, b.name, magnitude, scale, transposed)

    def _setting(self, module: str, key: str, patterns: str) -> float:
        """Returns a module's rank or alpha. The first pattern that matches the end of its name overrides `key`."""
        try:
            overrides = (self.settings.get(patterns) or {}).items()
            matches = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value = next(matches, self.settings.get(key, 8))
            if math.isfinite(value):
                return value
        except (re.error, AttributeError, TypeError):
            pass
        cause = f"{self.name}: `{key}` must be a number, and `{patterns}` a map from regular expressions to numbers."
        raise InputError(cause, "Correct its adapter_config.json.")


def _listed(parts: "set[str] | dict[str, str]") -> str:
    return ", ".join(f"lora_{part}" for part in sorted(parts))


def _check_supported(settings: Json, name: str) -> None:
    with Problems() as problems:
        if (kind := settings.get("peft_type", "LORA")) != "LORA":
            problems.add(f"{name} is a {kind} adapter, and graft applies only LoRA, rsLoRA and DoRA.", _MERGE_IT)
        for key in filter(settings.get, _UNSUPPORTED):
            problems.add(f"{name} uses `{key}`, which graft does not apply.", _MERGE_IT)
        if str(start := settings.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
            problems.add(f"{name} was started with `{start}`, which changed the weights that it adds to.", _MERGE_IT)
