"""Making `main` take and return what a signature can carry, and naming those arrays."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxship.core import DType, JaxshipError, RequestSpec, TensorSpec, UsageError, dtypes
from jaxship.core.compare import Tolerance
from jaxship.formats.manifest import SignatureInfo
from jaxship.hlo import stablehlo
from jaxship.hlo.rewrites import effect_tokens
from jaxship.hlo.stablehlo import Module, Value
from jaxship.jax_compat import hlo, ir

_DTYPE_NAMES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128", "bf16": "bfloat16"}
_NUMBER_TYPE = re.compile(r"(f|i|ui)(\d+)(E\w+)?")
_KINDS = {"f": "float", "i": "int", "ui": "uint"}
_PATH_STEP = re.compile(r"\['([^']+)'\]|\[(\d+)\]|\.?(\w+)")


def adapt(module: Module, path: Path, *, has_platform_index: bool) -> SignatureInfo:
    """Change `main` in place, and return its signature.

    Tuples are taken apart, and narrow types cross as wider ones, as in an export. A module with no input gets a spare
    argument, since some releases cannot call it otherwise.
    """
    main = module.main
    block = stablehlo.entry_block(main)
    first = 1 if has_platform_index else 0
    end = stablehlo.terminator(block)
    attributes = stablehlo.argument_attributes(main)
    for value in (*block.arguments, *end.operands):
        _require_arrays(value.type, path)
    input_names = [_input_name(value, own) for value, own in zip(block.arguments, attributes)][first:]
    output_names = [_output_name(own) for own in stablehlo.argument_attributes(main, "res_attrs")]
    tolerance = Tolerance.of(_computed_dtypes(module))

    old_arguments = list(block.arguments)[first:]
    with stablehlo.before(block.operations[0]):
        for argument in old_arguments:
            argument.replace_all_uses_with(_received(block, argument.type))
        for _ in old_arguments:
            block.erase_argument(first)
        inputs = _specs(list(block.arguments)[first:], input_names, "input", "in")
        if not inputs:
            block.add_argument(stablehlo.tensor((), ir.F32Type.get()), main.location)
    results: list[Value] = []
    with stablehlo.before(end):
        for value in end.operands:
            results += _sent(value)
    if not results:
        raise JaxshipError(f"the StableHLO in {path} returns no arrays")
    stablehlo.rebuild(end, results)
    stablehlo.sync_function_type(main)
    stablehlo.drop_attributes(main, "res_attrs")
    stablehlo.set_argument_attributes(main, attributes[:first] + [{} for _ in list(block.arguments)[first:]])
    module.changed()

    outputs = _specs(results, output_names, "output", "out")
    tolerances = {name: tolerance for name, spec in outputs.items() if dtypes.is_inexact(spec.dtype)}
    return SignatureInfo.of(RequestSpec(inputs), outputs, tolerances=tolerances)


def _dtype(element_name: str) -> DType | None:
    """NumPy's type for one of MLIR's, if it has one."""
    name = _DTYPE_NAMES.get(element_name)
    number = _NUMBER_TYPE.fullmatch(element_name)
    if name is None and number:
        kind, bits, variant = number.groups()
        name = _KINDS[kind] + bits + (f"_{variant.lower()}" if variant else "")
    try:
        return dtypes.parse_dtype(name) if name else None
    except UsageError:
        return None


def _require_arrays(kind: ir.Type, path: Path) -> None:
    if isinstance(kind, ir.TupleType):
        for element in _elements(kind):
            _require_arrays(element, path)
        return
    is_array = isinstance(kind, ir.RankedTensorType) and _dtype(str(kind.element_type)) is not None
    if not is_array and str(kind) != effect_tokens.TOKEN:
        raise JaxshipError(
            f"the StableHLO in {path} takes or returns {str(kind)[:200]}, which a signature cannot carry",
            fix="export it again with arrays of numbers whose rank is known",
        )


def _elements(kind: ir.TupleType) -> list[ir.Type]:
    return [kind.get_type(index) for index in range(kind.num_types)]


def _carried_as(element: ir.Type) -> ir.Type:
    """The element type that crosses the signature. REST has no 16-bit floats, and TensorFlow nothing narrower."""
    dtype = _dtype(str(element))
    assert dtype is not None
    if dtypes.in_tensorflow(dtype) and dtype not in dtypes.HALF_FLOATS:
        return element
    if dtypes.is_float(dtype):
        return ir.F32Type.get()
    if dtype.name.startswith("u"):
        return ir.IntegerType.get_unsigned(8)
    return ir.IntegerType.get_signless(8)


def _received(block: ir.Block, kind: ir.Type) -> Value:
    """A value of this type, built from new arguments of the block."""
    if isinstance(kind, ir.TupleType):
        return hlo.tuple([_received(block, element) for element in _elements(kind)])
    if str(kind) == effect_tokens.TOKEN:
        return hlo.create_token()
    carried = stablehlo.tensor(kind.shape, _carried_as(kind.element_type))
    argument = block.add_argument(carried, ir.Location.current)
    return argument if carried == kind else hlo.convert(kind, argument)


def _sent(value: Value) -> Iterator[Value]:
    """The arrays that stand for a result."""
    if isinstance(value.type, ir.TupleType):
        is_built_here = stablehlo.defined_by(value) == "stablehlo.tuple"
        for index in range(value.type.num_types):
            yield from _sent(value.owner.operands[index] if is_built_here else hlo.get_tuple_element(value, index))
    elif not effect_tokens.is_token(value):
        yield stablehlo.convert(value, _carried_as(value.type.element_type))


def _specs(values: Sequence[Value], names: Sequence[str], stem: str, prefix: str) -> dict[str, TensorSpec]:
    """The values' specs, under their own names if each has one. No two symbolic dimensions are known to be equal."""
    if len(names) != len(values) or len(set(names) - {""}) != len(values):
        names = [f"{stem}_{index}" for index in range(len(values))]
    specs = {}
    for index, (name, value) in enumerate(zip(names, values)):
        kind = value.type
        dims = [f"{prefix}{index}_{axis}" if kind.is_dynamic_dim(axis) else n for axis, n in enumerate(kind.shape)]
        specs[name] = TensorSpec(np.dtype(_dtype(str(kind.element_type))), tuple(dims))
    return specs


def _input_name(argument: Value, attributes: dict[str, ir.Attribute]) -> str:
    """The name that JAX records for an argument, such as `params['w']`, as `params.w`. Empty if there is none."""
    recorded = _text(attributes, "jax.arg_info")
    if not recorded and isinstance(argument.location, ir.NameLoc):
        recorded = argument.location.name_str
    return ".".join(_steps(recorded))


def _output_name(attributes: dict[str, ir.Attribute]) -> str:
    """The name that an export would give a result which JAX records as `result['y']`. Empty if there is none."""
    steps = _steps(_text(attributes, "jax.result_info").removeprefix("result"))
    if steps and steps[0].isdecimal():
        steps[0] = f"output_{steps[0]}"
    return ".".join(steps)


def _text(attributes: dict[str, ir.Attribute], name: str) -> str:
    value = attributes.get(name)
    return str(value.value_bytes.decode(errors="replace")) if isinstance(value, ir.StringAttr) else ""


def _steps(recorded: str) -> list[str]:
    return ["".join(groups) for groups in _PATH_STEP.findall(recorded)]


def _computed_dtypes(module: Module) -> list[DType | None]:
    names: set[str] = set()
    for op in module.all_ops():
        names.update(stablehlo.element_name(result) for result in op.results)
    return [_dtype(name) for name in names]
