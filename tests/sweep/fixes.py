"""Reads a fix as a user would: finds the settings that it names, and the values that it offers for them."""

import re
import typing

import yaml

from graft.commands.merge import MergeConfig


def suggested_settings(fix):
    """Returns each change to a merge file that the text offers, whether it names a key or the flag for it."""
    _, _, lines_to_add = fix.partition(":\n")
    changes = [yaml.safe_load(lines_to_add)] if lines_to_add else []
    for key, field in MergeConfig.model_fields.items():
        changes += [yaml.safe_load(text) for text in re.findall(rf"`({key}: [^`]+)`", fix)]
        if re.search(rf"`{key}`|--{key.replace('_', '-')}\b", fix):
            if field.annotation is bool:
                changes.append({key: not field.default})
            changes += [{key: value} for value in _literals(field.annotation) if re.search(rf"\b{value}\b", fix)]
    if "`tokenizer.source`" in fix:
        changes += [{"tokenizer": {"source": source}} for source in re.findall(r"\bto (base|union|/\S*\w)", fix)]
    return changes


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [value for part in typing.get_args(annotation) for value in _literals(part)]
