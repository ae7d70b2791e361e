"""A train config's `rope`: a change of a model's RoPE, to extend its context."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from graft.core.config import Config
from graft.core.errors import InputError
from graft.core.progress import note
from graft.core.storage import Json
from graft.models.config import TEXT_SECTION, ModelConfig
from graft.models.families import read_architecture
from graft.models.families.family import FULL
from graft.models.spellings import PARAMETERS, SCALING, THETA, without_repeated_keys
from graft.models.transformers_api import resolve_config

_ORIGINAL, _LENGTH = "original_max_position_embeddings", "max_position_embeddings"
EXTENDED = "graft_extended_rope"  # marks, in config.json, a RoPE that the weights were trained into
_POSITION_KEYS = (PARAMETERS, SCALING, THETA, _LENGTH, _ORIGINAL, "partial_rotary_factor")
# What stays when one type of scaling replaces another.
_NOT_OF_THE_SCALING = (THETA, "partial_rotary_factor", "mrope_section", "mrope_interleaved")

Factors = list[Annotated[float, Field(gt=0, le=1e6)]]


class RopeConfig(Config):
    """Changes to the model's RoPE, under the names of transformers' `rope_parameters`."""

    guessed_keys: ClassVar[Mapping[str, str]] = {"type": "rope_type", "theta": "rope_theta"}

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope"] | None = None
    rope_theta: Annotated[float, Field(gt=1, le=1e15)] | None = None
    factor: Annotated[float, Field(ge=1, le=4096)] | None = None
    original_max_position_embeddings: Annotated[int, Field(gt=1, lt=2**32)] | None = None
    attention_factor: Annotated[float, Field(gt=0, le=100)] | None = None
    beta_fast: Annotated[float, Field(gt=0, le=1e6)] | None = None
    beta_slow: Annotated[float, Field(gt=0, le=1e6)] | None = None
    low_freq_factor: Annotated[float, Field(gt=0, le=1e6)] | None = None
    high_freq_factor: Annotated[float, Field(gt=0, le=1e6)] | None = None
    short_factor: Factors | None = None
    long_factor: Factors | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.changes:
            raise ValueError("Give a `factor` or a `rope_theta`, or leave `rope` out")
        return self

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


# The keys that each type of scaling reads, beside `rope_theta`.
_KEYS_OF = {
    "default": (),
    "linear": ("factor", _ORIGINAL),
    "proportional": ("factor", _ORIGINAL),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow"),
    "longrope": ("factor", _ORIGINAL, "attention_factor", "short_factor", "long_factor"),
}


def with_rope(config: ModelConfig, rope: RopeConfig | None, sequence_length: int) -> ModelConfig:
    """Returns a model's config with the changed RoPE, and with the context length that follows from it.

    Where layer types have a RoPE each, as in Gemma 3, that of full attention changes. Doing it twice changes no more.
    """
    if not rope:
        return config
    read_architecture(config)  # so that the faults of the file are not blamed on `rope`
    resolved = resolve_config(config)
    text = resolved.text_config if config.is_wrapper else resolved
    is_by_layer_type = FULL in text.rope_parameters
    old = text.rope_parameters[FULL] if is_by_layer_type else text.rope_parameters
    new, length = _changed(old, rope, text.max_position_embeddings)
    _check_supported(text.model_type, new["rope_type"], old["rope_type"])

    changes = {PARAMETERS: text.rope_parameters | {FULL: new} if is_by_layer_type else new}
    changes[_LENGTH] = length if rope.factor else max(length, sequence_length)
    changes |= _for_both_versions(text, changes[PARAMETERS], rope)
    changed = _with_decoder(config, config.text.without(SCALING, THETA).with_values(changes | {EXTENDED: True}))
    try:
        read_architecture(changed)
    except InputError as error:
        raise InputError(f"`rope` does not fit the model. {error.cause}", "Correct `rope`, or leave it out.") from None
    return changed


def with_extended_rope_of(config: ModelConfig, others: Mapping[str, ModelConfig]) -> ModelConfig:
    """Gives a merge the RoPE that one of its other inputs was trained into, unless the first input has its own.

    Otherwise a chat vector would put weights that were trained with `rope` back under the base's positions.
    """
    extended = {
        name: other.text
        for name, other in others.items()
        if other.text.get(EXTENDED) and other.text.model_type == config.text.model_type
    }
    if not extended or config.text.get(EXTENDED):
        return config
    (name, giver), *rest = extended.items()
    for other_name, other in rest:
        if other.get(PARAMETERS) != giver.get(PARAMETERS):
            cause = f"{name} and {other_name} were trained with different `rope` settings, and a merge has one RoPE."
            fix = "Merge models that were trained with the same `rope`. With no `base_model`, the first one decides."
            raise InputError(cause, fix)
    note(f"The merge takes the RoPE and the context length of {name}, which was trained with `rope`.")
    taken = {key: giver.values[key] for key in (*_POSITION_KEYS, "head_dim", EXTENDED) if key in giver.values}
    return _with_decoder(config, config.text.without(*_POSITION_KEYS).with_values(taken))


def _with_decoder(config: ModelConfig, text: ModelConfig) -> ModelConfig:
    """Replaces the decoder's config. A wrapper loses its copies of the old position settings."""
    if not config.is_wrapper:
        return text
    return ModelConfig(without_repeated_keys(config.values) | {TEXT_SECTION: text.values}, config.source)


