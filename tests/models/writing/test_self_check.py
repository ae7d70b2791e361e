"""The check that every command makes of its output, and that inspect makes of any model."""

import numpy as np
import pytest

from graft.commands.export import ExportConfig, export
from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.config import ModelConfig
from graft.models.consistency import CHECKED_TYPES
from graft.models.families import read_architecture
from graft.models.lookup import open_model
from graft.models.stored_layout import PLAIN_LAYOUT
from graft.models.writing.folder import finish_folder, start_folder
from graft.models.writing.self_check import output_mismatches
from graft.weights.header import Tensor
from graft.weights.writer import Writer
from tests.support.files import amend
from tests.support.tiny import tiny_config, tiny_tensors, tokenizer_json

EMBEDDING, HEAD, PER_LAYER = "model.embed_tokens.weight", "lm_head.weight", "model.embed_tokens_per_layer.weight"
SHAPES = {name: values.shape for name, values in tiny_tensors(tiny_config()).items()}
DRAFT = {"model.layers.2.eh_proj.weight": (32, 64), "model.layers.2.embed_tokens.weight": (384, 32)}
OTHER_TYPE = {"model_type": "glm4_moe"}


def kinds(shapes, config):
    tensors = [Tensor(name, "F32", shape) for name, shape in shapes.items() if shape]
    files = {"tokenizer.json": tokenizer_json().encode()}
    return [mismatch.kind for mismatch in output_mismatches(tensors, files, ModelConfig(config))]


@pytest.mark.parametrize(
    ("shapes", "settings", "found"),
    [
        ({}, {}, []),
        ({"v_head.summary.weight": (1, 32), "model.layers.0.self_attn.rotary_emb.inv_freq": (4,)}, {}, []),
        ({EMBEDDING: (448, 32), HEAD: (448, 32)}, {"vocab_size": 448}, []),
        ({EMBEDDING: (392, 32)}, OTHER_TYPE, []),
        ({}, {"image_token_id": 384}, []),
        (DRAFT, OTHER_TYPE | {"num_nextn_predict_layers": 1}, []),
        ({PER_LAYER: (300, 8)}, {"model_type": "gemma3n_text", "vocab_size_per_layer_input": 300}, []),
        ({PER_LAYER: (300, 8)}, {"model_type": "gemma4_text", "vocab_size_per_layer_input": 300}, ["token-ids"]),
        ({EMBEDDING: (300, 32), HEAD: (300, 32)}, {"vocab_size": 300}, ["token-ids"]),
        ({}, {"eos_token_id": [0, 384]}, ["token-ids"]),
        ({"lm_head.bias": (380,)}, OTHER_TYPE, ["vocab-size"]),
        (DRAFT | {"model.layers.2.shared_head.head.weight": (380, 32)}, OTHER_TYPE, ["vocab-size"]),
        ({}, OTHER_TYPE | {"num_hidden_layers": 1}, ["layers"]),
        ({HEAD: None}, {}, ["tied"]),
        ({EMBEDDING: (392, 32)}, {}, ["tensors"]),
        ({"model.norm.weight": None}, {}, ["tensors"]),
        ({"model.layers.1.self_attn.q_proj.bias": (32,)}, {}, ["tensors"]),
        ({}, {"num_key_value_heads": 4}, ["tensors"]),
    ],
)
def test_tensors_are_compared_with_the_config_and_the_tokenizer(shapes, settings, found):
    assert kinds(SHAPES | shapes, tiny_config(**settings)) == found


@pytest.mark.parametrize("model_type", CHECKED_TYPES)
@pytest.mark.parametrize("stated", [{}, {"attention_bias": True, "mlp_bias": True, "head_dim": 64}])
def test_the_table_is_the_one_that_transformers_defaults_give(model_type, stated):
    config = {"model_type": model_type, **stated}
    table = PLAIN_LAYOUT.tensors(read_architecture(ModelConfig(config)))
    shapes = {name: tensor.shape for name, tensor in table.items()}
    assert kinds(shapes, config) == []
    assert kinds(shapes | {"model.layers.0.self_attn.k_proj.weight": (1, 1)}, config) == ["tensors"]


def test_a_folder_that_fails_the_check_never_looks_complete(tiny, tmp_path):
    out, model = locate(tmp_path / "out"), open_model(tiny)
    writer = Writer(out, [tensor for name, tensor in model.stored.tensors.items() if ".1.mlp" not in name])
    start_folder(out, [writer])
    with pytest.raises(InputError, match=r"lack model\.layers\.1\.mlp"):
        finish_folder(out, [writer], {}, model.config)
    assert [path.name for path in out.iterdir()] == ["model.safetensors.partial"]


def test_a_broken_model_is_not_copied_but_its_weights_can_be(tiny, tmp_path):
    amend(tiny / "added_tokens.json", **{"<new>": 384})
    with pytest.raises(InputError, match="<new>"):
        export(ExportConfig(model=tiny, format="hf"), out := tmp_path / "out")
    with pytest.raises(InputError, match="<new>"):
        reshard(ReshardConfig(model=tiny), out)
    assert not out.exists()
    reshard(ReshardConfig(model=tiny), file := tmp_path / "weights.safetensors")
    np.testing.assert_equal(open_model(file).stored.read(HEAD), open_model(tiny).stored.read(HEAD))
