"""Models on the Hugging Face Hub, by `org/name@revision`. Small files go to the Hub cache; weights need not."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import is_quiet, note, warn
from graft.core.retry import is_transient
from graft.core.sizes import format_size
from graft.core.storage import list_tree, nearest_folder, write_whole
from graft.weights.sources import Source

LOOK_UP_SECONDS = 10
LOOK_UP_ATTEMPTS = 3  # few, since the name may be a mistyped path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_CHAT_TEMPLATES = "additional_chat_templates/*.jinja"  # the only small files that are in a subfolder


def is_hub_id(reference: str) -> bool:
    return bool(_HUB_ID.fullmatch(reference)) and ".." not in reference


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    repository: str
    commit: str
    folder: UPath  # in the Hub cache
    tree: dict[str, int]  # the sizes of its files, cached or not
    prefix: str = ""  # the folder in the repository that this stands for

    @property
    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.tree.items() if "/" not in name}

    def within(self, name: str) -> "Snapshot":
        """Returns the snapshot of one subfolder, such as a model of a diffusers pipeline."""
        tree = {path.removeprefix(f"{name}/"): size for path, size in self.tree.items() if path.startswith(f"{name}/")}
        inner = Snapshot(self.repository, self.commit, self.folder / name, tree, f"{self.prefix}{name}/")
        inner.download([file for file in inner.sizes if file.endswith(".json")])
        return inner

    def __str__(self) -> str:
        return f"{self.repository}@{self.commit}"

    def source(self, name: str) -> Source:
        from graft.weights.hub.file import open_hub_file

        return open_hub_file(self.repository, self.commit, self.prefix + name, self.tree[name])

    def download(self, names: list[str]) -> None:
        from huggingface_hub import hf_hub_download

        from graft.weights.hub.file import read_failure

        if missing := [name for name in names if not (self.folder / name).is_file()]:
            if not os.access(nearest_folder(self.folder), os.W_OK):
                raise _read_only_cache(self.repository)
            note(f"Downloading {self.repository} ({format_size(sum(self.tree[name] for name in missing))}).")
        bar = _hidden_bar() if is_quiet() else None
        for name in missing:
            try:
                hf_hub_download(self.repository, self.prefix + name, revision=self.commit, tqdm_class=bar)
            except Exception as error:  # Xet's errors and the library's have nothing narrower in common
                if _is_disk_error(error):
                    raise
                raise read_failure(f"{self.repository}/{self.prefix}{name}", error) from None


def open_snapshot(reference: str) -> Snapshot:
    """Brings configs and tokenizer into the Hub cache. A commit that is there already needs no request."""
    from huggingface_hub.errors import HfHubHTTPError

    repository, _, revision = reference.partition("@")
    with _translate_errors(reference):
        try:
            return _open(repository, revision or "main")
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
        # Between two requests a branch may move, and its old commit be squashed away.
        return _open(repository, revision or "main")


def _open(repository: str, revision: str) -> Snapshot:
    from huggingface_hub import errors, get_cached_repo_tree

    commit, offline = _look_up(repository, revision)
    read_only = not os.access(nearest_folder(_cache(repository)), os.W_OK)
    if read_only and not (_cache(repository) / "snapshots" / commit).is_dir():
        raise _read_only_cache(repository)
    offline = offline or read_only
    folder = _fetch_small_files(repository, commit, offline)
    # The ref of the Hub's documented cache layout moves last, so that it never names a commit with missing files.
    if not read_only and commit not in (revision, _cached_commit(repository, revision)):
        write_whole(_cache(repository) / "refs" / revision, commit.encode())
    try:
        sizes = {file.path: file.size for file in get_cached_repo_tree(repository, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:  # another tool filled the cache, and the Hub is unreachable
        sizes = list_tree(folder)
    snapshot = Snapshot(repository, commit, folder, sizes)
    if not offline and not is_offline():
        snapshot.download(fnmatch.filter(sizes, _CHAT_TEMPLATES))
    return snapshot


def _look_up(repository: str, revision: str) -> tuple[str, bool]:
    """Returns the revision's commit, and whether it came from the cache because the Hub could not be asked.

    `huggingface_hub.resolve_revision` has no time limit, and moves the cache's ref before any file has arrived.
    """
    from huggingface_hub import model_info

    from graft.weights.hub.file import retry_request

    if _COMMIT.fullmatch(revision) and (_cache(repository) / "snapshots" / revision).is_dir():
        return revision, False
    known = _cached_commit(repository, revision)
    if is_offline() and known:
        return known, True
    attempts = 1 if known else LOOK_UP_ATTEMPTS
    request = partial(model_info, repository, revision=revision, timeout=LOOK_UP_SECONDS)
    try:
        info = retry_request(request, None if _COMMIT.fullmatch(revision) else attempts)
    except Exception as error:
        if not known or not is_transient(error):
            raise
        warn(f"The Hub cannot be reached, so {repository} is read from the cache, at commit {known[:8]}.")
        return known, True
    return str(info.sha), False


def _fetch_small_files(repository: str, commit: str, offline: bool) -> UPath:
    from huggingface_hub import errors, snapshot_download

    try:
        cached = snapshot_download(
            repository,
            revision=commit,
            allow_patterns=_SMALL_FILES,
            ignore_patterns="*/*",
            local_files_only=offline,
            tqdm_class=_hidden_bar(),
        )
    except errors.LocalEntryNotFoundError as error:  # it hides the failed request, whose kind says what to do next
        raise error.__cause__ or error from None
    return UPath(cached)


def _hidden_bar() -> Any:
    """Returns a progress bar class that draws nothing. The library's own switch would affect the whole process."""
    from huggingface_hub.utils import tqdm

    class HiddenBar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return HiddenBar


