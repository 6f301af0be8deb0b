import numpy as np
import pytest

from helpers import assert_close, quick

ONE = np.ones(2, np.float32)


@quick
@pytest.mark.parametrize(
    "actual", [{"z": ONE}, {"y": ONE.astype(np.int32)}, {"y": ONE.astype(float)}, {"y": ONE[:1]}, {"y": ONE * 1.001}]
)
def test_the_comparison_notices_names_dtypes_shapes_and_values(actual):
    assert_close({"y": ONE}, {"y": ONE})
    with pytest.raises(AssertionError):
        assert_close(actual, {"y": ONE})
