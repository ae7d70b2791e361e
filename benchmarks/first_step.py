"""The time and memory that `graft train` takes to reach step 1, on a corpus and on one with ten times as many files.

uv run python -m benchmarks.first_step CORPORA [--files N] [--kilobytes N]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from graft.core.corpus import read_corpus
from tests.support.tiny import tiny_model, write_yaml
from tests.support.training import metrics


def write_corpus(folder: Path, lines: list[bytes], files: int, size: int) -> None:
    draw = random.Random(0)
    for number in range(files):
        (folder / f"{number // 1000:04}").mkdir(parents=True, exist_ok=True)
        with open(folder / f"{number // 1000:04}" / f"{number:07}.jsonl", "wb") as file:
            while file.tell() < size:
                file.write(draw.choice(lines))


def first_step(model: Path, corpus: Path, out: Path) -> tuple[float, float]:
    """Returns the seconds until step 1 has ended, and the largest process's peak memory in MiB."""
    config = write_yaml(out.with_suffix(".yaml"), {"model": model, "data": corpus, "tokens": "100k"})
    started = time.time()
    process = subprocess.Popen(
        [sys.executable, "-m", "graft", "train", config, out, "--quiet"], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return metrics(out)[0]["time"] - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--kilobytes", type=int, default=1000, help="of each file")
    options = parser.parse_args()
    texts = (text[: 500 * options.kilobytes] for text in read_corpus(options.corpora / "en.train.jsonl.gz"))
    lines = [f"{json.dumps({'text': text})}\n".encode() for text in texts]
    with tempfile.TemporaryDirectory() as scratch:
        work, results = Path(scratch), []
        model = tiny_model(work / "model")
        for name, files in {"warm-up": 1, "small": options.files, "large": 10 * options.files}.items():
            write_corpus(work / f"{name}-corpus", lines, files, 1000 * options.kilobytes)
            results.append((files, *first_step(model, work / f"{name}-corpus", work / name)))
    print("    files   seconds to step 1   MiB")
    for files, seconds, memory in results[1:]:
        print(f"{files:9,}{seconds:20.1f}{memory:6.0f}")
    print(f"    ratio{results[2][1] / results[1][1]:20.2f}{results[2][2] / results[1][2]:6.2f}")


if __name__ == "__main__":
    main()
