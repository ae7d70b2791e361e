import pickle
import re

import pytest
from tokenizers import Tokenizer, models

from graft.commands.expand import ExpandConfig, expand
from graft.core.errors import InputError
from graft.core.hosts import ThisProcess
from graft.tokenizer import expand as expansion
from tests.support.command import graft, graft_json
from tests.support.tiny import SAMPLE, read_json, tiny_config, tiny_model, tiny_tensors, write_json
from tests.tokenizer.bases import KOREAN, expanded, refusal, sentencepiece_model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_corpora_may_follow_one_flag_or_one_each(tiny, tmp_path):
    a, b, valid = KOREAN, SAMPLE / "en.train.jsonl", SAMPLE / "ko.valid.jsonl"
    options = ["--add", 1000, "--init", "mean", "--valid", valid]
    result = graft_json("expand", tiny, tmp_path / "one", "--corpus", a, b, *options)
    printed = graft("expand", "--corpus", a, f"--corpus={b}", *options, tiny, tmp_path / "each").stdout
    assert contents(tmp_path / "one") == contents(tmp_path / "each")
    assert "Added 1000 tokens from id 384; vocab_size is 1408." in printed
    assert result["model"] == str(tmp_path / "one")
    assert result["tokens_per_kilobyte"]["valid"]["after"] < result["tokens_per_kilobyte"]["valid"]["before"] / 2
    expanded(tiny, tmp_path / "first", add=1000)
    assert contents(tmp_path / "first") != contents(tmp_path / "one")


def test_every_option_reaches_the_expansion_and_the_curve_is_printed(tiny, tmp_path):
    (words := tmp_path / "words.txt").write_text("päivää", encoding="utf-8")
    english = SAMPLE / "en.valid.jsonl"
    keys = {"add": "auto", "method": "sentencepiece", "keep": "[가-힣]", "script": "Hangul", "sample": 0.5, "seed": 3}
    keys |= {"words": str(words), "special": "<|a|>", "replay": str(english), "valid": str(english), "init": "mean"}
    options = [word for key, value in keys.items() for word in (f"--{key}", value)]
    printed = graft("expand", tiny, tmp_path / "a", "--corpus", KOREAN, english, "--weights", 3, 1, "--prune", *options)
    corpus = [{"path": str(KOREAN), "weight": 3}, {"path": str(english), "weight": 1}]
    result = expanded(tiny, tmp_path / "a", corpus, prune=True, **keys)  # other settings would be refused
    assert f"and dropped {result['pruned']};" in printed.stdout
    assert re.search(rf"> {result['curve'][-1]['added']:,} .*\n(.*\n)*Tokens are added 1,000", printed.stdout)


def test_all_problems_are_reported_together(tiny, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n", encoding="utf-8")
    Tokenizer(models.WordPiece({"a": 0})).save(str(tiny / "tokenizer.json"))
    stderr = graft("expand", tiny, "out", "--corpus", "gone.txt", "empty.txt", "--add", 5, code=2, cwd=tmp_path).stderr
    for cause in ("gone.txt does not exist", "empty.txt holds no text", "is WordPiece"):
        assert cause in stderr
    assert stderr.count("fix:") == 3
    assert not (tmp_path / "out").exists()


def test_a_small_corpus_says_what_it_can_give_and_then_gives_it(tiny, tmp_path):
    corpus, out = SAMPLE / "ko.valid.jsonl", tmp_path / "out"
    most = int(re.search(r"too small.*\n.*add at most (\d+)", refusal(tiny, out, corpus, add=5000))[1])
    assert "too small" in refusal(tiny, out, corpus, add=most + 1)
    assert expanded(tiny, out, corpus, add=most)["added"] == most


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.Unigram([("a", 0.0)]), "is Unigram"),
        (models.BPE({"a": 0}, []), "BPE without byte fallback"),
        (models.BPE({"a": 0}, [], end_of_word_suffix="</w>"), "marks the parts of words"),
    ],
)
def test_other_kinds_of_tokenizer_are_refused(tiny, tmp_path, model, message):
    Tokenizer(model).save(str(tiny / "tokenizer.json"))
    assert message in refusal(tiny, tmp_path / "out")


def test_a_unigram_cut_or_stale_tokenizer_model_is_refused(tmp_path):
    unigram = sentencepiece_model(tmp_path / "unigram", model_type="unigram")
    assert "is Unigram" in refusal(unigram, tmp_path / "out")
    base = sentencepiece_model(tmp_path / "base")
    expanded(base, stale := tmp_path / "stale")
    (stale / "tokenizer.model").write_bytes(proto := (base / "tokenizer.model").read_bytes())
    assert "hold different tokens" in refusal(stale, tmp_path / "out")
    (base / "tokenizer.model").write_bytes(proto[:1000])
    assert "not a whole SentencePiece model" in refusal(base, tmp_path / "out")


@pytest.mark.parametrize(
    ("rows", "dropped", "changes", "message"),
    [
        (384, "model.embed_tokens.weight", {}, "not an architecture"),
        (384, "lm_head.weight", {}, "has no lm_head.weight"),
        (384, None, {"vocab_size": 400}, "but vocab_size is 400"),
        (300, None, {}, "only 300 embeddings"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, rows, dropped, changes, message):
    tensors = tiny_tensors(tiny_config(vocab_size=rows))
    tensors.pop(dropped, None)
    base = tiny_model(tmp_path / "base", tensors=tensors, vocab_size=rows)
    write_json(base / "config.json", read_json(base / "config.json") | changes)
    assert message in refusal(base, tmp_path / "out")


class Elsewhere(ThisProcess):
    """Pickles what would cross to a worker and back, and counts the calls."""

    calls = 0

    def spread(self, work, tasks):
        self.calls += 1
        return pickle.loads(pickle.dumps(list(super().spread(*pickle.loads(pickle.dumps((work, tasks)))))))


def test_a_stopped_run_looks_unfinished_and_a_finished_one_is_not_redone(tiny, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    config, out, hosts = (
        ExpandConfig(model=str(tiny), corpus=str(KOREAN), add=200, init="mean"),
        tmp_path / "out",
        Elsewhere(),
    )
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(expansion, "finish_folder", full_disk)
        expand(config, out)
    assert not (out / "config.json").exists()
    assert expand(config, out, hosts) == expand(config, out, hosts)
    assert hosts.calls == 2
    expanded(tiny, tmp_path / "alone")
    assert contents(out) == contents(tmp_path / "alone")
    with pytest.raises(InputError, match="add: 200 -> 300"):
        expanded(tiny, out, add=300)


def test_a_bucket_gets_the_same_files_as_a_disk(tiny, tmp_path, gcs):
    expanded(tiny, tmp_path / "out")
    expanded(tiny, gcs / "out")
    assert contents(gcs / "out") == contents(tmp_path / "out")
