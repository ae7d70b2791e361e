"""Peak memory of `graft eval` on a model of Mistral-Nemo's size: uv run python -m benchmarks.eval_memory"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.large_model import write_large_model

with tempfile.TemporaryDirectory() as scratch:
    model, text = write_large_model(Path(scratch) / "model", "nemo-12b", random=False), Path(scratch) / "text.txt"
    text.write_text("A short text, since each token costs 24 billion operations.", encoding="utf-8")
    subprocess.run([sys.executable, "-m", "graft", "eval", model, "--text", text, "--set", "memory=0"], check=True)
    size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"{peak / 1e9:.1f} GB at the peak, {peak / size:.2f} of the model's {size / 1e9:.1f} GB")
