"""Turns `models`, `slices` and `modules` into a list of output tensors, each with the tensors it is made from."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.merge.config import MergekitConfig, ModelEntry, ModuleConfig, SliceConfig
from graft.merge.inputs import Inputs
from graft.merge.parameters import Parameters
from graft.models import tensor_names

_NAME_MODULES = "Under `modules`, name each part as its tensors do (as in vision_tower), and the rest `text_decoder`."


@dataclass(frozen=True)
class ModelGroup:
    """The models that are merged with each other in one slice."""

    models: list[int]  # indices into `Inputs.models`
    parameters: list[Parameters]  # each one's own
    base: int | None  # its position in `models`
    levels: list[Parameters]  # the slice's parameters, the module's, and the file's


@dataclass(frozen=True)
class OutputTensor:
    """An output tensor's name, and where its values come from."""

    name: str
    group: ModelGroup
    input_names: list[str]  # the tensor's name in each of the group's models
    position: float  # of its layer in the slice, from 0 to 1, for gradients


class LayerOrigin(NamedTuple):
    """The input layer whose settings an output layer keeps."""

    model: int
    layer: int


@dataclass
class Assembly:
    """The output's tensors, in order, and the origin of each layer of the stacks that were sliced."""

    tensors: list[OutputTensor] = field(default_factory=list)
    origins: dict[str, list[LayerOrigin]] = field(default_factory=dict)


def assemble(config: MergekitConfig, inputs: Inputs) -> Assembly:
    """Lists the output's tensors, module by module."""
    modules = config.modules or {"text_decoder": config}
    names: dict[str, list[str]] = defaultdict(list)
    all_names = set().union(*inputs.tensors[: inputs.num_merged])
    decoder = "default" if "default" in modules else "text_decoder"  # mergekit's model cards name a lone module so
    for name in sorted(all_names, key=tensor_names.natural_order):
        module_name = tensor_names.module_of(name, modules)
        names[decoder if module_name == "text_decoder" else module_name].append(name)
    if unknown := modules.keys() - names.keys():
        raise InputError(f"No tensor belongs to the module `{min(unknown)}`.", _NAME_MODULES)
    if decoder not in modules and (left := names.get(decoder)):
        raise InputError(f"{len(left)} tensors belong to no listed module, such as {left[0]}.", _NAME_MODULES)

    assembly = Assembly()
    for key, module in modules.items():
        levels = [module.parameters, config.parameters]
        if module.slices:
            _add_slices(assembly, module.slices, names[key], config.base_model, levels, inputs)
        else:
            assembly.tensors += _whole_module(module, names[key], config.base_model, levels, inputs)
    return assembly


def _whole_module(
    module: ModuleConfig, names: list[str], base: str | None, levels: list[Parameters], inputs: Inputs
) -> Iterator[OutputTensor]:
    entries = list(module.models or ())
    if base and inputs.index[base] not in [inputs.index[entry.model] for entry in entries]:
        entries.append(ModelEntry(model=base))
    group = _group(entries, base, levels, inputs)
    depths = tensor_names.stacks_of(names)
    for name in names:
        place = tensor_names.place_of(name)
        position = _position(place.layer, depths[place.stack]) if place else 0
        yield OutputTensor(name, group, [name] * len(entries), position)


def _add_slices(
    assembly: Assembly,
    slices: list[SliceConfig],
    names: list[str],
    base: str | None,
    levels: list[Parameters],
    inputs: Inputs,
) -> None:
    """Stacks the slices' layers. The first slice gives the tensors before the layers, and the last those after."""
    stacks = list(tensor_names.stacks_of(names))
    if len(stacks) != 1:
        raise InputError(f"`slices` needs one stack of layers, but the models have {stacks or 'none'}.", _NAME_MODULES)
    [stack] = stacks
    layers = [_names_by_layer(tensors, stack) for tensors in inputs.tensors[: inputs.num_merged]]
    _check_ranges(slices, layers, inputs)
    groups = [_group(each.sources, each.base_model or base, [each.parameters, *levels], inputs) for each in slices]

    def outside_layers(group: ModelGroup, before: bool) -> Iterator[OutputTensor]:
        for name in names:
            if not tensor_names.place_of(name) and tensor_names.comes_before_layers(name) == before:
                yield OutputTensor(name, group, [name] * len(group.models), 0)

    assembly.tensors += outside_layers(groups[0], before=True)
    origins = assembly.origins[stack] = []
    for piece, group in zip(slices, groups, strict=True):
        first, stop = piece.sources[0].layer_range
        for step in range(stop - first):
            taken = [LayerOrigin(inputs.index[each.model], each.layer_range[0] + step) for each in piece.sources]
            suffixes = {suffix for model, layer in taken for suffix in layers[model][layer]}
            for suffix in sorted(suffixes, key=tensor_names.natural_order):
                name = f"{stack}.{len(origins)}.{suffix}"
                input_names = [f"{stack}.{layer}.{suffix}" for _, layer in taken]
                assembly.tensors.append(OutputTensor(name, group, input_names, _position(step, stop - first)))
            origins.append(taken[group.base or 0])
    assembly.tensors += outside_layers(groups[-1], before=False)


def _check_ranges(slices: list[SliceConfig], layers: list[list[list[str]]], inputs: Inputs) -> None:
    sources = [source for piece in slices for source in piece.sources]
    ends_and_depths = [(source.layer_range[1], len(layers[inputs.index[source.model]])) for source in sources]
    for source, (end, depth) in zip(sources, ends_and_depths, strict=True):
        if end > depth:
            cause = f"{source.model} has {depth} layers, too few for {list(source.layer_range)}."
            raise InputError(cause, "Shorten the range. Layers count from 0, and a range leaves out its end.")
    if all(source.layer_range[0] == source.layer_range[1] for source in sources):
        raise InputError("The slices hold no layer.", "Give at least one a range that is not empty.")
    if all(end < depth for end, depth in ends_and_depths):
        end, depth = max(ends_and_depths)
        warn(f"No `layer_range` goes past {end}, so the last {depth - end} of {depth} layers are left out.")


def _group(entries: Sequence[ModelEntry], base: str | None, levels: list[Parameters], inputs: Inputs) -> ModelGroup:
    models = [inputs.index[entry.model] for entry in entries]
    position = models.index(inputs.index[base]) if base and inputs.index[base] in models else None
    return ModelGroup(models, [entry.parameters for entry in entries], position, levels)


def _names_by_layer(names: Collection[str], stack: str) -> list[list[str]]:
    """For each layer of the stack, the part of its tensors' names after the layer's number."""
    layers: list[list[str]] = [[] for _ in range(tensor_names.stacks_of(names).get(stack, 0))]
    for place in map(tensor_names.place_of, names):
        if place and place.stack == stack:
            layers[place.layer].append(place.rest)
    return layers


def _position(layer: int, num_layers: int) -> float:
    return layer / (num_layers - 1) if num_layers > 1 else 1
