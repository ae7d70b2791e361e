"""The same YAML through graft and through mergekit, in float32."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from graft.merge.tokenizer.chat import TEMPLATES
from tests.merge.support import EMBEDDING, HEAD, METHODS, add_tokens, family, fine_tune, merged, recipe
from tests.support.outside import run_oracle
from tests.support.tiny import VOCABULARY, load_tensors, read_json, write_yaml

RANDOM = ["dare_linear", "dare_ties", "della", "della_linear"]
LAYERS = 4


def entries(*models, **parameters):
    return [
        {"model": model, "parameters": {name: values[i] for name, values in parameters.items()}}
        for i, model in enumerate(models)
    ]


def piece(first, stop, *models, **rest):
    return {"sources": [{"model": model, "layer_range": [first, stop]} for model in models], **rest}


def exact_cases(base="base", a="tune1", b="tune2", c="tune3"):
    cases = {method: recipe(method, base, [a, b, c]) for method in METHODS if method not in RANDOM}
    uneven = entries(a, b, c, weight=[0.7, -0.2, 0.4], density=[0.3, 1, 0.8])
    pair = entries(a, b, weight=[0.3, 0.9])
    by_name = [{"filter": "self_attn", "value": [0, 0.5, 0.3, 1]}, {"filter": "mlp", "value": [1, 0]}, {"value": 0.4}]
    changes = {
        "ties-uneven": {"models": uneven, "parameters": {"normalize": False, "rescale": True, "lambda": 0.7}},
        "ties-negative": {"models": uneven, "parameters": {"int8_mask": True}},
        "breadcrumbs-uneven": {"models": uneven, "parameters": {"gamma": 0.3, "normalize": True}},
        "task_arithmetic-normalized": {"parameters": {"weight": [0.2, 0.9], "normalize": True, "lambda": 1.5}},
        "linear-unlisted-base": {"base_model": base, "models": pair, "parameters": {"weight": 2, "normalize": False}},
        "karcher-with-base": {"base_model": base, "parameters": {"max_iter": 2}},
        "slerp-gradients": {"parameters": {"t": by_name}},
        "nuslerp-no-base": {"base_model": None, "models": pair},
        "nuslerp-rows": {"models": pair, "parameters": {"nuslerp_flatten": False}},
        "nuslerp-columns": {"models": pair, "parameters": {"nuslerp_flatten": False, "nuslerp_row_wise": True}},
        "multislerp-no-base": {"base_model": None, "models": entries(a, b, c, weight=[1, 2, 0.5])},
        "multislerp-unnormalized": {"parameters": {"weight": 0.5, "normalize_weights": False}},
        "model_stock-rows": {"parameters": {"filter_wise": True}},
        "sce-everything": {"parameters": {}},
        "ramplus_tl-strong": {"parameters": {"epsilon": 0.04, "r": 0.5, "alpha": 5}},
        "passthrough-stack": {"models": None, "slices": [piece(0, 3, a), piece(1, 4, b), piece(4, 4, c)]},
        "slerp-slices": {
            "models": None,
            "parameters": {"t": by_name},
            "slices": [
                piece(0, 3, base, a),
                piece(1, 2, b, c, base_model=c, parameters={"t": [{"filter": "mlp", "value": [0.1, 0.8]}]}),
                {"sources": [{"model": a, "layer_range": [0, 2]}, {"model": base, "layer_range": [2, 4]}]},
            ],
        },
        "linear-tied-head": {"models": entries(a, "tied", weight=[1, 2])},
        "linear-rounded-on-load": {"dtype": "bfloat16", "out_dtype": "float32", "models": entries(a, weight=[1])},
        "linear-promoted": {"dtype": None, "models": entries("half", "brain", weight=[1, 2])},
        "linear-union": {"models": entries(a, "xy", "yx", weight=[1, 2, 3]), "tokenizer_source": "union"},
        "ties-base-tokens": {"models": entries("xy", "yx", weight=[1, 2]), "tokenizer": {"source": "base"}},
        "task_arithmetic-tokens": {
            "models": entries("xy", "yx", weight=[0.5, 0.2]),
            "tokenizer": {
                "source": "xy",
                "pad_to_multiple_of": 64,
                "tokens": {
                    "<x>": {"source": "yx", "force": True},
                    "<new>": {"source": {"kind": "model_token", "model": "yx", "token": "<y>"}},
                    "<nothing>": {"source": {"kind": "zero"}},
                },
            },
        },
    }
    return cases | {name: cases[name.partition("-")[0]] | change for name, change in changes.items()}


EXACT = exact_cases()
SAMPLED = {method: recipe(method, "base", ["tune1", "tune2"], weight=1, density=0.6) for method in RANDOM}
SAMPLED |= {f"{method}-alone": recipe(method, "base", ["tune1"], weight=1, density=0.6) for method in RANDOM}
CHATS = {name: recipe("passthrough", None, ["base"]) | {"chat_template": name} for name in TEMPLATES}
CASES = {name: {"dtype": "float32"} | settings for name, settings in (EXACT | SAMPLED | CHATS).items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    family(folder, num_hidden_layers=LAYERS)
    fine_tune(folder / "tied", 4, num_hidden_layers=LAYERS, tie_word_embeddings=True)
    fine_tune(folder / "half", 5, np.float16, num_hidden_layers=LAYERS)
    fine_tune(folder / "brain", 6, ml_dtypes.bfloat16, num_hidden_layers=LAYERS)
    for seed, name in enumerate(["xy", "yx"], start=7):
        model = fine_tune(folder / name, seed, num_hidden_layers=LAYERS, vocab_size=VOCABULARY + 2)
        add_tokens(model, *(f"<{letter}>" for letter in name))
    for name, settings in CASES.items():
        write_yaml(folder / f"{name}.yml", settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run_oracle(Path(__file__).with_name("oracle.py"), folder) == {}
    return folder


@pytest.fixture
def both(name, folder, monkeypatch, small_tiles):
    monkeypatch.chdir(folder)
    return merged(CASES[name], folder / name), load_tensors(folder / f"{name}.mergekit")


@pytest.mark.parametrize("name", EXACT)
def test_values_agree(name, both, folder):
    ours, theirs = both
    outs = folder / name, folder / f"{name}.mergekit"
    our_ids, their_ids = (Tokenizer.from_file(str(out / "tokenizer.json")).get_vocab() for out in outs)
    assert our_ids.keys() == their_ids.keys()
    assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {n: (t.shape, t.dtype) for n, t in theirs.items()}
    for key in ("num_hidden_layers", "vocab_size"):
        assert read_json(outs[0] / "config.json")[key] == read_json(outs[1] / "config.json")[key]
    for tensor, values in ours.items():
        if tensor in (EMBEDDING, HEAD):  # a union's new ids have no fixed order
            order = [our_ids[token] for token in sorted(their_ids, key=their_ids.get)]
            values = np.concatenate([values[order], values[len(order) :]])
        wrong = ~np.isclose(values, theirs[tensor], rtol=2e-5, atol=2e-6)
        # A score within rounding of arcee_fusion's threshold can fall on either side.
        assert wrong.sum() <= (2 if name == "arcee_fusion" else 0), tensor


@pytest.mark.parametrize("name", SAMPLED)
def test_random_methods_agree_in_distribution(name, both, folder):
    base, tuned = load_tensors(folder / "base"), load_tensors(folder / "tune1")

    def statistics(out):
        names = [tensor for tensor in base if base[tensor].ndim == 2]
        moved = np.concatenate([(out[n] - base[n]).ravel() for n in names])
        ranks = [np.abs(tuned[n] - base[n]).argsort().argsort() / base[n].shape[1] for n in names]
        quarter = (np.concatenate([rank.ravel() for rank in ranks]) * 4).astype(int)
        return [(moved[quarter == q] != 0).mean() for q in range(4)], [np.abs(moved).mean(), moved.std()]

    (our_kept, our_sizes), (their_kept, their_sizes) = map(statistics, both)
    np.testing.assert_allclose(our_kept, their_kept, atol=0.02)
    np.testing.assert_allclose(our_sizes, their_sizes, rtol=0.02)


@pytest.mark.parametrize("name", CHATS)
def test_named_chat_templates_frame_a_chat_alike(name, both, folder):
    roles = ["system", "user", "assistant", "user"]
    chat = [{"role": role, "content": f"Words {i}."} for i, role in enumerate(roles)]

    def rendered(out):
        jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        template = jinja.from_string((out / "chat_template.jinja").read_text(encoding="utf-8"))
        # mergekit's templates hold stray indentation, and its alpaca marks neither start nor end.
        tokens = {} if name == "alpaca" else {"bos_token": "<s>", "eos_token": "</s>"}
        settings = {"add_generation_prompt": True, "bos_token": "", "eos_token": ""} | tokens
        return ["".join(template.render(messages=turns, **settings).split()) for turns in (chat, chat[1:])]

    assert rendered(folder / name) == rendered(folder / f"{name}.mergekit")
