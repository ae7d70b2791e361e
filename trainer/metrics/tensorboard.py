"""TensorBoard event files under OUT/tensorboard, on a disk or in a bucket."""

import struct
import time
from typing import Any

import google_crc32c
from upath import UPath

from graft.core.storage import Json, is_local, list_names, unshare, write_whole

BUCKET_FILE_BYTES = 1_000_000  # a bucket's file is written again at each flush, so a new one starts at this size


class TensorBoard:
    """Writes event files. tensorboardX's own writer would reach buckets with other clients and credentials."""

    stored: int  # how much of `records` the file holds

    def __init__(self, out: UPath, step: int) -> None:
        self.folder = out / "tensorboard"
        # TensorBoard reads files in the order of their names, which the clocks of different hosts would not keep.
        self.number = len(list_names(self.folder))
        self._start_file()
        self._add(step=step + 1, session_log={"status": "START"})  # hides what was logged from this step on
        self.flush()

    def write(self, line: Json) -> None:
        numbers = {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}
        values = [{"tag": key, "simple_value": float(value)} for key, value in numbers.items()]
        self._add(step=line["step"], summary={"value": values})

    def flush(self) -> None:
        if len(self.records) == self.stored:
            return
        if is_local(self.path):
            unshare(self.path)
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.path.path, "ab") as file:
                file.write(self.records)
            self.records.clear()
        else:
            write_whole(self.path, bytes(self.records))
            if len(self.records) > BUCKET_FILE_BYTES:
                self._start_file()
        self.stored = len(self.records)

    close = flush

    def _start_file(self) -> None:
        self.number += 1
        self.path = self.folder / f"events.out.tfevents.{self.number:06}.graft"
        self.records, self.stored = bytearray(), 0
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        for chunk in (struct.pack("<Q", len(event)), event):
            self.records += chunk + struct.pack("<I", _masked_crc32c(chunk))


def _masked_crc32c(data: bytes) -> int:
    """The checksum of the TFRecord format: CRC-32C, rotated by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
