"""A run's stages: their steps, their learning rates and the parameters that they train."""

import math
from dataclasses import dataclass

from graft.core.errors import InputError
from graft.models.architecture import Architecture
from graft.models.params import Axis, Param, Role, head_name, param_table
from graft.trainer.config import OptimizerConfig, Part, StageConfig, TrainConfig

TrainableParams = dict[str, range | None]  # each with the token ids that it trains, or None for all its values


@dataclass(frozen=True)
class TrainStage:
    steps: range  # counted from 1, over the whole run
    parts: list[Part]
    peak_rate: float
    warmup_steps: int
    optimizer: OptimizerConfig

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine decay, or a plateau that ends in a linear decay (warm-up, stable, decay)."""
        taken = step - self.steps.start + 1
        if taken <= self.warmup_steps:
            return self.peak_rate * taken / self.warmup_steps
        progress = (taken - self.warmup_steps - 1) / max(1, len(self.steps) - self.warmup_steps - 1)
        if self.optimizer.schedule == "cosine":
            decay = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay = min(1, (1 - progress) / self.optimizer.decay_share)
        floor = self.optimizer.final_rate_share
        return self.peak_rate * (floor + (1 - floor) * decay)


def plan_stages(config: TrainConfig) -> list[TrainStage]:
    stages, first, optimizer = [], 1, config.optimizer
    for stage in config.stages or [StageConfig(steps=config.steps, tokens=config.tokens)]:
        count = stage.steps or math.ceil((stage.tokens or 0) / config.tokens_per_step)
        warmup = next(n for n in (stage.warmup_steps, optimizer.warmup_steps, math.ceil(count / 100)) if n is not None)
        rate = stage.learning_rate or optimizer.learning_rate
        stages.append(TrainStage(range(first, first + count), stage.train, rate, warmup, optimizer))
        first += count
    return stages


def last_step(config: TrainConfig) -> int:
    return plan_stages(config)[-1].steps[-1]


def trainable_params(parts: list[Part], arch: Architecture, new_ids: range | None) -> TrainableParams:
    """Returns what a stage trains. In a tied model the input and the head are one matrix, so either trains both."""
    table = param_table(arch)
    inputs, head = [name for name, param in table.items() if param.role is Role.EMBEDDING], [head_name(arch)]
    whole = {
        "everything": list(table),
        "layers": [name for name, param in table.items() if Axis.VOCAB not in param.axes],
        "embeddings": inputs + head,
        "input": inputs,
        "head": head,
    }
    new_tokens_only = {"new_rows": inputs + head, "new_input_rows": inputs, "new_head_rows": head}
    chosen: TrainableParams = {name: new_ids for part in parts for name in new_tokens_only.get(part, [])}
    if chosen and not new_ids:
        cause = "A stage trains the embeddings of new tokens, but the model has none."
        raise InputError(cause, "Start from the output of `graft expand`.")
    return chosen | {name: None for part in parts for name in whole.get(part, [])}


def largest_trainable(config: TrainConfig, arch: Architecture) -> TrainableParams:
    """Returns what the stage with the largest gradients trains. Those of new tokens are as large as their matrix."""
    table = param_table(arch)
    by_stage = (trainable_params(stage.parts, arch, range(1)) for stage in plan_stages(config))
    return max(by_stage, key=lambda names: sum(table[name].size for name in names))


def uses_muon(param: Param) -> bool:
    """Whether the Muon optimizer updates this parameter. It leaves the others to AdamW."""
    return param.role is Role.PROJECTION
