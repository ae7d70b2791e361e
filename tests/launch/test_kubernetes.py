"""`backend: kubernetes`, against Kubernetes' own schemas and a stand-in for kubectl."""

import base64
import copy
import json
import os
import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.launch.clusters import ClusterFile, backend_from
from graft.launch.clusters.backend import Driver, Report, Shape, State
from graft.launch.clusters.kubernetes import manifests
from graft.launch.environment import for_workers
from graft.launch.ray_cluster import RAY_SETTINGS
from graft.launch.ssh.wheel import running_wheel
from graft.weights.remote.scratch import scratch_bytes
from tests.support.outside import ROOT, missing, run_oracle

HERE = Path(__file__).parent
ODD = "a b'\"\\ $(PATH) $$ `id` %j\nMANIFEST\n한"
DRIVER = Driver("graft-test-1", ["-m", "driver"], {"XLA_FLAGS": ODD}, {"HF_TOKEN": "hf_never_shown"})

GIB = 2**30
FAST_NETWORK = {
    "metadata": {"annotations": {"networking.gke.io/default-interface": "eth0"}, "labels": None},
    "spec": {
        "hostNetwork": True,
        "terminationGracePeriodSeconds": None,
        "containers": [
            {"name": "daemon", "image": "registry.example/daemon"},
            {
                "name": "ray",
                "env": [{"name": "NCCL_NET", "value": "FasTrak"}, {"name": "LD_LIBRARY_PATH", "value": "/lib"}],
                "resources": {"limits": {"rdma/ib": 1}},
                "volumeMounts": [{"name": "graft", "mountPath": "/again"}],
            },
        ],
        "volumes": [{"name": "libraries", "hostPath": {"path": "/home/kubernetes/bin"}}],
    },
}


def backend(**settings):
    return backend_from({"backend": "kubernetes", **settings}, "cluster.yaml")


def example(kind):
    return ClusterFile.read(str(ROOT / f"configs/clusters/kubernetes-{kind}.yaml")).backend


def groups(job):
    spec = job["spec"]["rayClusterSpec"]
    return spec["headGroupSpec"], *spec["workerGroupSpecs"]


def on_path(folder, name, text, monkeypatch):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n", encoding="utf-8")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


class Store:
    def __init__(self, file):
        self.file = file
        file.write_text('{"objects": [], "calls": [], "error": null}', encoding="utf-8")

    def __getitem__(self, key):
        return json.loads(self.file.read_bytes())[key]

    def __setitem__(self, key, value):
        self.file.write_text(json.dumps(json.loads(self.file.read_bytes()) | {key: value}), encoding="utf-8")

    def add(self, kind, name, labels=(), **fields):
        self["objects"] += [{"kind": kind, "metadata": {"name": name, "labels": dict(labels)}, **fields}]

    def set_status(self, **status):
        self["objects"] = [item | {"status": status} if item["kind"] == "RayJob" else item for item in self["objects"]]


@pytest.fixture
def store(tmp_path, monkeypatch):
    on_path(
        tmp_path, "kubectl", f'exec {shlex.join([sys.executable, "-IS", str(HERE / "kubectl.py")])} "$@"', monkeypatch
    )
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "store.json"))
    return Store(tmp_path / "store.json")


def test_pods_and_their_sources_pass_the_strict_schemas_and_broken_ones_do_not(tmp_path):
    tolerations = [{"key": "team", "operator": "Equal", "value": "a"}]
    full = backend(volumes={"/mnt/a b": "claim"}, service_account="me", tolerations=tolerations, labels={"a": "b"})
    patched = backend(gpus_per_node=8, pod_patch=FAST_NETWORK, head_pod_patch={"spec": {"priorityClassName": "high"}})
    jobs = [manifests.ray_job(each, DRIVER) for each in (example("gpu"), example("tpu"), full, patched)]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for job in jobs for group in groups(job)]
    good = [*pods, manifests.secret(DRIVER), *manifests.code_maps(DRIVER.id)]
    misspelt, mistyped = copy.deepcopy(pods[1]), copy.deepcopy(pods[1])
    misspelt["spec"]["containers"][0]["lifecycle"]["prestop"] = {}
    mistyped["spec"]["terminationGracePeriodSeconds"] = "120"
    (tmp_path / "objects.json").write_text(json.dumps([*good, misspelt, mistyped]), encoding="utf-8")
    *verdicts, unknown, wrong = run_oracle(HERE / "oracles/kubernetes_schemas.py", tmp_path / "objects.json")
    assert verdicts == [None] * len(good)
    assert "'prestop' was unexpected" in unknown and "is not of type" in wrong


