"""The commands that a stage can be, behind one shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graft.commands import eval, expand, export, merge, train
from graft.core.corpus import find_files
from graft.core.hosts import Hosts
from graft.core.output import Output
from graft.core.storage import Json, Location, write_json


@dataclass(frozen=True)
class Command:
    config: Any
    check: Callable[..., object]
    output: Callable[[Any, Location], Output]
    run: Callable[[Any, Location, Hosts], Json]


def _eval_output(config: eval.EvalConfig, out: Location) -> Output:
    settings = config.model_dump(mode="json")
    return Output(out, "eval", settings, safe=settings)


def _evaluate(config: eval.EvalConfig, out: Location, hosts: Hosts) -> Json:
    """`graft eval` keeps nothing, so its stage does. Other settings or texts are simply scored again."""
    with _eval_output(config, out).claim() as folder:
        files = [file for pattern in config.text.values() for file in find_files(pattern)]
        asked = {"settings": folder.settings, "files": [file.fs.ukey(file.path) for file in files]}
        if folder.result and folder.record.get("asked") == asked:
            return folder.result
        folder.reopen()
        scores = eval.evaluate(config, hosts)
        write_json(folder.path / "scores.json", scores)
        folder.record["asked"] = asked
        return folder.finish(scores)


def _export(config: export.ExportConfig, out: Location, hosts: Hosts) -> Json:
    """It streams through one process, so it asks for no host."""
    return export.export(config, out)


COMMANDS = {
    "expand": Command(expand.ExpandConfig, expand.check, expand.output, expand.expand),
    "train": Command(train.TrainConfig, train.check, train.output, train.train),
    "merge": Command(merge.MergeConfig, merge.check, merge.output, merge.merge),
    "eval": Command(eval.EvalConfig, eval.check, _eval_output, _evaluate),
    "export": Command(export.ExportConfig, export.check, export.output, _export),
}
