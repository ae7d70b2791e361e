"""The frozen base model, reading text in the new vocabulary."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.core.progress import note, warn
from graft.models.decoder import StoredDecoder
from graft.models.params import parameter_count
from graft.tokenizer.mapping import VocabMapping
from graft.trainer.devices import matmul_precision, use_devices
from graft.trainer.embedding_init.head import HiddenStates
from graft.trainer.embedding_init.sample import BATCH, Snippets
from graft.trainer.hardware import choose_platform
from graft.trainer.layerwise import LayerwiseModel, Packing
from graft.trainer.log_probs import Targets
from graft.trainer.model.decoder import Activations
from graft.trainer.planning.step_plan import choose_precision


class FrozenModel:
    def __init__(self, base: LayerwiseModel, mapping: VocabMapping) -> None:
        self.base, self.source, self.new_places = base, mapping.source, mapping.new_places
        self.softcap = base.arch.final_logit_softcapping
        self._kept = np.isin(np.arange(base.arch.vocab_size), mapping.source)

    def embed(self, ids_BS: np.ndarray, new: Mapping[str, Array | np.ndarray]) -> Activations:
        """Embeds tokens. `new` has the new tokens' embeddings, under the stored name of each table."""
        [old], places_BS = self.base.look_up([np.maximum(self.source[ids_BS], 0)]), self.new_places[ids_BS]
        stored_name = self.base.layout.tensor_name
        return self.base.first_activations(
            {name: _with_new_embeddings(old_BSD, new[stored_name(name)], places_BS) for name, old_BSD in old.items()}
        )

    def hidden_states(
        self, batches: list[Activations], advance: Callable[[float], None], starts: list[int] | None = None
    ) -> Array:
        """Returns the last hidden states [N, D] of embedded batches. `advance` gets numbers of tokens.

        A sequence is one text, unless `starts` says where each of several begins.
        """
        packings = [_packing(batches[0].x_BSD.shape[1], starts or [0])] * len(batches)
        tokens = sum(x.x_BSD.shape[0] * x.x_BSD.shape[1] for x in batches)
        outputs = self.base.run_layers(list(batches), packings, lambda share: advance(share * tokens))
        hidden_ND = jnp.concatenate([self._final_norm(y.x_BSD) for y in outputs])
        self.base.require_finite(hidden_ND, "its last layer")
        return hidden_ND

    def hidden_states_vjp(self, x: Activations) -> tuple[Array, Callable[[Array], Activations]]:
        """Returns the last hidden states, and a function from their gradient to the gradient of `x`."""
        y_BSD, layers_vjp = self.base.run_layers_vjp(x, _packing(x.x_BSD.shape[1], [0]))
        hidden_ND, norm_vjp = jax.vjp(self._final_norm, y_BSD)
        return hidden_ND, lambda grad_ND: layers_vjp(norm_vjp(grad_ND)[0])

    def old_logits(self, hidden: list[Array], targets_BN: np.ndarray) -> Array:
        """Returns [2, all N]: log Z over the old tokens that stay, and the target's logit, or 0 for a new token."""
        each_1N = np.arange(targets_BN.shape[1])[None]
        targets = [Targets(each_1N, targets_N[None]) for targets_N in self.source[targets_BN]]
        sums = self.base.head_sums([x_ND[None] for x_ND in hidden], targets, self._kept)
        return jnp.hstack([jnp.vstack([each.log_z_BN, each.target_logits_BE]) for each in sums])

    def record(
        self, snippets: Snippets, new: Mapping[str, np.ndarray], advance: Callable[[float], None]
    ) -> HiddenStates:
        count, targets = len(snippets) // BATCH, snippets.ids[:, 1:]
        hidden_ND = self.hidden_states(split_batch(self.embed(snippets.ids[:, :-1], new), count), advance)
        log_z_N, _ = np.asarray(self.old_logits(jnp.split(hidden_ND, count), targets.reshape(count, -1)))
        self.base.require_finite(log_z_N, "its head")
        return HiddenStates(np.asarray(hidden_ND), log_z_N, snippets.from_corpus.repeat(snippets.length))

    def _final_norm(self, x_BSD: Array) -> Array:
        return self.base.final_norm(x_BSD.astype(jnp.float32)).reshape(-1, x_BSD.shape[-1])


@contextmanager
def frozen_model(decoder: StoredDecoder, mapping: VocabMapping) -> Iterator[FrozenModel]:
    """Runs the model on this host's accelerator, or on the CPU if JAX cannot use that."""
    try:
        accelerator = choose_platform("auto")
    except InputError as error:
        warn(f"{error.cause} The new embeddings are initialized on the CPU instead, which is slower.")
        accelerator = "cpu"
    with use_devices(accelerator, Host()) as topology:
        chip = topology.chip
        precision = choose_precision("auto", chip)
        note(f"Running {decoder.model.name} on {chip.name}, in {precision}, to initialize the new embeddings.")
        size = jnp.dtype(precision).itemsize * parameter_count(decoder.architecture)
        keep_weights = size < (1e9 if chip.platform == "cpu" else chip.memory / 2)
        if not keep_weights:
            decoder = replace(decoder, model=decoder.model.kept_locally())
        with matmul_precision(precision, chip):
            yield FrozenModel(LayerwiseModel(decoder, precision, keep_weights), mapping)


def split_batch(x: Activations, count: int) -> list[Activations]:
    """Cuts activations into `count` batches of equal size."""
    leaves, structure = jax.tree.flatten(x)
    parts = zip(*(jnp.split(leaf, count) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, part) for part in parts]


def _packing(length: int, starts: list[int]) -> Packing:
    segments = np.searchsorted(starts, np.arange(length), side="right") - 1
    return segments, np.arange(length) - np.array(starts)[segments]


@jax.jit
def _with_new_embeddings(old_BSD: Array, new_KD: Array, places_BS: Array) -> Array:
    return jnp.where(places_BS[..., None] < 0, old_BSD, new_KD[places_BS].astype(old_BSD.dtype))
