"""Checks each output tensor against the inputs' headers, and gives it a shape, a dtype and a method."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from graft.core.errors import InputError, Problems
from graft.core.progress import note
from graft.merge.config import MergeConfig
from graft.merge.engine.tensor_plan import InputTensor, PackedSources, Roles, TensorPlan
from graft.merge.inputs import Inputs
from graft.merge.methods import Method, find_method
from graft.merge.methods.linear import Passthrough
from graft.merge.parameters import configure, filters_of
from graft.merge.slices import OutputTensor
from graft.merge.structure import find_gap, find_misfit
from graft.merge.vocabulary import Vocabulary
from graft.models import tensor_names
from graft.models.modules import is_in_decoder
from graft.models.tying import may_be_tied
from graft.weights.dtypes import BITS, CONFIG_NAMES, NUMPY, is_float, parse_dtype
from graft.weights.header import Tensor

_COPY = Passthrough(scale=np.ones(1))
_ONE_ARCHITECTURE = "Merge models of one architecture and size."


class TensorPlanner:
    """Plans the tensors of one merge, and collects what does not fit so that it is all reported together."""

    def __init__(self, config: MergeConfig, inputs: Inputs, vocabulary: Vocabulary | None) -> None:
        self.config, self.inputs, self.vocabulary = config, inputs, vocabulary
        self.method = find_method(config.merge_method)
        self.load_dtype = parse_dtype(config.dtype) if config.dtype else None
        self.out_dtype = parse_dtype(config.out_dtype) if config.out_dtype else self.load_dtype
        self._embedding_is_untied = False  # then a tied last slice must write its head, or that would be lost
        self._shapes: dict[str, tuple[int, ...]] = {}  # of each tensor that some input holds, without its vocabulary
        self._unshared: list[str] = []  # those of them that another input lacks
        self._dropped: list[str] = []
        self._missing: dict[int, list[str]] = defaultdict(list)  # by model
        self._wrong_shapes: dict[int, list[str]] = defaultdict(list)
        self._grouped: set[int] = set()  # the models that are listed beside another
        self._merged: set[int] = set()  # those that share a tensor with it
        # What tensors have in common is held once, or the plan would grow with tensors times models.
        self._filters = sorted(filters_of(config))
        self._methods: dict[Hashable, Method] = {}
        self._roles: dict[Roles, Roles] = {}

    def plan(self, tensors: list[OutputTensor]) -> list[TensorPlan]:
        """Returns a plan for each of these tensors that is to be written."""
        plans = []
        with Problems() as problems:
            for tensor in tensors:
                with problems.checking():
                    if sources := self._sources(tensor):
                        plans.append(self._plan_tensor(tensor, sources))
            for model, mismatches in self._wrong_shapes.items():
                problems.add(f"{self.inputs.names[model]}: {_first_of(mismatches)}.", "Merge models of one size.")
            self._check_structure(problems)
        if self.config.unshared_tensors == "drop":
            written = self._written("drop")
            self._dropped += [name for name in self._shapes if name not in written]
            plans = [plan for plan in plans if plan.output.name in written]
        if not plans:
            raise InputError("The models have no tensor in common.", _ONE_ARCHITECTURE)
        if self._dropped:
            note(f"Left out, since only some inputs hold them: {_first_of(self._dropped)}.")
        if any(plan.output.dtype == "F64" for plan in plans):
            note("graft computes in float32, so the float64 output has only float32's precision.")
        return plans

    def _sources(self, tensor: OutputTensor) -> list[InputTensor]:
        """Finds the tensor in each input that holds it. Returns nothing if it is not to be written."""
        inputs, models, is_head = self.inputs, tensor.group.models, tensor_names.is_head(tensor.name)
        input_names = tensor.input_names
        is_draft = input_names[0] in inputs.output_drafts
        found = [
            inputs.tensors[model].get(name) if is_draft or name not in inputs.drafts[model] else None
            for model, name in zip(models, input_names, strict=True)
        ]
        is_other_module = not is_in_decoder(tensor.name, inputs.configs[0])
        if not any(found) and not (is_head and self._embedding_is_untied):
            return []
        if is_head:
            found = [stored or self._tied_head(model) for model, stored in zip(models, found, strict=True)]
        sources = [
            InputTensor(models[i], stored, i, i == tensor.group.base) for i, stored in enumerate(found) if stored
        ]
        if len(models) > 1:
            self._grouped.update(models)
        if len(sources) > 1:
            self._merged.update(source.model for source in sources)
        lacking = [
            (model, name)
            for model, name, stored in zip(models, input_names, found, strict=True)
            if not stored and not (is_other_module and inputs.is_text_only[model])
        ]
        if lacking and tensor_names.is_recomputed(tensor.name):
            self._dropped.append(tensor.name)
            return []
        self._shapes[tensor.name] = inputs.fixed_shape(sources[0].model, sources[0].tensor) if sources else ()
        if lacking:
            self._unshared.append(tensor.name)
        if lacking and self.config.unshared_tensors != "keep":
            for model, name in lacking:
                self._missing[model].append(name)
            return []
        return sources

    def _check_structure(self, problems: Problems) -> None:
        """Refuses an output that would not be a whole model, or not a merge. It suggests only what gives both."""
        names, policy = self.inputs.names, self.config.unshared_tensors
        if alone := sorted(self._grouped - self._merged):
            cause = f"No tensor of {self.inputs.listed(alone)} is in another model too, so nothing would be merged."
            problems.add(cause, _ONE_ARCHITECTURE)
            return
        misfit = self._misfit(policy)
        is_refused = policy == "refuse" and self._missing
        if not is_refused and (not misfit or self._wrong_shapes):
            return
        sound = [each for each in ("keep", "drop") if self._unshared and not self._misfit(each)]
        fix = f"Set `unshared_tensors` to {' or '.join(sound)}." if sound else _ONE_ARCHITECTURE
        if is_refused:
            for model, missing in self._missing.items():
                problems.add(f"{names[model]} lacks {_first_of(missing)}.", fix)
        else:
            problems.add(f"The output would not fit the config.json of {names[0]}: {misfit}.", fix)

    def _misfit(self, policy: str) -> str | None:
        written = self._written(policy)
        if head := next((name for name in self._unshared if tensor_names.is_head(name) and name not in written), None):
            return f"it would lack {head}"
        return find_misfit(self.inputs, written) or find_gap(self.inputs, written, self._unshared)

    def _written(self, policy: str) -> dict[str, tuple[int, ...]]:
        """Returns the tensors that a value of `unshared_tensors` leaves. Draft layers stay or go as a whole."""
        dropped = set(self._unshared) if policy == "drop" else set()
        if dropped & self.inputs.output_drafts:
            dropped |= self.inputs.output_drafts
        return {name: shape for name, shape in self._shapes.items() if name not in dropped}

    def _tied_head(self, model: int) -> Tensor | None:
        return self.inputs.embedding(model) if may_be_tied(self.inputs.configs[model]) else None

    def _plan_tensor(self, tensor: OutputTensor, sources: list[InputTensor]) -> TensorPlan:
        name = tensor.name
        if tensor_names.is_mask_value(name):
            output = replace(sources[0].tensor, name=name)
            return TensorPlan(output, (sources[0],), _COPY, has_base=False, is_copied=True)
        method, sources, has_base = self._method(tensor, sources)
        output = Tensor(name, self._dtype(sources), sources[0].tensor.shape)
        if tensor_names.is_embedding(name):
            self._embedding_is_untied = any(map(tensor_names.is_head, self.inputs.tensors[sources[0].model]))
        follows_tokens = sources[0].tensor.name in self.inputs.vocabularies[sources[0].model].tensors
        indexed_by_token = follows_tokens and is_float(output.dtype)
        if follows_tokens and not indexed_by_token and self.vocabulary and self.vocabulary.moves_tokens:
            cause = f"{name} holds integers for each token, so it cannot follow a new vocabulary."
            raise InputError(cause, "Merge models that have one tokenizer, with no `tokenizer` setting.")
        self._check_shapes(output, sources, first_axis=1 if indexed_by_token else 0)
        plan = TensorPlan(
            output,
            PackedSources(sources, self._roles),
            method,
            has_base,
            self.load_dtype,
            indexed_by_token,
            is_copied=not is_float(output.dtype) or not output.size,
            # Language fine-tunes leave the vision tower alone. A method's weights or rounding must not change it.
            keep_if_equal=not is_in_decoder(name, self.inputs.configs[0]),
        )
        if not indexed_by_token:
            return plan
        return self.vocabulary.remap(plan) if self.vocabulary else self._with_one_vocab_size(plan)

    def _check_shapes(self, output: Tensor, sources: list[InputTensor], first_axis: int) -> None:
        for source in sources:
            if source.tensor.shape[first_axis:] != output.shape[first_axis:]:
                mismatch = f"{source.tensor.name} is {list(source.tensor.shape)}, not {list(output.shape)}"
                self._wrong_shapes[source.model].append(f"{mismatch} as in {self.inputs.names[sources[0].model]}")

    def _method(self, tensor: OutputTensor, sources: list[InputTensor]) -> tuple[Method, list[InputTensor], bool]:
        """Returns the configured method, the sources in the order that it takes them, and whether it has a base."""
        group = tensor.group
        if group.is_copied:
            return _COPY, sources, False
        has_base = self.method.base != "ordinary" and group.base is not None
        listed = [i for i in range(len(group.models)) if not (has_base and i == group.base)]  # beside the base
        self._check_model_count(len(listed), has_base)

        base = [source for source in sources if has_base and source.is_base]
        others = [source for source in sources if not (has_base and source.is_base)]
        if len(others) < self.method.models[0] or (has_base and not base):
            is_other_module = not is_in_decoder(tensor.name, self.inputs.configs[0])
            if is_other_module and listed and tensor.name not in self._unshared:  # the other models are text-only
                return _COPY, sources[:1], False
            if len(sources) > 1 or (not listed and self.config.models):
                cause = f"Too few models hold some tensors for {self.config.merge_method}."
                raise InputError(cause, "List more models that hold them.")
            return _COPY, sources, False
        method = self._configured(tensor, listed)
        if len(others) < len(listed):
            try:
                method = method.among([listed.index(source.position) for source in others])
            except ValueError as error:
                raise InputError(f"{tensor.name}: {error}.", "Change the weights.") from None
        return method, base + others, has_base

    def _configured(self, tensor: OutputTensor, listed: list[int]) -> Method:
        """Returns the method with the parameters of the group's models at these positions."""
        group, names = tensor.group, tensor.input_names
        matches = tuple(tuple(text in name for text in self._filters) for name in dict.fromkeys([tensor.name, *names]))
        key = id(group), tensor.position, tensor.layers, matches
        if key not in self._methods:
            models = [(self.inputs.names[group.models[i]], names[i], group.parameters[i]) for i in listed]
            self._methods[key] = configure(self.method, tensor.name, tensor.position, group.levels, models)
        return self._methods[key]

    def _check_model_count(self, count: int, has_base: bool) -> None:
        name = self.config.merge_method
        if self.method.base == "needed" and not has_base:
            if self.config.base_model:
                cause = f"{name} needs a base, but {self.config.base_model} is not among the sources of every slice."
                raise InputError(cause, "List it in each, spelled as in `base_model`.")
            raise InputError(f"{name} needs a base.", "Set `base_model`. With `slices`, list it in each one's sources.")
        fewest, most = self.method.models
        if count and not fewest <= count <= most:
            wanted = f"at least {fewest}" if math.isinf(most) else f"exactly {fewest}"
            wanted += " model" if fewest == 1 else " models"
            if has_base:
                wanted += " beside the base"
            raise InputError(f"{name} takes {wanted}, not {count}.", "Change the list of models, or the method.")

    def _dtype(self, sources: list[InputTensor]) -> str:
        """Chooses the output's dtype: the configured one, or else the narrowest that holds every input."""
        dtypes = {source.tensor.dtype for source in sources}
        all_floats = all(is_float(dtype) and dtype in NUMPY for dtype in dtypes)
        if not all_floats and (len(dtypes) > 1 or not dtypes <= NUMPY.keys()):
            cause = f"Some tensors are stored as {' and '.join(sorted(dtypes))}, which cannot be merged."
            raise InputError(cause, "Use the unquantized models.")
        if not all_floats:
            return dtypes.pop()
        if self.out_dtype:
            return self.out_dtype
        wide = {dtype if dtype in CONFIG_NAMES else "BF16" for dtype in dtypes}  # bfloat16 holds any 8-bit float
        return "F32" if wide == {"F16", "BF16"} else max(wide, key=BITS.__getitem__)

    def _with_one_vocab_size(self, plan: TensorPlan) -> TensorPlan:
        """Without a `tokenizer` setting, refuses different vocabulary sizes, or cuts them to the smallest."""
        by_size: dict[int, list[int]] = defaultdict(list)
        for source in plan.sources:
            by_size[source.tensor.shape[0] if source.tensor.shape else 0].append(source.model)
        if len(by_size) > 1 and not self.config.truncate_embeddings:
            sizes = "; ".join(f"{size:,} in {self.inputs.listed(models)}" for size, models in by_size.items())
            fix = "Add these lines to match embeddings by token:\n    tokenizer:\n      source: union"
            raise InputError(f"The models have different numbers of embeddings: {sizes}.", fix)
        if len(by_size) > 1:
            self.inputs.vocabularies[0].require_resizable(self.inputs.names[0])
        return replace(plan, output=replace(plan.output, shape=(min(by_size), *plan.output.shape[1:])))


def _first_of(tensors: list[str]) -> str:
    return f"{tensors[0]}, and {len(tensors) - 1} more tensors" if len(tensors) > 1 else tensors[0]
