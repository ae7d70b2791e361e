import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from graft.core.errors import InputError, JobError, Problems
from graft.launch.clusters.ssh.backend import SshCluster
from graft.launch.control.job import Job
from graft.launch.doctor import devices, doctor, machine
from graft.launch.doctor.bench import without_private_text
from graft.launch.doctor.credentials import find_credentials
from tests.launch.lab import open_lab
from tests.launch.namespace import isolated, plain_environment
from tests.support.command import GRAFT, graft
from tests.support.exhaustive import exhaustive_only
from tests.support.outside import missing
from tests.support.servers.base import Reply
from tests.support.tiny import write_yaml

SECRET = "never-to-be-shown"
ACCOUNTS = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


@pytest.fixture
def healthy(monkeypatch):
    """So that findings about this machine do not depend on the one that runs the tests."""
    monkeypatch.setattr(machine, "find_devices", lambda: ["cpu"])
    monkeypatch.setattr(machine, "find_credentials", lambda problems: {})
    monkeypatch.setattr(machine, "MIN_DISK_BYTES", 0)
    monkeypatch.setattr(machine, "MIN_MEMORY_BYTES", 0)


def causes(result):
    assert all(finding["mend"] for finding in result["findings"])
    return "\n".join(finding["cause"] for finding in result["findings"])


def add_card(root, vendor, product, kind):
    (card := root / "sys/bus/pci/devices/0000:00:04.0").mkdir(parents=True)
    for name, value in {"vendor": vendor, "device": product, "class": kind}.items():
        (card / name).write_text(f"{value}\n", encoding="ascii")


def doctor_shown_a_tpu(tmp_path):
    """Its output and its system calls, with a PCI card that is not there. It may make no connection, show no secret."""
    if not shutil.which("strace"):
        missing("strace")
    add_card(tmp_path, "0x1ae0", "0x005e", "0xff0000")
    (key := tmp_path / "key.json").write_text(json.dumps({"type": "service_account", "key": SECRET}), encoding="utf-8")
    quieting = ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "HF_HUB_OFFLINE")
    user = {name: value for name, value in plain_environment(tmp_path).items() if name not in quieting}
    user |= dict.fromkeys(ACCOUNTS, SECRET) | {"GOOGLE_APPLICATION_CREDENTIALS": str(key), "TPU_LOG_DIR": "disabled"}
    with_card = ["unshare", "--mount", "sh", "-c", 'mount --bind sys/bus/pci /sys/bus/pci && exec "$@"', "sh"]
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,execve", "-s", "99", "-o", "trace"]
    command = isolated(*with_card, *trace, *GRAFT, "doctor", "new/out")
    done = subprocess.run(command, cwd=tmp_path, env=user, capture_output=True, text=True)

    assert done.returncode == 1, done.stderr
    assert f"Hub: HF_TOKEN, Google: {key}, AWS: AWS_ACCESS_KEY_ID" in done.stdout
    assert SECRET not in done.stdout + done.stderr and not (tmp_path / "new").exists()
    calls = (tmp_path / "trace").read_text(encoding="utf-8")
    assert "execve" in calls and not re.findall(".*AF_INET.*", calls)
    return done.stdout, calls


def test_a_tpu_that_jax_cannot_use_is_found_with_no_connection_made_and_no_secret_shown(tmp_path):
    assert "This host has a TPU, but " in doctor_shown_a_tpu(tmp_path)[0]


@pytest.mark.libtpu
def test_libtpu_is_tried_with_no_connection_made(tmp_path):
    shown, calls = doctor_shown_a_tpu(tmp_path)
    assert "This host has a TPU, but JAX cannot use it: " in shown and "graft.trainer.probe" in calls


def test_the_devices_that_jax_finds_are_counted(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "ROOT", tmp_path)
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    assert devices.find_devices() == ["cpu"] * 3


