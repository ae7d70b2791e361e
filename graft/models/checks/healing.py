"""Repairs a model's weights: each bad value is replaced by the reference model's, or else by zero.

Clamping does not help: one weight left at the edge of float16 still makes a model repeat itself.
"""

import math
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.progress import progress
from graft.core.storage import Json
from graft.models import tensor_names
from graft.models.checks import index_in, weights_to_check
from graft.models.folder import Model
from graft.models.health import as_float64, is_bad, is_checkable, is_small, scan
from graft.models.tokenizer.compare import clashing_ids, group_tokenizers
from graft.models.writing.copying import THREADS
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

MAX_ZEROED = 0.01  # of a tensor's values. One value may always become zero, unless it is a whole row
LISTED = 1000  # changes for each tensor; all are counted


class Reference:
    """A healthy, related model to take values from. Its vocabulary may be smaller, or differ in places."""

    def __init__(self, reference: Model, model: Model) -> None:
        self.model, self.weights = reference, reference.weights
        tensors = weights_to_check(model).tensors.values()
        self.names = {tensor.name: name for tensor in tensors if (name := self._counterpart(tensor))}
        if 2 * len(self.names) < sum(map(is_checkable, tensors)):
            cause = f"{reference.name} has few of the tensors of {model.name}, by name and shape."
            raise InputError(cause, "Name the model that it was trained or merged from, or leave --reference out.")
        owners = [each for each in (model, reference) if each.owns_folder]
        self.clashing_ids: Collection[int] = clashing_ids(group_tokenizers(owners)).keys()

    def _counterpart(self, tensor: Tensor) -> str | None:
        theirs = self.weights.tensors.get(tensor.name)
        if not theirs and tensor_names.is_head(tensor.name):  # it is tied there
            theirs = next((t for t in self.weights.tensors.values() if tensor_names.is_embedding(t.name)), None)
        if theirs and is_checkable(theirs) and tensor_names.shapes_agree(tensor.name, theirs.shape, tensor.shape):
            return theirs.name
        return None

    def values(self, tensor: Tensor, positions: np.ndarray) -> np.ndarray:
        """Returns its values at these sorted positions of the flattened tensor, and NaN where it has none."""
        found = np.full(len(positions), np.nan)
        if name := self.names.get(tensor.name):
            held = positions[positions < self.weights.tensors[name].size]
            if len(held):
                found[: len(held)] = as_float64(
                    self.weights.read_flat(name, int(held[0]), int(held[-1]) + 1)[held - held[0]]
                )
        if tensor_names.is_indexed_by_token(tensor.name):
            found[np.isin(positions // tensor.row_size, list(self.clashing_ids))] = np.nan
        return found


class Healed(Checkpoint):
    """Weights that are repaired as they are read.

    Creating it reads every value. `bounds` then has the damaged tensors, each with its largest believable magnitude.
    """

    def __init__(self, base: Checkpoint, reference: Reference | None) -> None:
        super().__init__([])
        self.base, self.reference = base, reference
        self.files, self.tensors, self.metadata = base.files, base.tensors, base.metadata
        self.fingerprint = digest(base.fingerprint, reference.weights.fingerprint if reference else "")
        self.bounds: dict[str, float] = {}
        tensors = list(filter(is_checkable, base.tensors.values()))
        with progress("read", sum(t.nbytes for t in tensors), "bytes") as bar, ThreadPoolExecutor(THREADS) as pool:
            for tensor, bound in zip(tensors, pool.map(self._exceeded_bound, tensors), strict=True):
                if bound:
                    self.bounds[tensor.name] = bound
                bar.advance(tensor.nbytes)

    def _exceeded_bound(self, tensor: Tensor) -> float | None:
        """Returns the tensor's bound if a value exceeds it. The reference is read only for a suspect tensor."""
        own, relatives = scan(self.base, tensor.name), []
        if self.reference and tensor.name in self.reference.names and not is_small(own.peak):
            relatives.append(scan(self.reference.weights, self.reference.names[tensor.name]))
        fault = own.fault(relatives)
        return fault.bound if fault else None

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        read = super().read_bytes if name in self.bounds else self.base.read_bytes
        return read(name, start, stop)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        values = self.base.read_flat(name, start, stop, out, ahead=ahead)
        if name in self.bounds:
            positions, new, _ = self._repairs(name, start, values)
            values[positions - start] = new
        return values

    def _repairs(self, name: str, start: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the positions of a block's bad values, their new values, and which of those no reference gave."""
        positions = start + np.flatnonzero(is_bad(values, self.bounds[name]))
        theirs = (
            self.reference.values(self.tensors[name], positions) if self.reference else np.full(len(positions), np.nan)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            new = theirs.astype(values.dtype)
        zeroed = is_bad(new, self.bounds[name])
        new[zeroed] = 0
        return positions, new, zeroed

    def report(self, name: str) -> tuple[Json, list[Json]]:
        """Returns a damaged tensor's counts, and a list of its first changes.

        It refuses a tensor that needs many zeros, or a whole row of them. That would only hide the damage.
        """
        replaced = zeros = 0
        changes: list[Json] = []
        zeros_by_row: Counter[int] = Counter()
        tensor = self.tensors[name]
        row_size = tensor.row_size if len(tensor.shape) > 1 and tensor.row_size > 1 else tensor.size
        for start, values in self.base.blocks(name):
            positions, new, zeroed = self._repairs(name, start, values)
            replaced, zeros = replaced + len(positions), zeros + int(zeroed.sum())
            zeros_by_row.update((positions[zeroed] // row_size).tolist())
            if zeros > max(1, MAX_ZEROED * tensor.size) or row_size in zeros_by_row.values():
                raise self._beyond_repair(name)
            for position, value, is_zero in zip(positions[: LISTED - len(changes)], new, zeroed, strict=False):
                old = float(values[position - start])
                changes.append(
                    {
                        "tensor": name,
                        "index": index_in(tensor, position),
                        "new": float(value),
                        "old": old if math.isfinite(old) else str(old),
                        "source": "zero" if is_zero else "reference",
                    }
                )
        return {"tensor": name, "values": tensor.size, "replaced": replaced, "zeroed": zeros}, changes

    def _beyond_repair(self, name: str) -> InputError:
        cause = f"{name} has too many bad values to replace with zeros"
        if self.reference:
            cause = f"{cause}, and {self.reference.model.name} has no healthy ones for them."
            return InputError(cause, "Give a --reference that has them, such as an earlier checkpoint of this model.")
        return InputError(f"{cause}.", "Give the model that this one was trained or merged from as --reference.")
