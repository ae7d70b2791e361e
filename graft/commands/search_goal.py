"""What a search minimizes: its texts and tasks, split in two, and a model's loss on either part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np

from graft.commands.search_config import SearchSettings
from graft.core.corpus import check_corpus
from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS
from graft.core.progress import begin, note, warn
from graft.core.storage import Json
from graft.models.decoder import StoredDecoder
from graft.trainer.evaluation.config import EvalConfig, GoalSettings
from graft.trainer.evaluation.harness import Harness
from graft.trainer.evaluation.runner import Runner, score_model
from graft.trainer.evaluation.suite import Suite, prepare
from graft.trainer.evaluation.task_files import Item, read_task
from graft.trainer.evaluation.tasks import TaskScore
from graft.trainer.evaluation.texts import TextFiles, first_bytes

FEWEST_DOCUMENTS = 8  # a text of fewer is cut at its line ends, so that a part can be held out

T = TypeVar("T")
Part = Literal["search", "held_out"]
# For each text and task, an amount and a size of each document or item. Its score is the ratio of their sums.
Ratios = dict[str, tuple[list[float], list[float]]]


@dataclass(frozen=True)
class Goal:
    settings: SearchSettings
    texts: dict[str, list[str]]
    tasks: dict[str, list[Item]]

    def __getstate__(self) -> Json:
        return {key: value for key, value in vars(self).items() if key != "_harness"}

    def suite(self, decoder: StoredDecoder, part: Part) -> Suite:
        """Tokenizes one part of the texts and task files."""
        texts = {name: self._taken(documents, part) for name, documents in self.texts.items()}
        tasks = {name: self._taken(items, part) for name, items in self.tasks.items()}
        return prepare(decoder, texts, tasks, self.settings)

    def measure(self, decoder: StoredDecoder, suite: Suite, part: Part) -> Ratios:
        """Scores a model on this host."""
        found: Ratios = {}
        if self.texts or self.tasks:
            scores = score_model(decoder.model, suite, self.settings, decoder.architecture, lambda _: begin("scoring"))
            for name, text in scores.text.items():
                found[name] = (text.nats / math.log(2)).tolist(), text.bytes.tolist()
            found |= {name: _of_task(task, self.settings.metric(name)) for name, task in scores.tasks.items()}
        return found | (self._of_harness(decoder, part) if self.settings.lm_eval else {})

    def figures(self, ratios: Ratios) -> Json:
        """Returns the `loss`, and the `scores` that it is made of."""
        scores = {name: math.fsum(amounts) / math.fsum(sizes) for name, (amounts, sizes) in ratios.items()}
        losses = {name: score if self._is_bits(name) else 1 - score for name, score in scores.items()}
        return {"loss": sum(self._share(name) * loss for name, loss in losses.items()), "scores": scores}

    def standard_error(self, ratios: Ratios, other: Ratios) -> float | None:
        """Returns that of the difference between two models' losses, paired by document and item."""
        variance = 0.0
        for name in ratios:
            (ours, our_sizes), (theirs, their_sizes) = np.array(ratios[name]), np.array(other[name])
            if len(ours) < 2:
                return None
            residuals = _residuals(ours, our_sizes) - _residuals(theirs, their_sizes)
            variance += self._share(name) ** 2 * len(residuals) * residuals.var(ddof=1)
        return math.sqrt(variance)

    def _share(self, name: str) -> float:
        weights = {
            each: self.settings.weights.get(each, 1) for each in (*self.texts, *self.tasks, *self.settings.lm_eval)
        }
        return weights[name] / sum(map(abs, weights.values()))

    def _is_bits(self, name: str) -> bool:
        """An lm-eval metric counts as better when higher, as in mergekit. A negative weight turns that round."""
        return name not in self.settings.lm_eval and self.settings.metric(name).endswith("bits_per_byte")

    def _taken(self, units: Sequence[T], part: Part) -> list[T]:
        """Holds out evenly spaced ones, since files are often sorted by topic. Each part gets at least one."""
        count = min(len(units) - 1, max(1, round(len(units) * self.settings.held_out)))
        held = {int((i + 0.5) * len(units) / count) for i in range(count)}
        return [unit for i, unit in enumerate(units) if (i in held) == (part == "held_out")]

    @cached_property
    def _harness(self) -> Harness:
        keys = GoalSettings.model_fields.keys() - {"text", "tasks"}
        return Harness(EvalConfig(models=["the merge"], **self.settings.model_dump(include=keys)))

    def _of_harness(self, decoder: StoredDecoder, part: Part) -> Ratios:
        """The harness chooses its own items, so all are scored, and they are split afterwards."""
        runner = Runner(decoder.model, self.settings, decoder.architecture, announces=False)
        scores, found = self._harness.score(decoder, runner, THIS_PROCESS), Ratios()
        for name in self.settings.lm_eval:
            metric, metrics = self.settings.metric(name), scores.metrics.get(name, {})
            if metrics.get(metric) is None:
                known = "; ".join(f"{task}: {' '.join(each)}" for task, each in scores.metrics.items())
                cause = f"The lm-eval task {name} gives no `{metric}`. There are these: {known}."
                raise InputError(cause, "List the task by its name, and choose one of its metrics under `metrics`.")
            by_item = scores.by_item.get((name, metric), np.empty(0)).tolist()
            if len(by_item) < 2:
                warn(f"{name} has no `{metric}` for each item, so none of it is held out.")
            values = self._taken(by_item, part) if len(by_item) > 1 else [metrics[metric]]
            found[name] = values, [1] * len(values)
        return found


