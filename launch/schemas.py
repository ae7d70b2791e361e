"""Adds the cluster file's JSON Schema to the others. `python -m graft.launch.schemas` writes `configs/schemas/`."""

from pkgutil import resolve_name

from graft.core.config import CONFIGS
from graft.core.storage import Json
from graft.launch import clusters
from graft.pipeline.schemas import command_schemas, schema_text, schemas_with_definitions


def schema_files() -> dict[str, str]:
    """Returns the text of each published schema, by file name."""
    schemas = command_schemas() | {"cluster": _cluster_schema()}
    return {f"{kind}.json": schema_text(kind, schema) for kind, schema in schemas.items()}


def _cluster_schema() -> Json:
    classes = {name: resolve_name(f"{clusters.__name__}.{place}") for name, place in clusters.BACKENDS.items()}
    backends, definitions = schemas_with_definitions(classes)
    for name, config_class in classes.items():
        definitions[config_class.__name__]["properties"]["backend"] = {"const": name}
    choices = [
        {"if": {"properties": {"backend": {"const": name}}, "required": ["backend"]}, "then": schema}
        for name, schema in backends.items()
    ]
    backend = {"description": "The kind of cluster, which decides the other keys.", "enum": list(classes)}
    return {
        "type": "object",
        "properties": {"backend": backend},
        "required": ["backend"],
        "allOf": choices,
        "$defs": definitions,
    }


if __name__ == "__main__":
    for file_name, text in schema_files().items():
        (CONFIGS / "schemas" / file_name).write_bytes(text.encode())
