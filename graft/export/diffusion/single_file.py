"""Exports a Flux or Wan denoiser as one file under its original tensor names, as Forge and ComfyUI load it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from graft.core.errors import InputError, Problems
from graft.core.fingerprint import digest
from graft.core.output import Output
from graft.core.storage import Json, is_file
from graft.export.diffusion import FAMILIES, recognise
from graft.export.diffusion.family import DiffusionFamily
from graft.export.plan import ExportPlan, export_details, for_export, largest_file, main_dtype
from graft.models.folder import Model
from graft.models.writing.destinations import SUFFIX, hub_pins, is_one_file, write_file, write_folder
from graft.models.writing.plan import FolderPlan, Span, TensorCopy, WritePlan, plan_weights
from graft.weights.dtypes import parse_dtype
from graft.weights.header import Tensor

_BLOCK = re.compile(r"(\w+)\.(\d{1,4})\.")
_ENDINGS = ("", ".weight", ".bias")
_TWO_EXPERTS = "Wan 2.2 needs both files: the high-noise one takes the first steps, and the low-noise one the rest."
_EXPERTS = (("transformer", "transformer_2"), ("high_noise_model", "low_noise_model"))  # diffusers', and Wan 2.2's own


def plan_single_file(model: Model, dtype: str | None) -> ExportPlan:
    """Plans the export: one file, or one for each of Wan 2.2's two denoisers."""
    dtype = parse_dtype(dtype) if dtype else None
    plans: dict[str, WritePlan] = {}
    with Problems() as problems:
        for ending, part in _denoisers(model).items():
            with problems.checking():
                family, plans[ending] = _plan_original(part, dtype)
    written = main_dtype(tensor for plan in plans.values() for tensor in plan.tensors)
    advice = [*family.advice, _TWO_EXPERTS] if len(plans) > 1 else family.advice
    details = export_details("single-file", written, advice)

    def write(output: Output) -> Json:
        stem = output.path.name.removesuffix(SUFFIX)
        named = [replace(plan, stem=stem + ending) for ending, plan in plans.items()]
        if not is_one_file(output):
            return write_folder(output, FolderPlan(named), hub_pins(model), details)
        paths = {output.path.with_name(plan.stem + SUFFIX): plan for plan in named}
        results = [
            write_file(path, output, paths[path], hub_pins(model))
            for path in sorted(paths, key=is_file, reverse=True)  # one that is in the way is found before any work
        ]
        sizes = {"files": [path.name for path in paths], "bytes": sum(result["bytes"] for result in results)}
        return {"model": str(output.path if len(paths) == 1 else output.path.parent), **sizes, **details}

    source = digest(*(plan.weights.fingerprint for plan in plans.values()))
    return ExportPlan(source, written, largest_file(plans.values()), write)


def _denoisers(model: Model) -> dict[str, Model]:
    """Returns the model, a pipeline's transformer, or Wan 2.2's two, by the ending of each one's file name."""
    folders = set() if model.entry else {name.partition("/")[0] for name in model.tree() if "/" in name}
    for high, low in _EXPERTS:
        if {high, low} <= folders:
            return {"_high_noise": model.part(high), "_low_noise": model.part(low)}
    if model.is_pipeline and "transformer" not in folders:
        raise _unknown(model)
    return {"": model.part("transformer") if "transformer" in folders else model}


def _plan_original(model: Model, dtype: str | None) -> tuple[DiffusionFamily, WritePlan]:
    weights = model.weights_as(dtype) if dtype else model.stored
    plan = for_export(replace(plan_weights(model, weights, dtype), count=1))
    tensors = {tensor.name: tensor for tensor in plan.tensors}
    if not (family := recognise(tensors)):
        raise _unknown(model)
    if family.is_original(tensors):
        return family, plan
    joins = _original_names(family, tensors, model.name).items()
    copies = [_joined(family, name, [tensors[source] for source in sources]) for name, sources in joins]
    return family, replace(plan, copies=copies)


def _joined(family: DiffusionFamily, name: str, parts: list[Tensor]) -> TensorCopy:
    first, swapped = parts[0], name.startswith(family.swapped)
    if len(parts) == 1 and not swapped:
        return TensorCopy(replace(first, name=name), (Span(first.name, 0, first.size),))
    alike = all(part.shape and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:]) for part in parts)
    if not alike or (swapped and first.shape[0] % 2):
        found = ", ".join(f"{part.name} ({part.dtype} {list(part.shape)})" for part in parts)
        raise InputError(f"{name} cannot be made from {found}.", "If their types differ, choose one with --dtype.")
    spans = [Span(part.name, 0, part.size) for part in parts]
    if swapped:
        spans = [Span(first.name, first.size // 2, first.size), Span(first.name, 0, first.size // 2)]
    return TensorCopy(Tensor(name, first.dtype, (sum(part.shape[0] for part in parts), *first.shape[1:])), tuple(spans))


def _unknown(model: Model) -> InputError:
    known = " or ".join(family.name for family in FAMILIES)
    return InputError(
        f"{model.name} does not have the tensors of a whole {known} denoiser.",
        "Name the pipeline, or the folder with all the shards. To join another model's, use `graft reshard`.",
    )


def _original_names(family: DiffusionFamily, tensors: dict[str, Tensor], model: str) -> dict[str, list[str]]:
    """Returns each original tensor with those that it is joined from. An incomplete model is refused."""
    joins: dict[str, list[str]] = {}
    lacking: list[str] = []
    for original, sources in _table_entries(family, tensors):
        found = {end: [name + end for name in sources] for end in _ENDINGS if any(n + end in tensors for n in sources)}
        lacking += [name for names in found.values() for name in names if name not in tensors]
        if not found.keys() - {".bias"} and (found or not any(part in original for part in family.optional)):
            lacking.append(sources[0])
        joins |= {original + end: names for end, names in found.items()}
    used = {name for names in joins.values() for name in names}
    unknown = [name for name in tensors if name not in used and not any(part in name for part in family.unused)]
    with Problems() as problems:
        if lacking:
            problems.add(f"{model} lacks {_some(lacking)}.", "Name the folder that holds all its shards.")
        if unknown:
            cause = f"{model} has {_some(unknown)}, which {family.name}'s original layout has no place for."
            problems.add(cause, "Merge any adapter in first. To join shards as they are, use `graft reshard`.")
    return joins


def _table_entries(family: DiffusionFamily, names: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields the family's table, with a block's entries once for each block up to the last that is stored."""
    counts: dict[str, int] = defaultdict(int)
    for block in filter(None, map(_BLOCK.match, names)):
        counts[block[1]] = max(counts[block[1]], int(block[2]) + 1)
    for original, sources in family.table.items():
        stack, is_block, _ = sources.partition(".N.")
        for number in range(counts[stack] if is_block else 1):
            yield original.replace(".N.", f".{number}."), sources.replace(".N.", f".{number}.").split()


def _some(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
