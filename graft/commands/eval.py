"""`graft eval`: bits per byte, tokens per kilobyte, perplexity and samples."""

from functools import partial

from graft.core.corpus import check_corpus
from graft.core.errors import Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.trainer.evaluation.config import EvalConfig
from graft.trainer.hardware import single_host_tpu_env, temporary_env

__all__ = ["EvalConfig", "evaluate"]


def evaluate(config: EvalConfig, hosts: Hosts = THIS_PROCESS) -> Json:
    """Scores each model on each text, and lets it answer each prompt. It writes nothing.

    Args:
        config: The models, the texts and the prompts.
        hosts: Where the work runs, one model to a host. By default that is this process.

    Returns:
        `models`, a list in the config's order. Each has `model`, `samples` (`prompt`, `answer` and `stopped`), and
        `text`, which has for each name `bits_per_byte`, `tokens_per_kilobyte`, `perplexity`, `tokens` and `bytes`.

    Raises:
        InputError: A text or a model cannot be read, or a model gives values that are not finite.
    """
    tasks = list(zip(config.models, check(config), strict=True))
    results = dict(hosts.spread(partial(_evaluate_model, config, hosts.count > 1), tasks))
    return {"models": [results[index] for index in sorted(results)]}


def check(config: EvalConfig) -> list[Architecture]:
    """Checks the texts, the models and the prompts. Returns each model's architecture."""
    architectures = []
    with Problems() as problems:
        for path in config.text.values():
            with problems.checking():
                check_corpus(path, config.text_field)
        for reference in config.models:
            with problems.checking():
                decoder = open_decoder(open_model(reference))
                architectures.append(decoder.architecture)
                for prompt in config.prompt:
                    encode_prompt(decoder.model, decoder.tokenizer, prompt)
    return architectures


def _evaluate_model(config: EvalConfig, has_other_hosts: bool, task: tuple[str, Architecture]) -> Json:
    with temporary_env(single_host_tpu_env(1) if has_other_hosts else {}):  # importing JAX sets variables too
        from graft.trainer.evaluation.evaluate import evaluate_model

        return evaluate_model(config, *task)
