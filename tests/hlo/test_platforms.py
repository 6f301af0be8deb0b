"""Rewrites that only some platforms need: each is on those branches alone, and gives JAX's answer there."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import DEFAULT, NEWEST, OLDEST, SPREAD, assert_close, call, export, long, module_of, quick, randn, through
from jaxship.formats import SavedModel
from jaxship.hlo import branches, stablehlo
from jaxship.hlo.rewrites import integer_products
from jaxship_versions import Capability, all_targets, find_target
from tools.probe import measure
from tools.probe.programs import Program

NAN = np.float32([[1, np.nan, 3], [np.nan, 5, -6]])


def ops_on(path, platform, *names):
    module = module_of(path)
    running = branches.reachable(module, SavedModel(path).stamps()[0].platforms, platform)
    return [op for op in module.ops(*names) if op in running], module


def count_on(path, platform, *names):
    return len(ops_on(path, platform, *names)[0])


def foreign(fn, spec, tmp_path, gpu=False):
    """As JAX itself lowers it, for one platform."""
    target = find_target(DEFAULT)
    measure.write(Program(fn, (spec,)), tmp_path / "theirs", target.bytecode_version, 9, gpu=gpu)
    return tmp_path / "theirs"


EXTREMES = {
    "maximum": lambda x: jnp.maximum(x[:, ::-1], x),
    "clip": lambda x: jnp.clip(x, -1, 2),
    "nan bound": lambda x: lax.clamp(x[0, 1], jnp.ones_like(x), 2.0),
    "reduction": lambda x: x.min(1),
    "own reducer": lambda x: lax.reduce(x, -np.inf, jax.jit(lambda a, b: jnp.maximum(a, b) + 0 * a.astype(bool)), [1]),
    "symbolic window": lambda x: lax.reduce_window(x, -np.inf, lax.max, (x.shape[0], 1), (1, 1), "SAME"),
    "in a loop": lambda x: lax.scan(lambda c, row: (jax.jit(jnp.maximum)(c, row), c), jnp.zeros(3), x)[0],
    "erf": lax.erf,
}


@pytest.mark.parametrize("target", [OLDEST, NEWEST])
@pytest.mark.parametrize("name", EXTREMES)
def test_nan_guards_are_on_the_cpus_branch_alone(name, target):
    result = export(EXTREMES[name], {"x": "f32[b,3]"}, target=target)
    unguarded = export(EXTREMES[name], {"x": "f32[b,3]"}, target=target, platforms="cuda", base="cuda")
    selects = [
        count_on(path, on, "stablehlo.select") for path, on in ((unguarded, "cuda"), (result, "cuda"), (result, "cpu"))
    ]
    assert selects[0] == selects[1] < selects[2]
    for branch in ("cpu", "cuda"):
        assert_close(call(result, x=NAN, branch=branch), jax.jit(EXTREMES[name])(NAN))


@quick
def test_a_relu_needs_no_guard_and_no_branch():
    result = export(jax.nn.relu, {"x": "f32[b]"})
    assert "propagate_nan" not in result.passes and not module_of(result).ops("stablehlo.case")


@pytest.mark.long
def test_retarget_guards_the_cpus_branch_once(tmp_path):
    def fn(x):
        return jax.jit(lambda y: jnp.minimum(y[:, ::-1], y).max(1))(x)

    theirs = foreign(fn, "f32[b,3]", tmp_path)
    assert jaxship.check(theirs) and not np.isnan(call(theirs, x0=NAN, target=DEFAULT)["output_0"]).all()
    mended = jaxship.retarget(theirs, "mended", platforms="cuda")
    assert np.isnan(call(mended, x0=NAN)["output_0"]).all()
    assert not count_on(mended, "cuda", "stablehlo.select")
    again = jaxship.retarget(mended, "again", platforms="rocm")
    assert "propagate_nan" in mended.passes and "propagate_nan" not in again.passes


def integers(dtype, *shape, seed=0):
    if dtype == "bool":
        return randn(*shape, seed=seed) > 1
    limits = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values[0] = limits.min or limits.max  # The largest sum there is.
    return values


def assert_no_integer_product_on_cuda(path):
    ops, module = ops_on(path, "cuda", "stablehlo.dot_general", "stablehlo.convolution", "stablehlo.dynamic_conv")
    assert ops and not {*integer_products.find_products(module), *integer_products.find_convolutions(module)} & {*ops}
    for op in ops:
        assert {stablehlo.element_name(x) for x in (*list(op.operands)[:2], *op.results)} in (
            {name} for name in ("i32", "ui32", "i64", "ui64", "f32", "f64")
        )


PRODUCTS = [
    *itertools.product(["int8"], ["int8", "uint8"], [None, "int32", "float32"]),
    *[("uint8", "uint8", kind) for kind in (None, "uint32")],
    *[("int16", "int16", kind) for kind in (None, "int32", "int64")],
    ("int8", "int32", "int32"),
    ("uint16", "uint16", "uint64"),
    ("bool", "bool", None),
]


@pytest.mark.parametrize("target", [OLDEST, NEWEST])
@pytest.mark.parametrize("terms", [257, 1024, 1025])
def test_integer_products_wrap_as_jaxs_do_on_the_cuda_branch(terms, target):
    pairs = [(integers(left, 3, terms), integers(right, 2, terms, seed=1)) for left, right, _ in PRODUCTS]

    def fn(*arrays):
        each = zip(arrays[::2], arrays[1::2], PRODUCTS)
        return [lax.dot(x, y.T, preferred_element_type=kind or x.dtype) for x, y, (_, _, kind) in each]

    with jax.enable_x64():
        expected = jax.jit(fn)(*itertools.chain(*pairs))
    for found, wanted in zip(through(fn, *itertools.chain(*pairs), target=target, branch="cuda", x64=True), expected):
        if wanted.dtype == np.float32:
            np.testing.assert_allclose(found, wanted, rtol=1e-6)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert_no_integer_product_on_cuda("m")


@quick
def test_bytes_are_multiplied_as_floats_only_while_that_is_exact():
    def kind(spec):
        result = export(lambda x: lax.dot(x, x.T, preferred_element_type=np.int32), {"x": spec}, base=spec)
        ops, _module = ops_on(result, "cuda", "stablehlo.dot_general")
        return stablehlo.element_name(ops[0].results[0])

    specs = ["i8[b,1024]", "i8[b,1025]", "u8[b,256]", "u8[b,257]", "i8[2,n]", "i16[2,2]"]
    assert list(map(kind, specs)) == ["f32", "i32", "f32", "i32", "i32", "i32"]


CONVOLUTIONS = [
    *[(kind, None) for kind in ("int8", "uint8", "int16", "int32", "uint32", "int64")],
    *[("int8", "int32"), ("int16", "int64"), ("int8", "float32")],
]


@pytest.mark.parametrize("target", [OLDEST, NEWEST])
@pytest.mark.parametrize("channels", ["4", "c"])
def test_integer_convolutions_wrap_as_jaxs_do_on_the_cuda_branch(channels, target):
    """A symbolic number of channels takes the shorter digits."""
    arrays = [integers(kind, 2, 4, 7) for kind, _ in CONVOLUTIONS]

    def fn(*images):
        options = {"window_strides": (2,), "padding": "SAME", "rhs_dilation": (2,)}
        kinds = [kind for _, kind in CONVOLUTIONS]
        return [
            lax.conv_general_dilated(x, x[..., :3], **options, preferred_element_type=k) for x, k in zip(images, kinds)
        ]

    inputs = {f"x{index}": f"{x.dtype}[2,{channels},7]" for index, x in enumerate(arrays)}
    result = export(fn, inputs, target=target, x64=True)
    with jax.enable_x64():
        expected = jax.jit(fn)(*arrays)
    found = call(result, dict(zip(inputs, arrays)), branch="cuda")
    for index, wanted in enumerate(expected):
        np.testing.assert_array_equal(found[f"output_{index}"], wanted, strict=True)
    assert_no_integer_product_on_cuda(result)
    assert count_on(result, "cpu", "stablehlo.convolution") == len(CONVOLUTIONS)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.dot(x, x.T, preferred_element_type=np.int32),
        long(lambda x: lax.conv(x[None], x[None], (1,), "VALID")),
    ],
)
def test_check_reports_integer_products_for_a_gpu_and_retarget_mends_them(fn, tmp_path):
    assert jaxship.check(foreign(fn, "i8[4,8]", tmp_path / "cpu"))
    theirs = foreign(fn, "i8[4,8]", tmp_path, gpu=True)
    verdict = jaxship.check(theirs)
    assert [problem.kind for problem in verdict.problems] == ["integer_product"] and verdict.retarget_would_mend
    mended, x = jaxship.retarget(theirs, "mended", platforms="cpu"), integers("int8", 4, 8)
    assert jaxship.check(mended)
    assert_no_integer_product_on_cuda(mended)
    assert_close(call(mended, x0=x, branch="cuda"), fn(x), 0)


ALGORITHMS = {
    "BF16_BF16_F32": ("bf16", 1, 2e-2),
    "BF16_BF16_BF16": ("bf16", 1, 2e-2),
    "F16_F16_F32": ("f16", 1, 2e-3),
    "TF32_TF32_F32": ("f32", 1, 1e-6),
    "BF16_BF16_F32_X3": ("bf16", 3, 1e-4),
    "BF16_BF16_F32_X6": ("bf16", 6, 1e-6),
    "BF16_BF16_F32_X9": ("bf16", 9, 1e-6),
    "TF32_TF32_F32_X3": ("f32", 3, 2e-6),
}


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_dot_algorithm_is_plain_products_of_its_own_type_on_a_gpu(algorithm, target):
    (element, count, tolerance), x = ALGORITHMS[algorithm], randn(5, 16) / 4
    result = export(lambda x: jnp.dot(x, x.T, precision=algorithm), {"x": "f32[b,16]"}, target=target)
    ops, _module = ops_on(result, "cuda", "stablehlo.dot_general")
    assert [stablehlo.element_name(op.operands[0]) for op in ops] == [element] * count
    assert not any("HIGHEST" in str(op) for op in ops) and count_on(result, "cpu", "stablehlo.dot_general") == 1
    assert_close(call(result, x=x, branch="cuda"), x.astype(float) @ x.T, tolerance)
    x[0, 0] = np.inf
    assert np.isinf(call(result, x=x, branch="cuda")["output_0"][0]).all()


@pytest.mark.parametrize("rows", [1, 3, 64])
def test_a_rounding_algorithm_verifies_at_any_number_of_rows(rows):
    def fn(w, x):
        return jnp.dot(x, w, precision="BF16_BF16_F32")

    result = export(fn, {"x": "f32[b,64]"}, randn(64, 32), verify=True, examples=[{"x": randn(rows, 64)}])
    assert [outcome.status for outcome in result.verification.outcomes] == ["passed"] * 2


@quick
def test_a_model_for_cuda_alone_keeps_its_weights_as_they_lie():
    def stored(platforms):
        result = export(lambda w, x: x @ w.T, {"x": "f32[b,8]"}, randn(4, 8), platforms=platforms, base=platforms)
        assert not count_on(result, "cuda", "stablehlo.transpose")
        return [weight["shape"] for weight in jaxship.inspect(result)["weights"]]

    assert (stored("cuda"), stored("cuda,cpu")) == ([[4, 8]], [[8, 4]])


@quick
def test_each_capability_has_its_evidence():
    def record(name, platform, capability):
        return tuple(find_target(name).to_json()["platforms"][platform][capability].values())

    assert record("2.18", "cuda", "integer_convolution") == (False, "measured")
    assert record("2.18", "cpu", "integer_convolution") == (True, "measured")
    assert record("2.20", "cuda", "nan_extremes") == (True, "assumed from tf-2.18 on cuda")
    assert record("2.14", "rocm", "narrow_integer_product") == (False, "assumed from tf-2.18 on cuda")
    assert record("2.20", "cuda", "shardy") == (True, "assumed from tf-2.20 on cpu")
    assert not any(target.can(Capability.CUDNN_ATTENTION, "rocm") for target in all_targets())


@pytest.mark.parametrize(
    ("algorithm", "types", "precision"),
    [
        ("F32_F32_F32", "f32 f32", "HIGHEST"),
        ("BF16_BF16_F32", "bf16 f32", "DEFAULT"),
        ("F16_F16_F16", "f16 f16", "DEFAULT"),
    ],
)
@quick
def test_an_algorithms_types_on_a_gpu(algorithm, types, precision):
    result = export(lambda x: jnp.dot(x, x, precision=algorithm), {"x": "f32[4,4]"}, platforms="cuda", target=NEWEST)
    (op,), _module = ops_on(result, "cuda", "stablehlo.dot_general")
    assert [stablehlo.element_name(x) for x in (op.operands[0], op.results[0])] == types.split()
    assert "algorithm" not in op.attributes and ("HIGHEST" in str(op)) == (precision == "HIGHEST")


@quick
def test_how_many_convolutions_an_integer_one_takes():
    def counts(dtype):
        result = export(lambda x: lax.conv(x, x, (1,), "SAME"), {"x": f"{dtype}[1,1,4]"}, platforms="cuda")
        return count_on(result, "cuda", "stablehlo.convolution")

    assert list(map(counts, ("i8", "i16", "i32"))) == [1, 1, 3]
    result = export(lambda x: lax.dot(x, x, preferred_element_type=np.float32), {"x": "i8[4,4]"}, platforms="cuda")
    assert_no_integer_product_on_cuda(result)
