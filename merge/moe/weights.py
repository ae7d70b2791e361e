"""The tensors of a mixture of experts, read from the dense models as they are written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from graft.merge.moe.config import MoeConfig
from graft.models.decoder import StoredDecoder
from graft.models.families.family import DOWN
from graft.models.health import HEAL_FIX, is_finite
from graft.models.params import EMBEDDING, Role
from graft.models.stored_layout import StoredTensor
from graft.weights.dtypes import Overflow, cast, parse_dtype
from graft.weights.header import Tensor
from graft.weights.reader import Derived


@dataclass(frozen=True)
class _Source:
    decoder: StoredDecoder
    name: str
    noise: float = 0
    scale: float = 1

    def read(self, start: int, stop: int, ahead: bool) -> np.ndarray:
        weights = self.decoder.weights
        values = weights.read_flat(self.name, start, stop, ahead=ahead)
        if values.size and not is_finite(values, weights.tensors[self.name].dtype):
            raise Overflow(f"{self.name} of {self.decoder.model.name} holds a value that is not finite.", HEAL_FIX)
        return values


class MixtureWeights(Derived):
    """The experts give the MLPs, and the base gives the rest. Set `routers` before they are read."""

    routers: np.ndarray  # [layers, experts, hidden size]

    def __init__(
        self, config: MoeConfig, tensors: dict[str, StoredTensor], base: StoredDecoder, experts: Sequence[StoredDecoder]
    ) -> None:
        super().__init__(base.weights)
        self.seed, self.tensors, self.computed = config.seed, {}, set(tensors)
        self._sources: dict[str, _Source] = {}
        self._router_layers: dict[str, int] = {}
        for name, tensor in tensors.items():
            [(part, _)] = tensor.parts
            local_name = part.param.local_name.replace("experts.", "")
            like = base.layout.tensor_name(local_name, part.layer)
            if part.param.role is Role.ROUTER and part.layer is not None:
                self._router_layers[name], like = part.layer, base.layout.tensor_name(EMBEDDING)
            elif tensor.expert is None:
                self._sources[name] = _Source(base, like)
            else:
                decoder, expert = experts[tensor.expert], config.experts[tensor.expert]
                source = _Source(decoder, decoder.layout.tensor_name(local_name, part.layer), expert.noise_scale or 0)
                if part.param.local_name == DOWN and expert.residual_scale is not None:
                    source = replace(source, scale=expert.residual_scale)
                self._sources[name] = source
            dtype = parse_dtype(config.dtype) if config.dtype else base.weights.tensors[like].dtype
            self.tensors[name] = Tensor(name, dtype, tensor.shape)

    def prefetch(self, name: str, start: int, stop: int) -> None:
        if source := self._sources.get(name):
            source.decoder.weights.prefetch(source.name, start, stop)

    def read_flat(
        self, name: str, start: int, stop: int, out: np.ndarray | None = None, *, ahead: bool = True
    ) -> np.ndarray:
        source = self._sources.get(name)
        if source and not source.noise and source.scale == 1 and out is None:  # a copy needs no float32
            return cast(source.read(start, stop, ahead), self.tensors[name].dtype, name)
        return super().read_flat(name, start, stop, out, ahead=ahead)

    def compute(self, name: str, rows: range, ahead: bool) -> np.ndarray:
        if name in self._router_layers:
            return self.routers[self._router_layers[name], rows.start : rows.stop]
        source, width = self._sources[name], self.row_size(name)
        values = source.read(rows.start * width, rows.stop * width, ahead).astype(np.float32).reshape(-1, width)
        if source.noise:
            key = xxhash.xxh3_64_intdigest(name.encode())
            for row, values_of_row in zip(rows, values, strict=True):
                random = np.random.default_rng([self.seed, key, row])
                values_of_row += source.noise * random.standard_normal(width, np.float32)
        values *= source.scale
        return values
