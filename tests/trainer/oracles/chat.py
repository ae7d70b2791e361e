"""transformers' masked loss of a base model on ChatML conversations, and the trained model's answer to the first."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MASKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
request = json.loads(sys.argv[1])
base, trained = (AutoModelForCausalLM.from_pretrained(request[name]) for name in ("base", "trained"))
tokenizer = AutoTokenizer.from_pretrained(request["trained"])
total = count = 0
for chat in request["chats"]:
    encoded = tokenizer.apply_chat_template(
        chat, chat_template=MASKING, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    labels = torch.where(encoded["assistant_masks"].bool(), encoded["input_ids"], -100)
    targets = int((labels[:, 1:] >= 0).sum())
    total, count = total + base(encoded["input_ids"], labels=labels).loss.item() * targets, count + targets
prompt = tokenizer.apply_chat_template(request["chats"][0][:1], add_generation_prompt=True, return_tensors="pt")
generated = trained.generate(prompt["input_ids"], max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
print(json.dumps({"loss": total / count, "generated": tokenizer.decode(generated)}))
