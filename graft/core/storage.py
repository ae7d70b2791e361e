"""Files on a disk or in a bucket, by the operations that both have."""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from upath import UPath

from graft.core.bucket_folders import is_empty_folder, remove_empty_folders
from graft.core.errors import GraftError, InputError, JobError, TransientError
from graft.core.extras import install_command
from graft.core.retry import Backoff, http_status, is_transient, retry
from graft.core.sizes import format_size

Json = dict[str, Any]
Location = str | os.PathLike[str] | UPath

PRIVATE = ".graft"  # the hidden folder of an output, which holds its records
MAX_JSON_BYTES = 200_000_000

_BUCKETS = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}  # the package that reaches each
# gcsfs and s3fs raise these as a plain OSError or ValueError, with no status, so only the text tells them apart.
_FORBIDDEN = "Forbidden"
_BAD_REQUESTS = ("Bad Request: ", "Bucket is requester pays", "Parameter validation failed")
_REPLACE_BACKOFF = Backoff(attempts=10, first=0.01, longest=1.5)


def locate(location: Location) -> UPath:
    """Returns a URL as it is, and makes a path absolute from the working directory."""
    if isinstance(location, UPath) and location.protocol not in _BUCKETS:
        return location
    text = str(location) if isinstance(location, UPath) else os.fspath(location)
    protocol, is_url, rest = text.partition("://")
    if not text.strip() or "\0" in text:
        raise InputError(f"{text!r} is not a path.", "Name a file or a folder. Is a shell variable unset?")
    if not is_url or protocol == "file":
        return UPath(os.path.abspath(os.path.expanduser(rest if is_url else text)))
    if protocol in _BUCKETS and rest[:1].isalnum():
        if not find_spec(package := _BUCKETS[protocol]):
            raise InputError(f"{text} needs the {package} package.", f"Run `{install_command(package)}`.")
        scheme = "gs" if protocol == "gcs" else protocol  # the only spelling that Orbax knows
        return UPath(f"{scheme}://{rest}", use_listings_cache=False)  # other hosts write there too
    if protocol not in ("hf", "http", "https"):
        raise InputError(
            f"{text} is not a kind of location that graft supports.", "Use a path, gs://BUCKET/ or s3://BUCKET/."
        )
    return UPath(text)


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file")


def is_bucket(path: UPath) -> bool:
    return path.protocol in _BUCKETS


@contextmanager
def translate_storage_errors(path: UPath) -> Iterator[None]:
    """Turns the errors of a remote store's client into graft's. The client has already retried."""
    try:
        yield
    except (GraftError, FileNotFoundError, FileExistsError):
        raise
    except Exception as error:  # the clients' errors have nothing narrower in common
        if is_local(path):
            raise
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        denied = isinstance(error, PermissionError) or reason.startswith(_FORBIDDEN)
        if denied or http_status(error) == 401 or "Credentials" in type(error).__name__:
            _reread_login(path)
            fix = "Check the name, and sign in (`gcloud auth application-default login`, or `aws configure`)."
            fix += " On a cloud machine, give its service account access to the bucket."
            raise InputError(f"Access to {path} was refused: {reason}.", fix) from None
        if reason.startswith(_BAD_REQUESTS):
            raise InputError(f"{path} cannot be used: {reason}.", "Check the bucket's name and settings.") from None
        if http_status(error) and not is_transient(error):
            raise JobError(f"The request for {path} failed: {reason}.", "Check the name, and your access.") from None
        fix = "Check the connection, then run the same command to resume."
        raise TransientError(f"{path} could not be reached: {reason}.", fix) from error


def _reread_login(path: UPath) -> None:
    """Makes gcsfs read gcloud's login again. A login may expire within a day, and a controller runs for longer."""
    with suppress(Exception):
        if path.protocol == "gs" and path.fs.credentials.method == "google_default":
            path.fs.credentials.connect("google_default")


def is_file(path: UPath) -> bool:
    """Tells whether a file exists. Unlike `UPath.is_file`, it raises if the request fails."""
    return path.is_file() if is_local(path) else _remote_kind(path) == "file"


def is_folder(path: UPath) -> bool:
    """Tells whether a folder exists. In a bucket, it does while some file is under it."""
    if is_local(path):
        return path.is_dir()
    with translate_storage_errors(path):
        return _remote_kind(path) == "directory" and not is_empty_folder(path)


def _remote_kind(path: UPath) -> str | None:
    try:
        with translate_storage_errors(path):
            return path.fs.info(path.path)["type"]
    except FileNotFoundError:
        return None


def bucket_exists(folder: UPath) -> bool:
    """Tells whether the folder's bucket exists. It lists files, since a user may lack access to bucket metadata."""
    try:
        with translate_storage_errors(folder):
            folder.fs.find(folder.path)
    except FileNotFoundError:
        return False
    return True


