"""`graft eval`: bits per byte, tokens per kilobyte, perplexity and samples."""

from functools import partial

from graft.core.corpus import check_corpus
from graft.core.errors import Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.storage import Json
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.trainer.evaluation.config import EvalConfig
from graft.trainer.model.stored import open_decoder

__all__ = ["EvalConfig", "evaluate"]


def evaluate(config: EvalConfig, hosts: Hosts = THIS_PROCESS) -> Json:
    """Scores each model on each text. Returns {"models": [{"model", "text": {name: figures}, "samples"}]}."""
    check(config)
    results = dict(hosts.spread(partial(_evaluate_model, config, hosts.count > 1), config.models))
    return {"models": [results[index] for index in sorted(results)]}


def check(config: EvalConfig) -> None:
    with Problems() as problems:
        for path in config.text.values():
            with problems.checking():
                check_corpus(path, config.text_field)
        for reference in config.models:
            with problems.checking():
                stored = open_decoder(open_model(reference))
                for prompt in config.prompt:
                    encode_prompt(stored.model, stored.codec, prompt)


def _evaluate_model(config: EvalConfig, in_slice: bool, reference: str) -> Json:
    from graft.trainer.evaluation.job import evaluate_model

    return evaluate_model(config, reference, in_slice)
