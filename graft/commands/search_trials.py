"""Scores a search's candidates on any host, without writing them, and records each result for a later attempt."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from graft.commands.search_config import SearchConfig
from graft.commands.search_goal import Goal, Part
from graft.core.errors import InputError
from graft.core.hosts import Hosts
from graft.core.progress import Message, filtered
from graft.core.records import RecordFormat
from graft.core.storage import Json
from graft.merge.engine.on_demand import new_statistics
from graft.merge.model import MergedModel, merged_model
from graft.merge.plan import plan_merge
from graft.merge.search.ranges import Values
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.output import ModelOutput
from graft.trainer.evaluation.runner import AnyOneHost
from graft.trainer.evaluation.suite import Suite

SEARCH_RECORD = RecordFormat("search record")


class Candidate(NamedTuple):
    """A model to score: the merge at some values, the plain mean, or an input by its number."""

    part: Part
    kind: Literal["merge", "mean", "input"]
    values: Values | None = None
    input: int = 0

    @property
    def key(self) -> str:
        return json.dumps(self)


@dataclass(frozen=True)
class Scorer:
    """What a host needs in order to score candidates. It is sent with each one."""

    config: SearchConfig
    pins: Mapping[str, str]
    goal: Goal
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, candidate: Candidate) -> Json:
        """Returns the candidate's figures, and on the held-out part its `ratios`. If it is broken, returns `error`."""
        if self.attempt not in _sessions:
            _sessions.clear()
            _sessions[self.attempt] = _Session(self)
        session = _sessions[self.attempt]
        with filtered(session.is_new):
            _ = session.first  # a problem here is not the candidate's
            try:
                ratios = session.goal.measure(*session.open(candidate), candidate.part)
            except InputError as error:
                return {"error": error.joined().cause, "fix": error.joined().mend}
        return self.goal.figures(ratios) | ({"ratios": ratios} if candidate.part == "held_out" else {})

    def close(self) -> None:
        """Frees what this process has kept between candidates."""
        _sessions.pop(self.attempt, None)


class _Session:
    """What one process keeps from trial to trial: the open inputs, their statistics, and the tokenized data."""

    def __init__(self, scorer: Scorer) -> None:
        self.config, self.pins, self.goal = scorer.config, scorer.pins, scorer.goal
        self._suites: dict[Part, Suite] = {}
        self._said: set[str] = set()

    def is_new(self, event: object) -> bool:
        """Drops notes, which the checks have given already, and repeated warnings."""
        if not isinstance(event, Message):
            return True
        is_new = event.warning and event.text not in self._said
        self._said.add(event.text)
        return is_new

    @cached_property
    def first(self) -> MergedModel:
        merge = self.config.merge_at()
        model = merged_model("The merge", merge, plan_merge(merge, self.pins)).kept_locally()
        return replace(model, statistics=new_statistics(merge))

    @cached_property
    def _decoder(self) -> StoredDecoder:
        return open_decoder(self.first)

    def open(self, candidate: Candidate) -> tuple[StoredDecoder, Suite]:
        if candidate.kind == "merge":
            merge = self.config.merge_at(candidate.values)
            model = replace(self.first, settings=merge, plan=self.first.plan.with_parameters_of(merge))
            if candidate.part not in self._suites:
                self._suites[candidate.part] = self.goal.suite(self._decoder, candidate.part)
            return replace(self._decoder, model=model), self._suites[candidate.part]
        if candidate.kind == "mean":
            mean = self.config.plain_mean()
            decoder = open_decoder(merged_model("The plain mean", mean, plan_merge(mean, self.pins)))
        else:
            decoder = open_decoder(self.first.plan.inputs.models[candidate.input])
        return decoder, self.goal.suite(decoder, candidate.part)


_sessions: dict[str, _Session] = {}  # of the latest attempt


class Journal:
    """`.graft/search.json`: the result of each candidate that has been scored."""

    def __init__(self, folder: ModelOutput, scorer: Scorer, hosts: Hosts) -> None:
        self._folder, self._scorer, self._hosts = folder, scorer, AnyOneHost(hosts)
        self._path = folder.private / "search.json"
        self.results: dict[str, Json] = read_results(folder)

    def score(self, candidates: Sequence[Candidate]) -> Iterator[Json]:
        """Scores those that have no result yet, and yields each result once it is recorded."""
        left = list({each.key: each for each in candidates if each.key not in self.results}.values())
        for index, result in self._hosts.spread(self._scorer, left):
            self._folder.check_inputs()  # or the record would hold a score of other files
            self.results[left[index].key] = result
            SEARCH_RECORD.write(self._path, {"results": {k: v for k, v in self.results.items() if "error" not in v}})
            yield result


def read_results(folder: ModelOutput) -> dict[str, Json]:
    """Returns the recorded results. A failure is not among them, since its cause may have been mended."""
    return SEARCH_RECORD.read(folder.private / "search.json").get("results", {})
