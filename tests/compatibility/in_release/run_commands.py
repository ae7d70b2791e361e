"""Runs several commands of the release in one process, so that JAX and numba load once.

Prints each one's exit code and output, as JSON.
"""

import io
import json
import sys
from contextlib import redirect_stdout

from graft.cli import main
from graft.weights import copying

copying.BATCH_BYTES = 20_000  # so that a tiny model's copy is recorded several times on the way

results = []
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["graft", *arguments]
    with redirect_stdout(io.StringIO()) as output:
        try:
            main()
        except SystemExit as ending:
            results.append({"code": ending.code or 0, "output": output.getvalue()})
print(json.dumps(results))
