"""Decides, from names and shapes alone, which tensors get a LoRA, which are saved whole, and which are left out."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import Enum, auto

from graft.core.errors import Problems
from graft.core.progress import note
from graft.merge.extraction.config import ExtractLoraConfig
from graft.merge.extraction.pair import Pair
from graft.models.adapter_writing import AdapterPlan
from graft.models.conversions import NUMBER, Form, conversions_of
from graft.models.families import FAMILIES, decoder_type
from graft.models.module_types import has_transposed_linears, is_causal_lm, is_linear, is_shared_by_layers
from graft.models.tensor_names import is_embedding
from graft.weights.dtypes import CONFIG_NAMES


class Treatment(Enum):
    LORA = auto()
    WHOLE = auto()
    LEFT_OUT = auto()


class ExtractionPlan:
    """`matrices`, `whole` and `left_out` list the pair's tensors. Of the first two, only those that differ are kept."""

    def __init__(self, config: ExtractLoraConfig, pair: Pair) -> None:
        self.config, self.pair, base = config, pair, pair.base
        self._blank = AdapterPlan(base, {}, fan_in_fan_out=has_transposed_linears(base.config))
        self.parameters = {name: self._blank.parameter(name) for name in pair.names}
        # In other models, graft does not know which modules share the embedding.
        self._knows_head = decoder_type(base.config) in FAMILIES and is_causal_lm(base.config)
        treatments = {name: self._treatment(name) for name in pair.names}
        self._treat_tied_head(treatments)
        self.matrices, self.whole, self.left_out = (
            [name for name, each in treatments.items() if each is treatment] for treatment in Treatment
        )
        self._check()
        if config.embed_lora and pair.embedding in self.whole:
            note("The embedding is saved whole. It gets a LoRA only if it is untied and keeps its vocabulary.")

    def largest_adapter(self) -> AdapterPlan:
        """Returns the adapter that results if every tensor differs, with the full rank."""
        ranks = {name: min(self.config.rank, *self.pair.old.tensors[name].shape[-2:]) for name in self.matrices}
        return self.adapter(ranks, self.whole)

    def adapter(self, ranks: Mapping[str, int], changed: Collection[str]) -> AdapterPlan:
        """Returns the adapter with these LoRAs, and with those of the `whole` tensors that have changed."""
        pair, changed = self.pair, set(changed)
        if pair.is_base_tied and pair.embedding in changed and pair.head in self.whole:
            changed.add(pair.head)  # else it might follow the embedding
        copied = {name for module in self._copyable_modules() if module[0] in changed for name in module}
        saved = {name: pair.new.tensors[name] for name in self.whole if name in changed | copied}
        stays_tied = pair.is_base_tied and pair.is_model_tied and {pair.embedding, pair.head} <= copied
        dtype = pair.new.tensors[self.matrices[0]].dtype
        return replace(
            self._blank,
            ranks=ranks,
            saved=saved,
            in_place=saved.keys() - copied,
            dtype="F32" if dtype == "F64" else dtype,
            more_settings={"ensure_weight_tying": stays_tied},
        )

    def _copyable_modules(self) -> list[list[str]]:
        """Returns the tensors of each module that peft can replace by a copy, with its weight first."""
        modules: dict[str, list[str]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            modules[parameter.rpartition(".")[0]].append(name)
        paths = [module.split(".") for module in modules]
        parents = {tuple(path[:depth]) for path in paths for depth in range(1, len(path))}
        # peft takes every module whose name ends like one that it is given.
        endings = {each[depth:] for each in {*map(tuple, paths), *parents} for depth in range(1, len(each))}
        whole, copyable = set(self.whole), []
        for path, names in zip(paths, modules.values(), strict=True):
            names.sort(key=lambda name: not name.endswith(".weight"))
            is_leaf = tuple(path) not in parents and tuple(path) not in endings and "experts" not in path[:-1]
            if is_leaf and names[0].endswith(".weight") and whole.issuperset(names) and all(map(self._is_own, names)):
                copyable.append(names)
        return copyable

    def _is_own(self, name: str) -> bool:
        """Whether the tensor holds floats that no other module uses, unless that one is saved too."""
        pair = self.pair
        may_be_tied = not self._knows_head and (pair.is_base_tied or pair.base.config.is_encoder_decoder)
        if may_be_tied and name in pair.by_token and (name != pair.head or pair.is_model_tied):
            return False
        return pair.new.tensors[name].dtype in CONFIG_NAMES and not is_shared_by_layers(self.parameters[name])

    def _treatment(self, name: str) -> Treatment:
        config, pair, parameter = self.config, self.pair, self.parameters[name]
        if name in pair.by_token and pair.has_new_vocabulary:  # the tokenizer would not fit any other
            return Treatment.WHOLE
        is_included = not config.include or any(_matches(pattern, parameter) for pattern in config.include)
        if pair.is_absent_module(name) or any(_matches(pattern, parameter) for pattern in config.exclude):
            return Treatment.LEFT_OUT
        if any(_is_in_module(module, parameter) for module in config.save_modules):
            return Treatment.WHOLE
        if not is_included:
            return Treatment.LEFT_OUT
        if name in (pair.embedding, pair.head):
            # peft would add both LoRAs to a tied matrix when it merges them.
            return (
                Treatment.LORA if config.embed_lora and self._knows_head and not pair.is_base_tied else Treatment.WHOLE
            )
        tensors = [weights.tensors[name] for weights in (pair.old, pair.new) if name in weights.tensors]
        if name in pair.by_token or not all(each.size and each.dtype in CONFIG_NAMES for each in tensors):
            return Treatment.WHOLE
        if is_linear(parameter, tensors[0].shape):
            # peft applies transformers' renamings to the keys of a LoRA, even to those that have the new name.
            is_reachable = self._blank.parameter(parameter) == parameter and not is_shared_by_layers(parameter)
            return Treatment.LORA if is_reachable and not self._is_converted(name) else Treatment.WHOLE
        return Treatment.LEFT_OUT if config.skip_undecomposable else Treatment.WHOLE

    def _treat_tied_head(self, treatments: dict[str, Treatment]) -> None:
        """A head that is tied in both models is one tensor with the embedding, whatever the settings say of it."""
        pair = self.pair
        if pair.embedding and pair.is_base_tied and pair.is_model_tied:
            treatments[pair.head] = treatments[pair.embedding]
            # In peft, any head follows an embedding that is loaded in place. transformers' own loader needs both.
            has_usual_names = is_causal_lm(pair.base.config) and is_embedding(pair.embedding)
            if not has_usual_names and pair.head not in pair.base.weights.tensors:
                del treatments[pair.head]

    def _check(self) -> None:
        config, pair = self.config, self.pair
        faults: dict[str, list[str]] = defaultdict(list)
        for name in (*self.matrices, *self.whole):
            if fault := self._fault(name):
                faults[fault].append(name)
        with Problems() as problems:
            for fault, (first, *others) in faults.items():
                listed = f"{first} and {len(others):,} more" if others else first
                is_spare = first not in pair.old.tensors or "converts" in fault
                in_any_layer = NUMBER.sub("#", self.parameters[first]).replace(".", r"\.").replace("#", r"\d+")
                fix = f"To make an adapter without that change, add --exclude-regex '^{in_any_layer}'."
                problems.add(fault.format(listed), fix if is_spare else "Give the base that the model was made from.")
            example = f"Names are like {self.parameters[pair.names[len(pair.names) // 2]]}." if pair.names else ""
            for matches, patterns in (
                (_matches, config.include + config.exclude),
                (_is_in_module, config.save_modules),
            ):
                for pattern in patterns:
                    if not any(matches(pattern, parameter) for parameter in self.parameters.values()):
                        problems.add(f"`{pattern}` matches no parameter of {pair.base.name}.", f"Correct it. {example}")
            if not self.matrices and not problems.errors:
                cause = f"No linear layer of {pair.base.name} is left to get a LoRA, and peft needs one."
                problems.add(cause, f"Include more of the model. {example}")

    def _fault(self, name: str) -> str | None:
        """Says what keeps a tensor out of an adapter, with {} for its name."""
        pair = self.pair
        old, new = pair.old.tensors.get(name), pair.new.tensors.get(name)
        if not old or not new:
            return "Only the base has {}." if old else "The base has no place for {}."
        first_axis = int(name in pair.by_token)
        if old.shape[first_axis:] != new.shape[first_axis:]:
            return "The model and the base differ in the shape of {}."
        if self._is_converted(name) and pair.has_changed(name):
            return "transformers converts {} as it loads, in a way that graft does not implement."
        return None

    def _is_converted(self, name: str) -> bool:
        return conversions_of(self.pair.base.config).load(name).form is Form.OTHER


def _matches(pattern: str, parameter: str) -> bool:
    return any(re.search(pattern, name) for name in (parameter, parameter.removesuffix(".weight")))


def _is_in_module(module: str, parameter: str) -> bool:
    return f".{module}." in f".{parameter}."
