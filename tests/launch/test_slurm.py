"""`backend: slurm`, on real Slurm with two nodes."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from graft.core.errors import InputError, JobError
from graft.launch.clusters import ClusterFile, backend_from
from graft.launch.clusters.backend import Driver, Report, Shape, State
from graft.launch.clusters.slurm import cuda, queue
from graft.launch.clusters.slurm.script import ENDED, STARTED
from graft.launch.clusters.slurm.settings import seconds
from tests.launch.namespace import plain_environment
from tests.launch.processes import until
from tests.launch.slurm_site import slurm_site
from tests.support.command import GRAFT
from tests.support.outside import ROOT
from tests.support.tiny import tiny_model, write_yaml
from tests.support.training import metrics, train_settings

ODD = "a b'\" $(touch made) `touch made` %j # 한"
TOKEN = "hf_never_shown"
STEPS = 60

poll = partial(until, pause=0.3)  # for what starts a program at each look


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with slurm_site(tmp_path_factory.mktemp("slurm")) as site, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{site.programs()}{os.pathsep}{os.environ['PATH']}")
        yield site


def backend(**settings):
    return backend_from({"backend": "slurm", "time": "10", **settings}, "cluster.yaml")


def reaches(cluster, driver, state):
    return poll(lambda: (report := cluster.driver_state("", driver)).state == state and report)


def test_training_saves_at_the_warning_requeues_itself_and_finishes(site, tmp_path):
    folder = tmp_path / f"{ODD}\nline"
    folder.mkdir()
    cluster = {"backend": "slurm", "nodes": 2, "cpus_per_node": 1, "memory": "3GB", "time": 60, "log_folder": "logs"}
    write_yaml(folder / "slurm.yaml", cluster)
    settings = train_settings(tiny_model(tmp_path / "base"), steps=STEPS, batch_size=2, checkpoint={"every_steps": 999})
    write_yaml(folder / "train.yaml", settings)
    user = plain_environment(tmp_path) | {"HF_TOKEN": TOKEN, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = site.on_login_node(*GRAFT, "train", "train.yaml", "out", "--cluster", "slurm.yaml", "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": (tmp_path / "stderr").open("wb")}
    with pipes["stderr"], subprocess.Popen(command, cwd=folder, env=user, **pipes) as graft:

        def under_way(condition):
            assert graft.poll() is None, (tmp_path / "stderr").read_text(encoding="utf-8")
            return condition

        try:
            number = poll(lambda: under_way(site.ask("squeue", "--noheader", "--format=%i")))
            until(lambda: under_way(any(b"Compiling" in log.read_bytes() for log in (folder / "logs").iterdir())))
            site.ask("scancel", "--signal=TERM", number)  # what `--signal` has Slurm do, without the wait for its timer
            script = site.ask("scontrol", "write", "batch_script", number, "-")
            assert "#SBATCH --signal=TERM@300\n" in script
            assert TOKEN not in script + site.ask("ps", "-e", "-ww", "-o", "args") + site.ask("scontrol", "show", "job")

            poll(lambda: under_way(site.ask("squeue", "--noheader", "--format=%i %T") == f"{number} PENDING"))
            [saved] = os.listdir(folder / "out" / "checkpoints")
            assert 0 < int(saved) < STEPS
            site.ask("scontrol", "update", f"JobId={number}", "StartTime=now+2")  # and not in two minutes
            result = graft.communicate(timeout=600)[0]
        finally:
            graft.kill()
    said = (tmp_path / "stderr").read_text(encoding="utf-8")
    assert graft.returncode == 0 and "on 2 hosts" in said and TOKEN not in said, said
    assert json.loads(result)["steps"] == STEPS
    assert [line["step"] for line in metrics(folder / "out")] == list(range(1, STEPS + 1))
    assert re.findall(r"Restarts=(\d+)", site.ask("scontrol", "show", "job", number)) == ["1"]
    assert site.ask("squeue", "--noheader") == "" and not os.listdir(folder / "logs")
    assert not re.search("raylet|gcs_server|graft-", site.ask("ps", "-e", "-o", "comm"))
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize("odd", [ODD, f"{ODD} \\x"])
def test_text_stays_text_and_a_failure_is_told_by_its_last_output(site, tmp_path, monkeypatch, odd):
    monkeypatch.chdir(tmp_path)
    (python := tmp_path / f"{odd}\npython").symlink_to(sys.executable)
    setup = 'srun() { printf "%s|" "$XLA_FLAGS" "$HF_TOKEN" "${@: -1}" "$python"; return 3; }'
    cluster = backend(log_folder=str(tmp_path / f"{odd}\n"), python=str(python), options={"comment": odd}, setup=setup)
    driver = Driver(f"graft-text-{len(odd)}", [f"{odd}\n"], {"XLA_FLAGS": f"{odd}\n"}, {"HF_TOKEN": odd})
    assert cluster.driver_state("", driver) == Report(State.ABSENT)
    cluster.submit("", driver)
    detail = reaches(cluster, driver, State.ENDED).detail
    assert re.fullmatch(re.escape(f"{odd}\n|{odd}|{odd}\n|{python}|") + r"Slurm job \d+ ended as FAILED\.", detail)
    assert site.ask("squeue", "--noheader", "--states=all", f"--name={driver.id}", "--format=%k") == odd
    cluster.cancel("", driver)
    assert cluster.driver_state("", driver) == Report(State.ABSENT)  # so a later job may have the same name
    assert not list(tmp_path.rglob("made"))


def test_a_preempted_job_waits_and_only_graft_s_own_is_cancelled(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = "srun() { touch started; sleep 600 & wait; return 75; }"
    cluster, driver = backend(nodes=2, log_folder="logs", setup=setup), Driver("graft-wait-1", [])
    cluster.submit("", driver)
    until(Path("started").exists)
    other = site.ask("sbatch", "--parsable", "--partition=urgent", "--exclusive", "--wrap=sleep 600")
    poll(lambda: "is pending" in cluster.driver_state("", driver).detail)
    cluster.cancel("", driver)
    assert site.ask("squeue", "--noheader", "--format=%i") == other
    site.ask("scancel", other)

    Path("started").unlink()
    cluster.submit("", driver)
    until(Path("started").exists)
    site.ask("scancel", f"--name={driver.id}")  # by a person, which must not bring a requeue
    with pytest.raises(JobError, match="was cancelled outside graft"):
        reaches(cluster, driver, State.ENDED)


def test_slurm_itself_judges_the_request_before_any_work(site, capsys):
    backend(nodes=2, cpus_per_node=1, memory="1GB").check([])
    backend(time="13:00:00", partition="urgent").check([])
    assert capsys.readouterr().err == ""
    backend(time="13:00:00").check([])
    assert "over the partition's limit of 12:00:00" in capsys.readouterr().err
    with pytest.raises(InputError, match="Invalid generic resource"):
        ClusterFile.read(str(ROOT / "configs/clusters/slurm.yaml")).backend.check([])
    for too_much in ({"nodes": 3}, {"memory": "1TB"}, {"partition": "gpu"}):
        with pytest.raises(InputError, match="sbatch refused"):
            backend(**too_much).check([])


def test_the_launch_learns_the_hardware_from_the_file_and_the_memory_from_slurm(site):
    assert backend(nodes=2, gpus_per_node=4, gpu="H100", memory="9GB").usable_shapes(None) == [
        Shape("2xh100-4", 2, "gpu", 9 * 10**9, gpus_per_host=4)
    ]
    settings = {}, {"cpus_per_node": 2}, {"cpus_per_node": 2, "partition": "urgent"}, {"options": {"mem-per-cpu": "1G"}}
    memory = [backend(**each).usable_shapes(None)[0].host_memory for each in settings]
    assert memory == [4000 * 2**20, 3000 * 2**20, 1000 * 2**20, None]


def test_squeue_is_asked_twice_a_minute_or_when_the_log_shows_a_change(tmp_path, monkeypatch):
    asked, clock, slurm = [], SimpleNamespace(now=0), SimpleNamespace(state="PENDING")
    monkeypatch.setattr(queue, "run_program", lambda *_: asked.append(clock.now) or f"7|{slurm.state}|None")
    monkeypatch.setattr(queue, "time", SimpleNamespace(monotonic=lambda: clock.now))
    cluster, driver, log = backend(log_folder=str(tmp_path)), Driver("graft-poll-1", []), ""
    changes = {40: ("RUNNING", STARTED), 50: ("RUNNING", "train: 1/9 steps\n"), 110: ("COMPLETED", ENDED)}
    reports = {}
    for clock.now in range(0, 112, 2):
        slurm.state, written = changes.get(clock.now, (slurm.state, ""))
        (tmp_path / "graft-poll-1.log").write_text(log := log + written, encoding="utf-8")
        reports[clock.now] = cluster.driver_state("", driver)
    assert asked == [0, 30, 40, 70, 100, 110]
    assert reports[38].queued and [reports[now].state for now in (40, 108, 110)] == ["running", "running", "ended"]


def test_jaxs_own_cuda_libraries_come_before_a_sites_toolkit(tmp_path, monkeypatch, capsys):
    for library in ("toolkit/libcudart.so.11", "driver/libcuda.so.1", "nvidia/cublas/lib/a", "nvidia/nccl/lib/a"):
        (tmp_path / library).parent.mkdir(parents=True)
        (tmp_path / library).touch()
    monkeypatch.syspath_prepend(tmp_path)
    for folder, first in (("driver", []), ("toolkit", ["nvidia/cublas/lib"])):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / folder))
        backend(gpus_per_node=1, log_folder=str(tmp_path)).check_places([])
        assert ("It needs none" in capsys.readouterr().err) == bool(first)
        cuda.prefer_cuda_wheels()
        assert os.environ["LD_LIBRARY_PATH"].split(":") == [str(tmp_path / each) for each in (*first, folder)]


@pytest.mark.parametrize("time", ["7", "7:00", "2:03:00", "1-2", "1-2:03", "1-2:03:00"])
def test_times_are_read_as_slurm_reads_them(site, time):
    number = site.ask("sbatch", "--parsable", "--hold", "--partition=urgent", f"--time={time}", "--wrap=true")
    shown = re.search(r"TimeLimit=(?:(\d+)-)?(\d+):(\d+):00", site.ask("scontrol", "show", "job", number))
    site.ask("scancel", number)
    days, hours, minutes = (int(part or 0) for part in shown.groups())
    assert seconds(time) == ((days * 24 + hours) * 60 + minutes) * 60


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"partition": "a\n#SBATCH --wrap"}, "cannot hold a line break"),
        ({"options": {"comment": "a\nb"}}, "cannot hold a line break"),
        ({"options": {"--qos": "high"}}, "without its dashes"),
        ({"options": {"output": "x"}}, "graft decides that itself"),
        ({"time": "12h"}, "HH:MM:SS"),
        ({"time": "5:00"}, "300 seconds, which leaves none for work"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(InputError, match=cause):
        backend(**settings)


def test_options_are_flags_or_values():
    cluster = backend(options={"switches": 1, "contiguous": True, "exclusive": False})
    [script] = cluster.describe("", Driver("graft-test-1", [])).values()
    assert "#SBATCH --switches=1\n#SBATCH --contiguous\n" in script and "exclusive" not in script


def test_a_read_only_home_moves_the_default_log_folder_and_refuses_a_named_one(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/read-only")
    monkeypatch.setattr(os, "access", lambda path, mode: str(path).startswith(str(tmp_path)))
    backend().check_places([])
    [title] = backend().describe("", Driver("graft-test-1", []))
    assert f"--output={tmp_path}/.graft-slurm/graft-test-1.log" in title
    with pytest.raises(InputError, match="cannot be written to /home/read-only/logs"):
        backend(log_folder="~/logs").check_places([])


def test_a_machine_without_slurm_is_told_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)There is no `sbatch`.*controller: ssh://"):
        backend().check([])
