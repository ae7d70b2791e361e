"""Keeps remote tensors on the local disk, for a job that reads a model many times."""

import tempfile
import threading
import weakref

import numpy as np

from graft.core.storage import locate, require_room
from graft.weights.dtypes import BITS, NUMPY
from graft.weights.reader import Checkpoint

FETCH_VALUES = 1 << 25  # enough for several connections at once


class LocalCopy(Checkpoint):
    """Fetches each tensor when it is first read, into a temporary file that ends with the process."""

    def __init__(self, remote: Checkpoint) -> None:
        super().__init__([])
        self.remote, self.tensors = remote, remote.tensors
        self.metadata, self.fingerprint = remote.metadata, remote.fingerprint
        fix = "Set TMPDIR to a larger disk: the model is kept there, so that it is downloaded only once."
        require_room(locate(tempfile.gettempdir()), sum(tensor.nbytes for tensor in self.tensors.values()), fix)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[str, int] = {}
        self._lock = threading.Lock()

    def read_bytes(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor = self.tensors[name]
        if not 0 <= start <= stop <= tensor.size:
            raise IndexError(f"{name} has no values {start} to {stop}")
        data = np.empty((stop - start) * BITS[tensor.dtype] // 8, np.uint8)
        with self._lock:
            if name not in self._offsets:
                self._offsets[name] = self._fetch(name)
            self._file.seek(self._offsets[name] + start * BITS[tensor.dtype] // 8)
            self._file.readinto(data.data)
        return data

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        dtype = self.tensors[name].dtype
        if dtype not in NUMPY:
            return self.remote.read_flat(name, start, stop, out)  # which says why a packed type has no values
        values = self.read_bytes(name, start, stop).view(NUMPY[dtype])
        if out is None:
            return values
        out.view(values.dtype).reshape(values.shape)[:] = values
        return out

    def _fetch(self, name: str) -> int:
        """Appends a tensor to the file, and returns its offset."""
        tensor, offset = self.tensors[name], self._file.seek(0, 2)
        for start in range(0, tensor.size, FETCH_VALUES):
            stop = min(tensor.size, start + FETCH_VALUES)
            if tensor.dtype in NUMPY:  # past the scratch space, which would hold a second copy
                self._file.write(self.remote.read_flat(name, start, stop, ahead=False).view(np.uint8).data)
            else:
                self._file.write(self.remote.read_bytes(name, start, stop).data)
        return offset
