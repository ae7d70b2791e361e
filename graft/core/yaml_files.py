"""Reads and writes YAML, explains the usual mistakes in it, and applies `--set` overrides."""

import codecs
import io
import re
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from graft.core.errors import InputError
from graft.core.storage import Json, Location, is_local, list_names, locate, require_file, translate_storage_errors

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 10_000_000  # of all values, with aliases expanded

_TAG = "tag:yaml.org,2002:"
_ALLOWED_TAGS = {_TAG + kind for kind in ("map", "seq", "str", "int", "float", "bool", "null", "merge")}
# The unquoted values that are not text. YAML's own rules would also read 007, 0x1F and 2024-01-02 as numbers and dates.
_NOT_TEXT = {
    "null": re.compile("|~|null|Null|NULL"),
    "bool": re.compile("true|True|TRUE|false|False|FALSE"),
    "int": re.compile("[-+]?(0|[1-9][0-9_]*)"),
    "float": re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)"),
    "merge": re.compile("<<"),
}
# What web pages and word processors insert. YAML would read each as a letter of a key or a value.
_PASTED = {
    "a no-break or invisible space": re.compile("[\u00a0\u2007\u202f\u200b\ufeff]|^\u3000"),
    "a curly quote": re.compile("^[“”„‘’]"),
}
# In double quotes, data\train.txt would hold a tab. A \n that no small letter follows is taken as a line break.
_WINDOWS_PATH = re.compile(r'"[\w.:~/-]+\\(?!n[^a-z]|[uUx][0-9A-Fa-f]{2})[\w.*][\w .+@*\\-]*"')
_FIX_SIZE = "Check that it is the right file, and that no alias contains itself."
_FIX_BACKSLASHES = "In double quotes a backslash is an escape: put Windows paths and patterns in single quotes."
_PARSE_ERRORS = (YAMLError, ValueError, LookupError, AssertionError)  # ruamel raises all of these


class _Mistake(YAMLError):
    """Its arguments are a cause and a fix."""


class _Resolver(VersionedResolver):
    """Gives each unquoted value its type by `_NOT_TEXT`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        name = next((name for name, pattern in _NOT_TEXT.items() if pattern.fullmatch(value)), "str")
        return Tag(suffix=_TAG + name)


def read_documents(location: Location) -> list[Json]:
    """Reads each YAML document of a file. Every one must be a mapping."""
    path = locate(location)
    if is_local(path) and not path.exists():
        for name in sorted(list_names(path.parent)):  # .yml for .yaml, or the hidden .txt that Notepad adds
            if re.fullmatch(rf"{re.escape(path.stem)}(\.ya?ml)?(\.txt)?", name) and (path.parent / name).is_file():
                raise InputError(f"{path} does not exist.", f"Did you mean {name}?")
    with translate_storage_errors(path):
        if require_file(path).stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the 1 MB limit for configs.", "Check that it is the right file.")
        data = path.read_bytes()
    text = ""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        documents = [document for document in _parse(text) if document is not None]
    except _PARSE_ERRORS as error:
        cause, fix = _explain(error, text)
        if re.search("^ *```", text, re.MULTILINE):
            fix = "Remove the ``` lines that were pasted with it, and all that lies outside them."
        raise InputError(f"{path} cannot be read as YAML: {cause}", fix) from None
    if not documents or not all(isinstance(document, dict) for document in documents):
        raise InputError(f"{path} holds no settings.", "Write them as `key: value` lines.")
    return documents


def read_yaml(location: Location, overrides: Iterable[str] = ()) -> Json:
    """Reads a file that holds one YAML document, and applies `--set` overrides to it."""
    first, *rest = read_documents(location)
    if rest:
        raise InputError(f"{location} holds {1 + len(rest)} YAML documents.", "Keep one: remove the `---` lines.")
    return override(first, overrides)


def override(settings: Json, assignments: Iterable[str]) -> Json:
    """Applies assignments such as `data.0.path=ko.txt` to a copy of `settings`."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise InputError(f"--set {assignment} has no value.", "Write it as --set key.subkey=value.")
        try:
            [value] = _parse(text) or [None]
        except _PARSE_ERRORS:
            value = text
        settings = _with_value(settings, key.split("."), value, assignment)
    return settings


def with_values(settings: Json, values: Json) -> Json:
    """Returns a copy of `settings` with these values at their dotted keys."""
    for key, value in values.items():
        settings = _with_value(settings, key.split("."), value, f"{key}={value}")
    return settings


def _with_value(node: Any, keys: list[str], value: Any, assignment: str) -> Any:
    # Copies on the way down, because YAML aliases share their nodes.
    if not keys:
        return value
    key, *rest = keys
    if node is None or isinstance(node, dict):
        return {**(node or {}), key: _with_value((node or {}).get(key), rest, value, assignment)}
    if isinstance(node, list) and key.isdecimal() and (index := int(key)) <= len(node):
        old = node[index] if index < len(node) else None
        return [*node[:index], _with_value(old, rest, value, assignment), *node[index + 1 :]]
    raise InputError(f"--set {assignment}: there is no `{key}` in {node!r}.", "Check the key. Lists count from 0.")


