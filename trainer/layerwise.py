"""Runs a model straight from its files, one layer at a time, so that memory does not depend on its size.

Evaluation, sampling and the initialization of new embeddings all use it.
B batch, S sequence, N tokens, D hidden size, V a block of the vocabulary.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.errors import InputError
from graft.models.architecture import Architecture, Layer
from graft.models.decoder import StoredDecoder
from graft.models.params import Axis, Role, embedding_names, head_name, layer_params, param_table, parameter_count
from graft.trainer.compute import ComputeOptions
from graft.trainer.data import Batch
from graft.trainer.loss import logits
from graft.trainer.model import Params
from graft.trainer.model.cache import Cache, empty_cache, needs_fresh_cache, run_cached_layer
from graft.trainer.model.decoder import Activations, final_norm, first_activations
from graft.trainer.model.layer import SharedKV, decoder_layer, packed_mixing
from graft.trainer.topology import Chip

VOCAB_BLOCK = 8192  # embeddings that are read at once

Packing = tuple[np.ndarray, np.ndarray]  # segments and positions, each [S], shared by a batch's sequences
# Of the layer's index and parameters, an input and its index.
LayerFn = Callable[[int, Params, Activations, int], Activations]


def fits_in_memory(arch: Architecture, chip: Chip, precision: str) -> bool:
    """Whether the weights are small enough to keep once they have been read."""
    size = jnp.dtype(precision).itemsize * parameter_count(arch)
    return size < (1e9 if chip.platform == "cpu" else chip.memory / 2)


class LayerwiseModel:
    """A decoder that reads each layer when it needs it. With `keep_weights`, it reads each only once."""

    def __init__(self, decoder: StoredDecoder, precision: str, keep_weights: bool) -> None:
        self.name, self.arch, self.precision = decoder.model.name, decoder.architecture, precision
        self._decoder, self.layout, self.keeps_weights = decoder, decoder.layout, keep_weights
        self._read = cache(self._read_tensor) if keep_weights else self._read_tensor
        # Those that belong to no layer, and are small.
        self._outer_params = {
            name: self._read_tensor(name)
            for name, param in param_table(self.arch).items()
            if not param.layers and Axis.VOCAB not in param.axes
        }

    def look_up(self, tokens_BS: np.ndarray) -> dict[str, Array]:
        """Returns the tokens' embeddings from each table."""
        found = {}
        for name in embedding_names(self.arch):
            size = param_table(self.arch)[name].shape[1]
            embeddings_BSD = np.empty((*tokens_BS.shape, size), jnp.dtype(self.precision))
            for block in np.unique(tokens_BS // VOCAB_BLOCK).tolist():
                within = tokens_BS // VOCAB_BLOCK == block
                block_VD = np.asarray(self._read(name, None, block * VOCAB_BLOCK))
                embeddings_BSD[within] = block_VD[tokens_BS[within] % VOCAB_BLOCK]
            found[name] = jnp.asarray(embeddings_BSD)
        return found

    def first_activations(self, embeddings: dict[str, Array]) -> Activations:
        return _first_activations(self.arch, self._outer_params, embeddings)

    def embed(self, tokens_BS: np.ndarray) -> Activations:
        return self.first_activations(self.look_up(tokens_BS))

    def map_layers(self, layer_fn: LayerFn, inputs: list[Activations], reverse: bool = False) -> list[Activations]:
        """Passes all inputs through a layer before it reads the next. It replaces the list's items, to free them."""
        layers = range(self.arch.num_hidden_layers)
        for layer in reversed(layers) if reverse else layers:
            params = {name: self._read(name, layer) for name in layer_params(self.arch, self.arch.layers[layer])}
            for i, x in enumerate(inputs):
                inputs[i] = jax.block_until_ready(layer_fn(layer, params, x, i))  # or layers would queue up in memory
            del params
        return inputs

    def run_layers(
        self, inputs: list[Activations], packings: list[Packing], advance: Callable[[float], None]
    ) -> list[Array]:
        """Turns embedded batches into the last layer's outputs. `advance` gets the share of the work just done."""

        def layer_fn(layer: int, params: Params, x: Activations, i: int) -> Activations:
            y = _after(x, *_run_layer(self.arch, self.arch.layers[layer], layer, params, x, packings[i]))
            self.require_finite(y.x_BSD, f"layer {layer}")
            advance(1 / (len(inputs) * self.arch.num_hidden_layers))
            return y

        outputs = [y.x_BSD for y in self.map_layers(layer_fn, inputs)]
        inputs.clear()
        return outputs

    def run_layers_vjp(self, x: Activations, packing: Packing) -> tuple[Array, Callable[[Array], Activations]]:
        """Returns the last layer's output, and a function from its gradient to the gradient of `x`."""
        arch, layer_inputs = self.arch, []

        def forward(layer: int, params: Params, x: Activations, _: int) -> Activations:
            layer_inputs.append(x)
            return _after(x, *_run_layer(arch, arch.layers[layer], layer, params, x, packing))

        def backward(layer: int, params: Params, grad: Activations, _: int) -> Activations:
            return _layer_vjp(arch, arch.layers[layer], layer, params, layer_inputs[layer], packing, grad)

        def vjp(grad_BSD: Array) -> Activations:
            grad = jax.tree.map(jnp.zeros_like, y)._replace(x_BSD=grad_BSD)
            return self.map_layers(backward, [grad], reverse=True)[0]

        [y] = self.map_layers(forward, [x])
        return y.x_BSD, vjp

    def final_norm(self, x_BSD: Array) -> Array:
        """Returns the last hidden states, [N, D], in the type of `x_BSD`."""
        return _final_norm(self.arch, self._outer_params, x_BSD)

    def log_z_and_target_logits(
        self, hidden: list[Array], targets_BN: np.ndarray, allowed: np.ndarray | None = None
    ) -> list[Array]:
        """Returns [2, N] for each batch of hidden states: log Z, and the target's logit (0 if there is none).

        `allowed` marks the tokens of the vocabulary that count towards Z.
        """
        sums = [jnp.array([[-jnp.inf], [0]]).repeat(len(targets_N), axis=1) for targets_N in targets_BN]
        for first, head_VD in self._head_blocks():
            allowed_V = None if allowed is None else allowed[first : first + len(head_VD)]
            if allowed_V is None or allowed_V.any():
                for i, targets_N in enumerate(targets_BN - first):
                    sums[i] = _add_block(self.arch, head_VD, allowed_V, hidden[i], targets_N, sums[i])
                jax.block_until_ready(sums)
        return sums

    def summed_loss(self, batch: Batch, advance: Callable[[float], None]) -> float:
        """Returns the cross-entropy in nats, summed over the targets. `advance` gets shares of the work."""
        head_share = 1 / (self.arch.num_hidden_layers + 1)
        packings = list(zip(batch.segments, batch.positions, strict=True))
        inputs = split_batch(self.embed(batch.tokens), len(batch.tokens))
        hidden = self.run_layers(inputs, packings, lambda share: advance(share * (1 - head_share)))
        for i, x_BSD in enumerate(hidden):  # in place, so that memory holds one copy
            hidden[i] = self.final_norm(x_BSD)
        sums = self.log_z_and_target_logits(hidden, batch.targets)
        advance(head_share)
        log_z_BS, target_logits_BS = np.array(sums, np.float64).swapaxes(0, 1)
        self.require_finite(log_z_BS, "its head")
        return float((log_z_BS - target_logits_BS)[batch.targets >= 0].sum())

    def generate(self, prompt: list[int], stop_ids: frozenset[int], max_new_tokens: int) -> list[int]:
        """Decodes greedily, with a cache. The last token is a stop token if the model chose to stop."""
        arch, answer, pending, position = self.arch, list[int](), prompt, 0
        caches = [empty_cache(layer, len(prompt) + max_new_tokens, self.precision) for layer in arch.layers]

        def layer_fn(layer: int, params: Params, x: Activations, _: int) -> Activations:
            output, caches[layer] = _run_cached_layer(
                arch, arch.layers[layer], layer, params, x, caches[layer], position
            )
            return _after(x, *output)

        while len(answer) < max_new_tokens and not stop_ids.intersection(answer[-1:]):
            if needs_fresh_cache(arch, position):
                pending, position = prompt + answer, 0
            [(x_BSD, _, _)] = self.map_layers(layer_fn, [self.embed(np.array([pending]))])
            last_ND = self.final_norm(x_BSD[:, -1:])
            blocks = [np.asarray(_logits(arch, head_VD, last_ND)) for _, head_VD in self._head_blocks()]
            position += len(pending)
            pending = [int(np.concatenate(blocks).argmax())]
            answer += pending
        return answer

    def require_finite(self, values: Array | np.ndarray, where: str) -> None:
        if not jnp.isfinite(values).all():
            cause = f"{self.name} is broken: it gives non-finite values in {where}."
            raise InputError(cause, "Make the model again from healthy inputs.")

    def _head_blocks(self) -> Iterator[tuple[int, Array]]:
        for first in range(0, self.arch.vocab_size, VOCAB_BLOCK):
            yield first, self._read(head_name(self.arch), None, first)

    def _read_tensor(self, local_name: str, layer: int | None = None, first_token: int | None = None) -> Array:
        name = self.layout.tensor_name(local_name, layer)
        rows = slice(None) if first_token is None else slice(first_token, first_token + VOCAB_BLOCK)
        is_matrix = self._decoder.param_tensors[name].param.role in (Role.EMBEDDING, Role.HEAD, Role.PROJECTION)
        return jnp.asarray(self._decoder.weights.read(name, rows)).astype(self.precision if is_matrix else jnp.float32)


def split_batch(x: Activations, count: int) -> list[Activations]:
    """Cuts activations into `count` batches of equal size."""
    leaves, structure = jax.tree.flatten(x)
    parts = zip(*(jnp.split(leaf, count) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, part) for part in parts]


def _after(x: Activations, x_BSD: Array, new_kv: SharedKV) -> Activations:
    return Activations(x_BSD, x.per_layer_BSLP, x.shared_kv | new_kv)


def _layer_inputs(x: Activations, index: int) -> tuple[Array, Array | None, SharedKV]:
    return x.x_BSD, None if x.per_layer_BSLP is None else x.per_layer_BSLP[:, :, index], x.shared_kv


_first_activations = jax.jit(first_activations, static_argnums=0)


@partial(jax.jit, static_argnums=(0, 1))
def _run_layer(
    arch: Architecture, layer: Layer, index: int, params: Params, x: Activations, packing: Packing
) -> tuple[Array, SharedKV]:
    segments_BS, positions_BS = (jnp.broadcast_to(part, x.x_BSD.shape[:2]) for part in packing)
    mixing = packed_mixing(arch, layer, ComputeOptions(), segments_BS, positions_BS)
    return decoder_layer(arch, layer, ComputeOptions(), mixing, params, *_layer_inputs(x, index))[:2]


@partial(jax.jit, static_argnums=(0, 1))
def _layer_vjp(
    arch: Architecture, layer: Layer, index: int, params: Params, x: Activations, packing: Packing, grad: Activations
) -> Activations:
    return jax.vjp(lambda x: _after(x, *_run_layer(arch, layer, index, params, x, packing)), x)[1](grad)[0]


@partial(jax.jit, static_argnums=(0, 1))
def _run_cached_layer(
    arch: Architecture, layer: Layer, index: int, params: Params, x: Activations, cache: Cache, position: int
) -> tuple[tuple[Array, SharedKV], Cache]:
    output, cache = run_cached_layer(arch, layer, params, cache, position, *_layer_inputs(x, index))
    return output[:2], cache


@partial(jax.jit, static_argnums=0)
def _final_norm(arch: Architecture, params: Params, x_BSD: Array) -> Array:
    return final_norm(arch, params, x_BSD).reshape(-1, arch.hidden_size)


@partial(jax.jit, static_argnums=0)
def _logits(arch: Architecture, head_VD: Array, x_ND: Array) -> Array:
    return logits(x_ND.astype(head_VD.dtype), head_VD, arch.final_logit_softcapping)


@partial(jax.jit, static_argnums=0)
def _add_block(
    arch: Architecture, head_VD: Array, allowed_V: Array | None, x_ND: Array, targets_N: Array, sums: Array
) -> Array:
    """Adds a block of the vocabulary to each token's log Z and to its target's logit."""
    logits_VN = _logits(arch, head_VD, x_ND)
    target_logits_N = jnp.take_along_axis(logits_VN, targets_N[None], 0, "fill", 0, wrap_negative_indices=False)[0]
    if allowed_V is not None:
        logits_VN = jnp.where(allowed_V[:, None], logits_VN, -jnp.inf)
    return jnp.stack([jnp.logaddexp(sums[0], jax.nn.logsumexp(logits_VN, axis=0)), sums[1] + target_logits_N])
