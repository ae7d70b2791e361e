"""One driver's life, as the controller sees it: get a cluster, start the driver, watch it, and clear up."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from graft.core.errors import GraftError
from graft.core.storage import Json
from graft.launch.clusters.backend import Backend, Driver, Report, State
from graft.launch.control.job import Job
from graft.launch.control.journal import SILENT_SECONDS, is_alive, is_asked_to_stop, read_facts
from graft.launch.control.outcome import CANNOT_START, STOPPED, Outcome
from graft.launch.control.pace import insist, until
from graft.launch.failures import RESUME

FIRST_WORD_SECONDS = 1800  # for a running driver to speak: a batch job does its set-up first


@dataclass
class Attempt:
    backend: Backend
    name: str
    driver: Driver
    job: Job
    show_wait: Callable[[str | None], None]
    facts: Json = field(default_factory=dict)  # the driver's own, once it has written any
    stopping: bool = False
    due: float | None = None  # the driver's next word, by this machine's clock, so that no two need agree

    @property
    def useful_seconds(self) -> float:
        return self.facts.get("useful_seconds", 0)

    def run(self) -> Outcome:
        try:
            started = until(self._start, self.backend.look_seconds)
            return started if isinstance(started, Outcome) else until(self._watch, self.backend.look_seconds)
        finally:
            insist(self._clear)
            self.show_wait(None)

    def _start(self) -> Outcome | bool | None:
        self._read()
        if self.facts:  # an earlier controller started it
            return True
        if self.stopping:
            return STOPPED
        cluster = self.backend.up(self.name)
        if cluster.state == State.ENDED:
            return _lost(cluster)
        self.show_wait(cluster.detail or None)
        if cluster.state != State.RUNNING:
            return None
        if self.backend.driver_state(self.name, self.driver).state == State.ABSENT:
            self.backend.submit(self.name, self.driver)
        return True

    def _watch(self) -> Outcome | None:
        cluster = self.backend.state(self.name)
        driver = self.backend.driver_state(self.name, self.driver) if cluster.state == State.RUNNING else cluster
        self._read()  # after the look at the driver, which writes its outcome before it ends
        told = Outcome.recorded(self.facts)
        if driver.state == State.RUNNING:
            self.show_wait(None)
            self.due = self.due or time.monotonic() + FIRST_WORD_SECONDS
            silent = time.monotonic() > self.due
            return told or _crash(f"has been silent for over {SILENT_SECONDS} seconds.") if silent else None
        self.due = None
        if driver.state == State.WAITING:
            self.show_wait(driver.detail or None)
            if told and told.state not in ("interrupted", "crashed"):
                return told
            return STOPPED if self.stopping and not is_alive(self.facts) else None
        return self._explain_end(told, driver)

    def _explain_end(self, told: Outcome | None, driver: Report) -> Outcome:
        if told and told.state in ("finished", "refused", "stopped"):
            return told
        if self.stopping:
            return STOPPED
        if (cluster := self.backend.state(self.name)).state in (State.ENDED, State.ABSENT):
            return _lost(cluster)
        if told and told.state != "crashed":
            return told
        if refusal := re.search(f"({CANNOT_START}.*)\n *fix: (.*)", driver.detail):
            return Outcome("refused", [list(refusal.groups())])
        words = "".join(f"\n    {line}" for line in driver.detail.splitlines())
        return _crash(f"died. Its last output:{words}" if words else "died.")

    def _clear(self) -> None:
        state = self.backend.state(self.name).state
        if state == State.RUNNING:
            self.backend.cancel(self.name, self.driver)
        elif state == State.ENDED:
            self.backend.down(self.name)

    def _read(self) -> None:
        try:
            facts, self.stopping = read_facts(self.job.path, "driver"), is_asked_to_stop(self.job.path)
        except GraftError as error:  # which would end the job, and the driver may be well
            raise ConnectionError(error.cause) from None
        if facts.get("attempt") == self.job.attempt and facts != self.facts:
            self.facts, self.due = facts, time.monotonic() + SILENT_SECONDS


def _lost(cluster: Report) -> Outcome:
    return Outcome("interrupted", [[f"The cluster was lost. {cluster.detail}".strip(), RESUME]])


def _crash(what: str) -> Outcome:
    return Outcome("crashed", [[f"The driver {what}", RESUME]])
