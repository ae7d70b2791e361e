"""The self-check at the start of a job. The CPU poses as an accelerator."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from graft.core.errors import InputError
from graft.core.hosts import Host
from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.trainer import self_check
from graft.trainer.compute import ComputeOptions
from graft.trainer.config import TrainConfig
from graft.trainer.planning.estimates import bytes_per_chip
from graft.trainer.self_check import SelfCheck, kernels
from graft.trainer.self_check.kernels import Check, Request
from graft.trainer.topology import CHIPS, Topology
from tests.support.outside import ROOT
from tests.support.tiny import tiny_config, write_yaml
from tests.support.training import losses, train_settings

# Every process of a job starts with this. FAULTS says what goes wrong.
POSING_AS_A_TPU = """
import os, sys
from dataclasses import replace
faults = os.environ["FAULTS"].split()
if "flags" in faults and "vmem_limit" in os.environ.get("LIBTPU_INIT_ARGS", ""):
    sys.exit("ERROR: Unknown command line flag 'xla_tpu_scoped_vmem_limit_kib'")
from graft.trainer import attention, devices, hardware, self_check
from graft.trainer.topology import CHIPS
self_check.CHECKED_PLATFORMS = ("cpu", "tpu")
child = "from graft.trainer.self_check.child import main; main()"
self_check.CHILD = [sys.executable, "-c", os.environ["POSE"] + child]
hardware.tpu_generation = lambda: "v6e"
devices._find_chip = lambda platform: CHIPS["v6e"]
def splash(*inputs, block, **settings):
    if "abort" in faults and block > 512:
        os._exit(134)
    return attention.xla_attention(*inputs, **settings) * (1.5 if "wrong" in faults else 1)
attention.splash_attention = splash
"""
ONE_HOST_OF_TWO = """
import json
from graft.core.hosts import Host
from tests.trainer.test_self_check import request
def run_child(work, variables, seconds):
    has_flags, tuned = "vmem_limit" in variables["LIBTPU_INIT_ARGS"], self_check.Check.TUNED_ATTENTION
    if has_flags and "flags" in faults:
        return None, "no such flag"
    found = {tuned: None if has_flags or "flags" in faults else "out of VMEM", self_check.Check.ATTENTION: None}
    return {"results": found, "running": None}, ""
self_check._run_child = run_child
check = self_check.SelfCheck(replace(request(), always_experts=False), Host(int(sys.argv[1]), 2, sys.argv[2]))
with check.use_devices() as topology:
    options = check.plan(check.request.config, check.request.arch, topology).options
    print(json.dumps([options.attention, options.splash_block, os.environ["LIBTPU_INIT_ARGS"]]))
