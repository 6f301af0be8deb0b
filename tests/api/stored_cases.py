"""Stored models of every form, each with a request and an answer that is worked out apart from it."""

import io
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from helpers import randn

X = randn(4, 3)


class Case(NamedTuple):
    content: bytes
    inputs: dict = {}  # noqa: RUF012
    outputs: dict | None = None
    refusal: str = ""


def text(body, inputs=None, outputs=None, refusal=""):
    return Case(body.encode(), inputs or {}, outputs, refusal)


DOUBLE = """module { func.func public @main(%x: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %y = stablehlo.add %x, %x : tensor<4x3xf32>
  return %y : tensor<4x3xf32> } }"""
DOUBLED = {"input_0": X}, {"output_0": 2 * X}


def network(x, shift):
    return {"y": jnp.tan(x / 9) + shift, "best": x.argmax(1)}


def exported(fn=network, platforms=("cpu",), shape="4,3"):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    return jax.export.export(jax.jit(fn), platforms=platforms)(spec, np.float32(0))


def network_case(content, names=("x", "shift")):
    answer = {"y": np.tan(X / 9) + 2, "best": X.argmax(1).astype(np.int32)}
    return Case(content, dict(zip(names, [X, np.float32(2)])), answer)


def plain_bytecode():
    stream = io.BytesIO()
    jax.jit(network).lower(X, np.float32(0)).compiler_ir().operation.write_bytecode(stream)
    return network_case(stream.getvalue())


def kernels():
    square = X[:3] + 3 * np.eye(3, dtype=np.float32)
    return text(
        jax.jit(jnp.linalg.inv).lower(square).as_text(), {"input_0": square}, {"output_0": np.linalg.inv(square)}
    )


def per_platform(x, shift):
    return lax.platform_dependent(x, cpu=jnp.negative, cuda=jnp.sin) + shift


def two_devices(fn, axis_type=AxisType.Auto):
    mesh = AbstractMesh((2,), ("rows",), (axis_type,))
    spec = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, jax.P("rows")))
    return jax.export.export(jax.jit(fn(mesh)), platforms=["cpu"])(spec)


def constrained(mesh):
    return lambda x: lax.with_sharding_constraint(2 * x, NamedSharding(mesh, jax.P("rows")))


def per_device(mesh):
    return jax.shard_map(lambda x: lax.psum(x, "rows"), mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())


def export_of_64_bits():
    x = np.int64([2**40 + 1])
    with jax.enable_x64():
        content = jax.export.export(jax.jit(lambda x: x + 2))(x).serialize()
    return Case(content, {"input_0": x}, {"output_0": x + 2})


def early_bytecode():
    from jax._src.internal_test_util.export_back_compat_test_data.tpu_ApproxTopK import data_2023_05_16 as data

    outputs = {f"output_{index}": value for index, value in enumerate(data["expected_outputs"])}
    return Case(data["mlir_module_serialized"], {}, outputs)


RESOURCE = """func.func @forward(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = stablehlo.constant dense_resource<torch_tensor_2_torch.float32> : tensor<2xf32>
  %b = arith.constant dense<1.0> : tensor<2xf32>
  %y = stablehlo.multiply %x, %w : tensor<2xf32>
  %z = stablehlo.add %y, %b : tensor<2xf32>
  return %z : tensor<2xf32> }
{-# dialect_resources: { builtin: { torch_tensor_2_torch.float32: "0x040000000000004000004040" } } #-}"""

TUPLES = """module @IrToHlo.1 attributes {mhlo.is_dynamic = false, mhlo.cross_program_prefetches = []} {
func.func @main(%p: tuple<tensor<2xbf16>, tensor<2xi64>>) -> tuple<tensor<2xi64>, tuple<tensor<2xbf16>>> {
  %a = stablehlo.get_tuple_element %p[0] : (tuple<tensor<2xbf16>, tensor<2xi64>>) -> tensor<2xbf16>
  %b = stablehlo.get_tuple_element %p[1] : (tuple<tensor<2xbf16>, tensor<2xi64>>) -> tensor<2xi64>
  %c = stablehlo.negate %a : tensor<2xbf16>
  %d = stablehlo.negate %b : tensor<2xi64>
  %inner = stablehlo.tuple %c : tuple<tensor<2xbf16>>
  %outer = stablehlo.tuple %d, %inner : tuple<tensor<2xi64>, tuple<tensor<2xbf16>>>
  return %outer : tuple<tensor<2xi64>, tuple<tensor<2xbf16>>> } }"""

