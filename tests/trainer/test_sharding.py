"""Shardings come from each parameter's logical axes."""

import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.params import Axis, Param, Role, param_table
from graft.trainer.sharding import MESH_AXES, RULES, logical_spec, param_spec
from tests.support.tiny import tiny_config

MESH = AbstractMesh((2, 4, 2), MESH_AXES)
LARGER_MESH = AbstractMesh((1, 2, 2, 4, 2), (*MESH_AXES, "expert", "context"))
EXPERTS = Param("w1", (3, 8, 64, 32), (Axis.LAYER, Axis.EXPERT, Axis.MLP, Axis.HIDDEN), Role.PROJECTION)


def specs(**changes):
    table = param_table(read_architecture(ModelConfig(tiny_config(**changes))))
    return {name: param_spec(param, MESH) for name, param in table.items()}


def test_matrices_are_sharded_by_rows_and_vectors_are_replicated():
    found, both = specs(attention_bias=True), ("tensor", "fsdp")
    assert found["embed_tokens.weight"] == found["lm_head.weight"] == P(both, None)
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        assert found[f"layers.{name}.weight"] == P(None, both, None)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        assert found[f"layers.{name}.weight"] == P(None, "fsdp", "tensor")
    assert (
        found["norm.weight"] == found["layers.input_layernorm.weight"] == found["layers.self_attn.q_proj.bias"] == P()
    )


def test_an_odd_vocabulary_is_sharded_by_columns():
    assert specs(vocab_size=387)["embed_tokens.weight"] == P(None, ("tensor", "fsdp"))


def test_experts_are_sharded_with_or_without_an_expert_axis():
    assert param_spec(EXPERTS, MESH) == P(None, None, ("tensor", "fsdp"), None)
    assert param_spec(EXPERTS, LARGER_MESH) == P(None, "expert", ("tensor", "fsdp"), None)


def test_activations_use_the_axes_that_the_mesh_has():
    axes = ("batch", "sequence", Axis.HEADS)
    assert logical_spec(axes, MESH) == P(("data", "fsdp"), None, "tensor")
    assert logical_spec(axes, LARGER_MESH) == P(("data", "fsdp", "expert"), "context", "tensor")


def test_no_matrix_is_replicated_silently():
    assert set(Axis) <= RULES.keys()
    with pytest.raises(ValueError, match="cannot be sharded"):
        param_spec(Param("odd", (7, 9), (Axis.MLP, Axis.HIDDEN), Role.PROJECTION), MESH)