"""


def request(length=128, **changes):
    config = TrainConfig(**train_settings("model", sequence_length=length, precision="auto"))
    return Request(config, read_architecture(ModelConfig(tiny_config(max_position_embeddings=length, **changes))), True)


def start_posing(script, faults, *arguments):
    variables = os.environ | {"POSE": POSING_AS_A_TPU, "FAULTS": faults, "LIBTPU_INIT_ARGS": "--own=1"}
    command = [sys.executable, "-c", POSING_AS_A_TPU + script, *arguments]
    return subprocess.Popen(command, env=variables, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def results_here(request, chip):
    check = SelfCheck(request, Host())
    check.check_here(Topology(CHIPS[chip], 1))
    return check


def test_working_kernels_pass_and_stay():
    check = results_here(request(), "v6e")
    assert check.results == {Check.TUNED_ATTENTION: None, Check.EXPERTS: None}
    options = check.plan(check.request.config, check.request.arch, Topology(CHIPS["v6e"], 1)).options
    assert (options.attention, options.splash_block, options.experts) == ("splash", 2048, "ragged")


def test_a_kernel_that_is_missing_or_has_a_wrong_gradient_gives_way_to_the_plain_one(monkeypatch, capsys):
    def without_routing_gradient(glu, weights, x, experts, scales):
        return kernels.KERNELS["dense"](glu, weights, x, experts, kernels.jax.lax.stop_gradient(scales))

    monkeypatch.setitem(kernels.KERNELS, "batched", without_routing_gradient)
    check = results_here(request(), "h100")  # there is no cuDNN here
    said = capsys.readouterr().err
    assert "cuDNN" in check.results[Check.ATTENTION] and "The job goes on with XLA's attention." in said
    assert "the batched kernel's gradient for routing weights differs from the plain one's by 100%" in said
    options = check.plan(check.request.config, check.request.arch, Topology(CHIPS["h100"], 1)).options
    assert options == ComputeOptions("bfloat16", remat=options.remat)


def test_a_job_that_fits_only_with_the_failed_kernel_stops():
    wanted = request(4096)
    config, check = wanted.config.model_copy(update={"remat": "full", "batch_size": 1}), SelfCheck(wanted, Host())
    plan = check.plan(config, wanted.arch, Topology(CHIPS["v4"], 1))
    tight = Topology(replace(CHIPS["v4"], memory=bytes_per_chip(config, wanted.arch, plan) + 1), 1)
    assert check.plan(config, wanted.arch, tight) == plan
    check.results[Check.ATTENTION] = "it is wrong"
    with pytest.raises(InputError, match="does not fit with the plain one"):
        check.plan(config, wanted.arch, tight)


def test_a_child_that_hangs_in_a_kernel_is_ended(monkeypatch):
    def run(command, timeout, **options):
        state = {"results": {}, "running": None if calls else Check.ATTENTION}
        calls.append(timeout)
        raise subprocess.TimeoutExpired(command, timeout, output=kernels.STATE + json.dumps(state).encode())

    calls, check = [], SelfCheck(request(), Host())
    monkeypatch.setattr(self_check.subprocess, "run", run)
    assert check._check_in_children("gpu", None) == {}
    assert check.results == {Check.ATTENTION: "it gave no answer in 240 seconds"} and len(calls) == 2


def test_flags_stay_off_and_unblamed_if_no_child_can_start(monkeypatch, capsys):
    fatal = "import sys; sys.exit('F0101 no such chip\\n*** Check failure stack trace')"
    monkeypatch.setattr(self_check, "CHILD", [sys.executable, "-c", fatal])
    check = SelfCheck(request(), Host())
    assert check._check_in_children("tpu", "--ours") == {} and check.results == {}
    assert "exit code 1 (F0101 no such chip). It runs in the job's, and graft's" in capsys.readouterr().err


def test_a_job_goes_on_after_a_fatal_flag_a_fatal_kernel_and_a_wrong_one(tiny, tmp_path):
    config = write_yaml(tmp_path / "train.yaml", train_settings(tiny, sequence_length=128, steps=2))
    job = start_posing("from graft.cli import main; main()", "flags abort wrong", "train", config, tmp_path / "out")
    _, said = job.communicate()
    assert job.returncode == 0 and len(losses(tmp_path / "out")) == 2, said
    assert "Unknown command line flag" in said and "The job goes on without them." in said
    assert "ended with exit code 134" in said and "result differs from the plain one's by 50%" in said
    assert "xla attention" in said


def test_what_fails_on_one_host_is_dropped_on_all():
    """Host 1 refuses the flags. Without them, the large blocks that had passed on host 0 fail there."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [start_posing(ONE_HOST_OF_TWO, faults, n, coordinator) for n, faults in (("0", ""), ("1", "flags"))]
    try:
        printed = [host.communicate(timeout=400) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    for output, errors in printed:
        assert output and json.loads(output.splitlines()[-1]) == ["splash", 512, "--own=1"], errors
    assert "failed: on host 1, no such flag" in printed[0][1] and "failed: on host 0, out of VMEM" in printed[1][1]
