import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graft.commands.heal import HealConfig, heal
from graft.commands.inspect import InspectConfig, inspect
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.writing import copying
from graft.weights import reader as checkpoint
from graft.weights.dtypes import NUMPY
from tests.support.command import graft
from tests.support.files import amend, contents, plant, save_shards
from tests.support.llama_cpp import quantize
from tests.support.multimodal import tiny_wrapper
from tests.support.outside import SMOL, cached_model
from tests.support.tiny import SAMPLE, load_tensors, read_json, tiny_model, tokenizer_json, write_json

HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"


def run(model, out, reference=None):
    return heal(HealConfig(model=str(model), reference=reference and str(reference)), out)


def findings(model):
    return inspect(InspectConfig(models=str(model)))["findings"]


@settings(max_examples=20)
@given(
    st.sampled_from(["F16", "BF16", "F32", "F64"]),
    st.dictionaries(st.integers(0, 899), st.sampled_from([np.nan, np.inf, -np.inf, 6e4, -6e4]), max_size=9),
    st.booleans(),
)
def test_bad_values_and_no_others_change(tmp_path_factory, dtype, faults, with_reference):
    folder, random = tmp_path_factory.mktemp("heal"), np.random.default_rng(0)
    healthy, theirs = random.normal(0, 0.1, (2, 60, 15))
    damaged, expected = healthy.astype(NUMPY[dtype]), healthy.astype(NUMPY[dtype])
    damaged.flat[list(faults)] = list(faults.values())
    expected.flat[list(faults)] = theirs.flat[list(faults)] if with_reference else 0
    model = save_shards(folder / "model", {"w": damaged}, ["w.safetensors"])
    reference = save_shards(folder / "reference", {"w": theirs}, ["w.safetensors"])
    with pytest.MonkeyPatch.context() as patch:
        for module in (checkpoint, copying):
            patch.setattr(module, "BLOCK_VALUES", 64)
        result = run(model, folder / "out", reference if with_reference else None)
    assert load_tensors(folder / "out")["w"].tobytes() == expected.tobytes()
    listed = [(change["index"], change["new"]) for change in result["changes"]]
    assert listed == [(list(divmod(place, 15)), float(expected.flat[place])) for place in sorted(faults)]


def test_the_command_lists_each_change_and_leaves_its_input_alone(tiny, tmp_path):
    plant(tiny, (HEAD, (3, 4), np.inf), (NORM, 9, 1e5), (EMBEDDING, (slice(0, 40), 0), np.nan))
    before, done = contents(tiny), graft("heal", tiny, tmp_path / "out")
    for line in (
        f"{HEAD}[3, 4]: inf -> 0 (zero)",
        f"{NORM}[9]: 100000 -> 0 (zero)",
        "and 20 more",
        "42 bad values",
    ):
        assert line in done.stdout
    assert contents(tiny) == before and findings(tmp_path / "out") == []


@pytest.mark.parametrize(("name", "place"), [(NORM, slice(None)), (NORM, slice(2)), (EMBEDDING, 7)])
def test_damage_that_zeros_would_only_hide_needs_a_reference(tiny, tmp_path, name, place):
    plant(tiny, (name, place, np.nan))
    with pytest.raises(InputError, match=rf"{name} has too many bad values.*\n.*--reference"):
        run(tiny, out := tmp_path / "out")
    with pytest.raises(InputError, match="has no healthy ones"):
        run(tiny, out, tiny)
    run(tiny, out, tiny_model(tmp_path / "reference"))
    np.testing.assert_equal(load_tensors(out), load_tensors(tmp_path / "reference"))


def test_what_stays_wrong_gives_exit_1_each_time(tiny, tmp_path):
    amend(tiny / "config.json", num_hidden_layers=3)
    assert [finding["kind"] for finding in run(tiny, tmp_path / "out")["unhealed"]] == ["layers"]
    done = graft("heal", tiny, tmp_path / "out", code=1)
    assert "states 3 layers" in done.stdout + done.stderr


def test_a_reference_gives_only_healthy_values_of_the_same_token(tmp_path):
    reference = plant(tiny_model(tmp_path / "reference", 1, tie_word_embeddings=True), (NORM, 0, np.inf))
    model = tiny_model(tmp_path / "model", vocab_size=400)
    (model / "tokenizer.json").write_text(tokenizer_json().replace("<|im_end|>", "<other>"), encoding="utf-8")
    plant(model, (NORM, 0, np.nan), *((HEAD, (row, 0), np.nan) for row in (1, 2, 399)), (EMBEDDING, (5, 5), 700))
    result, rows = run(model, tmp_path / "out.safetensors", reference), load_tensors(reference)[EMBEDDING]
    assert {(change["tensor"], *change["index"]): change["new"] for change in result["changes"]} == {
        (NORM, 0): 0,
        (HEAD, 1, 0): rows[1, 0],
        (HEAD, 2, 0): 0,
        (HEAD, 399, 0): 0,
        (EMBEDDING, 5, 5): rows[5, 5],  # absurd only beside the reference
    }
    with pytest.raises(InputError, match="few of the tensors"):
        run(model, tmp_path / "other", tiny_model(tmp_path / "wide", hidden_size=48))


