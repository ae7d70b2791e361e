"""Runs a model straight from its files, one layer at a time, so that memory need not depend on its size.

Evaluation, sampling and the initialization of new embeddings all use it.
B batch, S sequence, N tokens, D hidden size, V a block of the vocabulary.
"""

import math
from collections.abc import Callable, Hashable, Iterator, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from graft.core.errors import InputError
from graft.models.architecture import Architecture, Layer
from graft.models.decoder import StoredDecoder
from graft.models.params import Axis, Param, Role, embedding_names, head_name, layer_params, param_table
from graft.trainer.compute import ComputeOptions
from graft.trainer.log_probs import HeadSums, Targets, add_sums, head_sums
from graft.trainer.loss import logits
from graft.trainer.model import Params
from graft.trainer.model.cache import Cache, NewTokens, run_cached_layer
from graft.trainer.model.decoder import Activations, final_norm, first_activations
from graft.trainer.model.layer import LayerOutput, SharedKV, decoder_layer, packed_mixing
from graft.trainer.model.one_token import is_one_token_on_cpu, one_token_matmul
from graft.trainer.sharding import RULES, constrain, logical_spec, param_spec

VOCAB_BLOCK = 8192  # embeddings that are read at once
MATRIX_ROLES = (Role.EMBEDDING, Role.HEAD, Role.PROJECTION)  # the others are always held in float32

T = TypeVar("T")
Packing = tuple[np.ndarray, np.ndarray]  # segments and positions, each [B, S], or [S] if the sequences share them
# Of the layer's index and parameters, an input and its index.
LayerFn = Callable[[int, Params, Activations, int], Activations]


