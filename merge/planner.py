"""Checks each output tensor against the inputs' headers, and gives it a shape, a dtype and a method."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from graft.core.errors import InputError, Problems
from graft.core.progress import note, warn
from graft.merge.config import MergeConfig
from graft.merge.engine.tensor_plan import InputTensor, TensorPlan
from graft.merge.inputs import Inputs
from graft.merge.methods import Method, find_method
from graft.merge.methods.linear import Passthrough
from graft.merge.parameters import configure
from graft.merge.slices import OutputTensor
from graft.merge.vocabulary import Vocabulary
from graft.models import tensor_names
from graft.models.layers import is_outside_decoder
from graft.models.tying import may_be_tied
from graft.weights.dtypes import BITS, CONFIG_NAMES, NUMPY, is_float, parse_dtype
from graft.weights.header import Tensor

_COPY = Passthrough(scale=np.ones(1))


class TensorPlanner:
    """Plans the tensors of one merge, and collects what does not fit so that it is all reported together."""

    def __init__(self, config: MergeConfig, inputs: Inputs, vocabulary: Vocabulary | None) -> None:
        self.config, self.inputs, self.vocabulary = config, inputs, vocabulary
        self.method = find_method(config.merge_method)
        self.load_dtype = parse_dtype(config.dtype) if config.dtype else None
        self.out_dtype = parse_dtype(config.out_dtype) if config.out_dtype else self.load_dtype
        self._embedding_is_untied = False  # then a tied last slice must write its head, or that would be lost
        self._dropped: list[str] = []
        self._missing: dict[int, list[str]] = defaultdict(list)  # by model
        self._wrong_shapes: dict[int, list[str]] = defaultdict(list)

    def plan(self, tensors: list[OutputTensor]) -> list[TensorPlan]:
        """Returns a plan for each of these tensors that is to be written."""
        plans = []
        with Problems() as problems:
            for tensor in tensors:
                with problems.checking():
                    if sources := self._sources(tensor):
                        plans.append(self._plan_tensor(tensor, sources))
            for model, names in self._missing.items():
                fix = "Merge models of one architecture, or set `unshared_tensors` to keep or drop."
                problems.add(f"{self.inputs.names[model]} lacks {_first_of(names)}.", fix)
            for model, mismatches in self._wrong_shapes.items():
                problems.add(f"{self.inputs.names[model]}: {_first_of(mismatches)}.", "Merge models of one size.")
        if not plans:
            raise InputError("The models have no tensor in common.", "Merge models of one architecture.")
        if self._dropped:
            note(f"Left out, since only some inputs hold them: {_first_of(self._dropped)}.")
        if any(plan.output.dtype == "F64" for plan in plans):
            warn("graft computes in float32, so the float64 output has only float32's precision.")
        for name in self.method.fractions:
            values = np.hstack([getattr(plan.method, name, 0) for plan in plans])
            outside = values[(values < 0) | (values > 1)]
            if len(outside):
                warn(f"`{name}` is {outside[0]:g}, but it is meant to lie between 0 and 1. Half is 0.5.")
        return plans

    def _sources(self, tensor: OutputTensor) -> list[InputTensor]:
        """Finds the tensor in each input that holds it. Returns nothing if it is not to be written."""
        models, is_head = tensor.group.models, tensor_names.is_head(tensor.name)
        found = [self.inputs.tensors[model].get(name) for model, name in zip(models, tensor.input_names, strict=True)]
        if not any(found) and not (is_head and self._embedding_is_untied):
            return []
        if is_head:
            found = [stored or self._tied_head(model) for model, stored in zip(models, found, strict=True)]
        if not all(found) and (tensor_names.is_recomputed(tensor.name) or self.config.unshared_tensors == "drop"):
            self._dropped.append(tensor.name)
            return []
        if not all(found) and self.config.unshared_tensors == "refuse":
            for model, name, stored in zip(models, tensor.input_names, found, strict=True):
                if not stored:
                    self._missing[model].append(name)
            return []
        return [InputTensor(models[i], stored, i, i == tensor.group.base) for i, stored in enumerate(found) if stored]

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
        indexed_by_token = tensor_names.has_token_rows(name) and bool(output.shape) and is_float(output.dtype)
        self._check_shapes(output, sources, first_axis=1 if indexed_by_token else 0)
        plan = TensorPlan(
            output,
            tuple(sources),
            method,
            has_base,
            self.load_dtype,
            indexed_by_token,
            is_copied=not is_float(output.dtype) or not output.size,
            # Language fine-tunes leave the vision tower alone. A method's weights or rounding must not change it.
            keep_if_equal=is_outside_decoder(self.inputs.configs[0], name),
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
        has_base = self.method.base != "ordinary" and group.base is not None
        listed = [i for i in range(len(group.models)) if not (has_base and i == group.base)]  # beside the base
        self._check_model_count(len(listed), has_base)

        base = [source for source in sources if source.position not in listed]
        others = [source for source in sources if source.position in listed]
        if len(others) < self.method.models[0] or (has_base and not base):
            if len(sources) > 1 or (not listed and self.config.models):
                cause = f"Too few models hold some tensors for {self.config.merge_method}."
                raise InputError(cause, "List more models that hold them.")
            return _COPY, sources, False
        models = [(self.inputs.names[group.models[i]], tensor.input_names[i], group.parameters[i]) for i in listed]
        method = configure(self.method, tensor.name, tensor.position, group.levels, models)
        if len(others) < len(listed):
            try:
                method = method.among([listed.index(source.position) for source in others])
            except ValueError as error:
                raise InputError(f"{tensor.name}: {error}.", "Change the weights.") from None
        return method, base + others, has_base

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
        return replace(plan, output=replace(plan.output, shape=(min(by_size), *plan.output.shape[1:])))


def _first_of(tensors: list[str]) -> str:
    return f"{tensors[0]}, and {len(tensors) - 1} more tensors" if len(tensors) > 1 else tensors[0]
