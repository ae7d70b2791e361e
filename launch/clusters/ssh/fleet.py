"""One Ray cluster on a list of machines, of which the first is the head. It is started, and lost, as a whole."""

import hashlib
import json
import secrets
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress

from graft.core.errors import InputError, Problems
from graft.core.progress import note, warn
from graft.core.retry import Backoff, retry
from graft.launch.clusters.backend import Driver, Report, State
from graft.launch.clusters.ssh import scripts
from graft.launch.ssh.facts import HostInfo, check_versions
from graft.launch.ssh.install import Installation
from graft.launch.ssh.machine import Machine, Script, ScriptFailed, Unreachable, on_each
from graft.launch.ssh.wheel import code_digest, running_wheel

START_BACKOFF = Backoff(attempts=3)  # a slice may have taken days to get, and a download may fail once


@dataclass(frozen=True)
class RayNode:
    busy: bool
    stamp: str


def list_ray_nodes(machine: Machine, wanted: bool = False) -> dict[str, RayNode]:
    """The live Ray nodes that graft has started there, by their cluster's name."""
    script = scripts.wanted(scripts.list_nodes()) if wanted else scripts.list_nodes()
    lines = map(str.split, machine.run(script).splitlines())
    return {name: RayNode(work == "busy", stamp) for name, work, stamp in lines}


def answering(machines: list[Machine]) -> list[Machine]:
    """Returns those of the machines that can be logged in to."""

    def answers(machine: Machine) -> bool:
        with suppress(Unreachable):
            return not machine.attempt(Script("answer", "true")).returncode
        return False

    return list(compress(machines, on_each(machines, answers)))


def _warn_of_retry(error: BaseException, pause: float) -> None:
    assert isinstance(error, ScriptFailed)
    warn(f"{error.cause}\nTrying again.")


@dataclass(frozen=True)
class Fleet:
    name: str
    machines: list[Machine]
    installation: Installation
    setup: str

    @property
    def head(self) -> Machine:
        return self.machines[0]

    def state(self) -> Report:
        """Reports whether Ray runs. It asks only the head, whose node exits once any other is lost."""
        return self._running() if self.name in list_ray_nodes(self.head) else Report(State.ABSENT, "Ray is not running")

    def up(self) -> Report:
        """Starts Ray on every machine, unless it runs there already or another cluster has one of them."""
        found = on_each(self.machines, partial(list_ray_nodes, wanted=True))
        for machine, nodes in zip(self.machines, found, strict=True):
            if self.name not in nodes and nodes:
                return Report(State.WAITING, f"{machine.name} is taken by the cluster {min(nodes)}")
        head = found[0].get(self.name)
        complete = all(self.name in nodes for nodes in found)
        if not (head and complete and (head.busy or head.stamp == self._stamp())):
            self._start_with_retries()
        return self._running()

    def down(self) -> None:
        def end(machine: Machine) -> None:
            try:
                machine.run(scripts.end_node(self.name))
            except Unreachable as error:
                warn(f"{error}. If Ray still runs there, `graft cluster down` ends it.")

        on_each(self.machines, end)

    def submit(self, driver: Driver) -> None:
        self.head.run(scripts.wanted(self._start_driver(driver)))

    def driver_state(self, driver: Driver) -> Report:
        state, _, output = self.head.run(scripts.driver_state(self.name, driver)).partition("\n")
        return Report(State(state), output)

    def cancel(self, driver: Driver) -> None:
        self.head.run(scripts.end_driver(self.name, driver))

    def describe(self, driver: Driver) -> dict[str, str]:
        """The scripts, each under the line that would run it."""

        def shown(file: str, where: str, script: Script, stdin: str = "") -> tuple[str, str]:
            line = f"cat {file} {stdin}".strip() + f" | {shlex.join(self.head.command())}"
            return f"{file}, on {where}", f"# {line}\n{script}"

        ip = scripts.LOOPBACK if self._is_single_host else self.head.address or "HEAD_IP"
        steps = [shown("setup.sh", "every host", self._setup())] if self.setup else []
        if not self.installation.existing:
            steps.append(shown("install.sh", "every host", self.installation.script, running_wheel().name))
        steps.append(shown("head.sh", "the first host", self._start_node("", ip), "token"))
        if not self._is_single_host:
            steps.append(shown("node.sh", "the other hosts", self._start_node("", "ITS_IP", f"{ip}:PORT"), "token"))
        steps.append(shown("job.sh", "the first host", self._start_driver(driver), "secrets.json"))
        return dict([*steps, shown("down.sh", "every host", scripts.end_node(self.name))])

    def _start_with_retries(self) -> None:
        note(f"Setting up {self._hosts()}.")
        retry(self._start, START_BACKOFF, when=lambda error: isinstance(error, ScriptFailed), on_retry=_warn_of_retry)

    def _start(self) -> None:
        names = [machine.name for machine in self.machines]
        infos = dict(zip(names, on_each(self.machines, self._prepare), strict=True))
        check_versions(infos)
        ips, token = self._addresses(infos), secrets.token_hex(32)
        head = self.head.run(self._start_node(token, ips[self.head.name]))
        on_each(self.machines[1:], lambda machine: machine.run(self._start_node(token, ips[machine.name], head)))

    def _prepare(self, machine: Machine) -> HostInfo:
        machine.run(scripts.end_node(self.name))
        if self.setup:
            machine.run(scripts.wanted(self._setup()))
        if not self.installation.existing:
            machine.run(scripts.wanted(self.installation.script))
        return json.loads(machine.run(Script("run graft", f"{self.installation.python} -P -m graft.launch.ssh.facts")))

    def _addresses(self, infos: dict[str, HostInfo]) -> dict[str, str]:
        if self._is_single_host:
            return {self.head.name: scripts.LOOPBACK}
        ips = {machine.name: machine.address or infos[machine.name]["address"] for machine in self.machines}
        fix = "Give the address at which the other hosts reach it: `- {ssh: HOST, address: IP}`."
        with Problems() as problems:
            for host in (host for host, ip in ips.items() if not ip):
                problems.add(f"{host} has no private address, and the traffic of training is not encrypted.", fix)
        ip, count = Counter(ips.values()).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} of the hosts have the address {ip}.", f"List each machine once. {fix}")
        return ips

    def _setup(self) -> Script:
        return Script("run `setup`", f"bash -ec {shlex.quote(self.setup)} >&2", seconds=3600)

    def _start_node(self, token: str, ip: str, head: str | None = None) -> Script:
        return scripts.start_node(self.name, self.installation.python, self._stamp(), token, ip, head)

    def _start_driver(self, driver: Driver) -> Script:
        return scripts.start_driver(self.name, self.installation.python, driver, self._is_single_host)

    def _stamp(self) -> str:
        """Hashes the setup. An idle cluster that was set up for other code, or other hosts, is set up again."""
        setup = [code_digest(), self.installation.python, self.setup, [machine.name for machine in self.machines]]
        return hashlib.sha256(repr(setup).encode()).hexdigest()[:12]

    @property
    def _is_single_host(self) -> bool:
        return len(self.machines) == 1

    def _hosts(self) -> str:
        return f"{len(self.machines)} host{'' if self._is_single_host else 's'}"

    def _running(self) -> Report:
        return Report(State.RUNNING, f"Ray runs on {self._hosts()}, with {self.head.name} as its head")
