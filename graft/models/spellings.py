"""Settings that transformers 4 and 5 spell differently, such as `rope_theta` and `rope_parameters`.

graft writes both. A user who then edits one of them must not have that edit ignored.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from graft.core.storage import Json

PARAMETERS, SCALING, THETA = "rope_parameters", "rope_scaling", "rope_theta"
_PARTIAL, _ORIGINAL_LENGTH = "partial_rotary_factor", "original_max_position_embeddings"
_FULL, _SLIDING = "full_attention", "sliding_attention"

# Each older key, with its path inside `rope_parameters`.
_USUAL_KEYS = {THETA: (THETA,), _PARTIAL: (_PARTIAL,)}
_NEOX_KEYS = {"rotary_emb_base": (THETA,), "rotary_pct": (_PARTIAL,)}
_GEMMA3_KEYS = {THETA: (_FULL, THETA), "rope_local_base_freq": (_SLIDING, THETA)}
_MODERNBERT_KEYS = {"global_rope_theta": (_FULL, THETA), "local_rope_theta": (_SLIDING, THETA)}
_OLDER_KEYS: dict[str | None, Any] = {
    "gpt_neox": _NEOX_KEYS,
    "gpt_neox_japanese": _NEOX_KEYS,
    "gemma3_text": _GEMMA3_KEYS,
    "gemma3n_text": _GEMMA3_KEYS,
    "modernbert": _MODERNBERT_KEYS,
    "modernbert-decoder": _MODERNBERT_KEYS,
    "olmo3": {THETA: (_FULL, THETA)},
}
_MOE_KEYS = {"num_experts": "num_local_experts"}
# Each older key, with the key that transformers 5 saves in its place.
_RENAMED_KEYS: dict[str | None, dict[str, str]] = {
    "qwen3_moe": _MOE_KEYS,
    "qwen3_vl_moe_text": _MOE_KEYS,
    "qwen3_omni_moe_talker_text": _MOE_KEYS,
}
# The lists in which transformers 4 knows only the older names of layer types. Version 5 reads both.
_HYBRID_LAYER_KEYS: dict[str | None, str] = {
    "granitemoehybrid": "layer_types",
    "zamba": "layers_block_type",
    "zamba2": "layers_block_type",
}
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
# What a multimodal model's config may repeat from its text decoder's. transformers reads only the decoder's.
_REPEATED_KEYS = (THETA, SCALING, PARAMETERS, "max_position_embeddings")


class Conflict(NamedTuple):
    """Two keys that mean one setting, and have different values."""

    key: str
    value: Any
    other_key: str
    other_value: Any


def for_both_versions(values: Json, model_type: str | None) -> Json:
    """Spells one section of a config so that transformers 4 and 5 read it alike."""
    values = {key: _with_plain_floats(value) for key, value in values.items()}
    values |= {older: values[newer] for older, newer in _RENAMED_KEYS.get(model_type, {}).items() if newer in values}
    key = _HYBRID_LAYER_KEYS.get(model_type)
    if key and isinstance(values.get(key), list):
        values[key] = [_OLDER_LAYER_TYPES.get(str(kind), kind) for kind in values[key]]
    return _with_older_rope_keys(values, model_type)


def conflicts(values: Json, model_type: str | None) -> Iterator[Conflict]:
    """Yields the settings that one section of a config states twice, differently."""
    for older, newer in _RENAMED_KEYS.get(model_type, {}).items():
        if older in values and newer in values and values[older] != values[newer]:
            yield Conflict(older, values[older], newer, values[newer])
    yield from _rope_conflicts(values, model_type)


def wrapper_conflicts(wrapper: Json, decoder: Json, section: str) -> Iterator[Conflict]:
    """Yields the settings of positions that a multimodal model's config and its decoder's both state, differently."""
    for key in _REPEATED_KEYS:
        outer, inner = wrapper.get(key), decoder.get(key)
        if outer is None or key not in decoder or outer == inner:
            continue
        if key == PARAMETERS and not _main_parameters(wrapper).get(THETA):  # they are for the wrapper's own modules
            continue
        if key != SCALING or not _is_same(outer, inner):
            yield Conflict(key, outer, f"{section}.{key}", inner)


def without_rope_conflicts(values: Json, model_type: str | None) -> Json:
    """Makes the two spellings agree on what transformers 5 reads."""
    if not any(_rope_conflicts(values, model_type)):
        return values
    values = _with_older_rope_keys(values, model_type)
    return {key: value for key, value in values.items() if key != PARAMETERS}


def without_repeated_keys(wrapper: Json) -> Json:
    return {key: value for key, value in wrapper.items() if key not in _REPEATED_KEYS}


def _with_plain_floats(value: Any) -> Any:
    """Unwraps the infinities that transformers 5 saves as {"__float__": "Infinity"}. Both versions read `Infinity`."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as text}:
            return float(text)
        case list():
            return [_with_plain_floats(item) for item in value]
    return value


