"""LoRA training on the CPU: tokens per second and peak memory, as ratios to peft.

uv run python -m benchmarks.train_lora                                  SmolLM2-135M, rank 16 on every projection
uv run python -m benchmarks.train_lora --torch float32 float32+compile  the peer's settings
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.train import ROOT, SMOL, Sizes, describe_cpu
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.trainer.hardware import cpu_has_bfloat16
from graft.trainer.metrics import read_metrics


class Result(NamedTuple):
    tokens_per_second: float  # the median of the steps after the first two
    peak_mib: float  # of the whole process. graft's also compiles, saves a checkpoint and writes the merged model


def run(*command: object) -> tuple[bytes, float]:
    """Returns a process's output, and its peak resident size in MiB."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, cwd=ROOT) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return output, usage.ru_maxrss / 1024


def with_graft(model: str, sizes: Sizes) -> Result:
    config = {"model": model, "data": str(ROOT / "configs" / "sample" / "ko.train.jsonl"), "accelerator": "cpu"}
    config |= {"lora": {"rank": 16, "alpha": 32}} | sizes._asdict()
    with tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch, "train.yaml"), Path(scratch, "out")
        file.write_text(json.dumps(config), encoding="utf-8")
        _, peak = run(sys.executable, "-m", "graft", "train", file, out)
        return Result(statistics.median(line["tokens_per_second"] for line in read_metrics(locate(out))[2:]), peak)


def with_peft(python: Path, model: str, setting: str, sizes: Sizes) -> Result:
    output, peak = run(python, ROOT / "benchmarks" / "train_torch.py", model, "cpu", f"{setting}+lora", *sizes)
    return Result(json.loads(output.splitlines()[-1]), peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--sizes", nargs=3, type=int, default=(8, 256, 5), metavar=("BATCH", "LENGTH", "STEPS"))
    parser.add_argument("--rounds", type=int, default=3, help="each trainer counts with its fastest")
    settings = ["float32", "bfloat16"] if cpu_has_bfloat16() else ["float32"]
    parser.add_argument("--torch", nargs="+", metavar="SETTING", default=settings)
    oracles = Path(os.environ.get("GRAFT_ORACLES", ROOT / ".oracles"))
    parser.add_argument("--python", default=oracles / "bin" / "python", help="one that has torch and peft")
    options = parser.parse_args()

    (model := open_model(options.model)).download()
    folder, sizes = model.folder.path, Sizes(*options.sizes)
    trainers = {"graft": partial(with_graft, folder, sizes)}
    trainers |= {f"peft {each}": partial(with_peft, options.python, folder, each, sizes) for each in options.torch}
    rounds = [{label: train() for label, train in trainers.items()} for _ in range(options.rounds)]
    peers = {label: max(results[label] for results in rounds) for label in trainers}  # a busy machine only slows one
    ours = peers.pop("graft")
    print(f"CPU: {describe_cpu()}")
    for label, result in ({"graft": ours} | peers).items():
        print(f"  {label:28}{result.tokens_per_second:10,.1f} tokens/s{result.peak_mib:10,.0f} MiB")
    best = max(peers.values())
    speed, memory = ours.tokens_per_second / best.tokens_per_second, ours.peak_mib / best.peak_mib
    print(f"  graft is {speed:.2f} times as fast as peft at its best, in {memory:.2f} times its memory")


if __name__ == "__main__":
    main()
