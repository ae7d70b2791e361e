"""`.graft/merge.json`: which tensors are safely written, and what was learned from them."""

import numpy as np
from upath import UPath

from graft.core.records import RecordFormat
from graft.merge.engine.health import BadTensor
from graft.merge.engine.tensors import TensorResult

MERGE_RECORD = RecordFormat("merge record")


class MergeState:
    """The progress of a merge, over all its attempts."""

    def __init__(self, folder: UPath, num_models: int) -> None:
        self.path = folder / "merge.json"
        saved = MERGE_RECORD.read(self.path)
        self.done: set[str] = set(saved.get("done", []))
        self.skipped = [BadTensor(each["donor"], each["tensor"], each["problem"]) for each in saved.get("skipped", [])]
        self._sums = np.array(saved.get("sums", np.zeros((2, num_models, num_models))))  # of `squared_distances`

    def clear(self) -> None:
        self.done, self.skipped, self._sums = set(), [], np.zeros_like(self._sums)
        self._save()

    def record(self, results: list[TensorResult]) -> None:
        """Adds the tensors that are done, and saves the state."""
        for result in results:
            if result.done:
                self.done.add(result.tensor)
                self.skipped += result.bad_inputs
                if result.distances:
                    self._sums[np.ix_([0, 1], result.models, result.models)] += result.distances
        self.skipped = sorted(set(self.skipped))
        self._save()

    def distances(self) -> np.ndarray:
        """Returns ‖x_i - x_k‖ / ‖x‖ over the tensors that two models both gave, or NaN if there were none."""
        apart, size = self._sums
        return np.sqrt(np.divide(apart, size, out=np.full_like(apart, np.nan), where=size > 0))

    def _save(self) -> None:
        skipped = [{"donor": bad.model, "tensor": bad.tensor, "problem": bad.problem} for bad in self.skipped]
        MERGE_RECORD.write(self.path, {"done": sorted(self.done), "skipped": skipped, "sums": self._sums.tolist()})
