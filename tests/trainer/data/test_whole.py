"""Sources as versions 1 and 2 of the token cache hold them."""

import json
import unicodedata

import pytest
from upath import UPath

from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.trainer.data import DamagedCache, DataSource, encoding, whole
from graft.trainer.data.held_out import HeldOut, hash_of
from graft.trainer.data.tokens import tokenizer_key
from graft.trainer.data.whole import WholePin, find_whole, tokenize_whole
from tests.trainer.data.support import BackwardHosts, documents, files, write

TEXTS = [f"{number} " + "long text " * (number * 37 % 200) for number in range(40)]


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(whole, "PART_TOKENS", 5000)
    monkeypatch.setattr(whole, "GROUP_BYTES", 1000)
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 600)


def run(folder, tokenizer, hosts=THIS_PROCESS, into="cache", **keys):
    pin = WholePin.of(DataSource(path=f"{folder}/*.jsonl", **keys))
    return tokenize_whole(pin, tokenizer, UPath(folder / into), hosts, compose=True)


def test_a_source_is_its_files_documents_in_order_and_a_lost_part_is_made_again(folder, tokenizer):
    for number, texts in enumerate([TEXTS[:1], [], TEXTS[1:30], TEXTS[30:]]):
        write(folder / f"{number}.jsonl", texts)
    source = run(folder, tokenizer, BackwardHosts())
    assert documents(source) == tokenizer.documents(TEXTS)
    (source.folder / source.parts[1].name).unlink()
    assert documents(run(folder, tokenizer)) == tokenizer.documents(TEXTS)


def test_a_stopped_job_goes_on_inside_a_document_with_the_same_cache(tmp_path, tokenizer, monkeypatch):
    write(tmp_path / "a.jsonl", TEXTS)
    everything = tokenizer.documents(TEXTS)
    least, commits, confirm = sorted(map(len, everything))[20], iter(range(99)), whole._confirm
    run(tmp_path, tokenizer, into="whole", min_document_tokens=least)

    def cut_at_the_third_part(pinned):
        if next(commits) == 2:
            raise KeyboardInterrupt
        return confirm(pinned)

    monkeypatch.setattr(whole, "_confirm", cut_at_the_third_part)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, tokenizer, min_document_tokens=least)
    selected = run(tmp_path, tokenizer, min_document_tokens=least)
    assert documents(selected) == [document for document in everything if len(document) >= least]
    assert files(tmp_path / "cache") == files(tmp_path / "whole")


@pytest.mark.parametrize(
    ("form", "compose", "is_used"), [("NFC", True, True), ("NFD", True, False), ("NFD", False, True)]
)
def test_version_1_is_used_where_it_has_the_wanted_tokens(tmp_path, tokenizer, form, compose, is_used):
    text, cache = unicodedata.normalize(form, "가나다" * 9), UPath(tmp_path)
    write(tmp_path / "a.jsonl", [text])
    pin, tokens = WholePin.of(DataSource(path=f"{tmp_path}/a.jsonl")), next(encoding.encode([text], tokenizer))
    old = tmp_path / next(whole._groups(cache, tokenizer_key(tokenizer), pin, compose)).version_1_name
    old.mkdir(parents=True)
    tokens.tofile(old / "00000.tokens")
    (old / "index.json").write_text(json.dumps({"parts": [len(tokens)], "pieces": 1, "complete": True}))

    source = tokenize_whole(pin, tokenizer, cache, THIS_PROCESS, compose)
    assert source.parts[0].name.startswith("v1/") == is_used
    assert documents(source) == tokenizer.documents([text if is_used else "가나다" * 9])
    if is_used:
        (old / "00000.tokens").write_bytes(bytes(tokens.nbytes))
        with pytest.raises(DamagedCache):
            documents(source)
        assert documents(tokenize_whole(pin, tokenizer, cache, THIS_PROCESS, compose)) == tokenizer.documents([text])


def test_a_new_run_takes_a_whole_source_from_the_cache_unless_it_must_hold_out_a_part(tmp_path, tokenizer):
    write(tmp_path / "a.jsonl", TEXTS[:3])
    source, cache = DataSource(path=f"{tmp_path}/*.jsonl"), UPath(tmp_path / "cache")
    assert not find_whole(source, tokenizer, cache, HeldOut())
    run(tmp_path, tokenizer)
    assert find_whole(source, tokenizer, cache, HeldOut(frozenset([hash_of(TEXTS[3])])))
    assert not find_whole(source, tokenizer, cache, HeldOut(frozenset([hash_of(TEXTS[2])])))
    assert not find_whole(source, tokenizer, cache, HeldOut(fraction=0.1))


def test_a_file_that_changes_after_pinning_stays_out_of_the_cache(folder, tokenizer):
    write(folder / "a.jsonl", ["one"])
    pin = WholePin.of(DataSource(path=f"{folder}/a.jsonl"))
    write(folder / "a.jsonl", ["another"])
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        tokenize_whole(pin, tokenizer, folder / "cache", THIS_PROCESS, compose=True)
    assert not files(folder / "cache")
