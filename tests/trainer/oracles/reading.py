"""How transformers reads each model folder: logits and nats for some ids, and a greedy answer to a chat prompt."""

import json
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

answers = []
for case in json.loads(sys.argv[1]):
    is_wrapper = hasattr(AutoConfig.from_pretrained(case["model"]), "vision_config")
    loader = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    model, loading = loader.from_pretrained(case["model"], dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    answer = {}
    if "ids" in case:
        with torch.no_grad():
            logits = model(torch.tensor([case["ids"]])).logits[0]
        np.save(case["logits"], logits.numpy())
    if "prompt" in case:
        tokenizer = AutoTokenizer.from_pretrained(case["model"])
        turn = [{"role": "user", "content": case["prompt"]}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = {"text": tokenizer.decode(ids[:-1]), "last": tokenizer.decode(ids[-1:])}
    answers.append(answer)
print(json.dumps(answers))