def _cache(repository: str) -> UPath:
    from huggingface_hub import constants

    return UPath(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _read_only_cache(repository: str) -> InputError:
    cause = f"{repository} must be downloaded, but the Hub cache {_cache(repository).parent} cannot be written."
    return InputError(cause, "Set HF_HUB_CACHE to a folder that you may write to.")


def _cached_commit(repository: str, revision: str) -> str | None:
    """Returns the commit that a branch or tag had when it was last cached."""
    from huggingface_hub import errors, resolve_revision

    if _COMMIT.fullmatch(revision):
        return None
    try:
        return resolve_revision(repository, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        return None


@contextmanager
def _translate_errors(reference: str) -> Iterator[None]:
    from huggingface_hub import errors

    from graft.weights.hub.file import describe_error, read_failure

    repository, _, revision = reference.partition("@")
    try:
        yield
    except (errors.GatedRepoError, errors.EgressLimitError) as error:
        raise read_failure(repository, error) from None
    except errors.RevisionNotFoundError:
        cause = f"{repository} has no revision `{revision or 'main'}`."
        raise InputError(cause, "Name a branch, tag or commit.") from None
    except Exception as error:
        if isinstance(error, InputError) or _is_disk_error(error):
            raise
        if is_offline():
            why, fix = "it is not in the Hub cache while HF_HUB_OFFLINE is set", "Check the name, or unset that."
        elif isinstance(error, errors.HFValidationError | errors.HfHubHTTPError) and not is_transient(error):
            why, fix = "the Hub shows no such model", "Check the name. A private model needs `hf auth login`."
        elif _COMMIT.fullmatch(revision):  # no mistyped path: a job has pinned it, and a fresh host is asking
            raise read_failure(repository, error) from None
        else:
            why, fix = f"the Hub cannot be reached ({describe_error(error)})", "Check the name and the connection."
        raise NotFound(f"{reference} is not a path here, and {why}.", fix) from None


def _is_disk_error(error: Exception) -> bool:
    """Tells whether the local disk failed. The library's own errors are OSErrors too, but have no errno."""
    return isinstance(error, OSError) and bool(error.errno)


class NotFound(InputError):
    """A name is not on the Hub. It may be a mistyped path."""
