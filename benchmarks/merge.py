"""Times `graft merge` beside mergekit, as whole processes with warm caches. Linux only.

    uv run python benchmarks/merge.py                       everything; the inputs take 30 GB
    uv run python benchmarks/merge.py ties:8 karcher:32     some cases
    uv run python benchmarks/merge.py --alone               without mergekit

Both tools get the same YAML. Memory is peak resident size. Compare only ratios from one run. With 32 models or more,
graft and the bare reader take turns, and their times are the medians of `--runs`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE / "work" / "merge"
MERGEKIT = Path(os.environ.get("GRAFT_ORACLES", HERE.parent / ".oracles")) / "bin" / "mergekit-yaml"
ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}  # both may cache their bytecode
ENOUGH = 3.5  # outside TIMED_IN_FULL, mergekit is stopped once it has taken this many times as long as graft
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

PRUNED = {"weight": 0.25, "density": 0.5}
METHODS = {  # the most models that it takes, whether it has a base, and its parameters
    "passthrough": (1, False, {}),
    "slerp": (1, True, {"t": 0.5}),
    "nearswap": (1, True, {"t": 0.001}),
    "arcee_fusion": (1, True, {}),
    "nuslerp": (2, True, {"weight": 1}),
    "linear": (8, False, {"weight": 1}),
    "karcher": (8, False, {}),
    "multislerp": (8, True, {"weight": 1}),
    "model_stock": (8, True, {}),
    "task_arithmetic": (8, True, {"weight": 0.25}),
    "ram": (8, True, {}),
    "ramplus_tl": (8, True, {}),
    "sce": (8, True, {"select_topk": 0.5}),
    **dict.fromkeys(
        ["ties", "breadcrumbs", "breadcrumbs_ties", "dare_linear", "dare_ties", "della", "della_linear"],
        (8, True, PRUNED),
    ),
}
TIMED_IN_FULL = ["linear", "karcher", "ties", "sce", "dare_ties", "della"]
# METHOD:MODELS, then `nemo` for one 131072 x 5120 tensor of each model, or `cold` to read the models from disk.
CASES = [
    *("karcher:32", "linear:32"),
    *(f"{method}:8" for method in TIMED_IN_FULL),
    *("karcher:3:nemo", "ties:2:nemo", "karcher:32:cold", "karcher:90:cold"),
    *(f"{method}:{most}" for method, (most, _, _) in METHODS.items() if method not in TIMED_IN_FULL),
]


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    mebibytes: float
    disk_bytes: int
    finished: bool


def timed(command, limit=None):
    shutil.rmtree(WORK / "out", ignore_errors=True)
    (WORK / "out").mkdir()
    os.sync()
    with open(WORK / "log.txt", "w+b") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=ENVIRONMENT)
        stopper = threading.Timer(limit or 86400, process.kill)
        stopper.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        stopper.cancel()
        if status and not (limit and seconds >= limit):
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read().decode()[-3000:]}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, usage.ru_inblock * 512, not status)


def prepare(method, count, kind):
    """Writes the recipe and any missing input. Returns the recipe and the files that it reads."""
    _, has_base, parameters = METHODS[method]
    names = [f"tune{i}" if i else "base" for i in range(not has_base, count + 1)]
    if kind in ("nemo", "tiny"):
        names = [f"{kind}{i}" for i in range(len(names))]
    files = [WORK / name / "model.safetensors" for name in names]
    if not all(file.exists() for file in files):  # in a process of its own, since children inherit a peak of memory
        subprocess.run([sys.executable, HERE / "merge_inputs.py", WORK, *names], check=True)
    models = [str(file.parent) for file in files]
    recipe = {"merge_method": method, "dtype": "float32", "out_dtype": "bfloat16", "parameters": parameters}
    if has_base:
        recipe["base_model"] = models.pop(0)
    path = WORK / "recipe.yml"
    path.write_text(json.dumps(recipe | {"models": [{"model": model} for model in models]}), encoding="utf-8")
    return path, files


def evict(files):
    for file in files:
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def medians(commands, runs, before=lambda: None):
    """Runs the commands in turn, and returns each one's run of median time."""
    rounds = [[(before(), timed(command))[1] for command in commands] for _ in range(runs)]
    return [sorted(each, key=lambda run: run.seconds)[(runs - 1) // 2] for each in zip(*rounds, strict=True)]


def measure(case, alone, runs):
    method, count, kind = [*case.split(":"), ""][:3]
    recipe, _ = prepare(method, min(int(count), 2), "tiny")
    timed(command := [sys.executable, "-m", "graft", "merge", recipe, WORK / "out"])  # compiles the kernels
    recipe, files = prepare(method, int(count), kind)
    size, floor = sum(file.stat().st_size for file in files), [sys.executable, HERE / "merge_floor.py"]
    reader, writer = [*floor, *files], [*floor, "--write", WORK / "out" / "file", *files]
    if kind == "cold":
        reading, ours = medians([reader, command], runs, lambda: evict(files))
        against = (
            f"{ours.disk_bytes / size:.2f} bytes from disk for each byte of input; reading {reading.seconds:.2f} s"
        )
        if size < 0.6 * MEMORY:  # else there is no warm time
            [warm] = medians([command], runs)
            against += (
                f", warm {warm.seconds:.2f} s: {ours.seconds / max(reading.seconds, warm.seconds):.2f}x the longer"
            )
    elif int(count) >= 32:
        timed(reader)  # warms the page cache
        reading, least, ours = medians([reader, writer, command], runs)
        against = f"{ours.seconds / least.seconds:.2f}x the bare reader ({least.seconds:.2f} s;"
        against += f" {reading.seconds:.2f} s if it writes nothing)"
    else:
        timed(reader)
        ours, against = timed(command), ""
    line = f"{case:20} {size / 1e9:5.1f} GB  graft {ours.seconds:6.2f} s ({ours.cpu_seconds:5.1f} s of CPU)"
    line += f" {ours.mebibytes:4.0f} MiB  {against}"
    if not alone and not kind:
        limit = None if method in TIMED_IN_FULL else ENOUGH * ours.seconds
        theirs = timed([MERGEKIT, recipe, WORK / "out", "--no-write-model-card"], limit)
        over = "" if theirs.finished else "over "
        line += f"  mergekit {over}{theirs.seconds:.1f} s {over}{theirs.mebibytes:.0f} MiB"
        line += f"  {over}{theirs.seconds / ours.seconds:.1f}x as fast"
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="METHOD:MODELS[:cold|:nemo]")
    parser.add_argument("--alone", action="store_true", help="run graft without mergekit")
    parser.add_argument("--runs", type=int, default=3, metavar="N")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    if not arguments.alone:
        timed([MERGEKIT, "--help"])  # brings its libraries into the page cache
    print(f"{len(os.sched_getaffinity(0))} cores, {MEMORY / 1e9:.1f} GB of memory, load {os.getloadavg()[0]:.1f}")
    for case in arguments.cases:
        print(measure(case, arguments.alone, arguments.runs), flush=True)
    shutil.rmtree(WORK / "out")


if __name__ == "__main__":
    main()
