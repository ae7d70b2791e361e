"""What must agree across a cluster, and where a host's peers can reach it. Run on a host, it prints them as JSON."""

import ipaddress
import json
import os
import platform
import socket
from importlib import metadata

import psutil

from graft import __version__
from graft.core.errors import Problems
from graft.launch.ssh.wheel import code_digest

HostInfo = dict[str, str]


def host_info() -> HostInfo:
    versions = {"Python": platform.python_version(), "Ray": metadata.version("ray"), "JAX": metadata.version("jax")}
    return versions | {"graft": __version__, "code": code_digest(), "address": _private_address()}


def check_versions(hosts: dict[str, HostInfo]) -> None:
    """Refuses hosts whose graft is not this machine's, or whose Python, Ray or JAX differ among themselves."""
    (first, expected), *_ = hosts.items()
    fix = "Install the same graft on every host, or remove `python` so that graft installs it."
    with Problems() as problems:
        for host, info in hosts.items():
            if info["graft"] != __version__:
                problems.add(f"{host} has graft {info['graft']}, and this machine has {__version__}.", fix)
            elif info["code"] != code_digest():
                problems.add(f"{host} has other code of graft {__version__} than this machine.", fix)
            for name in ("Python", "Ray", "JAX"):
                if info[name] != expected[name]:
                    problems.add(f"{host} has {name} {info[name]}, and {first} has {expected[name]}.", fix)


def _private_address() -> str:
    """Returns a private address that peers can reach, and prefers the one that SSH came in by."""
    addresses = [
        entry.address
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not interface.startswith(("lo", "docker", "br-", "virbr"))
        if not (ip := ipaddress.ip_address(entry.address)).is_global and not ip.is_link_local
    ]
    used = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    return min(addresses, key=lambda address: address not in used, default="")


if __name__ == "__main__":
    print(json.dumps(host_info()))
