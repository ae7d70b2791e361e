"""The inits that run the model."""

import json
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.special import log_softmax, logsumexp, softmax

from graft.commands.eval import EvalConfig, evaluate
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.tokenizer.mapping import NEW, VocabMapping
from graft.trainer.compute import ComputeOptions
from graft.trainer.embedding_init.descent import Descent, descend
from graft.trainer.embedding_init.distill import covering, teacher_states
from graft.trainer.embedding_init.frozen import FrozenModel
from graft.trainer.embedding_init.head import HiddenStates, PrincipalAxes, fit_head
from graft.trainer.embedding_init.sample import CalibrationText, Snippets
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.model import forward
from tests.support.exhaustive import exhaustive_only
from tests.support.families import tiny_family_wrapper
from tests.support.outside import SMOL, cached_model, real_corpus
from tests.support.tiny import SAMPLE, VOCABULARY, load_tensors, tiny_config, tiny_model, tiny_tensors
from tests.support.training import load_decoder, single_documents
from tests.tokenizer.bases import expanded

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def bits_per_byte(model, **texts):
    [result] = evaluate(EvalConfig(models=[str(model)], text={name: str(path) for name, path in texts.items()}))[
        "models"
    ]
    return {name: figures["bits_per_byte"] for name, figures in result["text"].items()}


def test_the_layerwise_model_agrees_with_the_trainer_after_ids_have_moved(tiny, monkeypatch):
    """Its states, its loss, the gradient of new embeddings, and the teacher's states."""
    monkeypatch.setattr("graft.trainer.layerwise.VOCAB_BLOCK", 128)
    (decoder, params), random = load_decoder(tiny), np.random.default_rng(0)
    source = np.array([300, NEW, 7, 301, NEW, 5])  # no token of the second block stays
    mapping = VocabMapping(decoder.tokenizer, decoder.tokenizer, source, [[9, 200, 11], [12, 13]], np.ones(6), [])
    frozen = FrozenModel(LayerwiseModel(decoder, "float32", keep_weights=True), mapping)
    new = jnp.asarray(random.normal(0, 0.1, (2, 32)), jnp.float32)
    ids, targets = np.array([[2, 1, 0, 4], [5, 4, 4, 3]]), np.array([[1, 0, 4, 2, 4, 4, 3, 5]])

    def whole(embedding, tokens):
        batch, arch = single_documents(tokens), decoder.architecture
        hidden = forward(arch, ComputeOptions(), params | embedding, batch.tokens, batch.segments, batch.positions)
        return hidden.reshape(-1, 32)

    def student(new):
        return whole({"embed_tokens.weight": params["embed_tokens.weight"][source].at[mapping.new_ids].set(new)}, ids)

    expected, expected_vjp = jax.vjp(jax.jit(student), new)
    x, through_embedding = jax.vjp(lambda new: frozen.embed(ids, {EMBEDDING: new}), new)
    states, vjp = frozen.hidden_states_vjp(x)
    grad = jnp.asarray(random.normal(size=(8, 32)), jnp.float32)
    np.testing.assert_allclose(states, expected, atol=1e-4)
    np.testing.assert_allclose(through_embedding(vjp(grad))[0], expected_vjp(grad)[0], rtol=1e-3, atol=1e-3)

    logits = np.asarray(expected) @ np.asarray(params[HEAD])[source].T
    chosen = np.where(source[targets[0]] == NEW, 0, logits[np.arange(8), targets[0]])
    log_z = logsumexp(logits[:, source != NEW], axis=1)
    np.testing.assert_allclose(frozen.old_logits([states], targets), [log_z, chosen], atol=1e-4)

    in_old_tokens = jax.jit(lambda: whole({}, [[7, 9, 200, 11, 300, 12, 13], [5, 12, 13, 12, 13, 301, 0]]))()
    at_the_same_bytes = np.asarray(in_old_tokens)[[0, 3, 4, 6, 7, 9, 11, 12]]
    np.testing.assert_allclose(teacher_states(frozen, mapping, ids), at_the_same_bytes, atol=1e-4)


