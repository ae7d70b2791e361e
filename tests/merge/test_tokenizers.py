"""The output's vocabulary, and the token ids in each of its files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.files import TokenizerFiles
from tests.merge.support import (
    EMBEDDING,
    HEAD,
    TEMPLATE,
    add_tokens,
    average,
    edit_json,
    fine_tune,
    make_chatty,
    merged,
    rename_token,
    run,
)
from tests.support.outside import run_oracle
from tests.support.tiny import VOCABULARY, load_tensors, read_json, write_json


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def learn(folder, *pairs, as_text=False):
    """Ordinary tokens with their merge rules, as continued BPE adds them."""
    data = read_json(folder / "tokenizer.json")
    for pair in pairs:
        data["model"]["vocab"]["".join(pair)] = len(data["model"]["vocab"])
        data["model"]["merges"].append(list(pair))
    if as_text:
        data["model"]["merges"] = [" ".join(pair) for pair in data["model"]["merges"]]
    write_json(folder / "tokenizer.json", data)
    return folder


def grown(folder, seed, by):
    return fine_tune(folder, seed, vocab_size=VOCABULARY + by)


def test_clashing_ids_are_refused_unless_allowed_or_matched_by_token(tmp_path, said):
    a, b = add_tokens(grown(tmp_path / "a", 1, 2), "<x>", "<y>"), add_tokens(grown(tmp_path / "b", 2, 2), "<y>", "<x>")
    with pytest.raises(InputError, match=rf"id {VOCABULARY}: '<x>' in \S+a; '<y>' in \S+b"):
        run(average(a, b), tmp_path / "out")
    rows_a, rows_b = load_tensors(a)[HEAD][-2:], load_tensors(b)[HEAD][-2:]
    out = merged(average(a, b, allow_token_clash=True), tmp_path / "allowed")
    np.testing.assert_allclose(out[HEAD][-2:], (rows_a + rows_b) / 2, atol=1e-7)
    assert any("merged all the same" in text for text in said)
    out = merged(average(a, b, tokenizer_source="union"), tmp_path / "matched")
    np.testing.assert_allclose(out[HEAD][-2:], (rows_a + rows_b[::-1]) / 2, atol=1e-7)


def test_the_first_models_working_template_stays_and_another_is_warned_of(tmp_path, said):
    a = make_chatty(fine_tune(tmp_path / "a", 1))
    run(average(a, make_chatty(fine_tune(tmp_path / "b", 2), "<|im_start|>", 1, "{{ other }}")), tmp_path / "out")
    assert TokenizerFiles(open_model(tmp_path / "out")).chat_templates == {"default": TEMPLATE}
    assert any("different chat templates" in text for text in said)


@pytest.mark.parametrize("base_has_template", [False, True])
def test_a_chat_model_stays_one_by_default(base_has_template, tmp_path):
    base, chat = fine_tune(tmp_path / "base", 0), make_chatty(fine_tune(tmp_path / "chat", 1))
    if base_has_template:  # but does not stop at its end of turn
        edit_json(base / "tokenizer_config.json", chat_template=TEMPLATE)
    run(average(base, chat), tmp_path / "out")
    files = TokenizerFiles(open_model(tmp_path / "out"))
    assert (files.chat_templates, files.generation_config["eos_token_id"]) == ({"default": TEMPLATE}, [2, 0])
    for name, settings in {"declined": average(base, chat, chat_template="none"), "alone": average(base)}.items():
        run(settings, tmp_path / name)
        assert TokenizerFiles(open_model(tmp_path / name)).stop_ids == [0]


def test_a_new_token_gets_the_mean_embedding_unless_zeros_are_asked_for(tmp_path, small_tiles):
    a, b = fine_tune(tmp_path / "a", 1), fine_tune(tmp_path / "b", 2)
    tokenizer = {"tokens": {"<new>": {}, "<zero>": {"source": {"kind": "zero"}}}, "pad_to_multiple_of": 8}
    out = merged(average(a, b, tokenizer=tokenizer), tmp_path / "out")
    for name in (EMBEDDING, HEAD):
        np.testing.assert_allclose(out[name][VOCABULARY], out[name][:VOCABULARY].mean(axis=0), rtol=0.01, atol=1e-7)
        assert not out[name][VOCABULARY + 1].any()


def test_every_tensor_and_size_follows_the_tokenizer(tmp_path):
    def model(name, *tokens):
        size = VOCABULARY + len(tokens)
        tables = {"model.embed_tokens_per_layer.weight": (size, 2), "lm_head.bias": (size,)}
        tables = {key: np.indices(shape)[0].astype(np.float32) for key, shape in tables.items()}
        changes = {"model_type": "new", "vocab_size": size, "vocab_size_per_layer_input": size}
        return add_tokens(fine_tune(tmp_path / name, 1, edit=lambda t: t.update(tables), **changes), *tokens)

    out = merged(average(model("a", "<x>"), model("b", "<y>", "<x>"), tokenizer_source="union"), tmp_path / "out")
    expected = [VOCABULARY + 0.5, VOCABULARY]
    assert out["lm_head.bias"][-2:].tolist() == out["model.embed_tokens_per_layer.weight"][-2:, 0].tolist() == expected
    assert read_json(tmp_path / "out" / "config.json")["vocab_size_per_layer_input"] == VOCABULARY + 2


def test_a_table_that_cannot_follow_the_tokenizer_is_refused_by_name(tmp_path):
    table = {"model.token_table": np.zeros((2, VOCABULARY), np.float32)}
    model = fine_tune(tmp_path / "m", 1, edit=lambda tensors: tensors.update(table))
    run(average(model, tokenizer_source="union"), tmp_path / "same")
    with pytest.raises(InputError, match="token_table"):
        run(average(model, tokenizer={"tokens": {"<x>": {}}}), tmp_path / "out")


@pytest.mark.parametrize("source", ["base", "union"])
def test_padding_embeddings_are_kept_and_new_tokens_take_them_first(source, tmp_path):
    base, tuned = grown(tmp_path / "base", 0, 16), add_tokens(grown(tmp_path / "tuned", 1, 1), "<new>")
    out = merged(average(tuned, base_model=base, tokenizer_source=source), tmp_path / "out")[EMBEDDING]
    assert len(out) == read_json(tmp_path / "out" / "config.json")["vocab_size"] == VOCABULARY + 16
    np.testing.assert_array_equal(out[-15:], load_tensors(base)[EMBEDDING][-15:])
    np.testing.assert_array_equal(
        out[VOCABULARY], load_tensors(tuned if source == "union" else base)[EMBEDDING][VOCABULARY]
    )


def test_generation_config_is_carried_with_its_ids_moved(tmp_path):
    base, other = add_tokens(grown(tmp_path / "base", 0, 2), "<pad>", "<end>"), grown(tmp_path / "other", 1, 2)
    edit_json(
        base / "generation_config.json", temperature=0.6, pad_token_id=VOCABULARY, suppress_tokens=[VOCABULARY + 1]
    )
    edit_json(base / "config.json", pad_token_id=VOCABULARY)
    (add_tokens(other, "<end>", "<pad>") / "generation_config.json").unlink()
    run(average(other, base_model=base, tokenizer_source=other), tmp_path / "out")
    generation = read_json(tmp_path / "out" / "generation_config.json")
    assert (generation["temperature"], generation["suppress_tokens"]) == (0.6, [VOCABULARY])
    assert generation["pad_token_id"] == read_json(tmp_path / "out" / "config.json")["pad_token_id"] == VOCABULARY + 1


@pytest.mark.parametrize("as_text", [True, False])
def test_a_union_carries_merge_rules_in_the_sources_form(as_text, tmp_path):
    base = add_tokens(learn(grown(tmp_path / "base", 0, 1), as_text=as_text), "<own>")
    a = learn(grown(tmp_path / "a", 1, 2), ("q", "z"), ("qz", "j"), as_text=not as_text)
    b = learn(grown(tmp_path / "b", 2, 1), ("x", "q"))
    out = merged(average(a, b, base_model=base, tokenizer_source="union"), tmp_path / "out")
    tokenizer = tokenizer_of(tmp_path / "out")
    assert tokenizer.encode("<own>qzj").ids == [VOCABULARY, VOCABULARY + 2]
    assert tokenizer.encode("xq").ids == [VOCABULARY + 3]
    np.testing.assert_array_equal(out[HEAD][VOCABULARY + 3], load_tensors(b)[HEAD][VOCABULARY])
    assert "token_type_ids" not in read_json(tmp_path / "out" / "tokenizer_config.json")["model_input_names"]
    merges = read_json(tmp_path / "out" / "tokenizer.json")["model"]["merges"]
    assert {type(merge) for merge in merges} == {str if as_text else list}


def test_a_union_of_different_kinds_of_tokenizer_is_refused(tmp_path):
    other = learn(grown(tmp_path / "other", 1, 1), ("q", "z"))
    edit_json(other / "tokenizer.json", pre_tokenizer={"type": "Metaspace", "replacement": "▁"})
    with pytest.raises(InputError, match="another kind of tokenizer"):
        run(average(fine_tune(tmp_path / "base", 0), other, tokenizer_source="union"), tmp_path / "out")


def test_no_id_in_any_file_is_beyond_the_embeddings(tmp_path, said):
    model = add_tokens(fine_tune(tmp_path / "model", 0), "<unembedded>")
    edit_json(model / "tokenizer_config.json", pad_token="<unembedded>")
    edit_json(model / "generation_config.json", pad_token_id=VOCABULARY)
    with pytest.raises(InputError, match=r"1 ids with no embedding.*<unembedded>.*only 384"):
        run(average(model), tmp_path / "out")

    run(average(model, tokenizer_source="base"), tmp_path / "cut")
    assert "<unembedded>" not in "".join(f.read_text(encoding="utf-8") for f in (tmp_path / "cut").glob("*.json"))
    assert read_json(tmp_path / "cut" / "generation_config.json")["pad_token_id"] is None
    assert len(merged(average(model, tokenizer_source=model), tmp_path / "grown")[HEAD]) == VOCABULARY + 1
    assert any("<unembedded>. They get the mean" in text for text in said)
    with pytest.raises(InputError, match="the output has only 384 embeddings"):
        run(average(model, allow_token_clash=True), tmp_path / "as it is")

    edit_json(fine_tune(model, 0) / "generation_config.json", eos_token_id=[0, 999])
    with pytest.raises(InputError, match=r"`eos_token_id` in the output's generation_config.json would be 999"):
        run(average(model), tmp_path / "out")


def test_embeddings_of_different_lengths_can_be_cut_on_request(tmp_path):
    a, b = fine_tune(tmp_path / "a", 1), grown(tmp_path / "b", 2, 5)
    out = merged(average(b, a, truncate_embeddings=True), tmp_path / "out")
    np.testing.assert_allclose(out[HEAD], (load_tensors(a)[HEAD] + load_tensors(b)[HEAD][:-5]) / 2, atol=1e-7)
    assert read_json(tmp_path / "out" / "config.json")["vocab_size"] == VOCABULARY


def test_auto_takes_the_most_common_template_and_is_refused_if_it_cannot_stop(tmp_path):
    odd = make_chatty(fine_tune(tmp_path / "odd", 1), template="{{ messages }} and nothing else")
    template = TEMPLATE.replace("<|im_end|>", "<eot>")
    usual = [rename_token(fine_tune(tmp_path / f"u{i}", i), "<|im_end|>", "<eot>") for i in (2, 3)]
    models = odd, *(make_chatty(model, "<eot>", template=template) for model in usual)
    run(average(*models, tokenizer_source="union", chat_template="auto"), tmp_path / "out")
    assert (tmp_path / "out" / "chat_template.jinja").read_text(encoding="utf-8") == template
    assert read_json(tmp_path / "out" / "config.json")["eos_token_id"] == VOCABULARY
    with pytest.raises(InputError, match="ends answers with <eot>"):
        run(average(*models, tokenizer_source="base", chat_template="auto"), tmp_path / "base")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "chatlm"}, "no chat template `chatlm`"),
        ({"chat_template": "llama3"}, "which the output's vocabulary lacks"),
        ({"chat_template": "{% for message in messages %}"}, "is not Jinja"),
        ({"tokenizer": {}, "tokenizer_source": "base"}, "not both"),
        ({"tokenizer": {"tokens": {"<x>": {"source": "model"}}}}, "has no embedding for the token '<x>'"),
    ],
)
def test_bad_tokenizer_settings_are_refused(settings, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        run(average(fine_tune(tmp_path / "model", 0), **settings), tmp_path / "out")


def test_transformers_loads_a_sliced_union_and_stops_where_its_template_does(tmp_path):
    def always_ends(tensors):
        tensors[EMBEDDING][:, 0] = 30  # so the last state points along the first axis
        tensors[HEAD][-1, 0] = 50

    base = fine_tune(tmp_path / "base", 0)
    chat = add_tokens(fine_tune(tmp_path / "chat", 1, edit=always_ends, vocab_size=VOCABULARY + 1), "<eot>")
    make_chatty(chat, "<eot>", VOCABULARY, TEMPLATE.replace("<|im_end|>", "<eot>"))
    layers = {"sources": [{"model": model, "layer_range": [0, 2]} for model in (base, chat)]}
    settings = average(tokenizer_source="union", chat_template="auto") | {"models": None, "slices": [layers] * 2}
    run(settings | {"max_shard_size": "100kB"}, tmp_path / "out")
    seen = run_oracle(Path(__file__).with_name("oracle_chat.py"), tmp_path / "out")
    assert (seen["layers"], seen["misfits"], seen["eos"]) == (4, [], VOCABULARY)
    assert (seen["prompt"][0], seen["prompt"][-1], seen["answer"]) == (1, VOCABULARY, [VOCABULARY])


def test_a_model_with_no_tokenizer_borrows_one_only_if_its_embeddings_agree(tmp_path):
    def shift_ids(tensors):
        tensors[EMBEDDING][300:] = np.roll(tensors[EMBEDDING][300:], 1, axis=0)

    other = fine_tune(tmp_path / "other", 2)
    for name, edit in {"related": None, "shifted": shift_ids}.items():
        (fine_tune(tmp_path / name, 1, edit=edit) / "tokenizer.json").unlink()
    run(average(tmp_path / "related", other), tmp_path / "out")
    assert tokenizer_of(tmp_path / "out").get_vocab_size() == VOCABULARY
    with pytest.raises(InputError, match=r"no tokenizer in \S+shifted"):
        run(average(tmp_path / "shifted", other), tmp_path / "refused")


def test_the_unembedded_image_token_of_a_text_only_model_is_no_fault(tmp_path):
    model = add_tokens(fine_tune(tmp_path / "model", 0), "<image>")
    edit_json(model / "tokenizer_config.json", image_token="<image>")
    assert len(merged(average(model), tmp_path / "out")[HEAD]) == VOCABULARY


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast"}, {"padding_side": "left"}),
        ({"tokenizer_class": "LlamaTokenizer", "padding_side": "right"}, {"padding_side": "right"}),
        ({"tokenizer_class": "Qwen2Tokenizer"}, {"pad_token": "<|endoftext|>"}),
        ({"tokenizer_class": "Qwen2Tokenizer", "pad_token": None}, {"pad_token": None}),
    ],
)
def test_a_rebuilt_tokenizer_keeps_what_its_class_implied(stated, expected, tmp_path):
    base, other = fine_tune(tmp_path / "base", 0), add_tokens(grown(tmp_path / "other", 1, 1), "<new>")
    edit_json(base / "tokenizer_config.json", **stated)
    run(average(base, other, tokenizer_source="union"), tmp_path / "out")
    written = read_json(tmp_path / "out" / "tokenizer_config.json")
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert expected.items() <= written.items()


def test_auto_carries_named_templates_and_replaces_those_of_the_base(tmp_path):
    base, chat = fine_tune(tmp_path / "base", 0), make_chatty(fine_tune(tmp_path / "chat", 1))
    for model, name in ((base, "old"), (chat, "tool_use")):
        (model / "additional_chat_templates").mkdir()
        (model / "additional_chat_templates" / f"{name}.jinja").write_text(name, encoding="utf-8")
    twin = shutil.copytree(chat, tmp_path / "twin")
    run(average(base, chat, twin, chat_template="auto"), tmp_path / "out")
    assert TokenizerFiles(open_model(tmp_path / "out")).chat_templates == {"default": TEMPLATE, "tool_use": "tool_use"}


def test_the_bases_tokenizer_stays_as_it_is_if_it_cannot_end_the_chat_inputs_answers(tmp_path, said):
    base, chat = fine_tune(tmp_path / "base", 1), rename_token(fine_tune(tmp_path / "chat", 2), "<|im_end|>", "<eot>")
    make_chatty(chat, "<eot>", template=TEMPLATE.replace("<|im_end|>", "<eot>"))
    run(average(base, chat, tokenizer_source="base"), tmp_path / "out")
    assert not (tmp_path / "out" / "chat_template.jinja").exists()
    assert read_json(tmp_path / "out" / "generation_config.json")["eos_token_id"] == 0
    assert any("does not take the chat template" in text for text in said)
