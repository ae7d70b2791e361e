"""Outputs with plain weights do not say that they are quantized, and harmless extras do not stop a copy."""

import json

import numpy as np
import pytest

from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.lookup import open_model
from graft.models.writing.plan import plan_folder
from graft.models.writing.self_check import check_output
from graft.models.writing.side_files import content, side_files
from graft.weights.header import Tensor
from tests.support.files import amend
from tests.weights.test_quantized import SCALES, STORED, model

FP8_TENSORS = {"x.weight": STORED, "x.weight_scale": SCALES[0, :1]}


def compressed(form, kind="float"):
    groups = {"a": {"weights": {"type": kind, "num_bits": 8}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("tensors", "settings"),
    [
        (FP8_TENSORS, {}),
        (FP8_TENSORS, {"text_config": {"quantization_config": {"quant_method": "fp8"}}}),
        (FP8_TENSORS, {"compression_config": compressed("float-quantized")}),
        (FP8_TENSORS, {"quantization_config": compressed("naive-quantized")}),
        ({"x.weight": SCALES}, {"quantization_config": {"quant_method": "gptq"}}),
    ],
)
def test_quantization_settings_go_only_with_codes(tmp_path, tensors, settings):
    opened = model(tmp_path, tensors, **settings)
    amend(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "FP8"})
    assert "quant" not in json.dumps(opened.config.to_json()) and not side_files(opened)
    cast, copied = (plan_folder(opened, dtype).files for dtype in ("F32", None))
    assert list(cast) == ["config.json"] and b"quant" not in content(cast["config.json"])
    has_codes = tensors is FP8_TENSORS
    assert ("hf_quant_config.json" in copied) == has_codes
    assert json.loads(content(copied["config.json"])) == (settings if has_codes else {})


@pytest.mark.parametrize(
    ("tensors", "method"), [({"x.weight": SCALES}, "bitnet"), ({"x.qweight": np.ones((2, 2), np.int32)}, "gptq")]
)
def test_settings_that_a_loader_needs_are_kept(tmp_path, tensors, method):
    opened = model(tmp_path, tensors, quantization_config={"quant_method": method})
    amend(tmp_path / "quantize_config.json", bits=4)
    assert opened.config.quantization and list(side_files(opened)) == ["quantize_config.json"]


def test_naive_quantized_integers_are_not_fp8():
    assert not ModelConfig({"quantization_config": compressed("naive-quantized", "int")}).is_fp8


def test_an_embedder_needs_no_head(tiny):
    opened = open_model(tiny)
    tensors = [tensor for tensor in opened.weights.tensors.values() if "lm_head" not in tensor.name]
    config = opened.config.with_tied(False).with_values({"architectures": ["LlamaForCausalLM"]})
    with pytest.raises(InputError, match="no head is stored"):
        check_output(tensors, {}, config)
    check_output(tensors, {"modules.json": b"[]"}, config)


def test_cached_rotary_tables_are_no_stray_tensors(tiny):
    opened = open_model(tiny)
    cached = [Tensor(f"model.layers.0.self_attn.rotary_emb.{name}_cached", "F32", (4, 8)) for name in ("cos", "sin")]
    check_output([*opened.weights.tensors.values(), *cached], {}, opened.config)
