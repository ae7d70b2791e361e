"""A run's stages: their steps, their learning rates and the parameters that they train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graft.core.errors import InputError
from graft.models.architecture import Architecture
from graft.models.lora_table import LoraTable
from graft.models.params import Axis, Param, Role, embedding_names, head_name, param_table
from graft.trainer.config import CheckpointConfig, LayerRange, OptimizerConfig, Part, TrainConfig

# Each with the indices along its first axis that are trained, which count tokens or layers. None stands for all.
TrainableParams = dict[str, Sequence[int] | None]

MIN_REWARMUP_STEPS = 10
PLANNED_NEW_TOKENS = 32768  # a recipe is planned before it expands the vocabulary, so plans allow for this many


class StageUsage(NamedTuple):
    """How much of a stage's budget is spent. Its steps may have had batches of different sizes."""

    steps: int
    tokens: int
    last_tokens: int = 0  # of its last step. 0 if all steps had the same


class Anchor(NamedTuple):
    """The step and the rate at which a run stood when its schedule changed. The rate goes on from there."""

    step: int
    learning_rate: float


@dataclass(frozen=True)
class TrainStage:
    index: int
    steps: range  # counted from 1, over the whole run
    parts: list[Part]
    layers: list[LayerRange]
    peak_rate: float
    warmup_steps: int
    optimizer: OptimizerConfig
    tokens_per_step: int
    anchor: Anchor | None = None

    def learning_rate(self, step: int) -> float:
        """Returns the schedule's rate. After a change, it warms up to a higher one, and decays to a lower one's end."""
        rate, anchor = self._scheduled_rate(step), self.anchor
        if not anchor or anchor.step not in self.steps or step < anchor.step:
            return rate
        then, floor = self._scheduled_rate(anchor.step), self._scheduled_rate(self.steps[-1])
        if anchor.learning_rate <= then:
            share = (step - anchor.step) / max(self.warmup_steps, MIN_REWARMUP_STEPS)
            return rate if share >= 1 else min(rate, anchor.learning_rate + share * (rate - anchor.learning_rate))
        if anchor.step < self.steps.start + self.warmup_steps or then <= floor:
            return rate
        return floor + (anchor.learning_rate - floor) * (rate - floor) / (then - floor)

    @property
    def step_before_decay(self) -> int | None:
        """The last step at the peak rate, if the schedule is warm-up, stable, decay."""
        if self.optimizer.schedule != "wsd" or self.optimizer.final_rate_share == 1:
            return None
        step = self.steps[-1] - math.ceil(self.optimizer.decay_share * self._steps_after_peak - 1e-9)
        return max(step, self.anchor.step) if self.anchor and self.anchor.step in self.steps else step

    @property
    def _steps_after_peak(self) -> int:
        return max(1, len(self.steps) - self.warmup_steps - 1)

    def _scheduled_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine decay or a plateau, which may end in a linear decay."""
        taken = step - self.steps.start + 1
        if taken <= self.warmup_steps:
            return self.peak_rate * taken / self.warmup_steps
        if self.optimizer.schedule == "constant":
            return self.peak_rate
        progress = (taken - self.warmup_steps - 1) / self._steps_after_peak
        if self.optimizer.schedule == "cosine":
            decay = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay = min(1, (1 - progress) / self.optimizer.decay_share)
        floor = self.optimizer.final_rate_share
        return self.peak_rate * (floor + (1 - floor) * decay)


def plan_stages(
    config: TrainConfig, used: Sequence[StageUsage] = (), anchor: Anchor | None = None, epoch_tokens: Sequence[int] = ()
) -> list[TrainStage]:
    """Returns the stages. `used` is what each has spent so far, which counts against a budget in tokens or epochs.

    `epoch_tokens` is the size of each stage's data. Until that is known, a budget in epochs counts as one more step.
    """
    stages, first, optimizer = [], 1, config.optimizer
    for index, stage in enumerate(config.all_stages):
        spent = used[index] if index < len(used) else StageUsage(0, 0)
        per_step = (stage.batch_size or 0) * (stage.sequence_length or 0)
        in_epochs = math.ceil((stage.epochs or 0) * (epoch_tokens[index] if index < len(epoch_tokens) else 0))
        count = stage.steps or _steps_for(stage.tokens or in_epochs or spent.tokens + 1, spent, per_step)
        warmup = next(n for n in (stage.warmup_steps, optimizer.warmup_steps, math.ceil(count / 100)) if n is not None)
        rate = stage.learning_rate or optimizer.learning_rate
        steps = range(first, first + count)
        stages.append(TrainStage(index, steps, stage.train, stage.layers, rate, warmup, optimizer, per_step, anchor))
        first += count
    return stages


def is_milestone(step: int, checkpoint: CheckpointConfig, stages: Sequence[TrainStage]) -> bool:
    """Whether a step is saved and never pruned: the last one, one that a decay follows, or one that was asked for."""
    if checkpoint.keep_every_steps and step % checkpoint.keep_every_steps == 0:
        return True
    return step in (stages[-1].steps[-1], stage_at(stages, step).step_before_decay, *checkpoint.keep_steps)


def _steps_for(tokens: int, spent: StageUsage, tokens_per_step: int) -> int:
    if tokens > spent.tokens:
        return spent.steps + math.ceil((tokens - spent.tokens) / tokens_per_step)
    last_tokens = spent.last_tokens or spent.tokens // spent.steps
    return max(1, spent.steps - (spent.tokens - tokens) // last_tokens)


def stage_at(stages: Sequence[TrainStage], step: int) -> TrainStage:
    """Returns the stage that a step belongs to, or the last stage for a step past the end."""
    return next((stage for stage in stages if step in stage.steps), stages[-1])


def last_step(config: TrainConfig) -> int:
    return plan_stages(config)[-1].steps[-1]


def trainable_params(
    parts: list[Part],
    arch: Architecture,
    new_ids: range | None,
    layers: Sequence[LayerRange] = (),
    lora: LoraTable | None = None,
) -> TrainableParams:
    """Returns what a stage trains. In a tied model the input and the head are one matrix, so either trains both.

    With `lora`, it returns those of the adapter's parameters that change these.
    """
    table = {name: param for name, param in param_table(arch).items() if param.role is not Role.BUFFER}
    inputs, head = embedding_names(arch), [head_name(arch)]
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
    chosen |= {name: None for part in parts for name in whole.get(part, [])}
    if layers:
        wanted = _layer_numbers(layers, arch.num_hidden_layers)
        stacks = (table[name] for name in list(chosen) if table[name].layers)
        chosen |= {stack.name: [i for i, layer in enumerate(stack.layers) if layer in wanted] for stack in stacks}
    chosen = {name: indices for name, indices in chosen.items() if indices != []}
    return _in_adapter(chosen, lora) if lora else chosen


def _in_adapter(chosen: TrainableParams, lora: LoraTable) -> TrainableParams:
    changed = {name: lora.changed_by(name).name for name in lora.params}
    own = {name: None if each in lora.extended else chosen[each] for name, each in changed.items() if each in chosen}
    if not own:
        raise InputError("A stage's `layers` have none of `lora.target_modules`.", "Choose other layers or modules.")
    return own


def adapter_embeddings(config: TrainConfig) -> list[Part]:
    """Returns what an adapter holds beside its LoRAs, spelled one way: what `lora` or any stage names."""
    if not config.lora:
        return []
    named = {part for stage in config.stages for part in stage.train}
    held: list[Part] = []
    sides: list[tuple[Part, Part]] = [("input", "new_input_rows"), ("head", "new_head_rows")]
    for whole, new_rows in sides:
        if named & {"embeddings", whole}:
            held.append(whole)
        elif named & {"new_rows", new_rows} or config.lora.new_tokens:
            held.append(new_rows)
    return held


def lora_table(config: TrainConfig, arch: Architecture, new_ids: range | None) -> LoraTable | None:
    """Returns the run's adapter, if it has one: the LoRAs, and the embeddings that `lora` or any stage names."""
    if not (lora := config.lora):
        return None
    if lora.new_tokens and not new_ids:
        cause = "`lora.new_tokens` is set, but the model has no new tokens."
        raise InputError(cause, "Start from the output of `graft expand`, or remove that key.")
    named = trainable_params(adapter_embeddings(config), arch, new_ids)
    if config.optimizer.new_token_lr_scale != 1 and not named:
        cause = "`new_token_lr_scale` is set, but `lora` keeps the new tokens' embeddings frozen."
        raise InputError(cause, "Set `lora.new_tokens: true`, or remove that key.")
    whole, extended = (tuple(sorted(n for n, ids in named.items() if bool(ids) == some)) for some in (False, True))
    return LoraTable(arch, lora.rank, lora.scale, tuple(lora.target_modules), whole, extended, new_ids or range(0))


