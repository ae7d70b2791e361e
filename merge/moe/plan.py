"""Checks that a base and its experts fit together, and plans the folder of their mixture."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from graft.core.errors import InputError, Problems
from graft.core.progress import note, warn
from graft.merge.moe.config import MoeConfig
from graft.merge.moe.weights import MixtureWeights
from graft.models.card import new_card, public_settings
from graft.models.config import CONFIG_FILE
from graft.models.decoder import StoredDecoder, check_tensors, find_layout, open_decoder
from graft.models.families import read_architecture, stored_layouts
from graft.models.folder import Model
from graft.models.upcycling import moe_type, upcycled_config
from graft.models.writing.cards import card_files, fitted_to
from graft.models.writing.plan import FolderPlan, TensorCopy, WritePlan
from graft.models.writing.side_files import json_file, licence_files, side_files
from graft.weights.dtypes import parse_dtype

SAMPLED_VALUES = 1 << 14
LEAST_SIMILARITY = 0.3  # the cosine of a fine-tune's weights with its base's is near 1, and of another model's near 0


def open_decoders(config: MoeConfig, models: Mapping[str, Model]) -> dict[str, StoredDecoder]:
    """Opens the base and the experts by their references, and refuses those that do not fit together."""
    model = models[config.base_model]
    model_type = moe_type(model.config, model.name)
    decoders = {config.base_model: (base := open_decoder(model))}
    with Problems() as problems:
        if config.architecture not in (None, model_type):
            cause = f"`architecture` asks for {config.architecture}, but {model.name} gives {model_type}."
            problems.add(cause, "Leave it out.")
        for reference in [each for each in models if each not in decoders]:
            with problems.checking():
                decoders[reference] = _open_expert(models[reference], base)
    return decoders


def plan_mixture(config: MoeConfig, decoders: Mapping[str, StoredDecoder]) -> tuple[FolderPlan, MixtureWeights]:
    """Returns the output's plan, and the weights in it, which still lack their routers."""
    base, experts = decoders[config.base_model], [decoders[expert.source_model] for expert in config.experts]
    model_config, architecture = upcycled_config(
        base.config, base.architecture, len(experts), config.experts_per_token, base.model.name
    )
    model_config = model_config.with_dtype(config.dtype and parse_dtype(config.dtype))
    # Each expert has tensors of its own, as in the published models. transformers 4 loads no other layout.
    weights = MixtureWeights(config, stored_layouts(model_config)[0].tensors(architecture), base, experts)
    models = tuple(dict.fromkeys(decoder.model for decoder in (base, *experts)))
    copies = list(map(TensorCopy.whole, weights.tensors.values()))
    plan = WritePlan(weights, copies, max_shard_size=config.max_shard_size, inputs=models, metadata={})
    files = side_files(base.model) | licence_files(models) | {CONFIG_FILE: json_file(model_config.to_json())}
    summary = f"A mixture of {len(experts)} experts, of which each token uses {config.experts_per_token}."
    card = new_card("moe", public_settings(config, models, ["max_shard_size"]), models, [summary])
    files |= card_files(fitted_to(card, files))
    folder = FolderPlan([plan], files, base.model, {"": model_config})
    folder.check()
    if len({(each.source_model, each.residual_scale) for each in config.experts}) == 1:
        note("All experts come from one model, so the mixture is no better than that model until it is trained.")
    return folder, weights


def _open_expert(model: Model, base: StoredDecoder) -> StoredDecoder:
    """Only an expert's MLPs are used, so it may have any vocabulary, and needs no tokenizer or head."""
    if moe_type(model.config, model.name) != moe_type(base.model.config, base.model.name):
        cause = f"{model.name} is a {model.config.model_type} model, and the base a {base.model.config.model_type}."
        raise InputError(cause, "Use fine-tunes of the base as experts.")
    architecture = replace(read_architecture(model.config), tie_word_embeddings=True)
    expert = StoredDecoder(model, architecture, find_layout(model, architecture))
    if (ours := _describe_mlps(expert)) != (theirs := _describe_mlps(base)):
        cause = f"{model.name} has {ours}, but the base has {theirs}."
        raise InputError(cause, "Use fine-tunes of the base as experts.")
    check_tensors(expert)
    one, other = _sample(expert), _sample(base)
    if one @ other < LEAST_SIMILARITY * np.linalg.norm(one) * np.linalg.norm(other):
        warn(f"{model.name} and {base.model.name} do not come from one model. Their mixture will need training.")
    return expert


def _describe_mlps(decoder: StoredDecoder) -> str:
    arch, mlp = decoder.architecture, decoder.architecture.mlps[0]
    biases = " with biases" if mlp.bias else ""
    return f"{arch.num_hidden_layers} {mlp.activation} MLPs of {arch.hidden_size} by {mlp.intermediate_size}{biases}"


def _sample(decoder: StoredDecoder) -> np.ndarray:
    name = decoder.layout.tensor_name("mlp.up_proj.weight", decoder.architecture.num_hidden_layers // 2)
    count = min(SAMPLED_VALUES, decoder.weights.tensors[name].size)
    return np.nan_to_num(decoder.weights.read_flat(name, 0, count, ahead=False).astype(np.float32), posinf=0, neginf=0)
