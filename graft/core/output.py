"""An output folder and its record, `.graft/job.json`, which lets the same command resume where it stopped."""

import json
import os
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError
from upath import UPath

from graft import __version__
from graft.core.errors import InputError
from graft.core.lease import hold
from graft.core.records import RecordFormat
from graft.core.redaction import redact_json
from graft.core.storage import PRIVATE as PRIVATE
from graft.core.storage import (
    Json,
    Location,
    bucket_exists,
    is_bucket,
    is_file,
    is_local,
    list_names,
    locate,
    refuse_link,
)

ALL_KEYS = ("",)  # as `safe`, it lets any setting change
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_SIGNS_OF_A_JOB = {"metrics.jsonl", "graft_vocabulary.json", "mergekit_config.yml"}

T = TypeVar("T")
_claim_listeners: list[Callable[[UPath], None]] = []


def _job_from_version_1(record: Json) -> Json:
    """Version 2 states its `folder`, and remembers inputs as fingerprints. `fingerprint.compare` checks digests too."""
    model = record.get("result", {}).get("model", "")
    is_inside = record.get("command") == "train" or model.endswith((".gguf", ".safetensors"))
    return {"remembered": {}, "folder": os.path.dirname(model) if is_inside else model} | record


def _job_from_version_2(record: Json) -> Json:
    """Version 3 remembers each source of a training run with its settings, since those may be amended."""
    remembered = record.get("remembered", {})
    if record.get("command") != "train" or "data" not in remembered:
        return record
    sources = zip(record["settings"]["data"], remembered["data"], strict=False)
    data = [{"reading": reading_before_formats(source), "path": source["path"]} | pin for source, pin in sources]
    return record | {"remembered": remembered | {"data": data}}


def reading_before_formats(source: Json) -> Json:
    """Returns the keys of a stored source that decided its tokens, when every source was text."""
    defaults = {"text_field": "text", "min_document_tokens": 0}
    return {key: source[key] for key, default in defaults.items() if source.get(key, default) != default}


JOB_RECORD = RecordFormat("job record", version=3, migrations={1: _job_from_version_1, 2: _job_from_version_2})
MOVE_FILE, MOVE_RECORD = "move.json", RecordFormat("record of a move")


class Output:
    """The folder that one command writes, with the settings that it was started with.

    `config` is None for a job without settings. `safe` names the dotted keys that may change between attempts.
    A new folder must be empty, except for the names in `adopts`.
    """

    def __init__(
        self,
        location: Location,
        command: str,
        config: BaseModel | None = None,
        safe: Collection[str] = (),
        adopts: Collection[str] = (),
    ) -> None:
        self.path = locate(location)
        self.private = self.path / PRIVATE
        self.command, self.safe, self.adopts = command, safe, adopts
        self.config = config
        self.settings: Json = {} if config is None else redact_json(config.model_dump(mode="json"))
        self.record: Json = {}
        self._confirm: Callable[[], None] | None = None

    def check(self) -> None:
        """Reads the record, and refuses a folder that holds other people's files or another job. Writes nothing."""
        refuse_link(self.private)
        self.record = read_record(writable(self.path))
        if not self.record:
            refuse_unfinished_move(self.path)
            check_unused(self.path, self.adopts)
            return
        if self.record["command"] != self.command:
            cause = f"{self.path} is the output of `graft {self.record['command']}`."
            raise InputError(cause, "Choose another folder.")
        if changes := self.changes(self.safe):
            cause = f"{self.path} was started with other settings:\n    " + "\n    ".join(changes)
            raise InputError(cause, self._changed_settings_fix())

    def changes(self, safe: Collection[str] = ()) -> list[str]:
        """Lists the settings outside `safe` that differ from those of the record, as of the last `check`."""
        stored = self.record["settings"] if self.config is None else _as_typed(self.record["settings"], self.config)
        changed = changed_values(stored, self.settings, safe)
        return [_describe(key, old, new) for key, old, new in changed if not self._is_same_input(key, old)]

    @contextmanager
    def claim(self) -> Iterator[Self]:
        """Checks the folder and holds it for this attempt."""
        self.check()
        with hold(self.private) as self._confirm:
            self.check()
            self.record = JOB_RECORD.versioned({"remembered": {}, **self.record, "graft": __version__})
            self.record |= {"command": self.command, "settings": self.settings, "folder": str(self.path)}
            self.record["attempt"] = self.record.get("attempt", 0) + 1
            self._save()
            for listener in _claim_listeners:
                listener(self.path)
            yield self

    @property
    def result(self) -> Json | None:
        """What the finished job returned; None until then."""
        return self.record.get("result")

    @property
    def remembered(self) -> Json:
        """What earlier attempts remembered, as of the last `check` or `claim`."""
        return self.record.get("remembered", {})

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """Returns the JSON value that an earlier attempt stored, such as a Hub commit, or computes and stores it."""
        if key not in self.remembered:
            self.replace(key, compute())
        return self.remembered[key]

    def replace(self, key: str, value: Any) -> None:
        """Stores a JSON value for later attempts, in place of any earlier one."""
        value = json.loads(json.dumps(value))
        if key not in self.remembered or self.remembered[key] != value:
            self.record["remembered"][key] = value
            self._save()

    def forget(self) -> None:
        """Drops what was remembered. Only for a job that has done no work that depends on it."""
        self.record["remembered"] = {}

    def reopen(self) -> None:
        """Marks a finished job as unfinished, before more work changes its files."""
        self.record.pop("result", None)
        self.record.pop("finish_id", None)
        self._save()

    def finish(self, result: Json) -> Json:
        """Marks the job as finished, and stores and returns its result."""
        self.record |= {"result": result, "finish_id": uuid.uuid4().hex}
        self._save()
        return result

    def _changed_settings_fix(self) -> str:
        return "Undo the change to resume. To start again, choose another folder or delete this one."

    def _is_same_input(self, key: str, old: Any) -> bool:
        """Tells whether the setting names, by another path, the input that its `old` value named."""
        return False

    def _save(self) -> None:
        if self._confirm:
            self._confirm()
        JOB_RECORD.write(self.private / "job.json", redact_json(self.record))


