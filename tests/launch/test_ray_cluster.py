"""`backend: ray`, through the Jobs API of two real nodes that cannot see the user's files."""

import json
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from graft.core.errors import InputError
from graft.launch.clusters import ClusterFile, backend_from
from graft.launch.clusters.kubernetes import manifests
from graft.launch.control.job_state import JobRecord
from graft.launch.ray_cluster import place_hosts
from graft.trainer.hardware import HELD_VARIABLE
from tests.launch.adapters import write_adapter
from tests.launch.namespace import beside, isolated, plain_environment
from tests.launch.processes import command_lines
from tests.launch.recipes import four_stages, write_recipe
from tests.support.command import GRAFT
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, load_tensors, tiny_model, write_json

HUB_TOKEN, RAY_TOKEN = f"hf_{secrets.token_hex(8)}", secrets.token_hex()
OUT = "gs://bucket/한국어 $(run)"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    laptop = tiny_model(folder / "laptop" / "chat", 1).parent
    (folder / "head-only").mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    (laptop / "token").write_text(HUB_TOKEN, encoding="utf-8")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}
    nodes = plain_environment(folder) | quiet | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN}
    nodes["PATH"] = manifests.PATH.replace(manifests.ENVIRONMENT, sys.prefix)  # as in a pod
    nodes["CUDA_VISIBLE_DEVICES"] = "0,1"  # Ray declares no more GPUs than this names
    command = isolated("unshare", "--mount", sys.executable, Path(__file__).with_name("ray_site.py"), folder)
    with ExitStack() as stack:
        for _ in range(3):  # Ray gives its own processes a fixed time to start, which a busy machine can miss
            head = stack.enter_context(subprocess.Popen(command, env=nodes, stdin=PIPE, stdout=PIPE, text=True))
            if started := head.stdout.readline():
                break
        variables, ray_folder = json.loads(started), head.stdout.readline().strip()
        login = {"HF_HOME": str(laptop), "HF_HUB_OFFLINE": "0", "RAY_AUTH_TOKEN": RAY_TOKEN}
        cluster = {"backend": "ray", "address": variables["JOBS_API"], "python": sys.executable, "nodes": 2}
        write_json(laptop / "ray.yaml", cluster)

        def run(*command, code=0, **changes):
            user = plain_environment(laptop) | variables | login | changes
            options = {"env": user, "cwd": laptop, "capture_output": True, "text": True, "timeout": 1200}
            done = subprocess.run(beside(head, *command), **options)
            assert done.returncode == code and "Traceback" not in done.stderr, done.stderr[-4000:]
            return done

        yield SimpleNamespace(folder=folder, laptop=laptop, run=run, ray_folder=ray_folder, head=head)


def test_a_recipe_goes_from_a_laptop_through_the_cluster_into_a_bucket(site):
    stages, corpus = four_stages(site.laptop), "it's $(ko).jsonl"
    shutil.copy(SAMPLE / "ko.train.jsonl", site.laptop / corpus)
    stages["expanded"]["expand"] |= {"model": "base", "corpus": corpus, "init": "mean"}
    stages["trained"]["train"] |= {"data": "it's*.jsonl", "accelerator": "cpu"}
    stages["merged"]["merge"]["models"][1]["model"] = "org/chat"  # workers need the saved login for this
    del stages["scores"]
    stages["exported"] = {"export": {"model": "@merged", "format": "hf"}}
    command = *GRAFT, "run", write_recipe(site.laptop, stages), "-o", OUT, "--cluster", "ray.yaml", "--json"

    done = site.run(*command)
    result, said = json.loads(done.stdout), done.stderr
    assert "2 hosts" in result["stages"]["trained"]["result"]["device"]
    assert not any(stage["skipped"] for stage in result["stages"].values())
    order = ["copying inputs", "(expand)", "tokenizing", "2 hosts, each with 1 CPU core and 2 GPUs", "(export)"]
    assert sorted(order, key=said.index) == order and said.count("tokenizing") == 1

    fetch = "import fsspec, sys; fsspec.filesystem('gs').get(sys.argv[1], sys.argv[2], recursive=True)"
    site.run(sys.executable, "-c", fetch, OUT, out := site.folder / "fetched")
    base, chat, trained, exported = (
        load_tensors(folder)["model.norm.weight"]
        for folder in (site.laptop / "base", site.laptop / "chat", out / "trained/model", out / "exported")
    )
    assert (trained != base).any() and np.allclose(exported, trained + chat - base, atol=1e-6)

    files = [file for root in (out, Path(site.ray_folder)) for file in root.rglob("*") if file.is_file()]
    commands = command_lines(psutil.Process(site.head.pid).children(recursive=True))
    texts = [said, commands, *(file.read_text("latin-1") for file in files)]
    assert len(files) > 50 and not any(token in text for text in texts for token in (HUB_TOKEN, RAY_TOKEN))


