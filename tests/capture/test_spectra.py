"""Spectra of signals of any length, and the advice where a size is computed in floats."""

import math

import jax.numpy as jnp
import pytest
from jax.scipy import signal

import jaxship
from helpers import assert_close, call, export, long, quick, randn

SPECTRA = [
    lambda x: signal.welch(x, nperseg=16),
    lambda x: signal.stft(x, 8000.0, nperseg=16, noverlap=11),
    long(lambda x: signal.welch(x, 2.0, "hann", 15, average="median")),
    long(lambda x: signal.csd(x, x * x, nperseg=16, average="median", scaling="spectrum")),
    long(lambda x: signal.stft(x, nperseg=16, boundary="even", padded=False, detrend="constant")),
]


@pytest.mark.parametrize("fn", SPECTRA)
def test_a_signal_may_have_any_length(fn):
    result = export(fn, {"x": "f32[b,n]"}, constraints=["n >= 16"])
    assert result.padding["n"] == "masked"
    for length in (16, 50, 1003):
        assert_close(call(result, x=randn(2, length)), fn(jnp.asarray(randn(2, length))), 1e-4)


@quick
@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: x[: int(x.shape[0] * 0.5)], "write x.shape[0] // 2 for int(x.shape[0] * 0.5)"),
        (lambda x: x[: int(0.75 * (x.shape[0] - 1))], "write (x.shape[0] - 1) * 3 // 4 for"),
        (lambda x: x[: math.ceil(x.shape[0] / 4)], "write -(-x.shape[0] // 4) for math.ceil"),
        (lambda x: sum(x[index] for index in range(x.shape[0])), "loop with lax.scan"),
    ],
)
def test_the_advice_keeps_the_size_symbolic(fn, advice):
    with pytest.raises(jaxship.JaxshipError) as raised:
        export(fn, {"x": "f32[n]"})
    assert advice in raised.value.fix and ("<=" in raised.value.fix) == ("scan" in advice)
