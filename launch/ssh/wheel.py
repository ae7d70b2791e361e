"""The running graft as a wheel, however it was installed. graft is on no index, so hosts cannot fetch it by name."""

import base64
import csv
import hashlib
import io
import os
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import graft

DISTRIBUTION = "graftlm"
_FORMAT = "Wheel-Version: 1.0\nGenerator: graft\nRoot-Is-Purelib: true\nTag: py3-none-any\n"

# The package's files besides its modules. A checkout may hold anything else, such as a cluster file with a token.
DATA_FILES = {
    ".": "py.typed",
    "configs/clusters": "kubernetes-gpu.yaml kubernetes-tpu.yaml ray.yaml slurm.yaml ssh.yaml tpu.yaml tpu-grant.yaml",
    "configs/merge": "chat-vector.yaml karcher.yaml slerp.yaml",
    "configs/recipes": (
        "quickstart.yaml quickstart-korean.yaml finnish-gpu.yaml finnish-tpu.yaml korean-gpu.yaml korean-tpu.yaml "
        "gemma3-12b-gpu.yaml gemma3-12b-tpu.yaml qwen3-30b-a3b-gpu.yaml qwen3-30b-a3b-tpu.yaml "
        "qwen3.5-9b-gpu.yaml qwen3.5-9b-tpu.yaml elchat.yaml chat-search.yaml"
    ),
    "configs/recipes/0.1.0": "quickstart.yaml",
    "configs/sample": (
        "README.md en.train.jsonl en.valid.jsonl fi.train.jsonl fi.valid.jsonl ko.train.jsonl ko.valid.jsonl "
        "chat.task.jsonl"
    ),
    "configs/schemas": "cluster.json merge.json recipe.json train.json",
    "configs/train": "eeve.yaml train.yaml",
    "core": "chart.html.jinja",
    "models": "conversions.json defaults.json",
    "models/tokenizer": "class_defaults.json",
    "pipeline/report": "page.html.jinja",
    "pipeline/schemas": "descriptions.yaml",
}


@dataclass(frozen=True)
class Wheel:
    name: str
    content: bytes


@cache
def running_wheel() -> Wheel:
    """Builds a wheel of the running graft. The same files give the same bytes."""
    installed = metadata.distribution(DISTRIBUTION)
    stem = f"{DISTRIBUTION}-{installed.version}"
    files = package_files() | {f"{stem}.dist-info/WHEEL": _FORMAT.encode()}
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in [*sorted(files.items()), (record, _record(files, record))]:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return Wheel(f"{stem}-py3-none-any.whl", content.getvalue())


@cache
def code_digest() -> str:
    """Hashes graft's source, to tell apart two commits that have one version number."""
    digest = hashlib.sha256()
    for name, data in sorted(package_files().items()):
        if name.endswith(".py"):
            digest.update(name.encode() + data.replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


def pins(extras: Iterable[str]) -> list[str]:
    """`name==version` for whatever graft needs that was installed here from an index."""
    versions, seen = {}, set()
    pending = [(DISTRIBUTION, extra) for extra in ("", *extras)]
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen or not (installed := next(iter(metadata.distributions(name=name)), None)):
            continue
        seen.add(wanted)
        if name != DISTRIBUTION and not installed.read_text("direct_url.json"):
            versions[name] = installed.version.partition("+")[0]
        for needed in map(Requirement, installed.requires or []):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(needed.name), extra) for extra in ("", *needed.extras)]
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


@cache  # a checkout may be edited while its job runs, and the next slice must still get the same code
def package_files() -> dict[str, bytes]:
    """Returns the package's modules and data files, by their names in the wheel."""
    root = Path(graft.__file__).parent
    paths = [root / folder / name for folder, names in DATA_FILES.items() for name in names.split()]
    for folder, folders, names in os.walk(root, followlinks=True):  # a checkout links its folders in
        folders[:] = [name for name in folders if name.isidentifier() and Path(folder, name, "__init__.py").is_file()]
        paths += [Path(folder, name) for name in names if name.endswith(".py") and name[:-3].isidentifier()]
    return {f"graft/{path.relative_to(root).as_posix()}": path.read_bytes() for path in paths if path.is_file()}


def _record(files: dict[str, bytes], own_name: str) -> bytes:
    lines = csv.writer(text := io.StringIO())
    for name, data in sorted(files.items()):
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        lines.writerow([name, f"sha256={digest}", len(data)])
    lines.writerow([own_name, "", ""])
    return text.getvalue().encode()
