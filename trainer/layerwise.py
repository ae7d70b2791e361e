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
from graft.models.architecture import Architecture, AttentionSpec
from graft.models.decoder import StoredDecoder
from graft.models.params import EMBEDDING, FINAL_NORM, LAYER_PREFIX, head_name, param_table, parameter_count
from graft.trainer.attention import attend, causal_mask, masked_attention
from graft.trainer.data import Batch
from graft.trainer.loss import logits
from graft.trainer.model import Params, decoder_layer, rms_norm, rope_cos_sin, scale_embeddings
from graft.trainer.topology import Chip

VOCAB_BLOCK = 8192  # embeddings that are read at once

Packing = tuple[np.ndarray, np.ndarray]  # segments and positions, each [S], shared by a batch's sequences
LayerFn = Callable[[int, Params, Array, int], Array]  # of the layer's index and parameters, an input and its index


def fits_in_memory(arch: Architecture, chip: Chip) -> bool:
    """Whether the weights are small enough to keep once they have been read."""
    return 4 * parameter_count(arch) < (1e9 if chip.platform == "cpu" else chip.memory / 2)


class LayerwiseModel:
    """A decoder that reads each layer when it needs it. With `keep_weights`, it reads each only once."""

    def __init__(self, decoder: StoredDecoder, precision: str, keep_weights: bool) -> None:
        self.name, self.arch, self.precision = decoder.model.name, decoder.architecture, precision
        self._weights, self._layout = decoder.model.weights, decoder.layout
        self._read = cache(self._read_tensor) if keep_weights else self._read_tensor

    def embed(self, tokens_BS: np.ndarray) -> Array:
        embeddings_BSD = np.empty((*tokens_BS.shape, self.arch.hidden_size), jnp.dtype(self.precision))
        for block in np.unique(tokens_BS // VOCAB_BLOCK).tolist():
            within = tokens_BS // VOCAB_BLOCK == block
            block_VD = np.asarray(self._read(EMBEDDING, None, block * VOCAB_BLOCK))
            embeddings_BSD[within] = block_VD[tokens_BS[within] % VOCAB_BLOCK]
        return scale_embeddings(self.arch, jnp.asarray(embeddings_BSD), self.precision)

    def map_layers(self, layer_fn: LayerFn, inputs: list[Array], reverse: bool = False) -> list[Array]:
        """Passes all inputs through a layer before it reads the next. It replaces the list's items, to free them."""
        layers = range(self.arch.num_hidden_layers)
        for layer in reversed(layers) if reverse else layers:
            params = {
                name.removeprefix(LAYER_PREFIX): self._read(name, layer)
                for name, param in param_table(self.arch).items()
                if layer in param.layers
            }
            for i, x in enumerate(inputs):
                inputs[i] = layer_fn(layer, params, x, i).block_until_ready()  # or layers would queue up in memory
            del params
        return inputs

    def run_layers(self, inputs: list[Array], packings: list[Packing], advance: Callable[[float], None]) -> list[Array]:
        """Turns embedded batches into the last layer's outputs. `advance` gets the share of the work just done."""

        def layer_fn(layer: int, params: Params, x_BSD: Array, i: int) -> Array:
            y_BSD = _run_layer(self.arch, self.arch.layers[layer], params, x_BSD, *packings[i])
            self.require_finite(y_BSD, f"layer {layer}")
            advance(1 / (len(inputs) * self.arch.num_hidden_layers))
            return y_BSD

        return self.map_layers(layer_fn, inputs)

    def run_layers_vjp(self, x_BSD: Array, packing: Packing) -> tuple[Array, Callable[[Array], Array]]:
        """Returns the last layer's output, and a function from its gradient to the gradient of `x_BSD`."""
        layer_inputs = []

        def forward(layer: int, params: Params, x_BSD: Array, _: int) -> Array:
            layer_inputs.append(x_BSD)
            return _run_layer(self.arch, self.arch.layers[layer], params, x_BSD, *packing)

        def backward(layer: int, params: Params, grad_BSD: Array, _: int) -> Array:
            return _layer_vjp(self.arch, self.arch.layers[layer], params, layer_inputs[layer], packing, grad_BSD)

        return self.map_layers(forward, [x_BSD])[0], lambda grad: self.map_layers(backward, [grad], reverse=True)[0]

    def final_norm(self, x_BSD: Array) -> Array:
        """Returns the last hidden states, [N, D], in the type of `x_BSD`."""
        return _final_norm(self.arch, self._read(FINAL_NORM), x_BSD)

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
        hidden = list(self.embed(batch.tokens)[:, None])
        hidden = self.run_layers(hidden, packings, lambda share: advance(share * (1 - head_share)))
        for i, x_BSD in enumerate(hidden):  # in place, so that memory holds one copy
            hidden[i] = self.final_norm(x_BSD)
        sums = self.log_z_and_target_logits(hidden, batch.targets)
        advance(head_share)
        log_z_BS, target_logits_BS = np.array(sums, np.float64).swapaxes(0, 1)
        self.require_finite(log_z_BS, "its head")
        return float((log_z_BS - target_logits_BS)[batch.targets >= 0].sum())

    def generate(self, prompt: list[int], stop_ids: frozenset[int], max_new_tokens: int) -> list[int]:
        """Decodes greedily, with a KV cache. The last token is a stop token if the model chose to stop."""
        arch, answer, pending, position = self.arch, list[int](), prompt, 0
        shape = (2, 1, len(prompt) + max_new_tokens, arch.num_key_value_heads, arch.head_dim)
        kv_caches = [jnp.zeros(shape, self.precision)] * arch.num_hidden_layers

        def layer_fn(layer: int, params: Params, x_BSD: Array, _: int) -> Array:
            spec = arch.layers[layer]
            y_BSD, kv_caches[layer] = _run_cached_layer(arch, spec, params, x_BSD, kv_caches[layer], position)
            return y_BSD

        while len(answer) < max_new_tokens and not stop_ids.intersection(answer[-1:]):
            [x_BSD] = self.map_layers(layer_fn, [self.embed(np.array([pending]))])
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

    def _read_tensor(self, param: str, layer: int | None = None, first_token: int | None = None) -> Array:
        rows = slice(None) if first_token is None else slice(first_token, first_token + VOCAB_BLOCK)
        values = jnp.asarray(self._weights.read(self._layout.tensor_name(param, layer), rows))
        return values.astype(self.precision if values.ndim > 1 else jnp.float32)


@partial(jax.jit, static_argnums=(0, 1))
def _run_layer(
    arch: Architecture, spec: AttentionSpec, params: Params, x_BSD: Array, segments_S: Array, positions_S: Array
) -> Array:
    kernel = partial(
        attend, "xla", segments_BS=segments_S[None], window=spec.sliding_window, softcap=arch.attn_logit_softcapping
    )
    return decoder_layer(arch, params, x_BSD, rope_cos_sin(spec.rope, arch.head_dim, positions_S[None]), kernel)


@partial(jax.jit, static_argnums=(0, 1))
def _layer_vjp(arch: Architecture, spec: AttentionSpec, params: Params, x: Array, packing: tuple, grad: Array) -> Array:
    return jax.vjp(lambda x: _run_layer(arch, spec, params, x, *packing), x)[1](grad)[0]


@partial(jax.jit, static_argnums=(0, 1))
def _run_cached_layer(
    arch: Architecture, spec: AttentionSpec, params: Params, x_BSD: Array, kv_cache: Array, position: Array
) -> tuple[Array, Array]:
    positions_S = position + jnp.arange(x_BSD.shape[1])

    def attend_with_cache(q_BSHE: Array, k_BSKE: Array, v_BSKE: Array) -> Array:
        nonlocal kv_cache
        kv_cache = jax.lax.dynamic_update_slice_in_dim(kv_cache, jnp.stack([k_BSKE, v_BSKE]), position, axis=2)
        mask_ST = causal_mask(positions_S, jnp.arange(kv_cache.shape[2]), spec.sliding_window)
        return masked_attention(q_BSHE, kv_cache[0], kv_cache[1], mask_ST[None], arch.attn_logit_softcapping)

    cos_sin = rope_cos_sin(spec.rope, arch.head_dim, positions_S[None])
    return decoder_layer(arch, params, x_BSD, cos_sin, attend_with_cache), kv_cache


@partial(jax.jit, static_argnums=0)
def _final_norm(arch: Architecture, weight: Array, x_BSD: Array) -> Array:
    return rms_norm(arch, weight, x_BSD).reshape(-1, arch.hidden_size)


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