@contextmanager
def on_claim(listener: Callable[[UPath], None]) -> Iterator[None]:
    """Tells `listener` of each folder that this process claims, and may therefore write to."""
    _claim_listeners.append(listener)
    try:
        yield
    finally:
        _claim_listeners.remove(listener)


def writable(path: UPath) -> UPath:
    """Returns `path` if it is on a disk or in a bucket, and else refuses it."""
    if not is_local(path) and not is_bucket(path):
        raise InputError(f"graft cannot write to {path}.", "Choose a folder, gs://BUCKET/ or s3://BUCKET/.")
    return path


def read_record(folder: UPath) -> Json:
    """Returns the folder's job record, or {} if graft has not started there."""
    path = folder / PRIVATE / "job.json"
    record = JOB_RECORD.read(path)
    if record and not (isinstance(record.get("command"), str) and isinstance(record.get("settings"), dict)):
        raise InputError(f"{path} is damaged.", "Choose another folder, or delete this one.")
    if record.get("folder") and record.get("result"):  # it may have been moved since
        record["result"] = {key: _rebased(value, record["folder"], folder) for key, value in record["result"].items()}
        record["folder"] = str(folder)
    return record


def is_being_moved(folder: UPath) -> bool:
    """Tells whether `graft move` has yet to finish filling the folder. The job record is the last file it copies."""
    move = MOVE_RECORD.read(folder / PRIVATE / MOVE_FILE)
    return bool(move) and not move["complete"] and not read_record(folder)


def refuse_unfinished_move(folder: UPath) -> None:
    if is_being_moved(folder):
        source = MOVE_RECORD.read(folder / PRIVATE / MOVE_FILE)["source"]
        raise InputError(f"The move to {folder} is not finished.", f"Run `graft move {source} {folder}` again.")


def _rebased(value: Any, old: str, folder: UPath) -> Any:
    is_inside = isinstance(value, str) and (value == old or value.startswith((old + "/", old + os.sep)))
    return str(folder) + value.removeprefix(old) if is_inside else value


def changed_settings(stored: Json, config: BaseModel, safe: Collection[str] = ()) -> list[str]:
    """Compares stored settings with a config as typed values, and lists the changes outside the `safe` keys.

    A key that was added since, and has its default value, is no change. Nor is another spelling of the same value.
    """
    return list(differences(_as_typed(stored, config), redact_json(config.model_dump(mode="json")), safe))


def differences(old: Any, new: Any, safe: Collection[str] = ()) -> Iterator[str]:
    """Yields a line for each difference between two JSON values, such as `data.0.weight: 0.75 -> 0.5`."""
    return (_describe(*change) for change in changed_values(old, new, safe))


def changed_values(old: Any, new: Any, safe: Collection[str] = (), key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted key, the old value and the new value of each difference between two JSON values."""
    if old == new or key in safe:
        return
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from changed_values(old.get(name), new.get(name), safe, f"{key}.{name}" if key else str(name))
    else:
        yield key, old, new


def _describe(key: str, old: Any, new: Any) -> str:
    return f"{key}: {json.dumps(old, ensure_ascii=False)} -> {json.dumps(new, ensure_ascii=False)}"


def _as_typed(stored: Json, config: BaseModel) -> Json:
    """Spells stored settings as the config's class does, with the defaults of keys that were added since."""
    with suppress(ValidationError):  # as when a newer graft stored a key that this one lacks, which then shows
        stored = type(config).model_validate(stored).model_dump(mode="json")
    return redact_json(stored)


def check_unused(folder: UPath, adopts: Collection[str] = ()) -> None:
    """Refuses a folder that cannot be made, or that holds any name but those in `adopts`."""
    if is_file(folder):
        raise InputError(f"{folder} is a file that graft did not write.", "Choose a new or empty folder.")
    if names := list_names(folder) - _CLUTTER - {PRIVATE, *adopts}:
        if names & _SIGNS_OF_A_JOB or any(name.endswith(".partial") for name in names):
            raise InputError(
                f"{folder} holds a job's files, but not the hidden {PRIVATE}/job.json that graft resumes from.",
                f"If it is a copy, copy the {PRIVATE} folder too: `*` leaves it out. Or choose a new or empty folder.",
            )
        raise InputError(f"{folder} holds files that graft did not write.", "Choose a new or empty folder.")
    if is_bucket(folder):
        if not bucket_exists(folder):
            raise InputError(f"The bucket {folder.drive} does not exist.", "Check its name, or create it.")
    elif (nearest := next((path for path in (folder, *folder.parents) if path.exists()), None)) is None:
        raise InputError(f"{folder} cannot be written: there is no {folder.anchor}.", "Choose another drive.")
    elif nearest.is_file():
        raise InputError(f"{folder} cannot be written: {nearest} is a file.", "Choose another folder.")