class LayerwiseModel:
    """A decoder that reads each layer when it needs it. With `keep_weights`, it reads each only once.

    On a `mesh`, weights and batches are sharded as in training, and every host must make the same calls.
    Matrices are held as `weight_dtype`, by default in the precision that it computes in.
    """

    def __init__(
        self,
        decoder: StoredDecoder,
        precision: str,
        keep_weights: bool,
        mesh: Mesh | None = None,
        weight_dtype: str | None = None,
    ) -> None:
        self.name, self.arch, self.precision = decoder.model.name, decoder.architecture, precision
        self.decoder, self.layout, self.keeps_weights, self.mesh = decoder, decoder.layout, keep_weights, mesh
        self._weight_dtype, self._table = weight_dtype or precision, param_table(self.arch)
        self._kept: dict[Hashable, Any] = {}
        # All that a layer needs to know of the rest. jit hashes it for each call, and that of all layers is slow.
        self._shared_arch = replace(self.arch, layers=())
        # Those that belong to no layer, and are small.
        self._outer_params = {
            name: self._read_param(param)
            for name, param in self._table.items()
            if not param.layers and Axis.VOCAB not in param.axes
        }

    @property
    def batch_shards(self) -> int:
        """The number that a batch's sequences must be a multiple of."""
        return math.prod(self.mesh.shape[axis] for axis in RULES["batch"]) if self.mesh else 1

    def on_mesh(self) -> AbstractContextManager:
        """The context in which to call a compiled function."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if self.mesh else nullcontext()

    def to_devices(self, values: np.ndarray, *axes: str) -> Array:
        """Shards values that every host has, by the logical axes of their first dimensions."""
        if not self.mesh:
            return jnp.asarray(values)
        sharding = NamedSharding(self.mesh, logical_spec(axes, self.mesh))
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def look_up(self, batches: Sequence[np.ndarray]) -> Iterator[dict[str, Array]]:
        """Yields the embeddings of each batch of tokens, from each table. It reads the tables once for all."""
        tokens = np.unique(np.concatenate([tokens_BS.ravel() for tokens_BS in batches]))
        by_block = np.split(tokens, np.flatnonzero(np.diff(tokens // VOCAB_BLOCK)) + 1)
        tables = {
            name: np.concatenate([self._embeddings(name, ids[0] // VOCAB_BLOCK)[ids % VOCAB_BLOCK] for ids in by_block])
            for name in embedding_names(self.arch)
        }
        for tokens_BS in batches:
            rows_BS = np.searchsorted(tokens, tokens_BS)
            yield {
                name: self.to_devices(table[rows_BS].astype(jnp.dtype(self.precision), copy=False), "batch")
                for name, table in tables.items()
            }

    def first_activations(self, embeddings: dict[str, Array]) -> Activations:
        with self.on_mesh():
            return _first_activations(self.arch, self._outer_params, embeddings)

    def embed(self, tokens_BS: np.ndarray) -> Activations:
        return self.first_activations(next(self.look_up([tokens_BS])))

    def map_layers(
        self, layer_fn: LayerFn, inputs: MutableSequence[Activations], reverse: bool = False
    ) -> MutableSequence[Activations]:
        """Passes all inputs through a layer before it reads the next. It replaces the list's items, to free them."""
        layers = range(self.arch.num_hidden_layers)
        for layer in reversed(layers) if reverse else layers:
            params = self._once(layer, partial(self._read_layer, layer))
            for i in range(len(inputs)):
                y = layer_fn(layer, params, inputs[i], i)
                inputs[i] = y if self.keeps_weights else jax.block_until_ready(y)  # or layers would queue up in memory
            del params
        return inputs

    def run_layers(
        self,
        inputs: MutableSequence[Activations],
        packings: Sequence[Packing],
        advance: Callable[[float], None],
        attention: str = "xla",
    ) -> MutableSequence[Activations]:
        """Turns embedded batches into the last layer's outputs. `advance` gets the share of the work just done."""

        def layer_fn(layer: int, params: Params, x: Activations, i: int) -> Activations:
            with self.on_mesh():
                output = _run_layer(
                    self._shared_arch, self.arch.layers[layer], attention, layer, params, x, packings[i]
                )
            self.require_finite(output[0], f"layer {layer}")
            advance(1 / (len(inputs) * self.arch.num_hidden_layers))
            return _after(x, *output)

        return self.map_layers(layer_fn, inputs)

    def run_cached_layers(self, inputs: list[Activations], new: list[NewTokens], caches: list[Cache]) -> Activations:
        """Runs consecutive parts of some texts, and replaces each layer's cache. Returns the last part's output."""
        new = jax.tree.map(self.to_devices, new)

        def layer_fn(layer: int, params: Params, x: Activations, i: int) -> Activations:
            with self.on_mesh():
                output, caches[layer] = _run_cached_layer(
                    self._shared_arch, self.arch.layers[layer], layer, params, x, caches[layer], new[i]
                )
            return _after(x, *output)

        return self.map_layers(layer_fn, inputs)[-1]

    def run_layers_vjp(self, x: Activations, packing: Packing) -> tuple[Array, Callable[[Array], Activations]]:
        """Returns the last layer's output, and a function from its gradient to the gradient of `x`."""
        arch, layers, layer_inputs = self._shared_arch, self.arch.layers, []

        def forward(layer: int, params: Params, x: Activations, _: int) -> Activations:
            layer_inputs.append(x)
            return _after(x, *_run_layer(arch, layers[layer], "xla", layer, params, x, packing))

        def backward(layer: int, params: Params, grad: Activations, _: int) -> Activations:
            return _layer_vjp(arch, layers[layer], layer, params, layer_inputs[layer], packing, grad)

        def vjp(grad_BSD: Array) -> Activations:
            grad = jax.tree.map(jnp.zeros_like, y)._replace(x_BSD=grad_BSD)
            return self.map_layers(backward, [grad], reverse=True)[0]

        [y] = self.map_layers(forward, [x])
        return y.x_BSD, vjp

    def final_norm(self, x_BSD: Array) -> Array:
        """Returns the last hidden states, in the type of `x_BSD`."""
        with self.on_mesh():
            return _final_norm(self.arch, self._outer_params, x_BSD)

    def head_sums(
        self, hidden: Sequence[Array], targets: Sequence[Targets], allowed: np.ndarray | None = None
    ) -> list[HeadSums]:
        """Applies the head to batches of last hidden states, differentiably. Only `allowed` tokens count towards Z."""
        sums: dict[int, HeadSums] = {}
        for first, head_VD in self._head_blocks():
            allowed_V = None if allowed is None else allowed[first : first + len(head_VD)]
            for i, (sources_BE, tokens_BE) in enumerate(targets if allowed_V is None or allowed_V.any() else []):
                inputs = head_VD, hidden[i], Targets(sources_BE, tokens_BE - first), allowed_V
                with self.on_mesh():
                    added = head_sums(self.precision, self.arch.final_logit_softcapping, *inputs)
                sums[i] = jax.block_until_ready(add_sums(sums[i], added) if i in sums else added)
        return list(sums.values())

    def logits(self, x_B1D: Array) -> np.ndarray:
        """Returns all the logits, [B, vocabulary], of one last hidden state in each sequence."""
        blocks = []
        for _, head_VD in self._head_blocks():
            with self.on_mesh():
                blocks.append(np.asarray(_logits(self.arch.final_logit_softcapping, head_VD, x_B1D)))
        return np.concatenate(blocks).T

    def require_finite(self, values: Array | np.ndarray, where: str) -> None:
        if not (np.isfinite(values).all() if isinstance(values, np.ndarray) else _is_finite(values)):
            cause = f"{self.name} is broken: it gives non-finite values in {where}."
            raise InputError(cause, "Make the model again from healthy inputs.")

    def _once(self, key: Hashable, read: Callable[[], T]) -> T:
        if self.keeps_weights and key not in self._kept:
            self._kept[key] = read()
        return self._kept[key] if self.keeps_weights else read()

    def _embeddings(self, name: str, block: int) -> np.ndarray:
        rows = slice(int(block) * VOCAB_BLOCK, (int(block) + 1) * VOCAB_BLOCK)
        return self._once((name, rows.start), lambda: self.decoder.weights.read(self.layout.tensor_name(name), rows))

    def _head_blocks(self) -> Iterator[tuple[int, Array]]:
        head = self._table[head_name(self.arch)]
        for first in range(0, self.arch.vocab_size, VOCAB_BLOCK):
            block = replace(head, shape=(min(VOCAB_BLOCK, self.arch.vocab_size - first), *head.shape[1:]))
            yield first, self._once(("head", first), partial(self._read_param, block, first_row=first))

    def _read_layer(self, layer: int) -> Params:
        own = layer_params(self.arch, self.arch.layers[layer])
        return {name: self._read_param(param, layer) for name, param in own.items()}

    def _read_param(self, param: Param, layer: int | None = None, first_row: int = 0) -> Array:
        """Each host reads only the rows that its devices hold."""
        name = self.layout.tensor_name(param.name, layer)
        dtype = jnp.dtype(self._weight_dtype if param.role in MATRIX_ROLES else jnp.float32)

        @cache  # several devices may hold parts of the same rows
        def rows(start: int, stop: int) -> np.ndarray:
            return self.decoder.weights.read(name, slice(first_row + start, first_row + stop))

        def shard(index: Any) -> np.ndarray:
            wanted = range(param.shape[0] if param.shape else 1)[index[0] if index else slice(None)]
            return rows(wanted.start, wanted.stop)[(..., *index[1:])].astype(dtype, copy=False)

        if not self.mesh:
            return jnp.asarray(shard(()))
        return jax.make_array_from_callback(param.shape, NamedSharding(self.mesh, param_spec(param, self.mesh)), shard)


