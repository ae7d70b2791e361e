"""A training checkpoint whose manifest has been checked. Each array is checked before its values are first used."""

from collections.abc import Iterator
from contextlib import contextmanager

from upath import UPath

from graft.core.errors import InputError, TransientError
from graft.core.progress import progress
from graft.core.storage import Json, read_json
from graft.weights.training import TRAIN_CONFIG
from graft.weights.training.arrays import NOT_DAMAGE, Array, Store, checksum
from graft.weights.training.manifest import Damaged, read_manifest


class SavedState:
    def __init__(self, folder: UPath) -> None:
        self.folder, store = folder, Store(folder)
        self._sound: set[str] = set()
        with self.reading():
            self.manifest = read_manifest(folder)
            self.arrays = {name: store.open(name) for name in self.manifest["arrays"]}
        self.step: int = self.manifest["step"]
        self.settings = read_json(folder / TRAIN_CONFIG)

    def describe(self) -> Json:
        size = sum(4 * array.size for name, array in self.arrays.items() if name.startswith("optimizer:"))
        return {"step": self.step, "optimizer": self.settings["optimizer"]["name"], "optimizer_bytes": size}

    def checked(self, name: str) -> Array:
        if name not in self._sound:
            with self.reading():
                if checksum(self.arrays[name]) != self.manifest["arrays"][name]:
                    raise Damaged(f"{name} fails its checksum")
            self._sound.add(name)
        return self.arrays[name]

    def damage(self) -> list[InputError]:
        faults = []
        with progress("verify", sum(4 * array.size for array in self.arrays.values()), "bytes") as bar:
            for name, array in self.arrays.items():
                try:
                    self.checked(name)
                except InputError as fault:
                    faults.append(fault)
                bar.advance(4 * array.size)
        return faults

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, ValueError) as error:
            reason = " ".join(str(error).split()).partition(" [")[0][:300]
            if NOT_DAMAGE.search(reason):
                mend = "Check the connection and your access, then run the same command again."
                raise TransientError(f"{self.folder} could not be read: {reason}.", mend) from None
            mend = "Use an earlier checkpoint, or copy this one again."
            raise InputError(f"Checkpoint {self.folder} is damaged: {reason}.", mend) from None
