"""The states that enter each layer's MLP. They are what a router sees, once experts have taken the MLP's place.

S sequence, L layers, D hidden size.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.hosts import Host
from graft.core.progress import Bar, progress
from graft.models.architecture import Architecture, Layer
from graft.models.decoder import StoredDecoder
from graft.trainer.compute import ComputeOptions
from graft.trainer.devices import matmul_precision, use_devices
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.model import Params
from graft.trainer.model.decoder import Activations
from graft.trainer.model.layer import decoder_layer, packed_mixing

HIDDEN_STATE_BYTES = 200_000_000  # bounds how many sequences pass through a layer each time that it is read
LEAST_LENGTH = 32


def mlp_inputs(decoder: StoredDecoder, sequences: list[list[int]], average: bool) -> list[np.ndarray]:
    """Returns [L, D] for each sequence: the states at its last token, or with `average` the mean over its tokens."""
    arch, states = decoder.architecture, []
    count = max(1, HIDDEN_STATE_BYTES // (4 * arch.hidden_size * max(map(_padded_length, sequences))))
    with (
        use_devices("auto", Host()) as topology,
        matmul_precision("float32", topology.chip),
        progress("read prompts", len(sequences), "prompts") as bar,
    ):
        model = LayerwiseModel(decoder, "float32", keep_weights=False)
        for first in range(0, len(sequences), count):
            states += _run_group(model, sequences[first : first + count], average, bar)
    return states


def _run_group(model: LayerwiseModel, sequences: list[list[int]], average: bool, bar: Bar) -> list[np.ndarray]:
    arch = model.arch
    states = [np.empty((arch.num_hidden_layers, arch.hidden_size), np.float32) for _ in sequences]

    def layer_fn(layer: int, params: Params, x: Activations, i: int) -> Activations:
        length = len(sequences[i])
        y_BSD, inputs_SD = _run_layer(arch, arch.layers[layer], params, x.x_BSD, length)
        model.require_finite(y_BSD, f"layer {layer}")
        states[i][layer] = np.asarray(inputs_SD)[0 if average else length - 1 : length].mean(axis=0)
        bar.advance(1 / arch.num_hidden_layers)
        return x._replace(x_BSD=y_BSD)

    padded = (np.pad([ids], ((0, 0), (0, _padded_length(ids) - len(ids)))) for ids in sequences)
    model.map_layers(layer_fn, list(map(model.embed, padded)))
    return states


def _padded_length(ids: list[int]) -> int:
    """A power of two, so that few shapes are compiled."""
    return max(LEAST_LENGTH, 1 << (len(ids) - 1).bit_length())


@partial(jax.jit, static_argnums=(0, 1))
def _run_layer(arch: Architecture, layer: Layer, params: Params, x_BSD: Array, length: int) -> tuple[Array, Array]:
    indices_BS = jnp.arange(x_BSD.shape[1])[None]
    is_padding_BS = indices_BS >= length
    segments_BS, positions_BS = is_padding_BS.astype(jnp.int32), indices_BS - length * is_padding_BS
    mixing = packed_mixing(arch, layer, ComputeOptions(), segments_BS, positions_BS)
    output = decoder_layer(arch, layer, ComputeOptions(), mixing, params, x_BSD, None, {})
    return output.x_BSD, output.mlp_input_BSD[0]
