"""The files beside a model's weights, as they should be passed on."""

import json

from upath import UPath

from graft.core.storage import translate_storage_errors


def read_small_file(path: UPath) -> bytes:
    """Text comes as plain UTF-8: transformers cannot load a file with the byte order mark that Notepad leaves."""
    with translate_storage_errors(path):
        data = path.read_bytes()
    if path.name.endswith((".json", ".jinja")) and (encoding := json.detect_encoding(data)) != "utf-8":
        return data.decode(encoding, errors="replace").encode()
    return data
