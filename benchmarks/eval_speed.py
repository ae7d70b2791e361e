"""Scoring against lm-eval's `hf` back end at its best batch size, and generation against transformers', on the CPU.

uv run python -m benchmarks.eval_speed TASK.jsonl... [--items N] [--new-tokens N]
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

from graft.commands.eval import EvalConfig, evaluate
from graft.core.process import own_process
from graft.core.progress import quiet
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.trainer.evaluation.config import DeviceSettings
from graft.trainer.evaluation.generation import generate
from graft.trainer.evaluation.runner import Runner
from graft.trainer.evaluation.sampling import Prompt
from tests.support.outside import ORACLES, SMOL
from tests.support.tiny import SAMPLE

PROMPT_TOKENS, BATCH = 32, 8
SETTINGS = {"precision": "float32", "accelerator": "cpu"}


def harness_task(file: Path) -> dict:
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}, "test_split": "test"}
    fields = {
        "doc_to_text": "{{context}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "target_delimiter": "",
    }
    return {"task": file.name, "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]} | data | fields


def compare_tasks(arguments: argparse.Namespace, peer: dict) -> None:
    """graft's time includes reading the model, and compiling."""
    started = time.perf_counter()
    config = EvalConfig(models=arguments.model, tasks=arguments.tasks, limit=arguments.items, per_item=True, **SETTINGS)
    tasks, seconds = evaluate(config)["models"][0]["tasks"], time.perf_counter() - started
    print("lm-eval, by batch size:", ", ".join(f"{size}: {each:.1f} s" for size, each in peer["tasks"].items()))
    print(f"graft: {seconds:.1f} s, {min(peer['tasks'].values()) / seconds:.2f} times as fast")
    for name, task in tasks.items():
        gap = np.abs(np.concatenate(task["log_probs"]) - np.concatenate(peer["log_probs"][name])).max()
        accuracies = f"accuracy {task['accuracy']:.4f} against {peer['accuracy'][name]:.4f}"
        print(f"  {name}: {task['items']} items, {accuracies}, log-probabilities within {gap:.1e}")


def compare_generation(arguments: argparse.Namespace, batches: list[list[list[int]]], peer: dict) -> None:
    """Each side's best run counts, so graft's leaves out compiling. Both include reading the prompts."""
    with Runner(arguments.model, DeviceSettings(**SETTINGS)).loaded() as model:
        for prompts in batches:
            seconds = []
            for _ in range(arguments.runs):
                started = time.perf_counter()
                answers = generate(model, [Prompt(ids, arguments.new_tokens) for ids in prompts])
                seconds.append(time.perf_counter() - started)
            ours = len(prompts) * max(map(len, answers)) / min(seconds)
            theirs = {dtype: peer["generation"][f"{dtype} {len(prompts)}"] for dtype in ("float32", "bfloat16")}
            speeds = {dtype: np.size(each["answers"]) / each["seconds"] for dtype, each in theirs.items()}
            same = sum(
                own == other[: len(own)] for own, other in zip(answers, theirs["float32"]["answers"], strict=True)
            )
            print(f"{len(prompts)} at once: {ours:.1f} tokens/s, with the same tokens in {same} answers")
            for dtype, speed in speeds.items():
                print(f"  transformers in {dtype}: {speed:.1f} tokens/s; graft is {ours / speed:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--items", type=int, help="of each task; by default all")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--new-tokens", type=int, default=128, help="0 leaves generation out")
    parser.add_argument("--runs", type=int, default=3, help="of each generation")
    arguments = parser.parse_args()

    model = open_model(arguments.model)
    model.download()
    lines = (SAMPLE / "en.train.jsonl").read_text(encoding="utf-8").splitlines()
    encoded = load_tokenizer(model).encode([json.loads(line)["text"] for line in lines])
    prompts = [ids[:PROMPT_TOKENS] for ids in encoded if len(ids) > 2 * PROMPT_TOKENS][:BATCH]
    batches = [prompts[:1], prompts] if arguments.new_tokens else []
    job = vars(arguments) | {"model": str(model.folder), "tasks": list(map(harness_task, arguments.tasks))}
    command = [
        ORACLES / "bin" / "python",
        Path(__file__).with_name("eval_torch.py"),
        json.dumps(job | {"prompts": batches}),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    peer = json.loads(done.stdout.splitlines()[-1])
    with own_process(), quiet():
        if arguments.tasks:
            compare_tasks(arguments, peer)
        compare_generation(arguments, batches, peer)


if __name__ == "__main__":
    main()
