"""The RayJob, and the objects that bring it graft's own code and the user's tokens."""

import base64
import shlex
import time
from importlib.metadata import version
from importlib.util import find_spec

from graft.core.storage import Json
from graft.launch.clusters.backend import Driver
from graft.launch.clusters.kubernetes.patch import INSTALL_CONTAINER, RAY_CONTAINER, apply_patch
from graft.launch.clusters.kubernetes.settings import KubernetesSettings
from graft.launch.ray_cluster import RAY_SETTINGS
from graft.launch.ssh.wheel import pins, running_wheel
from graft.weights.remote.scratch import LIMIT_VARIABLE

PART_BYTES = 700_000  # a ConfigMap holds 1 MiB
ENVIRONMENT, CODE = "/opt/graft", "/opt/graft-code"
PATH = f"{ENVIRONMENT}/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SCRATCH_SHARE = 0.4  # of a pod's disk. The free space that a pod sees is its node's, which it may not fill
SPOT = "cloud.google.com/gke-spot"

_OPTIONAL = {"gcs": "gcsfs", "s3": "s3fs", "wandb": "wandb"}  # pods get the extras that this machine has


def own_labels(job: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "graft", "app.kubernetes.io/instance": job}


def code_maps(job: str) -> list[Json]:
    """The running graft as a wheel, in parts, and the versions of what it needs."""
    maps = [
        _object("ConfigMap", job, name, binaryData={f"part-{index:03}": _base64(part)})
        for index, (name, part) in enumerate(_wheel_parts(job).items())
    ]
    maps[0]["data"] = {"pins.txt": "".join(f"{pin}\n" for pin in pins(["tpu", "cuda", *_OPTIONAL]))}
    return maps


def secret(driver: Driver) -> Json:
    data = {name: _base64(value.encode(errors="surrogateescape")) for name, value in driver.secrets.items()}
    return _object("Secret", driver.id, driver.id, data=data)


def ray_job(settings: KubernetesSettings, driver: Driver) -> Json:
    hosts, slices = settings.host_count(), bool(settings.tpu)
    workers = {
        "groupName": "hosts",
        **dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], 1 if slices else hosts),
        "numOfHosts": hosts if slices else 1,
        "rayStartParams": {"num-cpus": str(settings.cpus_per_node)},
        "template": _worker(settings, driver),
    }
    spec = {
        "entrypoint": shlex.join(["exec", "python", *driver.arguments]),
        "submissionMode": "HTTPMode",  # no third pod, whose loss would fail the job
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": {
            "rayVersion": version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": {
                "serviceType": "ClusterIP",
                "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
                "template": _head(settings, driver),
            },
            "workerGroupSpecs": [workers],
        },
    }
    if settings.deadline:  # KubeRay then releases the pods, even if the controller has gone
        spec["activeDeadlineSeconds"] = max(1, int(settings.deadline.timestamp() - time.time()))
    job = _object("RayJob", driver.id, driver.id, apiVersion="ray.io/v1", spec=spec)
    job["metadata"]["labels"] = settings.labels | own_labels(driver.id)
    return job


def _head(settings: KubernetesSettings, driver: Driver) -> Json:
    """The head's pod, which runs the driver on an ordinary node, so that it outlives the spot ones."""
    ray = {
        "resources": {"requests": _requests(1, settings.head_disk), "limits": {"memory": str(settings.head_memory)}},
        "envFrom": [{"secretRef": {"name": driver.id, "optional": True}}],
    }
    pod = _pod(settings, driver.id, [], driver.environment, ray, settings.head_disk)
    return _patched(pod, settings.head_pod_patch)


def _worker(settings: KubernetesSettings, driver: Driver) -> Json:
    extras, chips, variables, selector = [], {}, {}, {}
    if settings.tpu:
        extras, chips, selector = ["tpu"], {"google.com/tpu": settings.tpu.host_chips}, settings.tpu.selector
    elif settings.gpus_per_node:
        extras, chips = ["cuda"], {"nvidia.com/gpu": settings.gpus_per_node}
        variables = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}  # where GKE puts the driver
    spot = {SPOT: "true"} if settings.spot else {}
    ray = {
        "resources": {
            "requests": _requests(settings.cpus_per_node, settings.pod_disk),
            "limits": {"memory": str(settings.memory), **chips},
        },
        "lifecycle": {"preStop": {"exec": {"command": ["python", "-m", "graft.launch.clusters.kubernetes.evicted"]}}},
    }
    pod = _pod(settings, driver.id, extras, variables, ray, settings.pod_disk)
    taints = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in [*chips, *spot]]
    pod["spec"] |= {
        "nodeSelector": selector | spot | settings.node_selector,
        "tolerations": taints + settings.tolerations,
        "terminationGracePeriodSeconds": settings.save_seconds,
    }
    return _patched(pod, settings.pod_patch)


