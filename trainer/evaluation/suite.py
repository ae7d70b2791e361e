"""The texts and tasks that a model is scored on, and its scores. Nothing here needs JAX."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from graft.core.errors import Problems
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder
from graft.trainer.config import TrainConfig
from graft.trainer.evaluation.config import DEFAULT_LENGTH, ScoringSettings
from graft.trainer.evaluation.task_files import Item, read_task
from graft.trainer.evaluation.tasks import PackedTasks, TaskScore, accuracy, pack_tasks
from graft.trainer.evaluation.texts import PackedDocuments, TextScore, pack_documents


@dataclass(frozen=True)
class Suite:
    """Texts and tasks, tokenized and packed. It suits every model with one tokenizer and architecture."""

    texts: Mapping[str, Iterable[PackedDocuments]]
    tasks: PackedTasks


@dataclass(frozen=True)
class Scores:
    text: dict[str, TextScore]
    tasks: dict[str, TaskScore]

    def figures(self, first: "Scores | None" = None) -> Json:
        """Returns `text` and `tasks` as in the result of `graft eval`, each with its `difference` from `first`."""
        text = {name: score.figures() for name, score in self.text.items()}
        tasks = {name: score.figures() for name, score in self.tasks.items()}
        if first:
            for name, text_score in self.text.items():
                text[name]["difference"] = text_score.difference(first.text[name])
            for name, task_score in self.tasks.items():
                tasks[name]["difference"] = accuracy(task_score.correct.astype(float) - first.tasks[name].correct)
        return {"text": text, "tasks": tasks}


def prepare(
    decoder: StoredDecoder,
    texts: Mapping[str, Iterable[str]],
    tasks: Mapping[str, Sequence[Item]],
    settings: ScoringSettings,
) -> Suite:
    """Tokenizes and packs documents and items once, for any number of models. It reads no weights, and it pickles."""
    length = window_length(decoder.architecture, settings)
    packed = {name: list(pack_documents(decoder.tokenizer, documents, length)) for name, documents in texts.items()}
    return Suite(packed, pack_tasks(decoder, tasks, settings))


def training_tasks(config: TrainConfig, decoder: StoredDecoder) -> PackedTasks:
    """Reads, checks and packs the tasks of a train config."""
    tasks = {}
    with Problems() as problems:
        for name, path in config.tasks.items():
            with problems.checking():
                tasks[name] = read_task(path)
    settings = ScoringSettings(num_fewshot=config.evaluation.num_fewshot, limit=config.evaluation.limit)
    return pack_tasks(decoder, tasks, settings)


def window_length(arch: Architecture, settings: ScoringSettings) -> int:
    return settings.sequence_length or min(DEFAULT_LENGTH, arch.max_position_embeddings)
