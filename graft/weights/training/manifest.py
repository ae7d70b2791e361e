"""A checkpoint's manifest. It is written last, so a folder that has one is complete."""

import json
from pathlib import PureWindowsPath

import xxhash
from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import Json, is_file, translate_storage_errors, write_json

FORMAT = 1
MANIFEST = "manifest.json"


class Damaged(Exception):
    """The checkpoint is not what was saved."""


def write_manifest(folder: UPath, step: int, checksums: dict[str, int], tensors: Json, files: list[str]) -> None:
    """`tensors` gives each array's name in safetensors, with a `*` for the layer if it stacks them."""
    manifest: Json = {"format": FORMAT, "step": step, "arrays": checksums, "tensors": tensors}
    manifest["files"] = {name: _hash(folder / name) for name in files}
    write_json(folder / MANIFEST, manifest | {"checksum": _own_checksum(manifest)})


def read_manifest(folder: UPath, step: int | None = None) -> Json:
    """The manifest, once it and the files beside it are shown to be whole. The arrays are checked as they load."""
    try:
        manifest = json.loads(_read(folder / MANIFEST))
    except (FileNotFoundError, ValueError):
        raise Damaged(f"its {MANIFEST} is missing or unreadable") from None
    if not isinstance(manifest, dict) or manifest.get("checksum") != _own_checksum(manifest):
        raise Damaged(f"its {MANIFEST} has changed")
    if manifest["format"] != FORMAT:
        raise InputError(f"{folder} has format {manifest['format']}, and this graft reads {FORMAT}.", "Upgrade graft.")
    if step not in (None, manifest["step"]):
        raise Damaged(f"it holds step {manifest['step']}")
    for name, digest in manifest["files"].items():
        if name != PureWindowsPath(name).name or not is_file(folder / name) or _hash(folder / name) != digest:
            raise Damaged(f"its {name} is missing or has changed")
    return manifest


def unstacked(tensor: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The tensors in an array, each with its index there."""
    return {tensor.replace("*", str(n)): (n,) for n in range(shape[0])} if "*" in tensor else {tensor: ()}


def _read(file: UPath) -> bytes:
    with translate_storage_errors(file):
        return file.read_bytes()


def _hash(file: UPath) -> str:
    return xxhash.xxh3_64_hexdigest(_read(file))


def _own_checksum(manifest: Json) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())
