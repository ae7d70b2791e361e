"""Tensors are listed from the checkpoints, each is accounted for, and config.json describes what was written."""

import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from graft.core.errors import InputError
from graft.merge.engine import tiling
from graft.models.config import ModelConfig
from graft.models.layers import layer_count_problems
from graft.weights.header import Tensor
from graft.weights.writer import Writer
from tests.merge.support import EMBEDDING, HEAD, MLP, average, bare, edit_json, family, fine_tune, merged, recipe, run
from tests.support.tiny import load_tensors, read_json, tiny_model, write_json


def stack(*ranges):
    slices = [{"sources": [{"model": model, "layer_range": [first, stop]}]} for model, first, stop in ranges]
    return {"merge_method": "passthrough", "slices": slices}


def with_tensor(name, value):
    return lambda tensors: tensors.update({name: np.full(3, value, np.float32)})


def of_family(folder, model_type, **settings):
    """A fine-tune with the biases and norms that its family has beyond Llama's."""
    extra = {"self_attn.q_proj.bias": 32, "self_attn.k_proj.bias": 16, "self_attn.v_proj.bias": 16}
    if model_type != "qwen2":
        extra = {f"{place}_feedforward_layernorm.weight": 32 for place in ("pre", "post")}
    if model_type == "gemma3_text":
        extra |= {"self_attn.q_norm.weight": 8, "self_attn.k_norm.weight": 8}
    added = {f"model.layers.{i}.{name}": np.ones(size, np.float32) for i in (0, 1) for name, size in extra.items()}
    return fine_tune(
        folder, 1, edit=lambda tensors: tensors.update(added), model_type=model_type, head_dim=8, **settings
    )


def test_float16_ties_with_rescale_stays_finite(tmp_path):
    d = np.random.default_rng(0).uniform(1, 2, 100_000).astype(np.float16)  # its sum overflows float16
    base, tuned = bare(tmp_path / "b.safetensors", w=0 * d), bare(tmp_path / "t.safetensors", w=d)
    out = merged(recipe("ties", base, [tuned], rescale=True) | {"dtype": "float16"}, tmp_path / "out")["w"]
    assert out.dtype == np.float16 and out.sum(dtype=float) == pytest.approx(d.sum(dtype=float), rel=1e-4)


def test_tensors_of_an_unknown_architecture_are_all_merged(tmp_path):
    models = [fine_tune(tmp_path / str(i), i, edit=with_tensor("mtp.gate", i), model_type="new") for i in (1, 3)]
    out = merged(average(*models), tmp_path / "out")
    assert out.keys() == load_tensors(models[0]).keys() and out["mtp.gate"].tolist() == [2, 2, 2]


def test_a_tensor_that_only_some_hold_is_refused_kept_or_dropped(tmp_path, said):
    settings = average(fine_tune(tmp_path / "plain", 1), fine_tune(tmp_path / "more", 2, edit=with_tensor("extra", 5)))
    with pytest.raises(InputError, match="plain lacks extra"):
        run(settings, tmp_path / "out")
    assert merged(settings | {"unshared_tensors": "keep"}, tmp_path / "kept")["extra"].tolist() == [5, 5, 5]
    assert "extra" not in merged(settings | {"unshared_tensors": "drop"}, tmp_path / "dropped")
    assert any("Left out" in text and "extra" in text for text in said)


def test_a_recomputed_buffer_that_one_model_saved_is_dropped_with_a_note(tmp_path, said):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    old = fine_tune(tmp_path / "old", 2, edit=with_tensor(name, 1))
    assert name not in merged(average(old, fine_tune(tmp_path / "new", 1)), tmp_path / "out")
    assert any(name in text for text in said)


def test_all_misfits_are_reported_together(tmp_path):
    changes = {"wide": {"intermediate_size": 80}, "deep": {"num_hidden_layers": 3}, "long": {"vocab_size": 400}}
    models = [fine_tune(tmp_path / name, 1, **change) for name, change in ({"first": {}} | changes).items()]
    edit_json(models[1] / "config.json", model_type="qwen2")
    with pytest.raises(InputError) as raised:
        run(average(*models), tmp_path / "out")
    for cause in ("architectures differ", "is [32, 80], not [32, 64]", "first lacks model.layers.2.", "400 in"):
        assert cause in str(raised.value)


