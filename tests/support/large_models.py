"""The sizes of published models, for planning without their weights."""

from tests.support.tiny import write_json


def sized_config(kind, vocabulary, width, inner, layers, heads, kv_heads, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": kind, **sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


LARGE = {
    "mistral-7b": sized_config("mistral", 32000, 4096, 14336, 32, 32, 8, sliding_window=4096),
    "nemo-12b": sized_config("mistral", 131072, 5120, 14336, 40, 32, 8, head_dim=128, sliding_window=None),
    "llama-8b": sized_config("llama", 128256, 4096, 14336, 32, 32, 8, max_position_embeddings=131072),
    "llama-1b": sized_config(
        "llama", 128256, 2048, 8192, 16, 32, 8, max_position_embeddings=8192, tie_word_embeddings=True
    ),
    "gemma3-12b": {
        "model_type": "gemma3",
        "text_config": sized_config("gemma3_text", 262208, 3840, 15360, 48, 16, 8, head_dim=256, sliding_window=1024),
    },
    "qwen3.5-9b": {
        "model_type": "qwen3_5",
        "text_config": sized_config(
            "qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, head_dim=256, linear_num_value_heads=32
        ),
    },
    "qwen3-30b-a3b": sized_config(
        *("qwen3_moe", 151936, 2048, 6144, 48, 32, 4),
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}
# The Korean recipes with other models and machines: the model, the target, and a batch's rows and their length.
POD_RUNS = {
    "mistral-7b-v5e-16": ("mistral-7b", "v5e-16", 256, 4096),
    "mistral-7b-v4-32": ("mistral-7b", "v4-32", 256, 4096),
    "mistral-7b-v3-128": ("mistral-7b", "v3-128", 512, 2048),  # v3 has no splash attention, so rows are shorter
    "nemo-12b-v5e-64": ("nemo-12b", "v5e-64", 256, 4096),
    "llama-8b-v6e-64": ("llama-8b", "v6e-64", 256, 8192),
    "llama-8b-h100-8": ("llama-8b", "h100-8", 256, 4096),
}


def pod_run(name, folder):
    """The recipe, its overrides and its target."""
    model, target, rows, length = POD_RUNS[name]
    overrides = [f"expanded.expand.model={config_only(folder, model)}"]
    overrides += [f"trained.train.batch_size={rows}", f"trained.train.sequence_length={length}"]
    return "korean-tpu" if target.startswith("v") else "korean-gpu", overrides, target


def config_only(folder, name, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", LARGE[name] | changes)
    return folder
