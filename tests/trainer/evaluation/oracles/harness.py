"""lm-evaluation-harness's `hf` back end, and plain transformers, on the cases in a JSON file."""

import json
import sys
from pathlib import Path

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import GenerationConfig

cases = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
manager, found = TaskManager(include_path=cases["folder"], include_defaults=False), {}
for name, run in cases["runs"].items():
    model = HFLM(run["model"], dtype="float32", device="cpu", batch_size=16)
    results = lm_eval.simple_evaluate(model, tasks=run["tasks"], task_manager=manager, **run["options"])
    responses = {task: [each["filtered_resps"] for each in samples] for task, samples in results["samples"].items()}
    found[name] = {"metrics": results["results"], "responses": responses, "spanned": []}

    for text, start in run.get("spanned", []):  # the log-probability of a text's tokens, from one of them on
        ids = torch.tensor(model.tokenizer.encode(text))
        with torch.no_grad():
            log_probs = model.model(ids[None, :-1]).logits[0].log_softmax(-1)
        found[name]["spanned"].append(log_probs[range(start - 1, len(ids) - 1), ids[start:]].sum().item())

found["probs"] = []
for settings in cases["sampling"]:
    config = GenerationConfig(do_sample=True, **settings)
    ids = torch.tensor([cases["sampled_text"]])
    output = model.model.generate(
        ids, config, max_new_tokens=1, output_scores=True, output_logits=True, return_dict_in_generate=True
    )
    found["probs"].append([output.logits[0][0].tolist(), output.scores[0][0].softmax(-1).tolist()])
print(json.dumps(found))
