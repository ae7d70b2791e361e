"""Renders chat templates, through transformers."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from types import FrameType
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models

from graft.core.errors import InputError
from graft.models.folder import Model
from graft.models.tokenizer.class_defaults import class_defaults
from graft.models.tokenizer.files import CHAT_TEMPLATE_FIX, TokenizerFiles
from graft.models.tokenizer.reader import Tokenizer
from graft.models.transformers_api import import_transformers, quiet_transformers

MAX_TEMPLATE_STEPS = 1_000_000  # published templates take a few hundred for one turn


class EndlessTemplate(Exception):
    """A chat template ran past MAX_TEMPLATE_STEPS."""


def encode_prompt(model: Model, tokenizer: Tokenizer, text: str) -> list[int]:
    """Encodes one user turn and the start of the answer. With no chat template: the start token and the text."""
    files = TokenizerFiles(model)
    if not files.chat_templates:
        return [tokenizer.start, *tokenizer.encode([text])[0]]
    if "default" not in files.chat_templates:
        cause = f"{model.name} has the chat templates {', '.join(files.chat_templates)}, but none is named default."
        raise InputError(cause, CHAT_TEMPLATE_FIX)
    implied = {
        key: token
        for key, token in class_defaults(files).items()
        if key.endswith("_token") and tokenizer.backend.token_to_id(token) is not None
    }
    try:
        prompt = render_prompt(files.chat_templates["default"], text, implied | files.special_tokens)
    except Exception as error:  # a template is a program, and can raise anything
        cause = f"The chat template of {model.name} fails on a user's message: {error}."
        raise InputError(cause, CHAT_TEMPLATE_FIX) from None
    tokenizer.backend.encode_special_tokens = False
    return tokenizer.backend.encode(prompt, add_special_tokens=False).ids


def render_prompt(template: str, text: str, special_tokens: Mapping[str, str | None]) -> str:
    """Renders one user turn and the start of the answer, as text."""
    # Rendering needs no vocabulary, and transformers would copy a real one.
    with quiet_transformers():
        renderer = import_transformers().PreTrainedTokenizerFast(tokenizer_object=BackendTokenizer(models.BPE()))
        with _limited_steps():
            return renderer.apply_chat_template(
                [{"role": "user", "content": text}],
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **{name: token for name, token in special_tokens.items() if token},
            )


@contextmanager
def _limited_steps() -> Iterator[None]:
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
    try:
        render_prompt(template, "", {})
    except TemplateSyntaxError as error:
        return f"{error.message} (line {error.lineno})"
    except EndlessTemplate as error:
        return str(error)
    except Exception:  # it compiled; a valid template may refuse this one conversation
        return None
    return None
