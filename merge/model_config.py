"""The output's config.json: the base's, brought in line with the tensors that are written."""

import copy
from collections import defaultdict

from graft.core.storage import Json
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.inputs import Inputs
from graft.merge.slices import Layout
from graft.models import tensor_names

_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth")
_SLIDING_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}  # every nth layer sees the whole context


def merged_config(donors: Inputs, layout: Layout, plans: list[TensorPlan]) -> Json:
    config = copy.deepcopy(donors.configs[0])
    config.pop("_name_or_path", None)
    text = config.get("text_config") or config
    if embedding := embedding_of(plans):
        own = donors.models[0].weights.tensors.get(embedding.output.name)
        if not own or own.shape != embedding.output.shape:
            text["vocab_size"] = embedding.output.shape[0]
        tied = not any(tensor_names.is_head(plan.output.name) for plan in plans)
        if not tied or donors.configs[embedding.sources[0].donor].get("tie_word_embeddings"):
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = tied
    for stack, origins in (_resized_stacks(donors, plans) | layout.origins).items():
        _restack(_section(config, stack), [(_section(donors.configs[donor], stack), i) for donor, i in origins])
    return config


def embedding_of(plans: list[TensorPlan]) -> TensorPlan | None:
    return next((plan for plan in plans if plan.has_token_rows and tensor_names.is_embedding(plan.output.name)), None)


def _resized_stacks(donors: Inputs, plans: list[TensorPlan]) -> dict[str, list[tuple[int, int]]]:
    """Keeping or dropping unshared tensors can add or remove whole layers."""
    origins: dict[str, dict[int, int]] = defaultdict(dict)
    for plan in plans:
        if place := tensor_names.place_of(plan.output.name):
            origins[place.stack].setdefault(place.layer, plan.sources[0].donor)
    depths = tensor_names.stacks_of(donors.models[0].weights.tensors)
    return {
        stack: [(layers[layer], layer) for layer in sorted(layers)]
        for stack, layers in origins.items()
        if stack in depths and max(layers) + 1 != depths[stack]
    }


def _section(config: Json, stack: str) -> Json:
    part = next((part for part in ("vision", "audio") if part in stack.replace("visual", "vision")), "text")
    return config.get(f"{part}_config") or config


def _restack(section: Json, origins: list[tuple[Json, int]]) -> None:
    """Each output layer keeps the settings of the layer that it came from."""
    lists = [(_per_layer(source), layer) for source, layer in origins]
    for key in _per_layer(section):
        if all(key in settings for settings, _ in lists):
            section[key] = [settings[key][layer] for settings, layer in lists]
    if section.get("mlp_only_layers"):
        section["mlp_only_layers"] = [
            i for i, (s, layer) in enumerate(origins) if layer in s.get("mlp_only_layers", ())
        ]
    if section.get("first_k_dense_replace"):
        section["first_k_dense_replace"] = sum(layer < s.get("first_k_dense_replace", 0) for s, layer in origins)
    section[next((key for key in _DEPTH_KEYS if key in section), _DEPTH_KEYS[0])] = len(origins)


def _per_layer(section: Json) -> dict[str, list[object]]:
    depth = next((section[key] for key in _DEPTH_KEYS if key in section), 0)
    lists = {
        key: value
        for key, value in section.items()
        if isinstance(value, list) and len(value) == depth and key != "mlp_only_layers"
        if "layer" in key or key in ("intermediate_size", "activation_sparsity_pattern")
    }
    if "layer_types" not in lists and section.get("model_type") in _SLIDING_PATTERNS:
        every = section.get("sliding_window_pattern") or _SLIDING_PATTERNS[section["model_type"]]
        lists["layer_types"] = ["sliding_attention" if (i + 1) % every else "full_attention" for i in range(depth)]
    return lists
