"""What StableHLO, or the target's, has no operation for."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import OLDEST, assert_close, call, export, module_of, quick, randn, through


def test_every_fourier_transform_of_a_symbolic_length():
    def fn(x):
        z = lax.complex(x, x[::-1])
        return jnp.fft.fft2(z), jnp.fft.ifft2(z), jnp.fft.rfft2(x), jnp.fft.irfft2(z[:, : x.shape[1] // 2 + 1], x.shape)

    result = export(fn, {"x": "f32[3,n]"}, constraints=["n >= 2", "n <= 512"], target=OLDEST)
    for size in (7, 512):
        for found, wanted in zip(call(result, x=randn(3, size)).values(), fn(randn(3, size)), strict=True):
            assert_close(found / np.abs(wanted).max(), wanted / np.abs(wanted).max())


@quick
def test_only_a_symbolic_transform_is_rewritten_and_it_needs_a_bound():
    assert "portable_fft" not in export(jnp.fft.fft, {"x": "c64[b,8]"}).passes
    with pytest.raises(
        jaxship.JaxshipError, match=r"needs a bound on its length n, of at most 4194304(.|\n)*--constraint 'n <= "
    ):
        export(jnp.fft.fft, {"x": "c64[n]"})


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has none")
def test_a_fused_multiply_add_rounds_once():
    x = np.float32([1 + 2**-12])
    assert through(lambda x: lax.fma(x, x, -x * 0 - (1 + 2**-11)), x, target=OLDEST)[0].tolist() == [2**-24]


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has none")
@pytest.mark.parametrize(
    ("name", "given", "computed"),
    [("fma", "f32", "f64"), ("fma", "f64", "f64"), ("fma", "f16", "f32"), ("fmuladd", "f32", "f32")],
)
@quick
def test_the_type_that_a_multiply_add_is_computed_in(name, given, computed):
    module = module_of(export(lambda x: getattr(lax, name)(x, x, x), {"x": f"{given}[2]"}, x64=given == "f64"))
    assert [str(op.results[0].type.element_type) for op in module.ops("stablehlo.multiply")] == [computed]
