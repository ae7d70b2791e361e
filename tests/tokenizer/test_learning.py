"""Filters, weights, word lists and the budget."""

import numpy as np
import pytest
import regex

from graft.commands.expand import ExpandConfig
from graft.core.config import validate
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.models.tokenizer.token_strings import token_bytes
from graft.tokenizer.learn.choice import worthwhile
from graft.tokenizer.statistics import tokens_per_kilobyte
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model, write_json
from tests.tokenizer.bases import KOREAN, expanded, refusal, tokenizer_of, unreachable
from tests.tokenizer.families import FAMILIES, made_up_text, write_documents

VALID = SAMPLE / "ko.valid.jsonl"
METHODS = ["bpe", "sentencepiece"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: FAMILIES[name](tmp_path_factory.mktemp(name)) for name in ("gpt2", "llama2", "llama3")}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    texts = [*list(read_corpus(KOREAN))[:15], *read_corpus(SAMPLE / "en.valid.jsonl"), made_up_text("Japanese", 900, 0)]
    return write_documents(tmp_path_factory.mktemp("mixed") / "mixed.jsonl", texts)


def new_texts(result, out):
    """The whole characters of each new token that has some."""
    spelled = [
        data for index, data in token_bytes(tokenizer_of(out).backend).items() if index >= result["first_new_id"]
    ]
    return [text for data in spelled if (text := data.decode(errors="ignore").strip())]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["gpt2", "llama2"])
@pytest.mark.parametrize(
    ("settings", "only", "among"),
    [
        ({"script": "hangul"}, r"\p{Hangul}+", "니다"),
        ({"keep": "^▁?[가-힣]{2,}$"}, r"\p{Hangul}+", "니다"),
        ({"script": ["Han", "Hiragana", "Katakana"]}, r"[\p{Han}\p{Hiragana}\p{Katakana}ー]+", "ー"),
    ],
)
def test_a_filter_keeps_only_its_script(bases, mixed, tmp_path, family, method, settings, only, among):
    result = expanded(bases[family], tmp_path, mixed, 150, method=method, **settings)
    texts = new_texts(result, tmp_path)
    assert [text for text in texts if not regex.fullmatch(only, text)] == []
    assert any(among in text and len(text) > 1 for text in texts)
    assert unreachable(tmp_path, range(result["first_new_id"], result["first_new_id"] + 150)) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": "[ก-๛]"}, "`keep` ([ก-๛]) matches nothing in the corpus"),
        ({"keep": "x{9}|", "method": "sentencepiece"}, "matches nothing"),
        ({"script": "Thai", "add": "auto"}, "`script` (Thai) matches nothing"),
        ({"keep": "다"}, "at least twice and pass `keep` (다)"),
        ({"keep": "[가-"}, "not a regular expression"),
        ({"script": "Japanese"}, "Japanese is three"),
        ({"script": "Han}|{"}, "not the name of a script"),
        ({"add": 1_000_000, "method": "sentencepiece"}, "too small for 1000000 new tokens"),
        ({"sample": 1e-5}, "holds no text"),
        ({"special": "<|eot_id|>"}, "is a token already"),
        ({"special": "<ä>"}, "would decode as"),
        ({"special": "TOOL"}, "ordinary text would give it"),
    ],
)
def test_what_cannot_be_learned_is_named(bases, tmp_path, settings, message):
    assert message in refusal(bases["llama3"], tmp_path / "out", VALID, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"corpus": "a.txt"}, "Say what to add"),
        ({"add": 5}, "need a `corpus`"),
        ({"add": "4k", "corpus": "a.txt"}, "such as 4000, or auto"),
        ({"add": True, "corpus": "a.txt"}, "such as 4000, or auto"),
        ({"add": 5, "corpus": "a.txt", "transplant": True}, "as it is"),
        ({"words": "a.txt", "script": "Thai"}, "need `add`"),
        ({"words": "a.txt", "replay": "b.txt"}, "needs `prune`"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        validate(ExpandConfig, {"model": "base", **settings}, "test")


def test_weights_are_shares_of_the_text_whatever_the_files_sizes(bases, tmp_path):
    thai = write_documents(tmp_path / "thai.jsonl", [made_up_text("Thai", 600, 0)], field="body")

    def thai_tokens(name, weight):
        corpus = [{"path": str(thai), "text_field": "body", "weight": weight}, str(KOREAN)]
        texts = new_texts(expanded(bases["llama2"], tmp_path / name, corpus, 100), tmp_path / name)
        return sum(bool(regex.search(r"\p{Thai}", text)) for text in texts)

    assert thai_tokens("little", 0.02) < thai_tokens("by size", None) < thai_tokens("equal", 1) < thai_tokens("most", 9)


@pytest.mark.parametrize("family", ["gpt2", "llama2"])
@pytest.mark.parametrize("add", [None, 100])
def test_listed_words_become_one_token_each(bases, tmp_path, capsys, family, add):
    words = ["대한민국", "päivää", "ภาษา", "🙂🙂", "the"]
    (tmp_path / "words.txt").write_text("\r\n\r\n ".join([*words, "New York"]), encoding="utf-8-sig")
    result = expanded(
        bases[family], out := tmp_path / "out", VALID if add else [], add, words=str(tmp_path / "words.txt")
    )
    tokenizer = tokenizer_of(out)
    [[*start]] = tokenizer.encode(["a\n"])
    for word in words:
        assert len(tokenizer.encode([f"a {word}"])[0]) == 2
        assert len(tokenizer.encode([f"a\n{word}"])[0]) == len(start) + 1
    assert unreachable(out, range(result["first_new_id"], tokenizer.size)) == []
    assert "cuts 1 of the listed words" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no words"),
        ("서울".encode("cp949"), "not UTF-8"),
        ("a\nb".encode("utf-16-le"), "line 1 is not a word"),
        (b"a\nword\t12", "line 2 is not a word"),
        (b"a\n" * 5_000_001, "over the limit"),
        (b"in", "is one token already"),
    ],
    ids=range(6),
)
def test_a_bad_word_list_is_named(bases, tmp_path, data, message):
    (tmp_path / "words.txt").write_bytes(data)
    assert message in refusal(bases["gpt2"], tmp_path / "out", [], None, words=str(tmp_path / "words.txt"))


