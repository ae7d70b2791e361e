"""The one rule for side files: which files beside a model's weights are copied to a model that is made from it.

Only what a loader reads is copied, together with licences. Everything else stays behind, so that an access token or a
corpus that lies beside a model is never published with it.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import PurePosixPath

from upath import UPath

from graft.core.errors import InputError, JobError
from graft.core.progress import note
from graft.core.storage import Json, is_file, read_small_file
from graft.models.card import CARD, CARD_RECORD
from graft.models.card.names import parts_of
from graft.models.config import CONFIG_FILE
from graft.models.folder import Model
from graft.models.shards import PIPELINE_INDEX, is_usual, joined_name
from graft.models.tokenizer.files import TokenizerFiles, is_tokenizer_file
from graft.models.tokenizer.portable import portable_files

Files = dict[str, UPath | bytes]  # a file to copy or its contents, by its path in the output

MODULES = "modules.json"
NAMES_SHOWN = 12

_QUANTIZATION = re.compile(r"(quant|quantize|quantization|hf_quant)_config\.json")
_SETTINGS = re.compile(
    r"(generation|processor|preprocessor|video_preprocessor|audio_tokenizer|scheduler|sentence_\w+)_config\.json"
    rf"|{_QUANTIZATION.pattern}|config_sentence_transformers\.json|modules\.json"
    r"|spk_dict\.pt"  # the voices of Qwen Omni, which does not load without them
)
# Only well-known names, so that no private document passes as one. What follows the name may be in any script.
_LICENCE = re.compile(
    r"(LICEN[CS]ES/[^\s/.]+"
    r"|((MODEL|CODE|GEMMA|LLAMA|QWEN|TONGYI.QIANWEN|THIRD.PARTY|ACCEPTABLE|PROHIBITED)[-_ ])?"
    r"(LICEN[CS]ES?|NOTICES?|COPYING|USE_POLICY|TERMS_OF_USE)(?![-_]KEY)( AGREEMENT|[-_][^\s/.]+)?)"
    r"(\.\d[\w-]*){0,3}(\.(txt|md|rst|pdf|html|apache|mit|model))?",
    re.IGNORECASE,
)
# These describe one particular model, and would be wrong for another. params.json is Mistral's own config.
_DESCRIPTIONS = (CARD, CARD_RECORD, "params.json")
_VOCAB_FILES = re.compile(r"vocab_files_names[^=\n]*=\s*\{([^}]*)\}", re.IGNORECASE)
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*\)|.*)|import\s+(\.)([\w.]+))", re.M)


def side_files(model: Model, *, unchanged: bool = False, tokenizer: bool = True) -> Files:
    """Returns the files to copy from `model`. `note_left_behind` lists the rest.

    config.json is never among them, nor are a pipeline's parts that hold weights, which are models of their own.

    Args:
        unchanged: The output is the same model, so its model card and quantization settings are copied too.
        tokenizer: False leaves out the tokenizer's files, for a caller that supplies its own.
    """
    if not model.owns_folder:
        return {}
    parts = model.parts() if model.is_pipeline else {}
    # An adapter may bring a tokenizer, whose files are not in its base's tree.
    brought = TokenizerFiles(model).names
    tree = {name for name in (*model.tree(), *brought) if name.partition("/")[0] not in parts}
    needed = _loader_files(model, tree)
    if model.is_pipeline:
        needed |= {PIPELINE_INDEX, *_pipeline_code(model, tree)}
        for folder in model.json(PIPELINE_INDEX):
            needed |= _loader_files(model, tree, f"{folder}/")
    needed |= set(filter(is_licence, tree))
    if not tokenizer:
        needed = {name for name in needed if not is_tokenizer_file(name)}
    descriptions = tree.intersection(_DESCRIPTIONS) if unchanged else set()
    with suppress(JobError):  # a model that is in the Hub cache but for its card needs no network
        _fetch(model, descriptions)
    described = {name: model.file(name) for name in descriptions if is_file(model.file(name))}
    files: Files = dict(sorted((_required(model, needed) | described).items()))
    return files if unchanged else for_plain_weights(model, files)


def for_plain_weights(model: Model, files: Files) -> Files:
    """Leaves out the files of quantization settings, unless `model.copyable` still needs them."""
    plain = {name: file for name, file in files.items() if not _QUANTIZATION.fullmatch(name)}
    return files if len(plain) == len(files) or model.config.quantization or not model.has_plain_weights else plain


def note_left_behind(model: Model, copied: Collection[str]) -> None:
    """Lists the model's files that are not among `copied`. A folder of which nothing is copied is listed as a whole."""
    if not model.owns_folder:
        return
    weights = {(folder, joined_name(file.name)) for folder, part in model.parts().items() for file in part.stored.files}
    rest = set()
    tree = model.tree().keys()
    passed_on = {CARD, CARD_RECORD} if CARD_RECORD in tree else set()  # as the facts in the next model's card
    for path in tree - {*copied, *passed_on, CONFIG_FILE}:
        folder, _, name = path.rpartition("/")
        if (folder, joined_name(name)) not in weights:
            rest.add(path)
    opened = {name.partition("/")[0] for name in copied}
    if left := sorted({name if name.partition("/")[0] in opened else name.partition("/")[0] for name in rest}):
        note(f"Not copied from {model.name}: {_listed(left)}")


