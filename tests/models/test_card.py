"""Model cards, as huggingface_hub and the gguf library read them."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import yaml
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from graft.commands.expand import ExpandConfig, expand
from graft.commands.merge import MergeConfig, merge
from graft.commands.reshard import ReshardConfig, reshard
from graft.commands.train import TrainConfig, train
from graft.core.storage import locate
from graft.export.gguf import export as gguf_export
from graft.models.card import Card, Score, new_card, read_card
from graft.models.card.metadata import stated_facts
from graft.models.card.names import languages_in, public_location
from graft.models.card.readme import is_unedited, render
from graft.models.lookup import open_model
from graft.models.writing.cards import add_scores, keep_edited_card
from graft.models.writing.completion import is_complete
from graft.trainer.card import card_at, starting_card
from graft.trainer.job import TrainJob
from graft.trainer.metrics import read_metrics
from graft.trainer.run_state import RunState
from tests.export.support import exported, gguf_keys
from tests.pipeline.test_adapters_and_pins import write_adapter
from tests.support.tiny import SAMPLE, tiny_model

BASE_CARD = "---\nlicense: apache-2.0\nlanguage:\n- en\nbase_model: org/base\n---\nThe base's own words.\n"
SCORE = Score(name="topics|ko", metric="accuracy", value=0.5, standard_error=0.03, baseline="b", baseline_value=0.25)


def with_card(folder, text=BASE_CARD, seed=0):
    (tiny_model(folder, seed) / "README.md").write_bytes(text.encode())
    return folder


def hub_card(folder):
    return ModelCard.load(folder / "README.md")


def mean_of(*models, **settings):
    entries = [{"model": str(model), "parameters": {"weight": 1}} for model in models]
    return MergeConfig(merge_method="linear", models=entries, **settings)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A base that is expanded, trained and merged, all in a folder whose name must not get out."""
    home = tmp_path_factory.mktemp("secret")
    base, chat = with_card(home / "base"), with_card(home / "chat", "---\nlicense: mit\n---\n", seed=1)
    corpus, valid = (shutil.copy(SAMPLE / f"ko.{part}.jsonl", home) for part in ("train", "valid"))
    expand(ExpandConfig(model=base, corpus=corpus, add=50, init="mean"), home / "expanded")
    settings = {"steps": 2, "batch_size": 2, "sequence_length": 32, "checkpoint": {"every_steps": 1}}
    config = TrainConfig(
        model=home / "expanded", data=corpus, valid={"sme_Latn": valid}, token_cache=home / "cache", **settings
    )
    train(config, home / "run")
    merge(mean_of(home / "run/model", chat, tokenizer={"source": str(home / "run/model")}), home / "merged")
    return home