def test_the_tied_flag_follows_what_is_written(tmp_path):
    tied = fine_tune(tmp_path / "tied", 1, tie_word_embeddings=True)
    untied = fine_tune(tmp_path / "untied", 2)
    out = merged(average(tied, untied), tmp_path / "both")
    np.testing.assert_allclose(out[HEAD], (load_tensors(tied)[EMBEDDING] + load_tensors(untied)[HEAD]) / 2, atol=1e-7)
    assert read_json(tmp_path / "both" / "config.json")["tie_word_embeddings"] is False
    out = merged(stack((untied, 0, 1), (tied, 1, 2)), tmp_path / "stacked")
    np.testing.assert_array_equal(out[HEAD], load_tensors(tied)[EMBEDDING])
    assert HEAD not in merged(stack((tied, 0, 2)) | {"base_model": untied}, tmp_path / "headless")
    assert read_json(tmp_path / "headless" / "config.json")["tie_word_embeddings"] is True


def test_slices_take_each_layers_type_and_tensors_from_its_source(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    model = fine_tune(
        tmp_path / "m", 1, edit=with_tensor("model.layers.1.conv.weight", 7), layer_types=kinds, model_type="new"
    )
    out = merged(stack((model, 1, 2), (model, 0, 2)), tmp_path / "out")
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["num_hidden_layers"], config["layer_types"]) == (3, [kinds[1], *kinds])
    assert sorted(name for name in out if "conv" in name) == [f"model.layers.{i}.conv.weight" for i in (0, 2)]
    np.testing.assert_array_equal(out[MLP.replace("1", "0")], load_tensors(model)[MLP])
    with pytest.raises(InputError, match=r"has 2 layers, too few for \[0, 3\]"):
        run(stack((model, 0, 3)), tmp_path / "refused")


def test_slices_spell_out_a_sliding_pattern_that_the_config_only_implies(tmp_path):
    model = of_family(tmp_path / "m", "gemma2")
    run(stack((model, 1, 2), (model, 1, 2)), tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["layer_types"] == ["full_attention"] * 2


def test_modules_are_sliced_and_merged_each_in_its_own_way(tmp_path):
    text, vision = "language_model.model.layers.{}.w", "vision_tower.vision_model.encoder.layers.{}.w"
    names = [*map(text.format, range(2)), *map(vision.format, range(3)), "multi_modal_projector.w"]
    sections = {"text_config": {"num_hidden_layers": 2}, "vision_config": {"num_hidden_layers": 3}}
    a, b = (
        tiny_model(tmp_path / str(k), tensors={n: np.float32([k + i]) for i, n in enumerate(names)}, **sections)
        for k in (0, 10)
    )
    write_json(a / "preprocessor_config.json", {"size": 7})
    modules = {
        "text_decoder": {"slices": stack((a, 0, 2), (b, 1, 2))["slices"]},
        "vision_tower": {"models": [{"model": a, "parameters": {"weight": [1, 0]}}, b]},
        "multi_modal_projector": {"models": [b]},
    }
    settings = {"merge_method": "linear", "parameters": {"weight": 1}, "modules": modules}
    out = {name: float(value[0]) for name, value in merged(settings, tmp_path / "out").items()}
    assert [out[text.format(i)] for i in range(3)] == [0, 1, 11] and out["multi_modal_projector.w"] == 15
    assert [out[vision.format(i)] for i in range(3)] == pytest.approx([7, 3 + 20 / 3, 14])
    config = read_json(tmp_path / "out" / "config.json")
    assert [config[section]["num_hidden_layers"] for section in sections] == [3, 3]
    assert read_json(tmp_path / "out" / "preprocessor_config.json") == {"size": 7}
    with pytest.raises(InputError, match="belong to no listed module"):
        run(settings | {"modules": {"vision_tower": modules["vision_tower"]}}, tmp_path / "refused")


def test_a_model_can_be_listed_twice(tmp_path):
    a, b = family(tmp_path, 2)[1]
    out = merged(average(a, b, a), tmp_path / "out")
    np.testing.assert_allclose(out[MLP], (2 * load_tensors(a)[MLP] + load_tensors(b)[MLP]) / 3, atol=1e-7)


@pytest.mark.parametrize("kind", ["lora", "rslora", "dora"])
def test_an_adapter_is_applied_as_it_is_read(kind, tmp_path, small_tiles):
    base, [other] = family(tmp_path, 1)
    random = np.random.default_rng(0)
    down, up, lengths = (random.uniform(0.1, 0.2, shape).astype(np.float32) for shape in [(4, 32), (64, 4), 64])
    tensors = {"lora_A.weight": down, "lora_B.weight": up} | (
        {"lora_magnitude_vector": lengths} if kind == "dora" else {}
    )
    (adapter := tmp_path / "adapter").mkdir()
    prefix = f"base_model.model.{MLP.removesuffix('weight')}"
    bare(adapter / "adapter_model.safetensors", **{prefix + name: values for name, values in tensors.items()})
    switches = {"use_rslora": kind == "rslora", "use_dora": kind == "dora"}
    write_json(adapter / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **switches})

    adapted = load_tensors(base)[MLP] + (4 if kind == "rslora" else 2) * up @ down
    if kind == "dora":
        adapted *= (lengths / np.linalg.norm(adapted, axis=1))[:, None]
    reference = {"model": {"path": str(base)}, "lora": str(adapter)} if kind == "lora" else f"{base}+{adapter}"
    out = merged(average(other) | {"models": [{"model": reference}, other]}, tmp_path / "out")
    np.testing.assert_allclose(out[MLP], (adapted + load_tensors(other)[MLP]) / 2, atol=1e-6)


