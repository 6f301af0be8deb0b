"""Expected values come from NumPy: JAX's own interpreter gets several of these wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

import jaxship
from helpers import NEWEST, OLDEST, assert_close, call, export, module_of, through

X = np.arange(1, 11, dtype=np.float32)


def like(size):
    return jax.ShapeDtypeStruct((size,), np.float32)


def add_one(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    block = pl.BlockSpec((4,), lambda i: (i,))
    return pl.pallas_call(kernel, like(10), grid=(3,), in_specs=[block], out_specs=block)(x)


def test_a_last_block_that_overruns(target):
    result = export(add_one, {"x": "f32[10]"}, target=target, verify=True)
    assert "interpreter" in result.notices[0] and result.passes[0] == "interpret_pallas"
    assert_close(call(result, x=X), X + 1)


@pytest.mark.parametrize("target", [OLDEST, NEWEST])
@pytest.mark.parametrize("stride", [1, 3])
def test_masked_loads_and_stores(stride, target):
    def kernel(x_ref, start_ref, loaded_ref, stored_ref):
        start = start_ref[0]
        lanes = start + stride * jnp.arange(4)
        mask = (lanes >= 0) & (lanes < 10) & (lanes != 7)
        loaded_ref[...] = triton.load(x_ref.at[pl.ds(start, 4, stride)], mask=mask, other=-1.0)
        stored_ref[...] = jnp.zeros(10)
        triton.store(stored_ref.at[pl.ds(start, 4, stride)], 1.0 + jnp.arange(4), mask=mask)

    result = export(pl.pallas_call(kernel, [like(4), like(10)]), {"x": "f32[10]", "start": "i32[1]"}, target=target)
    for start in (-2, 0, 4, 7, 9, 12):
        lanes = [lane if 0 <= (lane := start + stride * i) < 10 and lane != 7 else None for i in range(4)]
        expected = (
            [-1 if lane is None else X[lane] for lane in lanes],
            [lanes.index(i) + 1 if i in lanes else 0 for i in range(10)],
        )
        assert_close(call(result, x=X, start=np.int32([start])), list(map(np.float32, expected)))


def test_a_masked_lane_does_not_undo_another_lanes_store():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        triton.store(out_ref.at[jnp.zeros(4, int)], jnp.arange(4.0) - 5, mask=jnp.arange(4) == 1)
        triton.atomic_add(out_ref, (jnp.ones(4, int),), jnp.ones(4), mask=jnp.arange(4) < 3)

    assert_close(through(pl.pallas_call(kernel, like(10)), X), np.float32([-4, 5, *X[2:]]))


def test_an_unmasked_slice_that_overruns_is_not_shifted_back():
    def kernel(x_ref, out_ref):
        def body(i, _):
            out_ref[pl.ds(4 * i, 4)] = x_ref[pl.ds(4 * i, 4)] + jnp.arange(4)

        jax.lax.fori_loop(0, 3, body, None)

    assert_close(through(pl.pallas_call(kernel, like(10)), X), X + np.arange(10) % 4)


def test_a_block_placed_by_element_is_not_shifted_back():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[:1]

    windows = pl.BlockSpec((pl.Element(5),), lambda i: (4 * i,))
    fn = pl.pallas_call(kernel, like(3), grid=(3,), in_specs=[windows], out_specs=pl.BlockSpec((1,), lambda i: (i,)))
    assert_close(through(fn, X), X[::4])


def test_a_symbolic_batch():
    assert_close(through(jax.vmap(add_one), np.stack([X, -X, X]), batch=True), np.stack([X, -X, X]) + 1)


def test_disabling_its_check_keeps_the_native_kernel():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), np.float32))
    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        result = export(
            fn, {"x": "f32[8,128]"}, platforms="tpu,cpu", disabled_checks="custom_call:tpu_custom_call", target="max"
        )
    assert module_of(result).custom_calls("tpu_custom_call")
    assert_close(call(result, x=np.ones((8, 128), np.float32)), np.full((8, 128), 2.0))


def test_a_triton_kernel_is_kept_too(caplog):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    fn = pl.pallas_call(kernel, like(8), compiler_params=triton.CompilerParams())
    result = export(fn, {"x": "f32[8]"}, disabled_checks="custom_call:__gpu$xla.gpu.triton", target="max", verify=True)
    assert module_of(result).custom_calls("__gpu$xla.gpu.triton")
    assert "there is no GPU here" in caplog.text or jax.__version_info__ < (0, 12)  # Older JAX asks for no device.
    assert [outcome.status for outcome in result.verification.outcomes] == ["passed", "skipped"]
    with pytest.raises(jaxship.Refusal, match=r"and then fail to run\n  runs on tf-2.22 and newer"):
        export(fn, {"x": "f32[8]"}, disabled_checks="custom_call:__gpu$xla.gpu.triton", target="tf-2.18")


def test_inline_assembly_is_refused():
    def kernel(x_ref, out_ref):
        (out_ref[...],) = triton.elementwise_inline_asm(
            "tanh.approx.f32 $0, $1;", args=[x_ref[...]], constraints="=f,f", pack=1, result_shape_dtypes=[like(8)]
        )

    with pytest.raises(jaxship.Refusal, match="elementwise_inline_asm"):
        export(pl.pallas_call(kernel, like(8)), {"x": "f32[8]"})


def test_an_aliased_block_placed_by_element_is_not_shifted_back():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 100 * jnp.arange(1, 5)

    window = pl.BlockSpec((pl.Element(4),), lambda i: (i + 6,))
    fn = pl.pallas_call(kernel, like(8), grid=(1,), in_specs=[window], out_specs=window, input_output_aliases={0: 0})
    assert_close(through(fn, X[:8]), np.float32([*X[:6], 107, 208]))
