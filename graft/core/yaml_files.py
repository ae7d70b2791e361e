"""Reads YAML as people mean it, and applies `--set` overrides."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import yaml

from graft.core.errors import InputError
from graft.core.storage import Json, Location, is_local, list_names, locate, require_file, translate_storage_errors

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000

# What web pages and word processors put in. YAML would take each for a letter of a key or a value.
_PASTED = {
    "a no-break or invisible space": re.compile("[\u00a0\u2007\u202f\u200b\ufeff]|^\u3000"),
    "a curly quote": re.compile("^[“”„‘’]"),
}
# In double quotes, data\train.txt would hold a tab. A \n that no small letter follows is taken to be meant.
_WINDOWS_PATH = re.compile(r'"[\w.:~/-]+\\(?!n[^a-z]|[uUx][0-9A-Fa-f]{2})[\w.*][\w .+@*\\-]*"')
_SIMPLER = "Check that it is the right file, and that no alias holds itself."
_BACKSLASHES = "In double quotes a backslash is an escape: put Windows paths and patterns in single quotes."


class _Mistyped(yaml.YAMLError):
    """Its arguments are a reason and a mend."""


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, so that `no` is Norwegian and `3e-4` is a number. A repeated key is an error."""

    depth = 0

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        text = token.start_mark.buffer[token.start_mark.pointer : token.end_mark.pointer]
        for what, pattern in _PASTED.items():
            if found := pattern.search(text):
                line = token.start_mark.line + 1 + text.count("\n", 0, found.start())
                mend = "Retype it as a plain one. If the text is meant to hold it, put it all in plain quotes."
                raise _Mistyped(f"line {line} has {what} (U+{ord(found[0]):04X}).", mend)
        return token

    def scan_flow_scalar(self, style: str) -> Any:
        start = self.get_mark()
        if found := _WINDOWS_PATH.match(start.buffer or "", start.pointer):
            raise _Mistyped(f"line {start.line + 1} has a backslash in {found[0]}.", _BACKSLASHES)
        return super().scan_flow_scalar(style)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _Mistyped(f"it nests deeper than the limit of {MAX_DEPTH} levels.", _SIMPLER)
        if (tag := getattr(self.peek_event(), "tag", None)) and not tag.endswith((":str", ":int", ":float")):
            raise _Mistyped(f"settings cannot have the tag {tag}.", "Remove it, or put the value in quotes.")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_expanded_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    reason = f"`{key.value}` is given twice, again on line {key.start_mark.line + 1}."
                    raise _Mistyped(reason, "Keep one, or indent it under the key that it belongs to.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"^(?:{_pattern})$"), None)


def _check_expanded_size(root: yaml.Node) -> None:
    """Aliases let a few lines stand for billions of values, or for an endless nest."""
    pending = [(root, 1)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _Mistyped(f"its aliases nest deeper than the limit of {MAX_DEPTH} levels.", _SIMPLER)
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
    raise _Mistyped(f"it holds more than the limit of {MAX_VALUES:,} values.", _SIMPLER)


def read_documents(location: Location) -> list[Json]:
    path = locate(location)
    if is_local(path) and not path.exists():
        for name in sorted(list_names(path.parent)):  # .yml for .yaml, or the .txt that Notepad adds unseen
            if re.fullmatch(rf"{re.escape(path.stem)}(\.ya?ml)?(\.txt)?", name) and (path.parent / name).is_file():
                raise InputError(f"{path} does not exist.", f"Did you mean {name}?")
    with translate_storage_errors(path):
        if require_file(path).stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the 1 MB limit for configs.", "Check that it is the right file.")
        data = path.read_bytes()
    try:
        documents = [document for document in yaml.load_all(data, _Loader) if document is not None]
    except (yaml.YAMLError, ValueError, IndexError) as error:
        reason, mend = _explained(error)
        if re.search(rb"^ *```", data, re.MULTILINE):
            mend = "Remove the ``` lines that were pasted with it, and all that lies outside them."
        raise InputError(f"{path} cannot be read as YAML: {reason}", mend) from None
    if not documents or not all(isinstance(document, dict) for document in documents):
        raise InputError(f"{path} holds no settings.", "Write them as `key: value` lines.")
    return documents


def _explained(error: Exception) -> tuple[str, str]:
    if isinstance(error, _Mistyped):
        return error.args
    reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
    if isinstance(error, yaml.reader.ReaderError):
        return f"it is not UTF-8 text, at position {error.position}.", "Save it as UTF-8."
    if "escape" in (problem := getattr(error, "problem", None) or ""):
        return reason, _BACKSLASHES
    if r"'\t'" in problem:
        return reason, "Replace the tabs with spaces."
    if "cannot start any token" in problem or "alias" in reason.partition(" at ")[0]:
        return reason, 'Put values that start with a sign in quotes, as in "@name".'
    return reason, "Check that line and the one before it: their indentation, and a space after each colon."


def read_yaml(location: Location, overrides: Iterable[str] = ()) -> Json:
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
            value = yaml.load(text, _Loader)
        except (yaml.YAMLError, ValueError, IndexError):
            value = text
        settings = _with_value(settings, key.split("."), value, assignment)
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
    """Writes plain data as block-style YAML, with its keys in order."""
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