def list_names(folder: UPath) -> set[str]:
    """Returns the names in a folder, or none if it does not exist."""
    if not is_local(folder):
        return set(_remote_sizes(folder))
    try:
        return set(os.listdir(folder.path))
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _remote_sizes(folder: UPath) -> dict[str, int | None]:
    """Lists a remote folder: the size of each file, and None for each folder."""
    sizes: dict[str, int | None] = {}
    with suppress(FileNotFoundError, NotADirectoryError), translate_storage_errors(folder):
        for entry in folder.fs.ls(folder.path, detail=True):
            # Cloud consoles make a folder by storing an empty file under its own name.
            name = entry["name"][len(folder.path) :].strip("/")
            if name and entry["type"] == "file":
                sizes[name] = entry["size"]
            elif name and not is_empty_folder(folder / name):
                sizes.setdefault(name, None)
    return sizes


def list_tree(folder: UPath, depth: int = 3) -> dict[str, int]:
    """Returns the sizes of the files under a folder, by relative path. It follows links and skips hidden names."""
    if is_local(folder):
        paths = (folder / name for name in list_names(folder) if not name.startswith("."))
        listing = {path.name: path.stat().st_size if path.is_file() else None for path in paths}
    else:
        listing = {name: size for name, size in _remote_sizes(folder).items() if not name.startswith(".")}
    sizes = {}
    for name, size in sorted(listing.items()):
        if size is not None:
            sizes[name] = size
        elif depth > 1 and name != "lost+found":
            with suppress(PermissionError):  # such as another user's logs beside a model
                sizes |= {f"{name}/{inner}": size for inner, size in list_tree(folder / name, depth - 1).items()}
    return sizes


def is_pattern(location: Location) -> bool:
    """Tells whether a location is a glob. A name that exists is not one, whatever characters it holds."""
    if not glob.has_magic(str(location)):
        return False
    path = locate(location)
    return not is_file(path) and not is_folder(path)


def matches(pattern: Location) -> dict[str, bool]:
    """Returns a glob's matches in order, each with whether it is a folder. As in a shell, * skips hidden names."""
    path = locate(pattern)
    if is_local(path):
        return {name: os.path.isdir(name) for name in _local_matches(pattern)}
    return {name: details["type"] == "directory" for name, details in _remote_matches(path).items()}


def match_details(pattern: Location) -> Mapping[str, Json | os.stat_result]:
    """Returns the names of `matches`, each with what the store or the disk tells of it."""
    path = locate(pattern)
    try:
        return {name: os.stat(name) for name in _local_matches(pattern)} if is_local(path) else _remote_matches(path)
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} is a link to nothing.", "Download it, or remove the link.") from None


def _local_matches(pattern: Location) -> list[str]:
    # Not by `locate`, which starts with the working directory, whose name may hold brackets.
    written = Path(os.path.expanduser(str(pattern).removeprefix("file://")))
    folder = next(parent for parent in (*written.parents, Path()) if os.path.isdir(parent))  # nor is this a pattern
    rest = glob.glob(str(written.relative_to(folder)), root_dir=folder, recursive=True)
    prefix = os.path.join(folder, "") if folder.parts else ""
    return sorted(prefix + name.rstrip(os.sep) for name in rest)


def _remote_matches(path: UPath) -> dict[str, Json]:
    with translate_storage_errors(path):
        found = path.fs.glob(path.path, detail=True)
        files = {path.with_segments(name): found[name] for name in sorted(found)}
        files = {file: each for file, each in files.items() if each["type"] != "directory" or not is_empty_folder(file)}
    return {str(file): each for file, each in files.items() if path.name.startswith(".") or file.name[:1] != "."}


def require_file(location: Location) -> UPath:
    path = locate(location)
    if not is_file(path):
        cause = f"{path} is a folder, not a file." if is_folder(path) else f"{path} does not exist."
        raise InputError(cause, "Check the path. Relative paths start at the working directory.")
    return path


def nearest_folder(path: UPath) -> str:
    """Returns the nearest existing ancestor of a local path, or the path itself."""
    return next(place.path for place in (path, *path.parents) if os.path.exists(place.path))


def free_bytes(path: UPath) -> int | None:
    """Returns the free space on the path's disk, or None for a bucket."""
    return shutil.disk_usage(nearest_folder(path)).free if is_local(path) else None


def require_room(path: UPath, needed: int, fix: str = "Make room, or write to another disk.") -> None:
    """Raises if the path's disk has less than `needed` bytes free."""
    free = free_bytes(path)
    if free is not None and free < needed:
        cause = f"The disk is too full for {path}: it needs {format_size(needed)} and has {format_size(free)}."
        raise JobError(cause, fix)


def read_into(path: UPath, offset: int, buffer: memoryview) -> None:
    """Fills `buffer` with the bytes at `offset`. No file stays open."""
    if is_local(path):
        filled = 0
        with open(path.path, "rb", buffering=0) as file:
            file.seek(offset)
            while filled < len(buffer) and (count := file.readinto(buffer[filled:])):
                filled += count
    else:
        with translate_storage_errors(path):
            data = path.fs.cat_file(path.path, start=offset, end=offset + len(buffer)) if buffer else b""
        filled = len(data)
        buffer[:filled] = data
    if filled < len(buffer):
        raise InputError(f"{path} ends early, at byte {offset + filled}.", "Download or copy it again.")


