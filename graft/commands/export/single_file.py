"""Flux and Wan as Forge and ComfyUI load them."""

from dataclasses import replace

from graft.commands.export.config import ExportConfig
from graft.commands.export.plan import Plan, facts, largest_file, main_dtype, pins
from graft.core.errors import Problems
from graft.core.output import Output
from graft.core.storage import Json, is_file
from graft.export.diffusion.original import denoisers, draft_original
from graft.models.folder import Model
from graft.models.writing.destinations import SUFFIX, is_one_file, write_file, write_folder
from graft.models.writing.draft import Draft, FolderDraft
from graft.weights.dtypes import parse_dtype
from graft.weights.reader import digest

_TWO_EXPERTS = "Wan 2.2 needs both files: the high-noise one takes the first steps, and the low-noise one the rest."


def plan(config: ExportConfig, model: Model) -> Plan:
    dtype = parse_dtype(config.dtype) if config.dtype else None
    drafts: dict[str, Draft] = {}
    with Problems() as problems:
        for ending, part in denoisers(model).items():
            with problems.checking():
                family, drafts[ending] = draft_original(part, dtype)
    written = main_dtype(copy.tensor for draft in drafts.values() for copy in draft.copies)
    told = facts(config, written, [*family.advice, *[_TWO_EXPERTS] * (len(drafts) > 1)])

    def write(output: Output) -> Json:
        stem = output.path.name.removesuffix(SUFFIX)
        named = [replace(draft, stem=stem + ending) for ending, draft in drafts.items()]
        if not is_one_file(output):
            return write_folder(output, FolderDraft(named), told, pins=pins(model))
        paths = {output.path.with_name(draft.stem + SUFFIX): draft for draft in named}
        results = [
            write_file(path, output.command, output.settings, paths[path], pins(model))
            for path in sorted(paths, key=is_file, reverse=True)  # one that is in the way is found before any work
        ]
        sizes = {"files": [path.name for path in paths], "bytes": sum(result["bytes"] for result in results)}
        return {"model": str(output.path if len(paths) == 1 else output.path.parent), **sizes, **told}

    return Plan(digest(*(draft.weights.fingerprint for draft in drafts.values())), largest_file(drafts.values()), write)
