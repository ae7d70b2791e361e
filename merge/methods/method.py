"""What a merge method is, and what it sees of a tensor."""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, dataclass_transform

import numpy as np


class Tile(NamedTuple):
    """The same short stretch of the flattened tensor from every input."""

    x: np.ndarray  # float32 [inputs, values], the base first if there is one. A method may overwrite it.
    start: int  # the flat index of its first value
    part: int  # a part's tiles come in order, on one thread
    opens_part: bool


Combine = Callable[[Tile], np.ndarray]
Limits = tuple[tuple[str, float, float], ...]  # parameters, each with its lowest and highest value


class Tiles(Protocol):
    """One tensor of every input."""

    shape: tuple[int, ...]
    size: int
    inputs: int  # the base included
    has_base: bool
    parts: int

    @property
    def keys(self) -> np.ndarray:
        """A uint64 for each input, to key random draws."""

    def total(
        self,
        add: Callable[[Tile, np.ndarray], None],
        shape: tuple[int, ...],
        dtype: type = float,
        *,
        fixed: bool = False,
    ) -> np.ndarray:
        """One pass: `add` adds each tile's statistics to an array that starts as zeros.

        A `fixed` total depends on none of the method's numbers, so a search finds it only once.
        """


def per_model(default: Any = MISSING) -> Any:
    """Declares a parameter that has a value for each input other than the base. It arrives as an array."""
    return field(default=default, metadata={"per_model": True})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Method:
    """The mathematics of a merge. Its annotated attributes are the YAML's `parameters`, resolved for one tensor.

    To refuse a value, raise ValueError from `__post_init__`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    base: ClassVar[Literal["needed", "optional", "ordinary"]] = "ordinary"
    models: ClassVar[tuple[int, float]] = (1, math.inf)  # fewest and most, beside the base
    limits: ClassVar[Limits] = ()
    is_random: ClassVar[bool] = False  # whether the seed changes its result
    only_in_last_pass: ClassVar[tuple[str, ...]] = ()  # the parameters that no total depends on

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)

    def merge(self, tiles: Tiles) -> Combine:
        """Gathers statistics with `tiles.total`, and returns the function that makes a tile's output.

        The engine calls this anew for each pass, on any host, so it must depend on nothing else.
        """
        raise NotImplementedError

    def passes(self) -> int:
        """How often the inputs are read, for estimates."""
        return 1

    def unit(self, shape: tuple[int, ...]) -> int:
        """A tile holds a multiple of this many values: `shape[-1]` gives whole rows."""
        return 1

    def histograms(self) -> int:
        """How many histograms for each input it holds at once, for the memory budget."""
        return 0

    def among(self, kept: list[int]) -> Self:
        """Returns the same method for only the models at these positions."""
        names = [parameter.name for parameter in fields(self) if parameter.metadata.get("per_model")]
        return replace(self, **{name: getattr(self, name)[kept] for name in names})
