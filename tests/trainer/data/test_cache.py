import dataclasses
import json
import pickle

import pytest
from upath import UPath

from graft.core import progress
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import DataSource, cache, encoding, pin_sources, tokenize

TEXTS = [f"Document {number}: " + "가나다 word " * (number % 7) for number in range(60)] + ["long text " * 400]


class BackwardHosts:
    """Pickles work as a cluster does, and ends the tasks in reverse."""

    def spread(self, work, tasks):
        for number, task in reversed(list(enumerate(tasks))):
            yield number, pickle.loads(pickle.dumps(work))(pickle.loads(pickle.dumps(task)))


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(cache, "PART_TOKENS", 500)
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
    damage(source.folder / source.parts[1])
    assert documents(run(folder, tokenizer)) == tokenizer.documents(TEXTS)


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
