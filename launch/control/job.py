"""A job: a command with its typed configs, and the folder that it writes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from upath import UPath

from graft.core.config import canonical_settings
from graft.core.errors import InputError
from graft.core.output import writable
from graft.core.redaction import redact_json
from graft.core.storage import Json, locate
from graft.launch.clusters import backend_from
from graft.launch.control.job_state import JobRecord, short_hash
from graft.launch.environment import hide_secrets, restore_secrets
from graft.pipeline.commands import Command, RunCommand, TrainCommand, command_from_json

if TYPE_CHECKING:
    from graft.trainer.config import TrainConfig


@dataclass(frozen=True)
class Job:
    command: Command
    out: str
    hosts: int | None = None

    @property
    def path(self) -> UPath:
        return writable(locate(self.out))

    def training_runs(self) -> list[tuple["TrainConfig", UPath]]:
        """Lists each run's config and folder. A model that a recipe has yet to write is replaced by its origin."""
        if isinstance(self.command, TrainCommand):
            return [(self.command.config, self.path)]
        if not isinstance(self.command, RunCommand):
            return []
        recipe, runs = self.command.recipe, []
        for name, stage in recipe.stages.items():
            if stage.command == "train":
                with suppress(InputError):  # a wrong `@name`, which the recipe's own check reports
                    origin = recipe.origin(stage, stage.parent)
                    runs.append((stage.config.model_copy(update={"model": origin}), self.path / name))
        return runs

    def unfinished_training_runs(self) -> list[tuple["TrainConfig", UPath]]:
        """Lists those of `training_runs` that have steps left."""
        unfinished = []
        for config, out in self.training_runs():
            from graft.commands.sweep import runs

            unfinished += [(arm, out / path) for path, arm in runs(config, out)]
        return unfinished

    def to_record(self, **launch: Any) -> JobRecord:
        """Returns the stored form, without `secret_settings`. `launch` gives the record's other fields."""
        stored, _ = hide_secrets(_store_command(self.command.to_json()))
        return JobRecord(out=str(self.path), hosts=self.hosts, **stored, **launch)

    def secret_settings(self) -> dict[str, str]:
        """Returns the variables that hold the settings with a secret in them, such as a signed URL."""
        return hide_secrets(_store_command(self.command.to_json()))[1]

    @classmethod
    def from_record(cls, record: JobRecord, variables: Mapping[str, str] = os.environ) -> "Job":
        """Reads the stored form. `variables` must hold its `secret_settings`."""
        command, missing = restore_secrets(_load_command(record), variables)
        if missing:
            raise InputError(
                f"The job names a URL with a secret in it, and this machine did not get it as {', '.join(missing)}.",
                "Download the file and name the copy, or use a cluster that asks for a token.",
            )
        return cls(command_from_json(command), record.out, record.hosts)

    def digest(self, cluster_settings: Json | None) -> str:
        """Hashes what the user asked for. Keys at their default are left out, so adding one changes no digest."""
        record = self.to_record()
        stages = [[name, *body] for name, body in record.settings.items()]
        configs = [canonical_settings(config) for config in self.command.configs]
        cluster = None
        if cluster_settings:
            backend = backend_from(cluster_settings, "the cluster file")
            cluster = [cluster_settings["backend"], canonical_settings(backend)]
        options = {key: value for key, value in record.options.items() if key != "amend"}  # it asks for no other work
        return short_hash(redact_json([record.command, stages, configs, options, self.hosts, cluster]))


def _store_command(command: Json) -> Json:
    """Turns `Command.to_json()` into fields of a `JobRecord`, which holds every command as a recipe's stages."""
    amend = {"amend": True} if command.get("amend") else {}
    if command["name"] == "train":
        stages = {"train": {"train": command["config"]}}
        return {"command": "train", "settings": stages, "options": {"profile": command["profile"]} | amend}
    if command["name"] == "search":
        return {"command": "search", "settings": {"search": {"search": command["config"]}}}
    if command["name"] == "bench":
        return {"command": "bench", "settings": {}}
    if command["name"] == "merge":
        stages = {str(index): {"merge": merge} for index, merge in enumerate(command["merges"])}
        return {"command": "merge", "settings": stages, "options": {"intermediates": command["intermediates"]}}
    return {
        "command": "run",
        "settings": command["stages"],
        "options": {"name": command["recipe"]} | amend,
        "finish_ids": command["finish_ids"],
        "last_on_cluster": command["last_on_cluster"],
    }


def _load_command(record: JobRecord) -> Json:
    amend = record.options.get("amend", False)
    if record.command == "train":
        config = record.settings["train"]["train"]
        return {"name": "train", "config": config, "profile": record.options.get("profile", False), "amend": amend}
    if record.command == "search":
        return {"name": "search", "config": record.settings["search"]["search"]}
    if record.command == "bench":
        return {"name": "bench"}
    if record.command == "merge":
        merges = [stage["merge"] for stage in record.settings.values()]
        return {"name": "merge", "merges": merges, "intermediates": record.options.get("intermediates")}
    return {
        "name": "run",
        "recipe": record.options["name"],
        "stages": record.settings,
        "amend": amend,
        "finish_ids": record.finish_ids,
        "last_on_cluster": record.last_on_cluster,
    }
