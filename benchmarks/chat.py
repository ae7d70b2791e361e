"""Teaches SmolLM2-135M, the base model, to chat, and counts the held-out questions that it answers and stops after.

uv run python -m benchmarks.chat CHATS WORK

CHATS is a JSONL file of `messages`. The same command resumes.
"""

import json
import sys
from pathlib import Path

from graft.commands.export import ExportConfig, export
from graft.commands.train import TrainConfig, train
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.models.tokenizer.reader import load_tokenizer
from tests.support.llama_cpp import llama
from tests.support.training import metrics

QUESTIONS, MAX_TOKENS = 10, 40


def main(chats: Path, work: Path) -> None:
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M",
        "data": {"path": chats, "format": "chat"},
        "valid_fraction": 0.06,
        "sequence_length": 512,
        "batch_size": 1,
        "steps": 60,
        "optimizer": {"learning_rate": 2e-4, "warmup_steps": 5},
    }
    model = train(TrainConfig.model_validate(settings), work / "run")["model"]
    export(ExportConfig(model=model, format="gguf", dtype="q8_0"), gguf := work / "chat.gguf")
    [held_out] = (work / "run" / "valid").iterdir()
    opened, stopped, right = open_model(model), 0, 0
    tokenizer = load_tokenizer(opened)
    conversations = [json.loads(line)["messages"] for line in held_out.read_bytes().splitlines()[:QUESTIONS]]
    for question, expected, *_ in conversations:
        prompt = tokenizer.decode(encode_prompt(opened, tokenizer, question["content"]))
        options = ["-n", MAX_TOKENS, "--temp", 0, "-no-cnv", "--no-display-prompt", "--no-warmup", "--no-escape"]
        answer, ended, _ = llama("completion", "-m", gguf, "-p", prompt, *options).stdout.partition("[end of text]")
        stopped, right = stopped + bool(ended), right + (answer.strip() == expected["content"])
        print(f"{answer.strip()!r}{'' if ended else ' (cut off)'}, for {expected['content']!r}")
    first, *_, last = metrics(work / "run")
    [key] = (key for key in last if key.startswith("bits_per_byte/"))
    print(f"Held-out answers: {first[key]:.3f} bits per byte before, and {last[key]:.3f} after.")
    print(f"In llama.cpp, {stopped} of {len(conversations)} answers stop, and {right} are exactly right.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