def test_mismatched_special_tokens_come_from_the_reference(tiny, tmp_path):
    reference = tiny_model(tmp_path / "reference", eos_token_id=[0, 2], bos_token_id=0, pad_token_id=1)
    amend(tiny / "config.json", eos_token_id=999, pad_token_id=2, tie_word_embeddings=True)
    amend(tiny / "tokenizer_config.json", bos_token={"content": "<|im_start|>", "special": True})
    for file in tiny.glob("*config.json"):  # as Notepad saves them
        file.write_text(f"{file.read_text(encoding='utf-8')}\r\n", encoding="utf-8-sig")
    alone = run(tiny, tmp_path / "alone")
    assert alone["restored"] == []
    assert [finding["kind"] for finding in alone["unhealed"]] == ["special-tokens", "token-ids"]
    result = run(tiny, out := tmp_path / "out", reference)
    assert [(edit["file"], edit["key"], edit["new"]) for edit in result["restored"]] == [
        ("tokenizer_config.json", "bos_token", {"content": "<|endoftext|>", "special": True}),
        ("generation_config.json", "eos_token_id", [0, 2]),
        ("config.json", "eos_token_id", [0, 2]),
    ]
    assert findings(out) == result["unhealed"] == [] and read_json(out / "config.json")["pad_token_id"] == 2


def test_a_model_that_ties_by_default_but_stores_another_head_is_found_and_untied(tiny, tmp_path):
    config = read_json(tiny / "config.json") | {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}
    del config["tie_word_embeddings"]
    write_json(tiny / "config.json", config)
    assert [finding["kind"] for finding in findings(tiny)] == ["tied"]
    run(tiny, out := tmp_path / "out")
    assert read_json(out / "config.json") == config | {"tie_word_embeddings": False}
    assert findings(out) == []
    np.testing.assert_equal(load_tensors(out), load_tensors(tiny))


def test_an_id_in_a_wrappers_text_decoder_is_restored_there(tmp_path):
    model, reference = (
        tiny_wrapper(tmp_path / name, "mistral3", eos_token_id=eos) for name, eos in [("model", 2), ("reference", 0)]
    )
    [edit] = run(model, out := tmp_path / "out", reference)["restored"]
    assert edit == {"file": "config.json", "key": "text_config.eos_token_id", "old": 2, "new": 0}
    assert read_json(out / "config.json") == read_json(reference / "config.json")


def test_a_changed_reference_is_noticed(tiny, tmp_path):
    reference = tiny_model(tmp_path / "reference", 1)
    run(plant(tiny, (NORM, 0, np.nan)), tmp_path / "out", reference)
    with pytest.raises(InputError, match="has changed"):
        run(tiny, tmp_path / "out", plant(reference, (NORM, 0, 2)))


def test_a_pipeline_is_healed_part_by_part(tmp_path):
    for name, seed in [("model", 0), ("reference", 1)]:
        tiny_model(tmp_path / name / "text_encoder", seed)
        write_json(tmp_path / name / "model_index.json", {"text_encoder": []})
    plant(tmp_path / "model" / "text_encoder", (NORM, 1, np.nan))
    run(tmp_path / "model", tmp_path / "out", tmp_path / "reference")
    healed, theirs = (load_tensors(tmp_path / name / "text_encoder")[NORM] for name in ("out", "reference"))
    assert list(healed == theirs) == [index == 1 for index in range(32)]


def test_fp8_blocks_are_judged_and_healed_with_their_scales(tmp_path):
    scales = np.ones((1, 100), np.float32)
    scales[0, 1] = 1e6
    tensors = {"x.weight": np.ones((1, 200), NUMPY["F8_E4M3"]), "x.weight_scale_inv": scales}
    model = save_shards(tmp_path / "fp8", tensors, ["model.safetensors"])
    amend(model / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [2, 2]})
    assert [finding["tensor"] for finding in findings(model)] == ["x.weight"]
    run(model, out := tmp_path / "out")
    assert load_tensors(out)["x.weight"].tolist() == [[1, 1, 0, 0, *[1] * 196]] and read_json(out / "config.json") == {}


def test_smollm2_is_diagnosed_healed_and_quantized(tmp_path):
    from graft.commands.eval import EvalConfig, evaluate
    from graft.commands.export import ExportConfig, export

    original, up = cached_model(SMOL), "model.layers.7.mlp.up_proj.weight"
    broken = plant(shutil.copytree(original, tmp_path / "broken"), (up, (10, 20), np.inf), (EMBEDDING, (260, 5), 1e5))
    assert {(finding["tensor"], finding["kind"]) for finding in findings(broken)} == {
        (up, "non-finite"),
        (EMBEDDING, "absurd"),
    }

    run(broken, restored := tmp_path / "restored", original)
    ours, theirs = open_model(restored).weights, open_model(original).weights
    assert all(ours.read(name).tobytes() == theirs.read(name).tobytes() for name in theirs.tensors)

    zeroed = tmp_path / "zeroed"
    assert len(run(broken, zeroed)["changes"]) == 2
    export(ExportConfig(model=str(zeroed), format="gguf", dtype="f16"), tmp_path / "zeroed.gguf")
    assert quantize(tmp_path / "zeroed.gguf", "Q8_0").is_file()
    (text := tmp_path / "text.jsonl").write_bytes((SAMPLE / "en.train.jsonl").read_bytes().splitlines()[0])
    scores = evaluate(EvalConfig(models=[str(original), str(zeroed)], text={"en": str(text)}))["models"]
    before, after = (score["text"]["en"]["bits_per_byte"] for score in scores)
    assert after == pytest.approx(before, rel=0.01)
    shutil.rmtree(tmp_path)


def test_a_damaged_tokenizer_is_found_before_any_value_is_read(tiny, tmp_path, monkeypatch):
    amend(tiny / "tokenizer.json", model=3)
    monkeypatch.delattr(checkpoint.Checkpoint, "read_flat")
    with pytest.raises(InputError, match="damaged"):
        run(tiny, tmp_path / "out")
