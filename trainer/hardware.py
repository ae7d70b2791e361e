"""This host and this process, without JAX: the accelerator that the system shows, the environment, and malloc."""

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from platform import libc_ver

from graft.core.errors import BadHardware, InputError
from graft.core.extras import jax_install_command
from graft.core.process import is_own_process

HELD_VARIABLE = "GRAFT_HELD_ACCELERATORS"  # such as gpu:8. A launch sets it for each worker

_GOOGLE = "0x1ae0"
_TPU_GENERATIONS = {  # by PCI id
    "0x0027": "v3",
    "0x0056": "",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7x",
}
_JAX_EXTRAS = {"tpu": "tpu", "gpu": "cuda12"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def choose_platform(accelerator: str, root: Path = Path("/")) -> str:
    """Returns tpu, gpu or cpu. Only the config and the hardware decide it, and no inherited JAX_PLATFORMS."""
    if accelerator == "cpu":
        return "cpu"
    present = present_platform(root)
    held, count = held_accelerators()
    if count and held == "tpu" and present != held:
        raise BadHardware(f"This job holds {count} TPUs on this host, but can see 0.", "Replace the slice.")
    if count and present != held:
        raise idle_accelerators(held, count, 0)
    if accelerator not in ("auto", present):
        raise InputError(
            f"The config says `accelerator: {accelerator}`, but this host has no {accelerator.upper()}"
            + ("." if present == "cpu" else f", only a {present.upper()}."),
            "Run it where there is one, with --cluster FILE, or set `accelerator: auto`. "
            "A dry run can check it for other hardware, with --on TARGET.",
        )
    if present != "cpu" and not _has_plug_in(present):
        raise unusable(present, "JAX's plug-in for it is not installed")
    return present


def held_accelerators() -> tuple[str, int]:
    """Returns the platform and the number of the accelerators that a scheduler has given this job on this host."""
    held = os.environ.get(HELD_VARIABLE) or f"gpu:{os.environ.get('SLURM_GPUS_ON_NODE', 0)}"
    platform, _, count = held.partition(":")
    return platform, int(count) if count.isdecimal() else 0


def idle_accelerators(platform: str, held: int, seen: int) -> InputError:
    return InputError(
        f"This job holds {held} {platform.upper()}s on this host, but can see {seen}.",
        "Check the driver, that a container gets the devices, and CUDA_VISIBLE_DEVICES. Or ask for fewer.",
    )


def unusable(platform: str, reason: str) -> InputError:
    return InputError(
        f"This host has a {platform.upper()}, but JAX cannot use it: {reason}.",
        f"Run `{jax_install_command(_JAX_EXTRAS[platform])}` and end other programs that hold the device, "
        "or set `accelerator: cpu`, which is far slower.",
    )


def single_host_tpu_env(chips: int) -> dict[str, str]:
    """The variables that make libtpu use 1 or 4 chips of this host alone, and not wait for the slice's other hosts."""
    alone = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
    if chips == 1:
        return alone | {"TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}
    return alone | {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}


@contextmanager
def temporary_env(variables: Mapping[str, str] | None = None) -> Iterator[None]:
    """Sets environment variables for a block. At its end, it also undoes whatever libraries have set."""
    before = dict(os.environ)
    os.environ.update(variables or {})
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


def compilation_cache_folder() -> str | None:
    """Returns the user's folder for compiled programs, or None if it cannot be written."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graft" / "xla"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # the second, if the user has no home
        return None
    return str(folder) if os.access(folder, os.W_OK) else None


def tune_malloc() -> bool:
    """Makes glibc keep freed memory in the heap. Returns whether it did.

    On a CPU, XLA allocates gigabytes anew for each step, and the kernel would zero them each time.
    The change cannot be undone, so it is made only in graft's own processes.
    """
    if not is_own_process() or libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    return True


def cpu_has_bfloat16() -> bool:
    flags = Path("/proc/cpuinfo")
    return flags.exists() and bool({b"avx512_bf16", b"amx_bf16"} & set(flags.read_bytes().split()))


def host_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that this process may use: the machine's, or the limit of its container or Slurm job."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 * 2**30
    return min([physical, *_cgroup_memory_limits(root)])


def _cgroup_memory_limits(root: Path) -> Iterator[int]:
    """Yields the limits of this process's cgroup and of those above it, in versions 1 and 2."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text(encoding="utf-8").splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # a container sees only its own group, and "max" is no limit
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_bytes())


def tpu_generation(root: Path = Path("/")) -> str:
    """Returns the generation of this host's TPUs, such as v6e, or "" if it has none."""
    return next(_tpus(root), "")


def _tpus(root: Path) -> Iterator[str]:
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, product = ((device / name).read_text(encoding="ascii").strip() for name in ("vendor", "device"))
        if vendor == _GOOGLE and product in _TPU_GENERATIONS:
            yield _TPU_GENERATIONS[product]


def present_platform(root: Path) -> str:
    if list(_tpus(root)):
        return "tpu"
    drivers = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "gpu" if not hidden and any(any(root.glob(pattern)) for pattern in drivers) else "cpu"


def _has_plug_in(platform: str) -> bool:
    if platform == "tpu":
        return find_spec("libtpu") is not None
    return any("cuda" in plug_in.name for plug_in in entry_points(group="jax_plugins"))
