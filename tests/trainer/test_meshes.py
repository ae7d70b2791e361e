"""Any mesh and any number of hosts give one answer."""

import os
import shutil
import socket
import subprocess
import sys

import numpy as np

from tests.support.command import graft
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.outside import ROOT
from tests.support.tiny import load_tensors, tiny_model, write_yaml
from tests.support.training import flip_a_bit, losses, train_here, train_settings

MESHES = ["222", "811", "181", "118", "142"] if EXHAUSTIVE else ["222"]  # data, fsdp and tensor
ON_EVERY_MESH = """
import sys
from tests.support.training import train_here
for sizes in sys.argv[3:]:
    mesh = dict(zip(("data", "fsdp", "tensor"), map(int, sizes)))
    train_here(sys.argv[1], f"{sys.argv[2]}/{sizes}", mesh=mesh, checkpoint={})
"""
AS_ONE_HOST_OF_FOUR = """
import sys, jax
from graft.trainer import devices, model_io, sharding
from graft.models.decoder import open_decoder
from graft.weights.reader import Checkpoint
from graft.models.lookup import open_model
decoder, read, sizes = open_decoder(open_model(sys.argv[1])), Checkpoint.read_flat, []
Checkpoint.read_flat = lambda *args, **options: sizes.append((rows := read(*args, **options)).nbytes) or rows
model_io.local_slices = lambda *args: {d: part for d, part in sharding.local_slices(*args).items() if d.id < 2}
jax.make_array_from_single_device_arrays = lambda *args: None
model_io.load_params(decoder, devices.build_mesh({"data": 1, "fsdp": 4, "tensor": 2}, jax.devices()))
print(sum(sizes))
"""
NUMBERED_AS_ON_A_POD = """
import sys, jax, numpy as np
from jax._src import distributed, xla_bridge
from graft.core.hosts import Host
from graft.core.storage import locate
from graft.trainer import devices, orbax_arrays
index, folder, make_client = int(sys.argv[1]), locate(sys.argv[3]), xla_bridge.make_cpu_client
def in_reverse(*args):
    distributed.global_state.process_id = 1 - index
    client = make_client(*args)
    distributed.global_state.process_id = index
    return client
xla_bridge.make_cpu_client = in_reverse
started = devices.use_devices("cpu", Host(index, 2, sys.argv[2]))
started.__enter__()
assert jax.process_index() == 1 - index
mesh = devices.build_mesh({"data": 1, "fsdp": 2, "tensor": 1}, jax.devices())
sharding, values = jax.NamedSharding(mesh, jax.P("fsdp")), np.arange(8, dtype=np.float32)
array = jax.make_array_from_callback((8,), sharding, lambda part: values[part])
sums, writing = orbax_arrays.save_arrays(folder, {"w": array})
writing.result()
arrays = orbax_arrays.load_arrays(folder, {"w": jax.ShapeDtypeStruct((8,), np.float32, sharding=sharding)}, sums)
print(arrays["w"].addressable_data(0))
"""


def on_eight_devices(script, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def test_a_host_reads_only_its_share_of_each_matrix(tiny):
    share = sum(values.nbytes // (4 if values.ndim == 2 else 1) for values in load_tensors(tiny).values())
    assert int(on_eight_devices(AS_ONE_HOST_OF_FOUR, tiny).stdout) == share


def assert_same_run(found, expected):
    np.testing.assert_allclose(losses(found), losses(expected), atol=1e-4)
    ours = load_tensors(found / "model")
    for name, values in load_tensors(expected / "model").items():
        np.testing.assert_allclose(ours[name], values, atol=1e-3, err_msg=name)


def test_meshes_of_eight_devices_give_the_same_run(tmp_path):
    # An odd vocabulary cannot be sharded by rows.
    model = tiny_model(tmp_path / "model", num_attention_heads=8, num_key_value_heads=8, vocab_size=387)
    train_here(model, tmp_path / "one", checkpoint={})
    said = on_eight_devices(ON_EVERY_MESH, model, tmp_path, *MESHES).stderr
    assert "mesh data 2 x fsdp 2 x tensor 2" in said and "Involuntary full remat" not in said
    for name in MESHES:
        assert_same_run(tmp_path / name, tmp_path / "one")


def rewind(out, step):
    for folder in (out / "checkpoints").iterdir():
        if int(folder.name) > step:
            shutil.rmtree(folder)
    shutil.rmtree(out / "model")


def test_runs_move_between_one_host_and_two(tiny, tmp_path):
    config, calm = write_yaml(tmp_path / "train.yaml", train_settings(tiny)), tmp_path / "calm"
    train_here(tiny, calm)

    assert "2 x CPU on 2 hosts" in graft("train", config, tmp_path / "two", "--hosts", 2).stderr
    assert_same_run(tmp_path / "two", calm)
    rewind(tmp_path / "two", 2)
    train_here(tiny, tmp_path / "two")
    assert_same_run(tmp_path / "two", calm)

    one = shutil.copytree(calm, tmp_path / "one")
    rewind(one, 4)
    flip_a_bit(one / "checkpoints" / "4")
    said = graft("train", config, one, "--hosts", 2).stderr
    assert said.count("checkpoints/4 is damaged") == 1 and "Resuming after step 2" in said
    assert_same_run(one, calm)


def test_a_checkpoint_loads_where_jax_numbers_the_hosts_in_its_own_order(tmp_path):
    """This also fails if the private hook by which graft binds gloo changes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", NUMBERED_AS_ON_A_POD]
    hosts = [subprocess.Popen([*command, n, coordinator, tmp_path / "state"], stdout=subprocess.PIPE) for n in "01"]
    try:
        printed = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert b"[4. 5. 6. 7.]" in printed[0] and b"[0. 1. 2. 3.]" in printed[1]


def test_a_whole_run_and_its_resume_in_a_bucket(tiny, tmp_path, gcs):
    settings = {"optimizer": {"learning_rate": 0.01, "warmup_steps": 2, "final_rate_share": 1}}
    settings |= {"checkpoint": {"every_steps": 2, "keep": 2}}
    train_here(tiny, tmp_path / "calm", **settings)
    config, out = write_yaml(tmp_path / "train.yaml", train_settings(tiny, **settings)), gcs / "run"

    graft("train", config, out, "--hosts", 2, "--set", "steps=4")
    (out / "checkpoints" / "4" / "tokenizer.json").write_bytes(b"{}")
    said = graft("train", config, out).stderr
    assert "checkpoints/4 is damaged" in said and "Resuming after step 2" in said
    assert sorted(folder.name[:9] for folder in (out / "checkpoints").iterdir()) == ["4", "4.damaged", "6"]
    assert_same_run(out, tmp_path / "calm")
