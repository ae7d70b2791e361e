import pytest

from graft.core import progress
from graft.merge.engine import tiling


@pytest.fixture
def small_tiles(monkeypatch):
    """Cuts tiny tensors into many tiles, blocks and parts, as real ones are."""
    for name, values in {
        "TILE_VALUES": 1200,
        "BLOCK_VALUES": 1000,
        "PART_VALUES": 6000,
        "MIN_PART_VALUES": 1,
    }.items():
        monkeypatch.setattr(tiling, name, values)


@pytest.fixture
def said():
    """The notes and warnings so far."""
    texts = []
    progress.listen(lambda event: isinstance(event, progress.Message) and texts.append(event.text))
    yield texts
    progress.listen(None)
