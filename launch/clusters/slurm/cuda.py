"""Keeps a site's CUDA toolkit from replacing the CUDA libraries that JAX brings as wheels, which may break JAX."""

import os
from importlib.util import find_spec
from pathlib import Path

LIBRARY_PATH = "LD_LIBRARY_PATH"
_TOOLKIT_LIBRARIES = ("libcudart.so*", "libcublas.so*", "libcudnn.so*")


def toolkit_folders() -> list[str]:
    """Returns the folders in LD_LIBRARY_PATH that hold CUDA's own libraries. The GPU driver's are others."""
    folders = filter(None, os.environ.get(LIBRARY_PATH, "").split(os.pathsep))
    return [folder for folder in folders if any(any(Path(folder).glob(name)) for name in _TOOLKIT_LIBRARIES)]


def prefer_cuda_wheels() -> None:
    """Puts the wheels' libraries before any toolkit, for the processes that this one starts.

    Nothing is removed, and NCCL is left as it is: a site may need its own for its network.
    """
    wheels = find_spec("nvidia")
    if wheels and toolkit_folders():
        found = [folder for root in wheels.submodule_search_locations or () for folder in Path(root).glob("*/lib")]
        first = sorted(str(folder) for folder in found if folder.parent.name != "nccl")
        os.environ[LIBRARY_PATH] = os.pathsep.join([*first, os.environ[LIBRARY_PATH]])
