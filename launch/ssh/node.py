"""Runs one Ray node until it, or another node of its cluster, dies. Usage: FOLDER IP [HEAD]

FOLDER/address holds the head's address for as long as the cluster has all its nodes.
A dry run's saved scripts start this module by name.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ray.exceptions import RayError

from graft.launch.ray_node import NodeWithoutDashboard, start_node
from graft.launch.ssh.tls import write_certificates

POLL_SECONDS = 1
GRACE_SECONDS = 20  # for the driver to report a lost node, before its own goes too


def _start(folder: Path, ip: str, head: str | None) -> NodeWithoutDashboard:
    return start_node(
        str(folder / "ray"),
        head=not head,
        node_ip_address=ip,
        gcs_address=head,
        plasma_store_socket_name=str(folder / "ray/store"),  # a socket's path may hold only about 100 bytes
        raylet_socket_name=str(folder / "ray/raylet"),
    )


def _lost_a_node(head: NodeWithoutDashboard) -> bool:
    with suppress(RayError):  # if the head stays silent, its raylet gives up
        return any(node.state == node.DEAD for node in head.get_gcs_client().get_all_node_info(10).values())
    return False


def main(folder: Path, ip: str, head: str | None = None) -> None:
    # A host that is preempted sends SIGTERM to every process. Ray's inherit this mask, and so outlive the save.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, lambda *_: None)  # for threads that began before the mask
    if os.environ.get("RAY_USE_TLS"):
        write_certificates(folder, (folder / "token").read_bytes(), ip)
    node = _start(folder, ip, head)
    (folder / "address").write_text(node.gcs_address, encoding="utf-8")
    while not node.dead_processes() and not (node.head and _lost_a_node(node)):
        time.sleep(POLL_SECONDS)
    (folder / "address").unlink()
    if not node.dead_processes():
        time.sleep(GRACE_SECONDS)
    node.kill_all_processes(check_alive=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