def read_goal(settings: SearchSettings) -> Goal:
    """Reads and checks the texts and tasks."""
    goal = Goal(settings, {}, {})
    with Problems() as problems:
        for name, path in settings.text.items():
            with problems.checking():
                goal.texts[name] = _read_text(path, settings)
        for name, path in settings.tasks.items():
            with problems.checking():
                goal.tasks[name] = read_task(path)[: settings.limit]
                if len(goal.tasks[name]) < 2:
                    raise InputError(f"{path} gives one item, so none can be held out.", "Give it more items.")
        if settings.lm_eval:
            with problems.checking():
                _ = goal._harness
    return goal


def _read_text(path: str, settings: SearchSettings) -> list[str]:
    check_corpus(path, settings.text_field)
    documents, has_more = first_bytes(TextFiles(path, settings.text_field), settings.text_bytes)
    if has_more:
        note(f"The search uses the first {settings.text_bytes:,} bytes of {path}. `search.text_bytes` sets that.")
    if len(documents) < FEWEST_DOCUMENTS:
        size = sum(map(len, documents)) / (2 * FEWEST_DOCUMENTS)
        documents = [piece for document in documents for piece in _pieces(document, size)]
    if len(documents) < 2:
        raise InputError(f"{path} is one line of text, so none can be held out.", "Give it more lines or documents.")
    return documents


def _pieces(document: str, size: float) -> list[str]:
    """Cuts a document at line ends, into pieces of at least `size` characters."""
    pieces = [""]
    for line in document.splitlines(keepends=True):
        if len(pieces[-1]) >= size and line.strip():
            pieces.append("")
        pieces[-1] += line
    return pieces


def _of_task(task: TaskScore, metric: str) -> tuple[list[float], list[float]]:
    if metric == "answer_bits_per_byte":
        bits = [-float(item.log_probs[item.answer]) / math.log(2) for item in task.items]
        return bits, [int(item.bytes[item.answer]) for item in task.items]
    chosen = ((item.log_probs / (1 if metric == "accuracy" else item.bytes)).argmax() for item in task.items)
    return [int(choice == item.answer) for choice, item in zip(chosen, task.items, strict=True)], [1] * len(task.items)


def _residuals(amounts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns each unit's share in the error of a ratio of sums."""
    return (amounts - sizes * amounts.sum() / sizes.sum()) / sizes.sum()