def test_fp8_inputs_are_dequantized(tmp_path):
    stored = np.random.default_rng(0).normal(size=(4, 4)).astype(ml_dtypes.float8_e4m3fn)
    scales = np.float32([[1, 2], [4, 8]])
    writer = Writer(
        tmp_path / "fp8", [Tensor("a.weight", "F8_E4M3", (4, 4)), Tensor("a.weight_scale_inv", "F32", (2, 2))]
    )
    writer.create()
    writer.write("a.weight", 0, stored)
    writer.write("a.weight_scale_inv", 0, scales)
    writer.finish()
    quantization = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    write_json(tmp_path / "fp8" / "config.json", {"model_type": "new", "quantization_config": quantization})
    out = merged(
        average(tmp_path / "fp8", bare(tmp_path / "z.safetensors", **{"a.weight": np.zeros((4, 4), np.float32)})),
        tmp_path / "out",
    )
    assert out.keys() == {"a.weight"} and "quantization_config" not in read_json(tmp_path / "out" / "config.json")
    np.testing.assert_array_equal(out["a.weight"], stored.astype(np.float32) * np.kron(scales, np.ones((2, 2))) / 2)


def test_bare_files_merge_without_taking_their_neighbours_files(tmp_path):
    write_json(tmp_path / "config.json", {"of": "something else"})
    files = [bare(tmp_path / f"flux{i}.safetensors", **{"blocks.0.w": np.float32([i])}) for i in (1, 2)]
    assert merged(average(*files), tmp_path / "out")["blocks.0.w"] == 1.5
    assert [file.name for file in (tmp_path / "out").glob("*.json")] == ["graft_card.json"]


