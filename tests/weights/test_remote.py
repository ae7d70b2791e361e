"""Weights read by range, from the Hub and from buckets."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save, save_file

from graft.core.errors import InputError, JobError, TransientError
from graft.core.progress import quiet
from graft.core.retry import Backoff
from graft.core.storage import write_whole
from graft.models.lookup import open_model
from graft.weights.hub import file as hub_file
from graft.weights.remote import scratch
from graft.weights.sources import open_source
from tests.support.servers.base import Reply
from tests.support.tiny import load_tensors, tiny_model

BLOCK = 4096
VALUES = np.arange(10_000, dtype=np.float32)


@pytest.fixture(autouse=True)
def small_blocks_and_no_waits(monkeypatch):
    monkeypatch.setattr(scratch, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(hub_file, "BACKOFF", Backoff(first=0))
    monkeypatch.setenv("GRAFT_SCRATCH", "1MB")
    scratch._shared.cache_clear()
    yield
    scratch._shared.cache_clear()


@pytest.fixture
def published(hub, tmp_path):
    save_file({"a": -VALUES, "w": VALUES, "z": -VALUES}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes(b"{}")
    hub.publish("org/name", tmp_path)
    weights = open_model("org/name").weights
    hub.sent = hub.ranges = 0
    return weights


def read_tiles(weights, name="w", tile=300):
    size = weights.tensors[name].size
    with ThreadPoolExecutor(3) as pool:
        tiles = pool.map(lambda at: weights.read_flat(name, at, min(size, at + tile)), range(0, size, tile))
        return np.concatenate(list(tiles))


def assert_reads_as(weights, folder):
    for name, values in load_tensors(folder).items():
        np.testing.assert_array_equal(read_tiles(weights, name), values.ravel())
        np.testing.assert_array_equal(weights.read(name, slice(3, None)), values[3:])


def test_a_preflight_fetches_headers_alone_and_quietly(hub, tiny, capfd):
    commit = hub.publish("org/name", tiny)
    model = open_model("org/name")
    assert (model.pinned, model.config.values["hidden_size"], len(model.weights.tensors)) == (
        f"org/name@{commit}",
        32,
        21,
    )
    assert model.weights.remote_bytes == (tiny / "model.safetensors").stat().st_size
    assert hub.sent < 3000 and not (model.folder / "model.safetensors").exists()
    assert capfd.readouterr().err == ""


def test_several_passes_fetch_a_tensor_once_in_large_blocks(hub, published):
    hub.requests.clear()
    for _ in range(3):
        np.testing.assert_array_equal(read_tiles(published), VALUES)
    assert (hub.sent, len(hub.requests)) == (VALUES.nbytes, 10)


def test_a_slice_costs_only_its_own_bytes(hub, published):
    np.testing.assert_array_equal(published.read("w", slice(500, 3000)), VALUES[500:3000])
    assert hub.sent == 2500 * 4


def test_scratch_space_is_bounded_and_too_little_is_said(hub, published, monkeypatch, capsys):
    monkeypatch.setenv("GRAFT_SCRATCH", str(2 * BLOCK))
    scratch._shared.cache_clear()
    for at in range(0, 200, 10):
        for name, sign in [("a", -1), ("w", 1), ("z", -1)]:
            np.testing.assert_array_equal(published.read_flat(name, at, at + 10), sign * VALUES[at : at + 10])
    np.testing.assert_array_equal(read_tiles(published), VALUES)
    assert os.fstat(scratch.scratch().file.fileno()).st_size <= 2 * BLOCK
    assert capsys.readouterr().err.count("GRAFT_SCRATCH") == 1


def test_dropped_connections_refusals_and_expired_links_are_ridden_out(hub, tiny):
    hub.publish("org/name", tiny)
    hub.drop_every, hub.refusals = 4, [429, 500, 503]
    weights = pickle.loads(pickle.dumps(open_model("org/name").weights))
    weights.read("model.norm.weight")
    hub.signature += 1
    assert_reads_as(weights, tiny)
    assert hub.dropped > 10 and not hub.refusals


def test_spent_retries_fail_the_job_and_a_later_read_works(hub, published):
    hub.drop_every = 1
    with pytest.raises(JobError, match=r"org/name/model\.safetensors could not be read") as failure:
        published.read_flat("w", 1, 5)
    assert "signature" not in str(failure.value)
    hub.drop_every = 0
    assert published.read_flat("w", 1, 5).tolist() == [1, 2, 3, 4]


def test_the_token_goes_to_the_hub_and_to_no_other_host(hub, tiny, monkeypatch):
    hub.publish("org/private", tiny, token="hf_secret")
    with pytest.raises(InputError, match="hf auth login"):
        open_model("org/private")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    model = open_model("org/private")
    model.weights.read("lm_head.weight")
    model.download()
    elsewhere = [request for request in hub.requests if request.headers["Host"] == hub.other_host]
    assert elsewhere and not any("hf_secret" in str(request.headers) for request in elsewhere)


def test_a_downloaded_model_is_the_same_model_and_needs_no_hub(hub, tiny, monkeypatch, capfd):
    hub.publish("org/name", tiny)
    model = open_model("org/name")
    fingerprint = model.weights.fingerprint
    model.download()
    assert (model.weights.remote_bytes, model.weights.fingerprint) == (0, fingerprint)

    hub.requests.clear()
    capfd.readouterr()
    open_model(model.pinned).download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_reads_as(open_model("org/name").weights, tiny)
    assert not hub.requests and capfd.readouterr().err == ""


def test_a_host_with_an_empty_cache_reads_what_another_has_cached(hub, tiny):
    hub.publish("org/name", tiny)
    model = open_model("org/name")
    model.download()
    sent = pickle.dumps(model.weights)
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert_reads_as(pickle.loads(sent), tiny)


def test_a_quiet_download_prints_nothing(hub, tiny, capfd, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # makes the Hub library draw bars without a terminal
    hub.publish("org/name", tiny)
    with quiet():
        model = open_model("org/name")
        model.download()
    assert model.weights.remote_bytes == 0
    assert capfd.readouterr().err == ""


def test_extra_chat_templates_come_with_the_small_files(hub, tmp_path):
    folder = tiny_model(tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tools.jinja").write_bytes(b"{{ tools }}")
    hub.publish("org/name", folder)
    assert open_model("org/name").file("additional_chat_templates/tools.jinja").read_bytes() == b"{{ tools }}"


def test_the_hub_library_finds_the_revision_that_graft_cached(hub, tiny):
    commit = hub.publish("org/name", tiny)
    open_model("org/name")
    assert huggingface_hub.resolve_revision("org/name", local_files_only=True).resolved == commit


def test_when_the_hub_is_down_the_cache_serves_and_says_so(hub, tiny, monkeypatch, capsys):
    commit = hub.publish("org/name", tiny)
    open_model("org/name")
    monkeypatch.setattr(hub, "answer", lambda request: Reply(503))
    assert open_model("org/name").pinned == f"org/name@{commit}"
    assert "read from the cache" in capsys.readouterr().err
    with pytest.raises(InputError, match="the Hub cannot be reached"):
        open_model("org/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"org/name/model\.safetensors is not in the Hub cache"):
        _ = open_model("org/name").weights


def test_a_read_only_cache_serves_what_it_has_and_names_what_it_lacks(hub, tiny, monkeypatch):
    hub.publish("org/cached", tiny)
    hub.publish("org/new", tiny)
    pinned = open_model("org/cached").pinned
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK)
    assert open_model("org/cached").pinned == pinned
    with pytest.raises(InputError, match="Set HF_HUB_CACHE"):
        open_model("org/new")


def test_a_fresh_host_outlasts_an_outage_or_reports_it_as_transient(hub, tiny, monkeypatch):
    pinned, answer = f"org/name@{hub.publish('org/name', tiny)}", hub.answer
    outage = [Reply(503)] * (hub_file.BACKOFF.attempts + 3)
    monkeypatch.setattr(hub, "answer", lambda request: outage.pop() if outage else answer(request))
    with pytest.raises(TransientError, match="status 503"):
        open_model(pinned)
    assert open_model(pinned).config.values["hidden_size"] == 32


@pytest.mark.parametrize("headers", [{}, {"X-Error-Code": "RevisionNotFound"}])
def test_a_branch_that_is_squashed_after_the_look_up_is_looked_up_again(hub, tiny, tmp_path, monkeypatch, headers):
    old, answer, newer = hub.publish("org/name", tiny), hub.answer, tiny_model(tmp_path / "newer", seed=1)

    def squash(request):
        if f"/tree/{old}" not in request.path:
            return answer(request)
        hub.publish("org/name", newer)
        return Reply(404, headers=headers)

    monkeypatch.setattr(hub, "answer", squash)
    assert_reads_as(open_model("org/name").weights, newer)


def test_a_newer_commit_that_cannot_be_fetched_leaves_the_cached_one_usable(hub, tiny, tmp_path, monkeypatch):
    hub.publish("org/name", tiny)
    open_model("org/name").download()
    hub.publish("org/name", tiny_model(tmp_path / "newer", seed=1))
    answer = hub.answer
    monkeypatch.setattr(hub, "answer", lambda request: Reply(501) if "/tree/" in request.path else answer(request))
    with pytest.raises(InputError, match=r"the Hub cannot be reached \(status 501\)"):
        open_model("org/name")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_reads_as(open_model("org/name").weights, tiny)


@pytest.mark.parametrize(
    ("raised", "seen"), [(RuntimeError("CAS service error"), TransientError), (OSError(28, "No space"), OSError)]
)
def test_a_failed_download_is_the_connections_fault_or_the_disks(published, monkeypatch, raised, seen):
    def fail(*arguments, **options):
        raise raised

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(seen, match=str(raised.args[-1])):
        open_model("org/name").download()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "code", "words"), [(401, "GatedRepo", "is gated"), (402, "EgressLimitReached", "allowance")]
)
def test_a_refusal_that_waiting_will_not_fix_is_named(hub, tiny, monkeypatch, file, status, code, words):
    hub.publish("org/name", tiny)
    refusal, answer = Reply(status, headers={"X-Error-Code": code}), hub.answer
    monkeypatch.setattr(
        hub, "answer", lambda request: refusal if request.path.endswith(f"/{file}") else answer(request)
    )
    with pytest.raises((InputError, JobError), match=words) as failure:
        _ = open_model("org/name").weights
    assert not isinstance(failure.value, TransientError)


def test_a_pinned_model_stays_when_the_hub_moves_on(hub, tiny, tmp_path):
    hub.publish("org/name", tiny)
    hub.publish("org/name", tiny, revision="refs/pr/1")
    old = open_model("org/name")
    hub.publish("org/name", tiny_model(tmp_path / "newer", seed=1))
    assert open_model("org/name").weights.fingerprint != old.weights.fingerprint
    assert open_model("org/name@refs/pr/1").pinned == old.pinned
    assert_reads_as(open_model(old.pinned).weights, tiny)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [("org/nmae", "shows no such model"), ("org/name@v9", "no revision `v9`"), ("org/name@" + "0" * 40, "revision")],
)
def test_a_wrong_name_is_explained(published, reference, cause):
    with pytest.raises(InputError, match=cause):
        open_model(reference)


def test_another_process_reads_the_same_hub(hub, published):
    script = "from graft.models.lookup import *; print(open_model('org/name').weights.read_flat('w', 7, 8)[0])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("7.0\n", "")


def test_a_model_in_a_bucket_is_read_and_a_change_is_noticed(bucket):
    file = bucket / "a model" / "model.safetensors"
    write_whole(file, save({"w": VALUES}))
    write_whole(file.parent / "config.json", b'{"a": 1}')
    model = open_model(f"{file.parent}/")
    np.testing.assert_array_equal(read_tiles(pickle.loads(pickle.dumps(model.weights))), VALUES)
    assert (model.config.values, model.json("absent.json")) == ({"a": 1}, {})
    write_whole(file, save({"w": -VALUES}))
    assert open_model(file).weights.fingerprint != model.weights.fingerprint
    with pytest.raises(InputError, match="changed while"):
        model.weights.read("w")
    with pytest.raises(InputError, match="does not exist"):
        open_model(bucket / "a mod")


def test_a_bucket_read_rides_out_a_dropped_connection_and_a_refusal(gcs, gcs_server):
    write_whole(gcs / "model.safetensors", save({"w": VALUES}))
    weights = open_model(gcs).weights
    gcs_server.ranges, gcs_server.drop_every, gcs_server.refusals = 0, 7, [429]
    np.testing.assert_array_equal(weights.read("w"), VALUES)
    assert gcs_server.dropped and not gcs_server.refusals


def test_a_block_from_google_takes_one_request(gcs, gcs_server):
    write_whole(gcs / "file", bytes(range(100)))
    source = open_source(gcs / "file")
    gcs_server.requests.clear()
    assert source.fetch(10, 12) == bytes([10, 11])
    assert [request.query.get("alt") for request in gcs_server.requests if request.path.endswith("/file")] == ["media"]