def _after(x: Activations, x_BSD: Array, new_kv: SharedKV) -> Activations:
    return Activations(x_BSD, x.per_layer_BSLP, x.shared_kv | new_kv)


def _layer_inputs(x: Activations, index: int) -> tuple[Array, Array | None, SharedKV]:
    return x.x_BSD, None if x.per_layer_BSLP is None else x.per_layer_BSLP[:, :, index], x.shared_kv


def _passed_on(output: LayerOutput) -> tuple[Array, SharedKV]:
    """Gives every layer's output one sharding, so that layers which are alike share one compiled program."""
    return jax.tree.map(lambda x: constrain(x, "batch"), (output.x_BSD, output.shared_kv))


_first_activations = jax.jit(first_activations, static_argnums=0)
_final_norm = jax.jit(final_norm, static_argnums=0)
_is_finite = jax.jit(lambda values: jnp.isfinite(values).all())


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_layer(
    arch: Architecture, layer: Layer, attention: str, index: int, params: Params, x: Activations, packing: Packing
) -> tuple[Array, SharedKV]:
    segments_BS, positions_BS = (jnp.broadcast_to(part, x.x_BSD.shape[:2]) for part in packing)
    options = ComputeOptions(attention=attention)
    mixing = packed_mixing(arch, layer, options, segments_BS, positions_BS)
    return _passed_on(decoder_layer(arch, layer, options, mixing, params, *_layer_inputs(x, index)))


@partial(jax.jit, static_argnums=(0, 1))
def _layer_vjp(
    arch: Architecture, layer: Layer, index: int, params: Params, x: Activations, packing: Packing, grad: Activations
) -> Activations:
    return jax.vjp(lambda x: _after(x, *_run_layer(arch, layer, "xla", index, params, x, packing)), x)[1](grad)[0]


@partial(jax.jit, static_argnums=(0, 1), donate_argnames="kept")
def _run_cached_layer(
    arch: Architecture, layer: Layer, index: int, params: Params, x: Activations, kept: Cache, new: NewTokens
) -> tuple[tuple[Array, SharedKV], Cache]:
    output, kept = run_cached_layer(arch, layer, params, kept, new, *_layer_inputs(x, index))
    return _passed_on(output), kept


@partial(jax.jit, static_argnums=0)
def _logits(softcap: float | None, head_VD: Array, x_B1D: Array) -> Array:
    x_BD = constrain(x_B1D[:, 0], None, None)
    if not is_one_token_on_cpu(x_BD):
        return constrain(logits(x_BD, head_VD, softcap), None, None)
    logits_VB = one_token_matmul(x_BD, head_VD).T
    return softcap * jnp.tanh(logits_VB / softcap) if softcap else logits_VB
