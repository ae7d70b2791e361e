"""One training step as a pure function, and the optimizers that it applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from graft.models.architecture import Architecture
from graft.models.lora_table import LoraTable
from graft.models.params import Axis, Param, Role, head_name, param_table
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import OptimizerConfig
from graft.trainer.data import Batch
from graft.trainer.loss import losses
from graft.trainer.model import Params, forward_with_stats
from graft.trainer.model.lora import with_adapter
from graft.trainer.model.moe import load_metrics, summed_balance_loss
from graft.trainer.sharding import STACK_AXES, abstract_params, batch_sharding, constrain_like
from graft.trainer.stages import TrainableParams, uses_muon

DECAYED_ROLES = (Role.EMBEDDING, Role.HEAD, Role.PROJECTION, Role.ROUTER)


class TrainState(NamedTuple):
    params: Params  # the decoder's, or with LoRA only the adapter's
    opt_state: optax.OptState


class StepMetrics(NamedTuple):
    loss: Array
    grad_norm: Array
    applied: Array
    experts: dict[str, Array]  # the balance loss and the experts' load, if the model has experts
    by_sequence: Array  # [2, microbatch, batch]: each sequence's summed cross-entropy, and its number of targets


class LossSums(NamedTuple):
    """Sums over a batch's targets."""

    objective: Array  # what training lowers: the cross-entropy plus the z-loss and the balance loss
    cross_entropy: Array  # in nats
    by_sequence_B: Array  # the same for each sequence. A step's has a first axis of microbatches
    balance_loss: Array | None = None
    expert_counts_LN: Array | None = None  # the tokens of each expert of each layer


def loss_fn(
    arch: Architecture,
    options: ComputeOptions,
    params: Params,
    batch: Batch,
    z_loss: float = 0,
    balance_coefficient: float = 0,
) -> LossSums:
    counted_BS = batch.targets >= 0
    x_BSD, stats = forward_with_stats(arch, options, params, batch.tokens, batch.segments, batch.positions, counted_BS)
    head_VD = params[head_name(arch)]
    (objective, nats), nats_BS = losses(x_BSD, head_VD, batch.targets, arch.final_logit_softcapping, z_loss)
    if stats is None:
        return LossSums(objective, nats, nats_BS.sum(axis=1))
    balance_loss = summed_balance_loss(stats, counted_BS.sum(axis=1))
    objective += balance_coefficient * balance_loss
    return LossSums(objective, nats, nats_BS.sum(axis=1), balance_loss, stats.counts_BN.sum(axis=1))


@partial(jax.jit, static_argnums=(0, 1))
def _loss_and_count(arch: Architecture, options: ComputeOptions, params: Params, batch: Batch) -> tuple[Array, Array]:
    return loss_fn(arch, options, params, batch).cross_entropy, jnp.sum(batch.targets >= 0)


