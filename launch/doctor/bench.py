"""Runs `graft doctor --bench`, and writes its report. The report names no path, URL, address or account."""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from graft.core.hosts import THIS_PROCESS
from graft.core.output import PRIVATE
from graft.core.progress import note
from graft.core.sizes import format_size
from graft.core.storage import Json, is_local, locate, remove_tree
from graft.launch.clusters import ClusterFile
from graft.launch.control.job import Job
from graft.launch.control.submit import launch
from graft.launch.environment import redact_secrets
from graft.pipeline.commands import BenchCommand

_PRIVATE_TEXT = {
    r"\b[a-z][\w+]*://[^\s'\"]+": "<url>",
    r"""(?<=['"])(~|[A-Z]:)?[/\\][^'"]+(?=['"])""": "<path>",  # in quotes, it may hold spaces
    r"(?<![\w>/])(~|\.{1,2}|[A-Z]:)?[/\\](?!dev/)[\w.][^\s'\",;)]*": "<path>",
    r"[\w.+-]+@[\w.-]+": "<account>",
    r"\b\d{1,3}(\.\d{1,3}){3}\b": "<address>",
}
_NAMING_KEYS = ("hosts", "controller", "project", "account", "context", "namespace")
_COLLECTIVES = {
    "all_gather": "All-gather",
    "reduce_scatter": "Reduce-scatter",
    "all_reduce_between": "All-reduce between slices or nodes",
}


def run_bench(cluster: ClusterFile | None, out: str | None) -> Json:
    """Measures this machine, or a cluster as a job on it. It leaves nothing in `out`."""
    if cluster is None and out is None:
        with tempfile.TemporaryDirectory() as temporary:
            return run_bench(None, temporary)
    folder = locate(out or ".") / PRIVATE / "bench"
    new_parents = [parent for parent in folder.parents if not parent.exists()] if is_local(folder) else []
    if cluster:
        note(f"The benchmark is a job in {folder}. Ctrl-C leaves it running, and `graft stop {folder}` ends it.")
        result = launch(Job(BenchCommand(), str(folder)), cluster, wait=True)
        assert result is not None
    else:
        result = BenchCommand().run(folder, THIS_PROCESS)
    remove_tree(folder)
    for parent in new_parents:
        with suppress(OSError):
            parent.rmdir()
    return result


def failures(bench: Json) -> list[str]:
    """Lists what went wrong in a benchmark."""
    checks = [f"The self-check of {name} failed: {why}" for name, why in bench["self_check"].items() if why]
    parts = {name: bench[name].get("error") for name in ("collectives", "training", "checkpoint")}
    return [f"{text.rstrip('.')}." for text in checks + [f"Measuring {n} failed: {e}" for n, e in parts.items() if e]]


def write_report(text: str) -> Path:
    """Writes the report to a new file, in the working folder if it can."""
    name = f"graft-bench-{datetime.now():%Y%m%d-%H%M%S}"
    try:
        with open(f"{name}.md", "x", encoding="utf-8") as file:
            file.write(text)
        return Path(file.name).resolve()
    except OSError:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix=name, suffix=".md", delete=False) as other:
            other.write(text)
        return Path(other.name)


def format_report(bench: Json, versions: Json, backend: str | None, storage: str) -> str:
    """Returns the figures, or the error that ended the benchmark, as Markdown. `storage` is a protocol such as `gs`."""
    rows = {
        "Versions": ", ".join(f"{name} {versions[name]}" for name in ("graft", "Python", "JAX", "Ray")),
        "Back end": backend or "none",
        "Storage": storage,
        **_rows_or_error("Benchmark", bench, _bench_rows),
    }
    cells = {name: " ".join(without_private_text(text).replace("|", "/").split()) for name, text in rows.items()}
    lines = [f"| {name} | {cell} |" for name, cell in cells.items()]
    return "\n".join(["### graft doctor --bench", "", "| Item | Result |", "| --- | --- |", *lines, ""])


def without_private_text(text: str) -> str:
    """Hides what an error message or a flag may tell about the user."""
    text = redact_secrets(text)
    for pattern, mark in _PRIVATE_TEXT.items():
        text = re.sub(pattern, mark, text)
    return text


def without_cluster_names(text: str, settings: Json) -> str:
    """Hides the hosts and accounts that a cluster file names, which look like any other words."""
    values = json.dumps([settings[key] for key in _NAMING_KEYS if settings.get(key)])
    for name in sorted(set(re.findall(r"[A-Za-z][\w.-]*", values)) - {"ssh", "address"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.<-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


def _rows_or_error(name: str, figures: Json, rows_of: Callable[[Json], dict[str, str]]) -> dict[str, str]:
    return {name: f"FAILED: {figures['error']}"} if "error" in figures else rows_of(figures)


def _bench_rows(bench: Json) -> dict[str, str]:
    groups = f", in {bench['islands']} slices or nodes" if bench["islands"] > 1 else ""
    checks = {f"Self-check of {n}": f"FAILED: {why}" if why else "passed" for n, why in bench["self_check"].items()}
    if not any("attention" in name for name in checks):
        checks["Self-check of attention"] = "not needed: these devices use the plain kernel"
    return {
        "Devices": bench["devices"] + groups,
        **bench["flags"],
        **checks,
        **_rows_or_error("Collectives", bench["collectives"], _collective_rows),
        **_rows_or_error("Training", bench["training"], _training_rows),
        **_rows_or_error("Checkpoint", bench["checkpoint"], _checkpoint_rows),
        "Duration": f"{bench['seconds']:.0f} s",
    }


def _collective_rows(figures: Json) -> dict[str, str]:
    rows = {_COLLECTIVES[name]: f"{format_size(speed)}/s sent by each device" for name, speed in figures.items()}
    return rows or {"Collectives": "none on one device"}


def _training_rows(figures: Json) -> dict[str, str]:
    model = f"a Llama of {figures['parameters'] / 1e6:,.0f}M parameters"
    if figures["scaled_down"]:
        model += ", scaled down: the 1B model would not fit the time or the memory"
    teraflops = figures["matmul_flops"] / 1e12
    matmul = f"{figures['share_of_matmul_flops']:.0%} of the {teraflops:.3g} TFLOP/s measured for a matrix product"
    mfu = "no peak is known for this device" if figures["mfu"] is None else f"{figures['mfu']:.1%}"
    return {
        "Model": model,
        "Step": f"{figures['batch_size']} x {figures['sequence_length']} tokens, {figures['plan']}",
        "Speed": f"{figures['tokens_per_second']:,.0f} tokens/s, after {figures['compile_seconds']:.0f} s of compiling",
        "MFU": f"{mfu} ({matmul})",
    }


def _checkpoint_rows(figures: Json) -> dict[str, str]:
    size = figures["bytes"]
    return {
        name.title(): f"{format_size(size)} in {seconds:.1f} s, {format_size(size / seconds)}/s"
        for name, seconds in (("save", figures["save_seconds"]), ("restore", figures["restore_seconds"]))
    }