def test_the_fit_finds_a_planted_head_and_the_true_frequencies():
    random = np.random.default_rng(0)
    hidden = (random.normal(size=(4096, 16)) * np.geomspace(2, 0.5, 16) + 5).astype(np.float32)
    start, guess = random.normal(0, 0.05, (2, 40, 16)).astype(np.float32)
    logits = np.c_[(hidden - 5) @ (start + 4 * guess).T + random.normal(0, 1, 40), np.full(4096, 3.0)]
    probs = softmax(logits, axis=1)  # the last stands for all old tokens
    drawn = (probs.cumsum(axis=1) < random.random((4096, 1))).sum(axis=1)
    states = HiddenStates(hidden, np.full(4096, 3, np.float32), np.ones(4096, bool))
    frequency, features = probs.mean(axis=0)[:40].astype(np.float32), np.ones((40, 1), np.float32)
    head = fit_head(
        start,
        10 * guess[None],
        features,
        frequency,
        states,
        sparse.csr_array(np.eye(41, 40, dtype=np.float32)[drawn]),
        None,
    )

    fitted = log_softmax(np.c_[hidden @ head.T, states.old_log_z_N], axis=1)
    np.testing.assert_allclose(np.exp(fitted).mean(axis=0)[:40], frequency, rtol=0.1)
    divergence, without_context = ((probs * (np.log(probs) - q)).sum(1).mean() for q in (fitted, np.log(probs.mean(0))))
    assert divergence < without_context / 4


