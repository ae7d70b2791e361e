"""Scores held-out text and tasks during a run, with the sharded weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from graft.core.progress import begin, note, progress, spending
from graft.core.storage import Json
from graft.models.decoder import StoredDecoder
from graft.models.params import head_name
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import TrainConfig
from graft.trainer.data import Batch
from graft.trainer.evaluation.packing import LENGTH_MULTIPLE, Sequences
from graft.trainer.evaluation.suite import training_tasks
from graft.trainer.evaluation.tasks import TaskScore
from graft.trainer.evaluation.texts import PackedText, TextFiles, bits_per_byte, first_bytes, pack
from graft.trainer.log_probs import Targets, head_sums, take_states
from graft.trainer.model import Params, forward
from graft.trainer.planning.meshes import batch_shards
from graft.trainer.sharding import batch_sharding, global_batch
from graft.trainer.train_step import TrainState

EvalStep = Callable[[Params, Batch], tuple[float, int]]

TASK_METRICS = ("accuracy", "standard_error", "answer_bits_per_byte")

_forward = jax.jit(forward, static_argnums=(0, 1))


class TaskScorer:
    """Scores tasks with a run's parameters. Their sequences have a length of their own."""

    def __init__(self, config: TrainConfig, decoder: StoredDecoder, options: ComputeOptions, mesh: Mesh) -> None:
        self.tasks, self.arch, self.mesh = training_tasks(config, decoder), decoder.architecture, mesh
        self.options = replace(options, attention="tree", remat="none")

    def __call__(self, params: Params) -> dict[str, TaskScore]:
        # One sequence on each device, since the plan has set no memory aside for them.
        batches = list(self.tasks.packed.batches(batch_shards(dict(self.mesh.shape)), tokens_per_shard=1))
        with progress("score tasks", len(batches), "batches") as bar:

            def results() -> Iterator[tuple[np.ndarray, np.ndarray]]:
                for batch in batches:
                    bar.advance()
                    yield self._log_probs(params, batch)

            return self.tasks.score(self.tasks.packed.log_probs(results()).sums)

    def _log_probs(self, params: Params, batch: Sequences) -> tuple[np.ndarray, np.ndarray]:
        arch, targets, sharding = self.arch, Targets(batch.sources_BE, batch.targets_BE), batch_sharding(2, self.mesh)
        padding = (0, 0), (0, -self.tasks.packed.length % math.lcm(LENGTH_MULTIPLE, self.mesh.shape["context"]))
        parts = [np.pad(part, padding) for part in batch[:3]]
        inputs = [jax.make_array_from_callback(part.shape, sharding, part.__getitem__) for part in parts]
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            x_BND = take_states(_forward(arch, self.options, params, *inputs), batch.scored_BN)
            head_VD = params[head_name(arch)]
            sums = head_sums(self.options.precision, arch.final_logit_softcapping, head_VD, x_BND, targets)
        return sums.log_probs(targets)


class Validate:
    """A hook that adds `bits_per_byte/NAME` for each text, and `TASK_METRICS` for each task, to the step's metrics.

    `held_out` is more text, which is already packed to the config's `sequence_length`.
    """

    def __init__(
        self,
        config: TrainConfig,
        tokenizer: Tokenizer,
        eval_step: EvalStep,
        mesh: Mesh,
        batch_size: int,
        last_step: int,
        held_out: Mapping[str, PackedText] | None = None,
        tasks: TaskScorer | None = None,
    ) -> None:
        self.every_steps, self.last_step = config.evaluation.every_steps, last_step
        self.mesh, self.batch_size, self.eval_step, self.tasks = mesh, batch_size, eval_step, tasks
        self.texts = {}
        for name, path in config.valid.items():
            documents, has_more = first_bytes(
                TextFiles(path, config.evaluation.text_field), config.evaluation.max_bytes
            )
            self.texts[name] = pack(tokenizer, documents, config.sequence_length)
            if has_more:
                note(f"Scoring the first {self.texts[name].bytes:,} bytes of {path}, by evaluation.max_bytes.")
        self.texts |= held_out or {}

    def needs_state(self, step: int) -> bool:
        is_due = step == self.last_step or (self.every_steps is not None and step % self.every_steps == 0)
        return is_due and bool(self.texts or self.tasks)

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        if self.needs_state(step):
            metrics |= self.score(step, state.params)

    def score(self, step: int, params: Params) -> Json:
        """Returns the metrics of these parameters, whether or not the step is due. Every host must call it."""
        metrics = {}
        with spending("eval"):
            for name, text in self.texts.items():
                begin("evaluating")
                bits = metrics[f"bits_per_byte/{name}"] = bits_per_byte(
                    self._summed_loss(name, text, params), text.bytes
                )
                note(f"Step {step}: {name} takes {bits:.3f} bits per byte.")
            if self.tasks:
                begin("evaluating")
                for name, score in self.tasks(params).items():
                    figures = score.figures()
                    metrics |= {f"{key}/{name}": figures[key] for key in TASK_METRICS}
                    note(f"Step {step}: {name} is {figures['accuracy']:.1%} right, ± {figures['standard_error']:.1%}.")
        return metrics

    def _summed_loss(self, name: str, text: PackedText, params: Params) -> float:
        (count, length), total = text.sequences.tokens.shape, 0.0

        def read(numbers: Sequence[int]) -> Batch:
            batch = Batch(*(part.take(numbers, axis=0, mode="clip") for part in text.sequences))
            batch.targets[np.array(numbers) >= count] = -1
            return batch

        firsts = range(0, count, self.batch_size)
        with progress(f"score {name}", len(firsts), "batches") as bar:
            for first in firsts:
                total += self.eval_step(params, global_batch(read, first, (self.batch_size, length), self.mesh))[0]
                bar.advance()
        return total
