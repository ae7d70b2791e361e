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


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({"x.weight": STORED}, FP8, "one value for each block"),
        ({"x.weight": STORED, "x.weight_scale_inv": SCALES[:2]}, FP8, "one value for each block"),
        (
            {"x.weight": STORED, "x.weight_scale": SCALES[0]},
            {"quant_method": "compressed-tensors"},
            "compressed-tensors",
        ),
        ({"x.qweight": np.ones((2, 2), np.int32)}, {"quant_method": "gptq"}, "gptq"),
    ],
)
def test_weights_that_would_be_misread_are_refused(tmp_path, tensors, settings, cause):
    with pytest.raises(InputError, match=cause):
        _ = model(tmp_path, tensors, quantization_config=settings).weights


def test_a_setting_left_behind_does_not_bar_plain_weights(tmp_path):
    opened = model(tmp_path, {"x.weight": SCALES}, quantization_config={"quant_method": "bitsandbytes"})
    np.testing.assert_array_equal(opened.weights.read("x.weight"), SCALES)