def test_special_tokens_alone_need_no_corpus_and_reach_every_config(tmp_path):
    base = FAMILIES["qwen"](tmp_path / "base")
    write_json(base / "added_tokens.json", {"<|endoftext|>": 500})
    write_json(base / "special_tokens_map.json", {"additional_special_tokens": ["<|im_start|>"]})
    result = expanded(base, out := tmp_path / "out", [], None, special=["<a>", "<b>"])
    assert (result["added"], result["first_new_id"], result["vocab_size"]) == (2, 503, 1024)
    assert tokenizer_of(out).backend.encode("<b><a>").ids == [504, 503]
    assert read_json(out / "added_tokens.json") == {"<|endoftext|>": 500, "<a>": 503, "<b>": 504}
    assert read_json(out / "special_tokens_map.json")["additional_special_tokens"] == ["<|im_start|>", "<a>", "<b>"]
    assert read_json(out / "tokenizer_config.json")["added_tokens_decoder"]["504"]["content"] == "<b>"


@pytest.mark.parametrize(("family", "method"), [("gpt2", "bpe"), ("llama2", "bpe"), ("llama3", "sentencepiece")])
def test_a_point_of_the_curve_is_what_that_budget_gives(bases, tmp_path, family, method):
    base = bases[family]
    auto = expanded(base, tmp_path / "auto", add="auto", method=method, valid=str(VALID))
    assert [point["added"] for point in auto["curve"] if point["chosen"]] == [auto["added"]] == [1000]
    point = next(point for point in auto["curve"] if point["added"] == 250)
    result = expanded(base, out := tmp_path / "250", add=250, method=method)
    for name, file in (("corpus", KOREAN), ("valid", VALID)):
        measured = tokens_per_kilobyte(tokenizer_of(out), read_corpus(file))
        assert point["tokens_per_kilobyte"][name] == pytest.approx(measured, rel=1e-3)
    assert (point["vocab_size"], point["added_parameters"]) == (result["vocab_size"], values(out) - values(base))


def values(folder):
    return sum(tensor.size for tensor in load_tensors(folder).values())


def test_a_tied_model_pays_for_one_matrix(tmp_path):
    base = tiny_model(tmp_path / "base", tie_word_embeddings=True)
    last = expanded(base, tmp_path / "out", VALID, 100)["curve"][-1]
    assert last["added_parameters"] == values(tmp_path / "out") - values(base) == 128 * 32


@pytest.mark.parametrize(
    ("start", "savings", "chosen"),
    [(1e7, [1e6, 2e5, 8e4, 8e4], 2000), (1e5, [5e4, 11e3, 9e3], 2000), (1e7, [10, 10], 1000), (1e7, [1e6] * 3, 3000)],
)
def test_auto_stops_at_the_first_thousand_that_gains_too_little(start, savings, chosen):
    assert worthwhile(start - np.cumsum([0, *np.repeat(savings, 1000) / 1000])) == chosen


@pytest.mark.parametrize(("budget", "chosen"), [(1e4, 1000), (1e5, 2000), (1e6, 3000), (1e12, 3000)])
def test_auto_adds_only_tokens_that_training_will_see(budget, chosen):
    savings = [4e6, 1e6, 2e5]  # in 100,000 tokens, the second thousand occur 20 times each, and the third 4 times
    assert worthwhile(1e7 - np.cumsum([0, *np.repeat(savings, 1000) / 1000]), budget) == chosen


def test_a_finished_run_does_not_pass_for_one_on_other_text(bases, tmp_path):
    words, corpus, out = tmp_path / "words.txt", tmp_path / "corpus.txt", tmp_path / "out"

    def run(listed, text):
        words.write_text(listed, encoding="utf-8")
        corpus.write_text(text, encoding="utf-8")
        return expanded(bases["gpt2"], out, corpus, 1, words=str(words))

    assert run("서울", "하나 하나") == run("서울", "하나 하나")
    for file, changed in {"words.txt": ("부산", "하나 하나"), "corpus.txt": ("서울", "하나 하나 둘")}.items():
        with pytest.raises(InputError, match=f"{file} has changed"):
            run(*changed)
    # A killed run has neither a config nor a result.
    (out / "config.json").unlink()
    record = read_json(out / ".graft" / "job.json")
    write_json(out / ".graft" / "job.json", {key: record[key] for key in record.keys() - {"result", "finish_id"}})
    assert run("부산", "하나 하나") == run("부산", "하나 하나")
