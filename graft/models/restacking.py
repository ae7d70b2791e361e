"""Keeps a config right when layers are added, dropped or moved, for any model type.

Each layer keeps its own settings, in whichever form the config has them (see `layer_rules`). transformers then reads
the result, and it must find each layer as it was. What cannot be kept is refused by name.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models import layer_rules as rules
from graft.models.config import TEXT_SECTION, ModelConfig
from graft.models.layer_rules import LayerSettings
from graft.models.layers import DRAFT_COUNT_KEYS, depth_keys, draft_layers_stated, find_stacks, section_name, section_of
from graft.models.tensor_names import is_recomputed, place_of

_FIX = "Keep all of this model's layers in their order, or choose other ranges."
# Lists that some config classes compute from other settings each time they are read.
_COMPUTED_LISTS = ("layer_types", "layers_block_type", "layers_num_experts")


@dataclass(frozen=True, eq=False)
class Source:
    """A model that gives layers."""

    config: ModelConfig
    tensors: Collection[str]


class Layer(NamedTuple):
    source: Source
    number: int


def with_layers(model: Source, stack: str, layers: Sequence[Layer]) -> ModelConfig:
    """Returns the model's config for when its `stack`, such as `model.layers`, consists of these layers instead."""
    config = model.config
    stacks = {source: _SourceStack(source, stack) for source in dict.fromkeys([model, *(each for each, _ in layers)])}
    own, picks = stacks[model], [(stacks[source], number) for source, number in layers]
    is_in_order = [number for _, number in picks] == list(range(own.depth))
    if is_in_order and all(each.stated_layer_settings == own.stated_layer_settings for each in stacks.values()):
        return config
    for each in stacks.values():
        each.check_depth()
    if not is_in_order:
        _check_movable(own)
        _check_wrapper(config, stack)
        _check_special_layers(picks)

    section = _restacked(own, picks, is_in_order)
    name = section_name(config, stack)
    if not config.section(name):
        return section
    changed = {key: value for key, value in section.values.items() if own.section.values.get(key) != value}
    # Qwen2.5-VL repeats the decoder's settings outside its section.
    copies = {key: changed[key] for key in changed.keys() & config.values.keys()} if name == TEXT_SECTION else {}
    return config.with_values(copies | {name: section.values})


def with_draft_layers(config: ModelConfig, holder: ModelConfig | None) -> ModelConfig:
    """Announces the draft layers of the model that `holder` describes, or none."""
    if holder is not None and draft_layers_stated(config):
        return config
    theirs = holder or ModelConfig({})
    config = _with_draft_counts(config, theirs)
    if text := config.section(TEXT_SECTION):
        return config.with_values({TEXT_SECTION: _with_draft_counts(text, theirs.text).values})
    return _with_draft_counts(config, theirs.text)


def _with_draft_counts(section: ModelConfig, holder: ModelConfig) -> ModelConfig:
    changes: Json = {key: 0 for key in DRAFT_COUNT_KEYS if section.values.get(key)}
    if changes and (depth := section.num_hidden_layers):  # some lists have entries for the draft layers too
        settings = LayerSettings(section.values, depth, draft_layers_stated(section))
        lists = [key for key, value in section.values.items() if isinstance(value, list) and len(value) > depth]
        changes |= {key: section.values[key][:depth] for key in lists if rules.per_layer_values(settings, key)}
    for name in ("mtp_config", "mtp"):
        if (nested := section.section(name)) and not holder:
            counts = [key for key in (*DRAFT_COUNT_KEYS, "num_hidden_layers") if nested.values.get(key)]
            changes[name] = nested.values | dict.fromkeys(counts, 0)
    return section.with_values(
        changes | {key: holder.values[key] for key in DRAFT_COUNT_KEYS if holder.values.get(key)}
    )


