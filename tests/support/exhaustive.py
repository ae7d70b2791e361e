"""CI runs a sample of the slow tests: those of every family, mesh or real model. `GRAFT_EXHAUSTIVE=1` runs them all."""

import os

import pytest

EXHAUSTIVE = bool(os.environ.get("GRAFT_EXHAUSTIVE"))
exhaustive_only = pytest.mark.skipif(not EXHAUSTIVE, reason="slow; GRAFT_EXHAUSTIVE=1 runs it")
