"""`backend: ssh`, for machines that are already running, and the base that it shares with `backend: tpu`."""

import re
import shlex
import time
from abc import abstractmethod
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator
from upath import UPath

from graft.core.config import Config, as_list
from graft.core.errors import GraftError, InputError, JobError, Problems
from graft.launch.clusters.backend import Backend, Driver, Progress, Report, State, Workload
from graft.launch.clusters.ssh.fleet import Fleet, answering, list_ray_nodes
from graft.launch.ssh.install import Installation
from graft.launch.ssh.machine import DESTINATION, USER, Denied, Machine, Script, Unreachable, on_each, path_option


def _option_value(value: Any) -> Any:
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else value


def _option_name(name: str) -> str:
    if not re.fullmatch("[A-Za-z0-9]+", name):
        raise ValueError("Use the names of ssh_config, such as ProxyJump")
    return name


Options = dict[Annotated[str, AfterValidator(_option_name)], Annotated[str, BeforeValidator(_option_value, str | bool)]]


class OverSsh(Backend):
    """A back end that, once it knows its machines, works through a `Fleet`."""

    user: str | None = Field(None, pattern=f"^{USER}$")
    ssh_key: str | None = None
    ssh_options: Options = Field(default_factory=dict)
    python: str | None = None
    setup: str = ""
    poll_seconds: ClassVar[float] = 1  # each poll logs in

    @abstractmethod
    def fleet(self, name: str) -> Fleet | None:
        """Returns the cluster's machines, or None if it has none at the moment."""

    def submit(self, name: str, driver: Driver) -> None:
        if fleet := self.fleet(name):
            fleet.submit(driver)

    def driver_state(self, name: str, driver: Driver) -> Report:
        return fleet.driver_state(driver) if (fleet := self.fleet(name)) else Report(State.ABSENT)

    def cancel(self, name: str, driver: Driver) -> None:
        if fleet := self.fleet(name):
            fleet.cancel(driver)

    def ask_hosts(self, name: str, arguments: list[str]) -> dict[str, str | GraftError]:
        if not (fleet := self.fleet(name)):
            return {}
        python = fleet.installation.python
        unless_absent = "" if self.python else f"[ -x {python} ] || exit 0\n"
        script = Script("run graft", f"{unless_absent}{python} -P {shlex.join(arguments)}", seconds=600)

        def ask(machine: Machine) -> tuple[str, str | GraftError]:
            try:
                return machine.name, machine.run(script)
            except Unreachable as error:
                return machine.name, login_error(error)
            except JobError as error:
                return machine.name, error

        return dict(on_each(fleet.machines, ask))

    def _login(self, user: str | None, key: str | None) -> dict[str, str]:
        options = {"User": user} if user else {}
        if key:
            options |= {"IdentityFile": path_option(Path(key).expanduser()), "IdentitiesOnly": "yes"}
        return options | self.ssh_options


def login_error(error: Unreachable) -> InputError:
    fix = "Check that `ssh` logs in there without a prompt, or set `user`, `ssh_key` or `ssh_options`."
    if "Host key" in str(error):
        fix = "Log in once with `ssh` to check its key, or set `ssh_options: {StrictHostKeyChecking: accept-new}`."
    return InputError(f"{str(error).rstrip('.')}.", fix)


class SshHost(Config):
    ssh: str
    address: IPv4Address | None = None

    @field_validator("ssh")
    @classmethod
    def _destination(cls, name: str) -> str:
        if not DESTINATION.fullmatch(name):
            raise ValueError("Write [user@]host[:port], where host may be a name from ~/.ssh/config")
        return name


def _name_alone(value: Any) -> Any:
    return {"ssh": value} if isinstance(value, str) else value


_Host = Annotated[SshHost, BeforeValidator(_name_alone, SshHost | str)]


class SshCluster(OverSsh):
    hosts: Annotated[list[_Host], BeforeValidator(as_list), Field(min_length=1)]
    _workload: Workload | None = PrivateAttr(None)
    _members: tuple[str, ...] = PrivateAttr(())  # the hosts of a merge, which goes on without those that are lost
    _silent_since: float | None = PrivateAttr(None)

    @field_validator("hosts")
    @classmethod
    def _each_once(cls, hosts: list[SshHost]) -> list[SshHost]:
        if len({host.ssh for host in hosts}) < len(hosts):
            raise ValueError("List each host once: one worker drives all of a host's accelerators")
        return hosts

    def host_count(self) -> int:
        return len(self.hosts)

    def check(self, places: list[UPath]) -> None:
        def reach(machine: Machine) -> None:
            with problems.checking():
                try:
                    machine.run(Script("run bash, flock and setsid", "hash flock setsid"))
                except Unreachable as error:
                    raise login_error(error) from None

        if self.controller == "local":  # else they need only be reached from the controller's machine
            with Problems() as problems:
                on_each(self._machines(), reach)

    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        return self.fleet(name).describe(driver)

    def names(self) -> list[str]:
        try:
            return sorted(list_ray_nodes(self._machines()[0]))
        except Unreachable:  # `state` and `up` say why
            return []

    def assign(self, name: str, workload: Workload) -> None:
        self._workload, self._members, self._silent_since = workload, workload.members, None

    def state(self, name: str) -> Report:
        try:
            report = self.fleet(name).state()
        except Unreachable as error:
            if self._members and self._has_waited_for_hosts():
                return Report(State.ENDED, str(error), faulty=True)
            return Report(State.WAITING, str(error))
        self._silent_since = None
        return report

    def up(self, name: str) -> Report:
        try:
            report = self.fleet(name).up()
        except Denied as error:
            raise login_error(error) from None
        except Unreachable as error:
            if self._workload and self._workload.is_merge and self._has_waited_for_hosts():
                self._use_those_that_answer(self._workload.hosts or 1)
            return Report(State.WAITING, str(error))
        self._silent_since = None
        if self._workload and self._workload.is_merge:
            self._members = tuple(machine.name for machine in self.fleet(name).machines)
        return replace(report, members=self._members, hosts=len(self._members) or None)

    def improve(self, name: str, progress: Progress) -> str | None:
        """Takes a merge's lost hosts in again, once they answer."""
        if not 0 < len(self._members) < len(self.hosts) or progress.seconds_left is None:
            return None
        if self._workload and self._workload.hosts:
            return None
        count = len(answering(self._machines()))
        if count > len(self._members) and progress.restart_pays(len(self._members), count):
            return f"A restart on {count} hosts pays, in place of {len(self._members)}."
        return None

    def down(self, name: str) -> None:
        self._members = ()
        self.fleet(name).down()

    def fleet(self, name: str) -> Fleet:
        machines = [machine for machine in self._machines() if not self._members or machine.name in self._members]
        return Fleet(name, machines, Installation(self.python), self.setup)

    def _has_waited_for_hosts(self) -> bool:
        self._silent_since = self._silent_since or time.monotonic()
        return time.monotonic() - self._silent_since >= self.limits.node_seconds

    def _use_those_that_answer(self, fewest: int) -> None:
        if len(machines := answering(self._machines())) >= fewest:
            self._members = tuple(machine.name for machine in machines)

    def _machines(self) -> list[Machine]:
        login = self._login(self.user, self.ssh_key)
        return [Machine(host.ssh, login, str(host.address) if host.address else None) for host in self.hosts]
