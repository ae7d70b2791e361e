"""Pairs of models that differ as published ones do, yet agree wherever both have a weight.

Each function edits a copy of a tiny model. A mean of the two must then compute what one of them computes.
"""

import re
import shutil
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny import read_json, write_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SPARE_TENSORS = r"v_head\.|layers\.6\."  # a value head and a draft layer, which transformers has no use for


@dataclass
class Folder:
    """A model folder in memory."""

    config: dict
    tensors: dict
    tokenizer: dict
    chat_template: str | None = None
    is_whole: bool = True  # whether it is a model that transformers loads as it is

    @classmethod
    def read(cls, path):
        tensors = load_file(path / "model.safetensors")
        return cls(read_json(path / "config.json"), tensors, read_json(path / "tokenizer.json"))

    def write(self, path, original):
        shutil.copytree(original, path)
        write_json(path / "config.json", self.config)
        write_json(path / "tokenizer.json", self.tokenizer)
        if self.chat_template:
            (path / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        tensors = {name: np.ascontiguousarray(value) for name, value in self.tensors.items()}
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        return str(path)

    def drop(self, pattern):
        kept = {name: value for name, value in self.tensors.items() if not re.search(pattern, name)}
        assert len(kept) < len(self.tensors), pattern
        self.tensors = kept

    def rename(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, name): value for name, value in self.tensors.items()}

    def retype(self, model_type, architecture, **settings):
        self.config |= {"model_type": model_type, "architectures": [architecture], **settings}


def tie_head(model, random):
    """The head is the embedding in the other model too, so that the two agree."""
    model.config["tie_word_embeddings"] = True
    model.drop(HEAD)


def lose_prefix(model, random):
    model.rename(r"^(model|transformer)\.", "")


def lose_head(model, random):
    model.drop(HEAD)
    model.rename(r"^model\.", "")
    model.config["architectures"] = [model.config["architectures"][0].replace("ForCausalLM", "Model")]
    model.is_whole = False


def lose_tensor(model, random):
    model.drop(re.escape(random.choice(sorted(name for name in model.tensors if ".layers." in name))))
    model.is_whole = False


def lose_last_layers(model, random):
    depth = random.choice([3, 4, 5])
    model.drop(rf"layers\.[{depth}-9]\.")
    model.config["num_hidden_layers"] = depth
    if "layer_types" in model.config:
        model.config["layer_types"] = model.config["layer_types"][:depth]


def gain_value_head(model, random):
    model.tensors["v_head.summary.weight"] = np.ones((1, model.config["hidden_size"]), np.float32)


def gain_nan(model, random):
    model.tensors[f"model.layers.{random.randrange(6)}.mlp.up_proj.weight"][3, 5] = np.nan
    model.is_whole = False


def gain_biases(model, random):
    model.config["attention_bias"] = True
    _add_biases(model, "qkvo")


def gain_draft_layer(model, random):
    depth, hidden_size = model.config["num_hidden_layers"], model.config["hidden_size"]
    last, draft = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    model.tensors |= {name.replace(last, draft): value for name, value in model.tensors.items() if last in name}
    model.tensors[f"{draft}eh_proj.weight"] = np.ones((hidden_size, 2 * hidden_size), np.float32)
    model.tensors |= {f"{draft}{norm}.weight": np.ones(hidden_size, np.float32) for norm in ("enorm", "hnorm")}
    model.config["num_nextn_predict_layers"] = 1


