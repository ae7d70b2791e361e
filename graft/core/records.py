"""Versioned JSON records. Each states its version under the key `format`, and is migrated as it is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import Json, is_file, read_json, write_json

Migration = Callable[[Json], Json]


@dataclass(frozen=True)
class RecordFormat:
    """One kind of stored record. `migrations[n]` turns a record of version n into one of version n + 1.

    JOURNAL = RecordFormat("merge journal", version=2, migrations={1: _rename_done})
    """

    name: str  # for messages
    version: int = 1
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if set(self.migrations) != set(range(1, self.version)):
            raise ValueError(f"the {self.name} needs one migration from each version before {self.version}")

    def read(self, path: UPath) -> Json:
        """Returns the record in the current version, or {} if there is no such file. The file is not changed."""
        return self.migrate(read_json(path), path) if is_file(path) else {}

    def write(self, path: UPath, record: Json) -> None:
        """Writes the record atomically, marked with the current version."""
        write_json(path, self.versioned(record))

    def migrate(self, record: Json, source: object) -> Json:
        """Brings a parsed record to the current version. `source` names it in errors."""
        version = record.get("format")
        if type(version) is not int or version < 1:
            cause = f"{source} is damaged: a {self.name} must state its `format`."
            raise InputError(cause, "Restore it from a copy, or start again in another folder.")
        if version > self.version:
            cause = f"{source} has format {version}, and this graft reads a {self.name} up to format {self.version}."
            raise InputError(cause, "Upgrade graft.")
        for older in range(version, self.version):
            record = self.migrations[older](record)
        return self.versioned(record)

    def versioned(self, record: Json) -> Json:
        """Returns the record with the current version as its first key."""
        return {"format": self.version} | {key: value for key, value in record.items() if key != "format"}
