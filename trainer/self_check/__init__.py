"""Starts a job's devices with only those kernels and compiler flags that work on them.

A bad flag or kernel can abort or hang its process. So each host runs the checks in a child process, on one chip,
before it opens its devices. What fails on any host is replaced by the plain version on all of them.
"""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.core.progress import begin, note, warn
from graft.core.storage import Json
from graft.models.architecture import Architecture
from graft.trainer import hardware
from graft.trainer.compute import with_tpu_flags
from graft.trainer.config import TrainConfig
from graft.trainer.devices import exchange, has_started, use_devices
from graft.trainer.planning.estimates import StepPlan
from graft.trainer.planning.step_plan import choose_kernels, require_fit
from graft.trainer.self_check.kernels import STATE, Check, Request, Results, pending_checks, without_failed
from graft.trainer.topology import Topology

CHECKED_PLATFORMS = ("tpu", "gpu")
CHILD = (sys.executable, "-P", "-m", "graft.trainer.self_check.child")
CHILD_SECONDS = 240

_FALLBACKS = {
    Check.FLAGS: ("graft's TPU compiler flags", "without them"),
    Check.TUNED_ATTENTION: ("the attention kernel's settings for this chip", "with its plain settings"),
    Check.ATTENTION: ("the attention kernel", "with XLA's attention"),
    Check.EXPERTS: ("the expert kernel", "with the plain one"),
}
_DIAGNOSES = (r"^F\d{4} .*", r"(?i)^.*(?:error|fail).*")  # XLA's fatal line, or else any complaint
# A process starts JAX once. Later work in it has the same flags, and must not try a kernel that killed a child.
_flags_at_start: dict[str, str] = {}
_earlier_results: dict[tuple, Results] = {}


@dataclass
class SelfCheck:
    """The checks of one job on this host. Every host calls each method."""

    request: Request
    host: Host
    results: Results = field(default_factory=dict)
    seconds: float = CHILD_SECONDS * 4  # for all the child processes together

    @contextmanager
    def use_devices(self, cache_dir: str | None = None) -> Iterator[Topology]:
        """Runs the checks, and starts JAX for the work in the block."""
        with use_devices(self.request.config.accelerator, self.host, cache_dir, self._before_start) as topology:
            if topology.chip.platform in CHECKED_PLATFORMS:
                self.check_here(topology)
            yield topology

    def check_here(self, topology: Topology) -> None:
        """Runs in this process the checks that no child could run, and says what came of all."""
        begin("checking kernels")
        for check, run in pending_checks(self.request, topology.chip, self.results):
            self.results[check] = run()
        self._agree()
        for check, failure in self.results.items():
            if failure:
                what, instead = _FALLBACKS[check]
                warn(f"The self-check of {what} failed: {failure.rstrip('.')}. The job goes on {instead}.")
        if self.results and not any(self.results.values()):
            note(f"The self-check passed: {', '.join(self.results)}.")

    def plan(self, config: TrainConfig, arch: Architecture, topology: Topology) -> StepPlan:
        """Plans the step without the kernels that failed. Raises InputError if it does not fit."""
        plan = require_fit(config, arch, topology)
        chosen = choose_kernels(config, arch, topology.chip)
        working = without_failed(chosen, self.results)
        if working == chosen:
            return plan
        try:
            return require_fit(config, arch, topology, working)
        except InputError as error:
            cause = f"A kernel failed its self-check, and the job does not fit with the plain one. {error.cause}"
            raise InputError(cause, f"{error.mend} `graft doctor --bench` writes a bug report.") from None

    def _before_start(self, platform: str) -> None:
        if platform not in CHECKED_PLATFORMS:
            return
        config = self.request.config
        kernels = (self.request.arch, config.sequence_length, config.precision, config.attention)
        if has_started():
            self.results = _earlier_results.get(kernels, {})
        else:
            own = os.environ.get("LIBTPU_INIT_ARGS", "")
            flags = with_tpu_flags(own, hardware.tpu_generation())
            _flags_at_start.clear()
            _flags_at_start.update(self._check_in_children(platform, flags if flags != own.strip() else None))
        _earlier_results[kernels] = self.results
        os.environ.update(_flags_at_start)

    def _check_in_children(self, platform: str, flags: str | None) -> dict[str, str]:
        """Returns the variables with which JAX should start."""
        deadline = time.monotonic() + self.seconds
        variables = {"LIBTPU_INIT_ARGS": flags} if flags else {}
        failure = self._run_children(platform, variables, deadline)
        failure_without_flags = None if flags else failure
        if "failed" in exchange("flags", "failed" if failure else "passed", self.host) and flags:
            variables = {}  # on every host
            if not self.results.get(Check.TUNED_ATTENTION):  # large blocks may have passed only thanks to the flags
                self.results.pop(Check.TUNED_ATTENTION, None)
            failure_without_flags = self._run_children(platform, variables, deadline)
        if failure_without_flags:
            untried = ", and graft's compiler flags stay off" if flags else ""
            reason = f"The self-check cannot run in a process of its own: {failure_without_flags}."
            warn(f"{reason} It runs in the job's{untried}.")
        elif flags:
            self.results[Check.FLAGS] = failure
        return variables

    def _run_children(self, platform: str, variables: dict[str, str], deadline: float) -> str | None:
        """Starts children until every kernel has a result. Returns why, if a child cannot run even plain code."""
        alone = hardware.single_host_tpu_env(1) if platform == "tpu" else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        while True:
            begin("checking kernels")
            seconds = min(CHILD_SECONDS, deadline - time.monotonic())
            state, death = _run_child((self.request, self.results), os.environ | alone | variables, seconds)
            if state is None:
                return death
            added = {Check(check): failure for check, failure in state["results"].items() if check not in self.results}
            if state["running"]:
                added[Check(state["running"])] = death
            self.results |= added
            if not any(added.values()):
                return None

    def _agree(self) -> None:
        for index, text in enumerate(exchange("kernels", json.dumps(self.results), self.host)):
            for check, failure in json.loads(text).items():
                if failure and not self.results.get(Check(check)):
                    self.results[Check(check)] = f"on host {index}, {failure}"


def _run_child(work: tuple[Request, Results], variables: dict[str, str], seconds: float) -> tuple[Json | None, str]:
    """Returns the last state that the child reported, and how it ended."""
    try:
        done = subprocess.run(CHILD, input=pickle.dumps(work), env=variables, capture_output=True, timeout=seconds)
        output, errors = done.stdout, done.stderr.decode(errors="replace")
        matches = (re.findall(pattern, errors, re.MULTILINE) for pattern in _DIAGNOSES)
        said = next((f" ({lines[-1].strip()[:300]})" for lines in matches if lines), "")
        how = f"signal {-done.returncode}" if done.returncode < 0 else f"exit code {done.returncode}"
        death = f"its process ended with {how}{said}"
    except subprocess.TimeoutExpired as late:
        output, death = late.stdout or b"", f"it gave no answer in {max(0, seconds):.0f} seconds"
    states = [line.removeprefix(STATE) for line in output.splitlines() if line.startswith(STATE)]
    return json.loads(states[-1]) if states else None, death
