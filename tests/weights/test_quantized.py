import numpy as np
import pytest

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.weights.dtypes import NUMPY
from graft.weights.header import Tensor
from graft.weights.writer import Writer
from tests.support.tiny import write_json

FP8 = {"quant_method": "fp8", "weight_block_size": [4, 3]}
STORED = np.random.default_rng(0).normal(0, 50, (10, 7)).astype(NUMPY["F8_E4M3"])
CODES = np.ones((2, 2), np.uint8)
SCALES = np.random.default_rng(1).random((3, 3), np.float32)


def model(folder, tensors, **config):
    names = {kind: name for name, kind in NUMPY.items()}
    writer = Writer(locate(folder), [Tensor(name, names[v.dtype], v.shape) for name, v in tensors.items()])
    writer.create()
    for name, values in tensors.items():
        writer.write(name, 0, values)
    writer.finish()
    write_json(folder / "config.json", config)
    return open_model(folder)


@pytest.mark.parametrize(("spelling", "dtype"), [("float32", "F32"), ("bfloat16", "BF16")])
def test_each_block_is_multiplied_by_its_scale(tmp_path, spelling, dtype):
    tensors = {"x.weight": STORED, "x.weight_scale_inv": SCALES, "norm.weight": SCALES[0]}
    opened = model(tmp_path, tensors, quantization_config=FP8, torch_dtype=spelling)
    assert opened.config.values == {"torch_dtype": spelling}
    assert set(opened.weights.tensors) == {"x.weight", "norm.weight"}
    expected = (STORED.astype(np.float32) * np.kron(SCALES, np.ones((4, 3), np.float32))[:10, :7]).astype(NUMPY[dtype])
    for start in range(0, 71, 5):
        for stop in range(start, 71, 7):
            values = opened.weights.read_flat("x.weight", start, stop)
            np.testing.assert_array_equal(values, expected.ravel()[start:stop], strict=True)
    np.testing.assert_array_equal(opened.weights.read("norm.weight"), SCALES[0])


def compressed(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"a": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("name", "shape", "block", "settings"),
    [
        ("x.scale_weight", (), (10, 7), None),
        ("x.weight_scale", (1,), (10, 7), None),
        ("x.weight_scale", (10,), (1, 7), {"quant_method": "fbgemm_fp8"}),
        ("x.weight_scale", (10, 1), (1, 7), compressed(strategy="channel")),
        ("x.weight_scale", (3, 3), (4, 3), compressed(block_structure=[4, 3])),
        ("x.weight_scale", (10, 2), (1, 4), compressed(group_size=4)),
        ("x.weight_scale_inv", (), (10, 7), {"quant_method": "fp8", "weight_block_size": None}),
    ],
)
def test_scales_by_tensor_channel_or_group_are_applied(tmp_path, name, shape, block, settings):
    scales = np.asarray(np.random.default_rng(2).random(shape), np.float32)
    for_kernels = {"x.input_scale": SCALES[0, :1], "scaled_fp8": STORED[0, :0]}
    opened = model(
        tmp_path, {"x.weight": STORED, name: scales, **for_kernels}, quantization_config=settings, dtype="float32"
    )
    assert list(opened.weights.tensors) == ["x.weight"] and not opened.config.quantization
    by_value = np.kron(scales.reshape(-(-10 // block[0]), -1), np.ones(block, np.float32))[:10, :7]
    np.testing.assert_array_equal(opened.weights.read_flat("x.weight", 9, 68), (STORED * by_value).ravel()[9:68])


def test_each_fused_expert_has_its_own_blocks(tmp_path):
    codes, scales = np.stack([STORED, STORED[::-1]]), np.stack([SCALES, SCALES.T])
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}
    weights = model(tmp_path, tensors, quantization_config=FP8, dtype="float32").weights
    expected = codes * np.kron(scales, np.ones((1, 4, 3), np.float32))[:, :10, :7]
    np.testing.assert_array_equal(weights.read_flat("experts.down_proj", 33, 131), expected.ravel()[33:131])


def test_fp8_with_no_scale_is_a_plain_float(tmp_path):
    opened = model(tmp_path, {"x.weight": STORED, "norm.scale": STORED[0]})
    assert opened.weights is opened.stored


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"x.weight": STORED}, "one value for each block"),
        ({"x.weight": STORED, "x.weight_scale_inv": SCALES[:2]}, "one value for each block"),
        ({"x.weight": STORED, "x.weight_scale_inv": SCALES, "y.weight": CODES}, "y.weight is U8"),
    ],
)
def test_fp8_that_would_be_misread_is_refused(tmp_path, tensors, cause):
    with pytest.raises(InputError, match=cause):
        _ = model(tmp_path, tensors, quantization_config=FP8).weights


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({"x.weight": STORED, "x.weight_scale": SCALES[0]}, {"quant_method": "quark"}, "quark"),
        ({"x.qweight": np.ones((2, 2), np.int32)}, {"quant_method": "gptq"}, "gptq"),
        ({"x.qweight": np.ones((2, 2), np.int32)}, None, "x.qweight is I32"),
        ({"experts.down_proj_blocks": CODES, "experts.down_proj_scales": CODES}, None, "_blocks is U8"),
        ({"x.weight": SCALES, "x.weight.absmax": SCALES[0]}, None, "absmax"),
        ({"x.weight": STORED, "x.weight_scale_inv": SCALES}, None, "one value for each block"),
        ({"x.weight": STORED, "x.qscale_weight": SCALES[0]}, None, "how to apply x.qscale_weight"),
        ({"x.weight": SCALES, "x.weight_scale": SCALES[0]}, None, "not FP8"),
    ],
)
def test_other_quantized_forms_can_only_be_copied(tmp_path, tensors, settings, cause):
    opened = model(tmp_path, tensors, quantization_config=settings)
    with pytest.raises(InputError, match=cause):
        _ = opened.weights
    assert opened.copyable is opened.stored and opened.config.quantization == settings


def test_a_setting_left_behind_does_not_bar_plain_weights(tmp_path):
    opened = model(tmp_path, {"x.weight": SCALES}, quantization_config={"quant_method": "bitsandbytes"})
    np.testing.assert_array_equal(opened.weights.read("x.weight"), SCALES)
