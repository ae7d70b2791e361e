"""Puts the running graft on a machine, in an environment of its own, with the versions that are installed here."""

import hashlib
import platform
import shlex
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from graft.core.errors import InputError
from graft.core.progress import note
from graft.launch.ssh.machine import Machine, Script, Unreachable, remote_path
from graft.launch.ssh.wheel import pins, running_wheel

OPTIONAL = ("gcsfs", "s3fs", "wandb", "google-cloud-tpu")  # a machine gets those that this one has

_FIND_ACCELERATOR = """\
if nvidia-smi -L >/dev/null 2>&1; then extra='[cuda]'
elif [ -c /dev/accel0 ] || [ -c /dev/vfio/0 ]; then extra='[tpu]'
else extra=; fi"""

# The home folder, or a private temporary one if that is read-only.
_HOME = '"$(tmp=/tmp/graft-$UID; if [ ! -w ~ ] && [ -O $tmp ] && [ ! -L $tmp ]; then echo $tmp/.home; else echo ~; fi)"'

# The lock is for hosts that share a home folder. The last file written marks the environment as complete.
_INSTALL = """\
[ -w ~ ] || mkdir -p -m 700 /tmp/graft-$UID
home={folder}
[ -w ~ ] || export XDG_CACHE_HOME="$home/cache" XDG_DATA_HOME="$home/data"
{choose_extra}
mkdir -p "$home" && cd "$home"
exec 9>lock && flock 9
[ ! -e "installed$extra" ] || exit 0
cat >{wheel}
printf '%s\\n' {pins} >pins.txt
PATH=$HOME/.local/bin:$PATH:$home/uv/bin
if ! command -v uv >/dev/null && ! python3 -m pip install --quiet --target uv uv; then
  echo 'It needs uv, or a python3 with pip to fetch uv.' >&2; exit 1
fi
[ -x env/bin/python ] || uv venv --quiet --no-project --clear --python {exact} env ||
  uv venv --quiet --no-project --clear --python {minor} env
uv pip install --quiet --compile-bytecode --python env/bin/python --constraint pins.txt "./{wheel}$extra" {optional}
touch "installed$extra"
"""


@dataclass(frozen=True)
class Installation:
    existing: str | None = None  # the Python of an environment that has graft already
    extra: str | None = None  # graft's extra, or "" for none; by default, the one for the machine's accelerator

    @property
    def python(self) -> str:
        """The path of its Python, quoted for a script."""
        return remote_path(self.existing) if self.existing else f"{_folder()}/env/bin/python"

    @property
    def script(self) -> Script:
        """The script that installs graft. It does nothing where it has run before."""
        wheel, exact = running_wheel(), platform.python_version()
        chosen = f"extra='[{self.extra}]'" if self.extra else "extra="
        text = _INSTALL.format(
            folder=_folder(),
            choose_extra=_FIND_ACCELERATOR if self.extra is None else chosen,
            wheel=wheel.name,
            pins=shlex.join(_pins()),
            exact=exact,
            minor=exact.rpartition(".")[0],
            optional=shlex.join(_optional()),
        )
        return Script("install graft", text, wheel.content, seconds=3600)


@cache
def _pins() -> list[str]:
    return pins(["tpu", "cuda", "gcs", "s3", "wandb", "ray"])


@cache
def _folder() -> str:
    """Returns the folder of this graft's environment, as a word of a script."""
    content = running_wheel().content + repr([platform.python_version(), _pins()]).encode()
    return f"{_HOME}/.cache/graft/installs/{hashlib.sha256(content).hexdigest()[:12]}"


def _optional() -> list[str]:
    return [name for name in OPTIONAL if any(metadata.distributions(name=name))]


def run_controller_on(url: str, extra: str, arguments: list[str], stdin: bytes) -> subprocess.CompletedProcess[bytes]:
    """Runs `python ARGUMENTS` on `ssh://[user@]host[:port][/path/to/python]`.

    Unless the URL names a Python, this graft is installed there first, with that `extra`.
    """
    name, _, path = url.removeprefix("ssh://").partition("/")
    machine = Machine(name)
    installation = Installation((path if path.startswith("~/") else f"/{path}") if path else None, extra)
    try:
        if not installation.existing:
            note(f"Installing graft on {name}, unless it is there already.")
            machine.run(installation.script)
        command = f"{installation.python} -P {shlex.join(arguments)}"
        return machine.attempt(Script("start the controller", command, stdin, seconds=600))
    except Unreachable as error:
        raise InputError(
            f"The controller's machine {error}", f"Check that `ssh ssh://{name}` logs in without a prompt."
        ) from None
