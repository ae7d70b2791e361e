"""`graft merge`: merges models by a mergekit recipe, and writes a model folder."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graft.core.errors import Problems
from graft.core.hosts import THIS_PROCESS, Hosts
from graft.core.output import Output, read_record
from graft.core.progress import note, warn
from graft.core.sizes import format_size
from graft.core.storage import Json, Location, locate, require_room
from graft.merge.config import SAFE_KEYS, MergeConfig

if TYPE_CHECKING:
    from graft.merge.plan import MergePlan

__all__ = ["MergeConfig", "check", "dry_run", "merge", "merge_all", "output"]

FAR_WORSE = 1.25  # times the first input's bits per byte
_NOT_FOLDERS = {
    ".gguf": "Then `graft export FOLDER FILE.gguf --format gguf` converts it.",
    ".safetensors": "Then `graft reshard FOLDER FILE.safetensors` makes one file of it.",
}


def check(config: MergeConfig, stand_ins: Mapping[str, str] | None = None) -> None:
    """`stand_ins` maps references such as `@trained`, to models not yet written, to models of the same shape."""
    _preflight(config, stand_ins or {})


def output(config: MergeConfig, out: Location) -> Output:
    return Output(out, "merge", config.model_dump(mode="json"), SAFE_KEYS)


def dry_run(config: MergeConfig, out: Location) -> Json:
    """What the merge would read, hold and write."""
    return _prepare(config, output(config, out))[1]


def merge(config: MergeConfig, out: Location, hosts: Hosts = THIS_PROCESS) -> Json:
    from graft.merge.job import is_finished
    from graft.merge.pins import check_pins

    folder = output(config, out)
    if is_finished(read_record(folder.path), folder.path):
        folder.check()
        check_pins(folder)
    else:
        _write(config, folder, hosts)
    # Not the recorded paths: the folder may have been renamed since.
    result = (folder.result or {}) | {"model": str(folder.path), "report": str(folder.path / "report.html")}
    return result | {"check": _score(config, result["model"], hosts)} if config.check else result


def merge_all(
    configs: Sequence[MergeConfig], out: Location, intermediates: Location | None, hosts: Hosts, dry: bool = False
) -> Json:
    """A file's merges, in their order. The one with no name goes to `out`, and the others to folders by name."""
    from graft.merge.config_files import (
        check_before_earlier_merges,
        default_intermediates,
        earlier_merges,
        with_folders,
    )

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
    for config in () if dry else configs:
        note(f"Merge: {config.name or 'the final one'}")
        results[config.name or ""] = merge(with_folders(config, folders), folders.get(config.name or "", final), hosts)
    return results.pop("", {}) | {"merges": results}


def _write(config: MergeConfig, folder: Output, hosts: Hosts) -> None:
    from graft.merge.job import is_finished, run_merge

    blueprint, facts = _prepare(config, folder)
    if not folder.record:
        require_room(folder.path, facts["output_bytes"])
    with folder.claim():
        if not is_finished(folder.record, folder.path):
            folder.reopen()
            count, size = blueprint.donors.num_merged, format_size(facts["input_bytes"])
            note(f"Merging {count} model{'s' * (count > 1)} ({size}) by {config.merge_method}, on the CPU.")
            folder.finish(run_merge(config, blueprint, facts, folder, hosts))


def _prepare(config: MergeConfig, folder: Output) -> tuple["MergePlan", Json]:
    from graft.merge.estimate import estimate
    from graft.merge.pins import remembered_pins

    with Problems() as problems:
        if mend := _NOT_FOLDERS.get(folder.path.suffix.lower()):
            problems.add(f"A merge writes a model folder, not a {folder.path.suffix} file.", f"Name a folder. {mend}")
        with problems.checking():
            folder.check()
        blueprint = _preflight(config, {} if problems.errors else remembered_pins(folder))
    facts = estimate(blueprint, config, folder.path, config.threads or THIS_PROCESS.cores)
    if facts["memory_bytes"] > config.memory:
        needed = format_size(facts["memory_bytes"])
        warn(f"This merge needs about {needed} on one thread, over the {format_size(config.memory)} of `memory`.")
    return blueprint, facts


def _preflight(config: MergeConfig, pins: Mapping[str, str]) -> "MergePlan":
    from graft.merge.plan import preflight

    with Problems() as problems:
        if config.check:
            from graft.commands import eval

            with problems.checking("check"):
                first = config.first_model()
                eval.check(eval.EvalConfig(models=[pins.get(first, first)], text={"check": config.check}))
        return preflight(config, pins)


def _score(config: MergeConfig, model: str, hosts: Hosts) -> Json:
    from graft.commands.eval import EvalConfig, evaluate

    first = config.first_model()
    scores = evaluate(EvalConfig(models=[model, first], text={"check": str(config.check)}), hosts)["models"]
    ours, theirs = (each["text"]["check"]["bits_per_byte"] for each in scores)
    if far_worse := not ours <= FAR_WORSE * theirs:
        warn(f"The result is far worse than {first} on {config.check}: {ours:.3f} bits per byte against {theirs:.3f}.")
    return {"bits_per_byte": ours, "first_input": first, "first_input_bits_per_byte": theirs, "far_worse": far_worse}
