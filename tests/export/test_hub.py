"""Uploads, by huggingface_hub's own client, to the stand-in."""

import hashlib
import json
import threading

import pytest
from huggingface_hub import constants, get_session, hf_api

from graft.commands.export import ExportConfig, reserve_repository
from graft.core.errors import InputError, JobError
from graft.core.retry import Backoff
from graft.export.hub import repository as hub_repository
from graft.export.hub import upload
from graft.models.lookup import open_model
from graft.weights.hub import file as hub_file
from graft.weights.writer import DiskFiles
from tests.export.support import edit, exported
from tests.support.command import graft
from tests.support.servers.base import Reply
from tests.support.servers.hub_writes import FINE_GRAINED, READER, WRITER
from tests.support.tiny import load_tensors, tiny_model

OUT = "hf://org/korean"


@pytest.fixture(autouse=True)
def quick_retries(writable_hub, monkeypatch):
    monkeypatch.setattr(hub_file, "BACKOFF", Backoff(attempts=3, first=0))


def files(hub):
    return hub.repositories["org/korean"].files


def steps(hub, word):
    return [request for request in hub.requests if word in request.path]


def by_hand(hub, changes):
    hub.repositories["org/korean"].commit(files(hub) | changes, "Update")


def refused(model, out=OUT, **settings):
    with pytest.raises(InputError) as raised:
        exported(model, out, "hf", **settings)
    return str(raised.value)


def test_a_model_goes_to_a_private_repository_in_one_commit_and_reads_back(tiny, hub, tmp_path):
    assert f"Wrote {OUT}" in graft("export", tiny, OUT, "--format", "hf").stdout
    assert hub.repositories["org/korean"].tokens and len(steps(hub, "/commit/")) == 1
    added = {".gitattributes", "graft_export.json", "README.md", "graft_card.json"}
    assert files(hub).keys() == added | {file.name for file in tiny.iterdir()}
    assert str(tmp_path).encode() not in files(hub)["graft_export.json"]
    weights = open_model("org/korean").weights
    assert all(weights.read(name).tobytes() == values.tobytes() for name, values in load_tensors(tiny).items())
    assert not [path for path in tmp_path.glob("assets/**/*") if path.is_file()]

    hub.requests.clear()
    assert exported(tiny, OUT, "hf")["model"] == OUT
    assert {request.method for request in hub.requests} <= {"GET", "HEAD"}


