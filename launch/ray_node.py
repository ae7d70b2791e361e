"""Starts a Ray node without the dashboard. This is the only module that imports private parts of Ray.

`ray.init` and `ray start` always run the dashboard's process, which asks cloud metadata servers where it is.

Run as a program, it starts a head on this machine, prints its address, and cleans up once its stdin closes. The kernel
closes that pipe however the command ends, by `kill -9` too. Usage: HOST_COUNT
"""

import logging
import os
import resource
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from ray._private import utils
from ray._private.node import Node
from ray._private.parameter import RayParams

OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray accepts; weights never pass through it
OPEN_FILES = 65_536


class NodeWithoutDashboard(Node):
    """The node that `ray.init` would start, less the dashboard's process, which that starts even when it is off."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Raises the limit on open files for the workers. It is 1,024 after a login on Ubuntu, and 256 on macOS."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
        super().__init__(*arguments, **options)

    def start_api_server(self, **_: Any) -> None:
        self._webui_url = ""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        """Starts the raylet as if `ray[default]` were missing. With it, the agent opens ports and gathers metrics."""
        utils.get_dashboard_dependency_error = ImportError
        super().start_raylet(*arguments, **options)


def start_node(folder: str, head: bool, reaper: bool = True, **params: Any) -> NodeWithoutDashboard:
    """Starts a node with these further `params` of Ray. The `reaper` ends its processes if this one dies."""
    settings = RayParams(
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=folder,
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        **params,
    )
    return NodeWithoutDashboard(settings, head=head, shutdown_at_exit=False, spawn_reaper=reaper)


def _start(count: int, folder: str) -> Node:
    # Without this file in HOME, Ray asks cloud metadata servers where it is.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=folder)
    return start_node(
        folder,
        head=True,
        num_cpus=count,  # Ray starts a process ahead for each
        resources={"TPU": 0},  # a node that offers TPUs asks Google's metadata server; workers still see the chips
    )


def _kill_descendants() -> None:
    """Kills all descendants. It suspends them first, so that none starts another or is orphaned unseen."""
    stopped: set[psutil.Process] = set()
    while running := set(psutil.Process().children(recursive=True)) - stopped:
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        stopped |= running
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=5)


@contextmanager
def node_folder() -> Iterator[str]:
    """A temporary folder for Ray. When it goes, so does every process that this one has started."""
    logging.getLogger("ray").setLevel(logging.ERROR)
    # Ray's sockets go here, and a socket's path may hold only about 100 bytes.
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= 14 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="graft-ray-", dir=parent, ignore_cleanup_errors=True) as folder:
        inner = os.path.join(folder, "r")  # Ray opens its folder to all users, so a private one must enclose it
        os.mkdir(inner)
        try:
            yield inner
        finally:
            _kill_descendants()


def main() -> None:
    with node_folder() as folder:
        head = _start(int(sys.argv[1]), folder)
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), f"{head.gcs_address}\n".encode())
        sys.stdin.read()
    os._exit(0)  # Ray's exit hooks would wait on the processes that are gone


if __name__ == "__main__":
    main()
