"""A checkpoint's manifest. It is written last, so a folder that has one is complete."""

import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import PureWindowsPath

import xxhash
from upath import UPath

from graft.core.records import RecordFormat
from graft.core.storage import Json, is_file, translate_storage_errors, write_json
from graft.weights.fused import Placement
from graft.weights.training import MANIFEST

WEIGHTS, OPTIMIZER = "weights", "optimizer"  # an array's name starts with one of these and a colon


class Damaged(Exception):
    """The checkpoint is not what was saved."""


@dataclass(frozen=True)
class TensorNames:
    """The names, in safetensors, of the tensors that one array stacks.

    Each `*` in `pattern` stands for one leading axis of the array: the layer, and then the expert. `indices` gives the
    numbers along those axes, since a stack need not cover every layer. Axes that it leaves out count from 0.
    """

    pattern: str
    indices: tuple[tuple[int, ...], ...] = ()
    placement: Placement | None = None  # if each of those tensors also holds other arrays, or is transposed

    @property
    def stack_depth(self) -> int:
        return self.pattern.count("*")

    def unstack(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Returns the tensors in an array of this shape, each with its index there, in row-major order."""
        numbers = [*self.indices, *map(range, shape[len(self.indices) : self.stack_depth])]
        tensors = {}
        for index in itertools.product(*map(range, shape[: self.stack_depth])):
            name = self.pattern
            for axis, position in enumerate(index):
                name = name.replace("*", str(numbers[axis][position]), 1)
            tensors[name] = index
        return tensors


@dataclass(frozen=True)
class Manifest:
    step: int
    arrays: dict[str, int]  # each array's checksum
    tensors: dict[str, TensorNames]  # by array
    carried: dict[str, str]  # the hash of each tensor in the file of carried tensors
    files: dict[str, str]  # each small file's hash
    checksum: str  # of the manifest as it is stored


def _from_version_1(manifest: Json) -> Json:
    """In version 1 every stack covers all layers, and no tensors are carried."""
    return manifest | {"indices": {}, "carried": {}}


def _from_version_2(manifest: Json) -> Json:
    """In version 2 no tensor is fused."""
    return manifest | {"placements": {}}


MANIFEST_FORMAT = RecordFormat("checkpoint manifest", version=3, migrations={1: _from_version_1, 2: _from_version_2})


def write_manifest(
    folder: UPath,
    step: int,
    arrays: dict[str, int],
    tensors: dict[str, TensorNames],
    carried: dict[str, str],
    files: list[str],
) -> None:
    manifest = MANIFEST_FORMAT.versioned(
        {
            "step": step,
            "arrays": arrays,
            "tensors": {array: names.pattern for array, names in tensors.items()},
            "indices": {array: names.indices for array, names in tensors.items() if names.indices},
            "placements": {array: asdict(names.placement) for array, names in tensors.items() if names.placement},
            "carried": carried,
            "files": {name: _hash(folder / name) for name in files},
        }
    )
    write_json(folder / MANIFEST, manifest | {"checksum": _own_checksum(manifest)})


def read_manifest(folder: UPath, step: int | None = None) -> Manifest:
    """Reads the manifest, and verifies it and the small files. Arrays and tensors are verified when they are read."""
    try:
        stored = json.loads(_read(folder / MANIFEST))
    except (FileNotFoundError, ValueError):
        raise Damaged(f"its {MANIFEST} is missing or unreadable") from None
    if not isinstance(stored, dict) or stored.get("checksum") != _own_checksum(stored):
        raise Damaged(f"its {MANIFEST} has changed")
    record = MANIFEST_FORMAT.migrate(stored, folder / MANIFEST)
    if step not in (None, record["step"]):
        raise Damaged(f"it holds step {record['step']}")
    for name, digest in record["files"].items():
        if not _stays_inside(name) or not is_file(folder / name) or _hash(folder / name) != digest:
            raise Damaged(f"its {name} is missing or has changed")
    placements = {array: Placement(**fields) for array, fields in record["placements"].items()}
    tensors = {
        array: TensorNames(pattern, tuple(map(tuple, record["indices"].get(array, ()))), placements.get(array))
        for array, pattern in record["tensors"].items()
    }
    return Manifest(record["step"], record["arrays"], tensors, record["carried"], record["files"], record["checksum"])


def _stays_inside(name: str) -> bool:
    """Whether a relative path stays inside its folder on every system."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts and "\\" not in name


def _read(file: UPath) -> bytes:
    with translate_storage_errors(file):
        return file.read_bytes()


def _hash(file: UPath) -> str:
    return xxhash.xxh3_64_hexdigest(_read(file))


def _own_checksum(manifest: Json) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())
