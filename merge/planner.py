"""Checks each output tensor against the inputs' headers, and gives it a shape, a type and a method."""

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
from graft.merge.slices import Layout, TensorSpec
from graft.merge.vocabulary import Vocabulary
from graft.models import tensor_names
from graft.weights.dtypes import BITS, CONFIG_NAMES, NUMPY, is_float, parse_dtype
from graft.weights.header import Tensor


class TensorPlanner:
    def __init__(self, config: MergeConfig, donors: Inputs, vocabulary: Vocabulary | None) -> None:
        self.config, self.donors, self.vocabulary = config, donors, vocabulary
        self.method = find_method(config.merge_method)
        self.load_dtype = parse_dtype(config.dtype) if config.dtype else None
        self.out_dtype = parse_dtype(config.out_dtype) if config.out_dtype else self.load_dtype
        self._tensors = [model.weights.tensors for model in donors.models]
        self._embedding_is_untied = False  # then a tied last slice must write its head, or that would be lost
        self.dropped: list[str] = []
        self._lacking: dict[int, list[str]] = defaultdict(list)
        self._misshapen: dict[int, list[str]] = defaultdict(list)

    def plan(self, layout: Layout) -> list[TensorPlan]:
        plans = []
        with Problems() as problems:
            for slot in layout.slots:
                with problems.checking():
                    if sources := self._sources(slot):
                        plans.append(self._tensor(slot, sources))
            for donor, names in self._lacking.items():
                mend = "Merge models of one architecture, or set `unshared_tensors` to keep or drop."
                problems.add(f"{self.donors.names[donor]} lacks {_some(names)}.", mend)
            for donor, misfits in self._misshapen.items():
                problems.add(f"{self.donors.names[donor]}: {_some(misfits)}.", "Merge models of one size.")
        if not plans:
            raise InputError("The models have no tensor in common.", "Merge models of one architecture.")
        if self.dropped:
            note(f"Left out, since only some inputs hold them: {_some(self.dropped)}.")
        if any(plan.output.dtype == "F64" for plan in plans):
            warn("graft computes in float32, so the float64 output has only float32's precision.")
        for name in self.method.fractions:
            values = np.hstack([getattr(plan.method, name, 0) for plan in plans])
            if len(outside := values[(values < 0) | (values > 1)]):
                warn(f"`{name}` is {outside[0]:g}, but it is meant to lie between 0 and 1. Half is 0.5.")
        return plans

    def _sources(self, slot: TensorSpec) -> list[InputTensor]:
        """The inputs that hold the tensor, or none if it is not to be written."""
        group = slot.group
        found = [self._tensors[d].get(n) for d, n in zip(group.donors, slot.names, strict=True)]
        if not any(found) and not (tensor_names.is_head(slot.name) and self._embedding_is_untied):
            return []
        if tensor_names.is_head(slot.name):
            found = [tensor or self._tied_head(donor) for donor, tensor in zip(group.donors, found, strict=True)]
        if not all(found) and (tensor_names.is_recomputed(slot.name) or self.config.unshared_tensors == "drop"):
            self.dropped.append(slot.name)
            return []
        if not all(found) and self.config.unshared_tensors == "refuse":
            for donor, name, tensor in zip(group.donors, slot.names, found, strict=True):
                if not tensor:
                    self._lacking[donor].append(name)
            return []
        return [InputTensor(group.donors[i], tensor, i, i == group.base) for i, tensor in enumerate(found) if tensor]

    def _tied_head(self, donor: int) -> Tensor | None:
        tied = self.donors.configs[donor].get("tie_word_embeddings", True)
        return next(
            (tensor for name, tensor in self._tensors[donor].items() if tied and tensor_names.is_embedding(name)), None
        )

    def _tensor(self, slot: TensorSpec, sources: list[InputTensor]) -> TensorPlan:
        if tensor_names.is_mask_value(slot.name):
            output = replace(sources[0].tensor, name=slot.name)
            return TensorPlan(output, (sources[0],), Passthrough(scale=np.ones(1)), has_base=False, is_copied=True)
        method, sources, has_base = self._method(slot, sources)
        output = Tensor(slot.name, self._dtype(sources), sources[0].tensor.shape)
        if tensor_names.is_embedding(slot.name):
            self._embedding_is_untied = any(map(tensor_names.is_head, self._tensors[sources[0].donor]))
        token_rows = tensor_names.has_token_rows(slot.name) and bool(output.shape) and is_float(output.dtype)
        for source in sources:
            if source.tensor.shape[token_rows:] != output.shape[token_rows:]:
                misfit = f"{source.tensor.name} is {list(source.tensor.shape)}, not {list(output.shape)}"
                self._misshapen[source.donor].append(f"{misfit} as in {self.donors.names[sources[0].donor]}")
        is_copied = not is_float(output.dtype) or not output.size
        plan = TensorPlan(output, tuple(sources), method, has_base, self.load_dtype, token_rows, is_copied)
        if not token_rows:
            return plan
        return self.vocabulary.rearrange(plan) if self.vocabulary else self._with_equal_rows(plan)

    def _method(self, slot: TensorSpec, sources: list[InputTensor]) -> tuple[Method, list[InputTensor], bool]:
        """The method's parameters, and the sources in the order that it takes them."""
        kind, group, name = self.method, slot.group, self.config.merge_method
        listed_base = kind.base != "ordinary" and group.base is not None
        if kind.base == "needed" and not listed_base:
            if wanted := self.config.base_model:
                cause = f"{name} needs a base, but {wanted} is not among the sources of every slice."
                raise InputError(cause, "List it in each, spelled as in `base_model`.")
            raise InputError(f"{name} needs a base.", "Set `base_model`. With `slices`, list it in each one's sources.")
        fewest, most = kind.models
        if (listed := len(group.donors) - listed_base) and not fewest <= listed <= most:
            wanted = f"at least {fewest}" if math.isinf(most) else f"exactly {fewest}"
            cause = f"{name} takes {wanted} model{'s' * (fewest > 1)}{' beside the base' * listed_base}, not {listed}."
            raise InputError(cause, "Change the list of models, or the method.")

        base = [source for source in sources if listed_base and source.is_base]
        others = [source for source in sources if not (listed_base and source.is_base)]
        if len(others) < fewest or (listed_base and not base):
            if len(sources) > 1 or (not listed and self.config.models):
                raise InputError(f"Too few models hold some tensors for {name}.", "List more models that hold them.")
            return Passthrough(scale=np.ones(1)), sources, False
        places = [i for i in range(len(group.donors)) if not (listed_base and i == group.base)]
        models = [(self.donors.names[group.donors[i]], slot.names[i], group.parameters[i]) for i in places]
        method = configure(kind, slot.name, slot.position, group.levels, models)
        if len(others) < listed:
            try:
                method = method.among([places.index(source.position) for source in others])
            except ValueError as error:
                raise InputError(f"{slot.name}: {error}.", "Change the weights.") from None
        return method, base + others, listed_base

    def _dtype(self, sources: list[InputTensor]) -> str:
        dtypes = {source.tensor.dtype for source in sources}
        floats = all(is_float(dtype) and dtype in NUMPY for dtype in dtypes)
        if not floats and (len(dtypes) > 1 or not dtypes <= NUMPY.keys()):
            cause = f"Some tensors are stored as {' and '.join(sorted(dtypes))}, which cannot be merged."
            raise InputError(cause, "Use the unquantized models.")
        if not floats:
            return dtypes.pop()
        if self.out_dtype:
            return self.out_dtype
        wide = {dtype if dtype in CONFIG_NAMES else "BF16" for dtype in dtypes}  # bfloat16 holds any 8-bit float
        return "F32" if wide == {"F16", "BF16"} else max(wide, key=BITS.__getitem__)

    def _with_equal_rows(self, plan: TensorPlan) -> TensorPlan:
        by_rows: dict[int, list[int]] = defaultdict(list)
        for source in plan.sources:
            by_rows[source.tensor.shape[0] if source.tensor.shape else 0].append(source.donor)
        if len(by_rows) > 1 and not self.config.truncate_embeddings:
            sizes = "; ".join(f"{rows:,} in {self.donors.listed(donors)}" for rows, donors in by_rows.items())
            mend = "Add these lines to match rows by their tokens:\n    tokenizer:\n      source: union"
            raise InputError(f"The embeddings have different numbers of rows: {sizes}.", mend)
        return replace(plan, output=replace(plan.output, shape=(min(by_rows), *plan.output.shape[1:])))


def _some(items: list[str]) -> str:
    return items[0] + f", and {len(items) - 1} more tensors" * (len(items) > 1)
