"""The page of a training run or a recipe, read back as a browser would place it."""

import json
import math
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from graft.core.chart import Line, line_chart, smoothed
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.core.output import Output
from graft.pipeline.recipes import Recipe
from graft.pipeline.report import report
from graft.pipeline.run import run_recipe
from tests.support.command import graft, graft_json
from tests.support.tiny import SAMPLE, tiny_model, write_yaml

TRAINING = {"data": str(SAMPLE / "ko.train.jsonl"), "steps": 2, "batch_size": 2, "sequence_length": 32}
HELD_OUT = {"ko": str(SAMPLE / "ko.valid.jsonl")}


class Page(HTMLParser):
    """Has the text, and for each chart its lines' points and its labels."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.lines = set(), "", {}
        self.html = Path(path).read_text(encoding="utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if "aria-label" in attributes:
            self.chart = self.lines[attributes["aria-label"]] = []
        elif tag == "polyline":
            self.chart.append([tuple(map(float, pair.split(","))) for pair in attributes["points"].split()])

    def handle_data(self, data):
        self.text += data


def write_task(path):
    items = (
        {"context": f"Item {number} is", "choices": [" odd", " even"], "answer": number % 2} for number in range(7)
    )
    path.write_text("".join(json.dumps(item) + "\n" for item in items), encoding="utf-8")
    return path


def logged(folder, steps, bits=(), result=None, **remembered):
    """Writes the record and the metrics of a run. `bits` has the score on ko and on en, by step."""
    with Output(folder, "train").claim() as output:
        for key, value in remembered.items():
            output.replace(key, value)
        if result:
            output.finish(result)
    lines = []
    for step in steps:
        loss = 2 + 3 / math.sqrt(step) if step % 97 else None
        line = {"step": step, "loss": loss, "loss/ko": loss, "loss/en": 2, "learning_rate": 1e-4, "gradient_norm": 1}
        if step in bits:
            line |= {"bits_per_byte/ko": bits[step][0], "bits_per_byte/en": bits[step][1]}
        lines.append(json.dumps(line) + "\n")
    (folder / "metrics.jsonl").write_text("".join(lines), encoding="utf-8")
    return folder


def test_a_stopped_run_says_what_it_has_gained_and_forgotten_so_far(tmp_path):
    changes = ['data.0.path: "/home/secret/a.txt" -> "gs://secret/<script>.txt"']
    run = logged(
        tmp_path / "run", range(25), {0: (2, 1), 20: (1.5, 1.1)}, amendments=[{"step": 12, "changes": changes}]
    )
    result = graft_json("report", run)
    assert (result["verdict"]["gained"], result["verdict"]["forgotten"]) == (["ko"], ["en"])
    page = Page(result["report"])
    assert "At step 20, run beats the starting model on ko, but is worse on en." in page.text
    assert "The job is unfinished" in page.text and "starting model: 2" in page.text
    assert list(page.lines) == ["ko: bits per byte", "en: bits per byte", "Loss", "Learning rate", "Gradient norm"]
    assert len(page.lines["Loss"]) == 3 and 'x1="50.0%" x2="50.0%" y1="0"' in page.html and ">amended<" in page.html
    assert '"a.txt" -> "<script>.txt"' in page.text and "secret" not in page.html and "script" not in page.tags


def test_arms_share_each_chart_and_a_diverged_one_does_not_set_its_range(tmp_path):
    ends = {"rate=0.001": 1.5, "rate=0.01": 1.4, "rate=9": 900}
    arms = {label: {"diverged": bits > 2} for label, bits in ends.items()}
    sweep = logged(tmp_path / "sweep", [], result={"best": "rate=0.01", "arms": arms})
    for label, bits in ends.items():
        logged(sweep / "arms" / label, range(11), {0: (2, 1), 10: (bits, 1)})
    page = Page(report(sweep)["report"])
    worse, best, diverged = (line[-1][1] for line in page.lines["ko: bits per byte"])
    assert diverged < 0 < 50 < worse < best < 100
    assert "rate=0.01 beats the starting model" in page.text and "rate=9 diverged" in page.text


def test_a_branch_is_drawn_with_its_parent_and_with_other_runs(tmp_path):
    parent = logged(tmp_path / "parent", range(21), {0: (2, 1), 10: (1.8, 1), 20: (1.7, 1)})
    origin = {"run": str(parent), "step": 10}
    first, second = (logged(tmp_path / name, range(11, 16), {15: (1.6, 1)}, parent=origin) for name in "ab")
    page = Page(report(first, others=[second])["report"])
    assert [(line[0][0], line[-1][0]) for line in page.lines["Learning rate"]] == [(0, 100), (55, 75), (55, 75)]
    trunk, *branches = page.lines["ko: bits per byte"]
    assert [line[0] for line in branches] == [trunk[1]] * 2
    assert "At step 15, a beats the starting model" in page.text and "b from step 10" in page.text
    shutil.rmtree(parent)
    unrelated = logged(tmp_path / "unrelated", range(3), {0: (9, 9)})
    assert report(first, others=[unrelated])["verdict"] is None
    assert len(Page(first / "report.html").lines["Learning rate"]) == 2


def test_a_long_run_makes_a_small_page_that_keeps_a_spike(tmp_path):
    run = logged(tmp_path / "run", range(1, 30_000))
    lines = (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    lines[12_345] = lines[12_345].replace('"gradient_norm": 1', '"gradient_norm": 50')
    (run / "metrics.jsonl").write_text("".join(lines), encoding="utf-8")
    page = Page(report(run)["report"])
    heights = [100 - y for _, y in page.lines["Gradient norm"][0]]
    assert len(page.html) < 60_000 and max(heights) / min(heights) == pytest.approx(50, rel=0.01)


def test_smoothing_keeps_a_trend_and_removes_a_sawtooth():
    points = [(step, 10 - step / 8 + (-1) ** step) for step in range(32)]
    assert [y for _, y in smoothed(points, 32)[3:-3]] == pytest.approx([10 - step / 8 for step in range(3, 29)])


def test_a_run_before_its_first_step_has_a_page(tmp_path):
    assert "No step has been logged yet" in Page(report(logged(tmp_path, []))["report"]).text


def test_another_file_is_never_overwritten_and_another_job_is_refused(tmp_path):
    run = logged(tmp_path / "run", range(3))
    (run / "report.html").write_bytes(b"mine")
    with pytest.raises(InputError, match="not a report"):
        report(run)
    for _ in range(2):
        report(run, tmp_path / "page.html")
    assert (run / "report.html").read_bytes() == b"mine"
    with Output(tmp_path / "merged", "merge").claim(), pytest.raises(InputError, match="writes its own report"):
        report(tmp_path / "merged")
    assert "not the output of a graft job" in graft("report", tmp_path / "none", code=2).stderr


@given(st.lists(st.tuples(st.integers(0, 10**13), st.floats(-1e30, 1e30, width=64)), min_size=1), st.booleans())
def test_every_point_and_tick_lies_in_its_chart(points, from_zero):
    points = sorted((x, abs(y) if from_zero else y) for x, y in points)
    chart = line_chart("", [Line("", points)], "", from_zero=from_zero)
    places = [float(number) for number in re.split("[ ,]", chart["lines"][0]["points"])]
    for ticks in (chart["x_ticks"], chart["y_ticks"]):
        assert 2 <= len(ticks) <= 6 and len({label for _, label in ticks}) == len(ticks)
        places += [place for place, _ in ticks]
    assert min(places) >= 0 and max(places) <= 100


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")
def test_training_writes_a_report_that_is_as_private_as_its_model(tiny, tmp_path):
    (tiny / "model.safetensors").chmod(0o600)
    config = write_yaml(tmp_path / "train.yaml", {"model": tiny, "valid": HELD_OUT, **TRAINING})
    written = Path(graft_json("train", config, tmp_path / "run")["report"])
    page = Page(written)
    assert "ko: bits per byte" in page.lines and "The job is" not in page.text and str(tmp_path) not in page.html
    copy = Path(report(tmp_path / "run", tmp_path / "copy.html")["report"])
    assert written.stat().st_mode & 0o077 == copy.stat().st_mode & 0o077 == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("secret")
    base = str(tiny_model(home / "run/.graft/inputs/0123/base"))  # where a job on a cluster finds it
    task = str(write_task(home / "topics.jsonl"))
    sweep = {"sweep": {"seed": [1, 2]}, "checkpoint": {"every_steps": 1}}
    stages = {
        "swept": {"train": {"model": base, "valid": HELD_OUT, **TRAINING, **sweep}},
        "cooled": {"branch": {"model": "@swept:1", "cooldown": 2}},
        "mean": {"average": {"run": "@cooled"}},
        "scores": {
            "eval": {"models": [base, "@mean"], "text": HELD_OUT, "tasks": {"topics": task}, "sequence_length": 32}
        },
        "shared": {"export": {"model": "@mean", "format": "hf"}},
    }
    return run_recipe(Recipe.from_json("run", stages), home / "run", THIS_PROCESS)


def test_a_recipes_scores_reach_its_charts_and_its_exported_card(finished):
    base, trained = (each["text"]["ko"]["bits_per_byte"] for each in finished["stages"]["scores"]["result"]["models"])
    page, card = Page(finished["report"]), ModelCard.load(Path(finished["folder"], "shared", "README.md"))
    assert f"base model: {base:.4g}" in page.text and "secret" not in page.html + card.content
    assert f"| {trained:.3f} | `base` | {base:.3f} |" in card.text
    assert [result.metric_type for result in card.data.eval_results] == ["bits_per_byte", "accuracy"]
    assert finished["verdict"]["training_tokens"] == 192 and "**Training:** 192 tokens" in card.text
    assert len(page.lines["Learning rate"]) == 3 and page.html.count('<div class="bar') == 2


@pytest.mark.parametrize("has_outline", [True, False])
def test_a_moved_recipe_gives_the_same_page_from_its_folder_alone(finished, tmp_path, has_outline):
    moved = Path(shutil.copytree(finished["folder"], tmp_path / "run"))
    if not has_outline:
        (moved / ".graft" / "outline.json").unlink()
    result = report(moved, tmp_path / "again.html")
    assert result["verdict"]["details"] == finished["verdict"]["details"]
    again, first = (Page(each["report"]).html for each in (result, finished))
    assert again.partition("</ol>")[2] == first.partition("</ol>")[2] and (again == first or not has_outline)


def test_a_report_is_written_from_a_bucket(finished, gcs, tmp_path):
    for file in Path(finished["folder"]).rglob("*"):
        if file.name == "report.html" or file.suffix in (".json", ".jsonl"):
            (gcs / "run" / file.relative_to(finished["folder"]).as_posix()).write_bytes(file.read_bytes())
    assert Page(report(gcs / "run", tmp_path / "page.html")["report"]).html == Page(finished["report"]).html
    assert report(gcs / "run")["report"] == str(gcs / "run/report.html")


def test_scores_of_a_model_that_is_being_trained_further_are_left_out(finished, tmp_path):
    run = Path(shutil.copytree(finished["folder"], tmp_path / "run"))
    record = json.loads((run / "cooled/.graft/job.json").read_bytes())
    del record["result"], record["finish_id"]
    (run / "cooled/.graft/job.json").write_text(json.dumps(record), encoding="utf-8")
    page = Page(report(run, state="running")["report"])
    assert "The job is running" in page.text and page.html.count('class="pending"') == 4
    assert "Loss on all data" in page.lines and "tokens per kB" not in page.text and "Exported" not in page.text
