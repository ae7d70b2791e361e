"""Training tokens per second, as a ratio to transformers with torch at its best setting.

uv run python -m benchmarks.train        SmolLM2-135M on the CPU
uv run python -m benchmarks.train --gpu  a Llama of 1.2B random weights on one GPU
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.large_model import write_large_model
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.trainer.hardware import cpu_has_bfloat16
from graft.trainer.metrics import read_metrics

HERE = Path(__file__).resolve().parent
SMOL = "HuggingFaceTB/SmolLM2-135M"


def graft_steps(model: Path, work: Path, device: str, batch_size: int, length: int, steps: int) -> list[dict]:
    config = {"model": str(model), "data": str(HERE.parent / "configs" / "sample" / "ko.train.jsonl")}
    config |= {"accelerator": device, "batch_size": batch_size, "sequence_length": length, "steps": steps}
    (work / "train.yaml").write_text(json.dumps(config), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "graft", "train", work / "train.yaml", work / "out"], check=True)
    return read_metrics(locate(work / "out"))[2:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--torch", nargs="*", metavar="SETTING", help="such as float32 or bfloat16+compile")
    oracles = Path(os.environ.get("GRAFT_ORACLES", HERE.parent / ".oracles"))
    parser.add_argument("--python", default=oracles / "bin" / "python", help="one that has torch and transformers")
    options = parser.parse_args()
    sizes = (8, 2048, 22) if options.gpu else (4, 256, 7)
    # Without instructions for it, torch's bfloat16 takes minutes a step.
    types = ["bfloat16"] if options.gpu else ["float32"] + ["bfloat16"] * cpu_has_bfloat16()
    settings = options.torch or [kind + suffix for kind in types for suffix in ("", "+compile")]

    with tempfile.TemporaryDirectory() as scratch:
        if options.gpu:
            model = write_large_model(Path(scratch) / "llama", "llama-1b", random=True)
        else:
            (smol := open_model(SMOL)).download()
            model = Path(smol.folder.path)
        lines = graft_steps(model, Path(scratch), "gpu" if options.gpu else "cpu", *sizes)
        peers = {}
        for setting in settings:
            arguments = [HERE / "train_torch.py", model, "cuda" if options.gpu else "cpu", setting, *map(str, sizes)]
            peers[setting] = json.loads(subprocess.check_output([options.python, *arguments]).splitlines()[-1])

    ours = statistics.median(line["tokens_per_second"] for line in lines)
    mfu = f", MFU {statistics.median(line['mfu'] for line in lines):.1%}" if "mfu" in lines[0] else ""
    print(f"{'graft':24}{ours:10,.1f} tokens/s{mfu}")
    for setting, speed in peers.items():
        print(f"{'torch ' + setting:24}{speed:10,.1f} tokens/s")
    print(f"graft is {ours / max(peers.values()):.2f} times as fast as torch at its best")


if __name__ == "__main__":
    main()
