"""Keeps a running job from pruning checkpoints that another command is reading."""

import time
from collections.abc import Iterable
from contextlib import suppress

from upath import UPath

from graft.core.errors import GraftError
from graft.core.output import PRIVATE
from graft.core.records import RecordFormat
from graft.core.storage import list_names, remove_tree

HOLD = RecordFormat("hold on checkpoints")
HOLD_SECONDS = 24 * 3600  # so that a reader which was killed can resume, and one that never does holds nothing for long
_FOLDER = f"{PRIVATE}/holds"


def hold_steps(run: UPath, reader: str, steps: Iterable[int]) -> None:
    with suppress(OSError, GraftError):  # the run may be somebody else's
        HOLD.write(run / _FOLDER / f"{reader}.json", {"steps": list(steps), "until": time.time() + HOLD_SECONDS})


def release_steps(run: UPath, reader: str) -> None:
    with suppress(OSError, GraftError):
        remove_tree(run / _FOLDER / f"{reader}.json")


def held_steps(run: UPath) -> set[int]:
    steps: set[int] = set()
    for name in list_names(run / _FOLDER):
        with suppress(GraftError, FileNotFoundError):  # it is being written or removed
            hold = HOLD.read(run / _FOLDER / name)
            steps.update(hold["steps"] if hold.get("until", 0) > time.time() else ())
    return steps
