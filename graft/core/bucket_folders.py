"""Empty folders in a bucket with a hierarchical namespace. There, a folder stays when its last file is removed.

graft treats such a folder as absent, as it would be in any other bucket. gcsfs reaches folders only by gRPC, so these
functions call the JSON API through it.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from upath import UPath


def is_empty_folder(folder: UPath) -> bool:
    """Tells whether a folder that the bucket lists has no file under it."""
    return _may_keep_folders(folder) and not any(_items(folder, "o", maxResults=1))


def remove_empty_folders(folder: UPath) -> None:
    """Removes the empty folders of a tree, as far as this user may. Those that stay do no harm."""
    if _may_keep_folders(folder):
        with suppress(Exception):  # gcsfs's errors have nothing narrower in common
            for name in sorted((item["name"] for item in _items(folder, "folders")), reverse=True):
                folder.fs.call("DELETE", "b/{}/folders/{}", folder.drive, name)


def _may_keep_folders(path: UPath) -> bool:
    return path.protocol == "gs" and bool(_prefix(path)) and _is_hierarchical(path.fs, path.drive)


@cache
def _is_hierarchical(fs: Any, bucket: str) -> bool:
    try:
        layout = fs.call("GET", "b/{}/storageLayout", bucket, json_out=True)
    except OSError:  # it cannot be ruled out
        return True
    return layout.get("hierarchicalNamespace", {}).get("enabled", False)


def _prefix(folder: UPath) -> str:
    key = folder.path.removeprefix(folder.drive).strip("/")
    return f"{key}/" if key else ""


def _items(folder: UPath, kind: str, **query: object) -> Iterator[dict[str, Any]]:
    """Lists the objects ("o") or the folders of a tree. A page may be empty although more follow."""
    page: dict[str, Any] = {"nextPageToken": None}
    while "nextPageToken" in page:
        query |= {"prefix": _prefix(folder), "pageToken": page["nextPageToken"]}
        page = folder.fs.call("GET", f"b/{{}}/{kind}", folder.drive, json_out=True, **query)
        yield from page.get("items", [])
