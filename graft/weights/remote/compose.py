"""Joins ranges of objects into one object, inside the bucket wherever its rules allow."""

import itertools
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from upath import UPath

GCS_MAX_SOURCES = 32
S3_MIN_PART = 5 << 20
S3_MAX_PARTS = 10_000
S3_COPY_BYTES = 1 << 30  # S3 allows 5 GiB
TRANSFER_BYTES = 16 << 20
THREADS = 8


class Piece(NamedTuple):
    """Bytes `start` to `stop` of an object that has `size` bytes."""

    path: str
    size: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def cut(self, limit: int) -> Iterator["Piece"]:
        """Yields the fewest pieces of about equal length, none over `limit`."""
        count = -(-self.length // limit)
        for start, stop in itertools.pairwise(self.start + self.length * i // count for i in range(count + 1)):
            yield self._replace(start=start, stop=stop)


def compose(target: UPath, pieces: Sequence[Piece], workspace: UPath) -> None:
    """Joins the pieces into `target`, atomically. Temporary objects may be left in `workspace`."""
    with ThreadPoolExecutor(THREADS) as pool:
        if target.protocol == "s3":
            _on_s3(target, pieces, pool)
        else:
            _on_gcs(target, pieces, workspace, pool)


def _on_gcs(target: UPath, pieces: Sequence[Piece], workspace: UPath, pool: ThreadPoolExecutor) -> None:
    """Composes in rounds, since GCS joins only whole objects, and few at a time."""
    fs = target.fs

    def whole(piece: Piece) -> str:
        if piece.length == piece.size:
            return piece.path
        path = (workspace / uuid.uuid4().hex).path
        fs.pipe_file(path, fs.cat_file(piece.path, start=piece.start, end=piece.stop))
        return path

    def joined(sources: list[str]) -> str:
        path = (workspace / uuid.uuid4().hex).path
        fs.merge(path, sources)
        return path

    pieces = [
        cut for piece in pieces for cut in piece.cut(piece.size if piece.length == piece.size else TRANSFER_BYTES)
    ]
    paths = list(pool.map(whole, pieces))
    while len(paths) > GCS_MAX_SOURCES:
        paths = list(pool.map(joined, [paths[i : i + GCS_MAX_SOURCES] for i in range(0, len(paths), GCS_MAX_SOURCES)]))
    fs.merge(target.path, paths)


def _on_s3(target: UPath, pieces: Sequence[Piece], pool: ThreadPoolExecutor) -> None:
    fs = target.fs
    bucket, key = target.path.split("/", 1)
    upload = {"Bucket": bucket, "Key": key}
    upload["UploadId"] = fs.call_s3("create_multipart_upload", **upload)["UploadId"]

    def send(number: int, part: list[Piece]) -> dict[str, object]:
        if len(part) > 1 or (part[0].size <= S3_MIN_PART):  # S3 copies no range out of a small object
            body = b"".join(fs.cat_file(piece.path, start=piece.start, end=piece.stop) for piece in part)
            reply = fs.call_s3("upload_part", **upload, PartNumber=number, Body=body)
        else:
            source = dict(zip(("Bucket", "Key"), part[0].path.split("/", 1), strict=True))
            span = f"bytes={part[0].start}-{part[0].stop - 1}"
            reply = fs.call_s3("upload_part_copy", **upload, PartNumber=number, CopySource=source, CopySourceRange=span)
        return {"PartNumber": number, "ETag": reply.get("CopyPartResult", reply)["ETag"]}

    try:
        parts = list(pool.map(send, itertools.count(1), s3_parts(pieces)))
        fs.call_s3("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
    except Exception:
        with suppress(Exception):  # the first error says more
            fs.call_s3("abort_multipart_upload", **upload)
        raise


def abort_unfinished(folder: UPath, names: Sequence[str]) -> None:
    """Aborts the multipart uploads that a killed `compose` left under these names. S3 hides them, and bills them."""
    if folder.protocol != "s3":
        return
    with suppress(PermissionError):  # listing them takes a permission of its own
        for name in names:
            bucket, prefix = (folder / name).path.split("/", 1)
            for upload in folder.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
                if f"{upload['Key']}/".startswith(f"{prefix}/"):
                    ids = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                    folder.fs.call_s3("abort_multipart_upload", **ids)


def s3_parts(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Groups the pieces into parts that S3 takes. A small piece is topped up from the pieces after it."""
    least = max(S3_MIN_PART, -(-sum(piece.length for piece in pieces) // S3_MAX_PARTS))
    parts: list[list[Piece]] = []
    lacking = 0
    for piece in pieces:
        if taken := min(lacking, piece.length):
            parts[-1].append(piece._replace(stop=piece.start + taken))
            piece, lacking = piece._replace(start=piece.start + taken), lacking - taken
        if piece.length:
            parts += [[cut] for cut in piece.cut(max(S3_COPY_BYTES, 2 * least))]
            lacking = max(0, least - piece.length)
    return parts