def licence_files(models: Iterable[Model]) -> Files:
    """Returns the licences and notices of several models. Each text is kept once; a second LICENSE is LICENSE-2."""
    files: dict[str, bytes] = {}
    for model in chain.from_iterable(map(parts_of, models)):
        names = filter(is_licence, model.tree()) if model.owns_folder else ()
        for name, file in sorted(_required(model, list(names)).items()):
            if (text := content(file)) not in files.values():
                path = PurePosixPath(name)
                numbered = (str(path.with_stem(f"{path.stem}-{number}")) for number in count(2))
                files[next(n for n in numbered if n not in files) if name in files else name] = text
    return dict(files)


def with_portable_tokenizer(files: Files) -> Files:
    """Respells the tokenizer's files where transformers 4 and 5 would read them differently."""
    return files | portable_files(files, lambda name: content(files[name]))


def is_licence(path: str) -> bool:
    """Tells whether a path within a model's folder names a licence, a notice or terms of use."""
    return bool(_LICENCE.fullmatch(path))


def is_for_readers(path: str) -> bool:
    """Tells whether a side file is a text for people, which no loader reads."""
    name = path.rpartition("/")[2]
    return name in (CARD, CARD_RECORD) or is_licence(name) or is_licence(path)


def content(file: UPath | bytes) -> bytes:
    return file if isinstance(file, bytes) else read_small_file(file)


def json_file(settings: Json) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _loader_files(model: Model, tree: Collection[str], prefix: str = "") -> set[str]:
    """Returns what loaders read in the folder `prefix`, apart from the config and the weights."""
    here = {name.removeprefix(prefix) for name in tree if name.startswith(prefix)}
    found = {prefix + name for name in here if is_tokenizer_file(name) or _SETTINGS.fullmatch(name)}
    configs = [name for name in (prefix + CONFIG_FILE, *found) if name in tree and name.endswith("config.json")]
    classes = [name for config in configs for name in _auto_classes(_settings(model, config))]
    modules = _settings(model, prefix + MODULES) if MODULES in here else []
    for module in modules if isinstance(modules, list) else []:
        if isinstance(module, dict):
            classes.append(str(module.get("type")))
            if folder := PurePosixPath(str(module.get("path") or "")).parts:
                found |= _module_files(model, tree, f"{prefix}{'/'.join(folder)}/")
    for inner in {name.partition("/")[0] for name in here if re.match(r"\w+_tokenizer/", name)}:  # of a processor
        found |= _loader_files(model, tree, f"{prefix}{inner}/")
    # "org/name--file.Class" is code in another repository, and matches no file here.
    sources = (prefix + name.rpartition(".")[0].replace(".", "/") + ".py" for name in classes)
    code = _with_relative_imports(model, tree, sources)
    return found | code | {prefix + name for source in code for name in _vocab_files(model, source) if name in here}


