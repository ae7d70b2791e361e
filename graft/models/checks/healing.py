"""A model's weights with each bad value replaced: by the reference's, or else by zero.

Clamping is no cure. One weight left at the edge of float16 still makes a model repeat itself.
"""

import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graft.core.errors import InputError
from graft.core.progress import progress
from graft.core.storage import Json
from graft.models import tensor_names
from graft.models.checks.scan import can_be_bad, is_bad, judged_weights, place_in, scan, widened
from graft.models.folder import Model
from graft.models.health import ABSURD_RATIO, LEAST_SCALE
from graft.models.tokenizer.compare import clashing_ids, group_tokenizers
from graft.models.writing.copying import THREADS
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint, digest

LISTED = 1000  # changes for each tensor; all are counted


class Reference:
    """A sound relative. Its vocabulary may be smaller, or differ in places."""

    def __init__(self, reference: Model, model: Model) -> None:
        self.weights, tensors = reference.weights, judged_weights(model).tensors.values()
        self.names = {tensor.name: name for tensor in tensors if (name := self._counterpart(tensor))}
        if 2 * len(self.names) < sum(map(can_be_bad, tensors)):
            cause = f"{reference.name} has few of the tensors of {model.name}, by name and shape."
            raise InputError(cause, "Name the model that it was trained or merged from, or leave --reference out.")
        owners = [each for each in (model, reference) if each.owns_folder]
        self.foreign_rows: Collection[int] = clashing_ids(group_tokenizers(owners)).keys()

    def _counterpart(self, tensor: Tensor) -> str | None:
        theirs = self.weights.tensors.get(tensor.name)
        if not theirs and tensor_names.is_head(tensor.name):  # it is tied there
            theirs = next((t for t in self.weights.tensors.values() if tensor_names.is_embedding(t.name)), None)
        if theirs and can_be_bad(theirs) and tensor_names.shapes_agree(tensor.name, theirs.shape, tensor.shape):
            return theirs.name
        return None

    def values(self, tensor: Tensor, places: np.ndarray) -> np.ndarray:
        """At these rising places of the flattened tensor, and NaN where it has none."""
        found = np.full(len(places), np.nan)
        if name := self.names.get(tensor.name):
            held = places[places < self.weights.tensors[name].size]
            if len(held):
                found[: len(held)] = widened(
                    self.weights.read_flat(name, int(held[0]), int(held[-1]) + 1)[held - held[0]]
                )
        if tensor_names.has_token_rows(tensor.name):
            found[np.isin(places // tensor.row_size, list(self.foreign_rows))] = np.nan
        return found


class Healed(Checkpoint):
    """Making it reads every value. `bounds` then has the damaged tensors, each with its largest sound magnitude."""

    def __init__(self, base: Checkpoint, reference: Reference | None) -> None:
        super().__init__([])
        self.base, self.reference = base, reference
        self.files, self.tensors, self.metadata = base.files, base.tensors, base.metadata
        self.fingerprint = digest(base.fingerprint, reference.weights.fingerprint if reference else "")
        self.bounds: dict[str, float] = {}
        tensors = list(filter(can_be_bad, base.tensors.values()))
        with progress("read", sum(t.nbytes for t in tensors), "bytes") as bar, ThreadPoolExecutor(THREADS) as pool:
            for tensor, bound in zip(tensors, pool.map(self._exceeded_bound, tensors), strict=True):
                if bound:
                    self.bounds[tensor.name] = bound
                bar.advance(tensor.nbytes)

    def _exceeded_bound(self, tensor: Tensor) -> float | None:
        own = scan(self.base, tensor.name)
        if own.peak <= ABSURD_RATIO * LEAST_SCALE:
            return None
        name = self.reference and self.reference.names.get(tensor.name)
        bound = own.bound([scan(self.reference.weights, name)] if self.reference and name else [])
        return None if own.is_sound(bound) else bound

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        read = super().read_bytes if name in self.bounds else self.base.read_bytes
        return read(name, start, stop)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        values = self.base.read_flat(name, start, stop, out, ahead=ahead)
        if name in self.bounds:
            places, new, _ = self._repairs(name, start, values)
            values[places - start] = new
        return values

    def _repairs(self, name: str, start: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places of a block's bad values, what they become, and which of those are zero for want of a reference."""
        places = start + np.flatnonzero(is_bad(values, self.bounds[name]))
        theirs = self.reference.values(self.tensors[name], places) if self.reference else np.full(len(places), np.nan)
        with np.errstate(over="ignore", invalid="ignore"):
            new = theirs.astype(values.dtype)
        zeroed = is_bad(new, self.bounds[name])
        new[zeroed] = 0
        return places, new, zeroed

    def report(self, name: str) -> tuple[Json, list[Json]]:
        """A damaged tensor's counts, and its changes."""
        replaced = zeros = 0
        changes: list[Json] = []
        for start, values in self.base.blocks(name):
            places, new, zeroed = self._repairs(name, start, values)
            replaced, zeros = replaced + len(places), zeros + int(zeroed.sum())
            for place, value, is_zero in zip(places[: LISTED - len(changes)], new, zeroed, strict=False):
                old = float(values[place - start])
                change = {"tensor": name, "index": place_in(self.tensors[name], place), "new": float(value)}
                changes.append(
                    change
                    | {"old": old if math.isfinite(old) else str(old), "source": "zero" if is_zero else "reference"}
                )
        return {"tensor": name, "values": self.tensors[name].size, "replaced": replaced, "zeroed": zeros}, changes