@pytest.mark.parametrize(
    "tpu, name, hosts, chips",
    [
        ({"type": "v4", "topology": "2x2x4"}, "tpu-v4-podslice", 4, 4),
        ({"type": "v5p", "topology": "2x2x1"}, "tpu-v5p-slice", 1, 4),
        ({"type": "v5e", "topology": "2x4"}, "tpu-v5-lite-podslice", 1, 8),
        ({"type": "v6e", "topology": "2x4", "chips_per_host": 4}, "tpu-v6e-slice", 2, 4),
        ({"type": "v6e", "topology": "8x8"}, "tpu-v6e-slice", 16, 4),
    ],
)
def test_a_slice_is_one_replica_of_its_hosts_and_only_they_are_spot(tpu, name, hosts, chips):
    cluster = backend(tpu=tpu, spot=True)
    head, workers = groups(manifests.ray_job(cluster, DRIVER))
    pod = workers["template"]["spec"]
    assert (workers["replicas"], workers["numOfHosts"], cluster.host_count()) == (1, hosts, hosts)
    assert pod["containers"][0]["resources"]["limits"]["google.com/tpu"] == chips
    assert list(pod["nodeSelector"].values()) == [name, tpu["topology"], "true"]
    assert "[tpu," in pod["initContainers"][0]["command"][-1]
    assert "nodeSelector" not in head["template"]["spec"]


def test_gpu_nodes_are_replicas_and_ray_asks_for_a_token():
    job = manifests.ray_job(example("gpu"), DRIVER)
    workers = groups(job)[1]
    assert (workers["replicas"], workers["minReplicas"], workers["numOfHosts"]) == (2, 2, 1)
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_a_patch_is_merged_into_the_workers_pod_by_name():
    head, workers = groups(manifests.ray_job(backend(gpus_per_node=8, pod_patch=FAST_NETWORK), DRIVER))
    metadata, spec = workers["template"]["metadata"], workers["template"]["spec"]
    ray, daemon = spec["containers"]  # KubeRay takes the first for Ray's
    variables = {entry["name"]: entry["value"] for entry in ray["env"]}
    assert (ray["name"], daemon["name"], [each["name"] for each in spec["volumes"]][-2:]) == (
        "ray",
        "daemon",
        ["code", "libraries"],
    )
    assert variables.items() >= {"NCCL_NET": "FasTrak", "LD_LIBRARY_PATH": "/lib", "PATH": manifests.PATH}.items()
    assert ray["resources"]["limits"].keys() == {"memory", "nvidia.com/gpu", "rdma/ib"}
    assert [mount["mountPath"] for mount in ray["volumeMounts"]] == [manifests.ENVIRONMENT, "/again"]
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet" and "terminationGracePeriodSeconds" not in spec
    assert metadata == FAST_NETWORK["metadata"] | {"labels": {"app.kubernetes.io/instance": DRIVER.id}}
    assert head == groups(manifests.ray_job(backend(), DRIVER))[0]


@pytest.mark.parametrize(
    "settings, shape",
    [
        ({}, Shape(None, 1, "cpu", 32 * GIB, 10 * GIB, spot=False)),
        ({"tpu": {"type": "v6e", "topology": "4x4"}}, Shape("v6e-16", 4, "tpu", 32 * GIB, 32 * GIB, spot=False)),
        (
            {"nodes": 2, "gpus_per_node": 8, "node_selector": {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}},
            Shape("2xh100-8", 2, "gpu", 32 * GIB, 32 * GIB, spot=False, gpus_per_host=8),
        ),
        (
            {"gpus_per_node": 1, "memory": "50GiB", "disk": "99GiB"},
            Shape(None, 1, "gpu", 50 * GIB, 99 * GIB, spot=False, gpus_per_host=1),
        ),
    ],
)
def test_pods_request_the_memory_and_the_disk_that_the_launch_plans_with(settings, shape):
    assert backend(**settings).shapes() == [shape]
    head, worker = (group["template"]["spec"] for group in groups(manifests.ray_job(backend(**settings), DRIVER)))
    assert int(worker["containers"][0]["resources"]["limits"]["memory"]) == shape.host_memory
    for pod, disk in ((head, 10 * GIB), (worker, shape.host_disk)):
        containers = *pod["initContainers"], *pod["containers"]
        assert {int(each["resources"]["requests"]["ephemeral-storage"]) for each in containers} == {disk}
        variables = {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}
        assert variables.items() >= RAY_SETTINGS.items()
    assert RAY_SETTINGS["RAY_prestart_worker_first_driver"] == RAY_SETTINGS["RAY_worker_niceness"] == "0"