class _SourceStack:
    """One stack of one model: what its config states, and what transformers makes of that."""

    def __init__(self, source: Source, name: str) -> None:
        self.source, self.name = source, name
        self.stack = find_stacks(source.config, source.tensors).get(name)
        self.depth = self.stack.depth if self.stack else 0
        self.depth_keys = depth_keys(section_of(source.config, name), name)
        self.section = _spelled_out(section_of(source.config, name), self.depth)
        self.stated = LayerSettings(_flattened(self.section.values), self.depth, draft_layers_stated(source.config))

    def check_depth(self) -> None:
        stated, config = self.stack.stated if self.stack else None, self.source.config
        if stated is None:
            cause = (
                f"{config.source}: graft cannot tell which setting, such as `num_hidden_layers`, counts {self.name}."
            )
            raise InputError(cause, "Keep all of this model's layers in their order.")
        if stated != self.depth:
            cause = f"{config.source}: `{self.depth_keys[0]}` is {stated}, but {self.name} has {self.depth} layers."
            raise InputError(cause, "Use the config.json that was saved with these weights.")

    @cached_property
    def stated_layer_settings(self) -> Json:
        return {
            key: value
            for key, value in self.stated.values.items()
            if rules.may_be_about_layers(key, value) or any(rules.per_layer_values(self.stated, key) or ())
        }

    @cached_property
    def resolved(self) -> LayerSettings | None:
        """The settings as transformers reads them. None if it cannot, or if all layers are plainly alike."""
        is_plain = self.stated_layer_settings.keys() <= set(self.depth_keys) and len(set(self.parts)) == 1
        if is_plain and not self.section.implied_layer_keys:
            return None
        try:
            return _resolved(self.section, self.depth)
        except InputError:
            if self.section.implied_layer_keys:
                raise
            return None

    @cached_property
    def settings(self) -> LayerSettings:
        """The stated settings in their own spelling, and transformers' for the rest."""
        derived = self.resolved.values if self.resolved else {}
        stated = {
            key: value for key, value in self.stated.values.items() if value not in (None, []) or key not in derived
        }
        return replace(self.resolved or self.stated, values=derived | stated, drafts=self.stated.drafts)

    @cached_property
    def parts(self) -> list[frozenset[str]]:
        """Each layer's tensors, named within the layer."""
        layers: list[set[str]] = [set() for _ in range(self.depth)]
        for name in self.source.tensors:
            place = place_of(name)
            if place and place.stack == self.name and place.layer < self.depth and not is_recomputed(name):
                layers[place.layer].add(place.rest)
        return list(map(frozenset, layers))

    @cached_property
    def unexplained_parts(self) -> frozenset[str]:
        """The tensors that only some layers have, although the settings describe those layers alike."""
        settings = self.settings
        lists = [rules.per_layer_values(settings, key) for key in settings.values]
        lists += [rules.marked_layers(settings, rule) for rule in rules.rules_in(settings)]
        first_of_kind: dict[str, frozenset[str]] = {}
        unexplained: frozenset[str] = frozenset()
        for layer, parts in enumerate(self.parts):
            unexplained |= parts ^ first_of_kind.setdefault(str([each[layer] for each in lists if each]), parts)
        return unexplained


Picks = Sequence[tuple[_SourceStack, int]]  # the output's layers


def _restacked(own: _SourceStack, picks: Picks, is_in_order: bool) -> ModelConfig:
    settings, depth = own.settings, len(picks)
    changes: Json = {own.depth_keys[0]: depth}
    for key in own.depth_keys[1:]:
        if settings.values[key] % own.depth == 0:
            changes[key] = settings.values[key] // own.depth * depth
    if (scale := settings.values.get("scale_depth")) and depth != own.depth:  # MiniCPM divides it by √depth
        changes["scale_depth"] = scale * math.sqrt(depth / own.depth)

    lists = {key: _picked(picks, key) for key, value in settings.values.items() if _is_per_layer(settings, key, value)}
    if rules.KV_SOURCES in lists:
        lists[rules.KV_SOURCES] = [_latest(picks[: i + 1], number) for i, number in enumerate(lists[rules.KV_SOURCES])]
    for rule in rules.rules_in(settings):
        fitted = rules.fit_rule(settings, rule, [rules.marked_layers(each.settings, rule)[n] for each, n in picks])
        if fitted is None and rules.SHORTHANDS.get(rule.keys[0]) not in lists:
            raise _refusal(own, f"`{rule.keys[0]}` cannot describe the layers in their new order")
        changes |= {key: value for key, value in (fitted or {}).items() if value != settings.values[key]}
    if not is_in_order:
        understood = {*own.depth_keys, *lists, *(key for rule in rules.rules_in(settings) for key in rule.keys)}
        _check_understood(own, understood)

    spelled = {key: rules.in_form_of(settings, key, values) for key, values in lists.items()}
    stated = {key for key in spelled if own.stated.values.get(key) not in (None, [])}
    section = _with_flattened(own.section, changes | {key: spelled[key] for key in spelled if key in stated})
    if own.resolved:
        section = _with_implied_lists(own, section, {key: lists[key] for key in lists if key not in stated}, depth)
    if "attention_layers" in lists:  # GPT-Neo builds that list from this one
        section = section.with_values({"attention_types": [[spelled["attention_layers"], 1]]})
    _verify(own, picks, section)
    return section


