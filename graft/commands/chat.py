"""`graft chat`: a conversation with a model, whose answers come a piece at a time."""

from collections import abc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import NonNegativeInt

from graft.core.config import ModelRef
from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.core.storage import Json
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import ChatTemplate, read_chat_template, render_chat
from graft.models.tokenizer.files import GENERATION_CONFIG
from graft.trainer.evaluation.config import DeviceSettings, MaxNewTokens
from graft.trainer.evaluation.runner import Runner
from graft.trainer.evaluation.sampling import (
    Penalty,
    Prompt,
    Sampling,
    Share,
    Temperature,
    TopK,
    model_settings,
    read_answer,
    read_message,
    read_sampling,
    warn_of_unapplied,
)
from graft.trainer.evaluation.tasks import with_start

if TYPE_CHECKING:
    from graft.trainer.evaluation.generation import Generator

__all__ = ["Chat", "ChatConfig", "open_chat"]


class ChatConfig(DeviceSettings):
    """The settings of `graft chat`. Sampling settings that are left out are the model's own."""

    guessed_keys: ClassVar[Mapping[str, str]] = {"max_tokens": "max_new_tokens", "dtype": "precision"}

    model: ModelRef
    raw: bool = False
    system: str | None = None
    max_new_tokens: MaxNewTokens = 512
    seed: NonNegativeInt | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Penalty | None = None


class Chat:
    """A conversation. Without a chat template, each prompt is a text of its own, which the model continues."""

    def __init__(
        self, config: ChatConfig, template: ChatTemplate | None, sampling: Sampling, generator: "Generator"
    ) -> None:
        self.messages: list[Json] = []
        self.stopped = False  # whether the latest answer ended with a stop token
        self._config, self._template, self._sampling, self._generator = config, template, sampling, generator
        self._decoder, self._random = generator.model.decoder, np.random.default_rng(config.seed)

    def reply(self, text: str) -> abc.Generator[str, None, None]:
        """Yields the answer in pieces. If the caller stops early, the conversation keeps the answer so far."""
        tokenizer, turn, said = self._decoder.tokenizer, {"role": "user", "content": read_message(text)}, ""
        ids = self._encode(turn)
        room = self._decoder.architecture.max_position_embeddings + 1 - len(ids)
        prompt = Prompt(ids, min(self._config.max_new_tokens, room), self._sampling)
        self.stopped = False
        try:
            for [answer] in self._generator.stream([prompt], self._random):
                whole, self.stopped = read_answer(answer, tokenizer)
                # The bytes of a character may come in several tokens.
                complete = whole if prompt.is_answered(answer, tokenizer) else whole.rstrip("\ufffd")
                if len(complete) > len(said):
                    piece, said = complete[len(said) :], complete
                    yield piece
        finally:
            if self._template and (said or self.stopped):
                self.messages += [turn, {"role": "assistant", "content": said}]

    def _encode(self, turn: Json) -> list[int]:
        """Leaves out the oldest turns if the answer would have no room."""
        decoder, positions = self._decoder, self._decoder.architecture.max_position_embeddings
        wanted, first = positions - min(self._config.max_new_tokens, positions // 2), 0
        while len(ids := self._tokens([*self.messages[first:], turn])) > wanted and first < len(self.messages):
            first += 2
        if len(ids) > positions:
            cause = f"The prompt is {len(ids):,} tokens, but {decoder.model.name} has {positions:,} positions."
            raise InputError(cause, "Shorten it.")
        if first:
            note("The conversation is too long for the model, so it forgets the oldest turns.")
            del self.messages[:first]
        return ids

    def _tokens(self, messages: list[Json]) -> list[int]:
        tokenizer = self._decoder.tokenizer.with_special_tokens()
        if not self._template:
            [ids] = tokenizer.encode([messages[-1]["content"]])
            return with_start(tokenizer, ids, always=not ids)
        system = [{"role": "system", "content": read_message(self._config.system)}] if self._config.system else []
        return tokenizer.encode([render_chat(self._decoder.model, self._template, [*system, *messages])])[0]


@contextmanager
def open_chat(config: ChatConfig) -> Iterator[Chat]:
    """Starts a conversation with a model, on this host's devices.

    Returns:
        A context manager, which gives a `Chat`.

    Raises:
        InputError: The model or its settings cannot be read, or a prompt is too long for it.
    """
    decoder = open_decoder(open_model(config.model))
    template, sampling = _template(config, decoder), _sampling(config, decoder)
    with Runner(decoder.model, config, decoder.architecture).loaded() as model:
        from graft.trainer.evaluation.generation import Generator

        if not model.keeps_weights:
            warn("The model does not fit in memory, so it is read again for each token. That is slow.")
        yield Chat(config, template, sampling, Generator(model, 1))


def _template(config: ChatConfig, decoder: StoredDecoder) -> ChatTemplate | None:
    template = None if config.raw else read_chat_template(decoder.model, decoder.tokenizer)
    if config.system and not template:
        why = "`raw` skips it" if config.raw else f"{decoder.model.name} has none"
        raise InputError(f"A system message needs a chat template, and {why}.", "Put that text in the prompt.")
    if template and config.system:
        _require_system_role(decoder.model, template)
    if not template and not config.raw:
        note(f"{decoder.model.name} has no chat template, so it continues each prompt as plain text.")
    return template


def _require_system_role(model: Model, template: ChatTemplate) -> None:
    """Some templates raise an error for a system message, as Gemma 2's does, and others leave it out."""
    turn = {"role": "user", "content": "Hello"}
    without = render_chat(model, template, [turn])
    with suppress(InputError):
        if render_chat(model, template, [{"role": "system", "content": "Be brief."}, turn]) != without:
            return
    raise InputError(f"The chat template of {model.name} takes no system message.", "Put that text in the prompt.")


def _sampling(config: ChatConfig, decoder: StoredDecoder) -> Sampling:
    stated, source = model_settings(decoder.model), f"{decoder.model.name}/{GENERATION_CONFIG}"
    warn_of_unapplied(stated, source)
    given = config.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    if given.keys() - {"repetition_penalty"}:  # the others would mean nothing in greedy decoding
        given["do_sample"] = True
    return read_sampling(stated | given, source)
