"""How a model's files hold the parameters of the table: under which names, and fused, transposed or split by expert."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graft.models.architecture import Architecture
from graft.models.params import FINAL_NORM, HEAD, Param, param_table
from graft.models.stacks import LAYER_PREFIX
from graft.weights.fused import Placement


@dataclass(frozen=True)
class Stored:
    """A tensor of each layer that is not simply one parameter under the table's name.

    A `*` in its name stands for an expert's number. Several `params` are joined along their outputs.
    """

    name: str
    params: tuple[str, ...]
    interleaved: bool = False  # the parameters take turns, output by output
    transposed: bool = False  # it is [inputs, outputs]


def renamed(names: Mapping[str, str]) -> tuple[Stored, ...]:
    """Describes tensors that differ from the table only in their names, which are the keys."""
    return tuple(Stored(name, (param,)) for name, param in names.items())


@dataclass(frozen=True)
class ParamTensor:
    """One layer's part of a parameter, or a whole parameter that belongs to no layer."""

    param: Param
    index: int | None = None  # along the layer axis

    @property
    def layer(self) -> int | None:
        return None if self.index is None else self.param.layers[self.index]


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a model's files. It holds one part as it is, or several parts each in its place."""

    shape: tuple[int, ...]
    parts: tuple[tuple[ParamTensor, Placement | None], ...]
    expert: int | None = None  # if it holds only this expert of its part


@dataclass(frozen=True)
class TensorLayout:
    """How a model's files name and divide the decoder's tensors."""

    decoder_prefix: str = "model."
    head_prefix: str = ""
    stored: tuple[Stored, ...] = ()

    def tensor_name(self, local_name: str, layer: int | str | None = None) -> str:
        """Returns a name with the files' prefix, and with the layer's number if it is within a layer."""
        if layer is not None:
            return f"{self.decoder_prefix}{LAYER_PREFIX}{layer}.{local_name}"
        return (self.head_prefix if local_name == HEAD else self.decoder_prefix) + local_name

    def param_tensors(self, architecture: Architecture) -> dict[str, ParamTensor]:
        """Returns the table's tensors, named with the files' prefixes, in the order in which the model uses them."""
        parts = []
        for param in param_table(architecture).values():
            parts += [ParamTensor(param, index) for index in range(len(param.layers))] or [ParamTensor(param)]

        def depth(part: ParamTensor) -> float:
            if part.layer is not None:
                return part.layer
            return math.inf if part.param.name in (FINAL_NORM, HEAD) else -1

        return {self.tensor_name(part.param.local_name, part.layer): part for part in sorted(parts, key=depth)}

    def tensors(self, architecture: Architecture) -> dict[str, StoredTensor]:
        """Returns the tensors that the files hold, by name, in the order in which the model uses them."""
        places = {name: self.place(architecture, param) for name, param in param_table(architecture).items()}
        tensors: dict[str, StoredTensor] = {}
        for part in self.param_tensors(architecture).values():
            local_name, placement = places[part.param.name]
            for name, tensor in _stored_tensors(self.tensor_name(local_name, part.layer), part, placement):
                tensors[name] = replace(tensor, parts=tensors[name].parts + tensor.parts) if name in tensors else tensor
        return tensors

    def place(self, architecture: Architecture, param: Param) -> tuple[str, Placement | None]:
        """Returns the local name of the tensor that holds a parameter, and its place there if it is fused."""
        stored = next((stored for stored in self.stored if param.layers and param.local_name in stored.params), None)
        if not stored:
            return param.local_name, None
        if len(stored.params) == 1 and not stored.transposed:
            return stored.name, None
        table, prefix = param_table(architecture), param.name.removesuffix(param.local_name)
        is_bias = param.name.endswith(".bias")
        sizes = [table[prefix + name].shape[-1 if is_bias else -2] for name in stored.params]
        number, total = stored.params.index(param.local_name), sum(sizes)
        in_one_run = sum(sizes[:number]), sum(sizes[: number + 1]), 1
        span = (number, total, len(sizes)) if stored.interleaved else in_one_run
        return stored.name, Placement(-1 if is_bias or stored.transposed else -2, *span, total, stored.transposed)


def _stored_tensors(name: str, part: ParamTensor, placement: Placement | None) -> Iterator[tuple[str, StoredTensor]]:
    shape = part.param.tensor_shape
    if "*" in name:
        for expert in range(shape[0]):
            yield name.replace("*", str(expert)), StoredTensor(shape[1:], ((part, None),), expert)
    else:
        yield name, StoredTensor(placement.fused_shape(shape) if placement else shape, ((part, placement),))


PLAIN_LAYOUT = TensorLayout()
PLAIN_LAYOUTS = (PLAIN_LAYOUT, TensorLayout(""))  # transformers also loads a decoder that was saved on its own
