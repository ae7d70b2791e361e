"""Interpolation along great circles. Shoemake 1985, "Animating rotation with quaternion curves"."""

import math

import numpy as np

from graft.merge.methods.algebra import gram_matrix, last_axis, linear_combination, vectors
from graft.merge.methods.method import Combine, Method, Tile, Tiles, per_model


def arc_weights(cosine: np.ndarray, t: float, straight: np.ndarray) -> np.ndarray:
    """sin((1-t)θ)/sin θ and sin(tθ)/sin θ; or 1-t and t where `straight`."""
    angle = np.arccos(np.where(straight, 0, cosine))
    return np.array([np.where(straight, share, np.sin(share * angle) / np.sin(angle)) for share in (1 - t, t)])


class Slerp(Method):
    """out = (sin((1-t)θ)·b + sin(tθ)·x) / sin θ, where θ is the angle between b and x. Linear if they nearly align."""

    base = "needed"
    models = (1, 1)
    limits = (("t", 0, 1),)
    t: float

    def passes(self) -> int:
        return 2

    def merge(self, tiles: Tiles) -> Combine:
        gram = gram_matrix(tiles)
        norms = np.sqrt(gram.diagonal())
        cosine = gram[0, 1] / np.where(norms > 1e-8, norms, 1).prod()
        return linear_combination(arc_weights(cosine, self.t, straight=abs(cosine) > 0.9995))


class NuSlerp(Method):
    """Slerp of two models, or of their differences from a base, at t = w_2 / (w_1 + w_2).

    There is one angle for the tensor. With `nuslerp_flatten` false there is one for each row, or with
    `nuslerp_row_wise` as well (the name is mergekit's) one for each column.
    """

    base = "optional"
    models = (2, 2)
    weight: np.ndarray = per_model()
    nuslerp_flatten: bool = True
    nuslerp_row_wise: bool = False

    def passes(self) -> int:
        return 2 if self.nuslerp_flatten or self.nuslerp_row_wise else 1

    def unit(self, shape: tuple[int, ...]) -> int:
        if self.nuslerp_flatten:
            return 1
        return math.prod(shape[1:]) if self.nuslerp_row_wise else last_axis(shape)

    def merge(self, tiles: Tiles) -> Combine:
        if self.nuslerp_flatten:
            return linear_combination(self._weights(gram_matrix(tiles, tiles.has_base)), tiles.has_base)
        width = self.unit(tiles.shape)

        def matrices(tile: Tile) -> np.ndarray:
            return vectors(tile, tiles.has_base).reshape(2, -1, width)

        def add_column_products(tile: Tile, gram: np.ndarray) -> None:
            v = matrices(tile)
            gram += np.einsum("irc,krc->ikc", v, v, dtype=float)

        by_column = (
            self._weights(tiles.total(add_column_products, (2, 2, width), fixed=True))
            if self.nuslerp_row_wise
            else None
        )

        def combine(tile: Tile) -> np.ndarray:
            v = matrices(tile)
            w = self._weights(np.einsum("irc,krc->ikr", v, v))[..., None] if by_column is None else by_column
            out = (w[0] * v[0] + w[1] * v[1]).ravel()
            return out + tile.x[0] if tiles.has_base else out

        return combine

    def _weights(self, gram: np.ndarray) -> np.ndarray:
        gram = gram.astype(float)
        t = self.weight[1] / self.weight.sum() if abs(self.weight.sum()) >= 1e-6 else 0.5
        cosine = gram[0, 1] / np.sqrt(np.maximum(gram[0, 0], 1e-14) * np.maximum(gram[1, 1], 1e-14))
        return arc_weights(cosine, t, straight=1 - cosine**2 <= 1e-16).astype(np.float32)


class MultiSlerp(Method):
    """out = (Σ w_i‖v_i‖) · M/‖M‖ with M = Σ w_i v_i/‖v_i‖, over the models or their differences from a base.

    One model is copied. If two cancel, they are added linearly.
    """

    base = "optional"
    limits = (("eps", 0, 1),)
    weight: np.ndarray = per_model()
    normalize_weights: bool = True
    eps: float = 1e-8

    def __post_init__(self) -> None:
        if self.normalize_weights and abs(self.weight.sum()) < 1e-8:
            raise ValueError("the weights sum to zero, so `normalize_weights` cannot divide by their sum")

    def passes(self) -> int:
        return 2

    def merge(self, tiles: Tiles) -> Combine:
        if len(self.weight) == 1:
            return lambda tile: tile.x[-1]
        w = self.weight / self.weight.sum() if self.normalize_weights else self.weight
        gram = gram_matrix(tiles, tiles.has_base)
        norms = np.sqrt(gram.diagonal())
        mix = w / (norms + self.eps)
        length = np.sqrt(max(mix @ gram @ mix, 0))
        if length >= self.eps:
            return linear_combination(mix * (w @ norms) / length, tiles.has_base)
        if len(w) > 2 and (w * norms).any():
            raise ValueError("the models' directions cancel, so they have no spherical mean")
        return linear_combination(w, tiles.has_base)
