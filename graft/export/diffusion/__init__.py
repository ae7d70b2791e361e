"""Flux and Wan under their original tensor names, which Forge and ComfyUI detect them by."""

from collections.abc import Collection

from graft.core.progress import note
from graft.export.diffusion.family import DiffusionFamily
from graft.export.diffusion.flux import FLUX
from graft.export.diffusion.wan import WAN

FAMILIES = (FLUX, WAN)


def recognise(names: Collection[str]) -> DiffusionFamily | None:
    """Returns the family that has these tensors, in either layout."""
    return next((family for family in FAMILIES if family.is_diffusers(names) or family.is_original(names)), None)


def suggest_export(model: str, names: Collection[str]) -> None:
    if (family := recognise(names)) and family.is_diffusers(names):
        note(
            f"This is {family.name} under diffusers' tensor names, which Forge and ComfyUI may not recognise. "
            f"For them you probably want: graft export {model} OUT.safetensors --format single-file"
        )
