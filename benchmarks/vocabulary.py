"""Learning tokens: python -m benchmarks.vocabulary speed|table CORPORA

CORPORA is a folder of {ko,fi,en}.{train,valid}.jsonl.gz. The bases are the tests': real tokenizers on tiny weights.
`speed` times whole processes, beside the trainers of tokenizers and sentencepiece, which start from nothing.
`table` gives tokens per kilobyte of held-out text, by base and method.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from graft.core.corpus import read_corpus
from graft.core.progress import listen
from graft.tokenizer.statistics import tokens_per_kilobyte
from tests.tokenizer.bases import expanded, mistral_model, smol_model, tekken_model, tokenizer_of, unreachable

TOKENS = 15_000
BASES = {"SmolLM2": smol_model, "Mistral v1": mistral_model, "Tekken": partial(tekken_model, size=131_072)}
READ = "import json, sys; texts = (json.loads(line)['text'] for line in open(sys.argv[1], encoding='utf-8'))\n"
PEERS = {
    "tokenizers' trainer": f"""{READ}from tokenizers import Tokenizer, models, trainers
tokenizer = Tokenizer.from_file(sys.argv[2] + '/tokenizer.json')
tokenizer.model = models.BPE()
tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size={TOKENS + 256}, show_progress=False))""",
    "sentencepiece's trainer": f"""{READ}import io, sentencepiece
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=(line for text in texts for line in text.splitlines()), model_writer=io.BytesIO(),
    model_type='bpe', vocab_size={TOKENS}, character_coverage=1.0, minloglevel=2)""",
}


def write_copies(korean: Path, copies: int, out: Path) -> int:
    """Each copy swaps every syllable for one of like frequency, so its words are new. Returns how many there are."""
    texts = list(read_corpus(korean))
    syllables = [c for c, _ in Counter("".join(texts)).most_common() if "가" <= c <= "힣"]
    groups = [syllables[start : start + 16] for start in range(0, len(syllables), 16)]
    words = set()
    with out.open("w", encoding="utf-8") as file:
        for copy in range(copies):
            swap = {ord(c): group[(i + copy) % len(group)] for group in groups for i, c in enumerate(group)}
            for text in (text.translate(swap) for text in texts):
                words.update(map(hash, text.split()))
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    return len(words)


def timed(*arguments: object) -> str:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {process.args}")
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s | {cpu:.1f} s | {usage.ru_maxrss / 2**20:.2f} GiB"


def speed(corpora: Path, scratch: Path) -> None:
    base = smol_model(scratch / "base")
    print("| Text | Distinct words | Learner | Time | CPU time | Peak memory |")
    for copies in (1, 10):
        words = write_copies(corpora / "ko.train.jsonl.gz", copies, text := scratch / "text.jsonl")
        runs = {
            f"graft, {method}": [
                *("-m", "graft", "expand", base, scratch / f"{method}-{copies}", "--corpus", text),
                *("--add", TOKENS, "--method", method, "--init", "mean"),
            ]
            for method in ("bpe", "sentencepiece")
        }
        runs |= {name: ["-c", script, text, base] for name, script in PEERS.items()}
        for name, arguments in runs.items():
            print(f"| {text.stat().st_size / 1e6:.0f} MB | {words:,} | {name} | {timed(*arguments)} |", flush=True)


def table(corpora: Path, scratch: Path) -> None:
    listen(lambda event: None)
    held_out = {name: list(read_corpus(corpora / f"{name}.valid.jsonl.gz")) for name in ("ko", "fi", "en")}
    print("| Base | Tokens | Method | Their language | English | Unreachable |")
    for name, build in BASES.items():
        old = tokenizer_of(base := build(scratch / name))
        for language, add in (("ko", 4000), ("ko", TOKENS), ("fi", 4000)):
            for method in ("bpe", "sentencepiece"):
                out = scratch / f"{name}-{language}-{add}-{method}"
                expanded(base, out, corpora / f"{language}.train.jsonl.gz", add, method=method)
                new = tokenizer_of(out)
                own, english = (
                    " → ".join(f"{tokens_per_kilobyte(tokenizer, held_out[text]):.1f}" for tokenizer in (old, new))
                    for text in (language, "en")
                )
                lost = len(unreachable(out, range(old.size, new.size)))
                print(f"| {name} | {add:,} {language} | {method} | {own} | {english} | {lost} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "table": table}[sys.argv[1]](Path(sys.argv[2]), Path(folder))
