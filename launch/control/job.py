"""A job: a command with its typed configs, and the folder that it writes."""

from dataclasses import dataclass
from typing import Any

from upath import UPath

from graft.core.config import canonical_settings
from graft.core.output import writable
from graft.core.storage import Json, locate
from graft.launch.clusters import backend_from
from graft.launch.control.job_state import JobRecord, short_hash
from graft.pipeline.commands import Command, command_from_json


@dataclass(frozen=True)
class Job:
    command: Command
    out: str
    hosts: int | None = None

    @property
    def path(self) -> UPath:
        return writable(locate(self.out))

    def to_record(self, **launch: Any) -> JobRecord:
        """Returns the stored form. `launch` gives the record's other fields."""
        stored = _store_command(self.command.to_json())
        return JobRecord(out=str(self.path), hosts=self.hosts, **stored, **launch)

    @classmethod
    def from_record(cls, record: JobRecord) -> "Job":
        return cls(command_from_json(_load_command(record)), record.out, record.hosts)

    def digest(self, cluster_settings: Json | None) -> str:
        """Hashes what the user asked for. Keys at their default are left out, so adding one changes no digest."""
        record = self.to_record()
        stages = [[name, *body] for name, body in record.settings.items()]
        configs = [canonical_settings(config) for config in self.command.configs]
        cluster = None
        if cluster_settings:
            backend = backend_from(cluster_settings, "the cluster file")
            cluster = [cluster_settings["backend"], canonical_settings(backend)]
        return short_hash([record.command, stages, configs, record.options, self.hosts, cluster])


def _store_command(command: Json) -> Json:
    """Turns `Command.to_json()` into fields of a `JobRecord`, which holds every command as a recipe's stages."""
    if command["name"] == "train":
        stages = {"train": {"train": command["config"]}}
        return {"command": "train", "settings": stages, "options": {"profile": command["profile"]}}
    if command["name"] == "merge":
        stages = {str(index): {"merge": merge} for index, merge in enumerate(command["merges"])}
        return {"command": "merge", "settings": stages, "options": {"intermediates": command["intermediates"]}}
    return {
        "command": "run",
        "settings": command["stages"],
        "options": {"name": command["recipe"]},
        "finish_ids": command["finish_ids"],
        "last_on_cluster": command["last_on_cluster"],
    }


def _load_command(record: JobRecord) -> Json:
    if record.command == "train":
        config = record.settings["train"]["train"]
        return {"name": "train", "config": config, "profile": record.options.get("profile", False)}
    if record.command == "merge":
        merges = [stage["merge"] for stage in record.settings.values()]
        return {"name": "merge", "merges": merges, "intermediates": record.options.get("intermediates")}
    return {
        "name": "run",
        "recipe": record.options["name"],
        "stages": record.settings,
        "finish_ids": record.finish_ids,
        "last_on_cluster": record.last_on_cluster,
    }
