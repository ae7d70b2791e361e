"""The output folder of a command that reads models and texts. It knows them by their content, not by their paths."""

import os
import stat
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Self

from upath import UPath

from graft.core.config import RefKind, map_refs
from graft.core.corpus import find_files
from graft.core.errors import InputError
from graft.core.fingerprint import Change, Fingerprint, combine, compare, fingerprint_files, require_unchanged
from graft.core.output import Output, changed_values
from graft.core.privacy import ANYONE, allowed_mode, restrict
from graft.core.progress import filtered, note
from graft.core.records import RecordFormat
from graft.core.redaction import redact
from graft.core.storage import Json, is_local
from graft.models.fingerprint import fingerprint_reference

INPUTS = RecordFormat("record of a job's inputs")
KINDS: tuple[RefKind, ...] = ("model", "text")


class ModelOutput(Output):
    """An `Output` that records the content of each `ModelRef` and `TextRef` in its config, whenever work starts.

    So a setting may name the same input by another path. The folder is also kept as private as those inputs are.
    """

    mode_mask = ANYONE  # the permissions that files made from the inputs may have. It is known once claimed

    @contextmanager
    def claim(self) -> Iterator[Self]:
        with super().claim():
            if not self.result:
                self._record_inputs()
            try:
                yield self
            finally:
                self.keep_private(self.path)  # the folder has guarded its files so far, but they may be moved out

    def reopen(self) -> None:
        was_finished = bool(self.result)
        super().reopen()
        if was_finished:
            self._record_inputs()

    def keep_private(self, path: UPath) -> None:
        """Makes a file, or a folder with all in it, as private as the inputs. It is for what leaves the output."""
        restrict(path, self.mode_mask)

    def check_inputs(self, kinds: Collection[RefKind] = KINDS) -> None:
        """Refuses inputs outside the `safe` keys that have changed since the work was done. Call `check` first.

        One that is gone has not changed.
        """
        stored, changes = self._stored(), {}
        for key, (kind, reference) in self._references(self.safe).items():
            if kind in kinds and key in stored and reference not in changes:
                now = _fingerprint(kind, reference, stored[key])
                changes[reference] = Change.SAME if _is_gone(now, stored[key]) else compare(stored[key], now)
        require_unchanged(changes, self.path)

    def input_files(self) -> list[str]:
        """Lists the files that the work was done from."""
        return [file["path"] for each in self._stored().values() for file in each["files"].values() if file["path"]]

    def _is_same_input(self, key: str, old: Any) -> bool:
        references = self._references()
        if key not in references or not isinstance(old, str):
            return False
        kind, reference = references[key]
        stored = self._stored().get(key)
        now = _fingerprint(kind, reference, stored)
        if stored is None:  # a job of graft 0.1.0, whose command has its own, rougher check of the content
            earlier = _fingerprint(kind, old, None)
            if _is_gone(earlier, now.to_json()):
                return os.path.isabs(old) and os.path.basename(old) == os.path.basename(reference)
            stored = earlier.to_json()
        change = compare(stored, now)
        if change.touch_commands:
            require_unchanged({reference: change}, self.path)
        return change is Change.SAME

    def _references(self, skip: Collection[str] = ()) -> dict[str, tuple[RefKind, str]]:
        """Returns the config's models and texts by their dotted keys, except for those under the keys in `skip`."""
        found: dict[str, tuple[RefKind, str]] = {}
        if self.config is not None:
            for kind in KINDS:
                marked = map_refs(self.config, kind, lambda reference: f"<{reference}>")
                dumps = (config.model_dump(mode="json") for config in (self.config, marked))
                found |= {key: (kind, value) for key, value, _ in changed_values(next(dumps), next(dumps), skip)}
        return found

    def _other_inputs(self) -> dict[str, Fingerprint]:
        """Returns the texts whose content a command checks by itself, for the folder to be as private as they are."""
        return {}

    def _stored(self) -> Json:
        return INPUTS.read(self.private / "fingerprints.json").get("inputs", {}) if self.record else {}

    def _record_inputs(self) -> None:
        stored, inputs = self._stored(), {}
        references = self._references()
        earlier = {each: stored.get(key) for key, each in references.items()}
        with filtered(lambda event: False), ThreadPoolExecutor(8) as pool:
            found = dict(
                zip(earlier, pool.map(lambda each: _read(each[0], each[1], earlier[each]), earlier), strict=True)
            )
        for key, each in references.items():
            inputs[key] = stored[key] if key in stored and _is_gone(found[each], stored[key]) else found[each].to_json()
        for reference, fingerprint in sorted(self._other_inputs().items()):
            found["text", reference], inputs[f"file:{redact(reference)}"] = fingerprint, fingerprint.to_json()
        record = INPUTS.read(self.private / "fingerprints.json")
        mask = self._restrict_to(found, record.get("mode_mask", ANYONE))
        if inputs != stored or mask != record.get("mode_mask"):
            INPUTS.write(self.private / "fingerprints.json", {"inputs": inputs, "mode_mask": mask})

    def _restrict_to(self, inputs: Mapping[tuple[RefKind, str], Fingerprint], applied: int) -> int:
        """Makes the folder as private as the inputs, unless its owner has opened it since the mask `applied` was."""
        mask, private = applied, []
        for (_, reference), fingerprint in inputs.items():
            allowed = allowed_mode((file.path for file in fingerprint.files.values()), self.path)
            mask &= allowed
            if allowed != ANYONE:
                private.append(reference)
        is_open = mask != ANYONE and is_local(self.path) and bool(stat.S_IMODE(self.path.stat().st_mode) & ~mask)
        self.mode_mask = ANYONE if is_open and mask == applied else mask
        if is_open and mask != applied:
            note(f"Others may not read {private[0]}, so {self.path} is closed to them too. `chmod -R` opens it.")
        self.keep_private(self.path)
        return mask


def _fingerprint(kind: RefKind, reference: str, earlier: Json | None) -> Fingerprint:
    with filtered(lambda event: False):  # the command itself gives any warning about the input
        return _read(kind, reference, earlier)


def _read(kind: RefKind, reference: str, earlier: Json | None) -> Fingerprint:
    """Fingerprints an input. A model on the Hub, or what cannot be read, stands for its own name."""
    with suppress(InputError, FileNotFoundError):  # the command says what is wrong
        if kind == "model":
            return fingerprint_reference(reference)
        return combine(fingerprint_files(find_files(reference), earlier=earlier))
    return combine(redact(reference))


def _is_gone(now: Fingerprint, earlier: Json) -> bool:
    """Tells whether some part of the input had files earlier, and is only a name now."""
    return any("/" not in name and name not in earlier["files"] for name in now.files)
