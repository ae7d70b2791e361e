"""Every model family against transformers."""

from pathlib import Path

import jax
import numpy as np
import pytest

from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.families import FAMILIES, read_architecture
from graft.trainer.compute import ComputeOptions
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.train_step import loss_fn
from tests.support.outside import run_oracle
from tests.support.tiny import read_json, tiny_config, write_json, write_tokenizer
from tests.support.training import decoder_logits, load_decoder, single_documents
from tests.trainer.cases import CASES, TOKENS, case_config

SIZES = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 64, "num_attention_heads": 32}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    configs = {name: case_config(name) for name in CASES}
    configs |= {f"defaults-{kind}": {"model_type": kind, "num_hidden_layers": 30, **SIZES} for kind in FAMILIES}
    for name, config in configs.items():
        (root / name).mkdir()
        write_json(root / name / "config.json", config)
    np.save(root / "tokens.npy", TOKENS)
    run_oracle(Path(__file__).parent / "oracles" / "decoders.py", root)
    for name in CASES:
        write_tokenizer(root / name / "saved")
    return root


@pytest.mark.parametrize("name", [*CASES, *(f"defaults-{kind}" for kind in FAMILIES)])
def test_configs_of_transformers_4_and_5_mean_the_same(cases, name):
    old, new = read_json(cases / name / "config.json"), read_json(cases / name / "saved" / "config.json")
    assert "rope_parameters" in new and "rope_parameters" not in old
    assert read_architecture(ModelConfig(old)) == read_architecture(ModelConfig(new))


@pytest.mark.parametrize("name", CASES)
def test_logits_and_gradients_match_transformers(cases, name):
    decoder, params = load_decoder(cases / name / "saved")
    expected, batch, model = np.load(cases / name / "expected.npz"), single_documents(TOKENS), decoder.architecture
    np.testing.assert_allclose(decoder_logits(model, params, batch), expected["logits"], atol=1e-4)

    count = (batch.targets >= 0).sum()
    gradients = jax.jit(jax.grad(lambda w: loss_fn(model, ComputeOptions(), w, batch)[0] / count))(params)
    for tensor, part in decoder.tensors.items():
        gradient = np.asarray(gradients[part.param.name])
        np.testing.assert_allclose(
            gradient if part.index is None else gradient[part.index], expected[tensor], atol=2e-5
        )


@pytest.mark.parametrize("name", ["llama3", "gemma2"])
def test_layerwise_scores_and_samples_agree(cases, name, monkeypatch):
    monkeypatch.setattr("graft.trainer.layerwise.VOCAB_BLOCK", 200)
    decoder, params = load_decoder(cases / name / "saved")
    layerwise, batch = LayerwiseModel(decoder, "float32", keep_weights=False), single_documents(TOKENS)
    mean = layerwise.summed_loss(batch, lambda share: None) / (batch.targets >= 0).sum()
    assert mean == pytest.approx(float(np.load(cases / name / "expected.npz")["loss"]), abs=1e-4)

    prompt = TOKENS[0, :8].tolist()
    answer = layerwise.generate(prompt, frozenset(), 8)
    logits = decoder_logits(decoder.architecture, params, single_documents([prompt + answer]))
    assert logits[0, 7:-1].argmax(-1).tolist() == answer


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "`gpt2` is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4}}, "dynamic"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"num_key_value_heads": 3}, "3 key-value heads"),
        ({"hidden_size": "32"}, "hidden_size"),
    ],
)
def test_what_would_change_the_mathematics_is_refused(changes, named):
    with pytest.raises(InputError, match=f"some/config.json: .*{named}"):
        read_architecture(ModelConfig(tiny_config(**changes), "some/config.json"))
