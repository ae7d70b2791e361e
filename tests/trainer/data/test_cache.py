import dataclasses
import json
import pickle
import unicodedata

import numpy as np
import pytest
from upath import UPath

from graft.core import progress
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import DamagedCache, DataSource, cache, document_lengths, encoding, pin_sources, tokenize

TEXTS = [f"Document {number}: " + "가나다 word " * (number % 7) for number in range(60)] + ["long text " * 400]


class BackwardHosts:
    """Pickles work as a cluster does, and ends the tasks in reverse."""

    def spread(self, work, tasks):
        for number, task in reversed(list(enumerate(tasks))):
            yield number, pickle.loads(pickle.dumps(work))(pickle.loads(pickle.dumps(task)))


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(cache, "PART_TOKENS", 500)
    monkeypatch.setattr(cache, "BLOCK_TOKENS", 70)
    monkeypatch.setattr(cache, "GROUP_BYTES", 1000)
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 600)


@pytest.fixture
def encoded(monkeypatch):
    """Every text that is tokenized."""
    texts, documents = [], Tokenizer.documents
    monkeypatch.setattr(Tokenizer, "documents", lambda self, batch: texts.extend(batch) or documents(self, batch))
    return texts


def write(path, texts):
    path.write_bytes("".join(json.dumps({"text": text, "title": "a title"}) + "\n" for text in texts).encode())


def run(folder, tokenizer, hosts=THIS_PROCESS, into="cache", **keys):
    sources = [DataSource(path=f"{folder}/*.jsonl", **keys)]
    return tokenize(sources, pin_sources(sources), tokenizer, folder / into, hosts)[0]


def documents(source):
    found = []
    for token in source.read(0, source.tokens).tolist():
        if token >= 2**31:
            found.append([])
        found[-1].append(token % 2**31)
    return found


def files(folder):
    return {str(file).removeprefix(str(folder)): file.read_bytes() for file in folder.glob("**/*.*")}


@pytest.mark.parametrize("hosts", [THIS_PROCESS, BackwardHosts()])
def test_a_source_is_its_files_documents_in_order(folder, tokenizer, hosts):
    for number, texts in enumerate([TEXTS[:1], [], TEXTS[1:40], TEXTS[40:42], TEXTS[42:], []]):
        write(folder / f"{number}.jsonl", texts)
    source = pickle.loads(pickle.dumps(run(folder, tokenizer, hosts)))
    assert documents(source) == tokenizer.documents(TEXTS)


def test_text_is_tokenized_once_for_each_tokenizer_field_and_content(folder, tokenizer, encoded):
    write(folder / "a.jsonl", ["one"])
    first = run(folder, tokenizer)
    write(folder / "a.jsonl", ["one"])
    assert run(folder, tokenizer, weight=2) == dataclasses.replace(first, weight=2)
    assert encoded == ["one"]
    run(folder, tokenizer, text_field="title")
    run(folder, dataclasses.replace(tokenizer, adds_bos=False))
    tokenizer.backend.add_tokens(["one"])
    run(folder, tokenizer)
    write(folder / "a.jsonl", ["two"])
    run(folder, tokenizer)
    assert encoded == ["one", "a title", "one", "one", "two"]


@pytest.mark.parametrize("writer", ["write_whole", "write_json"])
def test_a_job_stopped_at_every_write_ends_with_the_same_cache(tmp_path, tokenizer, encoded, monkeypatch, writer):
    folder = UPath(tmp_path)
    write(folder / "a.jsonl", TEXTS)
    whole = run(folder, tokenizer, into="whole")
    real, allowed = getattr(cache, writer), []

    def write_once(path, data):
        allowed.pop()
        real(path, data)

    monkeypatch.setattr(cache, writer, write_once)
    for _ in whole.parts[1:]:
        allowed.append(True)
        with pytest.raises(IndexError):
            run(folder, tokenizer)
    monkeypatch.setattr(cache, writer, real)
    encoded.clear()
    run(folder, tokenizer)
    assert 0 < len(encoded) < 4
    assert files(folder / "cache") == files(folder / "whole")


@pytest.mark.parametrize("damage", [lambda part: part.unlink(), lambda part: part.write_bytes(b"1234")])
def test_a_lost_or_short_part_is_made_again(folder, tokenizer, damage):
    write(folder / "a.jsonl", TEXTS)
    source = run(folder, tokenizer)
    damage(source.folder / source.parts[1].name)
    assert documents(run(folder, tokenizer)) == tokenizer.documents(TEXTS)


def test_any_range_reads_as_that_part_of_the_whole(tmp_path, tokenizer):
    write(tmp_path / "a.jsonl", TEXTS)
    source = run(UPath(tmp_path), tokenizer)
    whole = source.read(0, source.tokens)
    for start in range(0, source.tokens, 67):
        np.testing.assert_array_equal(source.read(start, 140), whole.take(range(start, start + 140), mode="wrap"))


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


