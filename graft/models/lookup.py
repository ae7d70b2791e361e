"""Finds the model that a user names: a folder, a file, a merge config, a Hub id or a bucket URL, with any +adapters."""

import difflib
import os
import re
from pkgutil import resolve_name

from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import Location, is_file, is_folder, list_names, locate
from graft.models.adapted import ADAPTER_CONFIG, ADAPTER_FILES, Adapter, WithAdapter
from graft.models.folder import Model
from graft.models.lora_checkpoint import BASE_RECORD, base_locations, is_base_of, read_base_record
from graft.models.shards import has_weights
from graft.models.tokenizer.files import TOKENIZER_JSON
from graft.weights.hub import snapshot as hub

MERGE_SUFFIXES = (".yaml", ".yml")
_OPEN_MERGE = "graft.merge.model:open_merge"  # by name, as a plugin is: that package builds on this one


def open_model(reference: Location) -> Model:
    """Finds the model. Its weights are not opened until they are needed."""
    first, *adapters = _split(str(reference))
    model = _find(Model, first)
    names = model.file_names()
    if BASE_RECORD in names and model.is_training_checkpoint:
        model = _with_its_base(_open_adapter(first))
    elif ADAPTER_CONFIG in names and (model.entry.name in ADAPTER_FILES if model.entry else not has_weights(names)):
        base = model.json(ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE"
        raise InputError(f"{first} is an adapter, not a whole model.", f"Name its base too, as in {base}+{first}.")
    for adapter in map(_open_adapter, adapters):
        folder = adapter.folder if TOKENIZER_JSON in adapter.file_names() else model.folder
        name, pinned = f"{model.name}+{adapter.name}", f"{model.pinned}+{adapter.pinned}"
        model = WithAdapter(name, pinned, folder, base=model, adapter=adapter)
    return model


def open_adapters(reference: str) -> list[Model]:
    """Finds the adapters in `a` or `a+b`, for a base model that does not exist yet."""
    return [_open_adapter(name) for name in _split(reference)]


def find_base(checkpoint: UPath, fix: str) -> Model:
    """Finds the model that a LoRA run's checkpoint was trained on."""
    faults = {}
    for location in base_locations(checkpoint):
        try:
            if is_base_of(checkpoint, base := open_model(location)):
                return base
            faults[location] = "has changed since it was trained."
        except InputError as error:
            faults[location] = f"does not open. {error.joined().cause}"
    recorded = str(read_base_record(checkpoint).get("model"))
    raise InputError(f"{checkpoint} holds only an adapter, and its base {recorded} {faults[recorded]}", fix)


def _with_its_base(checkpoint: Model) -> Model:
    base = find_base(checkpoint.folder, f"Put the base back, or name its new place, as in BASE+{checkpoint.name}.")
    folder = checkpoint.folder if TOKENIZER_JSON in checkpoint.file_names() else base.folder
    return WithAdapter(checkpoint.name, f"{base.pinned}+{checkpoint.pinned}", folder, base=base, adapter=checkpoint)


def _open_adapter(name: str) -> Model:
    adapter = _find(Adapter, name)
    if ADAPTER_CONFIG not in adapter.file_names():
        raise InputError(f"{name} has no {ADAPTER_CONFIG}.", "After the +, name a PEFT adapter.")
    return adapter


def _split(reference: str) -> list[str]:
    """Splits a reference into a base and its adapters. A path may itself hold a `+`."""
    if "+" in reference and not exists(reference):
        for plus in re.finditer(r"(?<=.)\+(?=.)", reference):
            first = reference[: plus.start()]
            if exists(first) or hub.is_hub_id(first) or ("@" in first[1:] and exists(first.rpartition("@")[0])):
                return [first, *_split(reference[plus.end() :])]
    return [reference]


def exists(reference: str) -> bool:
    """Whether the whole reference is a folder or a file."""
    if not reference or re.search(r"\+\w+://", reference):  # a base, and an adapter in a bucket
        return False
    path = locate(reference)
    return is_folder(path) or is_file(path)


def _find(kind: type[Model], name: str) -> Model:
    if name.startswith(("http://", "https://", "hf://")):
        raise InputError(f"{name} is a web address.", "Name a model on the Hub by its id, as in org/name@revision.")
    path = locate(name)
    if is_folder(path):
        # A repository's folder in the Hub cache says which snapshot is the current one.
        if path.name.startswith("models--") and is_file(ref := path / "refs" / "main"):
            path = path / "snapshots" / ref.read_text(encoding="ascii").strip()
        return kind(name, str(path), path)
    if is_file(path):
        if kind is Model and name.endswith(MERGE_SUFFIXES):
            return resolve_name(_OPEN_MERGE)(name, path)
        return kind(name, str(path), path.parent, entry=path)
    plain, _, revision = name.rpartition("@")
    if plain and exists(plain):
        cause = f"{name} asks for a revision, but {plain} is a path here, and only Hub models have revisions."
        fix = f"To read that path, remove `@{revision}`."
        raise InputError(cause, f"{fix} To read the Hub's model, rename the path." if hub.is_hub_id(plain) else fix)
    if hub.is_hub_id(name) and not name.endswith((".safetensors", ".json", ".bin")):
        try:
            snapshot = hub.open_snapshot(name)
        except hub.NotFound as error:
            raise InputError(error.cause, _suggestion(name) or error.mend) from None
        return kind(name, str(snapshot), snapshot.folder, snapshot=snapshot)
    fix = "Give a model folder, or a Hub id such as org/name. Relative paths start at the working directory."
    raise InputError(f"The model {path} does not exist.", _suggestion(name) or fix)


def _suggestion(name: str) -> str | None:
    parent, last = os.path.split(name.rstrip("/"))
    if not os.path.isdir(os.path.expanduser(parent or ".")):
        return None
    names = sorted(entry for entry in list_names(locate(parent or ".")) if not entry.startswith("."))
    if close := difflib.get_close_matches(last, names, n=1):
        return f"Did you mean {os.path.join(parent, close[0])}?"
    if not parent:  # it may be meant as a Hub id
        return None
    shown = [*names[:8], "..."] if len(names) > 8 else names
    return f"Check the name: {locate(parent)} holds {', '.join(shown) or 'nothing'}."