def test_facts_accumulate_along_a_chain(chain):
    card = hub_card(chain / "merged")
    assert card.data.to_dict() == {
        "base_model": ["org/base"],
        "base_model_relation": "finetune",
        "license": ["apache-2.0", "mit"],
        "language": ["sme", "ko", "en"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["merge", "graft"],
    }
    for fact in ("**New tokens:** 50", "**Training:** 128 tokens", "`ko.train.jsonl`", "`run`: the result of step 2"):
        assert fact in card.text
    blocks = [yaml.safe_load(block.partition("```")[0]) for block in card.text.split("```yaml\n")[1:]]
    assert ExpandConfig(**blocks[0]).add == 50 and TrainConfig(**blocks[1]).steps == 2
    assert MergeConfig(**blocks[2]).inputs() == ["run", "chat"]


def test_no_card_names_a_local_folder(chain):
    files = [*chain.glob("**/graft_card.json"), *chain.glob("**/README.md")]
    assert len(files) == 10 and [file for file in files if b"secret" in file.read_bytes()] == []


def test_a_trained_model_has_its_last_scores_and_a_merge_of_it_has_none(chain):
    [result] = hub_card(chain / "run/model").data.eval_results
    bits = read_metrics(locate(chain / "run"))[-1]["bits_per_byte/sme_Latn"]
    assert (result.dataset_name, result.metric_type) == ("sme_Latn", "bits_per_byte")
    assert result.metric_value == round(bits, 4) and not hub_card(chain / "merged").data.eval_results


def test_a_checkpoint_knows_its_own_tokens_and_several_count_as_one_run(chain, tmp_path):
    first, second = (chain / "run/checkpoints" / step for step in "12")
    exported(first, tmp_path / "exported", "hf")
    assert "**Training:** 64 tokens" in hub_card(tmp_path / "exported").text
    card = new_card("average", {}, [open_model(second), open_model(first)])
    assert [(step.command, step.tokens) for step in card.steps] == [("expand", 0), ("train", 128), ("average", 0)]
    assert card.training_tokens == 128


def test_a_run_that_goes_on_from_a_checkpoint_counts_no_token_twice(chain):
    first, second = (open_model(chain / "run/checkpoints" / step) for step in "12")
    config = TrainConfig(**json.loads(first.file("train_config.json").read_bytes()))
    end = RunState(step=2, tokens=128)
    without_its_model = TrainJob(config, None, locate(chain / "run"), "")
    assert card_at(starting_card(without_its_model, first), end) == read_card(second)
    branch = card_at(starting_card(replace(without_its_model, start=RunState(step=1, tokens=64)), first), end)
    assert branch.training_tokens == 128 and [step.tokens for step in branch.steps] == [0, 64, 128]


def test_a_merge_that_drops_the_new_tokens_does_not_claim_them(chain, tmp_path):
    merge(mean_of(chain / "expanded", chain / "base", tokenizer={"source": str(chain / "base")}), tmp_path)
    assert "New tokens" not in hub_card(tmp_path).text


def test_a_gguf_file_holds_the_same_facts(chain, tmp_path):
    keys = gguf_keys(exported(chain / "merged", tmp_path / "out")["model"])
    assert (keys["general.license"], keys["general.languages"]) == ("apache-2.0 AND mit", ["sme", "ko", "en"])
    assert [keys[f"general.base_model.{key}"] for key in ("count", "0.organization", "0.name")] == [1, "org", "base"]
    assert json.loads(keys["graft.card"]) == json.loads((chain / "merged/graft_card.json").read_bytes())
    assert (tmp_path / "out/README.md").read_bytes() == (chain / "merged/README.md").read_bytes()


def test_a_gguf_file_without_the_keys_of_a_card_is_still_finished(tmp_path, monkeypatch):
    model, out = with_card(tmp_path / "model"), tmp_path / "out.gguf"
    with monkeypatch.context() as patch:
        patch.setattr(gguf_export, "card_keys", lambda card: {})
        exported(model, out)
    exported(model, out)
    assert "general.license" not in gguf_keys(out)


def test_hub_inputs_are_the_bases_and_a_missing_licence_is_not_passed_over(hub, tmp_path):
    commit = hub.publish("org/one", with_card(tmp_path / "one"))
    hub.publish("org/two", tiny_model(tmp_path / "two", 1))
    merge(mean_of("org/one", "org/two"), tmp_path / "out")
    card = hub_card(tmp_path / "out")
    assert (card.data.base_model, card.data.base_model_relation) == (["org/one", "org/two"], "merge")
    assert card.data.license == ["apache-2.0", "unknown"] and f"org/one@{commit}" in card.text


def test_the_same_merge_gives_the_same_card_in_another_place_and_time(tmp_path):
    for place in ("here", "there"):
        models = [with_card(tmp_path / place / name, seed=seed) for seed, name in enumerate("ab")]
        merge(mean_of(*models, threads=len(place)), tmp_path / f"{place}-out")
    for name in ("README.md", "graft_card.json"):
        assert (tmp_path / "here-out" / name).read_bytes() == (tmp_path / "there-out" / name).read_bytes()


def test_edits_survive_a_repair_and_new_scores_and_pass_on_to_the_next_model(tmp_path):
    config, out = mean_of(with_card(tmp_path / "a")), tmp_path / "out"
    merge(config, out)
    edited = (out / "README.md").read_bytes().replace(b"apache-2.0", b"cc-by-4.0").replace(b"- en", b"- 'no'")
    (out / "README.md").write_bytes(edited)
    assert is_complete(locate(out))
    (out / "model.safetensors").unlink()
    merge(config, out)
    add_scores(locate(out), [SCORE])
    assert (out / "README.md").read_bytes() == edited
    keep_edited_card(locate(out))
    assert (tmp_path / "out.old-1.md").read_bytes() == edited
    merge(mean_of(out), tmp_path / "next")
    assert (hub_card(tmp_path / "next").data.license, hub_card(tmp_path / "next").data.language) == (
        "cc-by-4.0",
        ["no"],
    )
    for name in ("README.md", "graft_card.json"):
        (out / name).unlink()
    assert is_complete(locate(out))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")
def test_scores_reach_an_unedited_card_which_stays_private(tiny, tmp_path):
    (tiny / "model.safetensors").chmod(0o600)
    merge(mean_of(tiny), out := tmp_path / "out")
    add_scores(locate(out), [SCORE])
    assert r"| `topics\|ko` | accuracy | 50.0% ± 3.0% | `b` | 25.0% |" in hub_card(out).text
    assert hub_card(out).data.eval_results[0].dataset_type == "topics-ko"
    assert [file.name for file in out.iterdir() if file.stat().st_mode & 0o077] == []


def test_a_copy_keeps_its_card_unless_an_adapter_is_applied(tmp_path):
    base = with_card(tmp_path / "base")
    reshard(ReshardConfig(model=base), tmp_path / "copy")
    assert (tmp_path / "copy/README.md").read_bytes() == BASE_CARD.encode()
    reshard(ReshardConfig(model=f"{base}+{write_adapter(tmp_path / 'lora')}"), tmp_path / "adapted")
    text = hub_card(tmp_path / "adapted").text
    assert "`lora`: a local model" in text and "own words" not in text


@pytest.mark.parametrize("record", [b"{", b'{"format": 99}', b'{"format": 1, "steps": 3}'])
def test_a_damaged_record_stops_nothing(tmp_path, record, capsys):
    (with_card(tmp_path) / "graft_card.json").write_bytes(record)
    assert read_card(open_model(tmp_path)).licences == ["apache-2.0"]
    assert "goes without the history" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_metadata_is_read_as_people_save_it_without_what_the_hub_would_refuse(encoding):
    text = """---
widget: [unclosed
license: MIT
language:
# the first is Norwegian
- no

- en-US
base_model: [/home/me/base, ../base, org/base]
license_link: https://me:password@example.org/terms
---
license_name: prose
"""
    assert stated_facts(text.replace("\n", "\r\n").encode(encoding)) == {
        "base_models": ["org/base"],
        "licences": ["mit"],
        "licence_name": None,
        "licence_link": "https://***@example.org/terms",
        "languages": ["no"],
        "datasets": [],
    }


@pytest.mark.parametrize(
    ("location", "name", "languages"),
    [
        ("/home/it/data/fi.train*.jsonl.gz", "fi.train*.jsonl.gz", ["fi"]),
        (r"C:\Users\me\my-text.txt", "my-text.txt", []),
        ("https://me:pass/word@example.org/private/val.jsonl?sig=a/b", "val.jsonl", []),
        ("https://token@example.org", "example.org", []),
        ("gs://private-bucket/kor_Hang/", "kor_Hang", ["kor"]),
        ("hf://datasets/org/web/sme_Latn/*.parquet", "hf://datasets/org/web/sme_Latn/*.parquet", ["sme"]),
    ],
)
def test_a_text_is_known_by_its_last_name(location, name, languages):
    assert (public_location(location), languages_in([location])) == (name, languages)


@pytest.mark.parametrize("name", ["/home/me/ko/a.txt", "~/me/ko/a.txt", r"C:\me\ko\a.txt", "s3://me:key@ko/a.txt?v=1"])
def test_a_score_that_is_named_by_a_whole_path_shows_only_its_end(name):
    assert SCORE.updated(name=name).name.removeprefix("***@") == "ko/a.txt"


@given(st.text(min_size=1), st.data())
def test_any_name_gives_valid_metadata_and_any_edit_is_seen(name, data):
    readme = render(Card(title=name, licences=["mit"], scores=[SCORE.updated(name=name)]))
    parsed = ModelCard(readme.decode()).data
    assert parsed.license == "mit" and len(parsed.eval_results) == 1 and is_unedited(readme)
    place = data.draw(st.integers(0, len(readme)))
    assert not is_unedited(readme[:place] + b"x" + readme[place:])