@pytest.mark.parametrize(
    ("form", "compose", "is_used"), [("NFC", True, True), ("NFD", True, False), ("NFD", False, True)]
)
def test_version_1_is_used_where_it_has_the_wanted_tokens(tmp_path, tokenizer, form, compose, is_used):
    text = unicodedata.normalize(form, "가나다" * 9)
    write(tmp_path / "a.jsonl", [text])
    sources = [DataSource(path=f"{tmp_path}/a.jsonl")]
    pinned, tokens = pin_sources(sources), next(encoding.encode([text], tokenizer))
    key = cache._key(tokenizer.backend.to_str(), tokenizer.start, tokenizer.eos, tokenizer.adds_bos)
    old = tmp_path / next(cache._groups(UPath(tmp_path), key, sources[0], pinned[0], compose)).version_1_name
    old.mkdir(parents=True)
    tokens.tofile(old / "00000.tokens")
    (old / "index.json").write_text(json.dumps({"parts": [len(tokens)], "pieces": 1, "complete": True}))

    [source] = tokenize(sources, pinned, tokenizer, UPath(tmp_path), THIS_PROCESS, compose)
    assert source.parts[0].name.startswith("v1/") == is_used
    assert documents(source) == tokenizer.documents([text if is_used else "가나다" * 9])
    if is_used:
        (old / "00000.tokens").write_bytes(bytes(tokens.nbytes))
        with pytest.raises(DamagedCache):
            documents(source)
        [source] = tokenize(sources, pinned, tokenizer, UPath(tmp_path), THIS_PROCESS, compose)
        assert documents(source) == tokenizer.documents([text])


def test_tokens_are_as_private_as_their_text(tmp_path, tokenizer):
    write(tmp_path / "a.jsonl", ["one"])
    (tmp_path / "a.jsonl").chmod(0o600)
    source = run(UPath(tmp_path), tokenizer)
    part = source.folder / source.parts[0].name
    assert (part.stat().st_mode & 0o777, part.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_file_that_changes_after_pinning_stays_out_of_the_cache(folder, tokenizer):
    write(folder / "a.jsonl", ["one"])
    sources = [DataSource(path=f"{folder}/a.jsonl")]
    pinned = pin_sources(sources)
    write(folder / "a.jsonl", ["another"])
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        tokenize(sources, pinned, tokenizer, folder / "cache", THIS_PROCESS)
    assert not files(folder / "cache")


def test_a_bad_line_and_an_empty_source_are_named(folder, tokenizer):
    write(folder / "a.jsonl", [" "])
    with pytest.raises(InputError, match=r"\*\.jsonl holds no text"):
        run(folder, tokenizer)
    write(folder / "a.jsonl", [*TEXTS, 7])
    with pytest.raises(InputError, match=r"a\.jsonl, line 62"):
        run(folder, tokenizer)


def test_progress_reaches_the_size_of_the_corpus(tmp_path, tokenizer, monkeypatch):
    write(tmp_path / "a.jsonl", TEXTS)
    events, size = [], (tmp_path / "a.jsonl").stat().st_size
    monkeypatch.setattr(progress, "_listener", events.append)
    run(UPath(tmp_path), tokenizer)
    ends = {event.label: (event.done, event.total) for event in events if event.closed}
    assert ends["tokenizing"] == ends["a.jsonl"] == (size, size)


def test_short_documents_are_left_out_also_after_a_cut_and_other_caches_stay(tmp_path, tokenizer, monkeypatch):
    folder, texts = UPath(tmp_path), [f"{number} " + "long text " * (number * 37 % 200) for number in range(40)]
    write(folder / "a.jsonl", texts)
    everything = tokenizer.documents(texts)
    least = sorted(map(len, everything))[20]
    assert documents(run(folder, tokenizer)) == everything
    earlier, commits, confirm = files(folder / "cache"), iter(range(99)), cache.confirm

    def cut_at_the_fourth_part(pinned):
        if next(commits) == 3:
            raise KeyboardInterrupt
        return confirm(pinned)

    monkeypatch.setattr(cache, "confirm", cut_at_the_fourth_part)
    with pytest.raises(KeyboardInterrupt):
        run(folder, tokenizer, min_document_tokens=least)
    selected = run(folder, tokenizer, min_document_tokens=least)
    assert documents(selected) == [document for document in everything if len(document) >= least]
    assert earlier.items() <= files(folder / "cache").items()
    with pytest.raises(InputError, match="no document of 99,999 tokens"):
        run(folder, tokenizer, min_document_tokens=99_999)


def test_the_share_of_tokens_past_a_position_follows_the_documents(tmp_path, tokenizer):
    write(tmp_path / "a.jsonl", ["long text " * 20] * 50)
    source = run(UPath(tmp_path), tokenizer)
    length = source.tokens // 50
    assert document_lengths([source], 4 * length, 10) == (pytest.approx(1 - 10 / length), length)
    assert document_lengths([source], 4 * length, length).share_past == 0
