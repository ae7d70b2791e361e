"""`graft search`: finds the numbers of a merge that score best, and writes only the winner."""

import math
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np
from upath import UPath

from graft.commands import merge
from graft.commands.search_config import SearchConfig, read_search
from graft.core.config import map_refs
from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import read_record
from graft.core.progress import filtered, note, progress, spending, warn
from graft.core.storage import Json, Location, is_file, require_room, write_whole
from graft.core.yaml_files import dump_yaml
from graft.merge.config import SAFE_KEYS
from graft.merge.search.ranges import check_ranges
from graft.models.card import public_names
from graft.models.output import ModelOutput
from graft.models.writing import completion

if TYPE_CHECKING:
    from graft.commands.search_goal import Goal
    from graft.commands.search_trials import Journal
    from graft.merge.plan import MergePlan

__all__ = ["SearchConfig", "check", "dry_run", "output", "read_search", "search"]

BEST, MODEL, REPORT = "best.yaml", "model", "report.html"
_SAFE_KEYS = (*SAFE_KEYS, "search.accelerator", "search.memory")


def check(config: SearchConfig, stand_ins: Mapping[str, str] | None = None) -> None:
    """Checks the merge, its ranges and its goal. It reads no weights, and takes the arguments of `merge.check`."""
    _check(config, stand_ins or {})


def output(config: SearchConfig, out: Location) -> ModelOutput:
    """Returns the search's output folder, without reading or writing it."""
    return ModelOutput(out, "search", config, _SAFE_KEYS)


def is_complete(out: UPath) -> bool:
    """Tells whether the search in `out` has finished, and its winner is still there."""
    return "result" in read_record(out) and is_file(out / BEST) and completion.is_complete(out / MODEL)


def dry_run(config: SearchConfig, out: Location) -> Json:
    """Checks the search and its output folder. Writes nothing.

    Returns:
        `numbers` (the `min`, `max` and `start` of each, by name), `trials`, and `merge`, the winner's `merge.dry_run`.
        It is None once the search has finished.

    Raises:
        InputError: With every problem that was found.
    """
    from graft.merge.plan import estimate_merge

    folder, estimate = output(config, out), None
    if not _is_finished(folder):
        estimate = estimate_merge(
            _prepare(config, folder)[0], config, folder.path, config.threads or THIS_PROCESS.cores
        )
    numbers = {name: {"min": each.min, "max": each.max, "start": each.first} for name, each in config.numbers.items()}
    return {"numbers": numbers, "trials": config.search.trials, "merge": estimate}


