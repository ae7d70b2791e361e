"""Imports transformers, which takes over a second, so only the commands that need it call this."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def import_transformers() -> ModuleType:
    """The transformers package, without its notice that PyTorch is not installed."""
    with quiet_transformers():
        import transformers
    return transformers


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides what transformers logs inside the block. graft reports problems itself."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
