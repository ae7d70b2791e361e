"""Renders chat templates, through transformers."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import count
from types import FrameType
from typing import Any

from jinja2 import TemplateSyntaxError

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.class_defaults import class_defaults
from graft.models.tokenizer.files import CHAT_TEMPLATE_FIX, TokenizerFiles
from graft.models.tokenizer.reader import Tokenizer
from graft.models.transformers_api import import_transformers, quiet_transformers

MAX_TEMPLATE_STEPS = 1_000_000  # published templates take a few hundred for one turn
_TODAY = datetime(2024, 7, 26)  # what a template takes for the date, so that a run gives the same tokens on any day
_DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


class EndlessTemplate(Exception):
    """A chat template ran past MAX_TEMPLATE_STEPS."""


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, with the special tokens that it may name."""

    text: str
    special_tokens: Mapping[str, str | None]

    def render(self, messages: list[Json], add_generation_prompt: bool = False, tools: list[Json] | None = None) -> str:
        """Renders a conversation as text. A template is a program, and can raise anything."""
        return self._render(messages, tools, add_generation_prompt=add_generation_prompt)[0][0]

    def render_with_spans(self, messages: list[Json], tools: list[Json] | None) -> tuple[str, list[tuple[int, int]]]:
        """Renders a conversation, and returns the characters that its `{% generation %}` tags cover too."""
        [text], [spans] = self._render(messages, tools, return_assistant_tokens_mask=True)
        return text, spans

    @property
    def marks_answers(self) -> bool:
        return bool(_GENERATION_TAG.search(self.text))

    def _render(self, messages: list[Json], tools: list[Json] | None, **options: bool) -> Any:
        variables = {name: token for name, token in self.special_tokens.items() if token}
        # transformers passes no function to a template, so the date is written into it.
        text = _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2]), ensure_ascii=False), self.text)
        return _renderer()([messages], tools, chat_template=text, **options, **variables)


def read_chat_template(model: Model, tokenizer: Tokenizer) -> ChatTemplate | None:
    """Returns the model's default template, or None if it has no templates."""
    templates = TokenizerFiles(model).chat_templates
    if not templates:
        return None
    if "default" not in templates:
        cause = f"{model.name} has the chat templates {', '.join(templates)}, but none is named default."
        raise InputError(cause, CHAT_TEMPLATE_FIX)
    return ChatTemplate(templates["default"], template_tokens(model, tokenizer))


def template_tokens(model: Model, tokenizer: Tokenizer) -> dict[str, str | None]:
    """Returns the special tokens that transformers would give to a template, such as `eos_token`."""
    files = TokenizerFiles(model)
    implied = {
        key: token
        for key, token in class_defaults(files).items()
        if key.endswith("_token") and tokenizer.backend.token_to_id(token) is not None
    }
    return {"eos_token": tokenizer.backend.id_to_token(tokenizer.eos)} | implied | files.special_tokens


def render_chat(model: Model, template: ChatTemplate, messages: list[Json], add_generation_prompt: bool = True) -> str:
    """Renders a conversation in limited time, and blames any failure on the model's template."""
    _renderer()
    try:
        with limited_steps():
            return template.render(messages, add_generation_prompt)
    except Exception as error:
        cause = f"The chat template of {model.name} fails on a user's message: {error}."
        raise InputError(cause, CHAT_TEMPLATE_FIX) from None


def encode_prompt(model: Model, tokenizer: Tokenizer, text: str) -> list[int]:
    """Encodes one user turn and the start of the answer. With no chat template: the start token and the text."""
    template = read_chat_template(model, tokenizer)
    if not template:
        return [tokenizer.start, *tokenizer.encode([text])[0]]
    prompt = render_chat(model, template, [{"role": "user", "content": text}])
    return tokenizer.with_special_tokens().encode([prompt])[0]


@cache
def _renderer() -> Callable[..., Any]:
    import_transformers()
    with quiet_transformers():
        from transformers.utils.chat_template_utils import render_jinja_template
    return render_jinja_template


@contextmanager
def limited_steps() -> Iterator[None]:
    """Stops a template that loops for too long. Jinja compiles it to Python, and has no such limit itself."""
    steps = count()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if next(steps) > MAX_TEMPLATE_STEPS:
            raise EndlessTemplate(f"it has not ended after {MAX_TEMPLATE_STEPS:,} steps")
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def find_syntax_error(template: str) -> str | None:
    """Says why transformers cannot compile a template, or returns None if it can."""
    _renderer()
    try:
        with limited_steps():
            ChatTemplate(template, {}).render([{"role": "user", "content": ""}], add_generation_prompt=True)
    except TemplateSyntaxError as error:
        return f"{error.message} (line {error.lineno})"
    except EndlessTemplate as error:
        return str(error)
    except Exception:  # it compiled; a valid template may refuse this one conversation
        return None
    return None
