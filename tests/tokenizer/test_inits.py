"""The inits that run no model, and the choice among all of them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from scipy import sparse
from scipy.optimize import minimize
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from graft.commands.expand import ExpandConfig, expand
from graft.core.corpus import read_corpus
from graft.tokenizer.init.contexts import neighbours, skip_gram_vectors
from graft.tokenizer.init.focus import sparsemax
from graft.tokenizer.init.omp import pursue
from tests.merge.support import merged, recipe
from tests.support.tiny import VOCABULARY, load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json
from tests.tokenizer.bases import KOREAN, expanded, refusal, tokenizer_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.integers(1, 9), st.sampled_from([0.1, 1, 5]))
def test_sparsemax_is_the_nearest_distribution(seed, size, spread):
    scores = np.random.default_rng(seed).normal(0, spread, size).round(1)  # rounding makes ties
    nearest = minimize(
        lambda p: ((p - scores) ** 2).sum() / 100,
        np.full(size, 1 / size),
        bounds=[(0, 1)] * size,
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-14,
    )
    np.testing.assert_allclose(sparsemax(scores[None])[0], nearest.x, atol=1e-4)


@given(seeds, st.integers(1, 12))
def test_pursuit_agrees_with_a_full_refit_at_every_step(seed, steps):
    targets, atoms = np.split(np.random.default_rng(seed).normal(size=(43, 24)).astype(np.float32), [3])
    for target, picked, weights in zip(targets, *pursue(targets, atoms, steps), strict=True):
        chosen, residual = [], target
        for _ in range(steps):
            chosen.append(max(set(range(40)) - set(chosen), key=lambda atom: abs(atoms[atom] @ residual)))
            fitted = np.linalg.lstsq(atoms[chosen].T, target)[0]
            residual = target - fitted @ atoms[chosen]
        assert picked.tolist() == chosen
        np.testing.assert_allclose(weights, fitted, atol=1e-4)


def test_atoms_that_add_nothing_get_no_weight():
    atoms = np.array([[1, 0, 0], [2, 0, 0], [0, 0, 0]], np.float32)
    picked, weights = pursue(np.array([[4, 1, 0]], np.float32), atoms, 64)
    assert (picked.tolist(), weights.tolist()) == ([[1, 0, 2]], [[2, 0, 0]])


def test_skip_gram_vectors_factor_the_mutual_information():
    stream = np.random.default_rng(0).integers(0, 12, 300)
    counts = np.zeros((12, 12))
    for distance in (1, 2):
        np.add.at(counts, (stream[:-distance], stream[distance:]), 1)
    assert np.array_equal(neighbours(stream, 12, [1, 2]).toarray(), counts)
    expected = counts.sum(1, keepdims=True) * counts.sum(0) ** 0.75 / (counts.sum(0) ** 0.75).sum()
    left, strengths, _ = np.linalg.svd(np.log(np.maximum(counts / expected, 1)))
    vectors = skip_gram_vectors(sparse.csr_array(counts), 4, seed=0)
    np.testing.assert_allclose(vectors @ vectors.T, left[:, :4] * strengths[:4] @ left[:, :4].T, atol=1e-4)


def test_focus_starts_a_word_from_the_old_word_that_is_used_like_it(tiny, tmp_path):
    tokenizer, random = tokenizer_of(tiny), np.random.default_rng(0)
    old = [text for index in range(VOCABULARY) if (text := tokenizer.decode([index]))[0] == " " and text[1:].isalpha()]
    topics = [[*old[:12], " qqq"], [*old[12:24], " zzz"], old[24:36]]
    lines = ["".join(random.choice(topics[line % 3], 200)) for line in range(60)]
    (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in lines), "utf-8")
    (words := tmp_path / "words.txt").write_text("qqq\nzzz\nxxx", encoding="utf-8")
    topic_of = {tokenizer.encode([word])[0][0]: place // 12 for place, word in enumerate(old[:36])}
    tensors = tiny_tensors(tiny_config())
    for name, columns in ((EMBEDDING, slice(0, 3)), (HEAD, slice(3, 6))):
        tensors[name][list(topic_of), columns] = np.eye(3)[list(topic_of.values())]
    base = tiny_model(tmp_path / "base", tensors=tensors)
    for init in ("focus", "mean"):
        expanded(base, tmp_path / init, corpus, add=None, words=str(words), init=init)

    [[q], [z], [unseen]] = tokenizer_of(tmp_path / "focus").encode([" qqq", " zzz", " xxx"])
    focus, mean = load_tensors(tmp_path / "focus"), load_tensors(tmp_path / "mean")
    for name, columns in ((EMBEDDING, slice(0, 3)), (HEAD, slice(3, 6))):
        np.testing.assert_allclose(focus[name][[q, z], columns], np.eye(3)[:2], atol=1e-5)
        assert np.array_equal(focus[name][unseen], mean[name][unseen])


@pytest.fixture
def donor(tiny, tmp_path):
    """A wider model that has 200 more tokens. Its tables are `truth` turned, so the right new rows are known."""
    expanded(tiny, folder := tmp_path / "donor")
    tensors, random = load_tensors(folder), np.random.default_rng(1)
    truth = {name: tensors[name].copy() for name in (EMBEDDING, HEAD)}
    for rows in truth.values():
        rows[VOCABULARY:] = random.normal(0, 0.1, rows[VOCABULARY:].shape)
    turn = np.linalg.qr(random.normal(size=(48, 32)))[0].T.astype(np.float32)
    save_file({name: rows @ turn for name, rows in truth.items()}, folder / "model.safetensors")
    return folder, truth


@pytest.mark.parametrize("transplant", [False, True])
def test_omp_recovers_the_embeddings_of_a_donor_that_is_the_base_rotated(tiny, donor, tmp_path, transplant):
    folder, truth = donor
    keys = {"transplant": True} if transplant else {"corpus": str(KOREAN), "add": 200}
    assert expand(ExpandConfig(model=str(tiny), donor=str(folder), **keys), tmp_path / "out")["init"] == "omp"
    for name, rows in truth.items():
        written = load_tensors(tmp_path / "out")[name]
        assert written[:VOCABULARY].tobytes() == rows[:VOCABULARY].tobytes()
        np.testing.assert_allclose(written[VOCABULARY:584], rows[VOCABULARY:584], atol=1e-4)


def test_omp_reads_a_wordpiece_donor_and_spells_what_it_lacks(tiny, tmp_path):
    tokenizer, base = tokenizer_of(tiny), load_tensors(tiny)[EMBEDDING]
    shared = {text: index for index in range(VOCABULARY) if (text := tokenizer.decode([index])).strip().isalpha()}
    shared = {text: index for text, index in shared.items() if text.isascii() and text == text.rstrip()}
    spelled = [text[1:] if text[0] == " " else "##" + text for text in shared]
    own = np.random.default_rng(0).normal(0, 0.1, (2, 32)).astype(np.float32)
    (folder := tmp_path / "bert").mkdir()
    vocabulary = {text: index for index, text in enumerate([*spelled, "가", "##나"])}
    Tokenizer(models.WordPiece(vocabulary)).save(str(folder / "tokenizer.json"))
    rows = np.concatenate([base[list(shared.values())], own])
    save_file({"bert.embeddings.word_embeddings.weight": rows}, folder / "model.safetensors")
    write_json(folder / "config.json", {"vocab_size": len(rows)})
    (words := tmp_path / "words.txt").write_text("가\n가나\n다", encoding="utf-8")
    expanded(tiny, tmp_path / "omp", add=None, words=str(words), init="omp", donor=str(folder))
    expanded(tiny, tmp_path / "mean", add=None, words=str(words))

    [[whole], [pieces], [unknown]] = tokenizer_of(tmp_path / "omp").encode([" 가", " 가나", " 다"])
    omp, mean = (load_tensors(tmp_path / init)[EMBEDDING] for init in ("omp", "mean"))
    np.testing.assert_allclose(omp[[whole, pieces]], [own[0], own.mean(axis=0)], atol=1e-4)
    assert np.array_equal(omp[unknown], mean[unknown])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"init": "omp"}, "has no `donor`"),
        ({"init": "omp", "donor": "./gone"}, "does not exist"),
        ({"init": "focus", "donor": "./any"}, "no use for a `donor`"),
        ({"init": "mean", "init_tokens": 1000}, "runs no model"),
    ],
)
def test_keys_that_do_not_fit_the_init_are_refused(tiny, tmp_path, keys, cause):
    assert cause in refusal(tiny, tmp_path / "out", **keys)


def test_a_donor_with_no_token_in_common_is_refused(tiny, tmp_path):
    folder, tokenizer = tiny_model(tmp_path / "donor"), Tokenizer(models.WordLevel())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    korean = [word for text in read_corpus(KOREAN) for word in text.split() if word.isalpha() and not word.isascii()]
    tokenizer.train_from_iterator(korean, trainers.WordLevelTrainer(vocab_size=20, show_progress=False))
    tokenizer.save(str(folder / "tokenizer.json"))
    assert "shares no token" in refusal(tiny, tmp_path / "out", init="omp", donor=str(folder))


def test_a_family_that_cannot_be_run_falls_back_aloud_unless_the_init_was_named(tmp_path, capsys):
    base = tiny_model(tmp_path / "base", model_type="olmo")
    assert expanded(base, tmp_path / "default", init=None)["init"] == "mean"
    assert "`olmo` is not supported" in " ".join(capsys.readouterr().err.split())
    for init in ("calibrated", "distill"):
        assert "`olmo` is not supported" in refusal(base, tmp_path / init, init=init)


def test_untying_gives_the_head_a_copy_of_the_old_embeddings(tmp_path, capsys):
    base = tiny_model(tmp_path / "base", tie_word_embeddings=True)
    expanded(base, tmp_path / "out", untie=True)
    old, new = load_tensors(base), load_tensors(tmp_path / "out")
    assert new.keys() - old.keys() == {HEAD} and np.array_equal(new[HEAD], new[EMBEDDING])
    assert new[HEAD][:VOCABULARY].tobytes() == old[EMBEDDING].tobytes()
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is False
    assert "warning" not in capsys.readouterr().err.lower()


def test_an_untied_expansion_takes_the_chat_vector_of_tied_relatives(tmp_path):
    base, chat = (tiny_model(tmp_path / str(seed), seed, tie_word_embeddings=True) for seed in (0, 1))
    expanded(base, untied := tmp_path / "untied", untie=True, init="focus")
    settings = recipe("task_arithmetic", str(base), [str(untied), str(chat)], weight=1)
    out = merged(settings | {"tokenizer": {"source": str(untied)}}, tmp_path / "out")
    for name in (EMBEDDING, HEAD):
        np.testing.assert_allclose(out[name][:VOCABULARY], load_tensors(chat)[EMBEDDING], atol=1e-6)
        assert np.array_equal(out[name][VOCABULARY:584], load_tensors(untied)[name][VOCABULARY:584])
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is False
