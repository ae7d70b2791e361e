"""Names models and texts for the public: by a Hub id, or else by the last part of a path."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain, count

from pydantic import BaseModel
from upath import UPath

from graft.core.config import canonical_settings, map_refs
from graft.core.errors import GraftError
from graft.core.redaction import redact, redact_json
from graft.core.storage import PRIVATE, Json, is_file, locate
from graft.models.adapted import WithAdapter
from graft.models.folder import Model

_HUB_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)", re.ASCII)
_ABSOLUTE = re.compile(r"(\w+:|~\w*)?[/\\]")
_WITH_SCRIPT = re.compile(r"([a-z]{2,3})[_-][A-Z][a-z]{3}")  # as FLORES and FineWeb 2 write it: sme_Latn
_ISO_639_1 = """
aa ab ae af ak am an ar as av ay az ba be bg bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv dz ee el en eo es et
eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia id ie ig ii ik io is it iu ja jv ka kg ki kj kk
kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv mg mh mi mk ml mn mr ms mt my na nb nd ne ng nl nn no nr nv ny
oc oj om or os pa pi pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq sr ss st su sv sw ta te tg th ti tk
tl tn to tr ts tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu
"""


def parts_of(model: Model) -> list[Model]:
    """Returns a model's base and its adapters, or only the model."""
    return [*parts_of(model.base), model.adapter] if isinstance(model, WithAdapter) else [model]


def public_names(models: Sequence[Model]) -> list[str]:
    """Names each model without its local path. Folders of one name are numbered."""
    short: dict[str, str] = {}

    def public(model: Model) -> str:
        if model.snapshot:
            return model.name
        if model.pinned not in short:
            name = _folder_name(locate(model.pinned))
            if name in ("base", "union") and name != model.name:  # as `tokenizer.source`, these would be keywords
                name = f"./{name}"
            numbered = (f"{name}-{number}" for number in count(2))
            short[model.pinned] = next(each for each in chain([name], numbered) if each not in short.values())
        return short[model.pinned]

    return ["+".join(map(public, parts_of(model))) for model in models]


def _folder_name(folder: UPath) -> str:
    """Every run writes `model`, so that takes its run's name. Any other parent may be a person's, and stays private."""
    with suppress(GraftError, OSError):  # a bucket may grant only the model's folder
        if folder.name == "model" and is_file(folder.parent / PRIVATE / "job.json"):
            return folder.parent.name
    return folder.name


def public_location(location: str) -> str:
    """Returns a place on the Hub whole, and of any other only the last part, without a URL's login and query."""
    if location.startswith("hf://"):
        return location.partition("?")[0]
    if "://" in location:
        location = re.sub(r"://.*@", "://", re.split(r"[?#]", location)[0])
    return re.split(r"[/\\]", location.rstrip("/\\"))[-1]


def public_label(name: str) -> str:
    """Returns the name of a text or a task. Of one that is an absolute path or a URL, only two parts stay."""
    return "/".join(re.split(r"[/\\]+", redact(name).partition("?")[0])[-2:]) if _ABSOLUTE.match(name) else name


def public_settings(config: BaseModel, models: Sequence[Model], omit: Collection[str] = ()) -> Json:
    """Returns the settings that differ from their defaults, with public names for the `models` and all other paths.

    `omit` names the keys that do not change the result, such as those of the hardware.
    """
    pairs = zip(models, public_names(models), strict=True)
    names = {spelling: name for model, name in pairs for spelling in (model.name, model.pinned)}

    def public_model(reference: str) -> str:
        return names.get(reference) or "+".join(map(public_location, reference.split("+")))

    public = map_refs(map_refs(config, "model", public_model), "text", public_location)
    settings = canonical_settings(map_refs(public, "path", public_location))
    for key in settings.keys() & {"valid", "text", "tasks"}:
        if isinstance(settings[key], dict):
            settings[key] = {public_label(name): path for name, path in settings[key].items()}
    return redact_json({key: value for key, value in settings.items() if key not in omit})


def hub_datasets(locations: Iterable[str]) -> list[str]:
    return [found[1] for found in map(_HUB_DATASET.match, locations) if found]


def languages_in(locations: Iterable[str]) -> list[str]:
    """Finds the language codes in names such as `ko`, `ko.train.jsonl` and `data/sme_Latn/000.parquet`.

    A code of three letters counts only with its script, since `dev` and `val` are such codes too.
    """
    found = []
    for location in locations:
        found += [word for word in public_location(location).rpartition("/")[2].split(".") if _is_two_letter_code(word)]
        found += [match[1] for match in map(_WITH_SCRIPT.fullmatch, re.split(r"[./\\]", location)) if match]
    return found


def code(text: str) -> str:
    """Wraps text in a Markdown code span, inside which no character has a special meaning."""
    ticks = longer_backticks(text)
    gap = " " if len(ticks) > 1 else ""
    return f"{ticks}{gap}{' '.join(text.splitlines())}{gap}{ticks}"


def longer_backticks(text: str) -> str:
    return "`" + max(re.findall("`+", text), default="")


def _is_two_letter_code(word: str) -> bool:
    return word in _ISO_639_1.split()
