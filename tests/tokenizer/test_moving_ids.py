"""Pruning and transplants, the two changes after which old ids mean something else."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from graft.commands.merge import MergeConfig, merge
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.token_strings import token_bytes
from tests.support.files import amend
from tests.support.tiny import SAMPLE, load_tensors, read_json, write_json
from tests.tokenizer.bases import any_text, expanded, refusal, tokenizer_of, unreachable
from tests.tokenizer.families import FAMILIES, write_documents

KOREAN = SAMPLE / "ko.valid.jsonl"
REPLAY = "The people of the city were working there."
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module", params=["llama3", "qwen", "llama2", "gemma"])
def pruned(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    base, out = FAMILIES[request.param](folder / "base"), folder / "out"
    write_json(base / "config.json", read_json(base / "config.json") | {"pad_token_id": 420, "sep_token_id": -1})
    replay = write_documents(folder / "replay.jsonl", [REPLAY])
    result = expanded(base, out, KOREAN, 100, prune=True, replay=str(replay))
    old_ids = read_json(out / "graft_id_map.json")["old_ids"]
    return SimpleNamespace(
        base=base, out=out, result=result, old=tokenizer_of(base), new=tokenizer_of(out), old_ids=old_ids
    )


def test_kept_tokens_take_their_embeddings_along(pruned):
    kept = pruned.old_ids[:-100]
    assert pruned.old_ids[-100:] == [None] * 100
    assert 100 < pruned.result["pruned"] == pruned.old.size - len(kept)
    assert [*map(pruned.old.backend.id_to_token, kept)] == [*map(pruned.new.backend.id_to_token, range(len(kept)))]
    old, new = load_tensors(pruned.base), load_tensors(pruned.out)
    for name in (EMBEDDING, HEAD):
        assert len(new[name]) == pruned.result["vocab_size"] == -(-pruned.new.size // 128) * 128
        np.testing.assert_array_equal(new[name][: len(kept)], old[name][kept])
    assert read_json(pruned.out / "graft_vocabulary.json")["first_new_id"] == len(kept)
    assert unreachable(pruned.out, range(len(kept), len(kept) + 100)) == []


def test_replay_text_prompts_and_configs_name_the_same_tokens(pruned):
    def as_before(ids):
        return [pruned.old_ids[index] for index in np.ravel(ids)]

    assert as_before(pruned.new.documents([REPLAY])) == pruned.old.documents([REPLAY])[0]
    prompt = encode_prompt(open_model(pruned.out), pruned.new, REPLAY)
    assert as_before(prompt) == encode_prompt(open_model(pruned.base), pruned.old, REPLAY)
    for name in ("config.json", "generation_config.json"):
        old, new = read_json(pruned.base / name), read_json(pruned.out / name)
        for key in old.keys() & {"bos_token_id", "eos_token_id", "pad_token_id"}:
            assert as_before(new[key]) == np.ravel(old[key]).tolist()
        assert new.get("sep_token_id") == old.get("sep_token_id")
    for index, entry in read_json(pruned.out / "tokenizer_config.json").get("added_tokens_decoder", {}).items():
        assert pruned.new.backend.id_to_token(int(index)) == entry["content"]
    texts = list(read_corpus(KOREAN))
    rate = 1000 * sum(map(len, pruned.new.encode(texts))) / len("".join(texts).encode())
    assert rate == pytest.approx(pruned.result["tokens_per_kilobyte"]["corpus"]["after"], rel=0.01)


@settings(max_examples=25)
@given(text=any_text)
def test_any_text_still_decodes_as_before(pruned, text):
    [old], [new] = pruned.old.encode([text]), pruned.new.encode([text])
    assert pruned.new.decode(new) == pruned.old.decode(old)
    if (file := pruned.out / "tokenizer.model").exists():
        assert SentencePieceProcessor(str(file)).encode(text) == new


@pytest.mark.parametrize("pruned", ["llama3"], indirect=True)
def test_a_merge_with_the_base_must_match_embeddings_by_their_tokens(pruned, tmp_path):
    models = [{"model": str(model), "parameters": {"weight": 1}} for model in (pruned.out, pruned.base)]
    with pytest.raises(InputError, match="ids mean different tokens"):
        merge(MergeConfig(merge_method="linear", models=models), tmp_path / "refused")
    merge(MergeConfig(merge_method="linear", models=models, tokenizer={"source": str(pruned.out)}), tmp_path / "out")
    rows = [load_tensors(folder)[EMBEDDING][: pruned.new.size] for folder in (tmp_path / "out", pruned.out)]
    np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize(("own", "theirs"), [("llama2", "llama3"), ("llama3", "llama2")])
def test_a_transplant_gives_the_donors_ids_and_keeps_the_embeddings_of_shared_tokens(tmp_path, own, theirs):
    base, donor, out = FAMILIES[own](tmp_path / "base"), tmp_path / "donor", tmp_path / "out"
    (base / "chat_template.jinja").unlink(missing_ok=True)
    expanded(FAMILIES[theirs](tmp_path / "seed"), donor, KOREAN, 100)
    result = expanded(base, out, [], None, transplant=True, donor=str(donor), valid=str(KOREAN))
    old, new, texts = tokenizer_of(base), tokenizer_of(out), [*read_corpus(KOREAN), REPLAY]
    assert new.documents(texts) == tokenizer_of(donor).documents(texts)
    assert (new.stop_ids, read_json(out / "config.json")["eos_token_id"]) == (tokenizer_of(donor).stop_ids, new.eos)
    assert result["tokens_per_kilobyte"]["valid"]["after"] < 0.7 * result["tokens_per_kilobyte"]["valid"]["before"]
    for name in ("tokenizer.model", "chat_template.jinja"):
        assert (out / name).exists() == (donor / name).exists()
    assert not (out / "graft_vocabulary.json").exists()

    before, after = (load_tensors(folder)[EMBEDDING] for folder in (base, out))
    ids = {data: index for index, data in token_bytes(old.backend).items()}
    for index, data in token_bytes(new.backend).items():
        if data in ids or not data.isascii():  # the base has only bytes for Korean
            pieces = [ids[data]] if data in ids else [ids[bytes([byte])] for byte in data]
            np.testing.assert_allclose(after[index], before[pieces].mean(axis=0), atol=1e-6)
    np.testing.assert_array_equal(after[[new.bos, new.eos]], before[[old.bos, old.eos]])


@pytest.mark.parametrize(("own", "theirs"), [("llama3", "qwen"), ("qwen", "llama3"), ("qwen", "llama2")])
def test_a_chat_model_keeps_its_template_and_stop_tokens_through_a_transplant(tmp_path, own, theirs):
    base, donor, out = FAMILIES[own](tmp_path / "base"), tmp_path / "donor", tmp_path / "out"
    if own == "qwen":
        tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
        tokenizer.add_tokens(["<think>", "<|user|>", "<unused>"])
        tokenizer.save(str(base / "tokenizer.json"))
        template = "<|im_start|>{{ '<|' + messages[0].role + '|>' }}<|im_end|><think>{{ eos_token }}"
        amend(base / "tokenizer_config.json", chat_template=template, bos_token=None)
    expanded(FAMILIES[theirs](tmp_path / "seed"), donor, KOREAN, 20)
    expanded(base, out, [], None, transplant=True, donor=str(donor))
    old, new, old_ids = tokenizer_of(base), tokenizer_of(out), read_json(out / "graft_id_map.json")["old_ids"]

    assert TokenizerFiles(open_model(out)).chat_templates == TokenizerFiles(open_model(base)).chat_templates
    before = [index for index in encode_prompt(open_model(base), old, "a") if index >= 500]
    after = [old_ids[index] for index in encode_prompt(open_model(out), new, "a")]
    assert [index for index in after if index and index >= 500] == before
    assert sorted(old_ids[index] for index in new.stop_ids) == sorted(old.stop_ids)
    assert old_ids[new.eos] == old.eos == old_ids[read_json(out / "config.json")["eos_token_id"]]
    assert new.encode([REPLAY]) == tokenizer_of(donor).encode([REPLAY])
    if own == "qwen":
        assert new.backend.decode([new.backend.token_to_id("<think>")], skip_special_tokens=True) == "<think>"
        assert new.backend.token_to_id("<unused>") is None


def test_a_transplant_needs_a_donor_with_other_tokens(tiny, tmp_path):
    assert "has no `donor`" in refusal(tiny, tmp_path / "out", [], None, transplant=True)
    assert "has no token that" in refusal(tiny, tmp_path / "out", [], None, transplant=True, donor=str(tiny))