@pytest.mark.parametrize("method", ["karcher", "ties"])
def test_memory_stays_within_its_budget_as_models_are_added(method, tmp_path):
    values = np.random.default_rng(0).standard_normal((256, 2048), np.float32)
    files = [bare(tmp_path / f"{i}.safetensors", w=np.roll(values, i)) for i in range(2)]
    run(recipe(method, files[0], files), tmp_path / "warm")
    for count, budget in [(4, 30 << 20), (90, (150 if method == "ties" else 30) << 20)]:
        settings = recipe(method, files[0], files) | {"models": files * (count // 2), "threads": 8}
        tracemalloc.start()
        result = run(settings | {"memory": tiling.PROGRAM_BYTES + budget}, tmp_path / str(count))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < budget < result["input_bytes"] * 4


@pytest.mark.parametrize(("policy", "depths", "layers"), [("drop", (3, 2), 2), ("keep", (2, 3), 3)])
def test_the_layer_count_follows_unshared_layers(policy, depths, layers, tmp_path):
    models = [fine_tune(tmp_path / str(depth), 1, num_hidden_layers=depth) for depth in depths]
    run(average(*models, unshared_tensors=policy), tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["num_hidden_layers"] == layers


def without_key(folder, key):
    write_json(folder / "config.json", {k: v for k, v in read_json(folder / "config.json").items() if k != key})
    return folder


def test_a_config_that_is_silent_about_tying_has_its_familys_default(tmp_path):
    def model(name, model_type, tied):
        write = partial(fine_tune, seed=1) if model_type == "llama" else of_family
        folder = write(tmp_path / name, model_type=model_type, tie_word_embeddings=tied)
        return without_key(folder, "tie_word_embeddings")

    tied, own_head = model("tied", "gemma2", True), model("own", "gemma2", False)
    assert HEAD in merged(average(tied, own_head), tmp_path / "gemma")
    assert read_json(tmp_path / "gemma" / "config.json")["tie_word_embeddings"] is False

    untied = of_family(tmp_path / "untied", "gemma2")
    assert HEAD not in merged(stack((tied, 0, 2)) | {"base_model": untied}, tmp_path / "headless")
    assert read_json(tmp_path / "headless" / "config.json")["tie_word_embeddings"] is True

    with pytest.raises(InputError, match=f"no-head lacks {HEAD}"):
        run(average(model("llama", "llama", False), model("no-head", "llama", True)), tmp_path / "refused")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_type": "qwen2"}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "SFS"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, "FFF"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 2}, "FSF"),
        ({"model_type": "cohere2"}, None),
        ({"model_type": "gpt_oss"}, "FSF"),
    ],
)
def test_slices_keep_the_attention_types_that_transformers_derives(settings, expected, tmp_path):
    model = of_family(tmp_path / "m", **settings)
    run(stack((model, 1, 2), (model, 0, 2)), tmp_path / "out")
    names = {"S": "sliding_attention", "F": "full_attention"}
    config = read_json(tmp_path / "out" / "config.json")
    assert config.get("layer_types") == (expected and [names[letter] for letter in expected])


def test_slices_keep_which_layers_are_dense_under_any_name_for_the_depth(tmp_path):
    model = fine_tune(tmp_path / "m", 1, model_type="new", n_layer=2, mlp_only_layers=[0], first_k_dense_replace=1)
    run(stack((without_key(model, "num_hidden_layers"), 0, 1), (model, 0, 2)), tmp_path / "out")
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["n_layer"], config["mlp_only_layers"], config["first_k_dense_replace"]) == (3, [0, 1], 2)
    assert "num_hidden_layers" not in config


def with_bias(tensors):
    tensors |= {f"model.layers.{i}.self_attn.q_proj.bias": np.ones(32, np.float32) for i in (0, 1)}


def test_only_a_policy_that_gives_a_whole_model_is_suggested_or_accepted(tmp_path):
    plain = fine_tune(tmp_path / "plain", 1, model_type="new")
    biased = fine_tune(tmp_path / "biased", 2, model_type="new", edit=with_bias)
    for models, sound, unsound in [((biased, plain), "keep", "drop"), ((plain, biased), "drop", "keep")]:
        for policy in ("refuse", unsound):
            with pytest.raises(InputError, match=rf"(?s)q_proj\.bias.*Set `unshared_tensors` to {sound}\."):
                run(average(*models, unshared_tensors=policy), tmp_path / "refused")
        out = merged(average(*models, unshared_tensors=sound), tmp_path / sound)
        assert out.keys() == load_tensors(models[0]).keys()


@pytest.mark.parametrize("policy", ["refuse", "keep", "drop"])
def test_models_that_share_no_tensor_are_refused(policy, tmp_path):
    files = [bare(tmp_path / f"{name}.safetensors", **{name: np.float32([1])}) for name in "ab"]
    with pytest.raises(InputError, match="nothing would be merged") as raised:
        run(average(*files, unshared_tensors=policy), tmp_path / "out")
    assert "unshared_tensors" not in str(raised.value)


def test_slices_of_different_sizes_are_refused(tmp_path):
    a, wide = fine_tune(tmp_path / "a", 1, model_type="new"), fine_tune(tmp_path / "wide", 1, intermediate_size=80)
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.down_proj\.weight would be \[32, 80\]"):
        run(stack((a, 0, 1), (wide, 1, 2)) | {"allow_mixed_architectures": True}, tmp_path / "out")


