"""What a back end provides: a Ray cluster, and a process on its head. It knows nothing of the work."""

from abc import abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar

from pydantic import Field
from upath import UPath

from graft.core.errors import GraftError
from graft.launch.policy import Policy

INTERRUPTED = 75  # the driver's exit code after a signal or a lost node: start it again, and it resumes
SECRETS_FILE = "GRAFT_SECRETS_FILE"  # may name a JSON file of variables, which the driver adds to its own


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


@dataclass(frozen=True)
class Driver:
    """The process that runs a job: `python ARGUMENTS` on the Ray head, with RAY_ADDRESS and Ray's token set."""

    id: str  # of this attempt: up to 40 lower-case letters, digits and hyphens
    arguments: list[str]  # none needs quoting
    environment: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # more variables, never to be shown


class Backend(Policy):
    """A cluster file. `name` says which cluster: up to 30 lower-case letters, digits and hyphens.

    Every method may be called again, by another process, so a back end finds what it made by name and remembers
    nothing. A GraftError ends the job. An OSError counts as transient, and the call is retried.
    """

    controller: str = Field(default="local", pattern=r"^(local|ssh://.+)$")
    carry_inputs: bool | None = None  # copy local inputs into OUT; by default, if that is in a bucket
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

    def up(self, name: str) -> Report:
        """Takes the cluster a step nearer to RUNNING, without waiting in a queue. After ENDED comes `down`."""
        return self.state(name)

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
