"""A hundred seeded faults in one training job on a pretend v4-16, and the seconds that it takes to get over each.

uv run python -m benchmarks.recovery

It needs root, `ip` and sshd. The job must end with the weights of a calm run, and leave no process or slice.
The limits for a frozen, stalled or lost host are a few seconds, so that little of the run is waiting.
"""

import argparse
import os
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from tests.launch.chaos import faults
from tests.launch.chaos.run import HUNDRED, Strike, chaos_run


def seconds(strikes: list[Strike], moment: str) -> str:
    delays = [getattr(strike, moment) - strike.at for strike in strikes]
    return f"{statistics.median(delays):.1f}" + (f" (at most {max(delays):.1f})" if len(delays) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="a new one, in which to keep the run and its log")
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="strike once with each of these")
    options = parser.parse_args()
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # a tiny model spends its time compiling
    chosen = [getattr(faults, name) for name in options.only] if options.only else list(Counter(HUNDRED).elements())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        strikes = chaos_run(folder, chosen, options.seed, lambda strike: print(strike.fault, flush=True))
    print(f"\nThe job came through {len(strikes)} faults, with the weights of a calm run.\n")
    print("| Fault | Times | Noticed, s | Replaced and loaded, s | Compiled and caught up, s |")
    print("| --- " * 5 + "|")
    for fault in sorted({strike.fault for strike in strikes if strike.sign}):
        alike = [strike for strike in strikes if strike.fault == fault]
        figures = " | ".join(seconds(alike, moment) for moment in ("noticed", "replaced", "training"))
        print(f"| {fault.replace('_', ' ')} | {len(alike)} | {figures} |")
    others = Counter(strike.fault.replace("_", " ") for strike in strikes if not strike.sign)
    print("\nTogether with those:", ", ".join(f"{fault} ({count})" for fault, count in sorted(others.items())))


if __name__ == "__main__":
    main()