def test_a_gpu_that_would_stay_idle(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "ROOT", tmp_path)
    monkeypatch.setattr("graft.trainer.hardware.entry_points", lambda group: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    add_card(tmp_path, "0x10de", "0x2330", "0x030200")
    with pytest.raises(InputError, match="NVIDIA GPU, but no driver"):
        devices.find_devices()
    (tmp_path / "dev/nvidia0").mkdir(parents=True)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(InputError, match=r"(?s)plug-in for it is not installed.*jax\[cuda12\]=="):
        devices.find_devices()


@pytest.mark.parametrize(
    "variable, value, cause",
    [
        ("HF_TOKEN", f'"{SECRET}"', "holds quotes"),
        ("HF_TOKEN", f"\ufeff{SECRET}", "stray characters"),
        ("GOOGLE_APPLICATION_CREDENTIALS", json.dumps({"private_key": SECRET * 30}), "does not name a file"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, "cannot read"),
        ("AWS_SECRET_ACCESS_KEY", SECRET, "only AWS_SECRET_ACCESS_KEY is set"),
    ],
)
def test_broken_credentials_are_named_and_not_shown(monkeypatch, variable, value, cause):
    for name in ACCOUNTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    found = find_credentials(problems := Problems())
    told = "".join(problems.errors)
    assert cause in told and SECRET not in told + str(found)


def test_little_room_and_a_bad_output_are_told_together(healthy, monkeypatch, tmp_path):
    assert doctor(out=str(tmp_path / "out"))["findings"] == []
    monkeypatch.setattr(machine, "MIN_DISK_BYTES", 5 * 10**9)
    monkeypatch.setattr(machine, "MIN_MEMORY_BYTES", 2 * 10**9)
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    (tmp_path / "file").touch()
    told = causes(doctor(out=str(tmp_path / "file/out")))
    assert "file/out has only 1.0 GB free" in told and "Only 100.0 MB of memory" in told
    assert "file/out cannot be written: Not a directory" in told


def test_a_bucket_is_written_to_and_left_empty(healthy, gcs, gcs_server, monkeypatch):
    result = doctor(out=str(gcs / "out"))
    assert result["findings"] == [] and result["hosts"]["this machine"]["writable"] == str(gcs / "out")
    assert {"POST", "DELETE"} <= {request.method for request in gcs_server.requests}
    assert gcs_server.buckets[gcs.drive] == {}
    assert causes(doctor(out="gs://absent/out")) == "The bucket absent does not exist."
    monkeypatch.setattr(gcs_server, "_upload", lambda *_: Reply(403, {"error": {"code": 403, "message": "read-only"}}))
    assert "was refused" in causes(doctor(out=str(gcs / "out")))


def test_a_bucket_in_another_region_is_a_finding_and_stops_a_launch(healthy, gcs, gcs_server, tiny, tmp_path):
    grant = {"backend": "tpu", "project": "a", "accelerator": "v4-16", "spot": True, "controller": "ssh://small"}
    cluster = write_yaml(tmp_path / "trc.yaml", grant | {"zones": ["us-central2-b", "europe-west4-a"]})
    merge = {"merge_method": "linear", "models": [{"model": str(tiny), "parameters": {"weight": 1}}] * 2}
    refused = graft("merge", write_yaml(tmp_path / "merge.yaml", merge), gcs / "out", "--cluster", cluster, code=2)
    assert "so a slice in europe-west4-a is billed" in refused.stderr and gcs_server.buckets[gcs.drive] == {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graft.launch.doctor._cluster_hosts", lambda *_: {})  # no slice is up
        assert "so a slice in europe-west4-a is billed" in causes(doctor(str(cluster), str(gcs / "out")))
        write_yaml(cluster, grant | {"zones": ["europe-west4-a"], "allow_other_regions": True})
        assert doctor(str(cluster), str(gcs / "out"))["findings"] == []


def test_hosts_are_examined_and_compared(healthy, monkeypatch, tmp_path):
    def ask_hosts(self, name, arguments):
        said = subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout
        facts = json.loads(said) | {"findings": []}
        older = facts | {"versions": facts["versions"] | {"JAX": "0.4"}, "findings": [{"cause": "Full.", "mend": "x"}]}
        lost = InputError("d cannot be reached.", "Log in.")
        return {"a": json.dumps(facts), "b": json.dumps(older), "c": "", "d": lost}

    monkeypatch.setattr(SshCluster, "ask_hosts", ask_hosts)
    monkeypatch.setattr(SshCluster, "names", lambda self: [])
    monkeypatch.setattr(SshCluster, "check", lambda self, places: None)
    result = doctor(str(write_yaml(tmp_path / "ssh.yaml", {"backend": "ssh", "hosts": list("abcd")})))
    assert result["hosts"]["a"]["devices"] and result["hosts"]["c"] == {"installed": False}
    assert re.fullmatch(r"Full.\nd cannot be reached.\nb has JAX 0.4, and a has [\d.]+", causes(result))
    assert result["findings"][0]["host"] == "b"


def test_the_benchmark_scales_down_on_a_cpu_and_leaves_only_its_report(healthy, monkeypatch, tmp_path):
    monkeypatch.setattr("graft.trainer.bench.STEP_SECONDS", 0)
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={tmp_path}")
    monkeypatch.chdir(tmp_path)
    result = doctor(out="new/out", bench=True)
    (file,), report = tmp_path.glob("[gn]*"), result["report"]
    assert result["findings"] == [] and result["report_file"] == str(file) and file.read_text("utf-8") == report
    assert "| Self-check of experts | passed |" in report and "scaled down: the 1B model would not fit" in report
    assert "--xla_gpu_cuda_data_dir=<path>" in report and str(tmp_path) not in report
    figures = result["bench"]
    assert figures["checkpoint"]["bytes"] == 4 * figures["training"]["parameters"]
    assert figures["training"]["tokens_per_second"] > 0 and figures["training"]["mfu"] is None


def test_a_report_hides_what_errors_tell_about_the_user(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    said = (
        f"bot@team.iam.example {SECRET} cannot write gs://team/run or '/home/kim/a b' at 10.1.2.3, 5 GB/s, /dev/accel0"
    )
    hidden = "<account> <HF_TOKEN> cannot write <url> or '<path>' at <address>, 5 GB/s, /dev/accel0"
    assert without_private_text(said) == hidden


def test_on_a_cluster_the_benchmark_is_a_job_whose_failure_is_reported_too(healthy, monkeypatch, tmp_path):
    def launch(job, cluster, wait):
        assert Job.from_record(job.to_record()) == job and job.out == str(tmp_path / "out/.graft/bench")
        raise JobError(f"gpu1.lab.example died in {tmp_path}/out\nof signal 6.", "Correct the cause.")

    monkeypatch.setattr("graft.launch.doctor.bench.launch", launch)
    monkeypatch.setattr("graft.launch.doctor._cluster_hosts", lambda *_: {})
    monkeypatch.setattr(SshCluster, "check", lambda self, places: None)
    monkeypatch.chdir(tmp_path)
    result = doctor(
        str(write_yaml(tmp_path / "ssh.yaml", {"backend": "ssh", "hosts": ["kim@gpu1.lab.example"]})), "out", bench=True
    )
    assert "gpu1.lab.example died" in causes(result) and "| Back end | ssh |" in result["report"]
    assert "| Benchmark | FAILED: <name> died in <path> of signal 6. |" in result["report"]


@exhaustive_only
def test_the_benchmark_runs_on_two_hosts_and_leaves_only_its_report(tmp_path_factory, tmp_path):
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        hosts = [lab.add_host().ip for _ in range(2)]
        cluster = write_yaml(tmp_path / "ssh.yaml", {"backend": "ssh", "hosts": hosts, "python": sys.executable})
        report = graft("doctor", "out", "--bench", "--cluster", cluster, cwd=tmp_path).stdout
        assert not lab.processes()
    print(report)
    assert "| Devices | 2 x CPU on 2 hosts |" in report and "| Reduce-scatter |" in report and "| Restore |" in report
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".md", ".yaml"]
