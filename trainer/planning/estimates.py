"""Estimates of a run's device memory, arithmetic and disk space. benchmarks/plans.py compares with the compiler's."""

import math
from dataclasses import dataclass

from graft.models.architecture import Architecture
from graft.models.params import Role, head_name, param_table, parameter_count
from graft.trainer.compute import LOSS_CHUNK, QUERY_BLOCK, ComputeOptions
from graft.trainer.config import TrainConfig
from graft.trainer.stages import largest_trainable, uses_muon

MEMORY_ESTIMATE_MARGIN = 1.25  # up to this many times the memory, the compiler decides whether the step fits


@dataclass(frozen=True)
class StepPlan:
    """How a training step is spread over devices and microbatches, and computed."""

    mesh: dict[str, int]
    grad_accum_steps: int
    options: ComputeOptions

    def batch_shape(self, config: TrainConfig) -> tuple[int, int, int]:
        return self.grad_accum_steps, config.batch_size // self.grad_accum_steps, config.sequence_length

    def microbatch_tokens(self, config: TrainConfig) -> int:
        """The tokens of one microbatch on each device."""
        return config.tokens_per_step * self.mesh["tensor"] // (self.grad_accum_steps * math.prod(self.mesh.values()))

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
    options, tensor = plan.options, plan.mesh["tensor"]
    shards = math.prod(plan.mesh.values()) // plan.mesh["data"]
    itemsize = 2 if options.precision == "bfloat16" else 4
    tokens = plan.microbatch_tokens(config)
    table = param_table(arch)
    stacks = [param for param in table.values() if param.layers]
    layer_size = sum(math.prod(param.tensor_shape) for param in stacks)
    grads = 4 * sum(table[name].size for name in largest_trainable(config, arch)) / shards

    held = 4 * (parameter_count(arch) + opt_state_size(config, arch)) / shards
    held += arch.num_hidden_layers * tokens * itemsize * _saved_activations(config, arch, options, tensor)
    if options.precision == "bfloat16":  # the compiler casts all layers at once
        held += 2 * sum(param.size for param in stacks) / shards

    # The peak comes either in the loss, or in the backward pass through one layer.
    head_size = table[head_name(arch)].size
    logits_size = arch.vocab_size * min(LOSS_CHUNK, tokens)
    in_loss: float = (4 + itemsize) * (head_size + logits_size) + 3 * itemsize * tokens * arch.hidden_size
    if plan.grad_accum_steps > 1:
        held += grads  # their running sum
        in_loss += itemsize * head_size + grads  # fitted to the compiler's figures
    widest = max(5 * itemsize * arch.intermediate_size / tensor, _attention_bytes(config, arch, options, tensor))
    in_layer = grads + 2 * itemsize * layer_size / tensor + tokens * (widest + 10 * itemsize * arch.hidden_size)
    return int(held + max(in_loss, in_layer))


def opt_state_size(config: TrainConfig, arch: Architecture) -> int:
    """Counts the values of the largest stage's optimizer state. Adafactor's vectors are too few to count."""
    if config.optimizer.name == "adafactor":
        return 0
    params = [param_table(arch)[name] for name in largest_trainable(config, arch)]
    return sum(p.size if config.optimizer.name == "muon" and uses_muon(p) else 2 * p.size for p in params)


def _saved_activations(config: TrainConfig, arch: Architecture, options: ComputeOptions, tensor: int) -> float:
    """Counts the values that each layer keeps of each token for the backward pass."""
    queries, keys = arch.num_attention_heads * arch.head_dim, arch.num_key_value_heads * arch.head_dim
    if options.remat == "full":
        return arch.hidden_size
    if options.remat == "light":
        residuals = 3 if arch.post_norms else 2
        attended = 0 if options.attention == "cudnn" else queries
        return residuals * arch.hidden_size + (queries + attended + 2 * keys + 2 * arch.intermediate_size) / tensor
    keeps_scores = options.attention == "xla" and config.sequence_length <= QUERY_BLOCK
    scores = arch.num_attention_heads * config.sequence_length if keeps_scores else 0
    return 12 * arch.hidden_size + (3 * queries + 2 * keys + 6 * arch.intermediate_size + scores) / tensor


def _attention_bytes(config: TrainConfig, arch: Architecture, options: ComputeOptions, tensor: int) -> float:
    """Counts, for each token, XLA's scores for a block of queries or cuDNN's dense mask, and their gradient."""
    scores = 8 * arch.num_attention_heads / tensor * min(QUERY_BLOCK, config.sequence_length)
    return {"xla": scores, "cudnn": 5 * config.sequence_length, "splash": 0}[options.attention]


def flops_per_token(arch: Architecture, sequence_length: int) -> float:
    """Counts six for each multiplied weight, plus attention as PaLM does (arXiv:2204.02311, appendix B)."""
    multiplied = [p for p in param_table(arch).values() if p.role is not Role.EMBEDDING or p.name == head_name(arch)]
    keys = sum(min(sequence_length, spec.sliding_window or sequence_length) for spec in arch.layers)
    return 6 * sum(param.size for param in multiplied) + 12 * arch.num_attention_heads * arch.head_dim * keys
