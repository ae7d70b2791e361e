"""`graft eval`: scores on held-out text, on tasks and on those of lm-evaluation-harness, and sample answers."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from graft.core.corpus import check_corpus
from graft.core.errors import Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.progress import progress
from graft.core.storage import Json
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.trainer.evaluation.config import EvalConfig
from graft.trainer.evaluation.harness import Harness, HarnessScores
from graft.trainer.evaluation.runner import Runner
from graft.trainer.evaluation.sampling import Prompt, read_answer, read_message
from graft.trainer.evaluation.suite import Scores, Suite, window_length
from graft.trainer.evaluation.task_files import Item, read_task
from graft.trainer.evaluation.tasks import PackedTasks, pack_tasks
from graft.trainer.evaluation.texts import TextFiles, TextScore, pack_documents

if TYPE_CHECKING:
    from graft.trainer.layerwise import LayerwiseModel

__all__ = ["EvalConfig", "evaluate"]


class _Checked(NamedTuple):
    decoder: StoredDecoder
    tasks: PackedTasks
    prompts: list[Prompt]


class _Outcome(NamedTuple):
    scores: Scores
    harness: HarnessScores
    samples: list[Json]


def evaluate(config: EvalConfig, hosts: Hosts = THIS_PROCESS) -> Json:
    """Scores each model on each text and task, and lets it answer each prompt. It writes nothing.

    Args:
        config: The models, and what to score them on.
        hosts: Where the work runs. Each model in turn is spread over all of them. By default that is this process.

    Returns:
        `models`, a list in the config's order. Each has `model`, `samples` (`prompt`, `answer` and `stopped`), and by
        name `text`, `tasks` and `lm_eval`. A text has `bits_per_byte`, `tokens_per_kilobyte`, `perplexity`, `tokens`
        and `bytes`, which the model also has for all its texts together. A task has `accuracy`, `standard_error`,
        `accuracy_by_bytes` and `items`. After the first model, each text and task has its `difference` from it.

    Raises:
        InputError: A text, a task or a model cannot be read, or a model gives values that are not finite.
    """
    harness, models = _check(config)
    outcomes = [_run(config, name, each, harness, hosts) for name, each in zip(config.models, models, strict=True)]
    results: list[Json] = []
    for reference, outcome in zip(config.models, outcomes, strict=True):
        results.append({"model": reference, **_figures(config, outcome, outcomes[0] if results else None)})
    return {"models": results}


def check(config: EvalConfig) -> None:
    """Checks the texts, the tasks, the models and the prompts. It reads no weights."""
    _check(config)


def _check(config: EvalConfig) -> tuple[Harness | None, list[_Checked]]:
    harness, tasks, models = None, {}, []
    with Problems() as problems:
        for path in config.text.values():
            with problems.checking():
                check_corpus(path, config.text_field)
        for name, path in config.tasks.items():
            with problems.checking():
                tasks[name] = read_task(path)
        if config.lm_eval:
            with problems.checking():
                harness = Harness(config)
        for reference in config.models:
            with problems.checking():
                models.append(_check_model(config, reference, tasks))
    return harness, models


def _check_model(config: EvalConfig, reference: str, tasks: dict[str, list[Item]]) -> _Checked:
    decoder = open_decoder(open_model(reference))
    positions, lengths = decoder.architecture.max_position_embeddings, {"sequence_length": config.sequence_length or 0}
    if config.prompt and "max_new_tokens" in config.model_fields_set:
        lengths["max_new_tokens"] = config.max_new_tokens
    with Problems() as problems:
        for key, length in lengths.items():
            if length > positions:
                problems.add(f"{key} is {length}, but {reference} has {positions} positions.", "Lower it.")
        prompts = [encode_prompt(decoder.model, decoder.tokenizer, read_message(text)) for text in config.prompt]
        if (longest := max(map(len, prompts), default=0)) > positions:
            problems.add(f"A prompt is {longest} tokens, but {reference} has {positions} positions.", "Shorten it.")
        packed = pack_tasks(decoder, tasks, config)
    return _Checked(decoder, packed, [Prompt(ids, config.max_new_tokens) for ids in prompts])


def _run(config: EvalConfig, reference: str, checked: _Checked, harness: Harness | None, hosts: Hosts) -> _Outcome:
    decoder, tasks, prompts = checked
    runner = Runner(reference, config, decoder.architecture)
    scores, answers = Scores({}, {}), list[list[int]]()
    if config.text or config.tasks or prompts:
        scores, answers = runner.run(partial(_on_devices, config, tasks, prompts), hosts)
    samples = []
    for prompt, answer in zip(config.prompt, answers, strict=True):
        text, stopped = read_answer(answer, decoder.tokenizer)
        samples.append({"prompt": prompt, "answer": text, "stopped": stopped})
    return _Outcome(scores, harness.score(decoder, runner, hosts) if harness else HarnessScores({}, {}, {}), samples)


def _on_devices(
    config: EvalConfig, tasks: PackedTasks, prompts: list[Prompt], model: "LayerwiseModel"
) -> tuple[Scores, list[list[int]]]:
    """One host's share. Texts are read as they are scored, so memory does not follow their size."""
    from graft.trainer.evaluation.generation import generate
    from graft.trainer.evaluation.scoring import score_suite

    texts = {name: TextFiles(path, config.text_field) for name, path in config.text.items()}
    size = tasks.packed.bytes + sum(len(document.encode()) for text in texts.values() for document in text)
    length, scores = window_length(model.arch, config), Scores({}, {})
    if size:
        packed = {name: pack_documents(model.decoder.tokenizer, text, length) for name, text in texts.items()}
        with progress("score", size, "bytes") as bar:
            scores = score_suite(model, Suite(packed, tasks), bar.advance)
    return scores, generate(model, prompts) if prompts else []


def _figures(config: EvalConfig, outcome: _Outcome, first: _Outcome | None) -> Json:
    scores, harness, samples = outcome
    figures = scores.figures(first.scores if first else None)
    if config.per_item:
        for name, task in scores.tasks.items():
            figures["tasks"][name]["log_probs"] = [item.log_probs.tolist() for item in task.items]
    figures["tasks"] |= harness.accuracies(first.harness if first else None)
    together = TextScore.joined(scores.text.values()).figures() if scores.text else {}
    return together | figures | {"lm_eval": harness.metrics, "samples": samples}
