"""`graft eval`: bits per byte, tokens per kilobyte, perplexity and samples."""

from functools import partial

from graft.core.corpus import check_corpus
from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.models.decoder import open_decoder
from graft.models.fingerprint import fingerprint_reference
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.trainer.evaluation.config import EvalConfig
from graft.trainer.hardware import single_host_tpu_env, temporary_env

__all__ = ["EvalConfig", "evaluate"]

# Newer TPU hosts set these, in place of the bounds of a host.
_ONE_TPU_PROCESS = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}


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
                positions = decoder.architecture.max_position_embeddings
                lengths = {"sequence_length": config.sequence_length or 0}
                if config.prompt and "max_new_tokens" in config.model_fields_set:
                    lengths["max_new_tokens"] = config.max_new_tokens
                for key, length in lengths.items():
                    if length > positions:
                        problems.add(f"{key} is {length}, but {reference} has {positions} positions.", "Lower it.")
                for prompt in config.prompt:
                    encode_prompt(decoder.model, decoder.tokenizer, prompt)
    return architectures


def _evaluate_model(config: EvalConfig, has_other_hosts: bool, task: tuple[str, Architecture]) -> Json:
    with temporary_env(
        single_host_tpu_env(1) | _ONE_TPU_PROCESS if has_other_hosts else {}
    ):  # importing JAX sets variables too
        from graft.trainer.evaluation.evaluate import evaluate_model

        reference, architecture = task
        before = fingerprint_reference(reference).content
        scores = evaluate_model(config, reference, architecture)
    if fingerprint_reference(reference).content != before:
        raise InputError(f"{reference} changed while it was being read.", "Let any writing to it end, and run again.")
    return scores
