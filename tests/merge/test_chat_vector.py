"""An expanded and trained model, plus the difference between a chat model and their common base."""

import numpy as np
import pytest

from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from tests.merge.support import EMBEDDING, HEAD, METHODS, TEMPLATE, add_tokens, fine_tune, make_chatty, merged, recipe
from tests.support.tiny import VOCABULARY, load_tensors, read_json


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    trained = add_tokens(fine_tune(folder / "trained", 1, vocab_size=VOCABULARY + 8), "가", "나", "다")
    return fine_tune(folder / "base", 0), trained, make_chatty(fine_tune(folder / "chat", 2))


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"passthrough"}))
def test_new_embeddings_come_out_as_trained_by_any_method(method, models, tmp_path):
    base, trained, chat = models
    settings = recipe(method, base, [trained, chat]) | {"tokenizer": {"source": trained}}
    if method == "linear":
        settings["parameters"]["normalize"] = False
    out = merged(settings, tmp_path / "out")
    for name in (EMBEDDING, HEAD):
        np.testing.assert_array_equal(out[name][VOCABULARY:], load_tensors(trained)[name][VOCABULARY:])


def test_the_chat_vector_brings_its_template_and_stop_token(models, tmp_path):
    base, trained, chat = models
    settings = recipe("task_arithmetic", base, [trained, chat], weight=1)
    out = merged(settings | {"tokenizer": {"source": trained}, "chat_template": "auto"}, tmp_path / "out")
    b, t, c = map(load_tensors, models)
    for name in b:
        np.testing.assert_allclose(out[name][:VOCABULARY], t[name][:VOCABULARY] + c[name] - b[name], atol=1e-6)
    model = open_model(tmp_path / "out")
    tokenizer = load_tokenizer(model)
    assert (tokenizer.eos, tokenizer.stop_ids, tokenizer.backend.token_to_id("다")) == (2, {2}, VOCABULARY + 2)
    assert model.config.get("eos_token_id") == model.json("generation_config.json")["eos_token_id"] == 2
    assert model.config.vocab_size == VOCABULARY + 8
    assert read_json(tmp_path / "out" / "tokenizer_config.json")["chat_template"] == TEMPLATE


@pytest.mark.parametrize("with_chat_model", [True, False])
def test_a_base_that_carries_a_template_does_not_keep_answers_from_ending(with_chat_model, models, tmp_path):
    base, trained = (make_chatty(fine_tune(tmp_path / str(i), i), "<|endoftext|>", 0, TEMPLATE + " ") for i in (0, 1))
    settings = recipe("task_arithmetic", base, [trained, *[models[2]] * with_chat_model])
    merged(settings | {"chat_template": "auto"}, tmp_path / "out")
    model = open_model(tmp_path / "out")
    assert model.json("generation_config.json")["eos_token_id"] == (2 if with_chat_model else [2, 0])
    assert (model.json("tokenizer_config.json")["chat_template"] == TEMPLATE) == with_chat_model