def test_a_target_blends_the_next_token_with_those_that_usually_follow(tiny):
    tokenizer = load_tokenizer(open_model(tiny))
    x, y, z, old = (ids[0] for ids in tokenizer.encode(["1", "2", "3", "4"]))
    source = np.arange(VOCABULARY)
    source[[y, z]] = NEW
    sample = CalibrationText(
        VocabMapping(tokenizer, tokenizer, source, [[x], [x]], np.ones(VOCABULARY), ["12121314"]), seed=0
    )
    snippets = Snippets(np.array([np.resize([x, z, x, old], 65)] * 2), from_corpus=np.array([True, False]))
    in_corpus, in_english = sample.targets(snippets).toarray().reshape(2, 64, 2)[:, :4]
    np.testing.assert_allclose(in_corpus, [[0.8 * 2 / 4, 0.8 * 2 / 4 + 0.2], [0, 0], [0, 0], [0, 0]])
    assert in_english.tolist() == [[0, 1], [0, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("language", ["en", "fi", "ko"])
def test_only_an_english_corpus_lets_its_tokens_into_english(language):
    tokenizer = load_tokenizer(open_model(cached_model(SMOL)))
    texts = list(islice(read_corpus(real_corpus(f"{language}.valid.jsonl.gz")), 30))
    mapping = VocabMapping(tokenizer, tokenizer, np.arange(tokenizer.size), [], np.ones(tokenizer.size), texts)
    assert CalibrationText(mapping, seed=0).is_english == (language == "en")


def test_a_large_model_on_a_cpu_is_tuned_only_if_asked(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("graft.trainer.embedding_init.calibrated.SMALL_MODEL", 0)
    monkeypatch.setattr("graft.trainer.embedding_init.calibrated.FIT_TOKENS", 256)
    for tokens in (None, 512):
        expanded(tiny, tmp_path / str(tokens), init=None, init_tokens=tokens)
        said = capsys.readouterr().err
        assert ("not tuned" in said, "Training the new embeddings" in said) == (not tokens, bool(tokens))


def test_an_english_corpus_is_not_tuned_on(tiny, tmp_path, capsys):
    expanded(tiny, tmp_path / "out", SAMPLE / "en.train.jsonl", add=50, init=None, init_tokens=512)
    said = capsys.readouterr().err
    assert "Calibrating" in said and "Training the new embeddings" not in said


def test_snippets_are_kept_while_they_show_a_token_that_is_still_short_of_them():
    snippets = np.array([[0, 1, 1]] * 30 + [[0, 0, 0], [1, 2, 0]])
    assert covering(snippets, np.array([-1, 0, 1])).tolist() == [[0, 1, 1]] * 25 + [[1, 2, 0]]


def test_a_token_that_is_never_seen_learns_from_those_like_it_and_from_no_others():
    random = np.random.default_rng(0)
    features, start = random.normal(size=(200, 3)), random.normal(size=(200, 16)).astype(np.float32)
    features -= features[:100].mean(axis=0)
    features[-1] = 0
    wanted, seen = start + features @ random.normal(0, 0.1, (3, 16)), np.arange(200)[:, None] < 100
    descent = Descent.begin(start, features, PrincipalAxes.of(random.normal(size=(64, 16))), is_head=False)
    for step in range(48):
        descent = descend(descent, (descent.embeddings_KD - wanted) * seen, step, 48)
    before, after = (np.abs(rows - wanted)[100:].mean(axis=1) for rows in (start, descent.embeddings_KD))
    assert after.mean() < before.mean() / 2 and after[-1] < before.mean() / 4


@pytest.mark.parametrize(("init", "untie"), [("calibrated", False), ("distill", False), ("distill", True)])
def test_only_new_embeddings_change_and_they_beat_the_mean_repeatably(tmp_path, init, untie):
    base, keys = tiny_model(tmp_path / "base", tie_word_embeddings=True), {"special": "<tool>", "untie": untie}
    expanded(base, tmp_path / "mean", **keys)
    runs = ["out", "again"] if untie else ["out"]  # distill calibrates first, so one repeat covers both
    for name in runs:
        assert expanded(base, tmp_path / name, init=init, init_tokens=2048, **keys)["init"] == init
    mean, out, again = (load_tensors(tmp_path / name) for name in ("mean", "out", runs[-1]))

    special = load_tokenizer(open_model(tmp_path / "out")).backend.token_to_id("<tool>")
    assert out.keys() == mean.keys() and (HEAD in out) == untie
    for name, values in out.items():
        moved = np.flatnonzero((values != mean[name]).reshape(len(values), -1).any(axis=1)).tolist()
        assert moved == [i for i in range(VOCABULARY, VOCABULARY + 201) if i != special and name in (EMBEDDING, HEAD)]
        assert np.array_equal(values, again[name])
    before, after = (bits_per_byte(tmp_path / name, ko=SAMPLE / "ko.valid.jsonl")["ko"] for name in ("mean", "out"))
    assert after < 0.98 * before


@pytest.mark.parametrize(("name", "init"), [("gemma4", "distill"), ("qwen3_5_moe", None)])
def test_other_families_run_to_initialize_every_table_of_embeddings(tmp_path, name, init):
    base = tiny_family_wrapper(tmp_path / "base", name)
    expanded(base, tmp_path / "mean")
    assert expanded(base, tmp_path / "out", init=init, init_tokens=512)["init"] == (init or "calibrated")
    mean, out = load_tensors(tmp_path / "mean"), load_tensors(tmp_path / "out")
    tables = {name for name in out if "embed_tokens" in name or "lm_head" in name}
    assert {name for name in out if not np.array_equal(out[name], mean[name])} == tables
    assert all(np.isfinite(out[name]).all() for name in tables)
    assert open_decoder(open_model(tmp_path / "out")).architecture.vocab_size > VOCABULARY


def test_a_corpus_shorter_than_a_snippet_is_enough(tiny, tmp_path):
    (corpus := tmp_path / "short.txt").write_text("가가", encoding="utf-8")
    expanded(tiny, tmp_path / "out", corpus, add=1, init="distill")  # which calibrates first
    assert all(np.abs(values).max() < 100 for values in load_tensors(tmp_path / "out").values())


def test_a_broken_model_is_named_and_nothing_looks_complete(tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = np.nan
    with pytest.raises(InputError, match="non-finite"):
        expanded(tiny_model(tmp_path / "base", tensors=tensors), tmp_path / "out", init=None)
    assert not (tmp_path / "out" / "config.json").exists()


@exhaustive_only
def test_the_default_closes_half_of_the_distance_from_the_mean_to_the_base(tmp_path):
    base, texts = cached_model(SMOL), {"fi": tmp_path / "fi.jsonl", "en": tmp_path / "en.jsonl"}
    for name, count in (("fi", 8), ("en", 3)):
        documents = islice(read_corpus(real_corpus(f"{name}.valid.jsonl.gz")), count)
        texts[name].write_text("\n".join(json.dumps({"text": text[:250]}) for text in documents), encoding="utf-8")
    keys = {"corpus": real_corpus("fi.train.jsonl.gz"), "add": 4000}
    expanded(base, tmp_path / "mean", **keys)
    assert expanded(base, tmp_path / "default", init=None, init_tokens=2048, **keys)["init"] == "calibrated"
    before, default = (bits_per_byte(model, **texts) for model in (base, tmp_path / "default"))
    mean = bits_per_byte(tmp_path / "mean", fi=texts["fi"])
    assert mean["fi"] - default["fi"] > (mean["fi"] - before["fi"]) / 2
    assert default["en"] < 1.02 * before["en"]
