"""An export on its way to the Hub."""

from huggingface_hub import constants

from graft.commands.export.config import ExportConfig
from graft.commands.export.plan import Plan
from graft.core.errors import InputError
from graft.core.output import Output
from graft.core.progress import note
from graft.core.sizes import format_size
from graft.core.storage import Json, locate, remove_tree
from graft.export.hub.repository import check_repository, repository_name
from graft.export.hub.upload import MAX_FILE_BYTES, Upload
from graft.weights.reader import digest


def check_access(config: ExportConfig) -> None:
    if config.hub:
        check_repository(repository_name(config.hub))


def check_size(config: ExportConfig, plan: Plan) -> None:
    if config.hub and plan.largest_file > MAX_FILE_BYTES:
        cause = f"A file would have {format_size(plan.largest_file)}, and the Hub takes {format_size(MAX_FILE_BYTES)}."
        raise InputError(cause, "Choose a smaller --dtype, or --format hf, which is sharded.")


def reserve(config: ExportConfig) -> Upload:
    """Creates the repository. The model need not exist yet."""
    assert config.hub
    label = f"gguf-{config.dtype.lower()}" if config.format == "gguf" and config.dtype else config.format
    upload = Upload(repository_name(config.hub), label, digest(config.model_dump_json(exclude={"hub"})))
    upload.reserve()
    return upload


def from_folder(config: ExportConfig, plan: Plan, output: Output) -> Json:
    """Writes the export to `output`, and uploads it from there."""
    upload = reserve(config)
    uploaded = upload.finished(plan.source)
    result = plan.write(output)
    if not uploaded:
        upload.send(output.path, plan.source, result)
    return result | {"hub": f"hf://{upload.repository}"}


def directly(config: ExportConfig, plan: Plan) -> Json:
    """The files wait in the Hub's cache folder until they are committed, so that a failed upload resumes."""
    upload = reserve(config)
    address = f"hf://{upload.repository}"
    waiting = locate(constants.HF_ASSETS_CACHE) / "graft" / digest(upload.repository, upload.label)
    if result := upload.finished(plan.source):
        note(f"{address} is already written.")
    else:
        name = upload.repository.partition("/")[2].removesuffix(".gguf").removesuffix(".safetensors")
        output = Output(waiting / digest(upload.job, plan.source) / name, "export", {})
        note(f"Writing to {output.path} first.")
        result = upload.send(output.path, plan.source, plan.write(output))
    remove_tree(waiting)
    return result | {"model": address, "hub": address}
