"""The quickstart's four stages on Gemma 3 and Mistral 3 with vision towers, judged by transformers."""

from pathlib import Path

import numpy as np
import pytest

from tests.launch.recipes import four_stages, write_recipe
from tests.support.command import graft_json
from tests.support.exhaustive import EXHAUSTIVE
from tests.support.multimodal import PROCESSOR_FILES, WRAPPER_TYPES, tiny_wrapper, vision_tensors
from tests.support.outside import run_oracle
from tests.support.tiny import VOCABULARY, load_tensors
from tests.support.training import decoder_logits, load_decoder, single_documents


@pytest.fixture(scope="module", params=WRAPPER_TYPES if EXHAUSTIVE else WRAPPER_TYPES[:1])
def run(request, tmp_path_factory):
    """A folder with `base`, `chat` and the finished recipe in `out`, and the recipe's result."""
    folder = tmp_path_factory.mktemp(request.param)
    stages = four_stages(folder / "text")
    base, chat = (str(tiny_wrapper(folder / name, request.param, seed)) for seed, name in enumerate(["base", "chat"]))
    stages["expanded"]["expand"] |= {"model": base, "init": None, "init_tokens": 256}
    stages["merged"]["merge"] |= {"base_model": base}
    stages["merged"]["merge"]["models"][1]["model"] = chat
    stages["scores"]["eval"]["models"] = [base, "@expanded", "@trained", "@merged"]
    return folder, graft_json("run", write_recipe(folder, stages), "-o", folder / "out")


def test_every_stage_runs_the_text_decoder(run):
    _, result = run
    assert result["stages"]["expanded"]["result"]["init"] == "calibrated"
    base, expanded, trained, _ = (model["text"]["ko"] for model in result["stages"]["scores"]["result"]["models"])
    assert expanded["tokens_per_kilobyte"] < 0.8 * base["tokens_per_kilobyte"]
    assert trained["bits_per_byte"] != expanded["bits_per_byte"]


@pytest.mark.parametrize("stage", ["expanded", "trained/model", "merged"])
def test_the_vision_tower_and_the_processor_come_out_unchanged(run, stage):
    base, model = run[0] / "base", run[0] / "out" / stage
    before, after = load_tensors(base), load_tensors(model)
    assert after.keys() == before.keys()
    for name, values in vision_tensors(before).items():
        assert after[name].tobytes() == values.tobytes(), name
    for name in PROCESSOR_FILES:
        assert (model / name).read_bytes() == (base / name).read_bytes()


def test_transformers_loads_the_result_and_gives_the_same_logits(run, tmp_path):
    merged = run[0] / "out" / "merged"
    tokens = np.random.default_rng(0).integers(5, VOCABULARY + 100, (2, 24))
    np.save(tmp_path / "tokens.npy", tokens)
    oracle = Path(__file__).parent / "oracles" / "wrapper_logits.py"
    loaded = run_oracle(oracle, merged, tmp_path / "tokens.npy", tmp_path / "logits.npy")
    assert loaded == {"faults": [], "tokens": VOCABULARY + 100}

    decoder, params = load_decoder(merged)
    logits = decoder_logits(decoder.architecture, params, single_documents(tokens))
    np.testing.assert_allclose(logits, np.load(tmp_path / "logits.npy"), atol=1e-4)


def test_the_recipe_can_be_planned(run):
    plan = graft_json("plan", run[0] / "recipe.yaml", "--on", "v5e-4")
    decoder = load_tensors(run[0] / "out" / "expanded")
    assert plan["parameters"] == sum(decoder[name].size for name in decoder.keys() - vision_tensors(decoder).keys())
