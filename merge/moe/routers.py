"""The first weights of the routers: from prompts, or random.

L layers, E experts, D hidden size.
"""

from collections.abc import Callable, Mapping

import numpy as np

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.merge.moe.config import MoeConfig
from graft.models.decoder import StoredDecoder
from graft.models.params import EMBEDDING

MAX_CONDITION = 50

Prompts = Mapping[str, list[int]]  # each prompt's token ids
# Gives the states that enter the MLPs, [L, D] for each sequence: at its last token, or if told so the mean of all.
MlpInputs = Callable[[StoredDecoder, list[list[int]], bool], list[np.ndarray]]


def encode_prompts(config: MoeConfig, base: StoredDecoder) -> Prompts:
    """Tokenizes the prompts that the gate mode uses. Special tokens, such as those of a chat, are recognized."""
    tokenizer, positions = base.tokenizer.with_special_tokens(), base.architecture.max_position_embeddings
    start = [] if tokenizer.bos is None else [tokenizer.bos]
    prompts = {}
    with Problems() as problems:
        for number, expert in enumerate(config.experts if config.uses_prompts else ()):
            for text in expert.positive_prompts + expert.negative_prompts:
                ids = prompts[text] = start + tokenizer.encode([text])[0]
                if not len(start) < len(ids) <= positions:
                    cause = f"`experts.{number}` has a prompt of {len(ids) - len(start):,} tokens."
                    problems.add(cause, f"Give prompts of 1 to {positions - len(start):,} tokens.")
    return prompts


def router_weights(config: MoeConfig, base: StoredDecoder, prompts: Prompts, mlp_inputs: MlpInputs) -> np.ndarray:
    """Returns the routers, [L, E, D]. From prompts, an expert's row is positive minus negative, at unit length."""
    arch = base.architecture
    shape = (arch.num_hidden_layers, len(config.experts), arch.hidden_size)
    random = np.random.default_rng(config.seed)
    if config.gate_mode == "random":
        return random.standard_normal(shape, np.float32)
    if config.gate_mode == "uniform_random":
        return (random.uniform(-1, 1, shape) / np.sqrt(arch.hidden_size)).astype(np.float32)

    is_cheap = config.gate_mode == "cheap_embed"
    if is_cheap:
        found = [_summed_embeddings(base, ids) for ids in prompts.values()]
    else:
        found = mlp_inputs(base, list(prompts.values()), config.gate_mode == "hidden_avg")
    states = dict(zip(prompts, found, strict=True))

    def mean_state(texts: list[str]) -> np.ndarray | float:
        if not texts:
            return 0
        mean_LD = np.mean([states[text] for text in texts], axis=0)
        return _unit(mean_LD) if is_cheap else mean_LD

    rows = [
        np.subtract(mean_state(each.positive_prompts), mean_state(each.negative_prompts)) for each in config.experts
    ]
    routers_LED = _unit(np.stack(rows, axis=1))
    if not np.isfinite(routers_LED).all():
        raise InputError(f"{base.model.name} holds a NaN or an infinity.", "Run `graft heal` on it.")
    if alike := int((np.linalg.cond(routers_LED) > MAX_CONDITION).sum()):
        warn(
            f"The router can hardly tell the experts' prompts apart in {alike} of {len(routers_LED)} layers."
            " Make them differ more, add `negative_prompts`, or train the model."
        )
    return np.ascontiguousarray(np.broadcast_to(routers_LED, shape), np.float32)


def _summed_embeddings(base: StoredDecoder, ids: list[int]) -> np.ndarray:
    name = base.layout.tensor_name(EMBEDDING)
    return np.sum([base.weights.read(name, slice(token, token + 1)).astype(np.float32) for token in ids], axis=0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
