"""Finds what is wrong with a model, and repairs it. This file holds what all the checks share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from graft.core.errors import InputError, InputErrors
from graft.models.folder import Model
from graft.weights.header import Tensor
from graft.weights.reader import Checkpoint


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a model. The fields are keys of `graft inspect --json`."""

    model: str
    kind: str  # listed in the manual
    cause: str
    mend: str
    tensor: str | None = None


@contextmanager
def as_findings(findings: list[Finding], model: str, kind: str) -> Iterator[None]:
    """Turns the input errors that would stop another command into findings."""
    try:
        yield
    except InputError as raised:
        for error in raised.errors if isinstance(raised, InputErrors) else [raised]:
            findings.append(Finding(model, kind, error.cause, error.mend))


def weights_to_check(model: Model) -> Checkpoint:
    """Returns FP8 with its scales applied, and any other quantized model as it is stored."""
    return model.copyable


def index_in(tensor: Tensor, position: int) -> list[int]:
    """Returns the index in a tensor's shape of a position in the flattened tensor."""
    return [int(index) for index in np.unravel_index(position, tensor.shape)]
