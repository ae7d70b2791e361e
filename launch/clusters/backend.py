"""What a back end provides: a Ray cluster, and a process on its head. It knows nothing of the work."""

import time
from abc import abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar

from pydantic import Field
from upath import UPath

from graft.core.errors import GraftError, InputError
from graft.launch.policy import Policy

INTERRUPTED = 75  # the driver's exit code after a signal or a lost node: start it again, and it resumes
SECRETS_FILE = "GRAFT_SECRETS_FILE"  # may name a JSON file of variables, which the driver adds to its own
HORIZON_SECONDS = 6 * 3600  # a restart must pay within this time, since spot hardware does not last
PAYBACK = 2  # times its cost, since both the cost and the gain are estimates


class State(StrEnum):
    """The state of a cluster, or of a driver."""

    ABSENT = "absent"
    WAITING = "waiting"  # asked for, queued, being set up, or unreachable for the moment
    RUNNING = "running"
    ENDED = "ended"  # a cluster that is lost, or a driver whose process has gone


@dataclass(frozen=True)
class Report:
    state: State
    detail: str = ""  # shown to the user whenever it changes; for an ended driver, the end of its output
    queued: bool = False  # WAITING for hardware, and not for its set-up
    faulty: bool = False  # ENDED because its hosts do not answer, though they exist
    members: tuple[str, ...] = ()  # the parts of a RUNNING cluster that a driver gets, if the back end chose them
    hosts: int | None = None  # of those


@dataclass(frozen=True)
class Shape:
    """Hardware that a cluster file allows. A fact that the file does not tell is None."""

    target: str | None  # as `graft plan` names it, such as 2xv6e-32
    hosts: int | None
    platform: str | None = None  # tpu, gpu or cpu
    host_memory: int | None = None  # bytes, of each host
    host_disk: int | None = None
    zone: str | None = None
    spot: bool | None = None
    gpus_per_host: int | None = None


@dataclass(frozen=True)
class Workload:
    """What a back end may know of a job, in order to choose hardware for it."""

    out: UPath
    hours: dict[str, float] | None = None  # planned, by target; one that is missing does not fit
    is_merge: bool = False  # its speed follows the number of hosts, and it needs no particular one
    hosts: int | None = None  # from --hosts
    members: tuple[str, ...] = ()  # of the `Report` with which this attempt's driver was started
    persistent: bool = False  # the cluster outlives the job


@dataclass(frozen=True)
class Progress:
    """How a running job stands, for the choice of whether a restart on other hardware pays."""

    seconds_left: float | None  # at its present speed; None while that is not known, or it must not be restarted
    restart_seconds: float  # what its last start took

    def restart_pays(self, speed: float, new_speed: float) -> bool:
        """Whether a restart at the new speed saves more time than it costs."""
        if not speed:
            return True
        seconds = HORIZON_SECONDS if self.seconds_left is None else min(HORIZON_SECONDS, self.seconds_left)
        return seconds * (1 - speed / new_speed) > PAYBACK * self.restart_seconds


@dataclass(frozen=True)
class Driver:
    """The process that runs a job: `python ARGUMENTS` on the Ray head, with RAY_ADDRESS and Ray's token set."""

    id: str  # of this attempt: up to 40 lower-case letters, digits and hyphens
    arguments: list[str]  # none needs quoting
    environment: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # more variables, never to be shown


