"""Finds the tensors in a file that `torch.save` wrote: a zip with a pickle, and one plain member for each storage.

A pickle can run any code, so this one may name only `OrderedDict` and torch's own ways to rebuild a tensor.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from graft.core.errors import GraftError, InputError
from graft.core.storage import refuse_lfs_pointer
from graft.weights.dtypes import NUMPY
from graft.weights.header import MAX_HEADER_BYTES, Header, Tensor, are_counts, is_shape
from graft.weights.sources import Source

_STORAGES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
    "ComplexFloatStorage": "C64",
}
MAX_STEPS = 2_000_000  # a tensor takes about 30
MAX_PARTS = 10_000  # of one tuple, all the way down
_CONVERT = "Convert it to safetensors with torch, if you trust it."


class _View(NamedTuple):
    dtype: str
    member: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Named(dict[Any, Any]):
    """An OrderedDict, without the attributes that torch puts on one."""

    def __setstate__(self, attributes: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, file: Source) -> None:
        super().__init__(io.BytesIO(data))
        self.file = file

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions each time, because a pickle can set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return lambda: _Named()
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage[0], storage[1], offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        cause = f"{self.file} holds a pickled {module}.{name}, and graft loads nothing but tensors from a pickle."
        raise InputError(cause, _CONVERT)

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, dtype, member, *_ = pid
        return dtype, member


class _Stream(io.RawIOBase):
    """A seekable view of a source, for `zipfile` to list the members."""

    def __init__(self, file: Source) -> None:
        self.file, self.position = file, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.file.size)[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        start = min(self.position, self.file.size)
        self.position = self.file.size if size < 0 else min(start + size, self.file.size)
        if self.position - start > MAX_HEADER_BYTES:
            raise ValueError("its directory or its pickle is over the 100 MB limit")
        return self.file.read_bytes(start, self.position)


def read_pickled_header(file: Source) -> Header:
    start = file.read_bytes(0, min(64, file.size))
    refuse_lfs_pointer(file, start)
    if start.startswith(b"\x80"):
        raise InputError(f"{file} is a bare pickle, as torch wrote before version 1.6.", _CONVERT)
    try:
        return _read(file)
    except (GraftError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{file} is not a whole torch file: {error}.", "Download or copy it again.") from None


def _read(file: Source) -> Header:
    stream = _Stream(file)
    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def content(name: str) -> bytes:
        stream.seek(_data_offset(file, members[name]))
        return stream.read(members[name].file_size)

    if "byteorder" in members and content("byteorder") != b"little":
        raise InputError(f"{file} was saved on a big-endian machine.", _CONVERT)
    views = _load_views(content("data.pkl"), file)
    if not all(type(view.member) is str and type(view.dtype) is str for view in views.values()):
        raise ValueError("a storage has no proper name")
    storages = [members[f"data/{view.member}"] for view in views.values()]
    with ThreadPoolExecutor(8) as pool:  # each is a request, if the file is remote
        starts = list(pool.map(lambda member: _data_offset(file, member), storages))
    header = Header({}, {}, {}, file.size)
    for (name, view), storage, start in zip(views.items(), storages, starts, strict=True):
        if not is_shape(view.shape) or not are_counts([view.offset, *view.strides]):
            raise ValueError(f"{name} has no proper shape")
        tensor, itemsize = Tensor(name, view.dtype, tuple(view.shape)), NUMPY[view.dtype].itemsize
        axes = list(zip(view.shape, view.strides, strict=True))
        last = view.offset + sum((length - 1) * stride for length, stride in axes)
        if tensor.size and (last + 1) * itemsize > storage.file_size:
            raise ValueError(f"{name} reaches beyond its storage")
        if tensor.nbytes > file.size + MAX_HEADER_BYTES:  # a stride of 0 repeats a value any number of times
            raise ValueError(f"{name} is far larger than the file")
        header.tensors[name], header.offsets[name] = tensor, start + view.offset * itemsize
        if tensor.size and any(
            n > 1 and stride != math.prod(view.shape[i + 1 :]) for i, (n, stride) in enumerate(axes)
        ):
            header.strides[name] = tuple(view.strides)
    return header


def _load_views(data: bytes, file: Source) -> dict[str, _View]:
    _check_cost(data)
    state = _Unpickler(data, file).load()
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    if not isinstance(state, dict) or not all(type(k) is str and type(v) is _View for k, v in state.items()):
        raise InputError(f"{file} holds something other than named tensors.", "Save only the model's state_dict().")
    return state


def _check_cost(data: bytes) -> None:
    """Follows the pickle without running it, since a few bytes can ask for any amount of memory or time.

    The unpickler allocates whatever memo index it is given, and hashes a tuple of tuples part by part.
    """
    parts: list[int] = []  # of each object on the stack
    marks: list[int] = []
    memo: dict[Any, int] = {}
    for step, (code, argument, _) in enumerate(pickletools.genops(data)):
        if step > MAX_STEPS:
            raise ValueError(f"its pickle is over the limit of {MAX_STEPS:,} steps")
        if code.name == "MARK":
            marks.append(len(parts))
        elif code.name.endswith("GET"):
            parts.append(memo[argument])
        elif code.name.endswith("PUT") or code.name == "MEMOIZE":
            index = len(memo) if argument is None else argument
            memo[index] = parts[-1]
            if index > len(data):
                raise ValueError("its pickle is damaged")
        else:
            before = [each.name for each in code.stack_before]
            first = marks.pop() - before.index("mark") if "mark" in before else len(parts) - len(before)
            size = 1 if code.name.startswith(("SETITEM", "APPEND")) else 1 + sum(parts[first:])
            if size > MAX_PARTS:
                raise ValueError("its pickle nests too much")
            parts[first:] = [size] * len(code.stack_after)


def _data_offset(file: Source, member: zipfile.ZipInfo) -> int:
    if member.compress_type != zipfile.ZIP_STORED:
        raise InputError(f"{file} was compressed after torch wrote it.", _CONVERT)
    end = member.header_offset + 30
    if not 30 <= end <= file.size:
        raise ValueError(f"{member.filename} lies outside it")
    start = end + sum(struct.unpack("<HH", file.read_bytes(end - 4, end)))  # after the name and the padding
    if start + member.file_size > file.size:
        raise ValueError(f"{member.filename} lies outside it")
    return start