@pytest.mark.parametrize(("other", "suggested"), [("mistral", True), ("granite", False), ("gemma", False)])
def test_mixing_architectures_is_suggested_only_where_they_compute_alike(other, suggested, tmp_path):
    settings = average(fine_tune(tmp_path / "a", 1), fine_tune(tmp_path / "b", 2, model_type=other))
    with pytest.raises(InputError, match="architectures differ") as raised:
        run(settings | {"allow_mixed_architectures": other == "gemma"}, tmp_path / "out")
    assert ("--allow-crimes" in str(raised.value)) == suggested


def with_draft(folder, seed, prefix):
    """A model of two layers that announces a draft layer, and stores it under `prefix` if that is given."""
    edit = with_tensor(f"{prefix}.eh_proj.weight", seed) if prefix else None
    return fine_tune(folder, seed, edit=edit, model_type="new", num_nextn_predict_layers=1)


@pytest.mark.parametrize("prefix", ["model.layers.2", "mtp.layers.0"])
def test_the_config_announces_only_the_draft_layers_that_are_written(prefix, tmp_path):
    base, tuned = with_draft(tmp_path / "base", 1, prefix), with_draft(tmp_path / "tuned", 2, None)
    for name, (settings, layers, drafts) in {
        "kept": (average(tuned, base, unshared_tensors="keep"), 2, 1),
        "dropped": (average(base, tuned, unshared_tensors="drop"), 2, 0),
        "sliced": (stack((base, 0, 2), (base, 1, 2)), 3, 0),
    }.items():
        stored = sum("eh_proj" in each for each in merged(settings, tmp_path / name))
        config = read_json(tmp_path / name / "config.json")
        assert (config["num_hidden_layers"], config["num_nextn_predict_layers"], stored) == (layers, drafts, drafts)
    with pytest.raises(InputError, match="layers do not count"):
        run(stack((base, 0, 3)), tmp_path / "refused")


def test_a_gradient_ends_at_the_last_decoder_layer(tmp_path):
    a, b = (with_draft(tmp_path / str(seed), seed, "model.layers.2") for seed in (1, 2))
    out = merged(recipe("slerp", a, [b], t=[0, 1]), tmp_path / "out")
    np.testing.assert_allclose(out[MLP], load_tensors(b)[MLP], atol=1e-6)
    assert out["model.layers.2.eh_proj.weight"].tolist() == [2, 2, 2]


def test_a_tensor_that_the_first_model_has_lost_cannot_be_dropped(tmp_path):
    lost = "model.layers.1.self_attn.q_proj.weight"
    damaged = fine_tune(tmp_path / "damaged", 1, model_type="new", edit=lambda tensors: tensors.pop(lost))
    models = damaged, fine_tune(tmp_path / "whole", 2, model_type="new")
    for policy in ("refuse", "drop"):
        with pytest.raises(InputError, match=rf"(?s){lost}.*Set `unshared_tensors` to keep\."):
            run(average(*models, unshared_tensors=policy), tmp_path / "refused")
    assert lost in merged(average(*models, unshared_tensors="keep"), tmp_path / "kept")


@pytest.mark.parametrize(
    "change",
    [{"num_attention_heads": 8, "num_key_value_heads": 4}, {"hidden_act": "relu"}, {"query_pre_attn_scalar": 4}],
)
def test_settings_that_change_what_the_weights_mean_must_agree(change, tmp_path):
    usual = {"hidden_act": "silu", "query_pre_attn_scalar": 8}
    a, b = fine_tune(tmp_path / "a", 1, **usual), fine_tune(tmp_path / "b", 2, **usual | change)
    for settings in (average(a, b), stack((a, 0, 1), (b, 1, 2))):
        with pytest.raises(InputError, match=f"`{next(iter(change))}` differs"):
            run(settings, tmp_path / "out")


def test_a_base_that_is_in_no_slice_does_not_set_the_position_encoding(tmp_path):
    base, model = fine_tune(tmp_path / "base", 1), fine_tune(tmp_path / "long", 2, rope_theta=5e5)
    run(stack((model, 0, 2)) | {"base_model": base}, tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["rope_theta"] == 5e5


def test_an_ordinary_layer_past_the_stated_depth_is_no_draft_layer():
    config = ModelConfig({"model_type": "new", "num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    names = [f"model.layers.{i}.mlp.weight" for i in range(3)]
    assert list(layer_count_problems(config, names)) == ["config.json states 2 layers, but model.layers has 3."]
    assert not list(layer_count_problems(config, [*names, "model.layers.2.fusion.weight"]))
