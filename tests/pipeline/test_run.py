"""A whole recipe through Ray: once, again, and after a stage is redone."""

import shutil
from html.parser import HTMLParser

from tests.launch.recipes import HOSTILE, four_stages, write_recipe
from tests.support.command import graft, graft_json
from tests.support.tiny import load_tensors


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name.endswith(("href", "src")) and value[0] != "#"}

    def handle_data(self, data):
        self.text += data


def test_a_recipe_runs_skips_what_is_finished_and_redoes_what_is_stale(tmp_path):
    recipe, out = write_recipe(tmp_path, four_stages(tmp_path)), tmp_path / "runs" / "recipe"

    def done(*arguments):
        result = graft_json("run", recipe, *arguments, cwd=tmp_path)
        return result, [name for name, stage in result["stages"].items() if not stage["skipped"]]

    result, ran = done()
    assert ran == ["expanded", "trained", "merged", "scores"] and result["model"] == str(out / "merged")
    base, merged = result["stages"]["scores"]["result"]["models"]
    assert merged["model"] == "@merged"
    assert merged["text"]["ko"]["tokens_per_kilobyte"] < 0.8 * base["text"]["ko"]["tokens_per_kilobyte"]
    page = Page(out / "report.html")
    assert {"svg", "table", "sub"} <= page.tags and "script" not in page.tags and not page.links
    for shown in (HOSTILE, "trained on 384 tokens", f"{merged['text']['ko']['bits_per_byte']:.3f}"):
        assert shown in page.text

    again = graft("run", recipe, cwd=tmp_path)
    assert "Ray" not in again.stderr and again.stderr.count("Skipped") == 4
    assert f"{merged['text']['ko']['bits_per_byte']:.3f}" in again.stdout and str(out / "report.html") in again.stdout

    more = "--set", "trained.train.steps=8"
    refused = graft("run", recipe, *more, "--set", "merged.merge.dtype=bfloat16", cwd=tmp_path, code=2)
    assert "other settings" in refused.stderr and "Ray" not in refused.stderr

    before = load_tensors(out / "merged")["lm_head.weight"]
    assert done(*more)[1] == ["trained", "merged", "scores"]
    assert (load_tensors(out / "merged.old-1")["lm_head.weight"] == before).all()
    assert (load_tensors(out / "merged")["lm_head.weight"] != before).any()

    assert done(*more, "--set", "scores.eval={models: '@merged', text: 'bundled:sample/en.valid.jsonl'}")[1] == [
        "scores"
    ]

    shutil.rmtree(out / "expanded")
    plan = graft_json("run", recipe, "--dry-run", cwd=tmp_path)
    assert [stage["action"] for stage in plan["stages"].values()] == ["run", "redo", "redo", "redo"]
