"""The settings of `graft search`: a merge config in which numbers may be ranges, and a goal."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from graft.core.config import Size, validate
from graft.core.errors import InputError
from graft.core.storage import Json, Location, locate
from graft.core.yaml_files import read_yaml
from graft.merge.config import MergeConfig
from graft.merge.config_files import with_globs_expanded
from graft.merge.search.ranges import Range, Values, lift_ranges, searched_numbers, with_values
from graft.trainer.evaluation.config import GoalSettings

TASK_METRICS = ("accuracy", "accuracy_by_bytes", "answer_bits_per_byte")
LM_EVAL_LOSSES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte", "brier_score", "ter")


class SearchSettings(GoalSettings):
    """What a search minimizes, and how long it goes on. docs/searching.md describes the keys."""

    guessed_keys: ClassVar[Mapping[str, str]] = {"max_fevals": "trials", "n_trials": "trials", "task": "tasks"}

    trials: int = Field(20, gt=0, le=10_000)
    held_out: float = Field(0.25, gt=0, lt=1)
    text_bytes: Annotated[Size, Field(gt=0, le=10**8)] = 100_000  # of each text
    weights: dict[str, float] = Field(default={})
    metrics: dict[str, str] = Field(default={})
    population: Annotated[int, Field(ge=4, le=1000)] | None = None
    ranges: dict[str, Range] = Field(default={})  # by dotted key. Those that are written in place are moved here

    @model_validator(mode="after")
    def _has_a_goal(self) -> Self:
        names = [*self.text, *self.tasks, *self.lm_eval]
        if not any(self.weights.get(name, 1) for name in names):
            raise ValueError("Give at least one of `text`, `tasks` and `lm_eval`, with a weight that is not 0")
        if len(set(names)) < len(names):
            raise ValueError("Give each text and task a name of its own")
        if unknown := (self.weights.keys() - names) | (self.metrics.keys() - {*self.tasks, *self.lm_eval}):
            raise ValueError(f"Remove `{min(unknown)}` from `weights` and `metrics`, or name a task so")
        if any(self.metric(name) not in TASK_METRICS for name in self.tasks):
            raise ValueError(f"Give a task file one of these metrics: {', '.join(TASK_METRICS)}")
        for name in self.lm_eval:
            if (metric := self.metric(name).partition(",")[0]) in LM_EVAL_LOSSES and self.weights.get(name, 1) > 0:
                raise ValueError(f"Give `{name}` a negative weight, since its `{metric}` is better when lower")
        return self

    def metric(self, name: str) -> str:
        if name in self.lm_eval:
            metric = self.metrics.get(name, "acc")
            return metric if "," in metric else f"{metric},none"
        return "bits_per_byte" if name in self.text else self.metrics.get(name, "accuracy")


class SearchConfig(MergeConfig):
    """A merge config whose parameters may be ranges, such as `{min: 0, max: 1.5}`, with the goal under `search`."""

    search: SearchSettings

    @model_validator(mode="before")
    @classmethod
    def _lift_ranges(cls, given: Any) -> Any:
        """Leaves a plain merge, which is the first trial's, so that all that reads a merge's config can read this."""
        if not isinstance(given, dict):
            return given
        search = given.get("search")
        if isinstance(search, SearchSettings):
            search = search.model_dump(exclude_unset=True)
        merge, ranges = lift_ranges({key: value for key, value in given.items() if key != "search"})
        if not isinstance(search, dict) or not isinstance(kept := search.get("ranges", {}), dict):
            return merge | ({"search": search} if "search" in given else {})
        return merge | {"search": search | {"ranges": kept | ranges}}

    @property
    def numbers(self) -> dict[str, Range]:
        """The range of each searched number, by its name."""
        return searched_numbers(self.search.ranges)

    def merge_at(self, values: Values | None = None) -> MergeConfig:
        """Returns the merge with these values of the searched numbers, or with their first ones."""
        settings = self.model_dump(mode="json", exclude_unset=True, exclude={"search"})
        values = values or {name: each.first for name, each in self.numbers.items()}
        return MergeConfig.model_validate(with_values(settings, self.search.ranges, values))

    def plain_mean(self) -> MergeConfig:
        """Returns the mean of the listed models, with the same tokenizer and layers. The base joins a lone one."""
        settings = _without(self.merge_at().model_dump(mode="json", exclude_unset=True), ("parameters", "base_model"))
        if len(settings.get("models") or ()) == 1 and self.base_model:
            settings["models"].append({"model": self.base_model})
        return MergeConfig.model_validate(settings | {"merge_method": "linear", "parameters": {"weight": 1}})


def read_search(path: Location, overrides: Sequence[str] = (), out: Location | None = None) -> SearchConfig:
    """Reads a search config, or mergekit-evolve's, and applies `--set` overrides to it."""
    settings: Json = read_yaml(path, overrides)
    if "genome" in settings:
        from graft.merge.search.evolve import from_evolve

        settings = from_evolve(settings, path)
    if "search" not in settings:
        raise InputError(f"{path} has no goal.", "Add one, as in `search: {text: held-out.txt}`.")
    return validate(SearchConfig, with_globs_expanded(settings, [locate(out)] if out else []), path)


def _without(node: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(node, dict):
        return {
            key: value if key == "tokenizer" else _without(value, keys)
            for key, value in node.items()
            if key not in keys
        }
    return [_without(value, keys) for value in node] if isinstance(node, list) else node
