"""The driver: the process, on the Ray head or on this machine, that makes one attempt at a job. Usage: ENCODED_JOB

Saved batch scripts and manifests start this module by name.
"""

import json
import os
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from graft import __version__
from graft.core.errors import GraftError, InputError, Problems, describe
from graft.core.hosts import THIS_PROCESS
from graft.core.lease import InUse, exit_on_lost_lease, hold
from graft.core.output import PRIVATE
from graft.core.process import own_process, survive_lost_terminal
from graft.core.storage import Json, is_local
from graft.launch.clusters.backend import INTERRUPTED, SECRETS_FILE
from graft.launch.control.deadline import run_until_deadline
from graft.launch.control.host_inputs import check_local_inputs
from graft.launch.control.inputs import Inputs, work_folders
from graft.launch.control.job import Job
from graft.launch.control.job_state import ControllerState, JobRecord, Outcome
from graft.launch.control.reporter import StatusReporter, is_replaced
from graft.launch.environment import EXPECTED_CODE, for_workers, redact_secrets, set_variables
from graft.launch.failures import FailureKind
from graft.launch.policy import Policy
from graft.launch.ssh.wheel import code_digest

PREDECESSOR_SECONDS = 120


def main() -> None:
    survive_lost_terminal()
    try:
        record = JobRecord.decode(sys.argv[1])
        with own_process():
            _set_up_or_report(record)
            reporter = StatusReporter(record.path, record.attempt)
            reporter.run(partial(_run_attempt, record, reporter))
    except GraftError as error:
        print(redact_secrets(describe(error)), file=sys.stderr)
        sys.exit(INTERRUPTED if FailureKind.of(error) is FailureKind.INTERRUPTED else error.exit_code)


def run_locally(job: Job, policy: Policy | None = None) -> Json:
    """Runs a whole job on this machine: in this process, or on local Ray workers for a recipe or `--hosts`."""
    if job.hosts is None and job.command.name != "run":
        return job.command.run(job.out, THIS_PROCESS)
    from graft.launch.hosts import ray_hosts

    with ray_hosts(job.hosts, policy=policy) as hosts:
        return job.command.run(job.out, hosts)


def _set_up_or_report(record: JobRecord) -> None:
    """Sets this process up. A refusal cannot be stored in OUT yet, so the controller reads it from the output."""
    try:
        with Problems() as problems, problems.checking(f"The driver cannot start on {socket.gethostname()}"):
            _set_up(record)
    except InputError as error:
        if record.attempt:
            print(redact_secrets(Outcome.of(error).to_line()), file=sys.stderr)
        raise


def _set_up(record: JobRecord) -> None:
    if record.version != __version__:
        raise InputError(f"it has graft {__version__}, not {record.version}.", "Install the same version there.")
    if EXPECTED_CODE in os.environ and os.environ[EXPECTED_CODE] != code_digest():
        raise InputError("it has other graft code than the launching machine.", "Install the same graft there.")
    if file := os.environ.pop(SECRETS_FILE, None):
        set_variables(json.loads(Path(file).read_bytes()))
    set_variables({name: path for name, path in record.path_variables.items() if os.path.exists(path)})
    with suppress(OSError):  # a job that names only buckets does not need it
        os.chdir(record.directory)
    if record.attempt:
        if ControllerState.read(record.path) is None:
            raise InputError(f"it cannot see {record.path}.", "Write to a bucket, or a disk that every host has.")
        if is_replaced(record.path, record.attempt):
            exit_on_lost_lease(record.path)


def _run_attempt(record: JobRecord, reporter: StatusReporter) -> Json:
    if missing := [path for path in record.local_inputs if not os.path.exists(path)]:
        fix = "Keep inputs in a bucket or on a disk that every host has, or set `carry_inputs: true` for the cluster."
        raise InputError(f"{socket.gethostname()} cannot see {', '.join(missing)}.", fix)
    if record.attempt > 1:
        _wait_for_predecessor(record)
    job, policy = Job.from_record(record), Policy(**record.policy)
    if record.part == "all":
        return run_locally(job, policy)
    if record.part == "cluster":
        return run_until_deadline(job, policy, partial(_run_on_cluster, job, record, policy, reporter))
    return job.command.run(job.out, THIS_PROCESS, record.part)


def _run_on_cluster(job: Job, record: JobRecord, policy: Policy, reporter: StatusReporter) -> Json:
    from graft.launch.control.stall import watch_driver
    from graft.launch.hosts import ray_hosts
    from graft.launch.ray_cluster import RunningCluster

    folders = [folder.path for folder in (job.path, *work_folders(job)) if is_local(folder)]
    shared_paths = [*record.local_inputs, *folders]
    enough_seconds = None if job.unfinished_training_runs() else policy.limits.node_seconds
    cluster = RunningCluster(record.nodes, for_workers(Inputs(job).worker_services), enough_seconds)
    with (
        ray_hosts(job.hosts, cluster, policy, shared_paths) as hosts,
        watch_driver(hosts, policy.limits, reporter.abort),
    ):
        if record.local_inputs:
            hosts.check_new_hosts(check_local_inputs(job, hosts, has_controller=record.attempt > 0))
        return job.command.run(job.out, hosts, "cluster")


def _wait_for_predecessor(record: JobRecord) -> None:
    """Waits until OUT is free. A driver on an abandoned cluster may still run, until it next reads OUT."""
    deadline = time.monotonic() + PREDECESSOR_SECONDS
    while time.monotonic() < deadline:
        with suppress(InUse), hold(record.path / PRIVATE):
            return
        time.sleep(2)


if __name__ == "__main__":
    main()