def write_whole(path: UPath, data: bytes) -> None:
    """Writes a file that appears complete or not at all."""
    if not is_local(path):
        with translate_storage_errors(path):
            path.fs.pipe_file(path.path, data)
        return
    refuse_linked_folders(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary.path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        replace_file(temporary.path, path.path)
    finally:
        temporary.unlink(missing_ok=True)


def refuse_link(path: UPath) -> None:
    """Refuses a place in an output folder that graft must write to, if it is a symbolic link."""
    if is_local(path) and path.is_symlink():
        raise InputError(
            f"{path} is a link, and graft writes and deletes through none.",
            "Replace it with a copy, or remove it. To use another disk, move the whole output folder there.",
        )


def refuse_linked_folders(path: UPath) -> None:
    """Refuses to change a local file if a folder between it and its job's output folder is a link.

    What a link leads to may be another job's. The output folder itself may be a link, or lie under one.
    """
    if not is_local(path):
        return
    link = None
    for folder in Path(path.path).parents:
        if os.path.isfile(folder / PRIVATE / "job.json"):
            if link:
                refuse_link(locate(link))
            return
        if os.path.islink(folder):
            link = folder


def unshare(path: UPath) -> None:
    """Replaces a symbolic or hard link with a copy, so that writing to it in place changes no other file."""
    refuse_linked_folders(path)
    if not path.is_file():
        path.unlink(missing_ok=True)  # a link to nothing
    elif path.is_symlink() or os.stat(path.path).st_nlink > 1:
        temporary = path.with_name(f".{path.name}.partial")
        temporary.unlink(missing_ok=True)
        shutil.copyfile(path.path, temporary.path)
        replace_file(temporary.path, path.path)


def replace_file(new: str, old: str) -> None:
    """Renames `new` to `old` atomically. It retries, since Windows refuses while any program has either open."""
    try:
        os.replace(new, old)
    except PermissionError:
        retry(partial(os.replace, new, old), _REPLACE_BACKOFF, when=lambda error: isinstance(error, PermissionError))


def remove_tree(path: UPath) -> None:
    """Deletes a folder or a file, and of a link only the link. Use it only for what graft itself made."""
    # Not by `fs.rm`, which reads brackets and stars in a path as a pattern.
    if not is_local(path):
        with translate_storage_errors(path), ThreadPoolExecutor(16) as pool:
            list(pool.map(partial(_delete, path.fs), path.fs.find(path.path)))
            remove_empty_folders(path)
    elif os.path.lexists(path.path):
        refuse_linked_folders(path)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.path)
        else:
            path.unlink(missing_ok=True)


def move_tree(folder: UPath, to: UPath, last: str = "") -> None:
    """Moves a folder. In a bucket it moves file by file, and those whose path starts with `last` go last."""
    if is_local(folder):
        refuse_linked_folders(folder)
        refuse_linked_folders(to)
        os.rename(folder.path, to.path)
        return
    prefix = folder.path.rstrip("/")
    with translate_storage_errors(folder):
        for file in sorted(folder.fs.find(prefix), key=lambda file: file.startswith(f"{prefix}/{last}")):
            folder.fs.cp_file(file, to.path + file.removeprefix(prefix))
            _delete(folder.fs, file)
        remove_empty_folders(folder)


def copy_tree(folder: UPath, to: UPath, last: str) -> None:
    """Copies a folder. The file `last` goes last, so that a copy which was cut short does not look whole."""
    with translate_storage_errors(folder):
        names = [file.removeprefix(folder.path.rstrip("/")).lstrip("/") for file in folder.fs.find(folder.path)]
    for name in sorted(names, key=last.__eq__):
        source, target = folder / name, to / name
        with translate_storage_errors(target):
            if source.protocol != target.protocol:
                write_whole(target, source.read_bytes())
            elif not is_local(target):
                target.fs.cp_file(source.path, target.path)
            else:
                refuse_linked_folders(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                temporary = target.with_name(f".{target.name}.partial")
                replace_file(shutil.copy2(source.path, temporary.path), target.path)


def _delete(fs: Any, file: str) -> None:
    with suppress(FileNotFoundError):  # gcsfs repeats a request whose reply was lost, and is then told of no such file
        fs.rm_file(file)


def refuse_lfs_pointer(file: object, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in its folder.")


def read_small_file(path: UPath) -> bytes:
    """Reads a file whole. Text comes as plain UTF-8: transformers cannot load Notepad's byte order mark."""
    with translate_storage_errors(path):
        data = path.read_bytes()
    if path.name.endswith((".json", ".jinja")) and (encoding := json.detect_encoding(data)) != "utf-8":
        return data.decode(encoding, errors="replace").encode()
    return data


def read_json(path: UPath) -> Json:
    with translate_storage_errors(path):
        if require_file(path).stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is over the 200 MB limit for JSON files.", "Check that it is the right file.")
        data = path.fs.cat_file(path.path)  # in one request, since another process may be replacing it
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", "Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object.", "Correct it, or download it again.")
    return value


def write_json(path: UPath, value: Json, indent: int | None = 2) -> None:
    # A file name that is not UTF-8 holds surrogates, which this turns into JSON's own escapes.
    write_whole(path, (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))