def _with_older_rope_keys(values: Json, model_type: str | None) -> Json:
    """Spells `rope_parameters` the older way too. A `rope_scaling` that the file has wins, as in both versions."""
    older = {key: value for key, (_, value) in _older_values(values, model_type).items()}
    if not older:
        return values
    scaling = _scaling(values.get(SCALING) or _main_parameters(values))
    is_phi = model_type in ("phi3", "phi4_multimodal")
    if is_phi and scaling.keys() - {_ORIGINAL_LENGTH} == {"rope_type", "short_factor", "long_factor"}:
        # transformers 4 takes exactly these three keys, and both versions read the length from the top level.
        length = {_ORIGINAL_LENGTH: scaling.pop(_ORIGINAL_LENGTH)} if _ORIGINAL_LENGTH in scaling else {}
        scaling["type"] = scaling.pop("rope_type")
        return length | values | older | {SCALING: scaling}
    stated = {key: value for key, value in _main_parameters(values).items() if key != THETA}
    is_plain = scaling == {"rope_type": "default"}
    return values | older | {SCALING: values.get(SCALING) or (None if is_plain else stated)}


def _rope_conflicts(values: Json, model_type: str | None) -> Iterator[Conflict]:
    """Yields the older keys that disagree with `rope_parameters`.

    A `rope_scaling` beside unscaled parameters is no conflict: model cards tell users to add one.
    """
    older = _older_values(values, model_type)
    for key, (path, value) in older.items():
        if values.get(key) not in (None, value):
            yield Conflict(key, values[key], path, value)
    scaling = _scaling(_main_parameters(values))
    if older and SCALING in values and scaling["rope_type"] != "default" and not _is_same(values[SCALING], scaling):
        yield Conflict(SCALING, values[SCALING], PARAMETERS, scaling)


def _older_values(values: Json, model_type: str | None) -> dict[str, tuple[str, Any]]:
    """Returns, for each older key that `rope_parameters` gives a value, the path to it and the value."""
    found = {}
    for key, path in _OLDER_KEYS.get(model_type, _USUAL_KEYS).items():
        value = values.get(PARAMETERS)
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        if value is not None:
            found[key] = ".".join((PARAMETERS, *path)), value
    return found


def _main_parameters(values: Json) -> Json:
    """Returns the parameters that `rope_scaling` stands for: those of full attention, if they differ by layer."""
    parameters = values.get(PARAMETERS)
    if isinstance(parameters, dict) and isinstance(parameters.get(_FULL), dict):
        return parameters[_FULL]
    return parameters if isinstance(parameters, dict) else {}


def _scaling(parameters: Any) -> Json:
    """Returns the keys that describe the scaling, in one spelling."""
    stated = parameters if isinstance(parameters, dict) else {}
    kind = stated.get("rope_type") or stated.get("type") or "default"
    rest = {key: value for key, value in stated.items() if key not in ("type", THETA, _PARTIAL) and value is not None}
    return rest | {"rope_type": "default" if kind == "mrope" else kind}


def _is_same(one: Any, other: Any) -> bool:
    one, other = _scaling(one), _scaling(other)
    implied = {_ORIGINAL_LENGTH} - (one.keys() & other.keys())  # transformers 5 fills it in when it saves
    return all(one.get(key) == other.get(key) for key in (one.keys() | other.keys()) - implied)