class Backend(Policy):
    """A cluster file. `name` says which cluster: up to 30 lower-case letters, digits and hyphens.

    Every method may be called again, by another process, so a back end finds what it made by name and stores
    nothing. A GraftError ends the job. An OSError counts as transient, and the call is retried.
    """

    controller: str = Field(default="local", pattern=r"^(local|ssh://.+)$")
    carry_inputs: bool | None = None  # copy local inputs into OUT; by default, if that is in a bucket
    notify: str | None = Field(default=None, min_length=1)  # a shell command, run on the controller's machine
    is_login_node: ClassVar[bool] = False  # the controller's machine is shared, so nothing heavy may run on it
    poll_seconds: ClassVar[float] = 0.25  # the shortest pause between two polls of a cluster
    controller_extra: ClassVar[str] = ""  # the extra of graft that a controller on another machine needs
    services: ClassVar[tuple[str, ...]] = ()  # whose credentials the controller needs to reach the cluster

    @property
    def makes_clusters(self) -> bool:
        return type(self).up is not Backend.up

    @property
    def has_own_graft(self) -> bool:
        """Whether the driver may be another graft than the controller's, so that it must compare their code."""
        return False

    def driver_variables(self) -> dict[str, str]:
        """The variables that a driver gets from its back end."""
        return {}

    def target(self) -> str | None:
        """The hardware as `graft plan` names it, if the file says."""
        return None

    def host_count(self) -> int | None:
        """How many nodes the driver should wait for, if the file says."""
        return None

    def shapes(self) -> list[Shape]:
        """All the hardware that the file allows, in any region."""
        return [Shape(self.target(), self.host_count())]

    def usable_shapes(self, out: UPath) -> list[Shape]:
        """Those of `shapes` that a job which writes to `out` may get."""
        return self.shapes()

    def check_deadline(self) -> None:
        """Refuses a launch that the deadline leaves no time for."""
        now = time.time()
        if self.deadline and now >= self.for_launch(now).wrap_up_time:
            cause = f"The cluster file's `deadline`, {self.deadline:%Y-%m-%d %H:%M} UTC, is past or leaves no time."
            raise InputError(cause, "Set a later one, or remove it.")

    def check(self, places: list[UPath]) -> None:
        """Raises InputError if a job that writes to `places[0]`, and reads the rest, should not start. May be []."""

    def check_places(self, places: list[UPath]) -> None:
        """The part of `check` that does not contact the cluster, so that a dry run can make it too."""

    def ask_hosts(self, name: str, arguments: list[str]) -> dict[str, str | GraftError]:
        """What `python ARGUMENTS` prints on each host that exists now; nothing where graft is not installed yet."""
        return {}

    @abstractmethod
    def describe(self, name: str, driver: Driver) -> dict[str, str]:
        """Every request, script and manifest that `up` and `submit` would send, by title. Contacts nothing."""

    def names(self) -> list[str]:
        """The clusters that graft has made with these settings, and not yet released."""
        return []

    def state(self, name: str) -> Report:
        """Reports on the cluster, and changes nothing. By default it is always there, or a scheduler makes it."""
        return Report(State.RUNNING)

    def assign(self, name: str, workload: Workload) -> None:
        """Tells the back end what the cluster is for. Called before every attempt."""

    def up(self, name: str) -> Report:
        """Takes the cluster a step nearer to RUNNING, without waiting in a queue. After ENDED comes `drop_lost`."""
        return self.state(name)

    def improve(self, name: str, progress: Progress) -> str | None:
        """Seeks better hardware while a driver runs. Returns a sentence that names it, once a restart on it pays."""
        return None

    def drop_lost(self, name: str) -> None:
        """Releases what is lost of an ENDED cluster, so that `up` can replace it."""
        self.down(name)

    def drop_faulty(self, name: str, addresses: list[str]) -> None:
        """Releases the hardware of these hosts, or all that is in use if none is named, so that `up` replaces it."""
        self.down(name)

    def down(self, name: str) -> None:
        """Releases the cluster, and returns once it has gone."""

    @abstractmethod
    def submit(self, name: str, driver: Driver) -> None:
        """Starts the driver, or queues it, so that it outlives this process. Called only while it is ABSENT."""

    @abstractmethod
    def driver_state(self, name: str, driver: Driver) -> Report:
        """Reports on the driver. One that its scheduler will start again is WAITING, not ENDED."""

    @abstractmethod
    def cancel(self, name: str, driver: Driver) -> None:
        """Ends the driver in any state, and removes what `submit` made. Called after every attempt."""
