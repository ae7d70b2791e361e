"""Gemma 3 and Mistral 3 merge through their text decoder, and their vision towers come out unchanged."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.core.errors import InputError
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from tests.merge.support import (
    METHODS,
    TEMPLATE,
    PretendHosts,
    add_tokens,
    average,
    make_chatty,
    merged,
    model_bytes,
    recipe,
    rename_token,
    run,
)
from tests.support.multimodal import LAYOUTS, PROCESSOR_FILES, WRAPPER_TYPES, tiny_wrapper, vision_tensors
from tests.support.tiny import VOCABULARY, load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json

EMBEDDING = "language_model.model.embed_tokens.weight"
PROJECTOR = "multi_modal_projector.mm_input_projection_weight"


def vision_bytes(tensors):
    return {name: values.tobytes() for name, values in vision_tensors(tensors).items()}


def edit_tensor(folder, name, value):
    tensors = {key: values.copy() for key, values in load_tensors(folder).items()}
    tensors[name].flat[-1] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=WRAPPER_TYPES)
def models(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return [tiny_wrapper(folder / str(seed), request.param, seed) for seed in range(4)]


@pytest.mark.parametrize("method", METHODS)
def test_equal_vision_tensors_keep_their_bits_under_every_method(method, models, tmp_path):
    base, *tunes = models
    unnormalized = {"normalize": False} if method == "linear" else {}
    out = merged(recipe(method, base, tunes, **unnormalized), tmp_path / "out")
    assert out.keys() == load_tensors(base).keys()
    assert vision_bytes(out) == vision_bytes(load_tensors(base)) != {}
    assert not any(np.array_equal(out[EMBEDDING], load_tensors(model)[EMBEDDING]) for model in models)
    for name in PROCESSOR_FILES:
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


def test_a_vision_tensor_that_differs_in_one_value_is_merged_whole_on_any_hosts(tmp_path, small_tiles):
    name = "vision_tower.vision_model.embeddings.patch_embedding.weight"
    a, b = tiny_wrapper(tmp_path / "a", "gemma3"), edit_tensor(tiny_wrapper(tmp_path / "b", "gemma3"), name, 1)
    settings = average(a, b, parameters={"weight": 1, "normalize": False})
    out = merged(settings, tmp_path / "out")
    np.testing.assert_array_equal(out[name], load_tensors(a)[name] + load_tensors(b)[name])
    np.testing.assert_array_equal(out[PROJECTOR], load_tensors(a)[PROJECTOR])
    run(settings, tmp_path / "hosts", PretendHosts(7))
    assert model_bytes(tmp_path / "hosts") == model_bytes(tmp_path / "out")


def test_equal_vision_tensors_are_still_checked(tmp_path):
    models = [edit_tensor(tiny_wrapper(tmp_path / name, "gemma3"), PROJECTOR, np.nan) for name in "ab"]
    with pytest.raises(InputError, match=f"{PROJECTOR} holds a NaN"):
        run(average(*models), tmp_path / "out")


def test_work_that_put_vision_tensors_through_the_method_is_finished_the_same_way(tmp_path):
    a, b = tiny_wrapper(tmp_path / "a", "gemma3"), tiny_wrapper(tmp_path / "b", "gemma3")
    edit_tensor(b, "language_model.model.layers.0.mlp.up_proj.weight", np.nan)
    settings = average(a, b, parameters={"weight": 1, "normalize": False})
    with pytest.raises(InputError, match="a NaN"):
        run(settings, tmp_path / "out")
    record = read_json(path := tmp_path / "out" / ".graft" / "job.json")
    del record["remembered"]["keeps_equal_tensors"]
    write_json(path, record)
    assert PROJECTOR not in read_json(path.with_name("merge.json"))["done"]
    out = merged(settings | {"on_bad_donor": "skip"}, tmp_path / "out")
    np.testing.assert_array_equal(out[PROJECTOR], 2 * load_tensors(a)[PROJECTOR])


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
@pytest.mark.parametrize("layouts", [list(LAYOUTS), list(reversed(LAYOUTS))], ids="-".join)
def test_the_output_has_the_first_inputs_layout(model_type, layouts, tmp_path):
    first = tiny_wrapper(tmp_path / "first", model_type, 1, layout=layouts[0])
    for layout in layouts:
        run(average(first, tiny_wrapper(tmp_path / layout, model_type, 2, layout=layout)), tmp_path / f"out-{layout}")
    assert load_tensors(tmp_path / f"out-{layouts[1]}").keys() == load_tensors(first).keys()
    assert model_bytes(tmp_path / f"out-{layouts[0]}") == model_bytes(tmp_path / f"out-{layouts[1]}")


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
@pytest.mark.parametrize("source", ["trained", "union"])
def test_a_chat_vector_joins_a_model_with_new_tokens(model_type, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"dtype": ml_dtypes.bfloat16}
    base = tiny_wrapper(tmp_path / "base", model_type, 0, **options)
    trained = tiny_wrapper(tmp_path / "trained", model_type, 1, vocab_size=VOCABULARY + 2, **options)
    add_tokens(trained, "가", "나")
    chat = make_chatty(tiny_wrapper(tmp_path / "chat", model_type, 2, **options))
    settings = recipe("task_arithmetic", "base", ["trained", "chat"], weight=1)
    out = merged(settings | {"tokenizer": {"source": source}, "chat_template": "auto"}, tmp_path / "out")

    b, t, c = (load_tensors(model)[EMBEDDING].astype(np.float32) for model in (base, trained, chat))
    np.testing.assert_allclose(out[EMBEDDING][:VOCABULARY].astype(np.float32), t[:VOCABULARY] + c - b, atol=3e-3)
    np.testing.assert_array_equal(out[EMBEDDING][VOCABULARY:].astype(np.float32), t[VOCABULARY:])
    assert vision_bytes(out) == vision_bytes(load_tensors(base))
    config, before = read_json(tmp_path / "out" / "config.json"), read_json(base / "config.json")
    assert "vocab_size" not in config
    assert (config["vision_config"], config["image_token_index"]) == (before["vision_config"], 1)
    assert read_json(tmp_path / "out" / "tokenizer_config.json")["chat_template"] == TEMPLATE
    decoder = open_decoder(open_model(tmp_path / "out"))
    assert decoder.architecture.vocab_size == VOCABULARY + 2
    assert decoder.architecture.tie_word_embeddings == (model_type == "gemma3")
    assert (decoder.tokenizer.stop_ids, decoder.tokenizer.backend.token_to_id("나")) == ({2}, VOCABULARY + 1)


def test_slices_of_a_wrappers_decoder_keep_each_layers_attention_type(tmp_path):
    model = tiny_wrapper(tmp_path / "m", "gemma3")
    slices = [{"sources": [{"model": model, "layer_range": layers}]} for layers in ([1, 2], [0, 2])]
    whole = {"models": [model]}
    modules = {"text_decoder": {"slices": slices}, "vision_tower": whole, "multi_modal_projector": whole}
    run({"merge_method": "passthrough", "modules": modules}, tmp_path / "out")
    layers = open_decoder(open_model(tmp_path / "out")).architecture.layers
    assert [layer.attention.sliding_window for layer in layers] == [None, 5, None]


def test_slices_need_no_modules_and_leave_the_vision_tower_whole(tmp_path):
    a, b = (tiny_wrapper(tmp_path / str(seed), "gemma3", seed) for seed in (1, 2))
    whole = recipe("slerp", a, [b], t=[0, 1])
    slices = [{"sources": [{"model": model, "layer_range": [0, 2]} for model in (a, b)]}]
    out = merged(whole | {"models": None, "slices": slices}, tmp_path / "sliced")
    np.testing.assert_equal(out, merged(whole, tmp_path / "whole"))


def text_twin(folder, wrapper):
    """The wrapper's decoder as a model of its own."""
    tensors = {n.removeprefix("language_model."): v for n, v in load_tensors(wrapper).items() if "language_" in n}
    tiny_model(folder, tensors=tensors)
    write_json(folder / "config.json", read_json(wrapper / "config.json")["text_config"])
    return folder


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_a_text_model_and_its_multimodal_twin_merge_as_one_model(model_type, tmp_path):
    a, b = (tiny_wrapper(tmp_path / str(seed), model_type, seed) for seed in (1, 2))
    text = text_twin(tmp_path / "text", b)
    expected = merged(average(a, b), tmp_path / "wrappers")
    np.testing.assert_equal(merged(average(a, text), tmp_path / "with vision"), expected)
    without = merged(average(text, a), tmp_path / "without")
    np.testing.assert_equal(without, load_tensors(text_twin(tmp_path / "expected", tmp_path / "wrappers")))
    slices = [{"sources": [{"model": text, "layer_range": [0, 2]}]}]
    out = merged({"merge_method": "passthrough", "base_model": a, "slices": slices}, tmp_path / "replaced")
    np.testing.assert_equal(out, load_tensors(b))


