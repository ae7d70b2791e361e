"""CI runs a sample of the tests that are slow on every family or mesh. `GRAFT_EXHAUSTIVE=1` runs them all."""

import os

EXHAUSTIVE = bool(os.environ.get("GRAFT_EXHAUSTIVE"))
