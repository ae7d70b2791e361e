"""What srun runs on each node: Ray, and on the head the driver too. Usage: HEAD_NODE DRIVER_ARGUMENT...

Ray is started here, and not by `ray start`, so that it takes free ports and ends without `ray stop`, which would also
end other jobs' clusters on a shared node. Saved batch scripts start this module by name.
"""

import os
import signal
import socket
import subprocess
import sys
import time

from graft.launch.clusters.slurm.cuda import prefer_cuda_wheels
from graft.launch.ray_cluster import RAY_SETTINGS

HEAD_SECONDS = 600
POLL_SECONDS = 0.5
CLEANUP_SECONDS = 3


def main(head_node: str, *arguments: str) -> int:
    # Slurm may send SIGTERM to every process of the job. Ray's inherit this mask, and so outlive the save.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.environ.update(RAY_SETTINGS)
    prefer_cuda_wheels()
    from graft.launch.ray_node import node_folder

    ip, port = os.environ["RAY_ADDRESS"].split(":")
    with node_folder() as folder:
        if os.environ["SLURMD_NODENAME"] == head_node:
            _start_ray(folder, ip, head=True, gcs_server_port=int(port))
            code = _run_driver(arguments)
        else:
            _wait_for_head(ip, int(port))
            _start_ray(folder, socket.gethostbyname(socket.gethostname()), head=False, gcs_address=f"{ip}:{port}")
            while not _is_closed(ip, int(port)):
                time.sleep(POLL_SECONDS)
            return 0
    if code:  # srun then kills the other tasks, which are still clearing their folders
        time.sleep(CLEANUP_SECONDS)
    return code


def _start_ray(folder: str, ip: str, head: bool, **address: object) -> None:
    from graft.launch.ray_node import start_node

    start_node(
        folder,
        head,
        reaper=False,
        node_ip_address=ip,
        num_cpus=int(os.environ["SLURM_CPUS_ON_NODE"]),  # Ray would count the whole machine's
        num_gpus=int(os.environ.get("SLURM_GPUS_ON_NODE", 0)),
        resources={"TPU": 0},
        **address,
    )


def _run_driver(arguments: tuple[str, ...]) -> int:
    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    driver = subprocess.Popen([sys.executable, "-P", *arguments], preexec_fn=unblock)
    signal.signal(signal.SIGTERM, lambda *_: driver.terminate())  # some sites signal a task's first process alone
    unblock()
    code = driver.wait()
    return code if code >= 0 else 128 - code


def _wait_for_head(ip: str, port: int) -> None:
    deadline = time.monotonic() + HEAD_SECONDS
    while _is_closed(ip, port):
        if signal.SIGTERM in signal.sigpending() or time.monotonic() > deadline:
            sys.exit(f"{socket.gethostname()} found no Ray head at {ip}:{port}.")
        time.sleep(POLL_SECONDS)


def _is_closed(ip: str, port: int) -> bool:
    """Whether the port refuses connections. A timeout does not count: Slurm ends the job if a node is lost."""
    try:
        socket.create_connection((ip, port), timeout=10).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # Ray's exit hooks would wait on the processes that are gone
