"""Runs a scheduler's own command-line programs, which hold the user's login and the site's settings."""

import re
import subprocess
from collections.abc import Mapping

from graft.core.errors import InputError
from graft.core.retry import is_transient

TIMEOUT_SECONDS = 120
_SIGNED_OUT = re.compile(r"must be logged in|unauthorized|getting credentials|authentication error", re.IGNORECASE)
_have_answered: set[str] = set()  # if the login of one of these programs expires, the job waits for a new login


def run_program(command: list[str], fix: str, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Returns the program's output. A refusal is an InputError, and an unreachable service a ConnectionError."""
    try:
        done = subprocess.run(
            command,
            input=stdin,
            env=env,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise InputError(
            f"There is no `{command[0]}` on this machine.",
            "Run graft where there is one, or name such a machine in the cluster file: `controller: ssh://HOST`.",
        ) from None
    except subprocess.TimeoutExpired:
        raise ConnectionError(f"{command[0]} gave no answer in {TIMEOUT_SECONDS} seconds") from None
    if done.returncode == 0:
        _have_answered.add(command[0])
        return done.stdout
    stderr = " ".join(done.stderr.split())[-1000:].rstrip(".")
    login_expired = command[0] in _have_answered and _SIGNED_OUT.search(stderr)
    if login_expired or is_transient(subprocess.CalledProcessError(done.returncode, command, stderr=stderr)):
        raise ConnectionError(f"{command[0]} could not get through: {stderr}")
    raise InputError(f"{command[0]} refused: {stderr}.", fix)
