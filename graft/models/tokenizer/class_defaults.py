"""The settings that a tokenizer class of transformers implies, such as Llama's `padding_side: left`.

They come from a table, so that a merge or an expansion does not wait for transformers to import.
To generate it from the installed transformers: python -m graft.models.tokenizer.class_defaults
"""

import inspect
import json
from typing import Any

from graft.core.storage import Json
from graft.models.tokenizer.files import CLASS_TABLE_FILE, TokenizerFiles, class_table
from graft.models.transformers_api import import_transformers, quiet_transformers

_CLASS_ATTRIBUTES = ("padding_side", "truncation_side", "model_input_names")


def tokenizer_class_name(files: TokenizerFiles) -> str | None:
    """The class that the model's files name, or else the class of its model type. The suffix Fast is removed."""
    config = files.model.config
    stated = files.tokenizer_config.get("tokenizer_class") or config.values.get("tokenizer_class")
    return str(stated).removesuffix("Fast") if stated else class_table()["model_types"].get(config.model_type or "")


def class_defaults(files: TokenizerFiles) -> Json:
    """The keys of tokenizer_config.json for which the model's class has another default than the generic class."""
    return dict(class_table()["classes"].get(tokenizer_class_name(files) or "", {}))


def table_text() -> str:
    """Generates the table, with one line for each class, one for each model type, and one for the file names."""
    transformers = import_transformers()
    with quiet_transformers():
        classes, file_names = {}, set()
        for name in sorted(name for name in dir(transformers) if name.endswith("Tokenizer")):
            tokenizer_class = getattr(transformers, name)
            if issubclass(tokenizer_class, transformers.PreTrainedTokenizerBase):
                classes[name] = _differences(tokenizer_class, transformers.PreTrainedTokenizerFast)
                file_names.update(tokenizer_class.vocab_files_names.values())
        by_type = transformers.models.auto.tokenization_auto.TOKENIZER_MAPPING_NAMES
    model_types = {model_type: name for model_type, name in sorted(by_type.items()) if name in classes}
    parts = {
        "classes": _one_per_line(classes),
        "model_types": _one_per_line(model_types),
        "file_names": json.dumps(sorted(file_names)),
    }
    return "{" + ",\n".join(f'"{key}": {text}' for key, text in parts.items()) + "}\n"


def _differences(tokenizer_class: Any, generic: Any) -> Json:
    values = {key: getattr(tokenizer_class, key) for key in _CLASS_ATTRIBUTES}
    values = {key: value for key, value in values.items() if value != getattr(generic, key)}
    parameters = inspect.signature(tokenizer_class.__init__).parameters
    for key in (*generic.SPECIAL_TOKENS_ATTRIBUTES, "clean_up_tokenization_spaces"):
        if key in parameters and parameters[key].default and isinstance(parameters[key].default, str | bool):
            values[key] = parameters[key].default
    return values


def _one_per_line(entries: Json) -> str:
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()) + "\n}"


if __name__ == "__main__":
    CLASS_TABLE_FILE.write_text(table_text(), encoding="utf-8")