def search(config: SearchConfig, out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    """Scores merges that are never written, and writes the best. The same call resumes a stopped search.

    Args:
        config: A merge with ranges in it, and the goal. `read_search` reads one from a file.
        out: A new or empty folder, or one that this search has started. It gets best.yaml, model/ and report.html.
        hosts: Where the work runs, one trial to a host. By default that is this process.

    Returns:
        `model`, `config` (best.yaml), `report`, `metrics` (of each text and task), `trials`, and the `best` of them. A
        trial has its number `trial`, `values`, `loss` and `scores`, or no loss and an `error`. `held_out` lists the
        winner, the first trial, the plain mean and each input, with `model`, `kind`, `loss`, `scores`, and the loss's
        `difference` from the winner's with its `standard_error`. With `config.check`, `check` is as for a merge.

    Raises:
        InputError: The settings, the models, the data or the folder cannot be used.
        JobError: The work failed, as on a full disk. Call it again to resume.
    """
    folder = output(config, out)
    if not _is_finished(folder):
        plan, goal = _prepare(config, folder)
        if not read_record(folder.path / MODEL):
            require_room(folder.path, sum(tensor.output.nbytes for tensor in plan.tensors))
        with folder.claim():
            folder.reopen()
            folder.finish(_run(config, plan, goal, folder, hosts))
    result = dict(folder.result or {})
    if config.check:
        result["check"] = _write_winner(config, result["best"], folder, hosts)["check"]
    return result


def _is_finished(folder: ModelOutput) -> bool:
    """Also refuses a folder of other work, and inputs that have changed since any was done."""
    from graft.commands.search_trials import read_results

    folder.check()
    if read_results(folder):
        folder.check_inputs()
    return is_complete(folder.path)


def _prepare(config: SearchConfig, folder: ModelOutput) -> tuple["MergePlan", "Goal"]:
    from graft.merge.resume import remembered_pins

    return _check(config, remembered_pins(folder))


def _check(config: SearchConfig, pins: Mapping[str, str]) -> tuple["MergePlan", "Goal"]:
    from graft.commands.search_goal import read_goal
    from graft.merge.model import merged_model
    from graft.models.decoder import open_decoder

    with Problems() as problems:
        with problems.checking("search"):
            goal = read_goal(config.search)
        check_ranges(config, config.search.ranges)
        first = config.merge_at()
        plan = merge.checked_plan(first, pins)
        with problems.checking():
            _check_effect(config, plan)
        decoder = open_decoder(merged_model("The merge", first, plan))
    goal.suite(decoder, "search")
    goal.suite(decoder, "held_out")
    return plan, goal


def _check_effect(config: SearchConfig, plan: "MergePlan") -> None:
    """Refuses a search whose trials would all score one model."""
    far_ends = {name: each.min if each.first == each.max else each.max for name, each in config.numbers.items()}
    try:
        with filtered(lambda event: False):  # the first plan has said it all
            other = plan.with_parameters_of(config.merge_at(far_ends))
    except InputError:  # only that trial would fail
        return
    methods = {(a.method, b.method) for a, b in zip(plan.tensors, other.tensors, strict=True)}
    if all(np.array_equal(value, getattr(b, name)) for a, b in methods for name, value in vars(a).items()):
        raise InputError(
            f"No tensor depends on the searched numbers, such as `{next(iter(far_ends))}`.",
            "Move the range. A model's own value overrides a shared one, and most methods give the base no weight.",
        )


def _run(config: SearchConfig, plan: "MergePlan", goal: "Goal", folder: ModelOutput, hosts: Hosts) -> Json:
    from graft.commands.search_trials import Journal, Scorer
    from graft.merge.report import REPEATING_KEYS
    from graft.merge.resume import remembered_pins
    from graft.merge.search.report import report_page

    inputs = plan.inputs
    folder.replace("pins", {name: inputs.models[i].pinned for name, i in inputs.index.items()})
    with closing(Scorer(config, remembered_pins(folder), goal)) as scorer, spending("eval"):
        journal = Journal(folder, scorer, hosts)
        if journal.results:
            note(f"Resuming: {len(journal.results):,} models are scored.")
        trials = _try(config, journal)
        best = min((trial for trial in trials if trial["loss"] is not None), key=lambda trial: trial["loss"])
        held_out = _compare(best, trials[0], inputs.names[: inputs.num_merged], goal, journal)

    settings = config.merge_at(best["values"]).model_dump(mode="json", include=REPEATING_KEYS, exclude_unset=True)
    write_whole(folder.path / BEST, dump_yaml({"merge_method": config.merge_method} | settings).encode())
    _write_winner(config.model_copy(update={"check": None}), best, folder, hosts)
    result: Json = {
        key: str(folder.path / name) for key, name in (("model", MODEL), ("config", BEST), ("report", REPORT))
    }
    result["metrics"] = {name: config.search.metric(name) for name in best["scores"]}
    result |= {"best": best, "trials": trials, "held_out": held_out}
    names = dict(zip(inputs.names, public_names(inputs.models), strict=True))
    write_whole(folder.path / REPORT, report_page(config.merge_method, result, names).encode(errors="replace"))
    return result


def _try(config: SearchConfig, journal: "Journal") -> list[Json]:
    """Runs the trials. One that gives a broken model counts as the worst, but the first must work."""
    from graft.commands.search_trials import Candidate
    from graft.merge.search.optimizer import rounds

    trials: list[Json] = []
    optimizer, budget = rounds(config.numbers, config.seed, config.search.population), config.search.trials
    proposed = next(optimizer)
    with progress("search", budget, "trials") as bar, suppress(StopIteration):
        while candidates := [Candidate("search", "merge", values) for values in proposed[: budget - len(trials)]]:
            for _ in journal.score(candidates):
                if not trials and "error" in (first := journal.results.get(candidates[0].key, {})):
                    raise InputError(first["error"], first["fix"])
                lowest = min(each.get("loss", math.inf) for each in journal.results.values())
                bar.advance(1, f"lowest loss {lowest:.4f}")
            for candidate in candidates:
                found = {key: value for key, value in journal.results[candidate.key].items() if key != "fix"}
                trials.append({"trial": len(trials) + 1, "values": candidate.values, "loss": None} | found)
            bar.advance(len(trials) - bar.done)
            losses = [journal.results[candidate.key].get("loss", math.inf) for candidate in candidates]
            proposed = optimizer.send(losses) if len(trials) < budget else []
    if failed := [trial for trial in trials if "error" in trial]:
        warn(f"{len(failed)} of {len(trials)} trials gave no model. Trial {failed[0]['trial']}: {failed[0]['error']}")
    return trials


def _compare(best: Json, first: Json, inputs: list[str], goal: "Goal", journal: "Journal") -> list[Json]:
    """Scores the winner and its rivals on the held-out data."""
    from graft.commands.search_trials import Candidate

    rivals = [
        ("the winner", "best", Candidate("held_out", "merge", best["values"])),
        ("the first trial", "start", Candidate("held_out", "merge", first["values"])),
        ("the plain mean", "mean", Candidate("held_out", "mean")),
        *((name, "input", Candidate("held_out", "input", input=i)) for i, name in enumerate(inputs)),
    ]
    with progress("held-out data", len(rivals), "models") as bar:
        for _ in journal.score([candidate for *_, candidate in rivals]):
            bar.advance()
        bar.advance(bar.total - bar.done)
    winner, entries = journal.results[rivals[0][2].key], []
    if "error" in winner:
        raise InputError(winner["error"], winner["fix"])
    for name, kind, candidate in rivals:
        if "error" in (found := journal.results[candidate.key]):
            warn(f"The winner is not compared with {name}. {found['error']}")
            continue
        difference, error = found["loss"] - winner["loss"], goal.standard_error(found["ratios"], winner["ratios"])
        entries.append({"model": name, "kind": kind, "loss": found["loss"], "scores": found["scores"]})
        entries[-1] |= {"difference": difference, "standard_error": error}
    if better := [each["model"] for each in entries if each["difference"] < -2 * (each["standard_error"] or 0)]:
        warn(f"On the held-out data, the winner is worse than {', '.join(better)}. Widen the ranges, or add data.")
    return entries


def _write_winner(config: SearchConfig, best: Json, folder: ModelOutput, hosts: Hosts) -> Json:
    """Merges the very versions of any Hub models that were scored."""
    from graft.merge.resume import remembered_pins

    pins = remembered_pins(folder)
    winner = map_refs(config.merge_at(best["values"]), "model", lambda reference: pins.get(reference, reference))
    return merge.merge(winner, folder.path / MODEL, hosts)
