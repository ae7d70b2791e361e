"""Reads the items of a task, which are records with a `context`, several `choices` and the number of the `answer`."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

from graft.core.corpus import composed, format_of, open_stream, require_unicode
from graft.core.corpus_files import find_files
from graft.core.corpus_formats import Record
from graft.core.errors import InputError, Problems
from graft.core.storage import Location

MAX_ITEMS = 200_000
MAX_PROBLEMS = 10  # that are reported of one task

_FIELDS = ("context", "choices", "answer")
_FORMAT = 'Write each item on one line, as in {"context": "Cats eat", "choices": [" fish", " stones"], "answer": 0}.'


class Item(NamedTuple):
    context: str
    choices: tuple[str, ...]
    answer: int
    where: str = "An item"  # its file and line


def read_task(pattern: Location) -> list[Item]:
    """Reads and checks every item of the files that a path, glob or folder stands for."""
    items: list[Item] = []
    with Problems() as problems:
        for record in _records(pattern, _FIELDS):
            with problems.checking():
                items.append(_item(record))
            if len(items) > MAX_ITEMS:
                raise InputError(f"{pattern} has over {MAX_ITEMS:,} items.", "Keep a sample of them.")
            if len(problems.errors) >= MAX_PROBLEMS:
                break
    if not items:
        raise InputError(f"{pattern} holds no items.", _FORMAT)
    return items


def is_task(pattern: Location) -> bool:
    """Tells a task from a text by its first record, which has `choices` and no `text`."""
    with closing(_records(pattern, ("text", *_FIELDS))) as records:
        first = next(records, None)
    return bool(first and isinstance(first.fields, dict) and "choices" in first.fields and "text" not in first.fields)


def _records(pattern: Location, fields: Sequence[str]) -> Generator[Record, None, None]:
    for path in find_files(pattern, "held_out"):
        read, decompress = format_of(path)
        with open_stream(path) as stored, decompress(stored) as file:
            yield from read(file, path, fields)


def _item(record: Record) -> Item:
    where, fields = record.where, record.fields
    if isinstance(fields, InputError):
        raise InputError(fields.cause, _FORMAT if "JSON" in fields.cause else fields.mend)
    if missing := [f"`{name}`" for name in _FIELDS if fields.get(name) is None]:
        raise InputError(f"{where} has no {' and no '.join(missing)}.", f'{_FORMAT} A minimal pair has the context "".')
    context, choices, answer = (fields[name] for name in _FIELDS)
    if not isinstance(context, str):
        raise InputError(f"{where}: `context` is {context!r:.40}, not text.", _FORMAT)
    if not isinstance(choices, list) or len(choices) < 2 or not all(isinstance(each, str) and each for each in choices):
        raise InputError(f"{where}: `choices` is {choices!r:.60}.", "Give a list of two or more texts, none empty.")
    fix = f"Give the number of the right choice, from 0 to {len(choices) - 1}."
    if isinstance(answer, float) and answer.is_integer():  # as pandas writes a column that has held a null
        answer = int(answer)
    if type(answer) is not int:
        raise InputError(f"{where}: `answer` is {answer!r:.40}, not a whole number.", fix)
    if not 0 <= answer < len(choices):
        raise InputError(f"{where}: `answer` is {answer}, which is out of range for {len(choices)} choices.", fix)
    require_unicode(context + "".join(choices), where)
    return Item(composed(context), tuple(map(composed, choices)), answer, where)