def test_a_tokenizer_without_the_image_token_is_refused(tmp_path):
    text = rename_token(tiny_model(tmp_path / "text"), "<|im_start|>", "<other>")
    with pytest.raises(InputError, match="`image_token_index`"):
        run(average(tiny_wrapper(tmp_path / "m", "mistral3"), tokenizer_source=text), tmp_path / "out")


@pytest.mark.parametrize(
    ("wrapper", "decoder", "prefix"),
    [("qwen2_5_vl", "qwen2", "model."), ("qwen3_vl", "qwen3", "model.language_model.")],
)
def test_a_qwen_text_model_merges_into_its_vl_twin(wrapper, decoder, prefix, tmp_path):
    settings = tiny_config(model_type=decoder, head_dim=8)
    a, b = tiny_tensors(settings, 1), tiny_tensors(settings, 2)
    extra = {"q_proj.bias": 32, "k_proj.bias": 16, "v_proj.bias": 16}
    if decoder == "qwen3":
        extra = {"q_norm.weight": 8, "k_norm.weight": 8}
    for tensors in (a, b):
        tensors |= {f"model.layers.{i}.self_attn.{n}": np.ones(extra[n], np.float32) for i in (0, 1) for n in extra}
    tower = f"{'model.' if decoder == 'qwen3' else ''}visual.merger.norm.weight"
    stored = {name.replace("model.", prefix, 1): values for name, values in a.items()} | {tower: np.float32([1, 2])}
    vl = tiny_model(tmp_path / "vl", tensors=stored)
    own = {"model_type": wrapper, "architectures": ["VLForConditionalGeneration"], "vision_config": {"depth": 0}}
    nested = {"text_config": settings | {"model_type": f"{wrapper}_text"}, "tie_word_embeddings": False}
    write_json(vl / "config.json", (nested if decoder == "qwen3" else settings) | own)
    out = merged(average(vl, tiny_model(tmp_path / "text", tensors=b, **settings)), tmp_path / "out")
    assert out.keys() == stored.keys() and out[tower].tolist() == [1, 2]
    for name in a:
        np.testing.assert_allclose(out[name.replace("model.", prefix, 1)], (a[name] + b[name]) / 2, atol=1e-6)
