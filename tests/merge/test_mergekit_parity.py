"""The same YAML through graft and through mergekit, in float32."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from graft.merge.tokenizer.chat import TEMPLATES
from tests.merge.cases import EXACT, LAYERS, RANDOM
from tests.merge.support import EMBEDDING, HEAD, add_tokens, family, fine_tune, merged, recipe
from tests.support.outside import run_oracle
from tests.support.tiny import VOCABULARY, load_tensors, read_json, write_yaml

SAMPLED = {method: recipe(method, "base", ["tune1", "tune2"], weight=1, density=0.6) for method in RANDOM}
SAMPLED |= {f"{method}-alone": recipe(method, "base", ["tune1"], weight=1, density=0.6) for method in RANDOM}
CHATS = {name: recipe("passthrough", None, ["chat"]) | {"chat_template": name} for name in TEMPLATES}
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
    add_tokens(fine_tune(folder / "chat", 9, vocab_size=VOCABULARY + 2), "<|eot_id|>", "[|endofturn|]")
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
