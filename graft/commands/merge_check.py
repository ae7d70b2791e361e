"""`graft merge --check`: whether a merged model is far worse than its first input, on texts and on tasks."""

from collections.abc import Sequence

from graft.commands import eval
from graft.core.hosts import Hosts
from graft.core.storage import Json
from graft.trainer.evaluation.runner import AnyOneHost
from graft.trainer.evaluation.task_files import is_task

FAR_WORSE = 1.25  # times the first input's bits per byte
CLEAR_DROP = 3  # standard errors of the difference in accuracy
LOST_LEAD = 0.5  # of the first input's lead over chance


def check_files(files: Sequence[str], first: str) -> None:
    """Checks that the first input can be scored on the files. It reads no weights."""
    eval.check(_config(files, [first]))


def compare(files: Sequence[str], first: str, merged: str, memory: int, hosts: Hosts) -> Json:
    """Scores both models. `far_worse` is the verdict, and `reasons` says why."""
    config = _config(files, [first, merged]).model_copy(update={"memory": memory})
    theirs, ours = eval.evaluate(config, AnyOneHost(hosts))["models"]
    result: Json = {"first_input": first, "text": {}, "tasks": {}}
    if ours["text"]:
        result |= {"bits_per_byte": ours["bits_per_byte"], "first_input_bits_per_byte": theirs["bits_per_byte"]}
    reasons = []
    for name, text in ours["text"].items():
        before = theirs["text"][name]["bits_per_byte"]
        result["text"][name] = text | {"first_input_bits_per_byte": before}
        if text["bits_per_byte"] > FAR_WORSE * before:
            reasons.append(f"{text['bits_per_byte']:.3f} bits per byte against {before:.3f} on {name}")
    for name, task in ours["tasks"].items():
        before, difference = theirs["tasks"][name]["accuracy"], task["difference"]
        result["tasks"][name] = task | {"first_input_accuracy": before}
        lead = before - task["chance"]  # without one, the first input has nothing to lose
        if lead > 0 and -difference["accuracy"] > max(CLEAR_DROP * difference["standard_error"], LOST_LEAD * lead):
            reasons.append(f"{task['accuracy']:.1%} right against {before:.1%} on {name}")
    return result | {"far_worse": bool(reasons), "reasons": reasons}


def _config(files: Sequence[str], models: list[str]) -> eval.EvalConfig:
    tasks = [file for file in files if is_task(file)]
    texts = [file for file in files if file not in tasks]
    return eval.EvalConfig.model_validate({"models": models, "text": texts, "tasks": tasks})
