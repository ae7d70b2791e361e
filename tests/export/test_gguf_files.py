"""What a GGUF export refuses, and where it writes."""

import resource
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from graft.core.storage import list_names
from graft.export.gguf import tensors as gguf_blocks
from graft.export.gguf.file import Encoding
from tests.export.support import edit, exported, gguf_keys, gguf_tensors, refusal
from tests.support.command import graft, graft_json
from tests.support.families import tiny_family
from tests.support.multimodal import LAYOUTS, tiny_wrapper
from tests.support.tiny import load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
FULL, SLIDING = "full_attention", "sliding_attention"
BOTH = {"layer_types": [SLIDING, FULL]}
UP = "model.layers.1.mlp.up_proj.weight"


def planted(folder, value):
    tensors = tiny_tensors(tiny_config())
    tensors[UP][3, 5] = value
    return tiny_model(folder, tensors=tensors)


def test_the_command_keeps_the_type_and_names_the_file_after_its_folder(tmp_path):
    model = tiny_model(tmp_path / "tiny", dtype=ml_dtypes.bfloat16)
    result = graft_json("export", model, tmp_path / "korean", "--format", "gguf")
    file = tmp_path / "korean" / "korean-BF16.gguf"
    assert (result["model"], result["dtype"], result["bytes"]) == (str(file), "BF16", file.stat().st_size)
    assert [gguf_keys(file)[f"general.{key}"] for key in ("name", "file_type")] == ["korean", 32]


def test_any_place_gets_the_same_bytes_and_the_same_command_changes_nothing(tiny, tmp_path, place):
    exported(tiny, expected := tmp_path / "here" / "m.gguf", dtype="q8_0")
    for _ in range(2):
        exported(tiny, place / "m.gguf", dtype="q8_0")
        exported(tiny, place / "m", dtype="q8_0")
    assert (place / "m.gguf").read_bytes() == (place / "m" / "m-Q8_0.gguf").read_bytes() == expected.read_bytes()
    assert list_names(place) == {"m.gguf", "m"}


def test_nothing_is_overwritten(tiny, tmp_path):
    exported(tiny, file := tmp_path / "m.gguf")
    exported(tiny, tmp_path / "folder")
    exported(tiny, tmp_path / "hf", "hf")
    written = file.read_bytes()
    assert "overwrites nothing" in refusal(planted(tmp_path / "other", 1), file) and file.read_bytes() == written
    assert "did not write" in refusal(tiny, tiny)
    assert "named like a file" in refusal(tiny, tmp_path / "m.safetensors")
    assert "named like a file" in refusal(tiny, tmp_path / "n.gguf", "hf")
    edit(tiny / "tokenizer_config.json", eos_token="<|im_end|>")
    assert "has changed since" in refusal(tiny, tmp_path / "folder")
    assert "has changed since" in refusal(tiny, tmp_path / "hf", "hf")


@pytest.mark.parametrize("out", ["m.gguf", "folder"])
@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [(np.nan, "bf16", "not finite"), (-np.inf, "f32", "not finite"), (1e5, "f16", "F16"), (-1e7, "q8_0", "Q8_0")],
)
def test_a_bad_value_is_refused_by_its_tensor(value, dtype, words, out, tmp_path):
    message = refusal(planted(tmp_path / "model", value), tmp_path / out, dtype=dtype)
    assert UP in message and words in message and "graft heal" in message


def test_an_absurd_value_that_fits_is_warned_of(tmp_path, capsys):
    exported(planted(tmp_path / "model", 1e5), tmp_path / "m.gguf", dtype="bf16")
    assert f"{UP} holds 100000" in capsys.readouterr().err


@given(
    st.sampled_from(["F16", "BF16"]), st.floats(0, width=32, allow_infinity=False) | st.floats(65500, 65540, width=32)
)
def test_a_type_holds_just_what_stays_finite_in_it(name, value):
    encoding, kind = Encoding(name), {"F16": np.float16, "BF16": ml_dtypes.bfloat16}[name]
    assert encoding.holds(value) == np.isfinite(np.frombuffer(encoding.encode(np.float32([[value]])), kind)[0])


