"""A run in a bucket whose folders stay when they are empty."""

import pytest

from graft.core import storage
from graft.core.errors import JobError
from graft.trainer import checkpoint
from tests.support.training import train_here


@pytest.mark.parametrize("may_remove_folders", [True, False])
def test_cut_saves_and_empty_folders_lose_no_checkpoint(
    tiny, hierarchical_gcs, gcs_server, monkeypatch, may_remove_folders
):
    out, settings = hierarchical_gcs / "run", {"checkpoint": {"every_steps": 2, "keep": 2}}
    if not may_remove_folders:
        monkeypatch.setattr(storage, "remove_empty_folders", lambda folder: None)

    def cut_short(*arguments):
        raise OSError("cut short")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write_manifest", cut_short)
        with pytest.raises(JobError, match="cut short"):
            train_here(tiny, out, **settings)
    for step in (7, 8, 9):
        gcs_server.make_folder(out.drive, f"run/checkpoints/{step}/state/")

    assert train_here(tiny, out, **settings)["steps"] == 6
    assert storage.list_names(out / "checkpoints") == {"4", "6"}
    assert ("run/checkpoints/2/" in gcs_server.folders[out.drive]) != may_remove_folders
    assert train_here(tiny, out, **settings, steps=7)["steps"] == 7