@pytest.mark.parametrize(("asked", "head", "worker"), [("1GiB", 1, 1), ("9GiB", 4, 9), ("999GiB", 4, 40)])
def test_each_pods_scratch_file_fits_its_own_disk(monkeypatch, asked, head, worker):
    job = manifests.ray_job(backend(disk="100GiB"), Driver("graft-test-1", [], {"GRAFT_SCRATCH": asked}))
    from_driver, sizes = {}, []
    for group in groups(job):
        own = {entry["name"]: entry["value"] for entry in group["template"]["spec"]["containers"][0]["env"]}
        monkeypatch.setattr(os, "environ", own | from_driver)
        from_driver = for_workers([])
        sizes.append(scratch_bytes() / GIB)
    assert sizes == [head, worker]


def test_a_label_may_have_the_name_of_a_merged_list():
    patch = {"metadata": {"labels": {"env": "prod"}}, "spec": {"nodeSelector": {"env": "prod"}}}
    pod = groups(manifests.ray_job(backend(pod_patch=patch), DRIVER))[1]["template"]
    assert pod["metadata"]["labels"]["env"] == pod["spec"]["nodeSelector"]["env"] == "prod"


def test_a_job_that_holds_a_node_and_does_not_start_is_ended_but_a_queued_one_waits(store):
    def report(minutes, *scheduled):
        since = f"{datetime.now(UTC) - timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}"
        store["objects"] = []
        store.add("RayJob", DRIVER.id, manifests.own_labels(DRIVER.id), status={"jobDeploymentStatus": "Initializing"})
        for kind, is_scheduled in zip(("head", "worker", "worker"), scheduled, strict=True):
            condition = {"type": "PodScheduled", "status": str(is_scheduled), "lastTransitionTime": since}
            labels = {"app.kubernetes.io/instance": DRIVER.id, "ray.io/node-type": kind}
            store.add("Pod", "pod", labels, status={"conditions": [condition]})
        found = backend(nodes=2).driver_state("", DRIVER)
        return found.state, found.queued

    assert report(999, True, False, False) == (State.WAITING, True)
    assert report(5, True, True, True) == (State.WAITING, False)
    assert report(31, True, True, False) == (State.ENDED, False)