def _with_implied_lists(own: _SourceStack, section: ModelConfig, lists: Json, depth: int) -> ModelConfig:
    """Writes out the lists that transformers derived, unless all layers are alike and it will derive just that."""
    try:
        derived = _resolved(section, depth) if lists else None
    except InputError:  # its own rule does not fit the new depth
        derived = None
    written = {}
    for key, values in lists.items():
        is_alike = key == rules.OVERRIDES or len(set(map(str, values))) == 1
        if key in own.settings.computed:
            continue
        if not derived or not is_alike or values != rules.per_layer_values(derived, key):
            written[key] = rules.in_form_of(own.settings, key, values)
    return _with_flattened(section, written)


def _verify(own: _SourceStack, picks: Picks, section: ModelConfig) -> None:
    """Refuses the new config unless each layer has the settings that it had, and reads the layers that it read."""
    result = LayerSettings(_flattened(section.values), len(picks), own.stated.drafts)
    if own.resolved:
        try:
            result = _resolved(section, len(picks))
        except InputError as error:
            raise InputError(f"With these layers, {error.cause}", _FIX) from None
        for key, value in own.resolved.values.items():
            if key != rules.KV_SOURCES and _is_per_layer(own.resolved, key, value):
                wanted = _picked(picks, key, resolved=True)
                if rules.per_layer_values(result, key) != wanted:
                    raise _refusal(
                        own, f"transformers would read `{key}` differently for the layers in their new order"
                    )
    now = dict(rules.providers(result))
    for position, (each, number) in enumerate(picks):
        for key, before in rules.providers(each.settings):
            provider = now[key][position] if key in now else position
            if before[number] is not None and (provider is None or picks[provider][1] != before[number]):
                raise _refusal(
                    each, f"by `{key}`, layer {number} reuses the work of layer {before[number]}, and would not"
                )


def _is_per_layer(settings: LayerSettings, key: str, value: Any) -> bool:
    return value is not None and rules.per_layer_values(settings, key) is not None


def _picked(picks: Picks, key: str, resolved: bool = False) -> list[Any]:
    """Returns the setting's value for each of the output's layers."""
    lists = {}
    for each in {each for each, _ in picks}:
        values = rules.per_layer_values(each.resolved if resolved and each.resolved else each.settings, key)
        if values is None:
            cause = f"{each.source.config.source} does not give `{key}` for each layer, as the first model's does."
            raise InputError(cause, "Take the layers from models of one architecture.")
        lists[each] = values
    return [lists[each][number] for each, number in picks]


def _latest(picks: Picks, number: int) -> int:
    """Returns the last position that holds the layer of this number."""
    positions = [position for position, (_, each) in enumerate(picks) if each == number]
    if not positions:
        raise _refusal(picks[-1][0], f"by `{rules.KV_SOURCES}`, layer {picks[-1][1]} needs layer {number} before it")
    return positions[-1]


def _check_movable(own: _SourceStack) -> None:
    if reason := rules.FIXED_BY_TYPE.get(own.section.model_type or ""):
        raise _refusal(own, f"this model's layers cannot move, because of {reason}")
    for key, reason in rules.FIXED_BY_KEY.items():
        if own.settings.values.get(key):
            raise _refusal(own, f"this model's layers cannot move, because of `{key}`, {reason}")


