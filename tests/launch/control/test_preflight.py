"""No doomed launch: `plan`, the dry run and the launch ask one planner, and the dry run sums up what it found."""

import gzip
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import pyarrow
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from graft.cli import build_app
from graft.commands.train import TrainConfig, train
from graft.core.errors import BadHardware, InputError
from graft.core.hosts import THIS_PROCESS
from graft.core.progress import filtered
from graft.core.storage import list_names
from graft.launch.clusters import ClusterFile
from graft.launch.control import reach, submit
from graft.launch.control.job import Job
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.pipeline.commands import RunCommand, TrainCommand
from graft.pipeline.recipes import load_recipe
from graft.pipeline.run import run_recipe
from graft.trainer import hardware
from graft.trainer.data import sample
from tests.support.large_models import config_only
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, tiny_model, write_json

KOREAN = str(SAMPLE / "ko.train.jsonl")
TRAIN = {"model": "base", "data": KOREAN, "steps": 20, "batch_size": 16, "sequence_length": 128}
TOO_LARGE = {"batch_size": 2**17, "sequence_length": 2048, "gradient_accumulation": 1, "remat": "none"}
TPU = {"backend": "tpu", "project": "a", "zones": "us-central2-b", "accelerator": "v4-32", "spot": True}
PODS = {"backend": "kubernetes", "nodes": 2, "gpus_per_node": 8, "gpu": "h100"}
SLURM = {"backend": "slurm", "nodes": 2, "gpus_per_node": 8, "time": "60:00", "memory": "100GB"}
RAY = {"backend": "ray", "address": "http://127.0.0.1:8265"}
GRANT = str(ROOT / "configs/clusters/tpu-grant.yaml")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "base", max_position_embeddings=2048)
    return tmp_path


@pytest.fixture
def out(gcs, gcs_server):
    gcs_server.layouts[gcs.drive] = {"location": "US-CENTRAL2", "locationType": "region"}
    return gcs / "out"


@pytest.fixture
def requests(monkeypatch):
    """What launches hand to their controller, which is not started. No scheduler is asked either."""
    made = []
    monkeypatch.setattr(submit, "start_controller", lambda *arguments: made.append(arguments))
    monkeypatch.setattr(submit, "_follow", lambda *arguments: None)
    for backend in ("tpu.backend.TpuCluster", "kubernetes.KubernetesCluster", "slurm.SlurmCluster", "ray_jobs.RayJobs"):
        monkeypatch.setattr(f"graft.launch.clusters.{backend}.check", lambda *arguments: None)
    monkeypatch.setattr("graft.launch.control.status.status", lambda out: {})
    return made


def file(settings, name="job.yaml"):
    write_json(Path(name), settings)
    return name


def recipe(*later, **changes):
    stages = {"a": {"expand": {"model": "base", "special": ["<|x|>"], "init": "mean"}}}
    stages["b"] = {"train": TRAIN | {"model": "@a"} | changes}
    return file({"stages": stages | dict(zip("cd", later, strict=False))})


def invoke(*words):
    return CliRunner().invoke(build_app(), list(map(str, words)))


def summary(*words):
    result = invoke(*words, "--dry-run", "--json")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)["summary"]


@pytest.mark.parametrize(
    ("cluster", "changes", "named"),
    [
        (TPU, {"batch_size": 3}, "does not divide"),
        (TPU, TOO_LARGE, "on each chip"),
        (TPU, {"accelerator": "gpu"}, "is a TPU"),
        (PODS, TOO_LARGE, "on each chip"),
        (PODS | {"memory": "10kB"}, {}, "Saving a checkpoint needs"),
        (PODS | {"disk": "1GiB"}, {}, "of disk"),
        (SLURM, {"batch_size": 3}, "does not divide"),
        (SLURM, {"accelerator": "tpu"}, "is a GPU"),
        (SLURM | {"memory": "10kB"}, {}, "Saving a checkpoint needs"),
    ],
)
def test_a_doomed_launch_and_its_dry_run_are_refused_alike(out, requests, cluster, changes, named):
    words = "run", recipe(**changes), "-o", out, "--cluster", file(cluster, "cluster.yaml")
    dry, launched = invoke(*words, "--dry-run"), invoke(*words)
    assert isinstance(dry.exception, InputError) and named in str(dry.exception)
    assert str(launched.exception) == str(dry.exception) and not requests and not list_names(out)
    assert named in dry.stdout.partition("  refused ")[2] and "passed" not in dry.stdout


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"accelerator": "tpu"}, "this host has no TPU"),
        ({"mesh": {"fsdp": 16}}, "does not fit"),
        ({"batch_size": 2**12, "gradient_accumulation": 1}, "on each chip"),
    ],
)
def test_a_local_recipe_and_its_dry_run_refuse_a_later_stage_before_the_first(project, monkeypatch, changes, named):
    monkeypatch.setattr(hardware, "host_memory", lambda: 10**8)
    assert named in str(invoke("run", recipe(**changes), "-o", "out", "--dry-run").exception)
    with pytest.raises(InputError, match=named):
        run_recipe(load_recipe("job.yaml"), "out", THIS_PROCESS)
    assert not (project / "out").exists()


