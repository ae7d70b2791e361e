"""What hosts get from the launching machine: variables, secret settings and graft's own files."""

import json
import os
import shutil
import subprocess

import pytest

import graft
from graft.core.errors import InputError
from graft.launch import environment
from graft.launch.clusters import ClusterFile
from graft.launch.control import driver
from graft.launch.control.inputs import Inputs
from graft.launch.control.job import Job
from graft.launch.control.job_state import JobRecord
from graft.launch.ssh import wheel
from graft.launch.ssh.install import Installation
from tests.launch.namespace import isolated
from tests.support.outside import ROOT
from tests.support.tiny import write_json

CREDENTIALS = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY", "FSSPEC_GS_TOKEN"]
UNRELATED = ["GOOGLE_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "FSSPEC_FTP_PASSWORD", "OPENAI_API_KEY"]
TRAIN = {"model": ".", "data": "x.txt", "steps": 2}
SIGNED = "https://me:word@example.com/a.jsonl?signature=abc"


@pytest.fixture(autouse=True)
def user(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in CREDENTIALS + UNRELATED:
        monkeypatch.setenv(name, f"/made_up_{name}" if name.endswith("KEY") else f"made_up_{name}")
    for name, value in {"JAX_PLATFORMS": "cpu", "JAX_NUM_PROCESSES": "3", "MEGASCALE_NUM_SLICES": "3"}.items():
        monkeypatch.setenv(name, value)


def test_the_scratch_limit_reaches_the_driver_and_its_workers(monkeypatch):
    monkeypatch.setenv("GRAFT_SCRATCH", "123GB")
    assert environment.settings()["GRAFT_SCRATCH"] == environment.for_workers(())["GRAFT_SCRATCH"] == "123GB"


def recipe(**stages):
    return Job.from_record(JobRecord(command="run", settings=stages, out="out", options={"name": "recipe"}))


@pytest.mark.parametrize(
    ("stage", "needed"),
    [
        ({"train": TRAIN}, []),
        ({"train": TRAIN | {"model": "org/name"}}, ["HF_TOKEN"]),
        ({"train": TRAIN | {"model": ".+org/adapter"}}, ["HF_TOKEN"]),
        ({"train": TRAIN | {"valid": {"a": "hf://datasets/org/name/a.jsonl"}}}, ["HF_TOKEN"]),
        ({"train": TRAIN | {"data": "s3://corpora/a.jsonl"}}, ["AWS_SECRET_ACCESS_KEY"]),
        ({"train": TRAIN | {"token_cache": "gs://cache/a"}}, ["FSSPEC_GS_TOKEN"]),
        ({"train": TRAIN | {"logging": {"wandb_project": "a"}}}, ["WANDB_API_KEY"]),
        ({"export": {"model": ".", "format": "hf", "hub": "me/name"}}, ["HF_TOKEN"]),
    ],
)
def test_hosts_get_only_the_credentials_that_the_job_needs(stage, needed):
    services = Inputs(recipe(only=stage)).services
    sent = environment.settings() | environment.path_variables(services) | environment.secrets(services)
    for variables in (sent, environment.for_workers(services)):
        assert [name for name, value in variables.items() if "made_up" in value] == needed
        assert environment.DEVICE_VARIABLES.isdisjoint(variables)


def test_a_scheduler_gets_no_credential_that_its_setup_does_not_name(monkeypatch):
    for name in ("PGPASSWORD", "GITHUB_PAT", "OPENAI_APIKEY", "MYSQL_PWD", "DATABASE_URL"):
        monkeypatch.setenv(name, "postgres://me:made_up@db/a" if name.endswith("URL") else "made_up")
    monkeypatch.setenv("SITE_PROXY", "http://me:word@proxy")
    variables = environment.for_scheduler('login --key "$OPENAI_API_KEY"')
    assert [name for name, value in variables.items() if "made_up" in value] == ["OPENAI_API_KEY"]
    assert "SITE_PROXY" in variables
    assert variables["PATH"] == os.environ["PATH"] and environment.DEVICE_VARIABLES.isdisjoint(variables)


def test_a_secret_in_a_url_travels_apart_from_the_stored_job(tmp_path):
    job = recipe(only={"train": TRAIN | {"data": [SIGNED, SIGNED.replace("abc", "def")], "valid": {"a": SIGNED}}})
    record, variables = job.to_record(), job.secret_settings()
    assert not any(secret in json.dumps(record.to_json()) for secret in ("word", "abc", "def"))
    assert Job.from_record(record, variables).command == job.command
    assert all(environment.is_credential(*variable) for variable in variables.items())
    with pytest.raises(InputError, match="did not get it as GRAFT_SECRET_SETTING_1"):
        Job.from_record(record, {})

    settings = {"backend": "ssh", "hosts": "a", "controller": "ssh://me@b:22", "setup": f"wget '{SIGNED}'"}
    write_json(tmp_path / "ssh.yaml", settings)
    stored, variables = ClusterFile.read("ssh.yaml").without_secrets()
    assert "abc" not in str(stored) and environment.restore_secrets(stored, variables) == (settings, [])


def test_a_driver_with_other_code_than_its_controller_is_refused(monkeypatch):
    monkeypatch.setenv(environment.EXPECTED_CODE, "another")
    with pytest.raises(InputError, match="other graft code than the launching machine"):
        driver._set_up_or_report(recipe(only={"train": TRAIN}).to_record())


def test_a_host_with_a_read_only_home_gets_graft_in_a_private_temporary_folder():
    installation = Installation(extra="")
    uv = 'mount -t tmpfs none /tmp; uv() { echo "$XDG_CACHE_HOME"; }'
    script = f"{uv}\n{installation.script.text}echo {installation.python}; stat -c %a /tmp/graft-$UID"
    command = isolated("unshare", "--mount", "env", "HOME=/absent", "bash", "-ec", script)
    *_, cache, python, mode = subprocess.check_output(command, input="", text=True, cwd="/").split()
    assert all(path.startswith("/tmp/graft-0/.home/.cache/graft/") for path in (cache, python)) and mode == "700"


def test_the_wheel_has_every_tracked_file_of_the_package():
    folders = ["graft", "trainer", "merge", "tokenizer", "launch", "configs"]
    tracked = subprocess.check_output(["git", "ls-files", *folders], cwd=ROOT, text=True).splitlines()
    names = {f"graft/{name.removeprefix('graft/')}" for name in tracked if (ROOT / name).is_file()}
    assert not names - wheel.package_files().keys(), "add them to wheel.DATA_FILES"


def test_the_wheel_has_no_stray_file(monkeypatch, tmp_path):
    shutil.copytree(ROOT / "configs" / "clusters", tmp_path / "configs" / "clusters")
    for name in ("__init__.py", "secrets.env", "a copy.py", "configs/clusters/mine.yaml", "configs/notes.py"):
        (tmp_path / name).touch()
    monkeypatch.setattr(graft, "__file__", str(tmp_path / "__init__.py"))
    shipped = {f"graft/configs/clusters/{name}" for name in os.listdir(ROOT / "configs" / "clusters")}
    assert wheel.package_files.__wrapped__().keys() == {"graft/__init__.py", *shipped}
