"""Commands that install an optional package.

They name the package itself: graft is on no index, so `graftlm[gcs]` could fetch a stranger's package.
"""

import sys
from importlib.metadata import version
from importlib.util import find_spec


def install_command(*packages: str) -> str:
    """Returns the command that installs into the running environment. One that uv made has no pip."""
    python = _quoted(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return " ".join([installer, *map(_quoted, packages)])


def jax_install_command(extra: str) -> str:
    """Returns the command that installs a JAX plug-in in the version of the installed JAX."""
    return install_command(f"jax[{extra}]=={version('jax')}")


def _quoted(word: str) -> str:
    return f'"{word}"' if " " in word or "[" in word else word  # the quotes that Windows' shell knows too
