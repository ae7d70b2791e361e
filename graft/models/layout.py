"""Shows one model's tensors in another's layout: its prefixes, its names, and its experts fused or split."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.conversions import NUMBER, Form, Loaded, conversions_of
from graft.models.folder import Model
from graft.models.modules import is_in_decoder
from graft.models.params import HEAD
from graft.models.rearranged import Rearranged, View
from graft.models.tensor_names import is_head
from graft.weights.dtypes import NUMPY
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint

Parts = dict[str, Loaded]  # the stored tensors of one parameter, by name

_EXPERTS = re.compile(r"(.*\.experts)\.(\d+\.)?")
_RESAVE = "Load each with transformers and save it again, so that both have one layout."


class Layout:
    """How one model's files name and divide the parameters that transformers loads."""

    def __init__(self, tensors: Mapping[str, Tensor], config: ModelConfig) -> None:
        self.tensors, self.config, self.conversions = tensors, config, conversions_of(config)
        self.parameters: dict[str, Parts] = defaultdict(dict)
        for name in tensors:
            loaded = self.conversions.load(name)
            self.parameters[loaded.parameter][name] = loaded

    def find(self, parameter: str) -> Parts:
        """Returns the tensors that hold a parameter, which is named without prefixes."""
        if parameter in self.parameters:
            return self.parameters[parameter]
        # A file may hold the loaded name itself, which a careless rule then renames once more.
        return {self._unconverted[parameter]: Loaded(parameter)} if parameter in self._unconverted else {}

    def find_in_any_layer(self, parameter: str) -> tuple[Parts, str | None]:
        """Returns the parameter's tensors, or else those of its like in another layer, with the layer that is meant."""
        number = NUMBER.search(parameter)
        if (parts := self.find(parameter)) or not number:
            return parts, None
        like = self._by_pattern.get(_with_layer(parameter, "*"))
        return (self.parameters[like], number[0]) if like else ({}, None)

    @cached_property
    def decoder_prefix(self) -> str:
        names = (name for name in self.tensors if is_in_decoder(name, self.config) and not is_head(name))
        prefixes = Counter(name.removesuffix(self.conversions.without_prefix(name)) for name in names)
        return max(prefixes, key=prefixes.__getitem__, default="")

    @cached_property
    def head(self) -> str:
        """The name of the head's weight, or the name that it would have if it were stored."""
        stored = (name for name in self.tensors if is_head(name) and is_in_decoder(name, self.config))
        prefix = "language_model." if self.decoder_prefix.startswith("language_model.") else ""
        return next(stored, prefix + HEAD)

    @cached_property
    def _unconverted(self) -> dict[str, str]:
        return {self.conversions.without_prefix(name): name for name in self.tensors}

    @cached_property
    def _by_pattern(self) -> dict[str, str]:
        return {_with_layer(parameter, "*"): parameter for parameter in self.parameters}


def in_layout_of(model: Model, target: Model) -> Checkpoint:
    """Returns the model's weights with the names and shapes that `target` stores the same parameters under.

    A tensor that the target lacks gets a name that fits its layout. Models with no config are left as they are.
    """
    weights, theirs = model.weights, target.weights.tensors
    has_types = all(each.owns_folder and each.config.model_type for each in (model, target))
    if not has_types or weights.tensors is theirs or _shapes(weights.tensors) == _shapes(theirs):
        return weights
    source, layout = Layout(weights.tensors, model.config), Layout(theirs, target.config)
    views: dict[str, View] = {}
    try:
        for parameter, parts in source.parameters.items():
            for view in _views(parameter, parts, source, layout):
                if (other := views.setdefault(view.tensor.name, view)) is not view:
                    cause = f"It holds both {other.sources[0]} and {view.sources[0]}, which are one tensor"
                    raise InputError(cause, "Remove the one that is out of date.")
        _check_experts_agree(views, theirs)
    except InputError as error:
        cause = f"{model.name} cannot be read in the layout of {target.name}. {error.cause}."
        raise InputError(cause, error.mend) from None
    is_unchanged = views == {name: View(tensor, (name,)) for name, tensor in weights.tensors.items()}
    return weights if is_unchanged else Rearranged(weights, views)


