"""What graft knows of a family of diffusion models."""

from collections.abc import Collection
from dataclasses import dataclass

_BUNDLED = "model.diffusion_model."  # the prefix that ComfyUI saves a denoiser under


@dataclass(frozen=True)
class DiffusionFamily:
    """A family's tensor names.

    `table` maps original modules or tensors to diffusers', with N for a block's number.
    Several names, with spaces between, are joined along the first axis in that order.
    """

    name: str
    table: dict[str, str]
    diffusers_marks: tuple[str, ...]  # tensors that together tell it from its relatives
    original_marks: tuple[str, ...]
    optional: tuple[str, ...]  # parts of the original names that only some variants have
    advice: tuple[str, ...]  # where the file goes, and what else it needs
    swapped: tuple[str, ...] = ()  # original modules whose two halves come in the other order
    unused: tuple[str, ...] = ()  # diffusers modules that nothing reads

    def is_diffusers(self, names: Collection[str]) -> bool:
        return all(mark in names for mark in self.diffusers_marks)

    def is_original(self, names: Collection[str]) -> bool:
        return any(all(prefix + mark in names for mark in self.original_marks) for prefix in ("", _BUNDLED))


def within(original: str, diffusers: str, table: dict[str, str]) -> dict[str, str]:
    """Returns the table with a prefix on each side."""
    return {original + new: " ".join(diffusers + name for name in old.split()) for new, old in table.items()}
