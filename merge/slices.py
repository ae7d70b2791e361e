"""Turns `models`, `slices` and `modules` into a list of output tensors, each with the tensors it is made from."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.merge.config import MergekitConfig, ModelEntry, ModuleConfig, SliceConfig
from graft.merge.inputs import Inputs
from graft.merge.parameters import Parameters
from graft.models import tensor_names


@dataclass(frozen=True)
class ModelGroup:
    """The models that are merged with each other in one slice."""

    donors: list[int]
    parameters: list[Parameters]  # each one's own
    base: int | None  # its place in `donors`
    levels: list[Parameters]  # the slice's, the module's, the file's


@dataclass(frozen=True)
class TensorSpec:
    name: str
    group: ModelGroup
    names: list[str]  # the tensor's name in each of the group's models
    position: float  # for gradients


@dataclass
class Layout:
    slots: list[TensorSpec] = field(default_factory=list)
    # For each stack that was sliced, the donor and layer that each output layer takes after.
    origins: dict[str, list[tuple[int, int]]] = field(default_factory=dict)


def lay_out(recipe: MergekitConfig, donors: Inputs) -> Layout:
    modules = recipe.modules or {"text_decoder": recipe}
    names: dict[str, list[str]] = defaultdict(list)
    everything = set().union(*(model.weights.tensors for model in donors.models[: donors.num_merged]))
    rest = "default" if "default" in modules else "text_decoder"  # mergekit's model cards name a lone module so
    for name in sorted(everything, key=tensor_names.natural_order):
        module_name = tensor_names.module_of(name, modules)
        names[rest if module_name == "text_decoder" else module_name].append(name)
    if unknown := modules.keys() - names.keys():
        raise InputError(f"No tensor belongs to the module `{min(unknown)}`.", _MODULES)
    if rest not in modules and (left := names.get(rest)):
        raise InputError(f"{len(left)} tensors belong to no listed module, such as {left[0]}.", _MODULES)

    layout = Layout()
    for key, module in modules.items():
        levels = [module.parameters, recipe.parameters]
        if module.slices:
            _add_slices(layout, module.slices, names[key], recipe.base_model, levels, donors)
        else:
            layout.slots += _whole(module, names[key], recipe.base_model, levels, donors)
    return layout


_MODULES = "Under `modules`, name each part as its tensors do (as in vision_tower), and the rest `text_decoder`."


def _whole(
    module: ModuleConfig, names: list[str], base: str | None, levels: list[Parameters], donors: Inputs
) -> Iterator[TensorSpec]:
    entries = list(module.models or ())
    if base and donors.index[base] not in [donors.index[entry.model] for entry in entries]:
        entries.append(ModelEntry(model=base))
    group = _group(entries, base, levels, donors)
    depths = tensor_names.stacks_of(names)
    for name in names:
        place = tensor_names.place_of(name)
        yield TensorSpec(
            name, group, [name] * len(entries), _position(place.layer, depths[place.stack]) if place else 0
        )


def _add_slices(
    layout: Layout,
    slices: list[SliceConfig],
    names: list[str],
    base: str | None,
    levels: list[Parameters],
    donors: Inputs,
) -> None:
    stacks = list(tensor_names.stacks_of(names))
    if len(stacks) != 1:
        raise InputError(f"`slices` needs one stack of layers, but the models have {stacks or 'none'}.", _MODULES)
    stack = stacks[0]
    layers = [_layers(model.weights.tensors, stack) for model in donors.models[: donors.num_merged]]
    groups = [_group(s.sources, s.base_model or base, [s.parameters, *levels], donors) for s in slices]

    outside = [name for name in names if not tensor_names.place_of(name)]
    ends = [
        TensorSpec(
            name, group := groups[0 if tensor_names.comes_before_layers(name) else -1], [name] * len(group.donors), 0
        )
        for name in outside
    ]
    layout.slots += [slot for slot in ends if tensor_names.comes_before_layers(slot.name)]
    origins = layout.origins[stack] = []
    for piece, group in zip(slices, groups, strict=True):
        for source, donor in zip(piece.sources, group.donors, strict=True):
            if source.layer_range[1] > len(layers[donor]):
                cause = f"{source.model} has {len(layers[donor])} layers, too few for {list(source.layer_range)}."
                raise InputError(cause, "Shorten the range. Layers count from 0, and a range leaves out its end.")
        first, stop = piece.sources[0].layer_range
        for step in range(stop - first):
            taken = [source.layer_range[0] + step for source in piece.sources]
            rests = {rest for donor, layer in zip(group.donors, taken, strict=True) for rest in layers[donor][layer]}
            for rest in sorted(rests, key=tensor_names.natural_order):
                sources = [f"{stack}.{layer}.{rest}" for layer in taken]
                layout.slots.append(
                    TensorSpec(f"{stack}.{len(origins)}.{rest}", group, sources, _position(step, stop - first))
                )
            origins.append((group.donors[group.base or 0], taken[group.base or 0]))
    if not origins:
        raise InputError("The slices hold no layer.", "Give at least one a range that is not empty.")
    ends_and_depths = [(s.layer_range[1], len(layers[donors.index[s.model]])) for each in slices for s in each.sources]
    if all(end < depth for end, depth in ends_and_depths):
        end, depth = max(ends_and_depths)
        warn(f"No `layer_range` goes past {end}, so the last {depth - end} of {depth} layers are left out.")
    layout.slots += [slot for slot in ends if not tensor_names.comes_before_layers(slot.name)]


def _group(entries: Sequence[ModelEntry], base: str | None, levels: list[Parameters], donors: Inputs) -> ModelGroup:
    indices = [donors.index[entry.model] for entry in entries]
    place = indices.index(donors.index[base]) if base and donors.index[base] in indices else None
    return ModelGroup(indices, [entry.parameters for entry in entries], place, levels)


def _layers(names: Collection[str], stack: str) -> list[list[str]]:
    layers: list[list[str]] = [[] for _ in range(tensor_names.stacks_of(names).get(stack, 0))]
    for place in map(tensor_names.place_of, names):
        if place and place.stack == stack:
            layers[place.layer].append(place.rest)
    return layers


def _position(layer: int, layers: int) -> float:
    return layer / (layers - 1) if layers > 1 else 1
