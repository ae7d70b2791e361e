"""Runs korean.yaml, prints its table and draws WORK/korean.png. The same command resumes.

uv run python -m benchmarks.korean CORPORA WORK

CORPORA holds {ko,en}.{train,valid}.jsonl.gz.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from upath import UPath

from graft.core.corpus import read_corpus
from graft.pipeline.report.summary import score_table
from graft.trainer.metrics import read_metrics

LANGUAGES = {"ko": "Korean", "en": "English"}
ARMS = {"without_tokens": ("Old vocabulary", "#c98a1b"), "with_tokens": ("4,000 new tokens", "#2f6f4f")}
# Characters from the start of each held-out document. A passage must fit the scoring window in either vocabulary:
# cutting it would cost the old one more context than the new.
PASSAGES = {"curve": 100, "table": 500}


def lay_out(corpora: Path, data: Path) -> None:
    data.mkdir(parents=True)
    for language in LANGUAGES:
        shutil.copy(corpora / f"{language}.train.jsonl.gz", data)
        for use, length in PASSAGES.items():
            documents = read_corpus(corpora / f"{language}.valid.jsonl.gz")
            lines = "".join(json.dumps({"text": text[:length]}) + "\n" for text in documents)
            (data / f"{language}.{use}.jsonl").write_text(lines, encoding="utf-8")


def draw(run: Path, starts: list[dict], picture: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (language, title) in zip(figure.subplots(1, 2), LANGUAGES.items(), strict=True):
        key, firsts = f"bits_per_byte/{language}", [model["text"][language]["bits_per_byte"] for model in starts]
        axes.axhline(firsts[0], color="#59636e", linewidth=1, linestyle=":", label="Base model")
        for (arm, (label, colour)), first in zip(ARMS.items(), firsts, strict=True):
            scored = {line["step"]: line[key] for line in read_metrics(UPath(run / arm)) if key in line}
            axes.plot([0, *scored], [first, *scored.values()], marker="o", markersize=3, color=colour, label=label)
        axes.set(title=title, xlabel="step", ylabel="bits per byte")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main(corpora: Path, work: Path) -> None:
    if not (work / "data").exists():
        lay_out(corpora, work / "data")
    command = [
        sys.executable,
        "-m",
        "graft",
        "run",
        Path(__file__).resolve().with_suffix(".yaml"),
        "-o",
        "run",
        "--json",
    ]
    stages = json.loads(subprocess.run(command, cwd=work, stdout=subprocess.PIPE, check=True).stdout)["stages"]
    print("| Model | Korean tokens per kB | Korean bits per byte | English tokens per kB | English bits per byte |")
    for row in score_table(stages["scores"]["result"])[1]:
        print(f"| {' | '.join(row)} |")
    draw(work / "run", stages["starts"]["result"]["models"], work / "korean.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
