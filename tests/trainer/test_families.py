"""Every model family against transformers."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from graft.models.config import ModelConfig
from graft.models.families import FAMILIES, WRAPPERS, read_architecture
from graft.models.params import Role, head_name, param_table
from graft.trainer.compute import ComputeOptions
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.loss import logits, summed_loss
from graft.trainer.model import forward
from tests.support.multimodal import WRAPPER_TYPES
from tests.support.outside import run_oracle
from tests.support.tiny import read_json, write_json, write_tokenizer
from tests.support.training import decoder_logits, load_decoder, packed_documents, single_documents
from tests.trainer.cases import CASES, DOCUMENTS, TOKENS, WRAPPER_CASES, case_config, wrapper_case_config

PACKED = packed_documents(DOCUMENTS, TOKENS.shape)
SIZES = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 64, "num_attention_heads": 32}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    configs = {name: case_config(name) for name in CASES}
    configs |= {f"wrapper-{kind}": wrapper_case_config(kind) for kind in WRAPPER_CASES}
    defaults = {f"defaults-{kind}": {"model_type": kind, "num_hidden_layers": 30, **SIZES} for kind in FAMILIES}
    for name, config in (configs | defaults).items():
        (root / name).mkdir()
        write_json(root / name / "config.json", config)
    write_json(root / "documents.json", [ids.tolist() for ids in DOCUMENTS])
    run_oracle(Path(__file__).parent / "oracles" / "decoders.py", root)
    for weights in root.glob("*/*/model.safetensors"):
        write_tokenizer(weights.parent)
    return root


@partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})  # compiles faster
@partial(jax.grad, argnums=1, has_aux=True)
def gradients_and_logits(arch, params):
    hidden = forward(arch, ComputeOptions(), params, PACKED.tokens, PACKED.segments, PACKED.positions)
    head, softcap = params[head_name(arch)], arch.final_logit_softcapping
    loss = summed_loss(hidden, head, PACKED.targets, softcap, 0)[0] / (PACKED.targets >= 0).sum()
    return loss, logits(hidden.reshape(-1, arch.hidden_size), head, softcap).T


def test_every_family_and_wrapper_has_a_case():
    assert {model_type for model_type, _ in CASES.values()} == FAMILIES.keys()
    assert {*WRAPPER_CASES, *WRAPPER_TYPES} == WRAPPERS.keys()


@pytest.mark.parametrize("name", [*CASES, *(f"defaults-{kind}" for kind in FAMILIES)])
def test_configs_of_transformers_4_and_5_mean_the_same(cases, name):
    old, new = read_json(cases / name / "config.json"), read_json(cases / name / "saved" / "config.json")
    assert "rope_parameters" in new and old != new
    assert read_architecture(ModelConfig(old)) == read_architecture(ModelConfig(new))


@pytest.mark.parametrize("name", [*CASES, *(f"wrapper-{kind}" for kind in WRAPPER_CASES)])
def test_packed_logits_and_gradients_match_those_of_transformers_on_each_document_alone(cases, name):
    decoder, params = load_decoder(cases / name / "saved")
    gradients, found = gradients_and_logits(decoder.architecture, params)
    np.testing.assert_allclose(found, np.load(cases / name / "expected.npz")["logits"], atol=1e-4)

    _, expected = load_decoder(cases / name / "gradients")
    for param in param_table(decoder.architecture).values():
        if param.role is not Role.BUFFER:
            assert np.any(expected[param.name]), param.name
            atol = max(2e-5, 1e-4 * np.abs(expected[param.name]).max())  # rounding errors grow with the gradient
            np.testing.assert_allclose(gradients[param.name], expected[param.name], atol=atol, err_msg=param.name)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "qwen3_5_moe", "wrapper-qwen3_5_moe", "wrapper-aya_vision"])
def test_both_layouts_that_transformers_saves_give_the_same_parameters(cases, name):
    (one, params), (other, others) = (load_decoder(cases / name / layout) for layout in ("saved", "fused"))
    assert one.layout != other.layout
    assert all(np.array_equal(params[name], others[name]) for name in params)


@pytest.mark.parametrize("name", ["llama3", "gemma2", "qwen3_5_moe", "gemma4", "gpt_oss", "phi4_mini"])
def test_layerwise_scores_and_samples_agree(cases, name, monkeypatch):
    monkeypatch.setattr("graft.trainer.layerwise.VOCAB_BLOCK", 200)
    decoder, params = load_decoder(cases / name / "saved")
    layerwise = LayerwiseModel(decoder, "float32", keep_weights=False)
    mean = layerwise.summed_loss(PACKED, lambda share: None) / (PACKED.targets >= 0).sum()
    assert mean == pytest.approx(float(np.load(cases / name / "expected.npz")["loss"]), abs=1e-4)

    prompt = TOKENS[0, :15].tolist()
    answer = layerwise.generate(prompt, frozenset(), 7)
    # longrope reads the first 16 tokens otherwise once the text is longer, so the first two answers have other logits.
    first = 2 if name == "phi4_mini" else 0
    whole = decoder_logits(decoder.architecture, params, single_documents([prompt + answer]))
    assert whole[0, 14 + first : -1].argmax(-1).tolist() == answer[first:]
