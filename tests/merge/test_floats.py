"""The conversions by bits, against NumPy and ml_dtypes."""

import numpy as np
import pytest

from graft.merge.engine.floats import KINDS, OVERFLOW, narrow, round_to, widen
from graft.weights.dtypes import NUMPY

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16)
pytestmark = [pytest.mark.parametrize("dtype", ["BF16", "F16"]), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def widened(halves, dtype):
    x, peaks = np.empty((1, len(halves)), np.float32), np.zeros(1, np.uint32)
    widen(halves[None], np.zeros(1, int), np.array([KINDS[dtype]]), 0, x, peaks)
    return x[0], peaks.view(np.float32)[0]


def test_every_value_widens_exactly(dtype):
    expected = EVERY_HALF.view(NUMPY[dtype]).astype(np.float32)
    values, peak = widened(EVERY_HALF, dtype)
    np.testing.assert_array_equal(values, expected)
    assert np.isnan(peak)
    assert widened(EVERY_HALF[~np.isnan(expected)], dtype)[1] == np.inf
    assert widened(EVERY_HALF[np.isfinite(expected)], dtype)[1] == expected[np.isfinite(expected)].max()


def test_rounding_is_to_nearest_even(dtype):
    exact = np.sort(EVERY_HALF.view(NUMPY[dtype]).astype(np.float32))
    halfway = (exact[:-1].astype(float) / 2 + exact[1:] / 2).astype(np.float32)
    values = np.concatenate([exact, halfway, np.nextafter(halfway, np.inf), np.nextafter(halfway, -np.inf)])
    values = values[np.abs(values) < OVERFLOW[dtype]]
    out = np.empty(len(values), np.uint16)
    peak = narrow(values, KINDS[dtype], out)
    np.testing.assert_array_equal(out, values.astype(NUMPY[dtype]).view(np.uint16))
    assert np.uint32(peak).view(np.float32) == np.abs(values).max()
    round_to(values, KINDS[dtype])
    np.testing.assert_array_equal(values, out.view(NUMPY[dtype]).astype(np.float32))


def test_the_overflow_bound_is_the_first_value_that_rounds_to_infinity(dtype):
    bound = np.float32(OVERFLOW[dtype])
    rounded = np.array([np.nextafter(bound, 0), bound]).astype(NUMPY[dtype])
    assert np.isfinite(rounded).tolist() == [True, False]
