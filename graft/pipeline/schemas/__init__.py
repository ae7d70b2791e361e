"""The JSON Schemas of recipes, train configs and merge configs, for editors."""

import json
from collections.abc import Mapping

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from graft.core.storage import Json
from graft.pipeline.recipes.stages import STAGE_CLASSES
from graft.pipeline.schemas.generator import LenientSchemaGenerator

_DRAFT = "http://json-schema.org/draft-07/schema#"  # the one that every editor knows


def command_schemas() -> dict[str, Json]:
    """Returns the schema of each kind of file that `graft run`, `train` and `merge` read."""
    schemas = {"recipe": _recipe_schema()}
    for command in ("train", "merge"):
        schemas[command] = STAGE_CLASSES[command].config_class.model_json_schema(
            schema_generator=LenientSchemaGenerator
        )
    return schemas


def schema_text(kind: str, schema: Json) -> str:
    """Returns a schema as it is published."""
    return json.dumps({"$schema": _DRAFT, "title": f"graft {kind} file", **schema}, indent=1) + "\n"


def schemas_with_definitions(classes: Mapping[str, type[BaseModel]]) -> tuple[Json, Json]:
    """Returns a reference to each class's schema, and the definitions that those point to."""
    references, schema = models_json_schema(
        [(config_class, "validation") for config_class in classes.values()], schema_generator=LenientSchemaGenerator
    )
    return {name: references[config_class, "validation"] for name, config_class in classes.items()}, schema["$defs"]


def _recipe_schema() -> Json:
    commands, definitions = schemas_with_definitions({name: kind.config_class for name, kind in STAGE_CLASSES.items()})
    stage = _object_of(commands) | {"minProperties": 1, "maxProperties": 1}
    description = 'The stages by name, in order. Each holds one command. "@name" is the model of an earlier stage.'
    stages = {"description": description, "type": "object", "additionalProperties": stage, "minProperties": 1}
    return _object_of({"stages": stages}) | {"required": ["stages"], "$defs": definitions}


def _object_of(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False}