def fuse_experts(model, random):
    for prefix in sorted({name.partition("experts.")[0] + "experts." for name in model.tensors if ".experts." in name}):
        gate, up, down = (
            np.stack([model.tensors[f"{prefix}{expert}.{part}_proj.weight"] for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        model.tensors |= {f"{prefix}gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}down_proj": down}
    model.drop(r"\.experts\.\d")


def pad_vocabulary(model, random):
    _append_embeddings(model, random.choice([3, 11, 59]))


def add_tokens(model, random):
    _append_embeddings(model, _append_tokens(model, [f"<|tool_{i}|>" for i in range(random.choice([1, 5]))]))


def add_tokens_without_embeddings(model, random):
    _append_tokens(model, ["<|pad|>"])


def add_chat_tokens(model, random):
    _append_embeddings(model, _append_tokens(model, ["<|turn|>", "<|end_of_turn|>"]))
    model.chat_template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end_of_turn|>{% endfor %}"


def shuffle_tokens(model, random):
    """Gives the ordinary tokens other ids, and moves their embeddings along."""
    vocab = model.tokenizer["model"]["vocab"]
    new_ids = np.arange(model.config["vocab_size"])
    new_ids[3 : len(vocab)] = random.sample(range(3, len(vocab)), len(vocab) - 3)
    model.tokenizer["model"]["vocab"] = {token: int(new_ids[i]) for token, i in vocab.items()}
    for name in {EMBEDDING, HEAD} & model.tensors.keys():
        model.tensors[name] = model.tensors[name][np.argsort(new_ids)]


def unwrap(model, random):
    """Leaves the text model of a multimodal one."""
    text = model.config["text_config"]
    architecture = model.config["architectures"][0].replace("ForConditionalGeneration", "ForCausalLM")
    model.config = text | {"architectures": [architecture], "tie_word_embeddings": model.config["tie_word_embeddings"]}
    model.drop("visual|vision|projector")
    model.rename(r"language_model\.", "")


def become_mistral(model, random):
    model.retype("mistral", "MistralForCausalLM", sliding_window=None)


def become_qwen2(model, random):
    model.retype("qwen2", "Qwen2ForCausalLM")
    _add_biases(model, "qkv")


def become_qwen3(model, random):
    model.retype("qwen3", "Qwen3ForCausalLM")
    for name in [name for name in model.tensors if name.endswith(("q_proj.weight", "k_proj.weight"))]:
        model.tensors[name.replace("_proj", "_norm")] = np.full(model.config["head_dim"], 1.5, np.float32)


def become_mixtral(model, random):
    """Makes two experts of each MLP."""
    model.retype("mixtral", "MixtralForCausalLM", num_local_experts=2, num_experts_per_tok=1)
    for layer in range(model.config["num_hidden_layers"]):
        mlp, moe = f"model.layers.{layer}.mlp", f"model.layers.{layer}.block_sparse_moe"
        model.tensors[f"{moe}.gate.weight"] = np.eye(2, model.config["hidden_size"], dtype=np.float32)
        for expert in range(2):
            for theirs, ours in (("w1", "gate"), ("w2", "down"), ("w3", "up")):
                model.tensors[f"{moe}.experts.{expert}.{theirs}.weight"] = model.tensors[f"{mlp}.{ours}_proj.weight"]
    model.drop(r"\.mlp\.")


def _add_biases(model, projections):
    for name in [name for name in model.tensors if re.search(rf"\.[{projections}]_proj\.weight", name)]:
        model.tensors[name.replace("weight", "bias")] = np.linspace(-1, 1, len(model.tensors[name]), dtype=np.float32)


def _append_tokens(model, tokens):
    added = model.tokenizer["added_tokens"]
    added += [added[-1] | {"id": added[-1]["id"] + i, "content": token} for i, token in enumerate(tokens, 1)]
    return len(tokens)


def _append_embeddings(model, count):
    model.config["vocab_size"] += count
    for name in {EMBEDDING, HEAD} & model.tensors.keys():
        model.tensors[name] = np.concatenate([model.tensors[name], model.tensors[name][:count]])


VOCABULARY_CHANGES = [pad_vocabulary, add_tokens, add_tokens_without_embeddings, add_chat_tokens, shuffle_tokens]
TENSOR_CHANGES = [tie_head, lose_head, lose_tensor, lose_last_layers, gain_value_head, gain_nan, gain_biases]
TYPE_CHANGES = [become_mistral, become_qwen2, become_qwen3, become_mixtral]
MISMATCHES = {
    "llama": VOCABULARY_CHANGES + TENSOR_CHANGES + TYPE_CHANGES,
    "gpt2": [lose_prefix],
    "gemma3_text": [lose_prefix, lose_last_layers],
    "qwen3_moe": [fuse_experts, lose_tensor, lose_last_layers],
    "glm4_moe": [gain_draft_layer, fuse_experts],
    "gemma3": [unwrap, lose_tensor],
    "qwen3_5": [unwrap],
}