def test_kuberay_ends_the_job_at_the_deadline():
    in_a_day = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    assert 80_000 < manifests.ray_job(backend(deadline=in_a_day), DRIVER)["spec"]["activeDeadlineSeconds"] <= 86_400
    assert "activeDeadlineSeconds" not in manifests.ray_job(backend(), DRIVER)["spec"]


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"tpu": {"type": "v4", "topology": "4x4"}}, "looks like 2x2x4"),
        ({"tpu": {"type": "v6e", "topology": "3x3"}}, "does not divide into hosts of 4"),
        ({"tpu": {"type": "v6e", "topology": "4x4"}, "nodes": 2}, "the topology decides"),
        ({"volumes": {"relative": "claim"}}, "volumes"),
        ({"gpus_per_node": 1, "gpu": "h1000"}, "Write one of a100-40gb"),
        ({"gpu": "h100"}, "Add `gpus_per_node`"),
        ({"pod_patch": {"hostNetwork": True}}, "Move `hostNetwork` under"),
        ({"pod_patch": {"spec": None}}, "as mappings"),
        ({"pod_patch": {"spec": {"containers": [{"name": "worker"}]}}}, "or write `name: ray`"),
        ({"pod_patch": {"spec": {"containers": [{"name": "ray", "env": {"A": "b"}}]}}}, "each item has a `name`"),
        ({"head_pod_patch": {"spec": {"containers": [{"name": "ray", "$patch": "delete"}]}}}, "no directives"),
        ({"pod_patch": {"spec": {"containers": [{"name": "ray", "resources": {"limits": {"memory": 1}}}]}}}, "a key"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(InputError, match=cause):
        backend(**settings)


def test_a_job_is_submitted_found_again_and_removed_with_nothing_else(store, monkeypatch):
    monkeypatch.setattr(manifests, "PART_BYTES", 200_000)
    store.add("Secret", "theirs", {"app.kubernetes.io/instance": DRIVER.id})
    store.add("RayJob", "graft-test-2", manifests.own_labels("graft-test-2"))
    others = store["objects"]
    store.add("ConfigMap", "graft-test-1-code-0", manifests.own_labels(DRIVER.id))  # from a submission cut short

    def state():
        return backend(namespace="lab").driver_state("", DRIVER)

    assert state() == Report(State.ABSENT)
    backend(namespace="lab").submit("", DRIVER)
    *maps, secret, job = store["objects"][2:]
    parts = sorted(part for each in maps for part in each["binaryData"].items())
    assert len(parts) > 1 and b"".join(base64.b64decode(data) for _, data in parts) == running_wheel().content
    sources = groups(job)[1]["template"]["spec"]["volumes"][1]["projected"]["sources"]
    assert [source["configMap"]["name"] for source in sources] == [each["metadata"]["name"] for each in maps]
    assert base64.b64decode(secret["data"]["HF_TOKEN"]) == b"hf_never_shown"

    unplaced = {"conditions": [{"reason": "Unschedulable", "message": "0/3 nodes are available."}]}
    store.add("Pod", "pod", groups(job)[1]["template"]["metadata"]["labels"], status=unplaced)
    store.set_status(jobDeploymentStatus="Initializing")
    assert state() == Report(
        State.WAITING, "RayJob graft-test-1 is initializing. 0/3 nodes are available.", queued=True
    )
    failed = {"name": "install", "restartCount": 3, "ready": False, "lastState": {"terminated": {"message": "no pip"}}}
    store.add("Pod", "other", {"app.kubernetes.io/instance": DRIVER.id}, status={"initContainerStatuses": [failed]})
    with pytest.raises(InputError, match="could not be installed in the pod other:\nno pip"):
        state()
    store.set_status(jobDeploymentStatus="Running")
    assert state().state == State.RUNNING
    store.set_status(jobDeploymentStatus="Failed", message="its last words")
    assert state() == Report(State.ENDED, "its last words")

    backend(namespace="lab").cancel("", DRIVER)
    assert [item["metadata"] for item in store["objects"] if item["kind"] != "Pod"] == [o["metadata"] for o in others]
    assert all(call[0] == "--namespace=lab" for call in store["calls"])
    for form in ("hf_never_shown", secret["data"]["HF_TOKEN"]):
        assert form not in json.dumps([store["calls"], job, backend().describe("", DRIVER)])


def test_the_preflight_checks_the_output_its_region_and_the_cluster(store, gcs, tmp_path):
    with pytest.raises(InputError, match="The pods cannot write to"):
        backend(volumes={f"{tmp_path}/o": "claim"}).check([locate(tmp_path / "out")])
    backend(volumes={str(tmp_path): "claim"}).check([locate(tmp_path / "out")])
    store.add("Node", "node", spec={"providerID": "gce://project/us-east5-b/node"})
    with pytest.raises(InputError, match="is in us-central2, so a slice in us-east5-b"):
        backend().check([gcs / "out"])
    backend(allow_other_regions=True).check([gcs / "out"])
    assert len(store["objects"]) == 1

    store["error"] = 'no matches for kind "RayJob" in version "ray.io/v1"'
    with pytest.raises(InputError, match=r"(?s)no matches for kind.*runs KubeRay"):
        backend().check([])
    store["error"] = "The connection to the server localhost:8080 was refused - did you specify the right host or port?"
    with pytest.raises(ConnectionError):  # which a controller waits out
        backend().driver_state("", DRIVER)


def test_a_region_that_cannot_be_checked_must_be_stated_or_allowed(store, gcs):
    places, label = [gcs / "out"], "topology.kubernetes.io/region"
    for check in (backend().check, backend(controller="ssh://far").check_places):
        with pytest.raises(InputError, match=r"(?s)cannot check that gs://.*node_selector.*allow_other_regions"):
            check(places)
    backend(node_selector={label: "us-central2"}).check(places)
    for stated in ({"node_selector": {label: "us-east5"}}, {"context": "gke_project_us-east5_name"}):
        with pytest.raises(InputError, match="is in us-central2, so a slice in us-east5"):
            backend(**stated).check_places(places)
    store.add("Node", "node", spec={"providerID": "aws:///us-east-1a/node"})
    with pytest.raises(InputError, match="The cluster is outside Google Cloud"):
        backend().check(places)


def test_an_s3_bucket_must_be_in_the_region_of_nodes_on_aws(store, s3, monkeypatch):
    far = locate(f"{s3.protocol}://{s3.drive}-far")
    far.fs.call_s3("create_bucket", Bucket=far.drive, CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    store.add("Node", "node", spec={"providerID": "aws:///us-east-1a/node"})
    backend().check([s3 / "out"])
    stated = (
        {"context": "arn:aws:eks:us-east-1:123:cluster/a"},
        {"node_selector": {"topology.kubernetes.io/zone": "us-east-1b"}},
    )
    for check in (backend().check, *(backend(**each).check_places for each in stated)):
        with pytest.raises(InputError, match="-far is in eu-west-1, so nodes in us-east-1 are billed"):
            check([s3 / "out", far / "model"])
    backend(allow_other_regions=True).check([far / "out"])

    elsewhere = backend(node_selector={"topology.kubernetes.io/region": "westeurope"})
    elsewhere.check_places([s3 / "out"])  # a server of one's own
    amazon = {"ResponseMetadata": {"HTTPHeaders": {"server": "AmazonS3", "x-amz-bucket-region": "us-east-1"}}}
    monkeypatch.setattr(s3.fs, "call_s3", lambda *_, **__: amazon)
    with pytest.raises(InputError, match="not known to be in AWS"):
        elsewhere.check_places([s3 / "out"])


def test_a_dry_run_is_a_script_that_sends_the_same(tmp_path, monkeypatch):
    keep = 'case $word in --from-file=*) cat "${word##*=}" >token;; -) cat >>sent; echo --- >>sent;; esac'
    on_path(tmp_path, "kubectl", f'printf %s "$1" >context; for word; do {keep}; done', monkeypatch)
    cluster = backend(context=ODD, volumes={f"/{ODD}": "claim"})
    [script] = cluster.describe("", DRIVER).values()
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=os.environ | {"HF_TOKEN": ODD}, check=True)
    code, job, _ = (tmp_path / "sent").read_text(encoding="utf-8").split("---\n")
    assert json.loads(code.splitlines()[0])["metadata"]["name"] == "graft-test-1-code-0"
    assert yaml.safe_load(job) == manifests.ray_job(cluster, DRIVER)
    assert [(tmp_path / name).read_text(encoding="utf-8") for name in ("token", "context")] == [ODD, f"--context={ODD}"]


def test_variables_stay_text():
    """The kubelet reads `$$` as `$`, and `$(NAME)` as another variable."""
    head = groups(manifests.ray_job(backend(), DRIVER))[0]["template"]["spec"]["containers"][0]
    given = {entry["name"]: entry["value"] for entry in head["env"]}
    assert re.sub(r"\$\$|\$\((\w+)\)", lambda match: given[match[1]] if match[1] else "$", given["XLA_FLAGS"]) == ODD


def test_a_pod_that_needs_no_extra_asks_pip_for_the_bare_wheel(monkeypatch):
    monkeypatch.setattr(manifests, "find_spec", lambda package: None)
    head, workers = (group["template"]["spec"] for group in groups(manifests.ray_job(example("gpu"), DRIVER)))
    wheel = f"{manifests.ENVIRONMENT}/{running_wheel().name}"
    wanted = [shlex.split(pod["initContainers"][0]["command"][-1])[-2] for pod in (head, workers)]
    assert wanted == [wheel, f"{wheel}[cuda]"]


def test_an_evicted_pod_waits_for_its_worker_to_save(tmp_path):
    if os.geteuid():
        missing("root, for a pod's own list of processes")
    hook = groups(manifests.ray_job(backend(), DRIVER))[1]["template"]["spec"]["containers"][0]["lifecycle"]["preStop"]
    worker = "printf graft-worker >/proc/$$/comm; trap 'sleep 0.5; echo saved; exit' TERM; echo; sleep 600 & wait"
    pod = f'bash -c {shlex.quote(worker)} >>said & until [ -s said ]; do sleep 0.1; done; "$@"; echo ended >>said'
    command = [sys.executable, *hook["exec"]["command"][1:]]
    alone = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    subprocess.run([*alone, "bash", "-c", pod, "pod", *command], cwd=tmp_path, check=True, timeout=300)
    assert (tmp_path / "said").read_text(encoding="utf-8").split() == ["saved", "ended"]