SHAPE_DIALECT = """func.func @main(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %two = stablehlo.constant dense<2.0> : tensor<f32>
  %shape = shape.shape_of %x : tensor<?x3xf32> -> tensor<2xindex>
  %twos = stablehlo.dynamic_broadcast_in_dim %two, %shape, dims = []
      : (tensor<f32>, tensor<2xindex>) -> tensor<?x3xf32>
  %y = stablehlo.multiply %x, %twos : tensor<?x3xf32>
  return %y : tensor<?x3xf32> }"""

QUANTIZED = """!q = tensor<2x!quant.uniform<i8:f32, 0.5:3>>
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %q = stablehlo.uniform_quantize %x : (tensor<2xf32>) -> !q
  %y = stablehlo.uniform_dequantize %q : (!q) -> tensor<2xf32>
  return %y : tensor<2xf32> }"""

SHAPE_FROM_VALUES = """func.func @main(%n: tensor<1xi32>) -> tensor<?xf32> {
  %y = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
  return %y : tensor<?xf32> }"""

CASES = {
    "text": lambda: text(DOUBLE, *DOUBLED),
    "text from Windows": lambda: Case(DOUBLE.replace("\n", "\r\n").encode("utf-8-sig"), *DOUBLED),
    "UTF-16": lambda: Case(DOUBLE.encode("utf-16"), *DOUBLED),
    "MHLO": lambda: text(DOUBLE.replace("stablehlo.", "mhlo."), *DOUBLED),
    "JAX's text": lambda: network_case(exported(shape="b,3").mlir_module().encode(), ("input_0", "input_1")),
    "portable bytecode": lambda: network_case(exported().mlir_module_serialized),
    "plain bytecode": plain_bytecode,
    "early bytecode": early_bytecode,
    "jaxlib's kernels": kernels,
    "a platform index": lambda: network_case(exported(platforms=("tpu", "cpu", "cuda")).mlir_module_serialized),
    "sharded text": lambda: text(two_devices(constrained).mlir_module(), {"x": X}, {"output_0": 2 * X}),
    "resources": lambda: text(RESOURCE, {"input_0": np.float32([1, 2])}, {"output_0": np.float32([3, 7])}),
    "tuples": lambda: text(
        TUPLES,
        {"input_0": np.float32([1, 2.5]), "input_1": np.int64([2**40 + 1, 3])},
        {"output_0": np.int64([-(2**40) - 1, -3]), "output_1": np.float32([-1, -2.5])},
    ),
    "shape dialect": lambda: text(SHAPE_DIALECT, *DOUBLED),
    "quantized": lambda: text(QUANTIZED, {"input_0": np.float32([1.1, 99])}, {"output_0": np.float32([1, 62])}),
    "elided weights": lambda: text(
        RESOURCE.partition("{-#")[0].replace("torch_tensor_2_torch.float32", "__elided__"), refusal="left out"
    ),
    "another dialect": lambda: text(DOUBLE.replace("stablehlo.add", "arith.addf"), refusal="arith.addf"),
    "a shape from values": lambda: text(SHAPE_FROM_VALUES, refusal="from the values"),
    "unnamed platforms": lambda: text(exported(per_platform, ("cpu", "cuda")).mlir_module(), refusal="--platform"),
    "export": lambda: network_case(exported(shape="b,3").serialize(), ("input_0", "input_1")),
    "export of 64 bits": export_of_64_bits,
    "export for two devices": lambda: Case(two_devices(constrained).serialize(), *DOUBLED),
    "export with explicit axes": lambda: Case(
        two_devices(lambda _: lambda x: 2 * x, AxisType.Explicit).serialize(), *DOUBLED
    ),
    "export with per-device code": lambda: Case(two_devices(per_device).serialize(), refusal="several devices"),
}


def written(name):
    case = CASES[name]()
    Path("model").write_bytes(case.content)
    return case
