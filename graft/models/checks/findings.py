"""One thing that is wrong with a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graft.core.errors import InputError, InputErrors


@dataclass(frozen=True)
class Finding:
    model: str
    kind: str  # listed in docs/checkpoints.md
    cause: str
    mend: str
    tensor: str | None = None


@contextmanager
def as_findings(found: list[Finding], model: str, kind: str) -> Iterator[None]:
    """What would stop another command is a finding here."""
    try:
        yield
    except InputError as raised:
        for error in raised.errors if isinstance(raised, InputErrors) else [raised]:
            found.append(Finding(model, kind, error.cause, error.mend))