def test_by_default_large_files_go_through_xet(tiny, hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    graft("export", tiny, OUT, "--format", "gguf", timeout=100)
    exported(tiny, local := tmp_path / "korean.gguf")
    assert files(hub)["korean-F32.gguf"].decode() == hashlib.sha256(local.read_bytes()).hexdigest()
    assert sum(map(len, hub.writes.xet_blocks)) > local.stat().st_size / 2 and not steps(hub, "/lfs/")


def test_formats_lie_side_by_side_and_a_changed_model_replaces_its_own_files(tiny, hub, tmp_path):
    (tiny / "NOTICE").write_bytes(b"old")
    exported(tiny, OUT, "hf")
    exported(tiny, OUT, dtype="q8_0")
    exported(tiny, local := tmp_path / "korean.gguf", dtype="q8_0")
    (tiny / "NOTICE").unlink()
    edit(tiny / "config.json", max_position_embeddings=512)
    exported(tiny, OUT, "hf")
    assert json.loads(files(hub)["config.json"])["max_position_embeddings"] == 512 and "NOTICE" not in files(hub)
    assert files(hub)["korean-Q8_0.gguf"] == local.read_bytes()
    assert "another model" in refused(tiny_model(tmp_path / "other", seed=1))


def test_a_moved_model_is_the_same_export(tiny, hub, tmp_path):
    first = exported(tiny, OUT, "hf")
    before = dict(files(hub))
    moved = tiny.rename(tmp_path / "moved")
    reserve_repository(ExportConfig(model=str(moved), format="hf", hub=OUT))
    assert exported(moved, OUT, "hf") == first and files(hub) == before
    assert "other settings" in refused(moved, dtype="f16")
    with pytest.raises(InputError, match="another model"):
        reserve_repository(ExportConfig(model=str(tmp_path / "not yet trained"), format="hf", hub=OUT))


def test_an_output_folder_in_any_place_can_also_go_to_the_hub(tiny, hub, place):
    exported(tiny, place / "out", "hf")
    (place / "out" / "token.txt").write_bytes(b"private")
    result = exported(tiny, place / "out", "hf", hub="org/korean")
    assert "token.txt" not in files(hub)
    assert (result["model"], result["hub"]) == (str(place / "out"), OUT)
    assert files(hub)["model.safetensors"] == (place / "out" / "model.safetensors").read_bytes()


def test_what_people_put_there_is_never_overwritten(tiny, hub, tmp_path, capsys):
    hub.publish("org/theirs", tiny, token=WRITER)
    assert "did not write, such as config.json" in refused(tiny, "hf://org/theirs")

    hf_api.create_repo("org/korean", private=True)
    by_hand(hub, {"README.md": b"by hand"})
    (tiny / "README.md").write_bytes(b"the model's")
    exported(tiny, OUT, "hf")
    assert files(hub)["README.md"] == b"by hand" and "keeps its own README.md" in capsys.readouterr().err

    by_hand(hub, {"config.json": b"{}"})
    exported(tiny, OUT, "hf")  # there is nothing new to send
    tiny_model(tiny, seed=1)
    assert "config.json in hf://org/korean is not as this export left it" in refused(tiny)
    assert files(hub)["config.json"] == b"{}" and len(steps(hub, "/commit/")) == 1


def test_a_model_card_that_the_hub_refuses_stops_the_export(tiny, hub):
    (tiny / "README.md").write_bytes(b"---\n{base_model: /base}\n---\n")
    assert "not a valid model id" in refused(tiny) and "model.safetensors" not in files(hub)
    (tiny / "README.md").write_bytes(b"---\nbase_model: /home/me/base\nlicense: mit\n---\n")
    exported(tiny, OUT, "hf")
    assert files(hub)["README.md"] == b"---\nlicense: mit\n---\n"


def test_a_commit_that_comes_between_is_not_overwritten(tiny, hub, monkeypatch):
    preupload = hub.writes.preupload

    def raced(request, name):
        by_hand(hub, {"config.json": b"{}"})
        return preupload(request, name)

    hub.writes.steps = {path: raced if step == preupload else step for path, step in hub.writes.steps.items()}
    with pytest.raises(JobError, match="412"):
        exported(tiny, OUT, "hf")
    assert files(hub)["config.json"] == b"{}" and "model.safetensors" not in files(hub)


@pytest.mark.parametrize(
    ("token", "out", "words"),
    [
        ("", OUT, "needs a token"),
        ("hf_expired", OUT, "status 401"),
        (READER, OUT, "may only read"),
        (READER, "hf://org/empty", "status 403"),
        (FINE_GRAINED, OUT, "status 403"),
        (WRITER, "hf://visited/korean", "Use one of: user, org."),
        (WRITER, "hf://org/public", "is public"),
        (WRITER, "hf://korean", "hf://org/name"),
        (WRITER, "hf://org/korean/folder", "hf://org/name"),
    ],
)
def test_the_right_to_write_is_checked_before_any_work(token, out, words, tiny, hub, tmp_path, monkeypatch):
    hf_api.create_repo("org/empty", private=True)
    hf_api.create_repo("org/public")
    monkeypatch.setenv("HF_TOKEN", token)
    assert words in refused(tiny, out)
    assert len(hub.repositories) == 2 and not (tmp_path / "assets").exists()


def test_a_bad_export_makes_no_repository(tiny, hub, monkeypatch):
    assert "not a type" in refused(tiny, dtype="q8_0")
    monkeypatch.setattr(upload, "MAX_FILE_BYTES", 1000)
    assert "the Hub takes 1.0 kB" in refused(tiny)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refused(tiny) and not hub.repositories


def test_transient_errors_are_retried(tiny, hub):
    hub.writes.faults = {"create": [503], "part": [500], "commit": [502, -504]}  # the last commit does go through
    exported(tiny, OUT, "hf")
    assert "model.safetensors" in files(hub) and len(hub.repositories["org/korean"].commits) == 2


def test_a_request_that_is_never_answered_is_sent_again(tiny, hub, monkeypatch):
    monkeypatch.setattr(hub_repository, "SILENCE_SECONDS", 2)
    timeout, hooks = get_session().timeout, list(get_session().event_hooks["request"])
    respond, unanswered, ended = hub.respond, [], threading.Event()

    def silent_once(request):
        if "/commit/" in request.path and not unanswered:
            unanswered.append(get_session().timeout)
            ended.wait(60)
            return Reply(400), False
        return respond(request)

    monkeypatch.setattr(hub, "respond", silent_once)
    try:
        exported(tiny, OUT, "hf")
    finally:
        ended.set()
    assert unanswered == [timeout] and "model.safetensors" in files(hub)
    assert get_session().event_hooks["request"] == hooks


@pytest.mark.parametrize(("format", "name"), [("hf", "config.json"), ("gguf", "korean-F32.gguf")])
def test_a_failed_upload_shows_nothing_and_nothing_is_written_or_sent_again(
    tiny, hub, tmp_path, monkeypatch, format, name
):
    hub.writes.faults = {"commit": [500] * 3}
    with pytest.raises(JobError, match="same command"):
        exported(tiny, OUT, format)
    [waiting] = tmp_path.glob(f"assets/**/{name}")
    written = waiting.read_bytes()
    monkeypatch.delattr(DiskFiles, "create")
    assert files(hub).keys() == {".gitattributes"}
    hub.requests.clear()
    exported(tiny, OUT, format)
    assert files(hub)[name] == written and not [r for r in hub.requests if r.method == "PUT"]
