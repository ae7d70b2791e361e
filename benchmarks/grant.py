"""The tokens of a month on random grants, against waiting for one fixed shape. The clock and the cloud are simulated.

uv run python -m benchmarks.grant
"""

import argparse
import statistics

from graft.core.progress import filtered
from tests.launch.grant_simulation import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grants", type=int, default=40)
    with filtered(lambda event: False):  # the allocator's notes
        ratios = [compare(seed) for seed in range(parser.parse_args().grants)]
    print("| graft's tokens, against waiting for | Mean | Median | Least | Grants where graft is ahead |")
    print("| --- " * 5 + "|")
    names = ["the best fixed shape, in hindsight", "the fastest shape"]
    for name, values in zip(names, zip(*ratios, strict=True), strict=True):
        figures = " | ".join(f"{figure(values):.2f}" for figure in (statistics.mean, statistics.median, min))
        print(f"| {name} | {figures} | {sum(value > 1 for value in values)} of {len(values)} |")


if __name__ == "__main__":
    main()