def eval_step(
    arch: Architecture, options: ComputeOptions, mesh: Mesh, params: Params, batch: Batch
) -> tuple[float, int]:
    """Returns the summed cross-entropy of a sharded batch, and its number of targets."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        nats, count = jax.device_get(_loss_and_count(arch, options, params, batch))
    return float(nats), int(count)


@jax.jit
def all_finite(params: Params) -> Array:
    return jnp.stack([jnp.isfinite(param).all() for param in params.values()]).all()


@dataclass(frozen=True)
class TrainStep:
    """The step of one stage. The optimizer's state covers only the parameters that the stage trains."""

    arch: Architecture
    options: ComputeOptions
    config: OptimizerConfig
    trainable: TrainableParams
    mesh: Mesh
    new_token_ids: range | None = None
    lora: LoraTable | None = None

    @property
    def table(self) -> dict[str, Param]:
        """The parameters in the state."""
        return self.lora.params if self.lora else param_table(self.arch)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return build_optimizer(self.config, {name: self.table[name] for name in self.trainable})

    @property
    def balance_coefficient(self) -> float:
        if self.config.balance_loss is not None:
            return self.config.balance_loss
        return self.arch.router_aux_loss_coef

    def train_step(
        self, state: TrainState, microbatches: Batch, learning_rate: Array, base: Params | None = None
    ) -> tuple[TrainState, StepMetrics]:
        """Takes a step on [microbatch, batch, sequence]. If the loss or gradient is not finite, nothing changes.

        `base` is the frozen decoder that an adapter is trained on.
        """
        params = self._trainable_params(state.params)
        num_targets = jnp.maximum(1, jnp.sum(microbatches.targets >= 0))
        sums, grads = self._sum_over_replicas((base or {}) | state.params, microbatches, num_targets)
        grads = self._keep_frozen(grads, jax.tree.map(jnp.zeros_like, grads))
        grad_norm = optax.tree.norm(grads)
        if self.config.clip_norm:
            grads = optax.tree.scale(jnp.minimum(1, self.config.clip_norm / grad_norm), grads)
        updates, opt_state = self.optimizer.update(grads, state.opt_state, params)
        updates = self._scale_new_tokens(updates, params)
        new_params = self._keep_frozen(optax.tree.add_scale(params, -learning_rate, updates), params)

        loss = sums.cross_entropy / num_targets
        applied = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        new_params, opt_state = optax.tree.where(applied, (new_params, opt_state), (params, state.opt_state))
        experts = {}
        if sums.balance_loss is not None and sums.expert_counts_LN is not None:
            experts = {"balance_loss": sums.balance_loss / num_targets} | load_metrics(sums.expert_counts_LN)
        by_sequence = jnp.stack([sums.by_sequence_B, jnp.sum(microbatches.targets >= 0, axis=-1, dtype=jnp.float32)])
        metrics = StepMetrics(loss, grad_norm, applied, experts, by_sequence)
        return TrainState(state.params | new_params, opt_state), metrics

    def abstract_state(self) -> TrainState:
        """Returns the state's shapes, types and shardings."""
        params: Any = abstract_params(self.table, self.mesh)

        def shard_like_its_param(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            param = params.get(getattr(path[-1], "key", None))
            # The others are step counts and Adafactor's vectors.
            sharding = param.sharding if param and param.shape == leaf.shape else NamedSharding(self.mesh, P())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        opt_state = jax.eval_shape(self.optimizer.init, self._trainable_params(params))
        return TrainState(params, jax.tree.map_with_path(shard_like_its_param, opt_state))

    def init_state(self, params: Params) -> TrainState:
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state().opt_state)
        return TrainState(params, jax.jit(self.optimizer.init, out_shardings=shardings)(self._trainable_params(params)))

    def lower(self, batch_shape: tuple[int, int, int]) -> jax.stages.Lowered:
        """Lowers `train_step` for the mesh, whose devices need not be present. It updates the state in place."""
        state, replicated = self.abstract_state(), NamedSharding(self.mesh, P())
        tokens = jax.ShapeDtypeStruct(batch_shape, jnp.int32, sharding=batch_sharding(len(batch_shape), self.mesh))
        learning_rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated)
        out_shardings = (jax.tree.map(lambda leaf: leaf.sharding, state), replicated)
        step = jax.jit(lambda *inputs: self.train_step(*inputs), donate_argnums=0, out_shardings=out_shardings)
        base = [abstract_params(self.lora.frozen, self.mesh, self.options.precision)] if self.lora else []
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return step.lower(state, Batch(tokens, tokens, tokens, tokens), learning_rate, *base)

    def _trainable_params(self, params: Params) -> Params:
        return {name: params[name] for name in self.trainable}

    def _sum_over_replicas(self, params: Params, microbatches: Batch, num_targets: Array) -> tuple[LossSums, Params]:
        """Sums the gradient over `data` once, after each replica's last microbatch: that axis has the slow links."""
        if self.mesh.shape["data"] == 1:
            return self._accumulate(params, microbatches, num_targets)

        split = P(None, "data")

        @partial(
            jax.shard_map, in_specs=(P(), split, P()), out_specs=(P(), split), axis_names={"data"}, check_vma=False
        )
        def on_each_replica(params: Params, microbatches: Batch, num_targets: Array) -> tuple[Any, Array]:
            sums, grads = self._accumulate(params, microbatches, num_targets)
            return jax.lax.psum((sums._replace(by_sequence_B=jnp.zeros(())), grads), "data"), sums.by_sequence_B

        (sums, grads), by_sequence_MB = on_each_replica(params, microbatches, num_targets)
        return sums._replace(by_sequence_B=by_sequence_MB), grads

    def _accumulate(self, params: Params, microbatches: Batch, num_targets: Array) -> tuple[LossSums, Params]:
        """Returns the losses and the mean's gradient. Every token counts the same, whichever microbatch holds it."""
        trainable, table = self._trainable_params(params), self.table
        coefficients = (self.config.z_loss, self.balance_coefficient)

        def microbatch_loss(trainable: Params, batch: Batch) -> tuple[Array, LossSums]:
            joined = with_adapter(self.lora, params | trainable) if self.lora else params | trainable
            sums = loss_fn(self.arch, self.options, joined, batch, *coefficients)
            return sums.objective / num_targets, sums

        def microbatch_grads(batch: Batch) -> tuple[LossSums, Params]:
            grads, sums = jax.grad(microbatch_loss, has_aux=True)(trainable, batch)
            return sums, {name: constrain_like(grad, table[name]) for name, grad in grads.items()}

        def add_microbatch(total: Params, batch: Batch) -> tuple[Params, LossSums]:
            sums, grads = microbatch_grads(batch)
            return optax.tree.add(total, grads), sums

        if len(microbatches.tokens) == 1:
            sums, grads = microbatch_grads(Batch(*(part[0] for part in microbatches)))
            return sums._replace(by_sequence_B=sums.by_sequence_B[None]), grads
        grads, sums = jax.lax.scan(add_microbatch, jax.tree.map(jnp.zeros_like, trainable), microbatches)
        return jax.tree.map(partial(jnp.sum, axis=0), sums)._replace(by_sequence_B=sums.by_sequence_B), grads

    def _scale_new_tokens(self, updates: Params, params: Params) -> Params:
        """Applies `new_token_lr_scale`: after the optimizer, which would undo it, and not to the weight decay."""
        scale, ids, table = self.config.new_token_lr_scale, self.new_token_ids, self.table
        if scale == 1 or not ids:
            return updates

        def scaled(name: str) -> Array:
            decay = self.config.weight_decay * params[name]
            is_new = _among(ids, decay) if Axis.VOCAB in table[name].axes else True  # an adapter may hold no others
            return jnp.where(is_new, scale * (updates[name] - decay) + decay, updates[name])

        return updates | {name: scaled(name) for name in updates if table[name].role in (Role.EMBEDDING, Role.HEAD)}

    def _keep_frozen(self, values: Params, frozen: Params) -> Params:
        """Takes `frozen` in place of `values` for the tokens and layers that the stage does not train."""
        return values | {
            name: jnp.where(_among(indices, values[name]), values[name], frozen[name])
            for name, indices in self.trainable.items()
            if indices
        }


