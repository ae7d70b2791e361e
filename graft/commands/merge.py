"""`graft merge`: merges models by a mergekit config, and writes a model folder."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graft.core.errors import Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import read_record
from graft.core.progress import note, warn
from graft.core.sizes import format_size
from graft.core.storage import Json, Location, locate, require_room
from graft.merge.config import SAFE_KEYS, MergeConfig
from graft.models.output import ModelOutput
from graft.models.writing.completion import is_complete, mark_complete

if TYPE_CHECKING:
    from graft.merge.plan import MergePlan

__all__ = ["MergeConfig", "check", "dry_run", "merge", "merge_all", "output"]

_RESULT_KEYS = ("model", "report", "files", "skipped", "distances")  # those that a dry run lacks
_NOT_FOLDERS = {
    ".gguf": "Then `graft export FOLDER FILE.gguf --format gguf` converts it.",
    ".safetensors": "Then `graft reshard FOLDER FILE.safetensors` makes one file of it.",
}


def check(config: MergeConfig, stand_ins: Mapping[str, str] | None = None) -> None:
    """Checks everything that headers, configs and tokenizers can tell. Writes nothing.

    Args:
        config: The merge's settings.
        stand_ins: Maps references to models that are not written yet, such as `@trained`, to models of the same shape.

    Raises:
        InputError: With every problem that was found.
    """
    checked_plan(config, stand_ins or {})


def output(config: MergeConfig, out: Location) -> ModelOutput:
    """Returns the merge's output folder, without reading or writing it."""
    return ModelOutput(out, "merge", config, SAFE_KEYS)


def dry_run(config: MergeConfig, out: Location) -> Json:
    """Checks the merge and its output folder, and estimates the work. Writes nothing.

    Returns:
        `method`, `inputs`, `tokenizers`, the counts `tensors`, `parameters` and `passes`, and the sizes `input_bytes`,
        `bytes_to_read`, `output_bytes`, `free_bytes` and `memory_bytes`.

    Raises:
        InputError: With every problem that was found.
    """
    from graft.merge.resume import check_finished_merge

    folder = output(config, out)
    if is_complete(folder.path):
        folder.check()
        check_finished_merge(config, folder)
        return {key: value for key, value in (folder.result or {}).items() if key not in _RESULT_KEYS}
    return _prepare(config, folder)[1]


def merge(config: MergeConfig, out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    """Merges models into a model folder. The same call resumes a stopped merge, and does not repeat a finished one.

    Args:
        config: The merge's settings.
        out: A new or empty folder, on a disk or in a bucket, or one that this merge has started.
        hosts: Where the work runs. By default it runs in this process.

    Returns:
        The keys of `dry_run`, and `model` (the folder), `report` (its report.html), `files`, `skipped` (the damaged
        tensors that were left out) and `distances` (each input's distance from the rest). With `config.check`,
        `check` holds the scores of the result and of the first input, `far_worse`, and the `reasons` for that.

    Raises:
        InputError: The settings, the models or the folder cannot be used.
        JobError: The work failed, as on a full disk. Call it again to resume.
    """
    from graft.merge.resume import check_finished_merge

    folder = output(config, out)
    if is_complete(folder.path):
        folder.check()
        check_finished_merge(config, folder)
    else:
        _write(config, folder, hosts)
    # Not the recorded paths: the folder may have been renamed since.
    result = (folder.result or {}) | {"model": str(folder.path), "report": str(folder.path / "report.html")}
    if config.check:
        from graft.commands.merge_check import compare

        result["check"] = compare(config.check, config.first_model(), result["model"], config.memory, hosts)
    return result


def merge_all(
    configs: Sequence[MergeConfig], out: Location, intermediates: Location | None, hosts: Hosts, dry: bool = False
) -> Json:
    """Checks all the merges of one file, and then runs them in order.

    Args:
        configs: The merges, each after those that it reads by name.
        out: The folder of the merge that has no name. If all have names, it holds their folders.
        intermediates: Holds a folder for each named merge. By default it is `OUT-intermediates`.
        hosts: Where the work runs.
        dry: Stops after the checks.

    Returns:
        The result of the merge that has no name, and under `merges` the others' by name.

    Raises:
        InputError, JobError: As `merge` does.
    """
    from graft.merge.config_files import default_intermediates, earlier_merges, with_folders
    from graft.merge.plan import check_before_earlier_merges

    final = locate(out)
    home = locate(intermediates or (final if configs[-1].name else default_intermediates(final)))
    folders = {config.name: str(home / config.name) for config in configs if config.name}
    results: Json = {}
    with Problems() as problems:
        for config in configs:
            with problems.checking(config.name or "the final merge"):
                folder = output(with_folders(config, folders), folders.get(config.name or "", final))
                if earlier_merges(config, folders) or "result" in read_record(folder.path):
                    folder.check()
                    if not folder.result:
                        check_before_earlier_merges(config, configs)
                else:
                    results[config.name or ""] = dry_run(config, folder.path)
    if not dry:
        for config in configs:
            name = config.name or ""
            note(f"Merge: {name or 'the final one'}")
            results[name] = merge(with_folders(config, folders), folders.get(name, final), hosts)
    return results.pop("", {}) | {"merges": results}


def _write(config: MergeConfig, folder: ModelOutput, hosts: Hosts) -> None:
    from graft.merge.job import run_merge

    plan, estimate = _prepare(config, folder)
    if not folder.record:
        require_room(folder.path, estimate["output_bytes"])
    with folder.claim():
        if not is_complete(folder.path):
            folder.reopen()
            models = "1 model" if plan.inputs.num_merged == 1 else f"{plan.inputs.num_merged} models"
            note(f"Merging {models} ({format_size(estimate['input_bytes'])}) by {config.merge_method}, on the CPU.")
            mark_complete(folder, run_merge(config, plan, estimate, folder, hosts))


def _prepare(config: MergeConfig, folder: ModelOutput) -> tuple["MergePlan", Json]:
    """Checks the folder and the merge, and returns the plan and its estimate."""
    from graft.merge.plan import estimate_merge
    from graft.merge.resume import remembered_pins

    with Problems() as problems:
        if next_step := _NOT_FOLDERS.get(folder.path.suffix.lower()):
            cause = f"A merge writes a model folder, not a {folder.path.suffix} file."
            problems.add(cause, f"Name a folder. {next_step}")
        with problems.checking():
            folder.check()
        plan = checked_plan(config, {} if problems.errors else remembered_pins(folder))
    estimate = estimate_merge(plan, config, folder.path, config.threads or THIS_PROCESS.cores)
    if estimate["memory_bytes"] > config.memory:
        needed = format_size(estimate["memory_bytes"])
        warn(f"This merge needs about {needed} on one thread, over the {format_size(config.memory)} of `memory`.")
    return plan, estimate


def checked_plan(config: MergeConfig, pins: Mapping[str, str]) -> "MergePlan":
    """Plans the merge, and checks the files of `check`. `pins` maps a reference to the model to open for it."""
    from graft.merge.plan import plan_merge

    with Problems() as problems:
        if config.check:
            from graft.commands.merge_check import check_files

            with problems.checking("check"):
                first = config.first_model()
                check_files(config.check, pins.get(first, first))
        return plan_merge(config, pins)
