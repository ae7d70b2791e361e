"""The key with which graft logs in to a slice, and the keys by which it knows the slice's hosts."""

import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from graft.core.errors import InputError
from graft.core.storage import locate, nearest_folder, write_whole
from graft.launch.clusters.tpu.slices import Slice, is_slice_of


def own_key() -> Path:
    earlier = _home_folder() / "tpu_key"
    return earlier if earlier.exists() else _folder() / "tpu_key"


def known_hosts(found: Slice) -> Path:
    """The slice's known_hosts file. It is not the user's own, since the addresses are later reused."""
    return _folder() / f"{found.name}.{found.pool.zone}.known_hosts"


def alias(found: Slice, host: int) -> str:
    return f"tpu-{found.identity}-{host}"


def trust(found: Slice, host_keys: list[list[str]]) -> None:
    """Replaces the known keys of a slice's hosts by those that Google reports, if it has some for every host."""
    if len(host_keys) == len(found.hosts) and all(host_keys):
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        lines = [f"{alias(found, host)} {key}\n" for host, published in enumerate(host_keys) for key in published]
        write_whole(locate(known_hosts(found)), "".join(lines).encode())


def forget_cluster(name: str) -> None:
    for file in _folder().glob("*.known_hosts"):
        if is_slice_of(name, file.name.partition(".")[0]):
            file.unlink(missing_ok=True)


def public_key(given: str | None) -> str:
    """Returns the public key of the given private key, or else of graft's own, which is made on first use."""
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    key = Path(given).expanduser() if given else own_key()
    with FileLock(_folder() / "lock"):
        if not given and not key.exists():
            _keygen(key, "-q", "-t", "ed25519", "-N", "", "-C", "graft")
    public = Path(f"{key}.pub")  # a key that has a passphrase cannot be read without it
    text = public.read_text(encoding="utf-8") if public.exists() else _keygen(key, "-y", "-P", "")
    return " ".join(text.split()[:2])  # without its comment


def _keygen(key: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["ssh-keygen", *arguments, "-f", key], capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError("There is no `ssh-keygen` on this machine.", "Install the OpenSSH client.") from None
    if done.returncode:
        raise InputError(f"{key} cannot serve as an SSH key: {done.stderr.strip()}", "Correct `ssh_key`, or remove it.")
    return done.stdout


def _home_folder() -> Path:
    return Path.home() / ".config" / "graft"


def _folder() -> Path:
    """Returns graft's folder in the home folder, or a private temporary one if that is read-only."""
    if os.access(nearest_folder(locate(_home_folder())), os.W_OK):
        return _home_folder()
    folder = Path(tempfile.gettempdir(), f"graft-keys-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(
            f"Your home folder is read-only, and {folder} is another user's.", "Set TMPDIR to your own folder."
        )
    return folder
