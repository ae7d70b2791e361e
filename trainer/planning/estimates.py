"""Estimates of a step's device memory and arithmetic. tests/trainer/test_gpu_compiler.py compares with the compiler."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from graft.models.architecture import Architecture, Attention, DeltaNet, Experts, Layer
from graft.models.params import Axis, Role, active_size, head_name, layer_params, param_table
from graft.trainer.compute import (
    CAST_ROLES,
    LOSS_CHUNK,
    QUERY_BLOCK,
    ComputeOptions,
    gathers_embedding,
    max_packed_documents,
)
from graft.trainer.config import TrainConfig
from graft.trainer.stages import largest_trainable, planned_lora, state_table, uses_muon

DELTA_NET_CHUNK = 64
_KEPT_ROWS = {"batched": 2.35}  # for each choice of an expert: its first product has spare rows, and its overflow too


@dataclass(frozen=True)
class StepPlan:
    """How a training step is spread over devices and microbatches, and computed."""

    mesh: dict[str, int]
    grad_accum_steps: int
    options: ComputeOptions
    platform: str = "tpu"  # whose compiler lays out the memory

    def batch_shape(self, config: TrainConfig) -> tuple[int, int, int]:
        return self.grad_accum_steps, config.batch_size // self.grad_accum_steps, config.sequence_length

    def microbatch_tokens(self, config: TrainConfig) -> int:
        """The tokens of one microbatch on each device."""
        return config.tokens_per_step * self.size("tensor") // (self.grad_accum_steps * math.prod(self.mesh.values()))

    def size(self, axis: str) -> int:
        return self.mesh.get(axis, 1)

    @property
    def state_shards(self) -> int:
        """The number of devices that share one copy of the weights and of the optimizer's state."""
        return math.prod(self.mesh.values()) // self.size("data")

    @property
    def shown_mesh(self) -> dict[str, int]:
        """The mesh without `expert` and `context`, unless it uses them."""
        return {axis: size for axis, size in self.mesh.items() if size > 1 or axis not in ("expert", "context")}

    def __str__(self) -> str:
        mesh, options = " x ".join(f"{axis} {size}" for axis, size in self.shown_mesh.items()), self.options
        text = f"mesh {mesh}, {options.precision}, {options.attention} attention, remat {options.remat}"
        return f"{text}, gradient accumulation {self.grad_accum_steps}" if self.grad_accum_steps > 1 else text


def bytes_per_chip(config: TrainConfig, arch: Architecture, plan: StepPlan) -> int:
    """Estimates a training step's peak memory on each chip."""
    return MemoryEstimator(config, arch).bytes_per_chip(plan)


