"""Compiles the Korean TPU recipe for several models and slices, and sets the estimate beside the compiler's figure.

uv run --extra tpu python -m benchmarks.plans [RUN ...]

A run on GPUs, such as llama-8b-h100-8, must be named, and needs the `cuda` extra.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.large_models import POD_RUNS, pod_run

for run in sys.argv[1:] or [name for name, (_, target, *_) in POD_RUNS.items() if target.startswith("v")]:
    with tempfile.TemporaryDirectory() as folder:
        recipe, overrides, target = pod_run(run, Path(folder))
        command = [
            sys.executable,
            "-m",
            "graft",
            "plan",
            recipe,
            "--on",
            target,
            *(f"--set={each}" for each in overrides),
        ]
        plan = json.loads(subprocess.run([*command, "--compile", "--json"], stdout=subprocess.PIPE).stdout)
    estimate, compiled, room = (plan[f"{kind}bytes_per_chip"] / 1e9 for kind in ("", "compiled_", "available_"))
    print(
        f"{run}: {plan['attention']}, remat {plan['remat']}, estimate {estimate:.1f} GB, compiler {compiled:.1f} GB "
        f"of {room:.1f} GB, ratio {estimate / compiled:.2f}, {'fits' if plan['fits'] else 'does not fit'}",
        flush=True,
    )
