"""The peer for eval_speed.py. Runs in the oracle environment, and prints its seconds and results."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

job = json.loads(sys.argv[1])
found = {"tasks": {}, "generation": {}}

if job["tasks"]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, manager = HFLM(job["model"], dtype="float32", device="cpu"), TaskManager(include_defaults=False)
    tasks = list(manager.load(job["tasks"])["tasks"].values())  # reading the data and the model is not timed
    for size in job["batch_sizes"]:
        model.batch_size_per_gpu = size
        started = time.perf_counter()
        results = simple_evaluate(model, tasks=tasks, task_manager=manager, limit=job["items"])
        found["tasks"][size] = time.perf_counter() - started
    found["accuracy"] = {name: metrics["acc,none"] for name, metrics in results["results"].items()}
    found["log_probs"] = {
        name: [[log_prob for log_prob, _ in sample["filtered_resps"]] for sample in samples]
        for name, samples in results["samples"].items()
    }

for dtype in ("float32", "bfloat16") if job["prompts"] else ():
    decoder = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    for prompts in map(torch.tensor, job["prompts"]):
        seconds = []
        for _ in range(job["runs"]):
            started = time.perf_counter()
            ids = decoder.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=job["new_tokens"])
            seconds.append(time.perf_counter() - started)
        result = {"seconds": min(seconds), "answers": ids[:, prompts.shape[1] :].tolist()}
        found["generation"][f"{dtype} {len(prompts)}"] = result
print(json.dumps(found))
