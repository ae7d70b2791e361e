import dataclasses
import gzip
import json
import math
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from upath import UPath

from graft.core import progress
from graft.core.errors import InputError, JobError
from graft.core.hosts import THIS_PROCESS
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import DamagedCache, DataSource, Mix, Mixture, blocks, cache, encoding, sample, tokens
from graft.trainer.data.encoders import TextEncoder
from graft.trainer.data.held_out import HeldOut, hash_corpora, read_hashes
from graft.trainer.data.mixture import document_lengths
from graft.trainer.data.pins import Pin
from tests.core.test_corpus import WRITERS, as_jsonl
from tests.trainer.data.support import BackwardHosts, documents, files, tokenized, write

TEXTS = [f"Document {number}: " + "가나다 word " * (number % 7) for number in range(60)] + ["long text " * 400]
MANY = [f"{number} " + "word " * (number * 7 % 23) for number in range(3000)]


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(cache, "PART_TOKENS", 500)
    monkeypatch.setattr(tokens, "CHECKED_TOKENS", 70)
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 600)
    monkeypatch.setattr(blocks, "MIN_BLOCK_BYTES", 500)


@pytest.fixture
def large(monkeypatch):
    """Makes some kilobytes count as a large source."""
    sizes = {"FILE_BYTES": 10, "WHOLE_BYTES": 8000, "FIRST_ROUND_BYTES": 4000, "FIRST_ROUND_BLOCKS": 8}
    for name, size in sizes.items():
        monkeypatch.setattr(blocks, name, size)
    monkeypatch.setattr(cache, "PART_TOKENS", 20_000)


@pytest.fixture
def encoded(monkeypatch):
    """Every text that is tokenized."""
    texts, documents = [], Tokenizer.documents
    monkeypatch.setattr(Tokenizer, "documents", lambda self, batch: texts.extend(batch) or documents(self, batch))
    return texts


def run(folder, tokenizer, hosts=THIS_PROCESS, into="cache", tokens=math.inf, held_out=None, pattern="*.jsonl", **keys):
    pin = Pin.of(DataSource(path=f"{folder}/{pattern}", **keys))
    return tokenized(pin, tokenizer, folder / into, tokens, hosts, held_out)


def numbers(source, tokenizer):
    return [int(tokenizer.decode(document[1:-1]).split()[0]) for document in documents(source)]


@pytest.mark.parametrize("hosts", [THIS_PROCESS, BackwardHosts()])
def test_a_small_source_is_its_files_documents_in_order(folder, tokenizer, hosts):
    for number, texts in enumerate([TEXTS[:1], [], TEXTS[1:40], TEXTS[40:42], TEXTS[42:], []]):
        write(folder / f"{number}.jsonl", texts)
    source = pickle.loads(pickle.dumps(run(folder, tokenizer, hosts, tokens=1)))
    assert documents(source) == tokenizer.documents(TEXTS)


