"""Drafts a denoiser in its original layout."""

from dataclasses import replace

from graft.core.errors import InputError
from graft.export.diffusion import FAMILIES, recognise
from graft.export.diffusion.family import Family
from graft.export.diffusion.names import original_names
from graft.models.folder import Model
from graft.models.writing.draft import Copy, Draft, Span, draft_weights
from graft.weights.header import Tensor

_EXPERTS = (("transformer", "transformer_2"), ("high_noise_model", "low_noise_model"))  # diffusers', and Wan 2.2's own


def denoisers(model: Model) -> dict[str, Model]:
    """The model itself, a pipeline's transformer, or Wan 2.2's two, by how each one's file name ends."""
    folders = set() if model.entry else {name.partition("/")[0] for name in model.tree() if "/" in name}
    for high, low in _EXPERTS:
        if {high, low} <= folders:
            return {"_high_noise": model.part(high), "_low_noise": model.part(low)}
    if model.is_pipeline and "transformer" not in folders:
        raise _unknown(model)
    return {"": model.part("transformer") if "transformer" in folders else model}


def draft_original(model: Model, dtype: str | None) -> tuple[Family, Draft]:
    draft = replace(draft_weights(model, model.weights_as(dtype) if dtype else model.stored, dtype), count=1)
    tensors = {copy.tensor.name: copy.tensor for copy in draft.copies}
    if not (family := recognise(tensors)):
        raise _unknown(model)
    if family.is_original(tensors):
        return family, draft
    joins = original_names(family, tensors, model.name).items()
    copies = [_joined(family, name, [tensors[source] for source in sources]) for name, sources in joins]
    return family, replace(draft, copies=copies)


def _joined(family: Family, name: str, parts: list[Tensor]) -> Copy:
    first, swapped = parts[0], name.startswith(family.swapped)
    if len(parts) == 1 and not swapped:
        return Copy(replace(first, name=name), (Span(first.name, 0, first.size),))
    alike = all(part.shape and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:]) for part in parts)
    if not alike or (swapped and first.shape[0] % 2):
        found = ", ".join(f"{part.name} ({part.dtype} {list(part.shape)})" for part in parts)
        raise InputError(f"{name} cannot be made from {found}.", "If their types differ, choose one with --dtype.")
    spans = [Span(part.name, 0, part.size) for part in parts]
    if swapped:
        spans = [Span(first.name, first.size // 2, first.size), Span(first.name, 0, first.size // 2)]
    return Copy(Tensor(name, first.dtype, (sum(part.shape[0] for part in parts), *first.shape[1:])), tuple(spans))


def _unknown(model: Model) -> InputError:
    known = " or ".join(family.name for family in FAMILIES)
    return InputError(
        f"{model.name} does not have the tensors of a whole {known} denoiser.",
        "Name the pipeline, or the folder with all the shards. To join another model's, use `graft reshard`.",
    )