def as_loaded(weights: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Returns the weights in the shapes that the running model has. Fused experts keep the name of their first tensor.

    A tensor of the form OTHER stays as it is stored.
    """
    layout, views = Layout(weights.tensors, config), []
    for parts in layout.parameters.values():
        for name, loaded in parts.items():
            tensor = weights.tensors[name]
            if loaded.form is Form.EXPERT:
                views.append(
                    _fused(parts, layout, min(parts, key=lambda part: (parts[part].expert, parts[part].piece)))
                )
                break
            is_turned = loaded.form is Form.TRANSPOSED
            if loaded.form is Form.EITHER_WAY:
                is_turned = tensor.shape[-2 if "down" in name else -1] != config.hidden_size
            views.append(_transposed(tensor, name) if is_turned else _renamed(tensor, name))
    return Rearranged(weights, {view.tensor.name: view for view in views})


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _views(parameter: str, parts: Parts, source: Layout, target: Layout) -> Iterator[View]:
    """Yields the tensors of one parameter of `source`, as `target` would store them."""
    first, ours = next(iter(parts.items()))
    if ours.form is not Form.EITHER_WAY and parts.keys() <= target.tensors.keys():
        yield from (View(source.tensors[name], (name,)) for name in parts)
        return
    wanted, layer = target.find_in_any_layer(parameter)
    if not wanted and len(parts) == 1:  # it may be stored under its loaded name; see `Layout.find`
        wanted, layer = target.find_in_any_layer(source.conversions.without_prefix(first))
        ours = Loaded(parameter) if wanted else ours
    if not wanted:
        yield from (_renamed(source.tensors[name], _fitting_name(name, source, target)) for name in parts)
        return

    example, theirs = next(iter(wanted.items()))
    names = {loaded.piece: _with_layer(name, layer) for name, loaded in wanted.items()}
    forms = {ours.form, theirs.form}
    tensor = source.tensors[first]
    if Form.EITHER_WAY in forms and forms <= {Form.EITHER_WAY, Form.PLAIN}:
        turned = _transposed(tensor, names[0])
        is_turned = tensor.shape != turned.tensor.shape == target.tensors[example].shape
        yield turned if is_turned else _renamed(tensor, names[0])
    elif len(forms) == 1 and all(loaded.piece in names for loaded in parts.values()):
        for name, loaded in parts.items():
            yield _renamed(source.tensors[name], _with_expert(names[loaded.piece], loaded.expert))
    elif tensor.dtype not in NUMPY or Form.PLAIN not in forms or Form.OTHER in forms:
        raise InputError(f"graft cannot convert {first} to {example}", _RESAVE)
    elif Form.TRANSPOSED in forms:
        yield _transposed(tensor, names[0])
    elif ours.form is Form.EXPERT:
        yield _fused(parts, source, names[0])
    else:
        yield from _split(tensor, names, theirs.num_pieces)


def _fitting_name(name: str, source: Layout, target: Layout) -> str:
    """Names a tensor that the target lacks."""
    if source.decoder_prefix == target.decoder_prefix or not is_in_decoder(name, source.config):
        return name
    head = source.head.removesuffix("weight")
    if name.startswith(head):
        return target.head.removesuffix("weight") + name.removeprefix(head)
    if name.startswith(source.decoder_prefix):
        return target.decoder_prefix + name.removeprefix(source.decoder_prefix)
    return name


def _renamed(tensor: Tensor, name: str) -> View:
    return View(replace(tensor, name=name), (tensor.name,))


def _transposed(tensor: Tensor, name: str) -> View:
    shape = (*tensor.shape[:-2], *reversed(tensor.shape[-2:]))
    return View(Tensor(name, tensor.dtype, shape), (tensor.name,), transposed=len(shape) > 1)


def _fused(parts: Parts, source: Layout, name: str) -> View:
    order = sorted(parts, key=lambda part: (parts[part].expert or 0, parts[part].piece))
    first, num_pieces = source.tensors[order[0]], parts[order[0]].num_pieces
    num_experts = -(-len(order) // num_pieces)
    expected = [(expert, piece) for expert in range(num_experts) for piece in range(num_pieces)]
    are_alike = all(replace(source.tensors[part], name=first.name) == first for part in order)
    if [(parts[part].expert, parts[part].piece) for part in order] != expected or not are_alike or not first.shape:
        cause = f"Of {first.name} and the other experts' tensors, some are missing or differ in shape or dtype"
        raise InputError(cause, "Download or copy the model again.")
    shape = (num_experts, num_pieces * first.shape[0], *first.shape[1:])
    return View(Tensor(name, first.dtype, shape), tuple(order))


def _split(fused: Tensor, names: dict[int, str], num_pieces: int) -> Iterator[View]:
    if len(fused.shape) < 2 or fused.shape[1] % num_pieces or len(names) != num_pieces:
        raise InputError(f"{fused.name} {list(fused.shape)} cannot be split into {min(names.values())}", _RESAVE)
    shape = (fused.shape[1] // num_pieces, *fused.shape[2:])
    for expert in range(fused.shape[0]):
        for piece in range(num_pieces):
            tensor = Tensor(_with_expert(names[piece], expert), fused.dtype, shape)
            yield View(tensor, (fused.name,), (expert * num_pieces + piece) * tensor.size)


def _check_experts_agree(ours: Mapping[str, View], theirs: Mapping[str, Tensor]) -> None:
    """Refuses experts that are still fused in one model and split in the other, since no loader takes both."""

    def split_modules(names: Mapping[str, object]) -> dict[str, bool]:
        is_split: dict[str, bool] = defaultdict(bool)
        for match in filter(None, map(_EXPERTS.match, names)):
            is_split[match[1]] |= bool(match[2])
        return is_split

    in_theirs = split_modules(theirs)
    for module, is_split in split_modules(ours).items():
        if in_theirs.get(module, is_split) != is_split:
            cause = f"{module} is fused in one and split in the other, and transformers loads only one of the two"
            raise InputError(cause, "Use models that were saved by the same version of transformers.")


def _with_layer(name: str, layer: str | None) -> str:
    return name if layer is None else NUMBER.sub(layer, name, count=1)


def _with_expert(name: str, expert: int | None) -> str:
    """Replaces the last number in a name."""
    if expert is None:
        return name
    *_, last = NUMBER.finditer(name)
    return f"{name[: last.start()]}{expert}{name[last.end() :]}"