def test_a_dry_run_on_a_target_refuses_what_the_plan_does():
    config = file(TRAIN | {"accelerator": "cpu"})
    refusal = invoke("plan", config, "--on", "v4-8").exception
    assert "is a TPU" in str(refusal)
    assert str(invoke("train", config, "out", "--dry-run", "--on", "v4-8").exception) == str(refusal)
    assert summary("train", file(TRAIN), "out", "--on", "v4-8")["stages"]["train"] == "v4-8"


def test_a_dry_run_leaves_a_busy_accelerator_unchecked(monkeypatch):
    def busy(accelerator):
        raise BadHardware("The TPU does not start: it is busy.", "End the program that holds it.")

    monkeypatch.setattr("graft.commands.train.find_topology", busy)
    assert "it is busy" in summary("train", file(TRAIN), "out")["unchecked"][0]


def test_a_job_refuses_hosts_that_cannot_hold_a_save(monkeypatch):
    monkeypatch.setattr("graft.commands.train.choose_platform", lambda accelerator: "gpu")
    monkeypatch.setattr("graft.commands.train.host_memory", lambda: 10_000)
    with pytest.raises(InputError, match="Saving a checkpoint needs"):
        train(TrainConfig(**TRAIN), "out")


def test_a_dry_run_ends_with_a_summary_that_agrees_with_the_plan(out):
    later = {"eval": {"models": ["@b"], "text": KOREAN}}, {"export": {"model": "@b", "format": "hf"}}
    words = "run", recipe(*later), "-o", out, "--cluster", file(TPU, "cluster.yaml")
    found, plan = summary(*words), json.loads(invoke("plan", "job.yaml", "--on", "v4-32", "--json").stdout)
    assert all(found[key] == plan[key] for key in ("target", "hours", "bytes_per_chip", "output_bytes"))
    assert found["stages"] == {"a": "this machine", "b": "the cluster", "c": "the cluster", "d": "this machine"}
    assert found["refused"] == found["unchecked"] == []
    lines = invoke(*words, "--dry-run").stdout.rpartition("Summary\n")[2].splitlines()
    labels = [line[:15].strip() for line in lines]
    assert labels == ["slice", "hours", "memory", "epochs", "duplicates", "storage", "stages", "", "refused"]


