"""Plans a job's training runs on each shape of hardware that it may get, before anything is queued."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from graft.core.errors import InputError, Problems
from graft.core.sizes import format_size
from graft.core.storage import Json
from graft.launch.clusters.backend import Shape
from graft.launch.regions import region_of
from graft.trainer.topology import CHIPS, Topology, parse_target

if TYPE_CHECKING:
    from graft.trainer.planning.run import PlannedRun

Runs = Mapping[str, "PlannedRun"]  # by the name of their stage

INSTALL_BYTES = {"tpu": 2e9, "gpu": 5e9, "cpu": 1.5e9}  # the least that graft's environment takes on a host


@dataclass
class Forecast:
    """How a job would do on one shape."""

    shape: Shape
    refusals: list[InputError] = field(default_factory=list)
    hours: float | None = None  # of training, from the first step
    hours_left: float | None = None
    bytes_per_chip: int | None = None  # of the run that needs the most
    available_bytes_per_chip: int | None = None

    def to_json(self) -> Json:
        shape = self.shape
        return {
            "target": shape.target,
            "zone": shape.zone,
            "region": shape.zone and region_of(shape.zone),
            "spot": shape.spot,
            "fits": not self.refusals,
            "hours": self.hours,
            "bytes_per_chip": self.bytes_per_chip,
            "available_bytes_per_chip": self.available_bytes_per_chip,
            "refused": [error.cause for error in self.refusals],
            "advice": [error.mend for error in self.refusals],
        }


def rank(runs: Runs, shapes: Sequence[Shape], mfu: float | None = None, hosts: int | None = None) -> list[Forecast]:
    """Forecasts each shape. The fastest comes first. The refused ones come last, from the roomiest on.

    With `hosts`, the job uses only that many of a shape's hosts.
    """

    def order(each: Forecast) -> tuple[bool, float, int, bool]:
        topology = topology_of(each.shape)
        islands = topology.islands if topology else 1
        slice_memory = topology.chip.memory * topology.devices / topology.slices if topology else 0
        return bool(each.refusals), -slice_memory if each.refusals else each.hours or 0, islands, bool(each.shape.spot)

    forecasts: dict[Shape, Forecast] = {}
    for hardware in map(_anywhere, shapes):
        if hardware not in forecasts:
            used = _on_hosts(hardware, hosts)
            forecasts[hardware] = forecast(runs, used, topology_of(used), mfu)
    return sorted((replace(forecasts[_anywhere(shape)], shape=shape) for shape in shapes), key=order)


def forecast(runs: Runs, shape: Shape, topology: Topology | None, mfu: float | None = None) -> Forecast:
    """Makes the checks that the runs themselves would make on this hardware, as far as it is known."""
    if not runs:
        return Forecast(shape)
    from graft.trainer.planning.estimates import bytes_per_chip
    from graft.trainer.planning.speed import ASSUMED_MFU, seconds_per_step
    from graft.trainer.planning.step_plan import check_accelerator, plan_step, require_fit
    from graft.trainer.planning.storage import check_host_memory

    platform = topology.chip.platform if topology else shape.platform
    problems, planned = Problems(), []
    for name, run in runs.items():
        config, arch = run.config, run.arch
        if config.accelerator == "cpu" and platform != "cpu":  # it leaves the accelerators unused, as it was told to
            continue
        with problems.checking(f"stage `{name}`" if name else ""), Problems() as of_run:
            if platform:
                check_accelerator(config, platform, shape.target or "the cluster")
            if shape.host_memory and shape.hosts and platform != "cpu":
                with of_run.checking():
                    check_host_memory(run, shape.hosts, shape.host_memory)
            if topology:
                planned.append((run, require_fit(config, arch, topology)))
            elif shape.gpus_per_host and shape.hosts:  # a batch or a mesh that suits no GPU
                plan_step(config, arch, Topology(CHIPS["b200"], shape.gpus_per_host * shape.hosts, nodes=shape.hosts))
    result = Forecast(shape, list(problems.errors.values()))
    if topology and planned and not result.refusals:
        result.bytes_per_chip = max(bytes_per_chip(run.config, run.arch, plan) for run, plan in planned)
        result.available_bytes_per_chip = int(topology.chip.memory)
        if topology.chip.flops:
            per_step = [
                (run, seconds_per_step(run.config, run.arch, plan, topology, mfu or ASSUMED_MFU) / 3600)
                for run, plan in planned
            ]
            result.hours = sum(run.steps * hours for run, hours in per_step)
            result.hours_left = sum(run.steps_left * hours for run, hours in per_step)
    return result


def check_host_disk(shape: Shape, model_bytes: int) -> None:
    """Refuses hosts whose own disk cannot hold graft and the models that they download."""
    needed = INSTALL_BYTES[shape.platform or "cpu"] + model_bytes
    if shape.host_disk and needed > shape.host_disk:
        purpose = "graft and a copy of a model" if model_bytes else "graft"
        raise InputError(
            f"Each host needs {format_size(needed)} of disk for {purpose}, and has {format_size(shape.host_disk)}.",
            "Give the hosts more (`disk` in a Kubernetes file). Or remove eval stages, and train a model in a bucket.",
        )


def topology_of(shape: Shape) -> Topology | None:
    """Returns the shape's devices, or None if the planner has no figures for them."""
    try:
        return parse_target(shape.target) if shape.target else None
    except InputError:
        return None


def _on_hosts(shape: Shape, hosts: int | None) -> Shape:
    """Returns the part of a shape that has this many hosts."""
    if not hosts or hosts == shape.hosts:
        return shape
    topology = topology_of(shape)
    if not topology or not shape.hosts:
        return replace(shape, target=None, hosts=hosts)
    devices = topology.devices * hosts // shape.hosts
    slices, nodes = (max(1, count * hosts // shape.hosts) for count in (topology.slices, topology.nodes))
    return replace(shape, target=Topology(topology.chip, devices, slices, nodes).target, hosts=hosts)


def _anywhere(shape: Shape) -> Shape:
    return replace(shape, zone=None, spot=None)
