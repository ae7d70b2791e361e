"""Runs a cluster file's `notify` command. What it is told travels in variables, so no text ever becomes a command."""

import os
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from typing import Literal

from graft.core.progress import warn
from graft.launch.environment import redact_secrets

TIMEOUT_SECONDS = 60
MAX_CHARACTERS = 4000  # of the message: the system limits a variable's size

NotifyEvent = Literal["finished", "failed", "stopped", "deadline", "waiting"]


def notify(command: str, event: NotifyEvent, out: str, message: str) -> threading.Thread:
    """Starts the command, and returns the thread that waits for it. A command that fails or hangs is only a warning."""
    text = redact_secrets(message).replace("\0", "")[:MAX_CHARACTERS]
    variables = {"GRAFT_EVENT": event, "GRAFT_OUT": out, "GRAFT_MESSAGE": text}
    thread = threading.Thread(target=_run, args=(command, variables))
    thread.start()
    return thread


def _run(command: str, variables: dict[str, str]) -> None:
    try:
        # A file and not a pipe, which would block if the command does not read it.
        with tempfile.TemporaryFile() as message:
            message.write(f"{variables['GRAFT_MESSAGE']}\n".encode(errors="replace"))
            message.seek(0)
            process = subprocess.Popen(
                ["/bin/sh", "-c", command],
                stdin=message,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | variables,
                start_new_session=True,
            )
        if code := process.wait(TIMEOUT_SECONDS):
            warn(f"The `notify` command ended with exit code {code}.")  # its output may quote a secret address
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        warn(f"The `notify` command did not end in {TIMEOUT_SECONDS} seconds, and was killed.")
    except (OSError, ValueError) as error:
        warn(f"The `notify` command did not start: {error}.")
