"""`graft export`: a model or a training checkpoint, as other programs load it. Each format has a file here."""

from graft.commands.export import gguf, hf, single_file, upload
from graft.commands.export.config import ExportConfig
from graft.commands.export.plan import Plan
from graft.core.errors import InputError, Problems
from graft.core.output import Output
from graft.core.storage import Json, Location
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.writing.destinations import is_one_file, reopen
from graft.weights.reader import PICKLED_SUFFIXES

__all__ = ["ExportConfig", "export"]

_PLANS = {"hf": hf.plan, "gguf": gguf.plan, "single-file": single_file.plan}
_SUFFIXES = {"gguf": ".gguf", "single-file": ".safetensors"}


def export(config: ExportConfig, out: Location) -> Json:
    """`out` is a folder, a file with the format's suffix, or hf://org/name."""
    if str(out).startswith("hf://"):
        config = config.model_copy(update={"hub": str(out)})
        plan = check(config)
        return upload.directly(config, plan)
    place = output(config, out)
    with Problems() as problems:
        with problems.checking():
            _check_name(config, place)
        plan = check(config, reopen(config.model, place, problems))
    return upload.from_folder(config, plan, place) if config.hub else plan.write(place) | {"hub": None}


def check(config: ExportConfig, model: Model | None = None) -> Plan:
    """Writes nothing, on the Hub either."""
    with Problems() as problems:
        with problems.checking():
            upload.check_access(config)
        plan = _PLANS[config.format](config, model or open_model(config.model))
        upload.check_size(config, plan)
    return plan


def output(config: ExportConfig, out: Location) -> Output:
    return Output(out, "export", config.model_dump(mode="json"), safe=["hub"])


def _check_name(config: ExportConfig, place: Output) -> None:
    suffix = None if config.hub else _SUFFIXES.get(config.format)
    is_named_as_file = is_one_file(place) or place.path.name.endswith(PICKLED_SUFFIXES)
    if is_named_as_file and not (suffix and place.path.name.endswith(suffix)):
        cause = f"{place.path} is named like a file that this export does not write."
        raise InputError(cause, f"Name a folder, or a {suffix} file." if suffix else "Name a folder.")
