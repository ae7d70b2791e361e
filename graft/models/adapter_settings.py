"""A PEFT adapter's adapter_config.json. A setting that graft does not know is refused, unless it is off."""

import math
import re
from dataclasses import dataclass

from graft.core.errors import InputError, Problems
from graft.core.storage import Json

MERGE_WITH_PEFT = "Merge it into its base with peft, and name the result."

_APPLIED = frozenset(
    {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"}
    | {"target_parameters", "ensure_weight_tying", "init_lora_weights", "trainable_token_indices"}
)
# These say where the adapter came from, how it was trained, or which tensors it has, as its file does too.
_HARMLESS = frozenset(
    {"base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"}
    | {"lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights", "velora_config"}
    | {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}  # see `init_lora_weights`
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "modules_to_save"}
    | {"modules_to_tie", "target_modules_to_tie"}
)
# What Unsloth, ms-swift and transformers add, and peft ignores.
_ADDED_BY_TRAINERS = ("unsloth_", "lorap_", "lora_dtype", "_attn_implementation")
# The others, such as PiSSA and LoftQ, change the weights that the adapter adds to.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdapterSettings:
    values: Json
    name: str  # of the adapter, for messages

    def __post_init__(self) -> None:
        if (kind := self.values.get("peft_type", "LORA")) != "LORA":
            cause = f"{self.name} is a {kind} adapter, and graft applies only LoRA, rsLoRA and DoRA."
            raise InputError(cause, MERGE_WITH_PEFT)
        with Problems() as problems:
            for key, value in self.values.items():
                if value and key not in _APPLIED | _HARMLESS and not key.startswith(_ADDED_BY_TRAINERS):
                    problems.add(f"{self.name} uses `{key}`, which graft does not apply.", MERGE_WITH_PEFT)
            if str(init := self.values.get("init_lora_weights")).lower() not in _INITS_THAT_KEEP_THE_BASE:
                cause = f"{self.name} was started with `{init}`, which may have changed the weights that it adds to."
                problems.add(cause, MERGE_WITH_PEFT)

    def is_on(self, key: str) -> bool:
        return bool(self.values.get(key))

    def targets_parameter(self, parameter: str) -> bool:
        """Whether `target_parameters` names it. Such a LoRA is saved under the name of the parameter's module."""
        targets = self.values.get("target_parameters")
        return isinstance(targets, list) and any(f".{parameter}".endswith(f".{target}") for target in targets)

    def saves_module_of(self, key: str) -> bool:
        """Whether a tensor of the adapter belongs to one of `modules_to_save`."""
        modules = self.values.get("modules_to_save")
        return any(f"{module}." in key for module in (modules if isinstance(modules, list) else ()))

    def token_ids(self, module: str) -> list[int]:
        """Returns the tokens whose embeddings the adapter replaces in a module, in the order in which it holds them."""
        ids = self.values.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((each for name, each in ids.items() if module.endswith(name)), None)
        if not isinstance(ids, list) or not all(type(each) is int for each in ids):
            cause = f"{self.name} holds embeddings for {module}, but `trainable_token_indices` does not list their ids."
            raise InputError(cause, "Use the adapter_config.json that was saved with these weights.")
        return ids

    def rank(self, target: str) -> float:
        return self._for_target(target, "r", "rank_pattern")

    def scale(self, target: str) -> float:
        rank, alpha = self.rank(target), self._for_target(target, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.is_on("use_rslora") else rank)

    def _for_target(self, target: str, key: str, patterns: str) -> float:
        """Returns a module's rank or alpha. The first pattern that matches the end of its name overrides `key`."""
        try:
            overrides = (self.values.get(patterns) or {}).items()
            matches = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", target))
            value = next(matches, self.values.get(key, 8))
            if math.isfinite(value):
                return value
        except (re.error, AttributeError, TypeError):
            pass
        cause = f"{self.name}: `{key}` must be a number, and `{patterns}` a map from regular expressions to numbers."
        raise InputError(cause, "Correct its adapter_config.json.")