def merge_of(inputs):
    models = [{"model": str(tiny_model(inputs / name)), "parameters": {"weight": 1}} for name in "ab"]
    return {"merge_method": "linear", "models": models}


def test_a_rayjobs_entrypoint_runs_as_kuberay_submits_it(site):
    """In HTTPMode the operator posts it to the Jobs API as it stands, with no runtime environment."""
    out = site.folder / "it's $(out)"
    settings = {"merge": {"merge": merge_of(site.folder)}}
    job = JobRecord(command="merge", settings=settings, out=str(out), directory="/", nodes=2, part="cluster")
    spec = manifests.ray_job(backend_from({"backend": "kubernetes"}, ""), job.driver({}, {}))["spec"]
    submit = """
import os, sys, time
from ray.job_submission import JobSubmissionClient
client = JobSubmissionClient(os.environ["JOBS_API"])
name = client.submit_job(entrypoint=sys.argv[1])
while not (job := client.get_job_info(name)).status.is_terminal():
    time.sleep(0.5)
sys.exit(None if job.status == "SUCCEEDED" else job.message)
"""
    site.run(sys.executable, "-c", submit, spec["entrypoint"], RAY_AUTH_MODE="token")
    assert spec["submissionMode"] == "HTTPMode" and load_tensors(out).keys() == load_tensors(site.folder / "a").keys()


def merge_on(site, inputs, out, **options):
    write_json(site.laptop / "merge.yaml", merge_of(inputs))
    return site.run(*GRAFT, "merge", "merge.yaml", out, "--cluster", "ray.yaml", code=2, **options).stderr


def test_what_a_host_cannot_see_is_named(site):
    hidden = site.folder / "head-only"
    merge = merge_of(hidden)
    write_adapter(hidden / "lora")
    merge["models"][1]["model"] = {"model": {"path": merge["models"][1]["model"]}, "lora": str(hidden / "lora")}
    recipe = write_recipe(site.laptop, {"merged": {"merge": merge}})
    done = site.run(*GRAFT, "run", recipe, "-o", site.folder / "out", "--cluster", "ray.yaml", code=2)
    assert f"(127.0.0.3) cannot see {hidden / 'a'}, {hidden / 'b'}, {hidden / 'lora'}." in done.stderr
    said = merge_on(site, site.folder, site.laptop / "out")
    assert f"cannot see {site.laptop / 'out'}" in said and "Starting again" not in said


def test_a_wrong_token_is_refused_before_anything_is_written(site):
    assert "refused this machine's token" in merge_on(site, site.folder, "never", RAY_AUTH_TOKEN="wrong")
    assert not (site.laptop / "never").exists()


def test_nodes_with_accelerators_do_the_work():
    nodes = [{"CPU": 8}, {"CPU": 240, "TPU": 4}, {"CPU": 112, "TPU": 4}]
    layout = place_hosts(nodes, None, {})
    assert (layout.size.count, layout.size.cores, layout.resources) == (2, 112, {"CPU": 112, "TPU": 4})
    assert layout.environment == {HELD_VARIABLE: "tpu:4"}
    with pytest.raises(InputError, match="needs 3 nodes with a TPU, and the cluster has 2"):
        place_hosts(nodes, 3, {})
    with pytest.raises(InputError, match="from 1 to 8 GPUs"):
        place_hosts([{"CPU": 8, "GPU": 1}, {"CPU": 8, "GPU": 8}], None, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend: lsf", "no `lsf` back end"),
        ("backend: [ray]", "back end"),
        ("address: head:6379", "`backend` is missing"),
        ("backend: ray\nadress: http://head:8265", "Did you mean `address`"),
        ("backend: ray\naddress: head:6379", "Jobs API"),
        ("backend: ray\naddress: ray://head:10001", "Jobs API"),
        ("backend: ray\naddress: http://head:port", "address"),
    ],
)
def test_a_bad_cluster_file_is_refused(tmp_path, text, message):
    (tmp_path / "cluster.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        ClusterFile.read(str(tmp_path / "cluster.yaml"))


def test_a_cluster_that_is_down_is_bad_input():
    example = ClusterFile.read(str(ROOT / "configs" / "clusters" / "ray.yaml")).backend
    with socket.socket() as closed, pytest.raises(InputError, match="does not answer"):
        closed.bind(("127.0.0.1", 0))
        example.model_copy(update={"address": f"http://127.0.0.1:{closed.getsockname()[1]}"}).check([])
