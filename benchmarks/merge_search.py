"""Searches the weight of SmolLM2-135M's chat vector, and times its trials: python -m benchmarks.merge_search [MODEL]

MODEL is a fine-tune of the base, such as runs/quickstart/trained/model. Without one, the vector is added to the base.
Then trials and the scoring of the written winner take turns, on the same data and with the same compiled programs.
"""

import shutil
import statistics
import sys
import time

import psutil

from benchmarks.merge import WORK
from graft.commands.search import SearchConfig, search
from graft.commands.search_goal import read_goal
from graft.commands.search_trials import Candidate, Scorer
from graft.core.config import CONFIGS
from graft.merge.search.report import describe_difference
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED_WEIGHTS = (0.31, 0.62, 0.93)


def chat_vector_search(trained):
    models = [{"model": INSTRUCT, "parameters": {"weight": {"min": 0, "max": 1.5, "start": 1, "name": "weight"}}}]
    if trained:
        models.append({"model": trained, "parameters": {"weight": 1}})
    goal = {"text": {"fi": CONFIGS / "sample/fi.valid.jsonl"}, "tasks": {"chat": CONFIGS / "sample/chat.task.jsonl"}}
    goal |= {"metrics": {"chat": "answer_bits_per_byte"}, "chat_template": True, "trials": 12}
    merge = {"merge_method": "task_arithmetic", "base_model": BASE, "models": models, "chat_template": "auto"}
    return SearchConfig.model_validate(merge | {"tokenizer": {"source": trained or BASE}, "search": goal})


def seconds_and_bytes_written(work, *arguments):
    start, before = time.perf_counter(), psutil.Process().io_counters().write_bytes
    work(*arguments)
    return time.perf_counter() - start, psutil.Process().io_counters().write_bytes - before


def main(trained=None):
    config, out = chat_vector_search(trained), WORK / "search"
    shutil.rmtree(out, ignore_errors=True)
    result = search(config, out)
    print(f"The best weight is {result['best']['values']['weight']}. On the held-out data:")
    for each in result["held_out"]:
        scores = ", ".join(f"{name} {score:.4f}" for name, score in each["scores"].items())
        print(f"  {each['model']:40} {scores}; loss {each['loss']:.4f} {describe_difference(each)}")

    goal, written = read_goal(config.search), open_decoder(open_model(result["model"]))
    scorer, suite = Scorer(config, {}, goal), goal.suite(written, "search")
    scorer(Candidate("search", "merge", {"weight": 1}))  # the first trial also checks the inputs' health
    trials, scorings = [], []
    for weight in TIMED_WEIGHTS:
        trials.append(seconds_and_bytes_written(scorer, Candidate("search", "merge", {"weight": weight})))
        scorings.append(seconds_and_bytes_written(goal.measure, written, suite, "search"))
    trial, scoring = (statistics.median(seconds for seconds, _ in each) for each in (trials, scorings))
    print(f"A trial takes {trial:.2f} s, and scoring the written model {scoring:.2f} s: {trial / scoring:.2f}x.")
    print(f"The trials wrote {sum(size for _, size in trials):,} bytes.")
    shutil.rmtree(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