class MemoryEstimator:
    """Counts a run's parameters once, to estimate many plans for it."""

    def __init__(self, config: TrainConfig, arch: Architecture) -> None:
        table, in_state, lora = param_table(arch), state_table(config, arch), planned_lora(config, arch)
        trainable_sizes = [in_state[name].size for name in largest_trainable(config, arch)]
        self.config, self.arch = config, arch
        self.state_size = state_size(config, arch)
        self.frozen = list(lora.frozen.values()) if lora else []
        self.trainable_size, self.largest_trainable_size = sum(trainable_sizes), max(trainable_sizes)
        self.stacked_size = sum(param.size for param in in_state.values() if param.layers)
        self.embedding_sizes = [param.size for param in table.values() if param.role is Role.EMBEDDING]
        self.head_size = table[head_name(arch)].size
        self.trains_head = not lora or head_name(arch) in (*lora.whole, *lora.extended)
        self.layer_counts = Counter(arch.layers)
        self.layer_sizes = {layer: _layer_sizes(arch, layer) for layer in self.layer_counts}

    def bytes_per_chip(self, plan: StepPlan) -> int:
        config, arch, shards = self.config, self.arch, plan.state_shards
        activations = _Activations(config, arch, plan)
        itemsize, tokens = activations.itemsize, plan.microbatch_tokens(config)
        trained_shards = shards / plan.size("tensor") if config.lora else shards  # `tensor` does not shard an adapter
        grads = 4 * self.trainable_size / trained_shards

        held = 4 * self.state_size / trained_shards
        held += sum(param.size * (itemsize if param.role in CAST_ROLES else 4) for param in self.frozen) / shards
        if plan.platform == "cpu" and itemsize == 2:  # its compiler widens a bfloat16 array in order to slice it
            held += 4 * sum(param.size for param in self.frozen if param.role in CAST_ROLES) / shards
        saved = tokens * sum(count * activations.saved(layer) for layer, count in self.layer_counts.items())
        held += saved
        if plan.options.remat == "none" and shards > 1:  # every layer keeps its gathered weights
            held += itemsize * sum(count * sum(self._in_use(layer, plan)) for layer, count in self.layer_counts.items())

        # The peak comes in the loss, in the backward pass through one layer, or in the embedding's gradient.
        logits_size = arch.vocab_size * min(LOSS_CHUNK, tokens)
        in_loss: float = (4 + itemsize) * (self.head_size + logits_size) + 3 * itemsize * tokens * arch.hidden_size
        if not self.trains_head:  # it has no gradient, and one device need not gather it
            in_loss -= (4 if shards > 1 else 4 + itemsize) * self.head_size
        if plan.grad_accum_steps > 1:
            held += grads  # their running sum
        if plan.platform == "gpu":
            held += 4 * self.largest_trainable_size / shards if plan.grad_accum_steps > 1 else 0  # a copy, to add it
        else:
            held += 2 * self.stacked_size / shards if itemsize == 2 else 0  # the compiler casts all layers at once
            in_loss += itemsize * self.head_size + grads if plan.grad_accum_steps > 1 else 0  # fitted to libtpu's
        in_layer = grads + max(
            self._gathered(layer, plan, itemsize) + tokens * activations.temporary(layer) for layer in self.layer_counts
        )
        gathered = [size for size in self.embedding_sizes if gathers_embedding(size, shards)]
        in_lookup = grads + (4 + itemsize) * max(gathered) if gathered else 0
        return int(held + max(in_loss, in_layer, in_lookup - saved))

    def _in_use(self, layer: Layer, plan: StepPlan) -> tuple[float, float]:
        """Counts a device's share of a layer's gathered parameters: outside its experts, and inside them."""
        dense, experts = self.layer_sizes[layer]
        return dense / plan.size("tensor"), experts / (plan.size("tensor") * plan.size("expert"))

    def _gathered(self, layer: Layer, plan: StepPlan, itemsize: int) -> float:
        """Counts the bytes of one layer's weights in use, and of their gradients."""
        dense, experts = self._in_use(layer, plan)
        copies = {"ragged": 2 * itemsize, "batched": 5 * itemsize + 4}.get(plan.options.experts, 2 * itemsize + 4)
        return 2 * itemsize * dense + copies * experts


