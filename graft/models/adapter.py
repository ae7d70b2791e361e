"""A base model with a PEFT adapter: matches each of the adapter's tensors to the base's, before any value is read.

An adapter names the parameters of the model that was running, and the base's files may have another layout.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.models.adapter_settings import MERGE_WITH_PEFT, AdapterSettings
from graft.models.config import ModelConfig
from graft.models.conversions import Form
from graft.models.layout import Layout, Parts
from graft.models.modules import is_in_decoder
from graft.models.params import HEAD
from graft.models.tensor_names import is_embedding, is_mask_value, shapes_agree
from graft.models.tying import is_tied, may_be_tied
from graft.weights.dtypes import is_float
from graft.weights.header import Tensor
from graft.weights.lora import Lora
from graft.weights.reader import Checkpoint, Derived, float_rows

Factors = dict[str, Tensor]  # the tensors of one LoRA, by their kind, such as "A"

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
WRAPPED = ".base_layer"  # when several parameters of one module have a LoRA, each wraps the one before
_TOKENS = ".token_adapter.trainable_tokens_delta"  # it holds the tokens' embeddings, and not a difference
_CHECK_THE_BASE = "Check that it was trained on this base model."


class Patch(NamedTuple):
    """A LoRA on some rows of a stored tensor. Fused experts count the rows of all their matrices in turn."""

    rows: range
    lora: Lora
    first_row: int = 0  # of the LoRA's matrix, which may hold both gate and up


class Adapted(Derived):
    """A base model's weights with an adapter applied as they are read."""

    def __init__(self, base: Checkpoint, config: ModelConfig, adapter: Checkpoint, settings: AdapterSettings) -> None:
        super().__init__(base)
        self.adapter, self.settings, self.name = adapter, settings, settings.name
        self.files = base.files + adapter.files
        self.fingerprint = digest(base.fingerprint, adapter.fingerprint, json.dumps(settings.values, sort_keys=True))
        self.remote_bytes += adapter.remote_bytes
        self.unties_head = False
        self.vocab_size: int | None = None  # if the adapter brings an embedding
        self.origins: dict[str, tuple[Checkpoint, str]] = {}
        self.patches: dict[str, list[Patch]] = defaultdict(list)
        self.fused: set[str] = set()  # the patched tensors that hold several experts
        self.tokens: dict[str, tuple[str, np.ndarray]] = {}  # the key of a matrix's replaced rows, and their numbers

        layout = Layout(base.tensors, config)
        # Not T5's `shared`: untying it would also change how its head is scaled.
        embeddings = (name for name in base.tensors if is_embedding(name) and not name.endswith("shared.weight"))
        embedding = next((name for name in embeddings if is_in_decoder(name, config)), None)
        whole, loras = _sort_tensors(adapter)
        tokens = {name.removesuffix(_TOKENS): whole.pop(name) for name in list(whole) if name.endswith(_TOKENS)}
        if settings.values.get("trainable_token_indices") and not tokens:
            cause = f"{settings.name} sets `trainable_token_indices`, but holds no embeddings for those tokens."
            raise InputError(cause, "Use the adapter_config.json that was saved with these weights.")
        saved = {self._stored_name(name, layout): key for name, key in whole.items()}
        on_experts = self._add_expert_loras(loras, layout)
        modules = {module: self._stored_name(f"{module}.weight", layout) for module in loras.keys() - on_experts}
        both = [saved[name] for name in (embedding, layout.head) if name in saved]
        if len(both) == 2 and all(map(self._keeps_ties, both)) and is_tied(config, base):
            del saved[layout.head]  # peft loads both into one matrix
        changed = {*saved, *modules.values()}
        if embedding:
            self._untie(layout, embedding, saved, changed)
        if unused := sorted(changed - self.tensors.keys()):
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise InputError(f"{self.name} changes tensors that its base lacks: {unused[0]}{more}.", _CHECK_THE_BASE)
        for name, key in saved.items():
            self._replace(name, key)
        for module, name in sorted(modules.items()):
            tensor = self.tensors[name]
            lora = self._module_lora(module, loras[module], tensor)
            self._patch(name, Patch(range(tensor.shape[0]), lora))
        for module, key in tokens.items():
            self._replace_tokens(self._stored_name(f"{module}.weight", layout), key, settings.token_ids(module))
        if embedding and layout.head in self.tensors and not self.unties_head:
            self._keep_tied(layout, embedding)
        self.computed = {*self.origins, *self.patches, *self.tokens}
        if embedding in saved and any(self._is_resized(name) for name in (embedding, layout.head)):
            self._resize_vocabulary(embedding, layout.head)

    def round_to(self, dtype: str) -> None:
        """Gives the changed tensors another type than the base's, so that each sum is rounded only once."""
        if others := [name for name in self.computed if self.tensors[name].dtype != dtype and not is_mask_value(name)]:
            self.tensors |= {name: replace(self.tensors[name], dtype=dtype) for name in others}
            self.fingerprint = digest(self.fingerprint, dtype)

    def adapt_config(self, config: ModelConfig) -> ModelConfig:
        """Returns the base's config with what the adapter changes in it."""
        if self.unties_head:
            config = config.with_tied(False)
        return config.with_vocab_size(self.vocab_size) if self.vocab_size else config

    def row_size(self, name: str) -> int:
        tensor = self.tensors[name]
        return tensor.shape[-1] if name in self.fused else tensor.row_size

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        weights, key = self.origins.get(name, (self.base, name))
        width = self.row_size(name)

        def stored(wanted: range) -> np.ndarray:
            values = weights.read_flat(key, wanted.start * width, wanted.stop * width, ahead=ahead)
            values = values.astype(np.float32, copy=False).reshape(len(wanted), width)
            if name in self.tokens:
                self._put_tokens(values, wanted, *self.tokens[name])
            return values

        def patched(patch: Patch, wanted: range) -> np.ndarray:
            shift = patch.rows.start - patch.first_row
            return patch.lora.apply(lambda own: stored(_shifted(own, shift)), _shifted(wanted, -shift))

        parts, position = [], rows.start
        for patch in sorted(self.patches.get(name, ()), key=lambda patch: patch.rows.start):
            if both := range(max(rows.start, patch.rows.start), min(rows.stop, patch.rows.stop)):
                if position < both.start:
                    parts.append(stored(range(position, both.start)))
                parts.append(patched(patch, both))
                position = both.stop
        if position < rows.stop:
            parts.append(stored(range(position, rows.stop)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _stored_name(self, name: str, layout: Layout) -> str:
        """Returns the base's name for a parameter, or the name itself if the base has none."""
        parameter = layout.conversions.without_prefix(name)
        if parameter == HEAD and (layout.head in self.tensors or not layout.find(HEAD)):
            return layout.head
        loaded = layout.conversions.load(name)
        parts = layout.find(parameter) or layout.find(loaded.parameter)
        for stored, place in parts.items():
            is_plain = place.form is Form.PLAIN and (loaded.form is Form.PLAIN or place.parameter == parameter)
            if (is_plain and (name not in parts or stored == name)) or (place == loaded and place.form is Form.EXPERT):
                return stored
        if parts:
            cause = f"{self.name} changes {name}, which its base stores in another form, as {min(parts)}."
            raise InputError(cause, MERGE_WITH_PEFT)
        short = name.partition(".")[2]  # a type that transformers does not know may have any prefix
        return short if short in self.tensors else name

    def _keeps_ties(self, key: str | None) -> bool:
        """Whether what is tied to a changed matrix follows it. `key` is that of the whole matrix, if there is one."""
        is_loaded_in_place = key is not None and WRAPPED not in key and not self.settings.saves_module_of(key)
        return is_loaded_in_place or self.settings.is_on("ensure_weight_tying")

    def _untie(self, layout: Layout, embedding: str, saved: dict[str, str], changed: set[str]) -> None:
        """Separates a tied head from the embedding if the adapter changes either: PEFT trains only the one named."""
        head = layout.head
        if head not in changed and (embedding not in changed or self._keeps_ties(saved.get(embedding))):
            return
        if head not in self.tensors:
            if not may_be_tied(layout.config):
                return
            resized = f"{WRAPPED}." in saved.get(embedding, "")
            weights, key = self.origins[head] = (self.adapter, saved[embedding]) if resized else (self.base, embedding)
            self.tensors[head] = replace(self.tensors[embedding], name=head, shape=weights.tensors[key].shape)
        self.unties_head = True

    def _replace(self, name: str, key: str) -> None:
        old, new = self.tensors[name], self.adapter.tensors[key]
        if not shapes_agree(name, old.shape, new.shape) or not is_float(old.dtype):
            found = f"{key} is {new.dtype} {list(new.shape)}, and the base's {old.dtype} {list(old.shape)}"
            raise InputError(f"{self.name}: {found}.", _CHECK_THE_BASE)
        self.tensors[name], self.origins[name] = replace(old, shape=new.shape), (self.adapter, key)

    def _replace_tokens(self, name: str, key: str, ids: list[int]) -> None:
        matrix, rows = self.tensors.get(name), self.adapter.tensors[key]
        if not matrix or rows.shape != (len(ids), *matrix.shape[1:]) or not all(0 <= i < matrix.shape[0] for i in ids):
            raise InputError(f"{self.name}: the tokens in {key} do not fit the base's {name}.", _CHECK_THE_BASE)
        self.tokens[name] = key, np.array(ids, int)

    def _put_tokens(self, values: np.ndarray, rows: range, key: str, ids: np.ndarray) -> None:
        [held] = np.nonzero((ids >= rows.start) & (ids < rows.stop))
        if len(held):
            values[ids[held] - rows.start] = float_rows(self.adapter, key, range(held[0], held[-1] + 1))[held - held[0]]

    def _keep_tied(self, layout: Layout, embedding: str) -> None:
        """Gives a stored copy of a tied embedding the same replacements."""
        is_replaced = embedding in self.tokens or embedding in self.origins
        if is_replaced and layout.head not in self.tokens and is_tied(layout.config, self.base):
            if embedding in self.origins:
                self._replace(layout.head, self.origins[embedding][1])
            if embedding in self.tokens:
                self.tokens[layout.head] = self.tokens[embedding]

    def _is_resized(self, name: str) -> bool:
        return name in self.base.tensors and self.tensors[name].shape != self.base.tensors[name].shape

    def _resize_vocabulary(self, embedding: str, head: str) -> None:
        size = self.vocab_size = self.tensors[embedding].shape[0]
        if head in self.tensors and self.tensors[head].shape[0] != size:
            cause = f"{self.name} has {size} embeddings, but its head has {self.tensors[head].shape[0]}."
            raise InputError(cause, "Save the adapter with both, as in modules_to_save=['embed_tokens', 'lm_head'].")

    def _patch(self, name: str, patch: Patch) -> None:
        if any(other.rows.start in patch.rows or patch.rows.start in other.rows for other in self.patches[name]):
            raise InputError(f"{self.name} has two LoRAs for {name}.", MERGE_WITH_PEFT)
        self.patches[name].append(patch)

    def _module_lora(self, module: str, factors: Factors, tensor: Tensor) -> Lora:
        """Checks the LoRA of a linear, convolutional or embedding layer against the layer's weight."""
        kind = "embedding_" if "embedding_A" in factors else ""
        target = f"{module}.weight" if self.settings.targets_parameter(f"{module}.weight") else module
        a, b = self._checked_factors(target, factors, kind)
        flipped = (*a.shape[1:], b.shape[0]) == tensor.shape
        transposed = bool(kind) or (self.settings.is_on("fan_in_fan_out") and flipped)
        magnitude = factors.get("magnitude_vector")
        fits = flipped if transposed else (b.shape[0], *a.shape[1:]) == tensor.shape
        if not fits or not is_float(tensor.dtype) or (magnitude and magnitude.size != b.shape[0]):
            raise self._misfit(factors, tensor)
        scale = self.settings.scale(target)
        return Lora(self.adapter, a.name, b.name, magnitude.name if magnitude else None, scale, transposed)

    def _add_expert_loras(self, loras: dict[str, Factors], layout: Layout) -> set[str]:
        """Adds the LoRAs that involve fused experts, in the adapter or in the base. Returns their modules."""
        by_module: dict[str, list[str]] = defaultdict(list)
        for module in sorted(loras, key=len, reverse=True):  # the innermost wrapper first
            by_module[module.replace(WRAPPED, "")].append(module)
        added = set()
        for module, wrappers in by_module.items():
            if parameters := self._fused_parameters(module, layout):
                self._add_fused_loras(parameters, [loras[wrapper] for wrapper in wrappers], layout)
                added.update(wrappers)
            elif self._add_to_one_expert(module, loras[wrappers[0]], layout):
                added.add(wrappers[0])
        return added

    def _fused_parameters(self, module: str, layout: Layout) -> dict[str, Parts]:
        """Returns a module's targeted parameters with an axis of experts, in the order in which peft wraps them."""
        targets = self.settings.values.get("target_parameters") or ()
        names = {f"{module}.{str(target).rpartition('.')[2]}" for target in targets}
        found = {}
        for name in sorted(filter(self.settings.targets_parameter, names), key=wrapping_order):
            parts = layout.find(layout.conversions.without_prefix(name))
            if parts and len(_fused_shape(parts, layout)) == 3:
                found[name] = parts
        return found

    def _add_fused_loras(self, parameters: dict[str, Parts], loras: list[Factors], layout: Layout) -> None:
        """Adds the LoRAs of one module's fused parameters. The adapter does not say which is for which."""
        shapes = [_fused_shape(parts, layout) for parts in parameters.values()]
        for order in (loras, loras[::-1]):
            ways = [_orientations(factors, shape) for factors, shape in zip(order, shapes, strict=False)]
            if len(loras) == len(shapes) and (transposed := set.intersection(*ways)):
                break
        else:
            raise self._misfit(loras[0], Tensor(next(iter(parameters)), "", shapes[0]))
        if len(transposed) > 1:  # versions of peft, and types of model, differ in which axis is the input
            cause = (
                f"{self.name}: the matrices of {min(parameters)} are square, so graft cannot tell how to add to them."
            )
            raise InputError(cause, MERGE_WITH_PEFT)
        for (target, parts), factors, (num_experts, height, _) in zip(parameters.items(), order, shapes, strict=True):
            a, b = self._checked_factors(target, factors, num_experts=num_experts)
            lora = Lora(self.adapter, a.name, b.name, None, self.settings.scale(target), min(transposed))
            for name, place in parts.items():
                if place.form is Form.OTHER or not is_float(self.tensors[name].dtype):
                    cause = f"{self.name} changes {target}, which its base stores in another form, as {name}."
                    raise InputError(cause, MERGE_WITH_PEFT)
                if place.expert is not None:
                    rows = range(height // place.num_pieces)
                    own = replace(lora, expert=place.expert, num_experts=num_experts)
                    self._patch(name, Patch(rows, own, place.piece * len(rows)))
                    continue
                self.fused.add(name)
                for expert in range(num_experts):
                    own = replace(lora, expert=expert, num_experts=num_experts)
                    self._patch(name, Patch(_shifted(range(height), expert * height), own))

    def _add_to_one_expert(self, module: str, factors: Factors, layout: Layout) -> bool:
        """Adds a LoRA of one expert's matrix, as transformers 4 trains it, if the base has its experts fused."""
        place = layout.conversions.load(f"{module}.weight")
        parts = layout.find(place.parameter) if place.form is Form.EXPERT else {}
        name = next((name for name, stored in parts.items() if stored.form is Form.PLAIN), None)
        if not name or place.expert is None:
            return False
        fused = self.tensors[name]
        if len(fused.shape) != 3 or place.expert >= fused.shape[0]:
            raise self._misfit(factors, fused)
        height = fused.shape[1] // place.num_pieces
        lora = self._module_lora(module, factors, replace(fused, shape=(height, fused.shape[2])))
        self.fused.add(name)
        self._patch(name, Patch(_shifted(range(height), place.expert * fused.shape[1] + place.piece * height), lora))
        return True

    def _checked_factors(
        self, target: str, factors: Factors, kind: str = "", num_experts: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Returns A and B, if the LoRA has the tensors and the rank that the settings call for."""
        expected = {f"{kind}A", f"{kind}B"}
        if self.settings.is_on("use_dora"):
            expected.add("magnitude_vector")
        if factors.keys() != expected:
            cause = f"{self.name}: {target} has {_listed(factors)}, but its settings call for {_listed(expected)}."
            raise InputError(cause, "Download or copy the adapter again.")
        a, b, rank = factors[f"{kind}A"], factors[f"{kind}B"], self.settings.rank(target)
        if not rank or a.shape[:1] != (rank * num_experts,) or b.row_size != rank * num_experts or not b.shape:
            cause = f"{self.name}: {target} should have rank {rank}, but A is {list(a.shape)} and B is {list(b.shape)}."
            raise InputError(cause, "Use the adapter_config.json that was saved with these weights.")
        return a, b

    def _misfit(self, factors: Factors, tensor: Tensor) -> InputError:
        shapes = " and ".join(f"{kind} {list(factor.shape)}" for kind, factor in sorted(factors.items()))
        return InputError(f"{self.name}: {shapes} do not fit {tensor.name} {list(tensor.shape)}.", _CHECK_THE_BASE)


def wrapping_order(parameter: str) -> tuple[bool, str]:
    """Sorts a module's fused parameters as it declares them. peft wraps it in that order."""
    return "down" in parameter, parameter


def _sort_tensors(adapter: Checkpoint) -> tuple[dict[str, str], dict[str, Factors]]:
    """Returns the keys of the parameters that the adapter holds whole, and each module's LoRA."""
    whole = {}
    loras: dict[str, Factors] = defaultdict(dict)
    for key, tensor in adapter.tensors.items():
        name = key.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(name):
            loras[match[1]][match[2]] = tensor
        elif ".original_module." not in key:  # the frozen copy beside one of `modules_to_save`
            whole[re.sub(r"\.(base_layer|modules_to_save)(?=\.)", "", name)] = key
    return whole, loras


def _fused_shape(parts: Parts, layout: Layout) -> tuple[int, ...]:
    """Returns the shape of a parameter's tensor, or the one that its experts' tensors have when fused."""
    name, place = next(iter(parts.items()))
    shape = layout.tensors[name].shape
    if place.form is not Form.EXPERT or not shape:
        return shape
    return (len(parts) // place.num_pieces, shape[0] * place.num_pieces, *shape[1:])


def _orientations(factors: Factors, shape: tuple[int, ...]) -> set[bool]:
    """Returns the values of `Lora.transposed` with which the factors fit each expert's matrix."""
    if not factors.keys() >= {"A", "B"}:
        return set()
    product = (*factors["B"].shape[:1], *factors["A"].shape[1:])
    return {transposed for transposed, fitted in ((False, product), (True, product[::-1])) if fitted == shape[1:]}


def _shifted(rows: range, shift: int) -> range:
    return range(rows.start + shift, rows.stop + shift)


def _listed(kinds: Iterable[str]) -> str:
    return ", ".join(f"lora_{kind}" for kind in sorted(kinds))