def check_stages(config: TrainConfig, arch: Architecture, new_ids: range | None) -> None:
    """Refuses stages, and an adapter, that name what the model lacks."""
    lora = lora_table(config, arch, new_ids)
    for stage in config.all_stages:
        trainable_params(stage.train, arch, new_ids, stage.layers, lora)


def _layer_numbers(ranges: Sequence[LayerRange], count: int) -> set[int]:
    numbers: set[int] = set()
    for first, last in ranges:
        if not (-count <= first < count and -count <= last < count and first % count <= last % count):
            cause = f"`layers` holds {first if first == last else [first, last]}, and the model has {count} layers."
            raise InputError(cause, f"Use numbers from 0 to {count - 1}, or -1 for the last, as in [[0, 1], -1].")
        numbers.update(range(first % count, last % count + 1))
    return numbers


def planned_lora(config: TrainConfig, arch: Architecture) -> LoraTable | None:
    return lora_table(config, arch, range(min(PLANNED_NEW_TOKENS, arch.vocab_size // 2)))


def state_table(config: TrainConfig, arch: Architecture) -> dict[str, Param]:
    """Returns the parameters that have float32 master weights and are saved: the adapter's, or else the decoder's."""
    lora = planned_lora(config, arch)
    return lora.params if lora else param_table(arch)


def largest_trainable(config: TrainConfig, arch: Architecture) -> TrainableParams:
    """Returns what the stage with the largest gradients trains. Those of new tokens are as large as their matrix."""
    table, lora = state_table(config, arch), planned_lora(config, arch)
    by_stage = (trainable_params(stage.parts, arch, range(1), stage.layers, lora) for stage in plan_stages(config))
    return max(by_stage, key=lambda names: sum(table[name].size for name in names))


def uses_muon(param: Param) -> bool:
    """Whether the Muon optimizer updates this parameter. It leaves the others to AdamW."""
    return param.role is Role.PROJECTION
