"""Reads a conversation from a record: messages, ShareGPT, prompt and completion, or Alpaca."""

import json
from typing import Any

from graft.core.corpus import composed, field_of, require_unicode
from graft.core.corpus_formats import FIX_RECORD, Record
from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.tokenizer.conversations import Conversation

_LISTS = ("messages", "conversations", "conversation")
CHAT_FIELDS = (
    *_LISTS,
    "prompt",
    "completion",
    "instruction",
    "input",
    "context",
    "output",
    "history",
    "system",
    "tools",
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool")
}
_OTHER_KEYS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")  # which templates read
_LAYOUTS = "Give each record `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`."


def read_conversation(record: Record, field: str | None = None) -> Conversation | None:
    """Returns the record's conversation, or None if it has no answer. `field` names a list of messages."""
    if isinstance(record.fields, InputError):
        raise record.fields
    fields, where = record.fields, record.where
    try:
        context, rest = ([], _turns(field_of(record, field), "user")) if field else _context_and_rest(fields, where)
        messages = [_message(turn) for turn in (*context, *rest)]
        tools = _parsed(fields.get("tools")) or None
        if record.is_row:
            messages, tools = _without_nulls(messages), _without_nulls(tools)
        require_unicode(json.dumps([messages, tools], ensure_ascii=False, default=str), where)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{where} is not a conversation: {error}.", FIX_RECORD) from None
    # `weight: 0` is how OpenAI's format keeps an answer out of the loss.
    counted = (number for number, turn in enumerate(rest, len(context)) if turn.get("weight") != 0)
    answers = tuple(number for number in counted if number and _is_answer(messages[number]))
    return Conversation(messages, answers, tools) if answers else None


def chat_record(conversation: Conversation) -> Json:
    messages = [
        message | {"weight": 0} if _is_answer(message) and number not in conversation.answers else message
        for number, message in enumerate(conversation.messages)
    ]
    return {"messages": messages} | ({"tools": conversation.tools} if conversation.tools else {})


def _context_and_rest(fields: Json, where: str) -> tuple[list[Json], list[Json]]:
    """Returns the turns that are only context, and those whose answers count."""
    context = _turns(fields.get("system"), "system")
    if name := next((name for name in _LISTS if fields.get(name)), None):
        rest = _turns(_parsed(fields[name]), "user")
        return context if rest and _message(rest[0])["role"] != "system" else [], rest
    if "prompt" in fields and "completion" in fields:
        return context + _turns(fields["prompt"], "user"), _turns(fields["completion"], "assistant")
    if "instruction" in fields and "output" in fields:
        prompt = "\n\n".join(filter(None, (_text(fields.get(key)) for key in ("instruction", "input", "context"))))
        return context, _history(fields.get("history")) + _turns(prompt, "user") + _turns(fields["output"], "assistant")
    if not fields or fields.keys() & _LISTS:
        return [], []
    raise InputError(f"{where} is not a conversation: it has only {', '.join(fields)[:200]}.", _LAYOUTS)


def _history(pairs: Any) -> list[Json]:
    """Returns the earlier turns of an Alpaca record."""
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in _parsed(pairs) or ()):
        raise ValueError("`history` is not a list of [question, answer]")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in _parsed(pairs) or ())
    return [{"role": role, "content": text} for pair in turns for role, text in pair]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    return json.loads(value) if value and isinstance(value, str) else value


def _turns(value: Any, role: str) -> list[Json]:
    if value is None or isinstance(value, str):
        return [{"role": role, "content": value}] if value else []
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError(f"{value!r:.40} is neither text nor a list of messages")
    return value


def _message(turn: Json) -> Json:
    role, others = turn.get("role") or turn.get("from"), {key: turn[key] for key in _OTHER_KEYS if turn.get(key)}
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise ValueError(f"the role {role!r:.40} is none of {', '.join(_ROLES)}")
    if not others and not turn.keys() & {"content", "value"}:
        raise ValueError("a message has no `content`")
    return {"role": _ROLES[role.lower()], "content": _text(turn.get("content") or turn.get("value"))} | others


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(_text(part.get("text")) for part in content)
    if not isinstance(content, str | None):
        raise ValueError(f"{content!r:.40} is not text")
    return composed(content or "")


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or "tool_calls" in message)