KINDS = WRITERS | {
    "a.jsonl.gz": lambda texts: gzip.compress(as_jsonl(texts), 0),
    "a.txt": lambda texts: b"\xef\xbb\xbf" + "\r\n".join(texts).encode(),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_budget_takes_an_even_prefix_of_one_order_that_has_every_document_once(
    tmp_path, tokenizer, large, encoded, name
):
    (tmp_path / name).write_bytes(KINDS[name](MANY))
    keys = {"pattern": name, "format": "lines" if name == "a.txt" else "text"}
    small = numbers(run(tmp_path, tokenizer, tokens=16_000, **keys), tokenizer)
    assert len(encoded) < 1000 and len({number * 4 // len(MANY) for number in small}) == 4
    everything = numbers(run(tmp_path, tokenizer, **keys), tokenizer)
    assert everything[: len(small)] == small and sorted(everything) == list(range(len(MANY)))
    assert len(encoded) == len(MANY)
    hosts = BackwardHosts()
    assert numbers(run(tmp_path, tokenizer, hosts, into="other", **keys), tokenizer) == everything
    assert len(hosts.tasks) >= 2 * hosts.count - 1  # for the first round, and for the rest


def test_files_that_cannot_seek_are_drawn_by_their_sizes_and_most_are_never_opened(
    tmp_path, tokenizer, large, monkeypatch
):
    monkeypatch.setattr(blocks, "SCANNED_BYTES", 0)
    for number in range(100):
        (tmp_path / f"{number:03}.csv").write_bytes(
            WRITERS["a.csv"]([f"{number} word"] * (300 if number < 50 else 100))
        )
    opened, open_stream = set(), blocks.open_stream
    monkeypatch.setattr(blocks, "open_stream", lambda path, size: opened.add(path.name) or open_stream(path, size))
    drawn = Counter(
        number // 25 for number in numbers(run(tmp_path, tokenizer, tokens=7000, pattern="*.csv"), tokenizer)
    )
    assert len(opened) < 50 and len(drawn) == 4
    assert 2 < (drawn[0] + drawn[1]) / (drawn[2] + drawn[3]) < 4.5


def test_the_order_of_blocks_is_that_of_the_stored_format(monkeypatch):
    monkeypatch.undo()
    sizes = {"a.jsonl": 3 << 20, "b.jsonl.zst": 40 << 20, "c.parquet": 1 << 20, "d.txt": 5000}
    found = blocks.Blocks([blocks.CorpusFile(name, size, "") for name, size in sizes.items()], DataSource(path="a"))
    assert found.counts.tolist() == [96, 320, 128, 1]
    assert found.order[:12].tolist() == [480, 96, 88, 97, 98, 432, 99, 33, 100, 512, 101, 102]
    assert found.rounds[:2] == [32, 64] and found.rounds[-6:] == [324, 364, 409, 460, 517, 545]


def test_text_that_compresses_very_well_is_not_tokenized_whole(tmp_path, tokenizer, large, encoded):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(as_jsonl([f"{n} " + "word " * 99 for n in range(1000)])))
    run(tmp_path, tokenizer, tokens=5000, pattern="*.gz")
    assert len(encoded) < 100


def test_a_larger_budget_keeps_the_sequences_of_a_smaller_one(tmp_path, tokenizer, large):
    write(tmp_path / "a.jsonl", MANY)
    batches = [
        Mixture({0: run(tmp_path, tokenizer, tokens=budget)}, Mix(16, ((0, 1),)), 0).batch(range(500)).tokens
        for budget in (500 * 16 + 1, 40_000, math.inf)
    ]
    np.testing.assert_array_equal(batches[0], batches[1])
    np.testing.assert_array_equal(batches[0], batches[2])


def test_text_is_tokenized_once_for_each_tokenizer_field_and_content(folder, tokenizer, encoded):
    write(folder / "a.jsonl", ["one"])
    first = run(folder, tokenizer)
    write(folder / "a.jsonl", ["one"])
    assert run(folder, tokenizer, weight=2) == first
    assert encoded == ["one"]
    run(folder, tokenizer, text_field="title")
    run(folder, dataclasses.replace(tokenizer, adds_bos=False))
    tokenizer.backend.add_tokens(["one"])
    run(folder, tokenizer)
    write(folder / "a.jsonl", ["two"])
    run(folder, tokenizer)
    assert encoded == ["one", "a title", "one", "one", "two"]


def test_a_copy_uses_the_cache_and_an_edit_of_the_same_size_is_tokenized_alone(tmp_path, tokenizer, large, encoded):
    write(tmp_path / "a.jsonl", MANY)
    last = numbers(run(tmp_path, tokenizer), tokenizer)[-1]
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    encoded.clear()
    run(tmp_path, tokenizer, pattern="b.jsonl")
    assert not encoded
    edited = [text.replace(" ", "!") if number == last else text for number, text in enumerate(MANY)]
    write(tmp_path / "b.jsonl", edited)
    assert tokenizer.decode(documents(run(tmp_path, tokenizer, pattern="b.jsonl"))[-1][1:-1]) == edited[last]
    assert 0 < len(encoded) < 30


@pytest.mark.parametrize("writer", ["write_part", "write_json"])
def test_a_job_stopped_at_every_write_ends_with_the_same_tokens(tmp_path, tokenizer, encoded, monkeypatch, writer):
    write(tmp_path / "a.jsonl", TEXTS)
    real, allowed = getattr(cache, writer), []

    def write_once(*arguments, **keys):
        allowed.pop()
        real(*arguments, **keys)

    monkeypatch.setattr(cache, writer, write_once)
    for attempts in range(1, 20):  # noqa: B007
        allowed[:] = [True]
        encoded.clear()
        try:
            source = run(tmp_path, tokenizer)
            break
        except IndexError:
            continue
    assert attempts > 2 and len(encoded) < 30
    assert documents(source) == tokenizer.documents(TEXTS)


@pytest.mark.parametrize("damage", [lambda part: part.unlink(), lambda part: part.write_bytes(b"1234")])
def test_a_lost_or_short_part_is_made_again(folder, tokenizer, damage):
    write(folder / "a.jsonl", TEXTS)
    source = run(folder, tokenizer)
    damage(source.folder / source.parts[1].name)
    assert documents(run(folder, tokenizer)) == tokenizer.documents(TEXTS)


def test_any_range_reads_as_that_part_of_the_whole(tmp_path, tokenizer, large):
    write(tmp_path / "a.jsonl", MANY[:300])
    source = run(tmp_path, tokenizer)
    whole = source.read(0, source.tokens)
    for start in range(0, source.tokens, 67):
        np.testing.assert_array_equal(source.read(start, 540), whole.take(range(start, start + 540), mode="wrap"))


@pytest.mark.parametrize(
    "damage", [lambda data: bytes(len(data)), lambda data: data[284:568] + data[:284] + data[568:]]
)
def test_zeroed_or_misplaced_tokens_are_never_read_and_are_made_again(folder, tokenizer, damage):
    write(folder / "a.jsonl", TEXTS)
    source = run(folder, tokenizer)
    part = source.folder / source.parts[1].name
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(DamagedCache, match=r"00001\.tokens is damaged"):
        documents(source)
    assert documents(run(folder, tokenizer)) == tokenizer.documents(TEXTS)


def test_tokens_are_as_private_as_their_text(tmp_path, tokenizer):
    for name in "abc":
        write(tmp_path / f"{name}.jsonl", ["one"])
    (tmp_path / "b.jsonl").chmod(0o600)
    source = run(tmp_path, tokenizer)
    part = source.folder / source.parts[0].name
    assert (part.stat().st_mode & 0o777, part.parent.stat().st_mode & 0o777) == (0o600, 0o700)


@pytest.mark.parametrize("text", ["two", "another"])
def test_a_file_that_changes_after_pinning_is_refused(folder, tokenizer, text):
    write(folder / "a.jsonl", ["one"])
    pin = Pin.of(DataSource(path=f"{folder}/a.jsonl"))
    pin.learn([0])
    write(folder / "a.jsonl", [text])
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        tokenized(pin, tokenizer, folder / "cache")


def test_a_bad_line_and_an_empty_source_are_named(folder, tokenizer, large):
    write(folder / "a.jsonl", [" "])
    with pytest.raises(InputError, match=r"\*\.jsonl holds no text"):
        run(folder, tokenizer)
    write(folder / "a.jsonl", [*MANY[:700], 7, *MANY[:5]])
    with pytest.raises(InputError, match=r"(?s)a\.jsonl, line 701: .*on_bad_record: skip"):
        run(folder, tokenizer)


@pytest.mark.parametrize(
    ("name", "bad"), [("a.jsonl", b'{"text": \n[]\n{"text": "\xff"}\n'), ("a.csv", b'1\n1,"a" b\n1,\xff\n')]
)
def test_null_records_are_counted_and_malformed_ones_skipped_up_to_a_share(tmp_path, tokenizer, name, bad):
    (tmp_path / name).write_bytes(WRITERS[name]([*TEXTS[:60], None, " "]) + bad)
    source = run(tmp_path, tokenizer, pattern=name, on_bad_record="skip")
    assert documents(source) == tokenizer.documents(TEXTS[:60])
    assert source.counts == {"records": 65, "empty": 2, "malformed": 3}
    with pytest.raises(InputError, match=r"line \d+ "):
        run(tmp_path, tokenizer, pattern=name)
    with pytest.raises(InputError, match=r"3 of the 65 records .* malformed. The first: .*, line \d+"):
        run(tmp_path, tokenizer, pattern=name, on_bad_record="skip", max_bad_share=0.02)


def test_held_out_documents_and_all_their_copies_stay_out(tmp_path, tokenizer):
    write(tmp_path / "a.jsonl", MANY[:500] * 2)
    write(tmp_path / "valid.ndjson", [f" {text}\n" for text in MANY[495:505]])
    held_out = HeldOut(read_hashes(hash_corpora([str(tmp_path / "valid.ndjson")], "text")), fraction=0.1)
    source = run(tmp_path, tokenizer, held_out=held_out)
    kept = Counter(numbers(source, tokenizer))
    assert set(kept.values()) == {2} and max(kept) < 495 and 425 < len(kept) < 465
    assert source.counts == {"records": 1000, "in_valid": 10, "held_out": 2 * (495 - len(kept))}
    with pytest.raises(InputError, match=r"Every document .* is held out"):
        run(tmp_path, tokenizer, held_out=held_out, pattern="valid.ndjson")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_token_ids_are_taken_as_they_are(tmp_path, tokenizer, name):
    (tmp_path / name).write_bytes(WRITERS[name]([[5, 6, 0], None, [], [383]], "input_ids"))
    assert documents(run(tmp_path, tokenizer, pattern=name, format="tokens")) == [[5, 6, 0], [383]]
    (tmp_path / name).write_bytes(WRITERS[name]([[5], [384]], "input_ids"))
    with pytest.raises(InputError, match="2 has the token id 384"):
        run(tmp_path, tokenizer, pattern=name, format="tokens")


def test_padding_and_labels_of_token_ids_count_as_in_transformers(tmp_path, tokenizer):
    record = {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record), encoding="utf-8")
    batch = Mixture({0: run(tmp_path, tokenizer, format="tokens")}, Mix(3, ((0, 1),)), 0).batch([0])
    assert (batch.tokens.tolist(), batch.targets.tolist()) == ([[5, 6, 7]], [[-1, 7, -1]])


def test_the_lines_of_a_held_out_text_file_stay_out(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("1 one\n2 two\n3 three", encoding="utf-8")
    (tmp_path / "valid.txt").write_text("2 two\n4 four", encoding="utf-8")
    held_out = HeldOut(read_hashes(hash_corpora([str(tmp_path / "valid.txt")], "text")))
    assert numbers(run(tmp_path, tokenizer, held_out=held_out, pattern="a.txt", format="lines"), tokenizer) == [1, 3]


def test_a_sample_estimates_the_tokens_of_a_large_compressed_source(tmp_path, tokenizer, large, monkeypatch):
    monkeypatch.setattr(blocks, "SCANNED_BYTES", 0)
    monkeypatch.setattr(sample, "SAMPLE_BLOCKS", 10)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(as_jsonl(MANY), 0))
    pin = Pin.of(DataSource(path=tmp_path / "a.jsonl.gz"))
    estimate = sample.sample_source(pin, TextEncoder(pin.source, tokenizer), HeldOut()).tokens
    assert estimate == pytest.approx(sum(map(len, tokenizer.documents(MANY))), rel=0.1)


def test_markers_are_special_tokens_only_if_the_source_says_so(tmp_path, tokenizer):
    write(tmp_path / "a.jsonl", ["<|im_start|>a<|im_end|>" * 100 + "<|endoftext|>\n"])
    [a] = tokenizer.encode(["a"])[0]
    assert documents(run(tmp_path, tokenizer, special_tokens=True)) == [[1, a, 2] * 100 + [0]]
    assert min(documents(run(tmp_path, tokenizer))[0][1:-1]) > 2


def test_tokenizing_stops_before_it_would_fill_the_disk(tmp_path, tokenizer, large, monkeypatch):
    write(tmp_path / "a.jsonl", MANY)
    monkeypatch.setattr("graft.core.storage.free_bytes", lambda path: 50_000)
    run(tmp_path, tokenizer, tokens=5000)
    with pytest.raises(JobError, match="disk is too full"):
        run(tmp_path, tokenizer)


def test_progress_reaches_its_end(tmp_path, tokenizer, monkeypatch):
    write(tmp_path / "a.jsonl", TEXTS)
    events = []
    monkeypatch.setattr(progress, "_listener", events.append)
    run(tmp_path, tokenizer)
    ends = {event.label: event.done / event.total for event in events if event.closed}
    assert ends == {"tokenizing": 1, "text": 1}


def test_short_documents_are_left_out_and_other_caches_stay(tmp_path, tokenizer):
    folder, texts = UPath(tmp_path), [f"{number} " + "long text " * (number * 37 % 200) for number in range(40)]
    write(folder / "a.jsonl", texts)
    everything = tokenizer.documents(texts)
    least = sorted(map(len, everything))[20]
    assert documents(run(folder, tokenizer)) == everything
    earlier = files(folder / "cache")
    selected = run(folder, tokenizer, min_document_tokens=least)
    assert documents(selected) == [document for document in everything if len(document) >= least]
    assert earlier.items() <= files(folder / "cache").items()
    with pytest.raises(InputError, match="no document of 99,999 tokens"):
        run(folder, tokenizer, min_document_tokens=99_999)


def test_the_share_of_tokens_past_a_position_follows_the_documents(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": "long text " * 20}) + "\n") * 50, encoding="utf-8")
    source = run(tmp_path, tokenizer)
    length = source.tokens // 50
    mixture = Mixture({0: source}, Mix(4 * length, ((0, 1),)), 0)
    assert document_lengths(mixture, range(25), 10) == (pytest.approx(1 - 10 / length), length)
    assert document_lengths(mixture, range(25), length).share_past == 0