@settings(max_examples=10)
@given(st.sampled_from([2, 4, 6]), st.integers(1, 3), st.sampled_from([24, 96]), st.integers(1, 700))
def test_rows_are_paired_within_each_head_whatever_the_block_size(tmp_path_factory, head, heads, width, block):
    folder = tmp_path_factory.mktemp("heads")
    shape = {"head_dim": head, "num_attention_heads": 2 * heads, "num_key_value_heads": heads, "hidden_size": width}
    source = tiny_tensors(tiny_config(**shape), dtype=np.float16)["model.layers.0.self_attn.k_proj.weight"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf_blocks, "BLOCK_VALUES", block)
        exported(tiny_model(folder / "model", dtype=np.float16, **shape), folder / "m.gguf", dtype="q8_0")
    kind, values = gguf_tensors(folder / "m.gguf")["blk.0.attn_k.weight"]
    order = [row - row % head + row % head // 2 + row % 2 * head // 2 for row in range(head * heads)]
    assert kind == ("F16" if width % 32 else "Q8_0") and np.allclose(values, source[order], atol=0.003)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "glm4"}, "is of the type `glm4`"),
        ({"model_type": None}, "no config.json with a model_type"),
        ({"hidden_act": "gelu"}, "`gelu` is not implemented"),
        ({"hidden_act": "gelu_new"}, "`hidden_act` of gelu"),
        ({"rms_norm_eps": 2.0}, "rms_norm_eps"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers` cannot be"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "has no use for model.layers.1."),
        ({"num_key_value_heads": 4}, "wrong shape for model.layers.0.self_attn.k_proj.weight"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "`rope_type: dynamic` is not implemented"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"model_type": "qwen2", "rope_scaling": YARN | {"beta_fast": 16}}, "`beta_fast: 16"),
        ({"rope_scaling": "linear"}, "config.json"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen2", "rope_scaling": LLAMA3}, "llama3 RoPE"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention biases"),
        ({"model_type": "qwen3", "head_dim": 8, "rope_scaling": LONGROPE}, "longrope RoPE"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": False}, "`norm_topk_prob: false`"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "layers without experts"),
        ({"model_type": "mixtral", "num_local_experts": 513}, "more than 512 experts"),
        ({"model_type": "qwen3_5_text", "linear_value_head_dim": 64}, "`linear_value_head_dim` other than"),
        ({"model_type": "qwen3_5_text", "layer_types": [FULL, "linear_attention"]}, "at a regular interval"),
        ({"model_type": "gemma2"}, "an untied lm_head"),
        ({"model_type": "gemma2", "attn_logit_softcapping": None}, "no `attn_logit_softcapping`"),
        ({"model_type": "gemma2", "final_logit_softcapping": None}, "no `final_logit_softcapping`"),
        ({"model_type": "gemma3_text", "layer_types": [FULL, SLIDING]}, "at a regular interval"),
        ({"model_type": "gemma3_text", **BOTH, "rope_scaling": YARN | {"attention_factor": 2}}, "`attention_factor`"),
        ({"model_type": "gemma3_text", **BOTH, "rope_parameters": {SLIDING: YARN}}, "yarn RoPE in its sliding layers"),
        ({"model_type": "gemma4_text", "layer_types": [FULL] * 2, "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "gpt_oss", "layer_types": [SLIDING] * 2}, "`layer_types` of only one type"),
        ({"model_type": "gpt_oss", "swiglu_limit": 9.0}, "`swiglu_limit: 9.0`"),
        ({"model_type": "gpt_oss", "attention_bias": False}, "`attention_bias: false`"),
        ({"model_type": "olmo3", **BOTH, "rope_parameters": {SLIDING: {"rope_theta": 50}}}, "another `rope_theta`"),
        ({"model_type": "olmo2", "head_dim": 16}, "a head_dim of its own"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no RoPE in layer 1 of 2"),
        ({"model_type": "smollm3", "mlp_bias": True}, "MLP biases"),
        ({"model_type": "granite", "residual_multiplier": 0.0}, "a multiplier of 0"),
        ({"model_type": "cohere2"}, "an untied lm_head"),
        ({"model_type": "exaone4", **BOTH}, "no RoPE in layer 1 of 2"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(changes, words, tiny, tmp_path):
    edit(tiny / "config.json", **changes)
    assert words in refusal(tiny, tmp_path / "m.gguf")


def test_problems_come_together(tmp_path):
    model = tiny_model(tmp_path / "model", tie_word_embeddings=True)
    edit(model / "config.json", tie_word_embeddings=False)
    (model / "tokenizer.json").unlink()
    message = refusal(model, tmp_path / "m.gguf", dtype="q4_k_m")
    assert all(words in message for words in ("3 problems", "llama-quantize", "no tokenizer.json", "lacks lm_head"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mistral_3_gives_the_file_of_its_text_decoder_and_says_so(tmp_path, layout):
    wrapper = tiny_wrapper(tmp_path / "wrapper", "mistral3", layout=layout)
    decoder = tiny_model(tmp_path / "decoder", **read_json(wrapper / "config.json")["text_config"])
    results = [exported(model, tmp_path / f"{model.name}-out" / "m.gguf") for model in (wrapper, decoder)]
    assert (tmp_path / results[0]["model"]).read_bytes() == (tmp_path / results[1]["model"]).read_bytes()
    assert "only the text decoder" in results[0]["advice"][0] and results[1]["advice"] == []


def test_a_gemma_3_gives_one_file_from_each_layout(tmp_path):
    for layout in LAYOUTS:
        exported(tiny_wrapper(tmp_path / layout, "gemma3", layout=layout), tmp_path / f"{layout}-out" / "m.gguf")
    assert len({(tmp_path / f"{layout}-out" / "m.gguf").read_bytes() for layout in LAYOUTS}) == 1


def test_chat_templates_come_from_a_processors_file_and_from_their_folder(tiny, tmp_path):
    write_json(tiny / "chat_template.json", {"chat_template": "{{ messages }}"})
    (tiny / "additional_chat_templates").mkdir()
    (tiny / "additional_chat_templates" / "tool_use.jinja").write_bytes(b"{{ tools }}")
    exported(tiny, tmp_path / "m.gguf")
    keys = gguf_keys(tmp_path / "m.gguf")
    assert keys["tokenizer.chat_template"] == "{{ messages }}"
    assert keys["tokenizer.chat_template.tool_use"] == "{{ tools }}"


def test_scaling_that_was_added_by_hand_keeps_the_models_rope_theta(tiny, tmp_path):
    config = read_json(tiny / "config.json") | {"rope_scaling": {"type": "yarn", "factor": 4.0}}
    del config["rope_theta"]
    write_json(tiny / "config.json", config | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}})
    exported(tiny, tmp_path / "m.gguf")
    keys = gguf_keys(tmp_path / "m.gguf")
    assert (keys["llama.rope.freq_base"], keys["llama.rope.scaling.type"]) == (1e6, "yarn")


@pytest.mark.parametrize(("window", "context"), [(64, 64), (4096, 256), (None, 256)])
def test_the_context_ends_where_llama_cpp_would_need_the_sliding_window(tmp_path, window, context):
    result = exported(tiny_model(tmp_path / "model", model_type="mistral", sliding_window=window), tmp_path / "m.gguf")
    assert gguf_keys(tmp_path / "m.gguf")["llama.context_length"] == context
    assert any("64 tokens" in line for line in result["advice"]) == (window == 64)


def test_memory_does_not_follow_the_largest_tensor(tmp_path):
    model = tiny_model(tmp_path / "model", dtype=np.float16, intermediate_size=1 << 17, num_hidden_layers=1)
    tracemalloc.start()
    exported(model, tmp_path / "m.gguf", dtype="q8_0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * (1 << 17) * 4 * 0.75  # one tensor in float32


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_memory_does_not_follow_the_size_of_the_experts(family, tmp_path, monkeypatch):
    """Mixtral stores each expert apart. gpt-oss stores them together, fused and transposed."""
    sizes = {"num_hidden_layers": 2, "num_local_experts": 16, "intermediate_size": 8192, "swiglu_limit": 7.0}
    model = tiny_family(tmp_path / "model", family, dtype=np.float16, **sizes)
    monkeypatch.setattr(gguf_blocks, "BLOCK_VALUES", 1 << 14)
    tracemalloc.start()
    exported(model, tmp_path / "m.gguf")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 8192 * 32 * 4 * 0.5  # one projection of all experts in float32


def test_mxfp4_experts_have_the_values_that_llama_cpp_reads_from_the_same_codes(tmp_path):
    model, random = tiny_family(tmp_path / "model", "gpt_oss", swiglu_limit=7.0), np.random.default_rng(0)
    tensors = load_tensors(model)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        tensors[f"{name}_scales"] = random.integers(120, 124, (experts, outputs, inputs // 32), dtype=np.uint8)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    edit(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    exported(model, tmp_path / "m.gguf")

    blocks, scales = (tensors[f"model.layers.1.mlp.experts.gate_up_proj_{part}"] for part in ("blocks", "scales"))
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
    packed = np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], axis=-1)  # as ggml packs them
    expected = gguf.dequantize(packed.reshape(*scales.shape[:2], -1), gguf.GGMLQuantizationType.MXFP4)
    written = gguf_tensors(tmp_path / "m.gguf")
    assert np.array_equal(written["blk.1.ffn_gate_exps.weight"][1], expected[:, ::2])
    assert np.array_equal(written["blk.1.ffn_up_exps.weight"][1], expected[:, 1::2])


_DIES = """
import os, sys
from graft.cli import main
from graft.weights.writer import DiskFiles

unwanted = {"jax", "ray"} if "gguf" in sys.argv else {"jax", "ray", "transformers"}
DiskFiles.finish = lambda files: os._exit(1 if unwanted & sys.modules.keys() else 9)
main()
"""


@pytest.mark.parametrize(("format", "out", "file"), [("gguf", "m.gguf", "m.gguf"), ("hf", "m", "m/config.json")])
def test_a_kill_or_a_full_disk_leaves_nothing_that_looks_complete(format, out, file, tiny, tmp_path):
    """The killed process also shows that it got that far without JAX or Ray."""
    arguments = ["export", tiny, (place := tmp_path / "place") / out, "--format", format]
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))}
    assert "same command" in graft(*arguments, code=3, **full).stderr
    assert subprocess.run([sys.executable, "-c", _DIES, *arguments], capture_output=True).returncode == 9
    assert not [path for path in place.rglob("*") if path.name.endswith((".gguf", ".safetensors", "config.json"))]
    exported(tiny, place / out, format)
    exported(tiny, tmp_path / out, format)
    assert (place / file).read_bytes() == (tmp_path / file).read_bytes()
    assert [path.name for path in place.iterdir()] == [out]
