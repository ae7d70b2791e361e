"""Turns `models`, `slices` and `modules` into a list of output tensors, each with the tensors it is made from."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.merge.config import MergekitConfig, ModelEntry, ModuleConfig, SliceConfig
from graft.merge.inputs import Inputs
from graft.merge.parameters import Parameters
from graft.models import tensor_names
from graft.models.modules import TEXT_DECODER, is_in_decoder, listed_module
from graft.models.transformers_api import MAX_LAYERS

_NAME_MODULES = "Under `modules`, name each part as its tensors do (as in vision_tower), and the rest `text_decoder`."


@dataclass(frozen=True)
class ModelGroup:
    """The models that are merged with each other in one slice."""

    models: list[int]  # indices into `Inputs.models`
    parameters: list[Parameters]  # each one's own
    base: int | None  # its position in `models`
    levels: list[Parameters]  # the slice's parameters, the module's, and the file's
    is_copied: bool = False  # its one model's tensors do not go through the method


_FIRST_MODEL_ALONE = ModelGroup([0], [{}], None, [], is_copied=True)  # for the modules that text models lack


@dataclass(frozen=True, slots=True)
class OutputTensor:
    """An output tensor's name, and where its values come from."""

    name: str
    group: ModelGroup
    position: float  # of its layer in the slice, from 0 to 1, for gradients
    layers: tuple[int, ...] = ()  # in a slice, the layer that each of the group's models gives

    @property
    def input_names(self) -> list[str]:
        """The tensor's name in each of the group's models."""
        if not self.layers or not (place := tensor_names.place_of(self.name)):
            return [self.name] * len(self.group.models)
        names = {layer: f"{place.stack}.{layer}.{place.rest}" for layer in set(self.layers)}
        return [names[layer] for layer in self.layers]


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
    modules = config.modules or {TEXT_DECODER: config}
    names: dict[str, list[str]] = defaultdict(list)
    decoder = "default" if "default" in modules else TEXT_DECODER  # mergekit's model cards name a lone module so
    is_sliced = decoder in modules and bool(modules[decoder].slices)
    for name in sorted(_names_to_write(inputs, is_sliced), key=tensor_names.natural_order):
        module_name = listed_module(name, inputs.configs[0], modules)
        names[decoder if module_name == TEXT_DECODER else module_name].append(name)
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


def _names_to_write(inputs: Inputs, is_sliced: bool) -> set[str]:
    """Returns the names of the inputs' tensors, without those for which the output has no place."""
    drafts_fit = not is_sliced and (not any(inputs.drafts) or inputs.have_one_depth)
    names: set[str] = set()
    for model in range(inputs.num_merged):
        own = set(inputs.tensors[model])
        if inputs.is_text_only[0] and not inputs.is_text_only[model]:
            own = {name for name in own if is_in_decoder(name, inputs.configs[model])}
        if len(own) < len(inputs.tensors[model]):
            note(f"Only the text decoder of {inputs.names[model]} is merged, since {inputs.names[0]} has nothing else.")
        names |= own if drafts_fit else own - inputs.drafts[model]
    if any(inputs.drafts) and not drafts_fit:
        note("The draft (MTP) layers are left out, since they were trained for another stack of layers.")
    return names


def _whole_module(
    module: ModuleConfig, names: list[str], base: str | None, levels: list[Parameters], inputs: Inputs
) -> Iterator[OutputTensor]:
    entries = list(module.models or ())
    if base and inputs.index[base] not in [inputs.index[entry.model] for entry in entries]:
        entries.append(ModelEntry(model=base))
    yield from _unsliced(names, _group(entries, base, levels, inputs), inputs)