def _among(indices: Sequence[int], array: Array) -> np.ndarray:
    """Returns a mask of these indices along the array's first axis."""
    return np.isin(np.arange(len(array)), indices).reshape(-1, *[1] * (array.ndim - 1))


def build_optimizer(config: OptimizerConfig, table: dict[str, Param]) -> optax.GradientTransformation:
    """Builds the optimizer of these parameters. The step applies the learning rate, so a schedule never recompiles."""
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "adafactor":
        direction = optax.chain(optax.scale_by_factored_rms(), _clip_each_tensor_by_rms(table))
    elif config.name == "muon":
        labels = {name: "muon" if uses_muon(param) else "adam" for name, param in table.items()}
        direction = optax.partition({"muon": _muon(), "adam": adam}, labels)
    else:
        direction = adam
    decayed = {name: param.role in DECAYED_ROLES for name, param in table.items()}
    return optax.chain(direction, optax.add_decayed_weights(config.weight_decay, decayed))


def _clip_each_tensor_by_rms(table: dict[str, Param]) -> optax.GradientTransformation:
    """Adafactor's update clipping (arXiv:1804.04235, section 6), for each matrix or vector of a stack on its own."""

    def clip(update: Array, param: Param) -> Array:
        within_tensor = [dim for dim, axis in enumerate(param.axes) if axis not in STACK_AXES]
        return update / jnp.maximum(1.0, jnp.sqrt(jnp.mean(update**2, axis=within_tensor, keepdims=True)))

    return optax.stateless(lambda updates, _: jax.tree.map(clip, updates, table))


def _muon() -> optax.GradientTransformation:
    """Orthogonalized momentum, scaled to AdamW's size so that one learning rate serves both (arXiv:2502.16982)."""

    def matrix_axes(update: Array) -> optax.contrib.MuonDimensionNumbers:
        return optax.contrib.MuonDimensionNumbers(reduction_axis=update.ndim - 1, output_axis=update.ndim - 2)

    return optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=lambda updates: jax.tree.map(matrix_axes, updates)),
        optax.stateless_with_tree_map(lambda update, _: update * 0.2 * max(update.shape[-2:]) ** 0.5),
    )
