"""What a process tells others through `OUT/.graft/`, and what they ask of it. A job has no other channel."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Literal

from upath import UPath

from graft.core.errors import GraftError, InputError
from graft.core.output import PRIVATE
from graft.core.storage import Json, is_file, is_local, read_json, translate_storage_errors, write_whole
from graft.launch.control.log import Line, LogWriter
from graft.launch.control.outcome import Outcome
from graft.launch.control.pace import Pace
from graft.launch.control.variables import without_secrets

FORMAT = 1
SILENT_SECONDS = 90  # after which a process on another machine is taken for dead

Role = Literal["controller", "driver"]


class Journal:
    """Once started, it stores `facts` and the log every few seconds, which also shows that the process lives."""

    def __init__(self, out: UPath, role: Role) -> None:
        self.out, self.log = out, LogWriter(out)
        self.facts: Json = {}
        self._file = _file(out, role)
        self._ended, self._writing = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, before_each: Callable[[], None]) -> None:
        def keep_writing() -> None:
            pace = Pace(shortest=0.5 if is_local(self.out) else 2)  # a bucket limits how often one file may change
            while not self._ended.wait(pace.pause):
                with suppress(GraftError, OSError):  # the job must not fail for want of its log
                    before_each()
                    self.flush()

        self._thread = threading.Thread(target=keep_writing, daemon=True)
        self._thread.start()

    @property
    def started(self) -> bool:
        return self._thread is not None

    def flush(self) -> None:
        with self._writing:
            process = {"format": FORMAT, "host": socket.gethostname(), "pid": os.getpid(), "updated": time.time()}
            text = without_secrets(json.dumps(self.facts | process))
            self.log.flush()  # first, so that whoever sees the outcome has the whole log
            write_whole(self._file, text.encode())

    def end(self, outcome: Outcome, last: bool) -> None:
        """`last` says that nothing will try again, so that an error belongs in the log. Then call `flush`."""
        self._ended.set()
        if self._thread:
            self._thread.join()
        if last and outcome.error:
            self.log.add(Line(str(outcome.error), "error"))
        self.facts["outcome"] = asdict(outcome)


def read_facts(out: UPath, role: Role) -> Json:
    if not is_file(file := _file(out, role)):
        return {}
    facts = read_json(file)
    if facts.get("format") != FORMAT:
        raise InputError(f"{file} has format {facts.get('format')}, and this graft reads {FORMAT}.", "Upgrade graft.")
    return facts


def is_unfinished(facts: Json) -> bool:
    return bool(facts) and not facts.get("outcome")


def is_alive(facts: Json) -> bool:
    """Whether the process that wrote these facts is still at work."""
    import psutil

    if not is_unfinished(facts):
        return False
    if facts["host"] != socket.gethostname():
        return time.time() - facts["updated"] < SILENT_SECONDS
    try:
        process = psutil.Process(facts["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < facts["updated"] + 2
    except psutil.Error:
        return False


def other_job(out: UPath) -> InputError:
    cause = f"Another graft is writing to {out}, for a command with other settings or options."
    return InputError(cause, "Repeat that command to attach to it, or end it with `graft stop`.")


def ask_to_stop(out: UPath) -> None:
    write_whole(out / PRIVATE / "stop", b"")


def is_asked_to_stop(out: UPath) -> bool:
    return is_file(out / PRIVATE / "stop")


def forget_stop(out: UPath) -> None:
    if is_asked_to_stop(out):
        with translate_storage_errors(out):
            out.fs.rm_file((out / PRIVATE / "stop").path)


def _file(out: UPath, role: Role) -> UPath:
    return out / PRIVATE / f"{role}.json"
