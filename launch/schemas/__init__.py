"""The configs' JSON Schemas, for editors. `python -m graft.launch.schemas` rewrites those in `configs/schemas/`."""

import json
from pkgutil import resolve_name

from pydantic import BaseModel

from graft.core.storage import Json
from graft.launch import clusters
from graft.launch.schemas.generator import AsGraftReads
from graft.pipeline.recipes.commands import COMMANDS

_DRAFT = "http://json-schema.org/draft-07/schema#"  # the one that every editor knows


def schema_files() -> dict[str, str]:
    schemas = {"recipe": _recipe(), "train": _command("train"), "merge": _command("merge"), "cluster": _cluster()}
    return {
        f"{kind}.json": json.dumps({"$schema": _DRAFT, "title": f"graft {kind} file", **schema}, indent=1) + "\n"
        for kind, schema in schemas.items()
    }


def _command(name: str) -> Json:
    return COMMANDS[name].config.model_json_schema(schema_generator=AsGraftReads)


def _recipe() -> Json:
    commands, definitions = _together({name: command.config for name, command in COMMANDS.items()})
    stage = _only(commands) | {"minProperties": 1, "maxProperties": 1}
    description = 'By name, in order. Each holds one command, and "@name" is an earlier stage\'s model.'
    stages = {"description": description, "type": "object", "additionalProperties": stage, "minProperties": 1}
    return _only({"stages": stages}) | {"required": ["stages"], "$defs": definitions}


def _cluster() -> Json:
    kinds = {name: resolve_name(f"{clusters.__name__}.{place}") for name, place in clusters.BACKENDS.items()}
    backends, definitions = _together(kinds)
    for name, kind in kinds.items():
        definitions[kind.__name__]["properties"]["backend"] = {"const": name}
    choices = [
        {"if": {"properties": {"backend": {"const": name}}, "required": ["backend"]}, "then": schema}
        for name, schema in backends.items()
    ]
    backend = {"description": "The kind of cluster, which decides the other keys.", "enum": list(kinds)}
    return {"type": "object", "properties": {"backend": backend}, "required": ["backend"], "allOf": choices} | {
        "$defs": definitions
    }


def _together(kinds: dict[str, type[BaseModel]]) -> tuple[Json, Json]:
    """A reference to each one's schema, and the definitions that they share."""
    for kind in kinds.values():
        kind.model_rebuild()
    inputs = [(name, "validation", kind.__pydantic_core_schema__) for name, kind in kinds.items()]
    references, definitions = AsGraftReads().generate_definitions(inputs)  # type: ignore[arg-type]
    return {name: reference for (name, _), reference in references.items()}, dict(definitions.items())


def _only(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False}
