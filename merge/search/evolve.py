"""Reads mergekit-evolve's YAML as a search."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from graft.core.config import Config, validate
from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json
from graft.merge.config import Reference
from graft.models.lookup import open_model

TRIALS = 100
MAX_WEIGHT = 1.5
MIN_DENSITY = 0.01


class Genome(Config):
    models: list[Reference] = Field(min_length=1)
    merge_method: Literal["linear", "task_arithmetic", "ties", "dare_ties", "slerp"]
    base_model: Reference | None = None
    tokenizer_source: Reference | None = None
    layer_granularity: NonNegativeInt | None = None
    normalize: bool | None = None
    allow_negative_weights: bool = False
    smooth: bool = False
    filters: list[str] | None = None


class EvolveTask(Config):
    name: str
    weight: float = 1
    metric: str = "acc,none"


def _as_task(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class EvolveConfig(Config):
    genome: Genome
    tasks: list[Annotated[EvolveTask, BeforeValidator(_as_task)]] = Field(default=[])
    limit: PositiveInt | None = None
    num_fewshot: NonNegativeInt | None = None
    shuffle: bool = False
    random_init: bool = False
    apply_chat_template: bool = True
    fewshot_as_multiturn: bool = True
    search: Json = Field(default={})  # graft's own keys


def from_evolve(settings: Json, source: object) -> Json:
    """Returns the settings of the same search in graft's form."""
    config = validate(EvolveConfig, settings, source)
    for key in ("shuffle", "random_init", "fewshot_as_multiturn"):
        if getattr(config, key) != EvolveConfig.model_fields[key].default:
            warn(f"{source}: `{key}` is ignored.")
    search: Json = {
        "lm_eval": [task.name for task in config.tasks],
        "weights": {task.name: task.weight for task in config.tasks},
        "metrics": {task.name: task.metric for task in config.tasks},
        "chat_template": config.apply_chat_template,
        "trials": TRIALS,
    }
    search |= config.model_dump(include={"limit", "num_fewshot"}, exclude_none=True)
    for key, given in config.search.items():  # the weight of an added text must not erase those of the tasks
        search[key] = search[key] | given if key in ("weights", "metrics") and isinstance(given, dict) else given
    return _merge(config.genome, source) | {"search": search}


def _merge(genome: Genome, source: object) -> Json:
    """Each block of layers is a slice, or with `smooth` a point of a gradient."""
    merge = genome.model_dump(include={"merge_method", "base_model", "tokenizer_source"}, exclude_none=True)
    models = genome.models
    if genome.merge_method == "slerp":
        models = list(dict.fromkeys(filter(None, [genome.base_model, *models])))
        if len(models) != 2:
            cause = f"{source} has {len(models)} models for slerp, and graft searches it between two."
            raise InputError(cause, "List two, or use `merge_method: linear`.")
        merge["base_model"] = models[0]
    else:
        by_default = genome.merge_method != "task_arithmetic"  # for dare_ties too, unlike in a plain merge
        merge["parameters"] = {"normalize": by_default if genome.normalize is None else genome.normalize}
    blocks = _blocks(genome, source)
    if len(blocks) < 2 or genome.smooth:
        entries, shared = _entries(genome, models, max(1, len(blocks)))
        parameters = merge.pop("parameters", {}) | shared
        return merge | {"models": entries} | ({"parameters": parameters} if parameters else {})
    entries, shared = _entries(genome, models, 1)
    if genome.base_model and genome.base_model not in models:
        entries.append({"model": genome.base_model})
    slices = [{"sources": [entry | {"layer_range": block} for entry in entries]} for block in blocks]
    return merge | {"slices": [piece | {"parameters": shared} if shared else piece for piece in slices]}


def _blocks(genome: Genome, source: object) -> list[list[int]]:
    if not (size := genome.layer_granularity):
        return []
    model = genome.base_model or genome.models[0]
    depth = open_model(model).config.text.num_hidden_layers
    if not depth or depth % size:
        cause = f"{source}: `layer_granularity` is {size}, and {model} has {depth or 'no'} layers."
        raise InputError(cause, "Give a number that divides the layers, or remove it.")
    return [[first, first + size] for first in range(0, depth, size)]


def _entries(genome: Genome, models: list[str], points: int) -> tuple[list[Json], Json]:
    """Returns the models with their ranges, and the ranges that they share."""

    def setting(low: float, high: float, start: float) -> Any:
        number = {"min": low, "max": high, "start": start}
        value = number if points == 1 else [number] * points
        filtered = [{"filter": text, "value": value} for text in genome.filters or ()]
        return [*filtered, {"value": value}] if filtered else value

    if genome.merge_method == "slerp":
        return [{"model": model} for model in models], {"t": setting(0, 1, 0.5)}
    own = {"weight": setting(-MAX_WEIGHT if genome.allow_negative_weights else 0, MAX_WEIGHT, 1 / len(models))}
    if "ties" in genome.merge_method:
        own["density"] = setting(MIN_DENSITY, 1, 1)
    is_base = [model == genome.base_model and genome.merge_method != "linear" for model in models]
    entries: list[Json] = [
        {"model": m} | ({} if b else {"parameters": own}) for m, b in zip(models, is_base, strict=True)
    ]
    if genome.merge_method == "linear" and genome.base_model not in (None, *models):  # it only gives the config
        entries.append({"model": genome.base_model, "parameters": {"weight": 0}})
    return entries, {}
