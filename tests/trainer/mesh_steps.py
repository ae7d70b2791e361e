"""Training steps of small models on any mesh of eight CPU devices, which only a process of its own can have.

A mesh is written as the sizes of data, fsdp, expert, context and tensor, as in "21122".
"""

import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import jax
import numpy as np

from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.params import Role, param_table
from graft.trainer.config import OptimizerConfig
from graft.trainer.data import Batch
from graft.trainer.devices import build_mesh
from graft.trainer.sharding import MESH_AXES, global_batch
from graft.trainer.train_step import TrainStep
from tests.support.outside import ROOT
from tests.trainer.cases import seeded_values

EVERY_MESH = ["".join(map(str, mesh)) for mesh in itertools.product((1, 2, 4, 8), repeat=5) if np.prod(mesh) == 8]
_SERVE = """
import pickle, sys
while sys.stdin.buffer.peek():
    function, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*arguments), sys.stdout.buffer)
    sys.stdout.flush()
"""


@contextmanager
def eight_devices():
    """Gives a function that calls any other in that process, and returns its result."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    with tempfile.TemporaryFile("a+", encoding="utf-8") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen([sys.executable, "-c", _SERVE], env=environment, cwd=ROOT, **pipes) as process:

            def call(function, *arguments):
                pickle.dump((function, arguments), process.stdin)
                process.stdin.flush()
                has_answered = process.stdout.peek()
                log.seek(0)
                said = log.read()
                assert has_answered, said[-4000:]
                result = pickle.load(process.stdout)
                assert "Involuntary full remat" not in said  # the compiler's last resort, which replicates an array
                return result

            yield call


def mesh_sizes(mesh):
    return dict(zip(MESH_AXES, map(int, mesh), strict=True))


def step_on(mesh, config, options):
    """The step that trains every parameter. `mesh` is five digits, or an AbstractMesh."""
    arch = read_architecture(ModelConfig(config))
    if isinstance(mesh, str):
        mesh = build_mesh(mesh_sizes(mesh), jax.devices()[: np.prod(list(map(int, mesh)))])
    trainable = {name: None for name, param in param_table(arch).items() if param.role is not Role.BUFFER}
    return TrainStep(arch, options, OptimizerConfig(), trainable, mesh)


def two_steps(mesh, config, options, shape):
    """Returns every metric of two steps on packed documents of [microbatch, batch, sequence], and the program."""
    step, rows, length = step_on(mesh, config, options), shape[0] * shape[1], shape[2]
    abstract = step.abstract_state().params
    state = step.init_state({n: jax.device_put(seeded_values(n, x.shape), x.sharding) for n, x in abstract.items()})

    random, indices = np.random.default_rng(0), np.arange(length + 1)
    ids, starts = random.integers(0, 50, (rows, length + 1)), random.random((rows, length + 1)) < 2.4 / length
    positions = indices - np.maximum.accumulate(np.where(starts, indices, 0), axis=1)
    parts = ids[:, :-1], np.where(starts, -1, ids)[:, 1:], starts.cumsum(axis=1)[:, :-1], positions[:, :-1]
    batch = global_batch(lambda rows: Batch(*(part[rows].astype(np.int32) for part in parts)), 0, shape, step.mesh)
    compiled, found = step.lower(shape).compile(), []
    for _ in range(2):
        state, metrics = compiled(state, batch, np.float32(0.001))
        nats, counts = np.asarray(metrics.by_sequence).reshape(2, rows)
        assert counts.tolist() == (parts[1] >= 0).sum(axis=1).tolist()
        np.testing.assert_allclose(nats.sum() / counts.sum(), metrics.loss, rtol=1e-5)
        found += map(float, [*jax.tree.leaves(metrics._replace(by_sequence=None)), *nats / counts])
    return found, compiled.as_text()
