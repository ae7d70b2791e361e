"""Small tasks, and a tiny model with a chat template."""

import json

from tests.support.tiny import read_json, tiny_model, write_json

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOPICS = [" sports", " cooking", " the weather"]
SENTENCES = [
    ("The striker scored twice before half time.", 0),
    ("Fry the onions slowly, then add the rice.", 1),
    ("Heavy rain and strong winds are expected tonight.", 2),
    ("She won the final in three sets.", 0),
    ("Bake the bread until its crust is brown.", 1),
    ("Snow will fall in the north on Monday.", 2),
]
ITEMS = [{"context": f"{text}\nTopic:", "choices": TOPICS, "answer": answer} for text, answer in SENTENCES]
PAIRS = [
    {"context": "", "choices": ["The dogs bark at night.", "The dogs barks at night."], "answer": 0},
    {"context": "", "choices": ["She have a red bicycle.", "She has a red bicycle."], "answer": 1},
]


def write_task(path, items):
    path.write_text("".join(f"{json.dumps(item, ensure_ascii=False)}\n" for item in items), encoding="utf-8")
    return path


def chat_model(folder, seed=0, generation=None, **changes):
    tiny_model(folder, seed, **changes)
    write_json(
        folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | {"chat_template": CHATML}
    )
    write_json(folder / "generation_config.json", {"eos_token_id": 0, **(generation or {})})
    return folder
