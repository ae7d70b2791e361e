"""Generates JSON Schemas that accept every spelling that graft does, so that an editor shows no false errors."""

from functools import cache
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from graft.core.config import as_list
from graft.core.sizes import parse_count, parse_size
from graft.core.storage import Json
from graft.core.yaml_files import read_yaml

# Editors' YAML parsers take some of these for text: 10_000, 3e-4, yes.
_NUMBER = r"^[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$"
_BOOLEAN = "^([Yy]es|[Nn]o|[Oo]n|[Oo]ff|[Tt]rue|[Ff]alse|YES|NO|ON|OFF)$"
_COUNT = r"^[0-9.]+ *[KMBGTkmbgt]$"
_SIZE = r"^\s*[0-9.]+\s*([kmgtKMGT][iI]?)?[bB]?\s*$"
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


@cache
def _descriptions() -> dict[str, dict[str, str]]:
    return read_yaml(Path(__file__).with_name("descriptions.yaml"))


class LenientSchemaGenerator(GenerateJsonSchema):
    """Widens pydantic's types to what a YAML file may hold, and adds the keys' descriptions."""

    def generate_inner(self, schema: Any) -> Json:
        """Renames the bounds of a value that is converted first, which pydantic leaves under its own names."""
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def function_before_schema(self, schema: Any) -> Json:
        strict, convert = super().function_before_schema(schema), schema["function"]["function"]
        if convert is as_list:
            return {"anyOf": [strict, strict["items"]]}
        if convert is parse_count:
            return strict | {"pattern": f"{_NUMBER}|{_COUNT}"}
        return {"type": ["number", "string"], "pattern": _SIZE} if convert is parse_size else strict

    def int_schema(self, schema: Any) -> Json:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _NUMBER}

    def float_schema(self, schema: Any) -> Json:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _NUMBER}

    def bool_schema(self, schema: Any) -> Json:
        return {"type": ["boolean", "string"], "pattern": _BOOLEAN}

    def str_schema(self, schema: Any) -> Json:
        text = super().str_schema(schema) | {"type": ["string", "number"]}
        if r"\p{" in text.get("pattern", ""):  # few validators know Unicode classes
            del text["pattern"]
        return text

    def tuple_schema(self, schema: Any) -> Json:
        pair = super().tuple_schema(schema)
        pair["items"] = pair.pop("prefixItems")  # as draft 7 spells it
        return pair

    def model_schema(self, schema: Any) -> Json:
        model = super().model_schema(schema)
        for owner in reversed(schema["cls"].__mro__):
            for key, text in _descriptions().get(owner.__name__, {}).items():
                model["properties"][key]["description"] = text
        return {key: value for key, value in model.items() if key not in ("title", "description")}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
