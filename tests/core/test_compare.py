import numpy as np
import pytest

from helpers import quick
from jaxship.core.compare import compare

pytestmark = quick


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1.00001, np.nan, -np.inf], [1, np.nan, -np.inf], True),
        ([1.001], [1], False),
        ([np.nan], [1], False),
        ([1], [np.inf], False),
        ([0.5, -1e30, -1e30], [0.4, -1e30, -1e30], False),
        ([2e-5], [1e-5], False),
        ([1, 1], [1], False),
    ],
)
def test_comparison(actual, expected, agrees):
    assert (compare({"y": np.float32(actual)}, {"y": np.float32(expected)}, None).mismatch is None) == agrees


def test_integers_must_be_exact():
    assert compare({"y": np.int64([2**60 + 1])}, {"y": np.int64([2**60])}, 0.1).mismatch
