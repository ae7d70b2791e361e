"""Every model family against transformers."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from graft.models.config import ModelConfig
from graft.models.decoder import open_decoder
from graft.models.families import FAMILIES, WRAPPERS, read_architecture
from graft.models.lookup import open_model
from graft.models.params import Role, head_name, param_table
from graft.trainer.compute import ComputeOptions
from graft.trainer.evaluation.generation import Generator
from graft.trainer.evaluation.packing import Request, pack_shared
from graft.trainer.evaluation.scoring import score_packed
from graft.trainer.layerwise import LayerwiseModel
from graft.trainer.loss import logits, summed_loss
from graft.trainer.model import forward
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.multimodal import WRAPPER_TYPES
from tests.support.outside import run_oracle
from tests.support.tiny import read_json, write_json, write_tokenizer
from tests.support.training import load_decoder, packed_documents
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


LAYERWISE_CASES = CASES if EXHAUSTIVE else ["llama3", "gemma2", "qwen3_5_moe", "gemma4", "gpt_oss", "phi4_mini"]


@pytest.mark.parametrize("name", LAYERWISE_CASES)
def test_choices_that_share_a_context_get_the_log_probabilities_of_transformers(cases, name, monkeypatch):
    monkeypatch.setattr("graft.trainer.layerwise.VOCAB_BLOCK", 200)
    model = LayerwiseModel(open_decoder(open_model(cases / name / "saved")), "float32", keep_weights=False)
    ends = np.cumsum([len(ids) for ids in DOCUMENTS])
    logits_by_document = np.split(log_softmax(np.load(cases / name / "expected.npz")["logits"], axis=-1), ends[:-1])
    requests, expected = [], []
    for ids, log_probs in zip(DOCUMENTS, logits_by_document, strict=True):
        requests.append(Request(ids[:4].tolist(), ids[4:].tolist()))
        expected.append(log_probs[range(3, len(ids) - 1), ids[4:]].sum())
    rivals = [Request(request.context, [0, 1, 2, 3]) for request in requests]  # these come first in each tree
    [(sums, _)] = score_packed(model, [pack_shared(model.arch, requests + rivals, 0)], lambda size: None)
    np.testing.assert_allclose(sums[: len(requests)], expected, atol=1e-3)


@pytest.mark.parametrize("name", LAYERWISE_CASES)
def test_cached_logits_of_texts_of_different_lengths_are_those_of_transformers(cases, name):
    model = LayerwiseModel(open_decoder(open_model(cases / name / "saved")), "float32", keep_weights=True)
    ends = np.cumsum([len(ids) for ids in DOCUMENTS])
    expected = np.split(np.load(cases / name / "expected.npz")["logits"], ends[:-1])
    generator = Generator(model, len(DOCUMENTS))
    # A prompt, single tokens, several more, a text that pauses, and one that goes back.
    for lengths in ({0: 1, 1: 6, 2: 9}, {0: 2, 1: 7, 2: 10}, {0: 7, 2: 20}, {0: 8, 1: 8, 2: 21}, {1: 4, 2: 24}):
        found = generator.next_logits({row: DOCUMENTS[row][:length].tolist() for row, length in lengths.items()})
        for row, length in lengths.items():
            # longrope read all of the third document with its long frequencies, since it has over 16 tokens.
            if not (name == "phi4_mini" and row == 2 and length <= 16):
                np.testing.assert_allclose(found[row], expected[row][length - 1], atol=2e-4)
