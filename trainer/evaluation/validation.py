"""Scores held-out text during a run, with the sharded weights."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.sharding import Mesh

from graft.core.corpus import read_corpus
from graft.core.progress import begin, note, progress, spending
from graft.core.storage import Json
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.config import TrainConfig
from graft.trainer.data import Batch
from graft.trainer.evaluation.texts import PackedText, group_documents, pack
from graft.trainer.model import Params
from graft.trainer.sharding import global_batch
from graft.trainer.train_step import TrainState

EvalStep = Callable[[Params, Batch], tuple[float, int]]


class Validate:
    """A hook that adds `bits_per_byte/<name>` to the step's metrics."""

    def __init__(
        self,
        config: TrainConfig,
        tokenizer: Tokenizer,
        eval_step: EvalStep,
        mesh: Mesh,
        batch_size: int,
        last_step: int,
    ) -> None:
        self.every_steps, self.last_step = config.evaluation.every_steps, last_step
        self.mesh, self.batch_shape = mesh, (batch_size, config.sequence_length)
        self.eval_step = eval_step
        self.texts = {}
        for name, path in config.valid.items():
            groups = group_documents(read_corpus(path, config.evaluation.text_field), config.evaluation.max_bytes)
            self.texts[name] = pack(tokenizer, next(groups), config.sequence_length)
            if next(groups, None):
                note(f"Scoring the first {self.texts[name].bytes:,} bytes of {path}, by evaluation.max_bytes.")

    def needs_state(self, step: int) -> bool:
        is_due = step == self.last_step or (self.every_steps is not None and step % self.every_steps == 0)
        return is_due and bool(self.texts)

    def __call__(self, step: int, state: TrainState, metrics: Json) -> None:
        if not self.needs_state(step):
            return
        with spending("eval"):
            for name, text in self.texts.items():
                begin("evaluating")
                bits = text.score(self._summed_loss(name, text, state.params)).figures()["bits_per_byte"]
                metrics[f"bits_per_byte/{name}"] = bits
                note(f"Step {step}: {name} takes {bits:.3f} bits per byte.")

    def _summed_loss(self, name: str, text: PackedText, params: Params) -> float:
        count, total = len(text.sequences.tokens), 0.0

        def read(numbers: Sequence[int]) -> Batch:
            batch = Batch(*(part.take(numbers, axis=0, mode="clip") for part in text.sequences))
            batch.targets[np.array(numbers) >= count] = -1
            return batch

        firsts = range(0, count, self.batch_shape[0])
        with progress(f"score {name}", len(firsts), "batches") as bar:
            for first in firsts:
                batch = global_batch(read, first, self.batch_shape, self.mesh)
                total += self.eval_step(params, batch)[0]
                bar.advance()
        return total
