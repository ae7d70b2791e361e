"""The checks that a launch and its dry run share. They report all problems together, before anything is queued."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING

from graft.core.config import list_refs
from graft.core.corpus import find_files
from graft.core.errors import InputError, Problems
from graft.core.hosts import usable_cores
from graft.core.storage import Json, is_bucket, is_folder
from graft.launch.clusters import ClusterFile
from graft.launch.control.capacity import Forecast, Runs, check_host_disk, rank
from graft.launch.control.inputs import Inputs, inputs_folder
from graft.launch.control.job import Job
from graft.launch.control.reach import Unreachable, references
from graft.launch.control.storage_cost import check_storage_cost

if TYPE_CHECKING:
    from graft.trainer.planning.data_preview import DataPreview

MAX_LOCAL_HOSTS = 64  # or one for each core, if that is more


@dataclass
class Preflight:
    """Checks a job, its folder and its cluster. It leaves out what depends on a service that is `unreachable`."""

    job: Job
    cluster: ClusterFile | None
    unreachable: Unreachable = field(default_factory=lambda: Unreachable({}))
    # Set by `check`, as far as it gets.
    plan: Json | None = None  # the command's own
    runs: Runs = field(default_factory=dict)
    ranking: list[Forecast] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sees_out = not self.unreachable.blocks(self.job.out)
        self.sees_inputs = not (self.unreachable.reasons and any(map(self.unreachable.blocks, references(self.job))))
        self.inputs = Inputs(self.job, is_new=not self.sees_out)
        self.uploads = uploads_of(self.inputs, self.cluster)

    def check(self, contact_cluster: bool) -> None:
        """Raises every problem. A changed source is refused here, before an upload replaces its copy."""
        job = self.uploads.job_before_upload if self.uploads else self.job
        with Problems() as problems:
            with problems.checking():
                check_host_count(job, self.cluster)
            if self.uploads:
                with problems.checking():
                    self.uploads.check_copyable()
            with problems.checking():
                self._check_command(job)
            self._find_runs(job)
            if self.cluster:
                with problems.checking():
                    self.cluster.backend.check_deadline()
                with problems.checking():
                    self._check_places(self.cluster, contact_cluster)
                with problems.checking():
                    self._check_shapes(job, self.cluster)
            if self.sees_out and self.runs:
                check_storage_cost(job, self.runs)

    @property
    def hours(self) -> dict[str, float] | None:
        """The hours of training on each target that fits, for the controller to choose by."""
        return {each.shape.target: each.hours for each in self.ranking if each.shape.target and each.hours} or None

    def preview_data(self, only_longer_context: bool = False) -> dict[str, "DataPreview"]:
        """Samples each run's texts, and says what share of the tokens will lie at long positions."""
        previews = {}
        for name, run in self.runs.items() if self.sees_inputs else ():
            if run.config.sequence_length > run.old_context or not only_longer_context:
                from graft.trainer.planning.data_preview import long_position, preview_data, report_long_positions

                with suppress(InputError):  # which `check` or the job reports
                    previews[name or "train"] = preview = preview_data(run)
                    if long_position(run):
                        report_long_positions(run, preview.share_long)
        return previews

    def _check_command(self, job: Job) -> None:
        if not self.sees_out:
            self.unchecked.append(f"what {job.out} holds, and its region and settings")
        if self.sees_inputs and self.sees_out:
            self.plan = job.command.dry_run(job.out)
        elif self.sees_inputs:
            job.command.check()
        else:
            self.unchecked.append("the models and the texts, and so each stage's settings")
            with Problems() as problems:
                for text in (text for config in job.command.configs for text in list_refs(config, "text")):
                    with problems.checking():
                        if not self.unreachable.blocks(text):
                            find_files(text)

    def _find_runs(self, job: Job) -> None:
        if not self.sees_inputs and any(map(self.unreachable.blocks, references(job, models_only=True))):
            self.unchecked.append("the memory, the hours and the storage")
            return
        runs = job.command.training_runs(job.out if self.sees_out else None)
        self.runs = {name: run for name, run in runs.items() if run}
        self.unchecked += [f"the memory of `{name}`, whose depth a merge changes" for name in runs if not runs[name]]

    def _check_places(self, cluster: ClusterFile, contact_cluster: bool) -> None:
        places = [self.job.path, *self.inputs.used_in_place] if self.sees_out else []
        check = cluster.backend.check if contact_cluster else cluster.backend.check_places
        check([place for place in places if not self.unreachable.blocks(str(place))])

    def _check_shapes(self, job: Job, cluster: ClusterFile) -> None:
        """Refuses the job only if every shape that it may get would refuse it."""
        shapes = cluster.backend.shapes()
        with suppress(InputError):  # a bucket in the wrong region, which `_check_places` reports
            shapes = (cluster.backend.usable_shapes(job.path) if self.sees_out else []) or shapes
        large_enough = [shape for shape in shapes if (shape.hosts or job.hosts or 0) >= (job.hosts or 0)]
        ranking = rank(self.runs, large_enough or shapes, hosts=job.hosts)
        if self.sees_inputs:
            self._check_disks(job, ranking)
        self.ranking = [each for each in ranking if not each.refusals] or ranking[:1]
        others = " No other shape is accepted either." if len({each.shape.target for each in ranking}) > 1 else ""
        with Problems() as problems:
            for error in self.ranking[0].refusals:
                problems.add(error.cause + others, error.mend)

    def _check_disks(self, job: Job, ranking: list[Forecast]) -> None:
        """Marks the shapes whose hosts have too little disk as refused."""
        download_bytes = cache(partial(job.command.download_bytes, job.out, self.plan))
        for each in ranking:
            if each.shape.host_disk and not each.refusals:
                try:
                    check_host_disk(each.shape, download_bytes((job.hosts or each.shape.hosts) == 1))
                except InputError as error:
                    each.refusals, each.hours = [error], None


def uploads_of(inputs: Inputs, cluster: ClusterFile | None) -> Inputs | None:
    """Returns the job's inputs if it reads copies of them. A job that began with copies always goes on with them."""
    wanted, out = False, inputs.job.path
    if cluster:
        wanted = is_bucket(out) if cluster.backend.carry_inputs is None else cluster.backend.carry_inputs
    return inputs if wanted or (not inputs.is_new and is_folder(inputs_folder(out))) else None


def check_host_count(job: Job, cluster: ClusterFile | None) -> None:
    most = cluster.backend.host_count() if cluster else max(MAX_LOCAL_HOSTS, usable_cores())
    if most and job.hosts and job.hosts > most:
        limit = f"the cluster has {most}" if cluster else f"this machine can run at most {most}"
        raise InputError(f"--hosts is {job.hosts}, and {limit}.", "Lower it, or leave it out.")