def _patched(pod: Json, patch: Json) -> Json:
    """Applies the user's patch, but keeps the label by which graft finds the pod."""
    own_label = {"app.kubernetes.io/instance": pod["metadata"]["labels"]["app.kubernetes.io/instance"]}
    patched = apply_patch(apply_patch(pod, patch), {"metadata": {"labels": own_label}})
    if patched["spec"].get("hostNetwork"):  # or the pod would not find the head's service
        patched["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    return patched


def _requests(cpus: int, disk: int) -> Json:
    """GKE Autopilot evicts a pod that uses more disk than it has requested, and by default that is 1 GiB."""
    return {"cpu": str(cpus), "ephemeral-storage": str(disk)}


def _pod(
    settings: KubernetesSettings, job: str, extras: list[str], variables: dict[str, str], ray: Json, disk: int
) -> Json:
    claims = {f"claim-{index}": volume for index, volume in enumerate(settings.volumes.items())}
    sources = [{"configMap": {"name": name}} for name in _wheel_parts(job)]
    volumes = [{"name": "graft", "emptyDir": {}}, {"name": "code", "projected": {"sources": sources}}]
    volumes += [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, (_, claim) in claims.items()]
    mounts = {"graft": ENVIRONMENT} | {name: path for name, (path, _) in claims.items()}
    variables = variables | {"PATH": PATH, LIMIT_VARIABLE: str(int(SCRATCH_SHARE * disk))} | RAY_SETTINGS
    container = {
        "name": RAY_CONTAINER,
        "image": settings.image,
        "env": [{"name": name, "value": _literal(value)} for name, value in variables.items()],
        "volumeMounts": _mounts(mounts),
        **ray,
    }
    spec = {"initContainers": [_installer(settings, extras, disk)], "containers": [container], "volumes": volumes}
    account = {"serviceAccountName": settings.service_account} if settings.service_account else {}
    labels = settings.labels | {"app.kubernetes.io/instance": job}  # KubeRay's own `managed-by` goes on pods
    return {"metadata": {"labels": labels}, "spec": spec | account}


def _installer(settings: KubernetesSettings, extras: list[str], disk: int) -> Json:
    extras = [*extras, *(extra for extra, package in _OPTIONAL.items() if find_spec(package))]
    wheel = f"{ENVIRONMENT}/{running_wheel().name}"
    graft = f"{wheel}[{','.join(extras)}]" if extras else wheel  # pip refuses empty brackets
    wanted = shlex.join([graft, "ray[default]"])  # KubeRay needs Ray's dashboard
    steps = [
        f"python3 -m venv --system-site-packages {ENVIRONMENT}",
        f"cat {CODE}/part-* > {wheel}",
        f"{ENVIRONMENT}/bin/pip install --no-cache-dir --constraint {CODE}/pins.txt {wanted}",
    ]
    return {
        "name": INSTALL_CONTAINER,
        "image": settings.image,
        "command": ["sh", "-c", " && ".join(steps)],
        "resources": {"requests": _requests(1, disk), "limits": {"memory": "4Gi"}},
        "volumeMounts": _mounts({"graft": ENVIRONMENT, "code": CODE}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _wheel_parts(job: str) -> dict[str, bytes]:
    """Splits the wheel into parts, by the name of the ConfigMap that holds each."""
    wheel = running_wheel().content
    starts = range(0, len(wheel), PART_BYTES)
    return {f"{job}-code-{index}": wheel[start : start + PART_BYTES] for index, start in enumerate(starts)}


def _mounts(paths: dict[str, str]) -> list[Json]:
    return [{"name": name, "mountPath": path} for name, path in paths.items()]


def _object(kind: str, job: str, name: str, **fields: object) -> Json:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": own_labels(job)}} | fields


def _literal(text: str) -> str:
    """Escapes a value. Kubernetes expands `$(NAME)` in a variable's value, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
