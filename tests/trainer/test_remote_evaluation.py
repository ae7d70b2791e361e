"""Scoring and sampling pass over a model many times, and must download it only once."""

import pytest

from graft.commands.eval import EvalConfig, evaluate
from graft.core.errors import JobError
from graft.models.lookup import open_model


@pytest.fixture
def in_bucket(tiny, gcs):
    for file in tiny.iterdir():
        (gcs / "model" / file.name).write_bytes(file.read_bytes())
    return gcs / "model"


def test_a_model_too_large_for_memory_is_read_once_from_a_bucket(tiny, in_bucket, gcs_server, tmp_path):
    (text := tmp_path / "text.txt").write_text("The cat sat on the mat.", encoding="utf-8")

    def scores(model, **settings):
        config = EvalConfig(models=[str(model)], text={"a": str(text)}, prompt=["The cat"], memory=0, **settings)
        gcs_server.reset()
        return evaluate(config)["models"][0] | {"model": None}, gcs_server.sent

    (_, for_one_token), (remote, for_many) = (scores(in_bucket, max_new_tokens=count) for count in (1, 12))
    assert not remote["samples"][0]["stopped"] and for_many <= for_one_token
    assert remote == scores(tiny, max_new_tokens=12)[0]


def test_each_byte_of_a_kept_model_is_fetched_once(tiny, in_bucket, gcs_server):
    local, kept = open_model(str(tiny)).weights, open_model(str(in_bucket)).kept_locally().weights
    gcs_server.reset()
    for rows in (slice(1, 3), slice(None), slice(2, None)):
        for name in local.tensors:
            assert kept.read(name, rows).tobytes() == local.read(name, rows).tobytes()
    assert gcs_server.sent == sum(tensor.nbytes for tensor in local.tensors.values())


def test_a_disk_too_small_for_the_model_is_refused_before_the_download(in_bucket, monkeypatch):
    monkeypatch.setattr("graft.core.storage.free_bytes", lambda _: 1000)
    with pytest.raises(JobError) as refused:
        open_model(str(in_bucket)).kept_locally()
    assert "TMPDIR" in refused.value.mend
