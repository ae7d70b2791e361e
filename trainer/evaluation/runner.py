"""Runs work on a model, in this process or on all of a job's hosts. Only the processes that do the work import JAX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS, Host, Hosts, Result, Task
from graft.core.progress import note
from graft.models.architecture import Architecture
from graft.models.fingerprint import fingerprint_reference
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.trainer.evaluation.config import DeviceSettings
from graft.trainer.evaluation.suite import Scores, Suite
from graft.trainer.hardware import single_host_tpu_env, temporary_env

if TYPE_CHECKING:
    from graft.trainer.layerwise import LayerwiseModel

# Newer TPU hosts set these, in place of the bounds of a host.
_ONE_TPU_PROCESS = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}


@dataclass
class Runner:
    """A model and how to run it. Weights that it holds in this process stay there for the next piece of work."""

    model: Model | str  # each host opens a reference for itself
    settings: DeviceSettings
    arch: Architecture | None = None  # spares a host the import of transformers
    announces: bool = True
    _loaded: "LayerwiseModel | None" = field(default=None, init=False, repr=False)

    def run(self, work: Callable[["LayerwiseModel"], Result], hosts: Hosts = THIS_PROCESS) -> Result:
        """Runs the same work on every host, with the model spread over their devices."""
        results, contents = zip(*hosts.together(partial(self._on_host, work)), strict=True)
        if len({content for each in contents for content in each}) > 1:
            cause = f"{self.model} changed while it was being read, or differs between the hosts."
            raise InputError(cause, "Give every host the same files, let any writing to them end, and run again.")
        return results[0]

    @contextmanager
    def loaded(self, host: Host | None = None) -> Iterator["LayerwiseModel"]:
        with temporary_env():  # importing JAX sets variables too
            from graft.trainer.evaluation.loading import describe_run, load_model, using

            with using(self.settings, host or Host()) as topology:
                if not self._loaded:
                    model = open_model(self.model) if isinstance(self.model, str) else self.model
                    self._loaded = load_model(model, self.arch, self.settings, topology)
                    if self.announces:
                        note(describe_run(self._loaded, topology))
                yield self._loaded

    def _on_host(self, work: Callable[["LayerwiseModel"], Result], host: Host) -> tuple[Result, list[object]]:
        before = self._content()
        with self.loaded(host) as model:
            result = work(model)
        return result, [before, self._content()]

    def _content(self) -> object:
        return fingerprint_reference(self.model).content if isinstance(self.model, str) else None


def score_model(
    model: Model,
    suite: Suite,
    settings: DeviceSettings,
    arch: Architecture | None = None,
    advance: Callable[[float], None] = lambda size: None,
) -> Scores:
    """Scores an opened model on this host. It reads each layer once, through `model.weights`, and keeps none.

    Models of one architecture share their compiled programs. `advance` gets bytes of text as they are scored.
    """
    with Runner(model, settings.model_copy(update={"memory": 0}), arch, announces=False).loaded() as loaded:
        from graft.trainer.evaluation.scoring import score_suite

        return score_suite(loaded, suite, advance)


def without_other_hosts(hosts: int) -> AbstractContextManager:
    """Lets a task of `Hosts.spread` start JAX alone, on one of so many hosts. A TPU host would wait for its slice."""
    return temporary_env(single_host_tpu_env(1) | _ONE_TPU_PROCESS if hosts > 1 else {})


@dataclass(frozen=True)
class AnyOneHost:
    """Shows a job's hosts as one. Its work goes to whichever is free, and so does not wait for a host that is lost."""

    hosts: Hosts
    count = 1

    @property
    def cores(self) -> int:
        return self.hosts.cores

    def together(self, work: Callable[[Host], Result]) -> list[Result]:
        return [result for _, result in self.spread(work, [Host()])]

    def spread(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[tuple[int, Result]]:
        return self.hosts.spread(partial(_alone, self.hosts.count, work), tasks)


def _alone(hosts: int, work: Callable[[Task], Result], task: Task) -> Result:
    with without_other_hosts(hosts):
        return work(task)
