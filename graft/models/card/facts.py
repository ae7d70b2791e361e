"""What a model card states. The fields are the keys of graft_card.json."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from upath import UPath

from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.progress import warn
from graft.core.records import RecordFormat
from graft.core.storage import Json
from graft.models.card.names import public_label

CARD, CARD_RECORD = "README.md", "graft_card.json"
UNKNOWN_LICENCE = "unknown"  # the Hub's own word

_FORMAT = RecordFormat("record of a model card")


def _as_unicode(value: Any) -> Any:
    """Replaces the surrogates that stand in a file name which is not UTF-8."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_as_unicode)]


class _Facts(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    def updated(self, **changes: Any) -> Self:
        return self.model_validate(dict(self) | changes)


class StepInput(_Facts):
    name: Text  # a Hub id, or the last part of a path
    commit: str | None = None  # if it is on the Hub
    made_by: str | None = None  # the id of a step


class Step(_Facts):
    """One command on the way to a model."""

    command: str
    inputs: list[StepInput]
    settings: Json
    notes: list[Text] = []  # sentences in Markdown
    data: list[Text] = []  # the names of the texts that it learned from
    tokens: int = 0  # that its run has trained on

    @property
    def is_merge(self) -> bool:
        """Whether it merges different models. The checkpoints of one run are not."""
        return self.command == "merge" and len({each.made_by or each.name for each in self.inputs}) > 1

    @property
    def id(self) -> str:
        """Tells steps apart. Two checkpoints of one run have the same id."""
        return digest(json.dumps(self.model_dump(include={"command", "inputs", "settings"})))


class Score(_Facts):
    """A figure of this model on one text or task, and that of the `baseline` model that it was compared with."""

    name: Annotated[Text, AfterValidator(public_label)]
    metric: Literal["bits_per_byte", "accuracy"]
    value: float
    standard_error: float | None = None
    baseline: Text | None = None
    baseline_value: float | None = None


class Card(_Facts):
    """The facts about a model. All but the title, the library and the scores pass on to models made from it."""

    title: Text | None = None
    library: str | None = None
    pipeline_tag: str | None = None
    base_models: list[Text] = []  # its nearest ancestors on the Hub
    licences: list[Text] = []
    licence_name: Text | None = None
    licence_link: Text | None = None
    languages: list[Text] = []
    datasets: list[Text] = []  # on the Hub
    new_tokens: int = 0
    training_tokens: int = 0  # along its longest line of ancestors
    scores: list[Score] = []
    steps: list[Step] = []  # oldest first. Empty if graft did not make the model

    @property
    def tags(self) -> list[str]:
        return ["merge", "graft"] if any(step.is_merge for step in self.steps) else ["graft"]

    @property
    def data(self) -> list[str]:
        return list(dict.fromkeys(name for step in self.steps for name in step.data))

    def with_scores(self, scores: Iterable[Score]) -> Self:
        """Adds scores. Each replaces an earlier one of the same text or task."""
        return self.updated(scores=list({(s.name, s.metric): s for s in (*self.scores, *scores)}.values()))

    def to_json(self) -> Json:
        return _FORMAT.versioned(self.model_dump(exclude_defaults=True))


def read_facts(path: UPath) -> Card | None:
    """Reads a graft_card.json, if there is one. No loader needs it, so a damaged one stops no job."""
    try:
        record = _FORMAT.read(path)
        return Card.model_validate(record) if record else None
    except (InputError, OSError, ValidationError) as error:
        cause = error.cause if isinstance(error, InputError) else f"{path} is damaged or cannot be read."
        warn(f"{cause} The model card goes without the history that it holds.")
        return None
