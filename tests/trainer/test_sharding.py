"""Shardings come from each parameter's logical axes."""

import math

import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.params import Axis, Param, Role, param_table
from graft.trainer.sharding import MESH_AXES, RULES, logical_spec, param_spec
from tests.support.large_models import LARGE
from tests.support.tiny import tiny_config

MESH = AbstractMesh((2, 2, 2, 2, 2), MESH_AXES)
FSDP = ("fsdp", "expert", "context")
EXPERTS = Param("w1", (3, 8, 64, 32), (Axis.LAYER, Axis.EXPERT, Axis.MLP, Axis.HIDDEN), Role.PROJECTION)


def specs(**changes):
    table = param_table(read_architecture(ModelConfig(tiny_config(**changes))))
    return {name: param_spec(param, MESH) for name, param in table.items()}


def test_matrices_are_sharded_by_rows_and_vectors_are_replicated():
    found, both = specs(attention_bias=True), ("tensor", *FSDP)
    assert found["embed_tokens.weight"] == found["lm_head.weight"] == P(both, None)
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        assert found[f"layers.{name}.weight"] == P(None, both, None)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        assert found[f"layers.{name}.weight"] == P(None, FSDP, "tensor")
    assert (
        found["norm.weight"] == found["layers.input_layernorm.weight"] == found["layers.self_attn.q_proj.bias"] == P()
    )


def test_an_odd_vocabulary_is_sharded_by_columns():
    assert specs(vocab_size=387)["embed_tokens.weight"] == P(None, ("tensor", *FSDP))


def test_experts_are_sharded_over_the_expert_axis_and_their_rows_over_the_others():
    assert param_spec(EXPERTS, MESH) == P(None, "expert", ("tensor", "fsdp", "context"), None)


def test_activations_use_the_axes_that_no_shard_map_has_taken():
    axes = ("batch", "sequence", Axis.HEADS)
    assert logical_spec(axes, MESH) == P(("data", "fsdp", "expert"), "context", "tensor")
    inside = MESH.update_axis_types({"data": AxisType.Manual})
    assert logical_spec(axes, inside) == P(("fsdp", "expert"), "context", "tensor")


@pytest.mark.parametrize("name", LARGE)
def test_a_published_model_replicates_under_a_thousandth_of_its_weights(name):
    table = param_table(read_architecture(ModelConfig(LARGE[name])))
    shards = {p: NamedSharding(MESH, param_spec(p, MESH)).shard_shape(p.shape) for p in table.values()}
    replicated = [param.size for param, shape in shards.items() if 16 * math.prod(shape) > param.size]
    assert sum(replicated) < 0.001 * sum(param.size for param in table.values())


def test_no_matrix_is_replicated_silently():
    assert set(Axis) <= RULES.keys()
    with pytest.raises(ValueError, match="cannot be sharded"):
        param_spec(Param("odd", (7, 9), (Axis.MLP, Axis.HIDDEN), Role.PROJECTION), MESH)
