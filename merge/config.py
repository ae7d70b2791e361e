"""A merge's settings: mergekit's YAML, and graft's own keys beside it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, TypeAdapter, model_validator

from graft.core.config import Config, Keywords, ModelRef, Size, TextRef, as_list, list_refs, path_as_str
from graft.core.errors import InputError
from graft.core.progress import warn
from graft.models.health import ABSURD_RATIO
from graft.weights.dtypes import CONFIG_NAMES, parse_dtype
from graft.weights.writer import DEFAULT_SHARD_SIZE

MAX_PADDING = 1 << 16
MAX_THREADS = 4096


def _short_reference(value: Any) -> Any:
    """Turns mergekit's long form `{model: {path, revision}, lora}` into `path@revision+lora`."""
    if not isinstance(value, dict):
        return value
    if "path" in value and value.keys() <= {"path", "revision"}:
        return "@".join(str(value[key]) for key in ("path", "revision") if value.get(key))
    if "model" not in value or not value.keys() <= {"model", "lora", "override_architecture"}:
        raise ValueError("Name a model as `path@revision+lora` or as {model, lora}")
    if value.get("override_architecture"):
        warn("`override_architecture` has no effect: graft takes the list of tensors from the checkpoints.")
    return "+".join(str(_short_reference(value[key])) for key in ("model", "lora") if value.get(key))


def _dtype(name: str) -> str:
    try:
        return CONFIG_NAMES[parse_dtype(name)]
    except InputError as error:
        raise ValueError(error.mend) from None


def _gradient(value: Any) -> Any:
    values = as_list(value)
    if not values or not all(isinstance(each, int | float | str) for each in values):
        raise ValueError("Give a value, a list of values, or a list of {filter, value}")
    return value


class FilteredValue(Config):
    """A parameter's value for the tensors whose names contain `filter`."""

    filter: str | None = None
    value: Annotated[Any, AfterValidator(_gradient)]


def _setting(setting: Any) -> Any:
    """Checks a parameter's setting, and keeps the form that it was written in."""
    if isinstance(setting, dict):
        return FilteredValue.model_validate(setting).model_dump(exclude_unset=True)
    if isinstance(setting, list) and any(isinstance(entry, dict) for entry in setting):
        return [entry.model_dump(exclude_unset=True) for entry in _FILTERS.validate_python(setting)]
    return _gradient(setting)


_FILTERS = TypeAdapter(list[FilteredValue])
KeyPath = tuple[str | int, ...]
_TOKENIZER_KEYWORDS = ("base", "union")
Reference = Annotated[ModelRef, Field(min_length=1), BeforeValidator(_short_reference, str | dict)]
# Older model cards write `model:org/name`.
TokenizerSource = Annotated[
    Reference, AfterValidator(lambda source: source.removeprefix("model:")), Keywords(_TOKENIZER_KEYWORDS)
]
Dtype = Annotated[str, AfterValidator(_dtype)]
Parameters = Annotated[
    dict[str, Annotated[Any, AfterValidator(_setting)]], BeforeValidator(lambda p: p or {}, dict | None)
]


class ModelEntry(Config):
    """A model to merge, with its own parameters."""

    model: Reference
    parameters: Parameters = Field(default_factory=dict)


class SliceEntry(ModelEntry):
    """A range of one model's layers."""

    layer_range: tuple[NonNegativeInt, NonNegativeInt]


class SliceConfig(Config):
    """Consecutive layers of the output, merged from ranges of equal length."""

    sources: list[SliceEntry] = Field(min_length=1)
    base_model: Reference | None = None
    parameters: Parameters = Field(default_factory=dict)

    @model_validator(mode="after")
    def _equal_lengths(self) -> Self:
        lengths = {source.layer_range[1] - source.layer_range[0] for source in self.sources}
        if len(lengths) > 1 or min(lengths) < 0:
            raise ValueError("Give the sources of a slice ranges [first, past the last] of one length")
        return self


def _as_entry(value: Any) -> Any:
    return {"model": value} if isinstance(path_as_str(value), str) else value


class ModuleConfig(Config):
    """How a whole model, or a module such as its vision tower, is merged."""

    models: list[Annotated[ModelEntry, BeforeValidator(_as_entry, ModelEntry | str)]] | None = None
    slices: list[SliceConfig] | None = None
    parameters: Parameters = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        forms = [key for key in ("models", "slices", "modules") if key in type(self).model_fields]
        if sum(bool(getattr(self, key)) for key in forms) != 1:
            raise ValueError(f"Give exactly one of {', '.join(f'`{key}`' for key in forms)}")
        return self


