"""The base model, reading text in the new vocabulary. It runs a layer at a time, straight from its files."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.core.progress import note, warn
from graft.tokenizer.change import Change
from graft.trainer.devices import keep_float32, start_jax
from graft.trainer.evaluation.streamed import StreamedDecoder, fits, run_layer
from graft.trainer.hardware import choose_platform
from graft.trainer.model.architecture import Architecture, Reach
from graft.trainer.model.decoder import RMSNorm, Weights, enter
from graft.trainer.model.loss import logits
from graft.trainer.model.names import FINAL_NORM
from graft.trainer.model.stored import StoredDecoder
from graft.trainer.planning.layout import choose_precision


class FrozenModel:
    def __init__(self, stored: StoredDecoder, change: Change) -> None:
        chip = start_jax(_usable_accelerator(), Host()).chip
        precision = choose_precision("auto", chip)
        keep_float32(precision, chip)
        note(f"Running {stored.model.name} on {chip.name}, in {precision}, to start the new rows.")
        self.model, self.source, self.new_places = stored.architecture, change.source, change.new_places
        self.decoder = StreamedDecoder(stored, precision, resident=fits(self.model, chip))
        self._kept = np.isin(np.arange(self.model.vocabulary), change.source)

    def embed(self, ids_BS: np.ndarray, rows_KD: Array) -> Array:
        old_BSD, places_BS = self.decoder.embed(np.maximum(self.source[ids_BS], 0)), self.new_places[ids_BS]
        return _with_new_rows(self.model, old_BSD, rows_KD, places_BS)

    def read(self, batches: list[Array], advance: Callable[[float], None], starts: list[int] | None = None) -> Array:
        """The last hidden states [N, D] of embedded batches. Each layer is read once, for them all.

        A row is one text, unless `starts` says where each of several begins.
        """
        batches, layout = list(batches), _layout(batches[0].shape[1], starts or [0])
        for index, reach in enumerate(self.model.reaches):
            weights = self.decoder.layer(index)
            for i, x_BSD in enumerate(batches):
                batches[i] = run_layer(self.model, reach, weights, x_BSD, *layout).block_until_ready()
                advance(x_BSD.shape[0] * x_BSD.shape[1] / self.model.layers)
            del weights
        states_ND = jnp.concatenate([self._normed(x_BSD) for x_BSD in batches])
        self.decoder.require_finite(states_ND, "its last layer")
        return states_ND

    def read_with_pullback(self, x_BSD: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The last hidden states, and a function from a loss's slope along them to its slope along `x_BSD`."""
        inputs, layout = [], _layout(x_BSD.shape[1], [0])
        for index, reach in enumerate(self.model.reaches):
            inputs.append(x_BSD)
            x_BSD = run_layer(self.model, reach, self.decoder.layer(index), x_BSD, *layout).block_until_ready()
        states_ND, through_norm = jax.vjp(self._normed, x_BSD)

        def pull_back(slope_ND: Array) -> Array:
            [slope] = through_norm(slope_ND)
            for index, reach in reversed(list(enumerate(self.model.reaches))):
                slope = _pull_back(self.model, reach, self.decoder.layer(index), inputs[index], layout, slope)
                slope.block_until_ready()  # or the next layers would pile up in memory
            return slope

        return states_ND, pull_back

    def old_logits(self, batches: list[Array], targets_BN: np.ndarray) -> Array:
        """[2, all N]: log Z over the old tokens that stay, and the target's logit, or 0 if it is a new token."""
        sums = [jnp.array([[-jnp.inf], [0]]).repeat(len(targets), axis=1) for targets in targets_BN]
        for first, head_VD in self.decoder.head_blocks():
            if (kept_V := self._kept[first : first + len(head_VD)]).any():
                for i, targets_N in enumerate(self.source[targets_BN] - first):
                    sums[i] = _add_block(self.model, head_VD, kept_V, batches[i], targets_N, sums[i])
                jax.block_until_ready(sums)
        return jnp.concatenate(sums, axis=1)

    def _normed(self, x_BSD: Array) -> Array:
        return _normed(self.model, self.decoder.read(FINAL_NORM), x_BSD)


def _usable_accelerator() -> str:
    try:
        return choose_platform("auto")
    except InputError as error:
        warn(f"{error.cause} The new rows are started on the CPU instead, which is slower.")
        return "cpu"


def _layout(length: int, starts: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Segments and positions."""
    segments = np.searchsorted(starts, np.arange(length), side="right") - 1
    return segments, np.arange(length) - np.array(starts)[segments]


@partial(jax.jit, static_argnums=0)
def _with_new_rows(model: Architecture, old_BSD: Array, rows_KD: Array, places_BS: Array) -> Array:
    return jnp.where(places_BS[..., None] < 0, old_BSD, enter(model, rows_KD[places_BS], old_BSD.dtype.name))


@partial(jax.jit, static_argnums=0)
def _normed(model: Architecture, weight: Array, x_BSD: Array) -> Array:
    return RMSNorm(model, weight)(x_BSD.astype(jnp.float32)).reshape(-1, model.width)


@partial(jax.jit, static_argnums=(0, 1))
def _pull_back(model: Architecture, reach: Reach, weights: Weights, x: Array, layout: tuple, slope: Array) -> Array:
    return jax.vjp(lambda x: run_layer(model, reach, weights, x, *layout), x)[1](slope)[0]


@partial(jax.jit, static_argnums=0)
def _add_block(model: Architecture, head_VD: Array, kept_V: Array, x_ND: Array, targets_N: Array, sums: Array) -> Array:
    logits_VN = logits(x_ND.astype(head_VD.dtype), head_VD, model.logit_cap)
    chosen_N = jnp.take_along_axis(logits_VN, targets_N[None], 0, "fill", 0, wrap_negative_indices=False)[0]
    log_z_N = jax.nn.logsumexp(jnp.where(kept_V[:, None], logits_VN, -jnp.inf), axis=0)
    return jnp.stack([jnp.logaddexp(sums[0], log_z_N), sums[1] + chosen_N])
