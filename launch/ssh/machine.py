"""Runs scripts on other machines, through the system's ssh, so that the user's keys, agent and jump hosts all work."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from graft.core.errors import InputError, JobError

# ssh hands these names to the shell in a ProxyCommand, and would take a leading hyphen for an option.
USER = r"\w[\w.@-]*"
DESTINATION = re.compile(rf"(?:(?P<user>{USER})@)?(?P<host>\w[\w.-]*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[1-9]\d{{0,4}}))?")
OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": "20",
    "ServerAliveInterval": "10",
    "ServerAliveCountMax": "3",
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
    "LogLevel": "ERROR",
}
STAGGER_SECONDS = 0.1  # a jump host drops connections when more than ten are logging in
_BEGIN = "graft: begin"  # whatever is printed before this comes from the user's login files

T = TypeVar("T")


class Unreachable(ConnectionError):
    """The machine may be starting, or the network may be down."""

    def __init__(self, machine: str, problem: str) -> None:
        super().__init__(f"{machine} {problem}")
        self.machine = machine


class Denied(Unreachable):
    """The machine answers, but one side does not accept the other's key."""


class ScriptFailed(JobError):
    pass


@dataclass(frozen=True)
class Script:
    """Bash, and bytes for its stdin. Both go over ssh's stdin, so neither is ever on a command line."""

    purpose: str
    text: str
    stdin: bytes = field(default=b"", repr=False)
    seconds: float | None = 120

    def __str__(self) -> str:
        # Bash reads all that is between the braces before it runs any, and leaves the rest to be read as input.
        return f"{{\nset -euo pipefail\necho; echo {_BEGIN}\n{self.text.strip()}\nexit\n}}\n"


@dataclass(frozen=True)
class Machine:
    name: str  # [user@]host[:port]
    options: dict[str, str] = field(default_factory=dict)  # as in ssh_config
    address: str | None = None  # at which its peers reach it, if that is known

    def command(self) -> list[str]:
        parts = DESTINATION.fullmatch(self.name)
        if not parts:
            raise InputError(f"`{self.name}` is not the name of a machine.", "Write it as [user@]host[:port].")
        named = {key: parts[key.lower()] for key in ("User", "Port") if parts[key.lower()]}
        options = [*named.items(), *self.options.items(), *OPTIONS.items()]  # ssh keeps the first of two
        return ["ssh", "-T", *(f"-o{key}={value}" for key, value in options), parts["host"].strip("[]"), "bash -s"]

    def attempt(self, script: Script) -> subprocess.CompletedProcess[bytes]:
        """Runs the script, whatever its exit status. Raises Unreachable if that status is not known."""
        try:
            done = subprocess.run(
                self.command(),
                input=os.fsencode(str(script)) + script.stdin,
                capture_output=True,
                timeout=script.seconds,
            )
        except FileNotFoundError:
            raise InputError("There is no `ssh` on this machine.", "Install the OpenSSH client.") from None
        except subprocess.TimeoutExpired:
            raise Unreachable(self.name, f"did not {script.purpose} in {script.seconds} seconds") from None
        if done.returncode == 255 or done.returncode < 0:
            stderr = _tail(done.stderr, 1) or "the connection broke"
            if re.search("command-line|Bad (configuration|owner)|bad configuration", stderr):
                raise InputError(f"ssh refuses its settings: {stderr}", "Correct `ssh_options`, or ~/.ssh/config.")
            denied = re.search("Permission denied|key verification failed|authentication failures", stderr)
            raise (Denied if denied else Unreachable)(self.name, f"cannot be reached: {stderr}")
        done.stdout = done.stdout.partition(f"\n{_BEGIN}\n".encode())[2]
        return done

    def run(self, script: Script) -> str:
        """Runs the script and returns its output. Raises ScriptFailed if it fails."""
        done = self.attempt(script)
        if done.returncode:
            stderr = _tail(done.stderr, 15) or f"exit status {done.returncode}"
            fix = "Correct that, and run the same command. --dry-run shows the script."
            raise ScriptFailed(f"{self.name} could not {script.purpose}: {stderr}", fix)
        return done.stdout.decode(errors="replace").strip()


def on_each(machines: Sequence[Machine], action: Callable[[Machine], T]) -> list[T]:
    """Runs `action` for all machines in parallel. If some fail, the first error is raised once all have ended."""

    def act(index: int, machine: Machine) -> T:
        time.sleep(index * STAGGER_SECONDS)
        return action(machine)

    with ThreadPoolExecutor(len(machines) or 1) as threads:
        futures = [threads.submit(act, index, machine) for index, machine in enumerate(machines)]
    return [future.result() for future in futures]


def remote_path(path: str) -> str:
    """Quotes a path for a script, so that only a leading `~/` is expanded."""
    return '"$HOME"/' + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def path_option(path: os.PathLike[str]) -> str:
    """Quotes a path for an option of ssh, which splits a value at spaces and expands `%`."""
    return '"' + re.sub(r'(["\\])', r"\\\1", os.fspath(path)).replace("%", "%%") + '"'


def _tail(output: bytes, lines: int) -> str:
    return "\n    ".join(output.decode(errors="replace").strip().splitlines()[-lines:])