@dataclass(frozen=True)
class _Activations:
    """Counts a layer's bytes for each token of a device."""

    config: TrainConfig
    arch: Architecture
    plan: StepPlan

    @property
    def itemsize(self) -> int:
        return 2 if self.plan.options.precision == "bfloat16" else 4

    def saved(self, layer: Layer) -> float:
        """What the layer keeps from the forward pass for the backward pass."""
        arch, remat, tensor = self.arch, self.plan.options.remat, self.plan.size("tensor")
        inputs = 2 * arch.per_layer_embeddings.size if arch.per_layer_embeddings else 0  # and their gradient
        if remat == "full":
            return self.itemsize * (arch.hidden_size + inputs)
        mixer = self._attention_values(layer.attention) if layer.attention else self._delta_net_values(layer.delta_net)
        dense, routed = self._mlp_sizes(layer)
        routed *= 2 * _KEPT_ROWS.get(self.plan.options.experts, 1)  # the gate and up projections
        if remat == "light":
            residuals = 2 if arch.norm_placement in ("pre", "parallel") else 3
            return self.itemsize * (residuals * arch.hidden_size + inputs + (mixer + 2 * dense + routed) / tensor)
        whole: float = (12 if arch.norm_placement != "sandwich" else 20) * arch.hidden_size + inputs
        if layer.experts and self.plan.options.experts == "ragged":  # the others keep only those two projections
            whole += self._choices(layer.experts) * arch.hidden_size
            routed *= 3
        scan = self._delta_rule_bytes(layer.delta_net) if layer.delta_net else 0
        return self.itemsize * (whole + (mixer + 6 * dense + routed) / tensor) + scan

    def temporary(self, layer: Layer) -> float:
        """The most that its backward pass needs at once."""
        itemsize, hidden = self.itemsize, self.arch.hidden_size
        mlp = 5 * itemsize * sum(self._mlp_sizes(layer)) / self.plan.size("tensor")
        if layer.experts:
            is_tiled = self.plan.options.experts == "tiled"
            mlp += 3 * itemsize * hidden * (self.plan.size("expert") if is_tiled else self._choices(layer.experts))
        mixer = self._attention_bytes(layer.attention) if layer.attention else 0
        mixer += 2 * self._delta_rule_bytes(layer.delta_net) if layer.delta_net else 0
        recomputed = 0.0
        if layer.experts and self.plan.options.remat == "full":  # the experts' loops keep the compiler from trimming it
            keeping_all = replace(self.plan, options=replace(self.plan.options, remat="none"))
            recomputed = replace(self, plan=keeping_all).saved(layer)
        return max(mlp, mixer) + 10 * itemsize * hidden + recomputed

    def _mlp_sizes(self, layer: Layer) -> tuple[float, float]:
        """The intermediate size of the MLPs that every token passes through, and of the experts that it chooses."""
        dense, experts = layer.mlp.intermediate_size if layer.mlp else 0, layer.experts
        if not experts:
            return dense, 0
        return dense + experts.shared_size, self._choices(experts) * experts.intermediate_size

    def _choices(self, experts: Experts) -> float:
        """The rows of the experts' buffers, for each token. They have room for the most uneven routing."""
        return experts.top_k * self.plan.size("expert")

    def _attention_values(self, attention: Attention) -> float:
        options, length = self.plan.options, self.config.sequence_length
        queries, keys = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
        projected = (2 * queries if attention.output_gate else queries) + 2 * keys
        if options.remat == "light":
            return projected if options.attention == "cudnn" and not options.packed_layout else projected + queries
        keeps_scores = options.attention == "xla" and length <= QUERY_BLOCK
        scores = attention.num_heads * length if keeps_scores else 0
        in_norms = 8 / self.itemsize * (queries + keys) if attention.qk_norm else 0  # two float32 copies
        return projected + (4 if options.packed_layout else 2) * queries + scores + in_norms

    def _attention_bytes(self, attention: Attention) -> float:
        """The kernel's working memory, the gradients of queries, keys and values, and what `context` gathers."""
        options, length, context = self.plan.options, self.config.sequence_length, self.plan.size("context")
        heads = attention.num_heads / self.plan.size("tensor")
        queries = heads * attention.head_dim
        keys = queries * attention.num_kv_heads / attention.num_heads
        block = min(QUERY_BLOCK, length)
        working = {
            "xla": 16 * heads * block * block * context / length,
            # A float32 gradient of the queries for each document, as if it were a whole sequence. Or a dense mask.
            "cudnn": 4 * queries * max_packed_documents(length) if options.packed_layout else 5 * length,
            "splash": 0,
        }
        return working[options.attention] + (4 + 4 * self.itemsize) * queries + 2 * (4 + self.itemsize) * keys * context

    def _delta_net_values(self, net: DeltaNet | None) -> float:
        assert net
        projected = 2 * (net.num_key_heads * net.key_head_dim + net.num_value_heads * net.value_head_dim)
        return projected if self.plan.options.remat == "light" else 2 * projected

    def _delta_rule_bytes(self, net: DeltaNet) -> float:
        """The float32 values of the chunked delta rule, with one state for each chunk."""
        key, value = net.key_head_dim, net.value_head_dim
        per_head = 5 * key + 4 * value + 6 * DELTA_NET_CHUNK + key * value / DELTA_NET_CHUNK
        return 4 * net.num_value_heads * per_head / self.plan.size("tensor")


def state_size(config: TrainConfig, arch: Architecture) -> int:
    """Counts the float32 values that a checkpoint holds."""
    return sum(param.size for param in state_table(config, arch).values()) + opt_state_size(config, arch)


def opt_state_size(config: TrainConfig, arch: Architecture) -> int:
    """Counts the values of the largest stage's optimizer state. Adafactor's vectors are too few to count."""
    if config.optimizer.name == "adafactor" and not config.lora:  # it does not factor an adapter's thin matrices
        return 0
    table = state_table(config, arch)
    params = [table[name] for name in largest_trainable(config, arch)]
    name = config.optimizer.name
    return sum(p.size if name == "adafactor" or (name == "muon" and uses_muon(p)) else 2 * p.size for p in params)


def flops_per_token(arch: Architecture, sequence_length: int, frozen: bool = False) -> float:
    """Counts six for each weight that a token uses, plus attention as PaLM does (arXiv:2204.02311, appendix B).

    A weight that is `frozen` under an adapter has no gradient, and counts four.
    """
    multiplied = [p for p in param_table(arch).values() if p.role is not Role.EMBEDDING or p.name == head_name(arch)]
    weights = sum(active_size(arch, param) for param in multiplied)
    attention = sum(
        2 * each.num_heads * each.head_dim * min(sequence_length, each.sliding_window or sequence_length)
        for each in arch.attentions
    )
    delta_rule = sum(3 * net.num_value_heads * net.key_head_dim * net.value_head_dim for net in arch.delta_nets)
    return (4 if frozen else 6) * weights + 6 * (attention + delta_rule)


def _layer_sizes(arch: Architecture, layer: Layer) -> tuple[int, int]:
    """Counts a layer's parameters outside its experts, and those inside them."""
    params = layer_params(arch, layer).values()
    in_experts = sum(param.size for param in params if Axis.EXPERT in param.axes)
    return sum(param.size for param in params) - in_experts, in_experts
