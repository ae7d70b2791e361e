"""How much training slows down when each read of a batch is delayed, and what the time account says about it.

uv run python -m benchmarks.slow_reads [--steps N] [--rounds N]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from graft.commands.train import TrainConfig, train
from graft.core.progress import quiet
from graft.core.storage import locate
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import status
from graft.trainer.data import Batch, Mixture
from graft.trainer.metrics import read_metrics
from tests.support.tiny import SAMPLE, tiny_model

DELAYS = (0, 0.5, 3)  # in steps


def run(config: TrainConfig, delay: float) -> dict[str, float]:
    """Trains with each read delayed by so many seconds. Returns the mean step's seconds, and figures of the account."""
    read = Mixture.batch

    def delayed(mixture: Mixture, indices: list[int]) -> Batch:
        time.sleep(delay)
        return read(mixture, indices)

    with tempfile.TemporaryDirectory() as scratch, patch.object(Mixture, "batch", delayed), quiet():
        out, started = locate(scratch), time.monotonic()
        StatusReporter(out).run(lambda: train(config, out))
        wall, job = time.monotonic() - started, status(out)
        step = statistics.mean(config.tokens_per_step / line["tokens_per_second"] for line in read_metrics(out))
    waited = job["time"]["data_wait"] / (job["time"]["data_wait"] + job["time"]["step"])
    return {"step": step, "waited": waited, "accounted": sum(job["time"].values()) / wall}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_model(Path(scratch) / "model", hidden_size=256, intermediate_size=1024)
        data = str(SAMPLE / "en.train.jsonl")
        config = TrainConfig.model_validate({"model": model, "data": data, "steps": options.steps})
        step = run(config, 0)["step"]  # which also warms up
        rounds = [[run(config, delay * step) for delay in DELAYS] for _ in range(options.rounds)]
    medians = [
        {key: statistics.median(each[key] for each in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
    ]
    print("delay in steps   seconds a step   slower by   data wait of the loop   account / wall time")
    for delay, each in zip(DELAYS, medians, strict=True):
        slower = each["step"] / medians[0]["step"] - 1
        print(f"{delay:14}{each['step']:17.3f}{slower:12.1%}{each['waited']:24.1%}{each['accounted']:22.1%}")


if __name__ == "__main__":
    main()
