"""Writes the report of a job: when a recipe or a training run ends, and for `graft report` at any time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from upath import UPath

from graft.core.errors import GraftError, InputError
from graft.core.output import ALL_KEYS, PRIVATE, read_record, writable
from graft.core.privacy import allowed_mode, restrict
from graft.core.progress import warn
from graft.core.storage import Json, Location, is_file, is_folder, locate, read_small_file, write_whole
from graft.core.time_account import TimeAccount, current_account
from graft.models.output import ModelOutput
from graft.pipeline.recipes import Recipe
from graft.pipeline.recipes.folder import REPORT, RunFolder
from graft.pipeline.report.curves import training_section
from graft.pipeline.report.page import SIGNATURE, Page, recipe_page
from graft.pipeline.report.runs import main_run, read_runs, with_ancestors
from graft.pipeline.report.stored import read_recipe
from graft.pipeline.report.summary import verdict


def write_report(folder: RunFolder, run: Json) -> UPath:
    """Writes the page for a recipe that has just finished with the result `run`, and returns its path."""
    commands = {name: stage.command for name, stage in folder.recipe.stages.items()}
    page = replace(recipe_page(folder, commands, run, reads_inputs=True), account=current_account())
    inputs = _recipe_inputs(folder)
    _write_or_warn(folder.path / REPORT, page, inputs)
    restrict(folder.output.private, allowed_mode(inputs, folder.path))  # the records and the log quote the inputs too
    return folder.path / REPORT


def with_train_report(out: Location, train: Callable[[], Json]) -> Json:
    """Calls `train`, and adds `report` to its result: the page, or None. A run that was finished is left as it is."""
    folder = locate(out)
    earlier = read_record(folder).get("finish_id")
    result = train()
    if read_record(folder).get("finish_id") != earlier:
        page = replace(_train_page(folder, []), account=current_account())
        _write_or_warn(folder / REPORT, page, _records([folder]))
    return result | {"report": str(folder / REPORT) if is_file(folder / REPORT) else None}


def report(
    location: Location,
    out: Location | None = None,
    others: Sequence[Location] = (),
    state: str | None = None,
    account: TimeAccount | None = None,
) -> Json:
    """Writes the report of a recipe or a training run as it stands. It reads only the job's folder.

    Args:
        location: The job's folder.
        out: The file to write. By default that is report.html in the folder.
        others: More training runs, to draw on the charts of this one.
        state: What `graft status` says of the job.
        account: How the job has spent its time.

    Returns:
        `report` (the file), and `verdict`, which is None while no model has been compared with another.

    Raises:
        InputError: The folder holds another kind of job, or the file exists and is not a report.
    """
    folder, other_runs = locate(location), list(map(locate, others))
    command = _command(folder, ("train",) if others else ("train", "run"))
    for other in other_runs:
        _command(other, ("train",))
    path = folder / REPORT if out is None else writable(locate(out))
    if command == "train":
        page, inputs = _train_page(folder, other_runs), _records([folder, *other_runs])
    else:
        page, inputs = _stored_recipe_page(folder)
    if page.state and state not in (None, "finished", "unknown"):
        page = replace(page, state=state)
    _write(path, replace(page, account=account), inputs)
    return {"report": str(path), "verdict": page.verdict}


def _command(folder: UPath, allowed: Sequence[str]) -> str:
    command = read_record(folder).get("command")
    if command in allowed:
        return str(command)
    if command is None:
        raise InputError(f"No job has started in {folder}.", "Name the folder that a job writes to, once it has begun.")
    fix = f"Name the folder of {' or '.join(f'`graft {each}`' for each in allowed)}."
    if command in ("merge", "search"):
        fix = f"A {command} writes its own report when it ends: {folder / REPORT}"
    raise InputError(f"{folder} is the output of `graft {command}`.", fix)


def _train_page(folder: UPath, others: Sequence[UPath]) -> Page:
    own = read_runs(folder, folder.name)
    related = with_ancestors(own)
    drawn = {run.folder for run in related}
    more = [run for other in others for run in read_runs(other, other.name) if run.folder not in drawn]
    section = training_section("", related, main_run(own), {}, more)
    is_finished = "result" in read_record(folder)
    return Page(folder.name, None if is_finished else "unfinished", section["verdict"], trainings=[section])


def _stored_recipe_page(path: UPath) -> tuple[Page, list[str]]:
    folder, commands, stages = read_recipe(path)
    finished = Recipe(folder.recipe.name, {name: folder.recipe.stages[name] for name in stages})
    models = [stages[name]["result"]["model"] for name, stage in finished.stages.items() if stage.writes_model]
    run = {"stages": stages, "model": None, "verdict": verdict(finished, stages, folder.metrics)}
    if stages.keys() == commands.keys():
        run["model"] = models[-1] if models else None
    elif run["verdict"] and run["verdict"]["beats_base"] is None:
        run["verdict"] = None  # an eval stage may be yet to come
    return recipe_page(folder, commands, run, reads_inputs=False), _recipe_inputs(folder)


def _recipe_inputs(folder: RunFolder) -> list[str]:
    files = []
    for stage in folder.recipe.stages.values():
        output = ModelOutput(folder.out(stage), folder.record(stage).get("command", stage.command), safe=ALL_KEYS)
        output.check()
        files += output.input_files()
    return files


def _records(runs: Sequence[UPath]) -> list[str]:
    """A run's records are as private as its inputs."""
    return [str(run / PRIVATE / "job.json") for run in runs]


def _write(path: UPath, page: Page, inputs: Sequence[str]) -> None:
    """Writes the page, and makes it as private as the `inputs`, which it quotes."""
    if is_folder(path) or (is_file(path) and not _is_report(path)):
        raise InputError(f"{path} exists, and is not a report of graft's.", "Move it, or name another file with --out.")
    write_whole(path, page.render().encode(errors="replace"))
    restrict(path, allowed_mode(inputs, path.parent))


def _write_or_warn(path: UPath, page: Page, inputs: Sequence[str]) -> None:
    """The job has done its work, so a report that cannot be written does not fail it."""
    try:
        _write(path, page, inputs)
    except (GraftError, OSError) as error:
        warn(f"The report was not written. {getattr(error, 'cause', error)} `graft report` tries again.")


def _is_report(path: UPath) -> bool:
    is_small = path.stat().st_size < 100_000_000
    return is_small and SIGNATURE.search(read_small_file(path)[-200:]) is not None
