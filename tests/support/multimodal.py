"""Tiny Gemma 3 and Mistral 3 folders with vision towers, laid out as the published ones are."""

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import VOCABULARY, tiny_config, tiny_tensors, write_json, write_tokenizer

WRAPPER_TYPES = ("gemma3", "mistral3")
IMAGE_TOKEN_ID = 1
# The prefixes of the decoder, of the head and of the other modules.
LAYOUTS = {
    "published": ("language_model.model.", "language_model.", ""),
    "nested": ("model.language_model.", "", "model."),
    "short": ("language_model.", "language_model.", ""),
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}


def wrapper_config(model_type, **text_changes):
    """Like the published configs, these leave much to transformers' defaults, the tying of the head included."""
    if model_type == "gemma3":
        text = {"model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2}
        text |= {"query_pre_attn_scalar": 12, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        own = {"architectures": ["Gemma3ForConditionalGeneration"], "mm_tokens_per_image": 4, "eos_token_id": 0}
        own |= {"boi_token_index": 3, "eoi_token_index": 4}
        vision = {"model_type": "siglip_vision_model", "vision_use_head": False}
    else:
        text = {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9, "rms_norm_eps": 1e-5}
        own = {"architectures": ["Mistral3ForConditionalGeneration"], "spatial_merge_size": 2}
        vision = {"model_type": "pixtral", "head_dim": 8}
    sections = {"text_config": _TEXT | text | text_changes, "vision_config": _VISION | vision}
    return {"model_type": model_type, "image_token_index": IMAGE_TOKEN_ID, **own, **sections}


def tiny_wrapper(folder, model_type, seed=0, dtype=np.float32, layout="published", **text_changes):
    """Writes a complete model folder. `seed` changes only the decoder, as fine-tuning on text does."""
    config = wrapper_config(model_type, **text_changes) | {"torch_dtype": np.dtype(dtype).name}
    decoder_prefix, head_prefix, other_prefix = LAYOUTS[layout]
    tensors = {
        (decoder_prefix + name.removeprefix("model.") if name.startswith("model.") else head_prefix + name): values
        for name, values in _decoder_tensors(config["text_config"], seed).items()
    }
    random = np.random.default_rng(1000)
    shapes = _siglip_shapes() if model_type == "gemma3" else _pixtral_shapes()
    tensors |= {other_prefix + name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}

    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {n: values.astype(dtype) for n, values in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"bos_token_id": 0, "eos_token_id": 0})
    write_json(folder / "preprocessor_config.json", {"do_resize": True, "size": {"height": 28, "width": 28}})
    write_json(folder / "processor_config.json", {"image_seq_length": 4})
    write_tokenizer(folder)
    return folder


def vision_tensors(tensors):
    return {name: values for name, values in tensors.items() if "vision_tower." in name or "_projector." in name}


def _decoder_tensors(text, seed):
    is_gemma = text["model_type"] == "gemma3_text"
    tensors = tiny_tensors(tiny_config(**text | {"tie_word_embeddings": is_gemma}), seed)
    if not is_gemma:
        return tensors
    norms = dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], text["hidden_size"])
    norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], text["head_dim"])
    random = np.random.default_rng(seed)
    layers = range(text["num_hidden_layers"])
    return tensors | {
        f"model.layers.{i}.{n}.weight": random.normal(0, 0.1, size) for i in layers for n, size in norms.items()
    }


def _siglip_shapes():
    layer = {f"self_attn.{name}_proj": (16, 16) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (16,), "layer_norm2": (16,), "mlp.fc1": (24, 16), "mlp.fc2": (16, 24)}
    modules = {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    modules |= {"embeddings.patch_embedding": (16, 3, 14, 14), "post_layernorm": (16,)}
    tower = {f"{name}.weight": shape for name, shape in modules.items()}
    tower |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    tower["embeddings.position_embedding.weight"] = (4, 16)
    return {f"vision_tower.vision_model.{name}": shape for name, shape in tower.items()} | {
        "multi_modal_projector.mm_input_projection_weight": (16, 32),
        "multi_modal_projector.mm_soft_emb_norm.weight": (16,),
    }


def _pixtral_shapes():
    layer = {f"attention.{name}_proj": (16, 16) for name in "qkvo"} | {"attention_norm": (16,), "ffn_norm": (16,)}
    layer |= {"feed_forward.gate_proj": (24, 16), "feed_forward.up_proj": (24, 16), "feed_forward.down_proj": (16, 24)}
    tower = {f"transformer.layers.0.{name}": shape for name, shape in layer.items()}
    tower |= {"ln_pre": (16,), "patch_conv": (16, 3, 14, 14)}
    projector = {"linear_1": (32, 16), "linear_2": (32, 32), "norm": (16,), "patch_merger.merging_layer": (16, 64)}
    return {f"vision_tower.{name}.weight": shape for name, shape in tower.items()} | {
        f"multi_modal_projector.{name}.weight": shape for name, shape in projector.items()
    }
