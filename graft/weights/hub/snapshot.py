"""Models on the Hugging Face Hub, by `org/name@revision`. Small files go to the Hub cache; weights need not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.core.sizes import format_size
from graft.core.storage import list_tree, write_whole
from graft.weights.sources import Source

LOOK_UP_SECONDS = 10
LOOK_UP_WAITS = (0, 0.5)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]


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
        """One folder of it, as a pipeline has for each model."""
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
            note(f"Downloading {self.repository} ({format_size(sum(self.tree[name] for name in missing))}).")
        for name in missing:
            try:
                hf_hub_download(self.repository, self.prefix + name, revision=self.commit)
            except Exception as error:  # Xet's errors and the library's have nothing narrower in common
                if _is_the_disks(error):
                    raise
                raise read_failure(f"{self.repository}/{self.prefix}{name}", error) from None


def open_snapshot(reference: str) -> Snapshot:
    """Brings configs and tokenizer into the Hub cache. A commit that is there already needs no request."""
    from huggingface_hub.errors import HfHubHTTPError

    repository, _, revision = reference.partition("@")
    with _explaining(reference):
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
    folder = _fetch_small_files(repository, commit, offline)
    # Only now, so that a failed fetch leaves the cache pointing at a commit that it has.
    if commit not in (revision, _cached_commit(repository, revision)):
        write_whole(_cache(repository) / "refs" / revision, commit.encode())
    try:
        sizes = {file.path: file.size for file in get_cached_repo_tree(repository, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:  # another tool filled the cache, and the Hub is out of reach
        sizes = list_tree(folder)
    return Snapshot(repository, commit, folder, sizes)


def _look_up(repository: str, revision: str) -> tuple[str, bool]:
    """The revision's commit, and whether only the cache could tell. The library's own look-up has no time limit."""
    from huggingface_hub import errors, model_info
    from huggingface_hub.utils import httpx

    from graft.weights.hub.file import WAITS, is_passing, retrying

    if _COMMIT.fullmatch(revision) and (_cache(repository) / "snapshots" / revision).is_dir():
        return revision, False
    known = _cached_commit(repository, revision)
    try:
        waits = WAITS if _COMMIT.fullmatch(revision) else () if known else LOOK_UP_WAITS
        facts = retrying(lambda: model_info(repository, revision=revision, timeout=LOOK_UP_SECONDS), waits)
    except (errors.OfflineModeIsEnabled, errors.HfHubHTTPError, httpx.TransportError) as error:
        if not known or not (is_passing(error) or is_offline()):
            raise
        if is_passing(error):
            warn(f"The Hub cannot be reached, so {repository} is read from the cache, at commit {known[:8]}.")
        return known, True
    return str(facts.sha), False


def _fetch_small_files(repository: str, commit: str, offline: bool) -> UPath:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        cached = snapshot_download(
            repository,
            revision=commit,
            allow_patterns=_SMALL_FILES,
            ignore_patterns="*/*",
            local_files_only=offline,
            tqdm_class=Silent,
        )
    except errors.LocalEntryNotFoundError as error:  # it hides the failed request, whose kind says what to do next
        raise error.__cause__ or error from None
    return UPath(cached)


def _cache(repository: str) -> UPath:
    from huggingface_hub import constants

    return UPath(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _cached_commit(repository: str, revision: str) -> str | None:
    ref = _cache(repository) / "refs" / revision
    return ref.read_text(encoding="ascii").strip() if ref.is_file() else None


@contextmanager
def _explaining(reference: str) -> Iterator[None]:
    from huggingface_hub import errors

    from graft.weights.hub.file import is_passing, read_failure, reason_for

    repository, _, revision = reference.partition("@")
    try:
        yield
    except (errors.GatedRepoError, errors.EgressLimitError) as error:
        raise read_failure(repository, error) from None
    except errors.RevisionNotFoundError:
        cause = f"{repository} has no revision `{revision or 'main'}`."
        raise InputError(cause, "Name a branch, tag or commit.") from None
    except Exception as error:
        if _is_the_disks(error):
            raise
        if is_offline():
            why, mend = "it is not in the Hub cache while HF_HUB_OFFLINE is set", "Check the name, or unset that."
        elif isinstance(error, errors.HFValidationError | errors.HfHubHTTPError) and not is_passing(error):
            why, mend = "the Hub shows no such model", "Check the name. A private model needs `hf auth login`."
        elif _COMMIT.fullmatch(revision):  # no mistyped path: a job has pinned it, and a fresh host is asking
            raise read_failure(repository, error) from None
        else:
            why, mend = f"the Hub cannot be reached ({reason_for(error)})", "Check the name and the connection."
        raise NotFound(f"{reference} is not a path here, and {why}.", mend) from None


def _is_the_disks(error: Exception) -> bool:
    """The library's own errors are OSErrors too, but have no number."""
    return isinstance(error, OSError) and bool(error.errno)


class NotFound(InputError):
    """The name may as well be a mistyped path."""
