"""The manual's links and source paths exist, its commands and cluster files parse, and its guides run."""

import glob
import gzip
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
from huggingface_hub import ModelCard

from graft.cli import build_app
from graft.export.diffusion.flux import FLUX
from graft.launch.clusters import ClusterFile
from graft.models.tokenizer.named_templates import TEMPLATES
from tests.export.test_single_file import denoiser, saved
from tests.support.command import graft
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, tiny_model

PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.M | re.S)


def commands(name):
    lines = "".join(blocks(name, "sh")).replace("\\\n", "").splitlines()
    words = (shlex.split(line.removeprefix("uv run "), comments=True) for line in lines)
    return [line[1:] for line in words if line[:1] == ["graft"]]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text(encoding="utf-8")):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_source_paths_and_modules_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    paths = re.findall(r"`((?:graft|launch|trainer|merge|tokenizer|configs|tests|benchmarks|\.ci)/[\w./-]*)`", text)
    modules = re.findall(r"python -m ([\w.]+)", text)
    stems = [module.replace(".", "/") for module in modules]
    paths += [f"{stem}/__main__.py" if (ROOT / stem).is_dir() else f"{stem}.py" for stem in stems]
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    unlisted = [name for name, page in PAGES.items() if f"({page.relative_to(ROOT).as_posix()})" not in readme]
    assert unlisted == ["README.md"]


def test_every_command_shown_parses():
    shown, top = [words for name in PAGES for words in commands(name)], typer.main.get_command(build_app())
    assert len(shown) > 40
    for words in shown:
        command = top
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context("graft", words)


@pytest.mark.parametrize("backend", ["tpu", "ssh", "ray", "slurm", "kubernetes"])
def test_the_cluster_file_of_each_back_end_is_accepted(backend, tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text(blocks(f"{backend}.md", "yaml")[0], encoding="utf-8")
    cluster = ClusterFile.read(str(file))
    cluster.backend.check_places([])
    assert cluster.settings["backend"] == backend


def follow(name, unless=lambda words: False):
    """Runs a guide's commands in the working directory, and returns what they print."""
    expanded = ([path for word in words for path in sorted(glob.glob(word)) or [word]] for words in commands(name))
    return "".join(graft(*words).stdout for words in expanded if not unless(words))


def test_the_flux_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "my-flux", denoiser(FLUX))
    assert "ae.safetensors" in follow("walk-flux.md")
    assert sorted(glob.glob("*.safetensors")) == ["joined.safetensors", "my-flux.safetensors"]


def test_the_merge_guide_and_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["first", "second", "third"]):
        tiny_model(tmp_path / "models" / name, seed)
    follow("walk-merge.md")
    exec(blocks("python.md", "python")[0], {})
    assert [Path(name).read_bytes()[:4] for name in ("merged.gguf", "mean.gguf")] == [b"GGUF"] * 2


@pytest.fixture
def korean_project(tmp_path, monkeypatch):
    """The language guide's files, and tiny models in place of those that it names."""
    monkeypatch.chdir(tmp_path)
    pairs = {"HuggingFaceTB/SmolLM2-135M": "-Instruct", "google/gemma-3-12b-pt": "-it"}
    for base, ending in pairs.items():
        (tiny_model(Path(base), max_position_embeddings=4096) / "README.md").write_bytes(b"---\nlicense: mit\n---\n")
        chat = tiny_model(Path(base.removesuffix("-pt") + ending), seed=1, max_position_embeddings=4096, eos_token_id=2)
        (chat / "chat_template.jinja").write_text(TEMPLATES["chatml"][0], encoding="utf-8")
    Path("data").mkdir()
    for name in ("ko.train", "ko.valid", "en.train", "en.valid"):
        Path(f"data/{name}.jsonl.gz").write_bytes(gzip.compress((SAMPLE / f"{name}.jsonl").read_bytes()))
    guide = PAGES["walk-language.md"].read_text(encoding="utf-8")
    for name, line in re.findall(r"^\| `(data/\S+)` \| `(.+?)`", guide, re.M):
        Path(name).write_text(f"{line}\n" * 20, encoding="utf-8")


def test_the_language_guide_goes_from_a_corpus_to_a_chat_model_with_scores_and_a_card(korean_project):
    recipe = blocks("walk-language.md", "yaml")[0]
    quicker = recipe.replace("add: 1000", "add: 1000, init: mean")
    Path("trial.yaml").write_text(recipe if EXHAUSTIVE else quicker, encoding="utf-8")
    script = blocks("walk-language.md", "sh")[0]
    subprocess.run(["sh", "-ec", "\n".join(re.findall(r"^gzip .*", script, re.M))], check=True)
    assert "on topics: " in follow("walk-language.md", unless=lambda words: "trial" not in " ".join(words))
    card = ModelCard.load("runs/trial/chat/model/README.md")
    assert (card.data.license, card.data.language) == (["mit", "unknown"], ["ko", "en"])
    assert [result.dataset_name for result in card.data.eval_results] == ["ko", "en", "topics"]
    assert re.findall(r"### \d. `graft (\w+)`", card.text) == ["expand", "train", "merge", "train"]
    assert "**New tokens:** 1,000" in card.text and "format: chat" in card.text
    assert "Samples" in Path("runs/trial/report.html").read_text(encoding="utf-8")


def test_the_language_guide_up_to_its_launch(korean_project, gcs, gcs_server):
    gcs_server.buckets["my-bucket"] = {}
    follow("walk-language.md", unless=lambda words: words[0] != "init")
    first_stages = Path("recipe.yaml").read_text(encoding="utf-8").partition("  scores:\n")[0]
    Path("recipe.yaml").write_text(first_stages + blocks("walk-language.md", "yaml")[1], encoding="utf-8")
    output = follow("walk-language.md", unless=lambda words: words[0] != "plan" and "--dry-run" not in words)
    assert "fits v4-64" in output
    assert "gcloud compute tpus queued-resources create" in output
