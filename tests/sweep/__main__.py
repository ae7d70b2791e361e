"""Expands, merges, slices and reshards a tiny model of every causal language model type, and judges the results.

python -m tests.sweep [TYPE...] [--keep FOLDER]
"""

import argparse
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.sweep.models import all_model_types, build_models, transformers_version
from tests.sweep.operations import OPERATIONS, run_operations
from tests.sweep.results import judge, judge_in_4_57


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="TYPE", help="by default, all of them")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the outputs and their settings")
    arguments = parser.parse_args()
    model_types = arguments.model_types or all_model_types()
    models, unbuilt = build_models(model_types)
    built = [name for name in model_types if name not in unbuilt]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        results = [result for name in built for result in run_operations(models / name, folder / name)]
        judge(results, folder)
        unjudged = judge_in_4_57(results, folder)

    print_causes("Not built", unbuilt.items())
    print_causes("Not comparable in transformers 4.57", unjudged.items())
    for verdict in ("refused", "wrong"):
        for operation in OPERATIONS:
            found = [
                (each.name, each.cause) for each in results if (each.verdict, each.operation) == (verdict, operation)
            ]
            print_causes(f"{verdict.capitalize()}: {operation}", found)
    print(f"transformers {transformers_version()}: {len(built)} of {len(model_types)} types were built.")
    print_counts(results)
    return 1 if any(result.verdict == "wrong" for result in results) else 0


def print_causes(title, names_and_causes):
    names_by_cause = defaultdict(list)
    for name, cause in names_and_causes:
        general = re.sub(r"(?<!\w)/\S*/", "", cause).replace(f"'{name}'", "TYPE")
        names_by_cause[re.sub(r"off by \S+", "off", general)].append(name)
    if names_by_cause:
        print(title)
        for cause, names in sorted(names_by_cause.items(), key=lambda item: -len(item[1])):
            print(f"{len(names):5}  {cause}\n       {' '.join(names)}")
        print()


def print_counts(results):
    counts = Counter((result.operation, result.verdict) for result in results)
    alike = Counter(result.operation for result in results if result.alike_in_4_57)
    print(f"{'':12}{'sound':>8}{'refused':>8}{'wrong':>8}{'also sound in 4.57':>20}")
    for operation in OPERATIONS:
        row = "".join(f"{counts[operation, verdict]:8}" for verdict in ("sound", "refused", "wrong"))
        print(f"{operation:12}{row}{alike[operation]:20}")


if __name__ == "__main__":
    sys.exit(main())
