"""Numbers the sources that a run has used, and knows each again by its content, wherever it has moved.

A source keeps its number, and so its place in its order, when the mix changes or another run goes on from this one.
docs/formats.md gives the entries.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.fingerprint import digest
from graft.core.redaction import redact
from graft.core.storage import Json
from graft.trainer.data.held_out import HeldOut, read_hashes
from graft.trainer.data.pins import PUT_BACK, Pin
from graft.trainer.data.sources import DataSource
from graft.trainer.data.whole import WholePin


class RunSources:
    def __init__(self, stored: Json, folder: UPath | None = None, valid_fraction: float = 0) -> None:
        """`stored` is from `to_json`. `folder` has the lists of files, if this run wrote that itself."""
        self.entries: list[Json] = deepcopy(stored.get("data", []))
        self.hashes: dict[str, str] = dict(stored.get("held_out", {}))
        self.folder, self.valid_fraction = folder, valid_fraction
        self.known = len(self.entries)  # later numbers are those of sources that were added since
        self.pins: dict[int, Pin | WholePin] = {}
        self._earlier_paths = [entry.get("path") for entry in self.entries]
        self._listed: dict[str, Pin] = {}

    def numbers(self, sources: Sequence[DataSource], hashes: Callable[[], str]) -> list[int]:
        """Pins the sources of one mix. One that the run has not used is added, with these held-out documents."""
        numbers = self._find(sources)
        with Problems() as problems:
            for place, source in enumerate(sources):
                with problems.checking():
                    if numbers[place] is None:
                        numbers[place] = self._add(source, hashes())
        return [number for number in numbers if number is not None]

    def has_moved(self, old_path: str, source: DataSource) -> bool:
        """Whether a source holds what the run read at another path."""
        with suppress(InputError):
            numbers = (number for number, path in enumerate(self._earlier_paths) if path == old_path)
            return any(self._is_read_alike(number, source) and self._by_content(number, source) for number in numbers)
        return False

    def check_unchanged(self, sources: Sequence[DataSource]) -> None:
        """Refuses files that have changed. Those that are gone have not."""
        with Problems() as problems:
            for number, source in ((number, source) for number in range(self.known) for source in sources):
                if self._is_at(number, source) and (pin := self._stored_pin(number, source)):
                    with problems.checking():
                        pin.found_again(source, allow_gone=True)

    def held_out(self, number: int) -> HeldOut:
        entry = self.entries[number]
        return HeldOut(read_hashes(self.hashes.get(entry.get("held_out", ""), "")), self.valid_fraction)

    def read_whole(self, number: int, pin: WholePin) -> None:
        """Changes a new source to one that an older cache holds."""
        self.entries[number], self.pins[number] = {"reading": self.entries[number]["reading"]}, pin

    def save(self) -> Json:
        """Stores the lists of files, and returns the keys for the job record."""
        assert self.folder
        for number, pin in self.pins.items():
            self.entries[number]["path"] = redact(pin.source.path)
            if isinstance(pin, Pin):
                self.entries[number] |= {"sizes": pin.sizes, "content": pin.content}
                pin.save(self._file(number))
            else:
                self.entries[number]["files"] = pin.files
        return {"data": self.entries, "held_out": self.hashes}

    def to_json(self) -> Json:
        """Returns the saved sources without their paths, for checkpoints, which may be shared."""
        entries = [{key: value for key, value in entry.items() if key != "path"} for entry in self.entries]
        for entry in entries:
            if "files" in entry:
                entry["files"] = [{"size": file["size"], "checksum": file["checksum"]} for file in entry["files"]]
        return {"data": entries, "held_out": self.hashes}

    def _find(self, sources: Sequence[DataSource]) -> list[int | None]:
        numbers: list[int | None] = [None] * len(sources)
        for match in (self._by_path, self._by_content):
            with Problems() as problems:
                for place, source in enumerate(sources):
                    free = (number for number in range(len(self.entries)) if number not in numbers)
                    with problems.checking():
                        if numbers[place] is None:
                            alike = (number for number in free if self._is_read_alike(number, source))
                            numbers[place] = next((number for number in alike if match(number, source)), None)
        return numbers

    def _add(self, source: DataSource, hashes: str) -> int:
        self.pins[len(self.entries)] = self._list(source)
        self.entries.append({"reading": self._reading(source)})
        if hashes:
            self.hashes[digest(hashes)] = hashes
            self.entries[-1]["held_out"] = digest(hashes)
        return len(self.entries) - 1

    def _by_path(self, number: int, source: DataSource) -> bool:
        """Takes a source for the one that the run has read at this path, and refuses it if it has changed."""
        if number in self.pins:
            return self.pins[number].source.path == source.path
        if not self._is_at(number, source):
            return False
        if pin := self._stored_pin(number, source):
            self.pins[number] = pin.found_again(source)
        elif not self._by_content(number, source):
            raise InputError(f"{source.path} has changed since this run started.", PUT_BACK)
        return True

    def _by_content(self, number: int, source: DataSource) -> bool:
        entry = self.entries[number]
        if number in self.pins and self.pins[number].source.path == source.path:
            return True
        if "content" in entry:
            listed = self._list(source)
            if listed.sizes != entry["sizes"] or listed.content != entry["content"]:
                return False
            if isinstance(stored := self._stored_pin(number, source), Pin):
                listed.learn(stored.checksums)
                listed.confirm(stored.checksums)
            self.pins[number] = listed
        elif "files" in entry:
            if [file.size for file in self._list(source).files] != [file["size"] for file in entry["files"]]:
                return False
            if not (whole := WholePin.of(source)).has_content(entry["files"]):
                return False
            self.pins[number] = whole
        elif entry.get("named") in (redact(source.path), f"digest:{digest(redact(source.path))}"):
            self.pins[number] = WholePin.of(source)  # of a checkpoint that records no content
            del entry["named"]
        else:
            return False
        return True

    def _stored_pin(self, number: int, source: DataSource) -> Pin | WholePin | None:
        entry = self.entries[number]
        if "path" not in entry or not self.folder:
            return None
        return WholePin(source, entry["files"]) if "files" in entry else Pin.load(self._file(number), source)

    def _list(self, source: DataSource) -> Pin:
        key = source.model_dump_json(exclude={"weight"})
        if key not in self._listed:
            self._listed[key] = Pin.of(source)
        return self._listed[key]

    def _is_at(self, number: int, source: DataSource) -> bool:
        return self.entries[number].get("path") == redact(source.path) and self._is_read_alike(number, source)

    def _is_read_alike(self, number: int, source: DataSource) -> bool:
        return bool(self.entries[number]["reading"] == self._reading(source))

    def _reading(self, source: DataSource) -> Json:
        return source.reading | ({"valid_fraction": self.valid_fraction} if self.valid_fraction else {})

    def _file(self, number: int) -> UPath:
        assert self.folder
        return self.folder / f"{number}.json.gz"
