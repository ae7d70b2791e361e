"""`.graft/merge.json`: which tensors are safely written, and what was learned from them."""

from dataclasses import asdict

import numpy as np
from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import Json, is_file, read_json, write_json
from graft.merge.engine.health import BadTensor
from graft.merge.engine.tensors import TensorResult

FORMAT = 1


class MergeState:
    def __init__(self, folder: UPath, donors: int) -> None:
        self.path = folder / "merge.json"
        saved: Json = read_json(self.path) if is_file(self.path) else {"format": FORMAT}
        if saved.get("format") != FORMAT:
            raise InputError(f"{self.path} has format {saved.get('format')}, not {FORMAT}.", "Upgrade graft.")
        self.done: set[str] = set(saved.get("done", []))
        self.skipped = [BadTensor(**finding) for finding in saved.get("skipped", [])]
        self._sums = np.array(saved.get("sums", np.zeros((2, donors, donors))))

    def clear(self) -> None:
        self.done, self.skipped, self._sums = set(), [], np.zeros_like(self._sums)
        self.record([])

    def record(self, verdicts: list[TensorResult]) -> None:
        for verdict in verdicts:
            if verdict.done:
                self.done.add(verdict.tensor)
                self.skipped += verdict.findings
                if verdict.distances:
                    self._sums[np.ix_([0, 1], verdict.donors, verdict.donors)] += verdict.distances
        self.skipped = sorted(set(self.skipped))
        skipped = [asdict(finding) for finding in self.skipped]
        write_json(
            self.path, {"format": FORMAT, "done": sorted(self.done), "skipped": skipped, "sums": self._sums.tolist()}
        )

    def distances(self) -> np.ndarray:
        """‖x_i - x_k‖ / ‖x‖ over the tensors that two donors both gave; NaN if there were none."""
        apart, size = self._sums
        return np.sqrt(np.divide(apart, size, out=np.full_like(apart, np.nan), where=size > 0))