def _check_understood(own: _SourceStack, understood: set[str]) -> None:
    for key, value in own.settings.values.items():
        is_unused = key == "max_window_layers" and not own.settings.values.get("use_sliding_window")
        is_known = key in understood or rules.SHORTHANDS.get(key) in understood or is_unused
        if not is_known and rules.may_be_about_layers(key, value):
            raise _refusal(own, f"graft does not know how `{key}` changes when layers move")


def _check_wrapper(config: ModelConfig, stack: str) -> None:
    """Refuses a wrapper whose own settings point at layers of the stack."""
    name = section_name(config, stack)
    if not (section := config.section(name)):
        return
    for key, value in config.values.items():
        if isinstance(value, dict) or key in section.values or not rules.may_be_about_layers(key, value):
            continue
        is_about_tower = any(word in key for word in ("vision", "visual", "audio", "insert", "resampler", "projector"))
        counts_from_end = isinstance(value, int) and value < 0
        if not counts_from_end and (name != TEXT_SECTION or not is_about_tower):
            raise InputError(f"{config.source}: graft does not know how `{key}` changes when layers move.", _FIX)


def _check_special_layers(picks: Picks) -> None:
    """Refuses to move a layer that its place makes special, as the first layer of RWKV has a norm of its own."""
    for position, (each, number) in enumerate(picks):
        if not (special := each.unexplained_parts):
            continue
        if position in (0, len(picks) - 1):
            usual = [each.parts[0 if position == 0 else -1]]
        else:
            usual = each.parts[1:-1] or each.parts
        if differing := {part for parts in usual for part in (parts ^ each.parts[number]) & special}:
            raise _refusal(each, f"only some layers have {min(differing)}, and graft knows no setting that says which")


def _refusal(stack: _SourceStack, reason: str) -> InputError:
    return InputError(f"{stack.source.config.source}: {reason}.", _FIX)


def _spelled_out(section: ModelConfig, depth: int) -> ModelConfig:
    """Turns two repeating rules into lists that say the same, and that can describe any order."""
    step, cycle = section.values.get("decoder_sparse_step"), section.values.get("block_types")
    if type(step) is int and step > 1:
        dense = {*(section.values.get("mlp_only_layers") or ()), *(n for n in range(depth) if (n + 1) % step)}
        section = section.with_values({"decoder_sparse_step": 1, "mlp_only_layers": sorted(dense)})
    if isinstance(cycle, list) and cycle:
        section = section.with_values({"block_types": [cycle[n % len(cycle)] for n in range(depth)]})
    return section


def _resolved(section: ModelConfig, depth: int) -> LayerSettings:
    from graft.models.transformers_api import quiet_transformers, resolve_config

    resolved = resolve_config(section)
    if TEXT_SECTION in resolved.sub_configs:  # a wrapper that keeps its decoder's settings beside its own
        resolved = resolved.text_config
    with quiet_transformers():
        values = _flattened(resolved.to_dict())
        computed = {key: getattr(resolved, key, None) for key in _COMPUTED_LISTS if key not in values}
    computed = {key: value for key, value in computed.items() if isinstance(value, list)}
    return LayerSettings(values | computed, depth, draft_layers_stated(section), frozenset(computed))


def _flattened(values: Json, prefix: str = "") -> Json:
    """Joins nested keys with dots, and leaves out the sections that describe other modules."""

    def entries() -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if not isinstance(value, dict) or key == rules.OVERRIDES:
                yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
            elif key not in ("vision_config", "audio_config") and not value.get("model_type"):
                yield from _flattened(value, f"{prefix}{key}.").items()

    return dict(entries())


def _with_flattened(section: ModelConfig, changes: Json) -> ModelConfig:
    for key, value in changes.items():
        parent, _, rest = key.partition(".")
        if rest:
            value = _with_flattened(section.section(parent) or ModelConfig({}), {rest: value}).values
        section = section.with_values({parent: value})
    return section