@pytest.mark.parametrize("name", ["text.jsonl", "text.jsonl.gz", "text.parquet"])
def test_epochs_are_estimated_from_a_sample(project, monkeypatch, name):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 400_000)
    texts = [" ".join(str(hash((row, word)))[-6:] for word in range(40 + row % 100)) for row in range(3000)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    if name.endswith("parquet"):
        parquet.write_table(pyarrow.table({"text": texts}), name)
    else:
        (project / name).write_bytes(gzip.compress(lines, 1) if name.endswith("gz") else lines)
    tokens = 10 * sum(map(len, load_tokenizer(open_model("base")).documents(texts[:300])))
    config = file(TRAIN | {"data": name, "steps": 2 * tokens // (16 * 128)})
    assert summary("train", config, "out", "--on", "v4-8")["epochs"] == {"train": {name: pytest.approx(2, rel=0.3)}}


def test_the_share_of_tokens_past_the_old_context_is_said_before_training(project, monkeypatch, requests):
    tiny_model(project / "short", max_position_embeddings=64)
    text = "word " * 30
    (project / "text.jsonl").write_text((json.dumps({"text": text}) + "\n") * 99, encoding="utf-8")
    length = len(load_tokenizer(open_model("short")).documents([text])[0])
    settings = TRAIN | {"model": "short", "data": "text.jsonl", "sequence_length": 256}
    settings["rope"] = {"rope_type": "yarn", "factor": 4}
    share = summary("train", file(settings), "out", "--on", "v4-8")["past_old_context"]["train"]
    assert share == pytest.approx((length - 64) / length * (1 - 64 / 256), rel=0.01)

    def stop(job, host):
        raise KeyboardInterrupt

    monkeypatch.setattr("graft.commands.train._train_on_host", stop)
    with filtered((events := []).append):
        with pytest.raises(KeyboardInterrupt):
            train(TrainConfig(**settings), "out")
        submit.launch(Job(TrainCommand(TrainConfig(**settings)), "launched"), ClusterFile.read(file(RAY)), wait=False)
    said = re.findall(r"About ([\d.]+)% of the tokens will lie past the base's old context of 64", str(events))
    assert [float(percent) / 100 for percent in said] == pytest.approx([share, share], abs=0.03)


def test_long_sequences_of_short_documents_are_warned_of(project):
    (project / "text.jsonl").write_text('{"text": "A short one."}\n' * 999, encoding="utf-8")
    config = file(TRAIN | {"data": "text.jsonl", "sequence_length": 2048})
    assert "the documents are too short" in invoke("train", config, "out", "--dry-run", "--on", "v4-8").stderr


def serve_buckets_from(port, monkeypatch):
    for protocol in ("gs", "gcs"):
        monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"})


@pytest.fixture
def silent_bucket(gcs_server, monkeypatch):
    """A bucket whose server takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        serve_buckets_from(server.getsockname()[1], monkeypatch)
        monkeypatch.setattr(reach, "WAIT_SECONDS", 0.5)
        yield "gs://silent"


def test_without_a_network_a_dry_run_prints_and_says_what_it_could_not_check(silent_bucket):
    words = "-o", f"{silent_bucket}/out", "--cluster", file(TPU, "cluster.yaml")
    found = summary("run", recipe(), *words)
    assert found["unreachable"] == {silent_bucket: "does not answer"} and "region" in found["unchecked"][0]
    assert found["hours"] and found["epochs"] and found["stages"]["b"] == "the cluster"
    assert "does not divide" in str(invoke("run", recipe(batch_size=3), *words, "--dry-run").exception)

    printed = invoke("run", recipe(data=f"{silent_bucket}/text.jsonl"), *words, "--dry-run")
    assert printed.exit_code == 0 and "the models and the texts" in printed.stdout and "passed" not in printed.stdout
    assert "queued" in printed.stdout and "  hours " in printed.stdout


def test_without_credentials_a_dry_run_says_so_and_a_refused_login_is_a_refusal(gcs_server, monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 401 if "anonymous" in self.path else 403
            body = json.dumps({"error": {"code": status, "message": "No access"}}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        serve_buckets_from(server.server_port, monkeypatch)
        words = "--cluster", file(TPU, "cluster.yaml")
        found = summary("train", file(TRAIN), "gs://anonymous/out", *words)
        denied = invoke("train", "job.yaml", "gs://private/out", *words, "--dry-run")
        server.shutdown()
    assert "needs credentials" in found["unreachable"]["gs://anonymous"] and found["hours"]
    assert "was refused" in str(denied.exception)


def test_without_the_hub_a_dry_run_still_checks_the_local_texts(hub, project, monkeypatch):
    hub.publish("org/planned", project / "base")
    assert invoke("plan", file(TRAIN | {"model": "org/planned"}), "--on", "v4-8").exit_code == 0  # caches no weights
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
    for model, hardware_words in [("uncached", ("--on", "v4-8")), ("planned", ("--cluster", file(RAY, "ray.yaml")))]:
        words = "train", file(TRAIN | {"model": f"org/{model}"}), "out", *hardware_words
        found = summary(*words)
        assert found["unreachable"] == {"the Hub": "does not answer"} and found["hours"] is None
    assert "absent.txt" in str(invoke(*words, "--set", "data=absent.txt", "--dry-run").exception)


def test_a_grant_is_ranked_by_time_to_finish_in_every_region(project):
    settings = TRAIN | {"model": str(config_only(project / "large", "llama-8b")), "sequence_length": 4096}
    words = "plan", file(settings | {"batch_size": 256, "steps": 50_000}), "--cluster", GRANT
    shapes = json.loads(invoke(*words, "--json").stdout)["shapes"]
    fitting = [shape for shape in shapes if shape["fits"]]
    assert shapes[: len(fitting)] == sorted(fitting, key=lambda shape: shape["hours"])
    assert [shape["target"] for shape in shapes[:3]] == ["v6e-64", "v6e-64", "2xv6e-32"]
    assert {shape["region"] for shape in fitting} == {"europe-west4", "us-central1", "us-central2", "us-east1"}
    assert all("on each chip" in shape["refused"][0] for shape in shapes if shape["target"] == "4xv5e-8")
    assert all("does not divide" in shape["refused"][0] for shape in shapes if shape["target"] == "3xv6e-16")
    assert re.search(r"v6e-64 +europe-west4-a +spot +28\.\d", invoke(*words).stdout)


def test_the_controller_gets_the_hours_of_the_shapes_that_fit_in_the_outputs_region(out, requests):
    invoke("train", file(TRAIN | {"batch_size": 8}), out, "--cluster", GRANT)
    [(request, _, _)] = requests
    assert all("v4-" in target for target in request.hours) and "v4-64" not in request.hours
    assert request.hours["v4-8"] == pytest.approx(2 * request.hours["v4-16"], rel=0.5)


def test_a_host_must_have_the_disk_for_the_model_that_it_scores(out, project):
    config_only(project / "large", "qwen3-30b-a3b")
    stages = {"a": {"train": TRAIN | {"model": "large"}}, "b": {"eval": {"models": ["@a"], "text": KOREAN}}}
    command = RunCommand(load_recipe(file({"stages": stages})))
    assert command.download_bytes(out, None, one_host=False) == pytest.approx(61e9, rel=0.01)
    assert command.download_bytes("on-a-shared-disk", None, one_host=False) == 0


def test_a_model_from_the_hub_takes_the_disk_of_its_files_whatever_their_type(hub, project):
    hub.publish("org/base", project / "base")
    command = TrainCommand(TrainConfig(**TRAIN | {"model": "org/base"}))
    stored = (project / "base/model.safetensors").stat().st_size
    assert command.download_bytes("out", None, one_host=True) == pytest.approx(stored, rel=0.05)


def test_a_job_on_fewer_hosts_is_planned_for_those(out):
    words = "train", file(TRAIN | {"batch_size": 4}), out, "--cluster", file(TPU, "cluster.yaml")
    assert "does not divide" in str(invoke(*words, "--dry-run").exception)
    assert summary(*words, "--hosts", 1)["target"] == "v4-32"


def test_under_slurm_every_stage_runs_in_the_allocation(requests):
    words = "run", recipe({"export": {"model": "@b", "format": "hf"}}), "-o", "out", "--cluster", file(SLURM, "s.yaml")
    assert set(summary(*words)["stages"].values()) == {"the cluster"}
    invoke(*words)
    [(request, _, _)] = requests
    assert request.parts == ["cluster"] and request.job.last_on_cluster is None


def test_hosts_do_not_get_the_hub_token_that_only_a_later_export_needs(requests, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    asked = []
    monkeypatch.setattr("graft.commands.export.check_access", asked.append)
    monkeypatch.setattr("graft.commands.export.reserve_repository", asked.append)
    later = {"export": {"model": "@b", "format": "hf", "hub": "org/name"}}
    invoke("run", recipe(later), "-o", "out", "--cluster", file(RAY, "cluster.yaml"))
    [(request, services, controller_variables)] = requests
    assert services == [] and controller_variables["HF_TOKEN"] == "hf_secret" and request.job.last_on_cluster == "b"

    asked.clear()
    RunCommand(load_recipe("job.yaml"), last_on_cluster="a").run("out", THIS_PROCESS, "cluster")
    assert not asked