def _unsliced(names: list[str], group: ModelGroup, inputs: Inputs) -> Iterator[OutputTensor]:
    """A gradient ends at the decoder's last layer, and the draft layers after it take that value too."""
    depths = tensor_names.stacks_of(names) | tensor_names.stacks_of(set(names) - inputs.output_drafts)
    is_text_only = all(inputs.is_text_only[model] for model in group.models)
    for name in names:
        place = tensor_names.place_of(name)
        position = min(1, _position(place.layer, depths[place.stack])) if place else 0
        if is_text_only and not is_in_decoder(name, inputs.configs[0]):
            yield OutputTensor(name, _FIRST_MODEL_ALONE, position)
        else:
            yield OutputTensor(name, group, position)


def _add_slices(
    assembly: Assembly,
    slices: list[SliceConfig],
    names: list[str],
    base: str | None,
    levels: list[Parameters],
    inputs: Inputs,
) -> None:
    """Stacks the slices' layers. The first slice gives the tensors before the layers, and the last those after.

    Beside a decoder, other modules such as a vision tower are not sliced. They come from the first slice too.
    """
    others = [name for name in names if not is_in_decoder(name, inputs.configs[0])]
    if len(others) == len(names):
        others = []
    names = sorted(set(names) - set(others), key=tensor_names.natural_order)
    stacks = list(tensor_names.stacks_of(names))
    if len(stacks) != 1:
        raise InputError(f"`slices` needs one stack of layers, but the models have {stacks or 'none'}.", _NAME_MODULES)
    [stack] = stacks
    layers: list[list[list[str]]] = []
    for model in range(inputs.num_merged):
        own = _names_by_layer(inputs.tensors[model].keys() - inputs.drafts[model], stack)
        layers.append(layers[layers.index(own)] if own in layers else own)
    _check_ranges(slices, layers, inputs)
    groups = [_group(each.sources, each.base_model or base, [each.parameters, *levels], inputs) for each in slices]

    def outside_layers(group: ModelGroup, before: bool) -> Iterator[OutputTensor]:
        for name in names:
            if not tensor_names.place_of(name) and tensor_names.comes_before_layers(name) == before:
                yield OutputTensor(name, group, 0)

    assembly.tensors += outside_layers(groups[0], before=True)
    origins = assembly.origins[stack] = []
    for piece, group in zip(slices, groups, strict=True):
        first, stop = piece.sources[0].layer_range
        for step in range(stop - first):
            taken = [LayerOrigin(inputs.index[each.model], each.layer_range[0] + step) for each in piece.sources]
            suffixes = {suffix for model, layer in taken for suffix in layers[model][layer]}
            numbers = tuple(layer for _, layer in taken)
            for suffix in sorted(suffixes, key=tensor_names.natural_order):
                name = f"{stack}.{len(origins)}.{suffix}"
                assembly.tensors.append(OutputTensor(name, group, _position(step, stop - first), numbers))
            origins.append(taken[group.base or 0])
    assembly.tensors += outside_layers(groups[-1], before=False)
    assembly.tensors += _unsliced(others, groups[0], inputs)


def _check_ranges(slices: list[SliceConfig], layers: list[list[list[str]]], inputs: Inputs) -> None:
    sources = [source for piece in slices for source in piece.sources]
    if (count := sum(len(range(*piece.sources[0].layer_range)[: MAX_LAYERS + 1]) for piece in slices)) > MAX_LAYERS:
        raise InputError(f"The slices hold {count:,} layers or more.", f"Give them at most {MAX_LAYERS:,} in all.")
    ends_and_depths = [(source.layer_range[1], len(layers[inputs.index[source.model]])) for source in sources]
    for source, (end, depth) in zip(sources, ends_and_depths, strict=True):
        if end > depth:
            cause = f"{source.model} has {depth} layers, too few for {list(source.layer_range)}."
            if inputs.drafts[inputs.index[source.model]]:
                cause += " Its draft (MTP) layers do not count."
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
    return list(map(sorted, layers))


def _position(layer: int, num_layers: int) -> float:
    return layer / (num_layers - 1) if num_layers > 1 else 1
