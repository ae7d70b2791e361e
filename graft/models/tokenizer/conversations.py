"""Turns conversations into the tokens that a model is trained on, with a mask of the answers.

An answer is what the model would generate after a template's generation prompt, up to and with the end-of-turn token.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer as BackendTokenizer

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.chat import ChatTemplate, read_chat_template, render_chat, template_tokens
from graft.models.tokenizer.editor import TokenizerEditor
from graft.models.tokenizer.files import GENERATION_CONFIG, TokenizerFiles
from graft.models.tokenizer.named_templates import TEMPLATES
from graft.models.tokenizer.reader import Tokenizer

PLAIN_TEMPLATE = "alpaca"  # it needs no special token but EOS
_PROBE = "☃"
_ESCAPE = "\ufdd0"  # a noncharacter. It breaks up content that spells a special token, and is removed before encoding

Span = tuple[int, int]


class Conversation(NamedTuple):
    messages: list[Json]
    answers: tuple[int, ...]  # the messages that count in the loss
    tools: list[Json] | None = None


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # of the answers, in characters


@dataclass(frozen=True)
class ChatFormat:
    """A template with its tokenizer, and the way in which it ends an answer."""

    template: ChatTemplate
    tokenizer: Tokenizer
    name: str | None  # None for the model's own template
    end_of_turn: str | None  # None if the template has no such token, so that EOS is put after each answer
    after_turn: str  # what follows that token at the end of a conversation

    def render(self, conversation: Conversation) -> list[Rendered]:
        """Renders a conversation: once, or once for each answer that the template changes when later turns follow."""
        if "tool_calls" not in self.template.text and any("tool_calls" in each for each in conversation.messages):
            raise ValueError("it has `tool_calls`, which the template leaves out")
        messages, tools = self._escaped(conversation.messages), self._escaped(conversation.tools)
        if self.template.marks_answers and self.end_of_turn:
            text, spans = self.template.render_with_spans(messages, tools)
            if len(spans) == len(conversation.answers):
                return [Rendered(text, [self._with_end_of_turn(text, span) for span in spans])]
        examples: list[Rendered] = []
        for answer in reversed(conversation.answers):
            text, (start, end) = self._through(messages, answer, tools)
            if examples and examples[-1].text.startswith(text[:end]):
                examples[-1].spans.append((start, end))
            else:
                examples.append(Rendered(text, [(start, end)]))
        return examples[::-1]

    def encode(self, examples: Sequence[Rendered]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each example's token ids, and whether each token is part of an answer."""
        self.tokenizer.backend.encode_special_tokens = False
        encodings = self.tokenizer.backend.encode_batch([each.text for each in examples], add_special_tokens=False)
        for example, encoding in zip(examples, encodings, strict=True):
            if _ESCAPE in example.text:
                encoding = self._unescaping.encode(example.text, add_special_tokens=False)
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            mask = np.zeros(len(starts), bool)
            for start, end in example.spans:
                mask |= (starts < end) & (ends > start)
            yield np.array(encoding.ids, np.uint32), mask

    def leaves_out_system(self) -> bool:
        """Whether a system message is missing from a conversation that ends in an answer, as with Mistral v0.3."""
        messages = [
            {"role": role, "content": text} for role, text in (("system", _PROBE), ("user", "?"), ("assistant", "!"))
        ]
        with suppress(Exception):  # a template may refuse them instead
            return _PROBE not in self.template.render(messages)
        return False

    def model_files(self, model: Model) -> dict[str, bytes]:
        """Returns the model's tokenizer files with this template, and with its end of turn among the stop tokens."""
        source = TokenizerFiles(model)
        editor = TokenizerEditor(source)
        if source.chat_templates.get("default") != self.template.text:
            editor.set_chat_templates({"default": self.template.text})
        stop = self.tokenizer.backend.token_to_id(self.end_of_turn) if self.end_of_turn else self.tokenizer.eos
        if stop not in source.stop_ids:
            # Once this file exists, transformers no longer takes these from config.json.
            ids = {key: value for key, value in source.stated_config.items() if re.fullmatch("(bos|pad)_token_id", key)}
            settings = source.generation_config or ids
            editor.write(GENERATION_CONFIG, settings | {"eos_token_id": [stop, *source.stop_ids]})
        return editor.files

    def _through(self, messages: list[Json], answer: int, tools: list[Json] | None) -> tuple[str, Span]:
        """Renders the conversation up to and with an answer, and finds that answer in the text."""
        text = self.template.render(messages[: answer + 1], tools=tools)
        before = self.template.render(messages[:answer], add_generation_prompt=True, tools=tools)
        if not text.startswith(before):  # as when the prompt opens a reasoning block that the answer lacks
            before = self.template.render([*messages[:answer], {"role": "assistant", "content": _PROBE}], tools=tools)
        start = len(os.path.commonprefix([text, before]))  # noqa: RUF071
        if not self.end_of_turn:
            text += self.tokenizer.decode([self.tokenizer.eos])
        return text, (start, len(text.removesuffix(self.after_turn)))

    def _with_end_of_turn(self, text: str, span: Span) -> Span:
        start, end = span
        if self.end_of_turn and self.end_of_turn not in text[start:end]:
            found = text.find(self.end_of_turn, end)
            if found >= 0 and not text[end:found].strip():
                return start, found + len(self.end_of_turn)
        return span

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], value)
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return special_token_pattern(self.tokenizer.special_ids)

    @cached_property
    def _unescaping(self) -> BackendTokenizer:
        """The tokenizer, which finds special tokens first, and then removes `_ESCAPE` from the text between them."""
        definition = json.loads(self.tokenizer.backend.to_str())
        removal = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [removal, *filter(None, [definition["normalizer"]])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            token["normalized"] &= not token["special"]
        return BackendTokenizer.from_str(json.dumps(definition))


def special_token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def chat_format(model: Model, tokenizer: Tokenizer, setting: str | None, plain: bool = False) -> ChatFormat:
    """Returns the format that a train config's `chat_template` asks for. By default that is the model's own.

    A model without one gets the named template whose end-of-turn token it has. With `plain` it gets one that needs no
    such token: a base model has never seen them, and cannot learn them if its embeddings are frozen.
    """
    special = tokenizer.special_ids
    template = None if setting else read_chat_template(model, tokenizer)
    name = None
    if not template:
        fitting = (name for name, (_, stop) in TEMPLATES.items() if stop in special and not plain)
        setting = setting or next(fitting, PLAIN_TEMPLATE)
        name, (text, stop) = (setting, TEMPLATES[setting]) if setting in TEMPLATES else ("given", (setting, None))
        if stop and stop not in special:
            cause = f"The {name} template ends a turn with {stop}, which is not a special token of {model.name}."
            raise InputError(cause, f"Use `chat_template: {PLAIN_TEMPLATE}`, or add the token with `graft expand`.")
        template = ChatTemplate(text, template_tokens(model, tokenizer))
    probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
    _, found, tail = render_chat(model, template, probe, add_generation_prompt=False).rpartition(_PROBE)
    if not found:
        raise InputError(f"The chat template for {model.name} leaves out the answers.", "Set another `chat_template`.")
    # Some tokenizers list their turn markers as added tokens that are not special.
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values() if token.content.strip()]
    end = special_token_pattern(added).search(tail)
    return ChatFormat(template, tokenizer, name, end[0] if end else None, tail[end.end() :] if end else "")