def _changed(old: Json, rope: RopeConfig, old_length: int) -> tuple[Json, int]:
    """Returns the new parameters and context length. A factor replaces the model's own, and does not multiply it."""
    old_type, old_factor = old["rope_type"], old.get("factor") or 1
    rope_type = rope.rope_type or ("yarn" if old_type == "default" and rope.factor else old_type)
    if stray := [key for key in rope.changes if key not in ("rope_type", THETA, *_KEYS_OF[rope_type])]:
        raise InputError(
            f"`rope.{stray[0]}` has no meaning for {rope_type} RoPE.", "Remove it, or set `rope.rope_type`."
        )

    original = rope.original_max_position_embeddings or old.get(_ORIGINAL) or round(old_length / old_factor)
    if rope_type == old_type:
        outdated = ("type", "attention_factor") if rope.factor not in (None, old_factor) else ("type",)
        new = {key: value for key, value in old.items() if key not in outdated}
    else:
        new = {key: old[key] for key in _NOT_OF_THE_SCALING if key in old}
        new |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if rope_type == "llama3" else {}
    new |= rope.changes | {"rope_type": rope_type}
    if rope_type in ("llama3", "yarn", "longrope"):
        new[_ORIGINAL] = original
    else:
        new.pop(_ORIGINAL, None)

    if rope_type == "default":
        return new, old_length if old_type == "default" else original
    if not rope.factor:
        return new, old_length
    if rope_type == old_type == "llama3" and original == old[_ORIGINAL]:  # Llama 3.1 reaches 16 times as far with 8
        return new, round(old_length * rope.factor / old_factor)
    return new, round(original * rope.factor)


def _for_both_versions(text: Any, parameters: Json, rope: RopeConfig) -> Json:
    """Returns the further changes that some model types need, for transformers 4.57 and 5 to read the same RoPE."""
    if text.model_type == "phi3" and _ORIGINAL in parameters:
        # The length at the top level wins, and 4.57 refuses a factor, which follows from the two lengths anyway.
        without_factor = {key: value for key, value in parameters.items() if key != "factor"}
        return {PARAMETERS: without_factor, _ORIGINAL: parameters[_ORIGINAL]}
    if text.model_type == "olmo3" and rope.rope_theta:  # 4.57 has one theta for all layers
        return {PARAMETERS: {layer_type: each | {THETA: rope.rope_theta} for layer_type, each in parameters.items()}}
    if text.model_type == "mixtral" and text.head_dim is None:  # transformers' YaRN fails on a null
        return {"head_dim": text.hidden_size // text.num_attention_heads}
    return {}


def _check_supported(model_type: str, rope_type: str, old_type: str) -> None:
    """Refuses a scaling that transformers would not load, or would take for another."""
    if model_type == "phi3" and rope_type not in ("default", "longrope"):
        fix = "Raise `rope.rope_theta` alone, or set `rope_type: longrope` with a `short_factor` and a `long_factor`."
    elif rope_type != old_type and (model_type == "ministral3" or old_type == "proportional"):
        fix = f"Leave out `rope.rope_type`, to keep the model's {old_type} RoPE."
    else:
        return
    raise InputError(f"`rope`: transformers cannot run a {model_type} model with {rope_type} RoPE.", fix)
