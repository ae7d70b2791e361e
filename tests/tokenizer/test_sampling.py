import gzip
import json
from collections import Counter

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from upath import UPath

from graft.core import corpus, corpus_formats
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.tokenizer.learn import words
from graft.tokenizer.learn.base import read_bpe_tokenizer
from graft.tokenizer.learn.sampling import sample_documents
from graft.tokenizer.learn.words import CorpusFiles, count_corpus
from tests.tokenizer.bases import KOREAN, expanded
from tests.tokenizer.families import made_up_text, write_documents

ROWS = [f"{number} {'한글' * (number % 30)}" for number in range(8000)]


def stored(folder, kind):
    lines = "".join(json.dumps({"text": row}, ensure_ascii=False) + "\r\n" for row in ROWS).encode("utf-8-sig")
    if kind == "parquet":
        parquet.write_table(pyarrow.table({"text": ROWS}), folder / "a.parquet", row_group_size=50)
    elif kind == "txt":
        (folder / "a.txt").write_text("\n".join(ROWS), encoding="utf-8")
    elif kind == "csv":
        (folder / "a.csv").write_text("\n".join(["text", *ROWS]), encoding="utf-8")
    elif kind == "array":
        (folder / "a.json").write_text(json.dumps([{"text": row} for row in ROWS], indent=1), encoding="utf-8")
    elif kind == "jsonl":
        (folder / "a.jsonl").write_bytes(lines)
    else:
        count = 100 if kind == "shards" else 1
        for shard in range(count):
            (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines.splitlines(True)[shard::count]), 1))
    return sorted(UPath(folder).iterdir())


def sampled(files, fraction, seed=0):
    return [row for text in sample_documents(files, "text", fraction, seed) for row in text.splitlines()]


@pytest.mark.parametrize("kind", ["jsonl", "txt", "gzip", "shards", "parquet", "csv", "array"])
def test_a_sample_is_seeded_spread_out_and_of_whole_records(tmp_path, kind):
    files = stored(tmp_path, kind)
    rows = sampled(files, 0.1)
    assert rows == sampled(files, 0.1) != sampled(files, 0.1, seed=1)
    assert 550 < len(rows) == len(set(rows) & set(ROWS)) < 1050
    assert len({int(row.split()[0]) // 2000 for row in rows}) == 4


@settings(max_examples=25)
@given(st.lists(st.integers(1, 2500) | st.sampled_from([1022, 1023, 1024]), min_size=1, max_size=8))
def test_every_line_belongs_to_exactly_one_block(tmp_path_factory, lengths):
    lines = [chr(97 + number) * length for number, length in enumerate(lengths)]
    (path := tmp_path_factory.mktemp("lines") / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    assert sampled([UPath(path)], 1.0) == lines


def test_most_of_a_large_file_and_most_shards_are_never_read(tmp_path, monkeypatch):
    read = Counter()

    def counting(self, buffer, readinto=corpus._TranslatingFile.readinto):
        read[self.path.name] += (count := readinto(self, buffer))
        return count

    monkeypatch.setattr(corpus._TranslatingFile, "readinto", counting)
    assert sampled(stored(tmp_path, "shards"), 0.05)
    assert len(read) == 32
    (large := tmp_path / "large.txt").write_bytes(b"a line of text\n" * 1_000_000)
    assert sampled([UPath(large)], 0.01)
    assert read["large.txt"] < 0.05 * large.stat().st_size


def test_a_bad_row_in_a_sample_is_placed(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "abc"}\n' * 65 + b"broken\n")
    with pytest.raises(InputError, match=r"a\.jsonl from byte 1024, line 2 is not JSON"):
        sampled([UPath(path)], 1.0)


def test_a_text_file_too_long_to_be_a_document_can_be_sampled(tiny, tmp_path, monkeypatch):
    (text := tmp_path / "a.txt").write_text("\n".join(corpus.read_corpus(KOREAN)), encoding="utf-8")
    monkeypatch.setattr(corpus_formats, "MAX_DOCUMENT_CHARACTERS", 10_000)
    for seed in (0, 1):
        assert expanded(tiny, tmp_path / str(seed), text, 100, sample=0.3, seed=seed)["added"] == 100
    assert (tmp_path / "0" / "tokenizer.json").read_bytes() != (tmp_path / "1" / "tokenizer.json").read_bytes()


def test_memory_is_bounded_and_counts_stay_fair_when_every_word_is_new(tiny, tmp_path, monkeypatch, capsys):
    texts = [f"{made_up_text('Japanese', 4, seed)} the" for seed in range(3000)]
    sources, base = (
        [CorpusFiles([UPath(write_documents(tmp_path / "a.jsonl", texts))], "text")],
        read_bpe_tokenizer(open_model(tiny)),
    )
    exact = count_corpus(base, sources)
    monkeypatch.setattr(words, "MAX_WORD_CHARACTERS", 20_000)
    monkeypatch.setattr(words, "MAX_PASSAGE_CHARACTERS", 2_000)
    bounded = count_corpus(base, sources)
    assert sum(map(len, bounded.words)) < 20_100 < sum(map(len, exact.words)) / 4
    assert 1_900 < sum(map(len, bounded.passages)) <= 2_000
    assert bounded.words["Ġthe"] == 3000
    assert sum(len(word) * count for word, count in bounded.words.items()) == pytest.approx(exact.size, rel=0.1)
    assert "rare ones are sampled" in capsys.readouterr().err
