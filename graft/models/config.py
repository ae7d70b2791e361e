"""A model's config.json, of any model type, with the defaults that transformers assumes where the file is silent."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from graft.core.errors import Problems
from graft.core.storage import Json
from graft.models import spellings
from graft.weights.dtypes import CONFIG_NAMES

CONFIG_FILE = "config.json"
DEFAULTS_FILE = Path(__file__).with_name("defaults.json")  # written by `python -m graft.models.defaults`
TEXT_SECTION = "text_config"
_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class ModelConfig:
    """A config, or one section of it. It is false if the model has none. The `with_` methods return a copy.

    A multimodal model wraps a text decoder. Properties that describe the decoder look inside the wrapper.
    """

    values: Json  # as they stand in the file
    source: str = CONFIG_FILE  # names it in messages
    implied_type: str | None = None  # of a section that does not state its model_type

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the file's value, or else transformers' default. `defaults.py` lists the keys that have one."""
        return self.values.get(self.stored_key(key), self._defaults.get("values", {}).get(key, default))

    def stored_key(self, key: str) -> str:
        """Returns the file's name for a standard key: GPT-2 calls `num_hidden_layers` `n_layer`."""
        return key if key in self.values else self._defaults.get("aliases", {}).get(key, key)

    @property
    def model_type(self) -> str | None:
        stated = self.values.get("model_type")
        return stated if isinstance(stated, str) and stated else self.implied_type

    @property
    def architectures(self) -> list[str]:
        names = self.values.get("architectures")
        return [str(name) for name in names] if isinstance(names, list) else []

    @property
    def diffusers_class(self) -> str | None:
        return self.values.get("_class_name")

    @property
    def weights_file(self) -> str | None:
        """The file or index that transformers is told to load, in place of the usual names."""
        return str(name) if (name := self.values.get("transformers_weights")) else None

    def section(self, name: str) -> "ModelConfig | None":
        """Returns a nested config, such as `vision_config`."""
        values = self.values.get(name)
        if not isinstance(values, dict):
            return None
        return ModelConfig(values, self.source, self._defaults.get("sections", {}).get(name))

    @property
    def text(self) -> "ModelConfig":
        """The text decoder's config: a section of a wrapper's, and otherwise this one."""
        return self.section(TEXT_SECTION) or self

    @property
    def is_wrapper(self) -> bool:
        return bool(self.section(TEXT_SECTION))

    @property
    def vocab_size(self) -> int | None:
        return self._text_count("vocab_size")

    @property
    def hidden_size(self) -> int | None:
        return self._text_count("hidden_size")

    @property
    def num_hidden_layers(self) -> int | None:
        return self._text_count("num_hidden_layers")

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.get("is_encoder_decoder"))

    @property
    def tie_word_embeddings(self) -> bool | None:
        """What the config says, or None if it is silent and has no default. `tying.is_tied` has the last word.

        A wrapper's own default comes last: Mistral 3 is published with that default, and with a head of its own.
        """
        if self._defaults.get("ties_with_decoder") and self.text.get(_TIED):
            return True
        answers = (self.values.get(_TIED), self.text.get(_TIED), self.get(_TIED))
        return next((bool(tied) for tied in answers if tied is not None), None)

    @property
    def stated_values(self) -> Json:
        """The keys that the file states, with no defaults. A wrapper's win over its decoder's, unless they are null."""
        return self.values | self.text.values | {key: value for key, value in self.values.items() if value is not None}

    @property
    def implied_token_ids(self) -> Json:
        """The token ids of this section that the file leaves to transformers, such as Gemma 3's image token."""
        defaults = self._defaults.get("values", {})
        return {key: value for key, value in defaults.items() if is_token_id_key(key) and key not in self.values}

    @property
    def implied_layer_keys(self) -> list[str]:
        """The per-layer lists, such as `layer_types`, that transformers derives because this section lacks them."""
        return [key for key in self._defaults.get("per_layer", ()) if self.values.get(key) is None]

    @property
    def dtype(self) -> str | None:
        return str(name) if (name := self.values.get("dtype") or self.values.get("torch_dtype")) else None

    @property
    def quantization(self) -> Any:
        """The quantization settings, from any of the three places in which loaders look for them."""
        older = self.values.get("compression_config")  # of compressed-tensors. It may describe only sparsity
        older = older if isinstance(older, dict) and older.keys() & {"format", "config_groups"} else None
        return self.values.get("quantization_config") or self.text.values.get("quantization_config") or older

    @property
    def is_fp8(self) -> bool:
        """Whether the config says that weights are FP8 with scales, and need nothing else to be read."""
        match self.quantization:
            case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_method": "modelopt", "quant_algo": "FP8"}:
                return True
            case {"quant_method": "compressed-tensors", "format": "float-quantized"}:
                return not self.quantization.get("transform_config")  # rotations, which the loader has to undo
            case {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": dict(groups)}:
                return all(map(_is_fp8_group, groups.values())) and not self.quantization.get("transform_config")
        return False

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The rows and columns that share one scale, if the weights are FP8 with a scale for each block."""
        if not self.is_fp8:
            return None
        groups = self.quantization.get("config_groups")  # compressed-tensors
        for settings in [self.quantization, *(groups.values() if isinstance(groups, dict) else ())]:
            match settings:
                case {"weight_block_size": [int(rows), int(columns)]} | {
                    "weights": {"block_structure": [int(rows), int(columns)]}
                } if rows > 0 and columns > 0:
                    return rows, columns
                case {"weights": {"group_size": int(columns)}} if columns > 0:
                    return 1, columns
        return None

    def with_values(self, changes: Json) -> "ModelConfig":
        return replace(self, values=self.values | {self.stored_key(key): value for key, value in changes.items()})

    def without(self, *keys: str) -> "ModelConfig":
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def without_quantization(self) -> "ModelConfig":
        config = self.without("quantization_config", "compression_config")
        if not self.is_wrapper:
            return config
        return config.with_values({TEXT_SECTION: self.text.without("quantization_config").values})

    def without_paths(self) -> "ModelConfig":
        """Drops the local path that transformers records of where it loaded the model, in every section."""
        sections = {name: section.without_paths().values for name in self.values if (section := self.section(name))}
        return self.with_values(sections).without("_name_or_path")

    def with_text_values(self, changes: Json) -> "ModelConfig":
        """Changes keys of the text decoder, inside the wrapper if there is one, and the wrapper's copies of them."""
        text = self.text.with_values(changes)
        if not self.is_wrapper:
            return text
        copies = {key: value for key, value in changes.items() if key in self.values.keys() - {"model_type"}}
        return self.with_values(copies | {TEXT_SECTION: text.values})

    def with_vocab_size(self, size: int) -> "ModelConfig":
        return self.with_text_values({"vocab_size": size})

    def with_tied(self, tied: bool) -> "ModelConfig":
        """Sets `tie_word_embeddings`. transformers 5 reads a wrapper's, and transformers 4 its decoder's."""
        changes = {_TIED: tied}
        return self.with_text_values(changes).with_values(changes)

    def with_dtype(self, dtype: str | None) -> "ModelConfig":
        """Records the type of the weights, given by its safetensors name. diffusers records none."""
        if dtype not in CONFIG_NAMES or self.diffusers_class:
            return self
        name = CONFIG_NAMES[dtype]
        return replace(self, values=_with_stated_dtypes(self.values, name) | {"dtype": name, "torch_dtype": name})

    def check_spellings(self) -> None:
        """Refuses a setting that the file states twice with different values, since a loader would ignore one."""
        with Problems() as problems:
            for key, value, other_key, other_value in self._conflicts():
                one, other = (json.dumps(each)[:100] for each in (value, other_value))
                cause = f"{self.source}: `{key}` is {one}, but `{other_key}` is {other}. They are one setting."
                problems.add(cause, "Give both the value that you mean.")

    def settled(self) -> "ModelConfig":
        """Keeps, of two RoPE settings that disagree, the one that a started run has been using."""
        values = spellings.without_rope_conflicts(self.values, self.model_type)
        if self.is_wrapper and any(self._conflicts()):
            values = spellings.without_repeated_keys(values) | {TEXT_SECTION: self.text.settled().values}
        return replace(self, values=values)

    def to_json(self) -> Json:
        """Returns the file to write, spelled so that transformers 4 and 5 read the same model."""
        self.check_spellings()
        values = self.without("transformers_weights").values  # it names the files of the source
        values = spellings.for_both_versions(values, self.model_type)
        values |= {name: section.to_json() for name, section in self._sections().items()}
        if self.is_wrapper and (tied := self.stated_values.get(_TIED)) is not None:
            for section in (values, values[TEXT_SECTION]):  # each version reads it in one of the two
                section.setdefault(_TIED, tied)
        return values

    def _sections(self) -> dict[str, "ModelConfig"]:
        names = (key for key in self.values if key.endswith("_config") and key != "quantization_config")
        return {name: section for name in names if (section := self.section(name))}

    def _conflicts(self) -> Iterator[spellings.Conflict]:
        yield from spellings.conflicts(self.values, self.model_type)
        if self.is_wrapper:
            yield from spellings.wrapper_conflicts(self.values, self.text.values, TEXT_SECTION)
        for name, section in self._sections().items():
            for found in section._conflicts():
                yield found._replace(key=f"{name}.{found.key}", other_key=f"{name}.{found.other_key}")

    @property
    def _defaults(self) -> Json:
        return _defaults_by_type().get(self.model_type or "", {})

    def _text_count(self, key: str) -> int | None:
        value = self.text.get(key)
        return value if type(value) is int else None


def is_token_id_key(key: str) -> bool:
    return key.endswith(("_token_id", "_token_index"))


def _is_fp8_group(group: Any) -> bool:
    match group:
        case {"weights": {"type": "float", "num_bits": 8}}:
            return True
    return False


@cache
def _defaults_by_type() -> dict[str, Json]:
    return json.loads(DEFAULTS_FILE.read_bytes())["model_types"]


def _with_stated_dtypes(values: Json, name: str) -> Json:
    """Changes each dtype that a config or one of its sections states."""
    sections = {
        key: _with_stated_dtypes(value, name)
        for key, value in values.items()
        if key.endswith("_config") and key != "quantization_config" and isinstance(value, dict)
    }
    return values | sections | {key: name for key in ("dtype", "torch_dtype") if values.get(key)}
