"""Prompts, through a model's chat template."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from graft.core.errors import InputError
from graft.core.storage import is_file
from graft.models.folder import Model
from graft.models.tokenizer.reader import Tokenizer
from graft.models.tokenizer.roles import special_tokens

_MEND = "Mend chat_template.jinja, or chat_template in tokenizer_config.json."


def encode_prompt(model: Model, codec: Tokenizer, text: str) -> list[int]:
    """One user turn and the opening of the answer. With no chat template: the start token and the text."""
    if not (templates := read_templates(model)):
        return [codec.start, *codec.encode([text])[0]]
    try:
        template = templates.get("default") or _refuse(f"none of {', '.join(templates)} is named default")
        prompt = _render(template, text, special_tokens(model))
    except Exception as error:  # a template is a program, and can raise anything
        cause = f"The chat template of {model.name} fails on a user's message: {error}."
        raise InputError(cause, _MEND) from None
    codec.backend.encode_special_tokens = False
    return codec.backend.encode(prompt, add_special_tokens=False).ids


def read_templates(model: Model) -> dict[str, str]:
    """Its chat templates by name. A lone one is named default."""
    try:
        listed = model.json("tokenizer_config.json").get("chat_template")
        entries = listed if isinstance(listed, list) else [{"name": "default", "template": listed}]
        named = {str(entry["name"]): entry["template"] for entry in entries}
        if is_file(file := model.file("chat_template.jinja")):
            named["default"] = file.read_text(encoding="utf-8-sig")
        return {name: text.encode().decode() for name, text in named.items() if text}  # only text gets through
    except (TypeError, KeyError, AttributeError, UnicodeError) as error:
        raise InputError(f"The chat template of {model.name} cannot be read: {error}.", _MEND) from None


def _render(template: str, text: str, tokens: dict[str, str | None]) -> str:
    """Gives the template what transformers gives it."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    jinja.filters["tojson"] = _to_json
    return jinja.from_string(template).render(
        {name: token for name, token in tokens.items() if token},
        messages=[{"role": "user", "content": text}],
        add_generation_prompt=True,
        tools=None,
        documents=None,
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for fine-tuning, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