class EmbeddingSource(Config):
    """Where a token's embedding comes from: zeros, or a token of some model."""

    kind: Literal["zero", "model_token"]
    model: Reference | None = None
    token: str | None = None
    token_id: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.kind == "model_token" and not self.model:
            raise ValueError("Give the `model` that holds the token")
        return self


def _as_embedding_source(value: Any) -> Any:
    return value if isinstance(value, dict) and "kind" in value else {"kind": "model_token", "model": value}


class TokenConfig(Config):
    """A token of the output. `source` fills in for the inputs that lack it, or with `force` for all of them."""

    source: Annotated[EmbeddingSource, BeforeValidator(_as_embedding_source, EmbeddingSource | Reference)] | None = None
    force: bool = False


Tokens = Annotated[dict[str, TokenConfig], BeforeValidator(lambda tokens: tokens or {}, dict[str, TokenConfig] | None)]


class TokenizerConfig(Config):
    """The output's vocabulary."""

    source: TokenizerSource = "union"
    tokens: Tokens = Field(default_factory=dict)
    pad_to_multiple_of: Annotated[int, Field(gt=0, le=MAX_PADDING)] | None = None

    @property
    def source_model(self) -> str | None:
        """The model that `source` names, unless it is `base` or `union`."""
        return None if self.source in _TOKENIZER_KEYWORDS else self.source


class MergekitConfig(ModuleConfig):
    """The keys that mergekit reads."""

    merge_method: str
    base_model: Reference | None = None
    modules: dict[str, ModuleConfig] | None = None
    dtype: Dtype | None = None
    out_dtype: Dtype | None = None
    tokenizer: TokenizerConfig | None = None
    tokenizer_source: TokenizerSource | None = None
    chat_template: str | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if self.tokenizer and self.tokenizer_source:
            raise ValueError("Give `tokenizer` or `tokenizer_source`, not both")
        return self

    @property
    def vocabulary(self) -> TokenizerConfig | None:
        """The `tokenizer` setting, in whichever of its two forms it was given."""
        return TokenizerConfig(source=self.tokenizer_source) if self.tokenizer_source else self.tokenizer

    def levels(self) -> Iterator[tuple[KeyPath, ModuleConfig | SliceConfig | ModelEntry]]:
        """Yields everything that can hold `parameters`, with the keys that lead to it."""
        modules: dict[KeyPath, ModuleConfig] = {(): self}
        modules |= {("modules", name): module for name, module in (self.modules or {}).items()}
        for path, module in modules.items():
            yield path, module
            for i, entry in enumerate(module.models or ()):
                yield (*path, "models", i), entry
            for i, piece in enumerate(module.slices or ()):
                yield (*path, "slices", i), piece
                for k, entry in enumerate(piece.sources):
                    yield (*path, "slices", i, "sources", k), entry

    def inputs(self) -> list[str]:
        """Lists the models whose weights are merged, the base first."""
        found = [self.base_model]
        for _, level in self.levels():
            if isinstance(level, ModelEntry):
                found.append(level.model)
            elif isinstance(level, SliceConfig):
                found.append(level.base_model)
        return list(dict.fromkeys(filter(None, found)))

    def first_model(self) -> str:
        """Returns the first model under `models` or `slices`."""
        return next(level.model for _, level in self.levels() if isinstance(level, ModelEntry))

    def references(self) -> list[str]:
        """Lists the inputs, and then the models that only lend a tokenizer or an embedding."""
        return list(dict.fromkeys([*self.inputs(), *list_refs(self, "model")]))


class MergeConfig(MergekitConfig):
    """The settings of `graft merge`: mergekit's keys and graft's own. docs/merging.md describes them."""

    on_bad_donor: Literal["stop", "skip"] = "stop"
    absurd_ratio: float = Field(ABSURD_RATIO, gt=1, le=1e40)
    allow_token_clash: bool = False
    allow_mixed_architectures: bool = False
    truncate_embeddings: bool = False
    unshared_tensors: Literal["refuse", "keep", "drop"] = "refuse"
    seed: int = 0
    max_shard_size: Size = Field(DEFAULT_SHARD_SIZE, gt=0)
    copy_tokenizer: bool = True
    write_model_card: bool = True
    check: Annotated[list[TextRef], BeforeValidator(as_list)] | None = None
    memory: Size = 1 << 30
    threads: Annotated[int, Field(gt=0, le=MAX_THREADS)] | None = None


# These may change between attempts, because they would not change a finished tensor.
SAFE_KEYS = ("on_bad_donor", "absurd_ratio", "allow_token_clash", "check", "memory", "threads")
