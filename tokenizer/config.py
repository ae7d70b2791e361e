"""The settings of `graft expand`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from graft.core.config import Config, ModelRef, TextRef, as_list

MAX_AUTO_TOKENS = 64_000
MAX_ADDED_TOKENS = 1_000_000  # four times the largest published vocabularies
MAX_INIT_TOKENS = 100_000_000

_Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]


def _budget(value: Any) -> Any:
    if value is None or value == "auto":
        return value
    if str(value).isdecimal() and 0 < int(value) <= MAX_ADDED_TOKENS:
        return int(value)
    raise ValueError(f"Give a number of tokens, such as 4000, or auto. The limit is {MAX_ADDED_TOKENS:,}")


def _sources(value: Any) -> Any:
    return [item if isinstance(item, dict | CorpusSource) else {"path": item} for item in as_list(value)]


class CorpusSource(Config):
    """One part of the corpus."""

    path: TextRef  # a file or a glob
    weight: Annotated[float, Field(ge=1e-15, le=1e15)] | None = None  # a share of the text; by size if none has one
    text_field: str | None = None


_Corpus = Annotated[list[CorpusSource], BeforeValidator(_sources, list[CorpusSource | str] | CorpusSource | str)]


class VocabularyKeys(Config):
    """The settings that choose the new vocabulary."""

    corpus: _Corpus = Field(default_factory=list)
    add: Annotated[int | Literal["auto"] | None, BeforeValidator(_budget)] = None
    training_tokens: Annotated[int, Field(gt=0, le=10**15)] | None = None  # of the corpus, for `add: auto`
    method: Literal["bpe", "sentencepiece"] = "bpe"
    keep: str | None = None
    script: _Texts = Field(default_factory=list)
    sample: float = Field(default=1.0, ge=1e-6, le=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    words: TextRef | None = None
    special: _Texts = Field(default_factory=list)
    prune: bool = False
    replay: Annotated[list[Annotated[TextRef, Field(min_length=1)]], BeforeValidator(as_list)] = Field(
        default_factory=list
    )
    transplant: bool = False
    valid: TextRef | None = None
    text_field: str = "text"

    @property
    def max_learned(self) -> int:
        """The largest number of tokens that `add` can give."""
        return MAX_AUTO_TOKENS if self.add == "auto" else self.add or 0

    @model_validator(mode="after")
    def _fit_together(self) -> "VocabularyKeys":
        adds = self.add or self.words or self.special
        found = []
        if not (adds or self.transplant):
            found.append("Say what to add: `add` (a number, or auto), `words`, `special` or `transplant`")
        if self.transplant and (adds or self.prune):
            found.append(
                "A transplant takes the donor's vocabulary as it is: leave out `add`, `words`, `special` and `prune`"
            )
        if (self.add or self.prune) and not self.corpus:
            found.append("`add` and `prune` need a `corpus`")
        if (self.keep is not None or self.script or self.method != "bpe") and not self.add:
            found.append("`method`, `keep` and `script` choose among learned tokens, so they need `add`")
        if self.training_tokens and self.add != "auto":
            found.append("`training_tokens` helps to choose how many tokens to add, so it needs `add: auto`")
        if self.replay and not self.prune:
            found.append("`replay` is the text whose tokens `prune` spares, so it needs `prune`")
        if found:
            raise ValueError(". ".join(found))
        return self


class InitKeys(Config):
    """The settings that initialize the embeddings of new tokens."""

    init: Literal["calibrated", "distill", "focus", "mean", "omp"] | None = None
    init_tokens: int | None = Field(default=None, ge=256, le=MAX_INIT_TOKENS)
    donor: ModelRef | None = None
    untie: bool = False
