"""Checks that the inputs' architectures and tokenizers fit together."""

from collections import defaultdict

import numpy as np

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.merge.config import MergeConfig
from graft.merge.inputs import Inputs
from graft.models.config import ModelConfig
from graft.models.tensor_names import is_head, is_recomputed
from graft.models.tokenizer.compare import TokenizerGroup, clashing_ids

CLASHES_SHOWN = 5
# Model types that compute the same function when they hold the same tensors.
_LIKE_LLAMA = {"llama", "mistral", "ministral", "ministral3", "qwen2"}
_DECODER_TYPES = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}
# Settings that change what the weights mean, even where the shapes agree.
_DEFINING_SETTINGS = (
    *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "hidden_activation"),
    *("query_pre_attn_scalar", "attention_multiplier", "embedding_multiplier", "residual_multiplier"),
    *("logits_scaling", "logit_scale", "scale_emb", "routed_scaling_factor"),
)
_SAMPLED_RUNS, _RUN_LENGTH = 16, 8
_LEAST_SIMILARITY = 0.5  # a fine-tune's embedding of a token is near 1, and another token's near 0
_MOST_UNLIKE = 0.05  # the share of the sampled tokens that training may have changed beyond that


def check_architectures(config: MergeConfig, inputs: Inputs) -> None:
    """Refuses models of different types, unless the config allows them. A model and its multimodal twin are one."""
    by_type: dict[str, list[int]] = defaultdict(list)
    for model, model_config in enumerate(inputs.configs[: inputs.num_merged]):
        if model_type := _decoder_type(model_config):
            by_type[model_type].append(model)
    if len(by_type) < 2:
        if not config.allow_mixed_architectures:
            _check_settings(inputs)
        return
    found = "; ".join(f"{model_type} in {inputs.listed(models)}" for model_type, models in by_type.items())
    cause, fix = f"The architectures differ: {found}.", "Merge models of one architecture."
    if len({"gemma" in model_type for model_type in by_type}) > 1:
        raise InputError(f"{cause} Gemma stores its norms and embeddings on another scale.", fix)
    if not config.allow_mixed_architectures:
        if by_type.keys() <= _LIKE_LLAMA and _hold_same_tensors(inputs):
            _check_settings(inputs)
            fix = "These types compute the same function, and their tensors match, so you can use --allow-crimes."
        raise InputError(cause, fix)


def _decoder_type(config: ModelConfig) -> str:
    model_type = (config.text.model_type or config.model_type or "").removesuffix("_text")
    return _DECODER_TYPES.get(model_type, model_type)


def _check_settings(inputs: Inputs) -> None:
    """Refuses decoders that would compute different functions from the same weights."""
    for key in _DEFINING_SETTINGS:
        by_value: dict[str | float, list[int]] = defaultdict(list)
        for model, config in enumerate(inputs.configs[: inputs.num_merged]):
            value = config.text.get(key)
            if isinstance(value, str):  # the forms of GELU differ only slightly, and swish is SiLU
                by_value["gelu" if value.startswith("gelu") else value.replace("swish", "silu")].append(model)
            elif isinstance(value, int | float):
                by_value[value].append(model)
        if len(by_value) > 1:
            found = "; ".join(f"{value} in {inputs.listed(models)}" for value, models in by_value.items())
            raise InputError(
                f"`{key}` differs between the models: {found}.", "Merge models of one architecture and size."
            )


def _hold_same_tensors(inputs: Inputs) -> bool:
    def shapes(model: int) -> dict[str, tuple[int, ...]]:
        tensors = inputs.tensors[model].values()
        return {
            t.name: inputs.fixed_shape(model, t) for t in tensors if not is_head(t.name) and not is_recomputed(t.name)
        }

    first = shapes(0)
    return all(shapes(model) == first for model in range(1, inputs.num_merged))


def check_tokenizers(config: MergeConfig, inputs: Inputs, groups: list[TokenizerGroup]) -> None:
    """Refuses ids that mean different tokens in different models, unless the config matches embeddings by token."""
    if config.vocabulary:
        return
    known = sorted(member for group in groups for member in group.members)
    if known and not config.allow_token_clash:
        unknown = [model for model in range(inputs.num_merged) if model not in known]
        if unlike := [model for model in unknown if not _has_embeddings_like(inputs, model, known[0])]:
            raise InputError(
                f"There is no tokenizer in {inputs.listed(unlike)}, and its embeddings are unlike those of"
                f" {inputs.names[known[0]]}, so its ids may mean other tokens.",
                "Copy in the tokenizer files that it was trained with.",
            )
    if not (clashes := clashing_ids(groups)):
        return
    lines = [f"Token ids mean different tokens in different models ({len(clashes):,} in all):"]
    for token_id, meanings in list(clashes.items())[:CLASHES_SHOWN]:
        found = "; ".join(f"{token!r} in {inputs.listed(models)}" for token, models in meanings.items())
        lines.append(f"id {token_id}: {found}")
    minority: set[int] = set()
    for meanings in clashes.values():
        minority.update(*sorted(meanings.values(), key=len)[:-1])
    lines.append(f"The models in a minority: {inputs.listed(sorted(minority), most=100)}.")
    cause = "\n    ".join(lines)
    if not config.allow_token_clash:
        fix = "Add these lines, which match embeddings by token:"
        raise InputError(cause, f"{fix}\n    tokenizer:\n      source: union\n    chat_template: auto")
    warn(f"{cause}\n  Their embeddings are merged all the same.")


def _has_embeddings_like(inputs: Inputs, model: int, other: int) -> bool:
    """Whether two models' embeddings point the same way at evenly spaced ids. Other checks report unequal shapes."""
    ours, theirs = inputs.embedding(model), inputs.embedding(other)
    if not ours or not theirs or ours.shape[1:] != theirs.shape[1:]:
        return True
    count = min(ours.shape[0], theirs.shape[0])
    starts = np.unique(np.linspace(0, max(0, count - _RUN_LENGTH), _SAMPLED_RUNS, dtype=int)).tolist()
    runs = [slice(start, min(start + _RUN_LENGTH, count)) for start in starts]
    a, b = (
        np.vstack([inputs.weights[index].read(tensor.name, run) for run in runs]).astype(np.float64)
        for index, tensor in ((model, ours), (other, theirs))
    )
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    is_trained = lengths > 0.1 * np.median(lengths)  # unused tokens have tiny embeddings, of any direction
    is_unlike = is_trained & (np.sum(a * b, axis=1) < _LEAST_SIMILARITY * lengths)
    return bool(is_unlike.sum() <= _MOST_UNLIKE * is_trained.sum())
