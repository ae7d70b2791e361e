"""The kernels' cache uses private parts of numba. These tests fail when those change, or are not needed any more."""

import json
import os
import subprocess
import sys

from numba.core.caching import CacheImpl

from graft.merge.methods.jit import kernel

SCRIPT = """
import json, sys
import numba, numpy as np
from graft.merge.methods.jit import kernel

@{decorator}
def doubled(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = 2 * x[i]
    return out

assert doubled(np.ones(2)).tolist() == [2, 2]
print(json.dumps({{"hits": doubled.stats.cache_hits.total(), "compiler": "numba.np.linalg" in sys.modules}}))
"""


def first_and_second_run(decorator, folder):
    (script := folder / "script.py").write_text(SCRIPT.format(decorator=decorator), encoding="utf-8")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
    return [json.loads(subprocess.check_output([sys.executable, script], env=environment)) for _ in range(2)]


def test_a_cached_kernel_runs_without_importing_the_compiler(tmp_path):
    assert first_and_second_run("kernel", tmp_path) == [{"hits": 0, "compiler": True}, {"hits": 1, "compiler": False}]


def test_numbas_public_cache_still_imports_the_compiler(tmp_path):
    _, second = first_and_second_run("numba.njit(cache=True)", tmp_path)
    assert second == {"hits": 1, "compiler": True}, "Use `cache=True` in merge/methods/jit.py."


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert kernel(lambda x: x + 1)(1) == 2