def dump_yaml(value: Any) -> str:
    """Writes plain data as block-style YAML, with its keys in order. YAML 1.1 and 1.2 both read it back the same."""
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # which quotes `no` and writes 1.0e-05, as mergekit and Kubernetes need
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---").lstrip()


def _parse(text: str) -> list[Any]:
    """Parses every document. Each is checked as a tree of nodes first, before its aliases are expanded."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    yaml.max_depth = MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    documents = []
    for root in yaml.compose_all(text):
        _check_tree(root, text)
        documents.append(yaml.constructor.construct_document(root))
    return documents


def _check_tree(root: Node, text: str) -> None:
    """Checks each node, and the size of the tree: through aliases, a few lines can stand for billions of values."""
    pending, checked, characters = [(root, 1)], set(), 0
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _Mistake(f"its aliases nest deeper than the limit of {MAX_DEPTH} levels.", _FIX_SIZE)
        if id(node) not in checked:
            checked.add(id(node))
            _check_node(node, text)
        if isinstance(node, MappingNode):
            pending += [(child, depth + 1) for pair in reversed(node.value) for child in reversed(pair)]
        elif not isinstance(node, ScalarNode):
            pending += [(child, depth + 1) for child in reversed(node.value)]
        else:
            characters += len(node.value)
            if characters > MAX_CHARACTERS:
                raise _Mistake(f"its aliases expand to over the limit of {MAX_CHARACTERS:,} characters.", _FIX_SIZE)
    raise _Mistake(f"it holds more than the limit of {MAX_VALUES:,} values.", _FIX_SIZE)


def _check_node(node: Node, text: str) -> None:
    if node.tag not in _ALLOWED_TAGS:
        raise _Mistake(f"settings cannot have the tag {node.tag}.", "Remove it, or put the value in quotes.")
    if isinstance(node, MappingNode):
        _check_keys(node)
    elif isinstance(node, ScalarNode):
        line, source = node.start_mark.line + 1, text[node.start_mark.index : node.end_mark.index]
        if not node.style and (mistake := _find_pasted(node.value, source, line)):
            raise mistake
        if node.style == '"' and (found := _WINDOWS_PATH.match(source, source.find('"'))):
            raise _Mistake(f"line {line} has a backslash in {found[0]}.", _FIX_BACKSLASHES)


def _check_keys(mapping: MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise _Mistake(f"line {line} has a list or a mapping as a key.", "Put text that starts with { in quotes.")
        if key.value in seen:
            cause = f"`{key.value}` is given twice, again on line {line}."
            raise _Mistake(cause, "Keep one, or indent it under the key that it belongs to.")
        seen.add(key.value)


def _find_pasted(value: str, source: str, first_line: int) -> _Mistake | None:
    """Looks for a pasted character in an unquoted value, which is written as `source` from `first_line` on."""
    for what, pattern in _PASTED.items():
        if found := pattern.search(value):
            line = first_line + source.count("\n", 0, source.find(found[0]))
            fix = "Retype it as a plain one. If the text is meant to hold it, put it all in plain quotes."
            return _Mistake(f"line {line} has {what} (U+{ord(found[0]):04X}).", fix)
    return None


def _explain(error: Exception, text: str) -> tuple[str, str]:
    """Returns the cause and the fix of a parse error."""
    if isinstance(error, _Mistake):
        return error.args
    if isinstance(error, MaxDepthExceededError):
        return f"it nests deeper than the limit of {MAX_DEPTH} levels.", _FIX_SIZE
    if isinstance(error, UnicodeDecodeError | ReaderError):
        position = error.start if isinstance(error, UnicodeDecodeError) else error.position
        return f"it is not UTF-8 text, at position {position}.", "Save it as UTF-8."
    # A pasted character often breaks the syntax of its own line, or of the next one.
    if mark := getattr(error, "problem_mark", None):
        lines = list(enumerate(text.split("\n"), start=1))[max(0, mark.line - 1) : mark.line + 1]
        for number, line in lines:
            for word in line.split(" "):
                if mistake := _find_pasted(word, word, number):
                    return mistake.args
    if not isinstance(error, YAMLError):
        return f"a value or a directive is not valid ({error}).", "Check its `!!` tags and `%` lines, and long numbers."
    cause = " ".join(re.sub(r"\(line: \d+\)", "", str(error)).replace('in "<unicode string>", ', "at ").split())
    problem = getattr(error, "problem", None) or ""
    if "escape" in problem:
        return cause, _FIX_BACKSLASHES
    if r"'\t'" in problem:
        return cause, "Replace the tabs with spaces."
    if "cannot start any token" in problem or "alias" in cause.partition(" at ")[0]:
        return cause, 'Put values that start with a sign in quotes, as in "@name".'
    return cause, "Check that line and the one before it: their indentation, and a space after each colon."