def _vocab_files(model: Model, source: str) -> Iterator[str]:
    """Yields the names of the files that a tokenizer with code of its own reads, such as ChatGLM's ice_text.model."""
    for table in _VOCAB_FILES.findall(_read(model, source).decode(errors="replace")):
        yield from re.findall(r""":\s*["'](?:\./)?([^"'/]+)["']""", table)


def _module_files(model: Model, tree: Collection[str], prefix: str) -> set[str]:
    """Returns the files of one sentence-transformers module, with its weights and the modules inside it."""
    names = [PurePosixPath(name) for name in tree if name.startswith(prefix)]
    own = {str(path) for path in names if path.name.endswith("config.json") or is_usual(path.name)}
    inner = {f"{PurePosixPath(name).parent}/" for name in own} | {prefix}
    return own.union(*(_loader_files(model, tree, folder) for folder in inner))


def _pipeline_code(model: Model, tree: Collection[str]) -> set[str]:
    """Returns the files that a custom pipeline names as [file, class], for itself and for its parts."""
    entries = {key: value[0] for key, value in model.json(PIPELINE_INDEX).items() if isinstance(value, list) and value}
    sources = (f"{file}.py" if key == "_class_name" else f"{key}/{file}.py" for key, file in entries.items())
    return _with_relative_imports(model, tree, sources)


def _auto_classes(settings: object) -> Iterator[str]:
    """Yields each "file.Class" of an auto_map. A tokenizer has a pair of them, of which one may be null."""
    auto_map = settings.get("auto_map") if isinstance(settings, dict) else None
    for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        yield from (name for name in (entry if isinstance(entry, list) else [entry]) if isinstance(name, str))


def _with_relative_imports(model: Model, tree: Collection[str], sources: Iterable[str]) -> set[str]:
    """Returns the Python files with all that they import from beside them. The code is only read as text."""
    found: set[str] = set()
    waiting = list(sources)
    while waiting:
        if (name := waiting.pop()) in tree and name not in found:
            found.add(name)
            for module in _relative_imports(name, _read(model, name).decode(errors="replace")):
                waiting += [f"{module}.py", str(module / "__init__.py")]
    return found


def _relative_imports(name: str, code: str) -> Iterator[PurePosixPath]:
    """Yields the paths, without a suffix, that the file's relative imports may stand for."""
    for match in _RELATIVE_IMPORT.finditer(code):
        dots, module = match[1] or match[4], match[2] or match[5] or ""
        path = PurePosixPath(*PurePosixPath(name).parts[: -len(dots)])
        for part in filter(None, module.split(".")):
            path /= part
            yield path
        yield from (path / member for member in re.findall(r"\w+", re.sub(r"#.*", "", match[3] or "")))


def _settings(model: Model, name: str) -> object:
    """Parses a JSON file. One that is damaged names no other files, and is copied as it is."""
    try:
        return json.loads(_read(model, name))
    except (ValueError, RecursionError):
        return None


def _read(model: Model, name: str) -> bytes:
    _fetch(model, [name])
    return read_small_file(model.file(name)) if is_file(model.file(name)) else b""


def _fetch(model: Model, names: Collection[str]) -> None:
    if model.on_hub:
        model.fetch(sorted(model.tree().keys() & names))


def _required(model: Model, names: Collection[str]) -> dict[str, UPath]:
    """Returns the named files. A model whose files are on the Hub but cannot be fetched is refused."""
    _fetch(model, names)
    files = {name: model.file(name) for name in names if is_file(model.file(name))}
    # An adapter's tokenizer stands in for all of its base's tokenizer files.
    absent = sorted(name for name in names if name not in files and not is_tokenizer_file(name))
    if absent and model.on_hub:
        cause = f"HF_HUB_OFFLINE is set, and these files of {model.name} are not in the Hub cache: {_listed(absent)}"
        raise InputError(cause, "Unset it, or fetch them first with `hf download`.")
    return files


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return f"{', '.join(names[:NAMES_SHOWN])}{more}."
