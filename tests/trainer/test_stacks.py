"""The scans over stacks of layers: what they compile to, and what they keep for the backward pass."""

import jax
import numpy as np
import pytest

from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.params import param_table
from graft.trainer.compute import ComputeOptions
from graft.trainer.model import forward
from tests.trainer.cases import case_config

TOKENS = np.zeros((1, 24), np.int32)


def deep(name, repeats, **changes):
    """Returns the case with its first two layers repeated, and the shapes of its parameters."""
    config = case_config(name) | {"num_hidden_layers": 2 * repeats} | changes
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:2] * repeats
    arch = read_architecture(ModelConfig(config))
    return arch, {name: jax.ShapeDtypeStruct(param.shape, np.float32) for name, param in param_table(arch).items()}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "apertus", "ministral3"])
def test_the_program_does_not_grow_with_depth_and_stays_in_bfloat16(name):
    def lines(repeats):
        (arch, params), options = deep(name, repeats), ComputeOptions("bfloat16")
        program = jax.make_jaxpr(lambda params: forward(arch, options, params, TOKENS, TOKENS, TOKENS))(params)
        assert program.out_avals[0].dtype.name == "bfloat16"
        return str(program).count(" = ")

    assert lines(2) == lines(12)


def test_with_full_remat_a_further_layer_keeps_only_its_inputs():
    """Neither its weights nor the keys and values that it shares are kept a second time."""

    def kept_values(shared_layers):
        arch, params = deep("gemma4", 2 + shared_layers // 2, num_kv_shared_layers=shared_layers)

        def backward(params):
            return jax.vjp(lambda p: forward(arch, ComputeOptions(remat="full"), p, TOKENS, TOKENS, TOKENS), params)[1]

        kept = jax.tree.leaves(jax.eval_shape(backward, params))
        weights = sum(param.size for name, param in params.items() if "embed_tokens" not in name)
        return sum(each.size for each in kept) - weights

    per_token_and_layer = (kept_values(12) - kept_values(4)) / 8 / TOKENS.size
    hidden_size, per_layer_size = 32, 8
    # The per-layer inputs' norm keeps a few copies of them. One layer's keys and values would add 32 or 64.
    assert hidden_size <= per_token_and_layer <= hidden_size + 5 * per_layer_size
