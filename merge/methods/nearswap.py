"""NearSwap."""

import numpy as np

from graft.merge.methods.method import Combine, Method, Tile, Tiles


class NearSwap(Method):
    """out = b + d · min(t / |d|, 1): takes the other model's entries where they are within `t` of the base's.

    It comes from the model card of alchemonaut/QuartetAnemoi-70B-t0.0001.
    """

    base = "needed"
    models = (1, 1)
    limits = (("t", 0, 1),)
    t: float

    def merge(self, tiles: Tiles) -> Combine:
        def combine(tile: Tile) -> np.ndarray:
            base, other = tile.x
            d = other - base
            return base + d * (self.t / np.maximum(np.abs(d), 1e-6)).clip(0, 1)

        return combine
