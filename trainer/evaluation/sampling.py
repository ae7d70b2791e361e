"""Chooses the next token from the logits, by the settings that transformers' `generate` takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.special import softmax

from graft.core.config import Config, validate
from graft.core.corpus import composed
from graft.core.errors import InputError
from graft.core.progress import warn
from graft.models.folder import Model
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.reader import Tokenizer

Temperature = Annotated[float, Field(ge=0)]
TopK = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(gt=0)]

_DEFAULT_TOP_K = 50  # transformers'
# Other settings that change the text, each with the value at which it does not.
_NOT_APPLIED = {
    **dict.fromkeys(["num_beams", "typical_p"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["penalty_alpha", "bad_words_ids", "suppress_tokens", "sequence_bias"], None),
}


class Sampling(Config):
    """The defaults decode greedily."""

    temperature: Temperature = 0
    top_k: TopK = 0  # 0 keeps every token
    top_p: Share = 1
    min_p: Share = 0
    repetition_penalty: Penalty = 1

    def choose(self, logits_V: np.ndarray, text: list[int], random: np.random.Generator) -> int:
        tokens, probs = self.candidates(logits_V, text)
        return int(random.choice(tokens, p=probs) if len(tokens) > 1 else tokens[0])

    def candidates(self, logits_V: np.ndarray, text: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens that may come next, likeliest first, and their probabilities."""
        if (penalty := self.repetition_penalty) != 1:
            logits_V, seen = logits_V.copy(), logits_V[text]
            logits_V[text] = np.where(seen > 0, seen / penalty, seen * penalty)
        if not self.temperature:
            return np.array([logits_V.argmax()]), np.ones(1)
        count = min(self.top_k or len(logits_V), len(logits_V))
        tokens = np.flatnonzero(logits_V >= np.partition(logits_V, -count)[-count])
        tokens = tokens[np.argsort(-logits_V[tokens], kind="stable")]
        probs = softmax((logits_V[tokens].astype(np.float64) - logits_V[tokens[0]]) / self.temperature)
        is_kept = (np.cumsum(probs) - probs < self.top_p) & (probs >= self.min_p * probs[0])
        is_kept[0] = True
        return tokens[is_kept], probs[is_kept] / probs[is_kept].sum()


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue, and how."""

    ids: list[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    until: tuple[str, ...] = ()  # text that ends the answer, as a stop token does

    def is_answered(self, answer: list[int], tokenizer: Tokenizer) -> bool:
        if len(answer) >= self.max_new_tokens or answer[-1] in tokenizer.stop_ids:
            return True
        text = tokenizer.decode(answer) if self.until else ""
        return any(stop in text for stop in self.until)


def read_message(text: str) -> str:
    """Composes a user's text, as that of training is. Bytes of another encoding reach Python as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"The message {text[:40]!r} is not UTF-8 text.", "Give it as UTF-8.") from None
    return composed(text)


def read_answer(answer: list[int], tokenizer: Tokenizer) -> tuple[str, bool]:
    """Returns an answer's text, and whether it ended with a stop token."""
    stopped = answer[-1] in tokenizer.stop_ids
    return tokenizer.decode(answer[:-1] if stopped else answer), stopped


def model_settings(model: Model) -> dict[str, Any]:
    """Returns the generation settings that a model states."""
    files = TokenizerFiles(model)
    return {key: value for key, value in (files.generation_config or files.stated_config).items() if value is not None}


def warn_of_unapplied(settings: Mapping[str, Any], source: str) -> None:
    if ignored := [key for key, plain in _NOT_APPLIED.items() if settings.get(key) and settings[key] != plain]:
        warn(f"{source} sets {', '.join(ignored)}, which graft does not apply.")


def read_sampling(settings: Mapping[str, Any], source: str) -> Sampling:
    """Reads settings in transformers' terms, in which only `do_sample` turns sampling on."""
    chosen = {"temperature": 1, "top_k": _DEFAULT_TOP_K}
    chosen |= {key: settings[key] for key in Sampling.model_fields if key in settings}
    if chosen["top_k"] == -1:  # vLLM's way to keep every token
        chosen["top_k"] = 0
    return validate(Sampling, chosen if settings.get("do_sample") else chosen | {"temperature": 0}, source)
