"""What a job does: its command's checks, which of its parts need the cluster, and the work itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from graft.core.config import validate
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import read_record
from graft.core.storage import Json
from graft.launch.control.job import Job, Part
from graft.launch.supervision.policy import Policy


class _Train:
    def __init__(self, job: Job) -> None:
        from graft.commands import train

        self.job, self.command = job, train
        self.config = validate(train.TrainConfig, job.settings["train"]["train"], "train")

    def check(self) -> Json:
        finished = self.command.preflight(self.config, self.job.out)
        return {"folder": str(self.job.path), "finished": finished is not None}

    def divide(self, plan: Json) -> tuple[Job, list[Part]]:
        return self.job, [] if plan["finished"] else ["before", "cluster"]

    def perform(self, hosts: Hosts) -> Json:
        if self.job.part == "before":
            self.command.prepare(self.config, self.job.out)
            return {}
        return self.command.train(self.config, self.job.out, hosts, self.job.options.get("profile", False))


class _Merge:
    def __init__(self, job: Job) -> None:
        from graft.commands import merge

        self.job, self.command = job, merge
        self.configs = [validate(merge.MergeConfig, body["merge"], "merge") for body in job.settings.values()]

    def check(self) -> Json:
        return self.command.dry_run(self.configs[0], self.job.out) if self._single else self._all(THIS_PROCESS, True)

    def divide(self, plan: Json) -> tuple[Job, list[Part]]:
        from graft.merge.job import is_finished

        finished = is_finished(read_record(self.job.path), self.job.path) and not self.configs[-1].check
        return self.job, [] if finished else ["cluster"]

    def perform(self, hosts: Hosts) -> Json:
        return self.command.merge(self.configs[0], self.job.out, hosts) if self._single else self._all(hosts, False)

    @property
    def _single(self) -> bool:
        return len(self.configs) == 1

    def _all(self, hosts: Hosts, dry: bool) -> Json:
        return self.command.merge_all(self.configs, self.job.out, self.job.options.get("intermediates"), hosts, dry)


class _Run:
    def __init__(self, job: Job) -> None:
        from graft.pipeline.recipes import Recipe, Stage, parts, run

        self.job, self.command, self.parts = job, run, parts
        stages = [Stage(name, *entry) for name, body in job.settings.items() for entry in body.items()]
        self.recipe = Recipe(job.options["name"], {stage.name: stage for stage in stages})

    def check(self) -> Json:
        return self.command.plan_recipe(self.recipe, self.job.out)

    def divide(self, plan: Json) -> tuple[Job, list[Part]]:
        from graft.pipeline.recipes.folder import RunFolder

        to_do = [name for name, stage in plan["stages"].items() if stage["action"] != "skip"]
        last = self.parts.last_on_cluster(self.recipe, to_do)
        finish_ids = RunFolder(self.recipe, self.job.out).finish_ids()
        if last is None:
            return self.job, ["after"] if to_do else []
        if last == to_do[-1]:
            return replace(self.job, finish_ids=finish_ids), ["before", "cluster"]
        return replace(self.job, finish_ids=finish_ids, last_on_cluster=last), ["before", "cluster", "after"]

    def perform(self, hosts: Hosts) -> Json:
        job, recipe = self.job, self.recipe
        if job.part == "before":
            self.parts.run_before(recipe, job.out)
            return {}
        last = job.last_on_cluster if job.part == "cluster" else None
        return self.command.run_recipe(recipe, job.out, hosts, job.finish_ids, last)


def work_of(job: Job) -> _Run | _Train | _Merge:
    """`check` gives what --dry-run prints. `divide` gives the job's parts, or none if it is finished."""
    return _Run(job) if job.command == "run" else _Train(job) if job.command == "train" else _Merge(job)


def perform(job: Job) -> Json:
    with _hosts(job) as hosts:
        return work_of(job).perform(hosts)


@contextmanager
def _hosts(job: Job) -> Iterator[Hosts]:
    if job.part in ("before", "after") or (job.part == "all" and job.command != "run" and job.hosts is None):
        yield THIS_PROCESS
        return
    from graft.launch.clusters.joined import JoinedCluster
    from graft.launch.hosts import ray_hosts

    cluster = JoinedCluster(job.nodes) if job.part == "cluster" else None
    with ray_hosts(job.hosts, cluster, Policy(**job.policy)) as hosts:
        if job.local_inputs:  # a host looks for the paths that its work holds
            list(hosts.spread(partial(_hold, [Path(path) for path in job.local_inputs]), range(hosts.count)))
        yield hosts


def _hold(paths: list[Path], host: int) -> None:
    pass
