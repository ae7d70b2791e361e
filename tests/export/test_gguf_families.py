"""llama.cpp on graft's GGUF files, against transformers on the models that they came from."""

import itertools

import numpy as np
import pytest
from tokenizers import Tokenizer

from graft.export.gguf import tensors
from tests.export.support import ENGLISH, exported, gguf_tensors
from tests.support import llama_cpp
from tests.support.outside import ROOT, run_oracle
from tests.support.tiny import tiny_config, tokenizer_json, write_json, write_tokenizer

CONTEXT = 128
TOLERANCE = 0.003  # llama.cpp keeps keys and values in F16
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}


def longrope(pairs, original=64):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(2, 9, pairs).tolist()}
    return {"rope_type": "longrope", "original_max_position_embeddings": original, **factors}


def layers(*pattern, times):
    return {"layer_types": [f"{name}_attention" for name in pattern] * times, "num_hidden_layers": len(pattern) * times}


ROPES = {
    "llama": {},
    "theta": {"rope_theta": 500.0},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": LLAMA3 | SHORT},
    "yarn": {"rope_scaling": YARN},
    "yarn-ramp": {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.2, "truncate": False}},
    "yarn-amplitude": {"rope_scaling": YARN | {"attention_factor": 1.5}},
    "longrope": {"rope_scaling": longrope(8)},
}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
QWEN3_5 |= {"linear_value_head_dim": 16, "partial_rotary_factor": 0.5}
SLIDES = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 5.0, "tie_word_embeddings": True}
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA4 |= SLIDES | {"final_logit_softcapping": 5.0, "tie_word_embeddings": True}
GPT_OSS = {"model_type": "gpt_oss", "head_dim": 16, **MIXTRAL, **SLIDES}
CASES = ROPES | {
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-yarn": {"model_type": "qwen2", **ROPES["yarn"]},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3-linear": {"model_type": "qwen3", "head_dim": 8, **ROPES["linear"]},
    "mixtral": {"model_type": "mixtral", **MIXTRAL},
    "qwen3-moe": {"model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True, **QWEN_EXPERTS},
    "qwen3.5": QWEN3_5,
    "qwen3.5-yarn": QWEN3_5 | layers("linear", "linear", "linear", "full", times=1) | ROPES["yarn"],
    "qwen3.5-moe": QWEN3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 3.0, **GEMMA, **SLIDES},
    "gemma2-27b": {"model_type": "gemma2", **GEMMA, **SLIDES, **layers("sliding", "full", times=23)},
    "gemma3": {"model_type": "gemma3_text", "rope_local_base_freq": 100.0, **GEMMA, **SLIDES, **ROPES["linear"]},
    "gemma3-yarn": {"model_type": "gemma3_text", **GEMMA, **SLIDES, **ROPES["yarn"], "tie_word_embeddings": False},
    "gemma3-27b": {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 16, **GEMMA},
    "gemma3-only-sliding": {"model_type": "gemma3_text", "rope_local_base_freq": 100.0, **GEMMA, **ROPES["linear"]},
    "gemma4-e2b": GEMMA4
    | layers("sliding", "full", times=2)
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4-moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4-unified": GEMMA4 | {"model_type": "gemma4_unified_text"},
    "gpt-oss": GPT_OSS | ROPES["yarn"] | {"tie_word_embeddings": True},
    "gpt-oss-published": GPT_OSS
    | {"head_dim": 64, "rope_theta": 150000.0, "max_position_embeddings": 131072}
    | {"rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}},
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "olmo2": {"model_type": "olmo2", "tie_word_embeddings": True},
    "olmo3": {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": YARN | {"attention_factor": 1.5}, **SLIDES},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "apertus": {"model_type": "apertus", "tie_word_embeddings": True, **ROPES["llama3"]},
    "granite": {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
    | {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_bias": True, "mlp_bias": True},
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": longrope(6), **SHORT},
    "phi3-short": {"model_type": "phi3", "rope_scaling": longrope(8, 256), "original_max_position_embeddings": 256}
    | {"max_position_embeddings": 1024},
    "cohere2": {"model_type": "cohere2", "logit_scale": 0.5, "tie_word_embeddings": True, **SLIDES},
    "cohere2-only-sliding": {"model_type": "cohere2", "tie_word_embeddings": True, **ROPES["yarn"]},
    "exaone4": {"model_type": "exaone4", "sliding_window": None, **layers("full", times=2), **ROPES["llama3"]},
    "exaone4-32b": {"model_type": "exaone4", "num_hidden_layers": 64, "sliding_window": 16, **ROPES["llama3"]},
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """Each case as transformers saves it, and its perplexity there."""
    root = tmp_path_factory.mktemp("families")
    ids = Tokenizer.from_str(tokenizer_json()).encode(ENGLISH).ids[:CONTEXT]
    np.save(root / "tokens.npy", [ids])
    for name, changes in CASES.items():
        (root / name).mkdir()
        write_json(
            root / name / "config.json", tiny_config(hidden_size=64, architectures=None, pad_token_id=None, **changes)
        )
    run_oracle(ROOT / "tests" / "export" / "oracles" / "logits.py", root)
    for name in CASES:
        write_tokenizer(root / name / "saved")
    logits = {name: np.load(root / name / "logits.npy") for name in CASES}
    return {name: (root / name / "saved", llama_cpp.perplexity_of_logits(logits[name], ids)) for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_gives_the_perplexity_that_transformers_does(judged, name, tmp_path, capsys):
    model, expected = judged[name]
    advice = exported(model, file := tmp_path / "model.gguf")["advice"]
    assert "warning" not in capsys.readouterr().err
    is_rounded = any("rounds the ends of YaRN's ramp" in line for line in advice)
    assert is_rounded == (name == "gpt-oss-published")
    assert llama_cpp.perplexity(file, ENGLISH, CONTEXT) == pytest.approx(
        expected, rel=0.01 if is_rounded else TOLERANCE
    )


def test_a_wrong_rope_would_show(judged):
    """These cases have the same weights."""
    for one, other in itertools.combinations(ROPES, 2):
        assert judged[one][1] != pytest.approx(judged[other][1], rel=3 * TOLERANCE), (one, other)


def test_the_spelling_of_transformers_4_gives_the_same_file(judged, tmp_path):
    for name in ROPES:
        saved = judged[name][0]
        (old := tmp_path / name).mkdir()
        for file in saved.iterdir():
            (old / file.name).symlink_to(saved.parent / file.name if file.name == "config.json" else file)
        files = [exported(model, tmp_path / f"{name}-{i}" / "x.gguf")["model"] for i, model in enumerate([saved, old])]
        assert len({(tmp_path / file).read_bytes() for file in files}) == 1


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0"])
def test_each_type_has_the_values_that_llama_quantize_gives(judged, dtype, tmp_path):
    model, expected = judged["biased"]
    exported(model, tmp_path / "full.gguf")
    exported(model, file := tmp_path / "ours.gguf", dtype=dtype)
    ours, theirs = gguf_tensors(file), gguf_tensors(llama_cpp.quantize(tmp_path / "full.gguf", dtype.upper()))
    assert ours.keys() == theirs.keys() and ours["blk.0.attn_q.weight"][0] == dtype.upper()
    for name, (kind, values) in ours.items():
        assert kind == theirs[name][0] and np.array_equal(values, theirs[name][1]), name
    assert llama_cpp.perplexity(file, ENGLISH, CONTEXT) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe", "gemma4-e2b", "gpt-oss", "phi3"])
def test_a_quantized_file_runs_and_does_not_depend_on_the_block_size(judged, name, tmp_path, monkeypatch):
    model, expected = judged[name]
    exported(model, file := tmp_path / "large" / "m.gguf", dtype="q8_0")
    # Rounding sends some tokens to other experts.
    assert llama_cpp.perplexity(file, ENGLISH, CONTEXT) == pytest.approx(expected, rel=0.1)
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 200)
    monkeypatch.setattr(tensors, "EXPERT_READ_VALUES", 700)
    exported(model, other := tmp_path / "small" / "m.gguf", dtype="q8_0")
    assert other.read_bytes() == file.read_bytes()
