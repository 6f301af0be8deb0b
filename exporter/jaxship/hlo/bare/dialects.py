"""What producers mix with StableHLO: MHLO, shape arithmetic, quantized types, and weights kept as resources."""

import contextlib
import re

from jaxship.core.problems import Problem
from jaxship.hlo import stablehlo
from jaxship.hlo.stablehlo import Module, Op
from jaxship.jax_compat import foreign, hlo, ir, mlir

_JUDGED_LATER = ("builtin.module", "func.", "stablehlo.", "chlo.", "sdy.")
_RESOURCE_NAME = re.compile(r'dense_resource<"?(.*?)"?> :')
# A resource's text starts with four bytes that give its alignment.
_RESOURCE_VALUE = re.compile(r'^\s*"?([^\s"]+)"?: "0x[0-9A-F]{8}([0-9A-F]*)"', re.MULTILINE)
_CAST = "builtin.unrealized_conversion_cast"
_OPS_SHOWN = 5


def to_stablehlo(module: Module) -> tuple[Module, list[Problem]]:
    """The module with as much as possible in plain StableHLO, and a problem for what is left."""
    if _names(module, "mhlo."):
        with mlir.diagnostics(module.context), contextlib.suppress(RuntimeError, ValueError):
            module = Module(foreign.without_mhlo(module.mlir))
    _convert_constants(module)
    problems = _inline_resources(module)
    if _is_quantized(module):
        module = _after(module, "stablehlo-legalize-quantized-op-to-qdq,stablehlo-legalize-quant-to-math")
    if _names(module, "shape.", "tensor.", "arith."):
        module = _after(module, "chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo")
        _remove_casts(module)
    left = [name for name in module.index if not name.startswith(_JUDGED_LATER)]
    if left:
        message = f"the module holds operations that are not StableHLO: {', '.join(left[:_OPS_SHOWN])}"
        problems.append(Problem("needs_rewrite", message, "have its producer lower it all the way to StableHLO"))
    return module, problems


def _names(module: Module, *prefixes: str) -> list[str]:
    return [name for name in module.index if name.startswith(prefixes)]


def _after(module: Module, passes: str) -> Module:
    """A copy on which MLIR's passes have run. If they fail, the module itself, whose ops are then reported."""
    copy = module.copy()
    with mlir.diagnostics(module.context):
        try:
            copy.run(f"func.func({passes})")
        except ir.MLIRError:
            return module
    return copy


def _remove_casts(module: Module) -> None:
    """Remove the casts to indices and back, which converting the shape arithmetic leaves between its ops."""
    casts = module.ops(_CAST)
    for op in casts:
        if stablehlo.defined_by(op.operands[0]) == _CAST:
            original = op.operands[0].owner.operands[0]
            if original.type == op.results[0].type:
                op.results[0].replace_all_uses_with(original)
    for op in reversed(casts):
        if not any(stablehlo.users(result) for result in op.results):
            op.erase()
    module.changed()


def _is_quantized(module: Module) -> bool:
    values = list(module.arguments)
    for op in module.all_ops():
        values.extend(op.results)
    return any(stablehlo.element_name(value).startswith("!quant.") for value in values)


def _convert_constants(module: Module) -> None:
    """Replace `arith.constant` where it makes an array. Those of indices belong to the shape arithmetic."""
    for op in module.ops("arith.constant"):
        if stablehlo.element_name(op.results[0]) not in ("", "index"):
            with stablehlo.before(op):
                value = hlo.constant(op.attributes["value"])
            stablehlo.replace(op, [value])
    module.changed()


def _inline_resources(module: Module) -> list[Problem]:
    """Move weights from the file's table of resources into their constants, which alone are portable."""
    constants = [op for op in module.ops("stablehlo.constant") if _resource_name(op)]
    if not constants:
        return []
    # MLIR's Python classes do not give a resource's bytes, but its printer does.
    _, _, table = module.text().rpartition("dialect_resources:")
    values = dict(_RESOURCE_VALUE.findall(table))
    missing = 0
    for op in constants:
        name = _resource_name(op)
        if name in values:
            op.attributes["value"] = _dense(op, values[name])
        else:
            missing += 1
            op.attributes["value"] = _zeros(op)  # The rest can still be inspected and judged.
    if not missing:
        return []
    message = f"the values of {missing} of the module's constants were left out when it was printed"
    return [Problem("broken_model", message, "write it again as bytecode, or as text with no limit on elements")]


def _resource_name(constant: Op) -> str | None:
    """The resource that holds a constant's value. None if the constant holds it itself."""
    try:
        value = constant.attributes["value"]
    except TypeError:  # MLIR's Python classes have none for dense complex numbers.
        return None
    found = None if isinstance(value, ir.DenseElementsAttr) else _RESOURCE_NAME.match(str(value))
    return found[1] if found else None


def _dense(constant: Op, digits: str) -> ir.Attribute:
    """A constant's value from a resource's hexadecimal digits, in which a boolean takes a whole byte."""
    kind = constant.results[0].type
    if str(kind.element_type) != "i1":
        return ir.Attribute.parse(f'dense<"0x{digits}"> : {kind}', constant.context)
    with constant.context, constant.location:
        return ir.DenseElementsAttr.get([ir.BoolAttr.get(bool(byte)) for byte in bytes.fromhex(digits)], kind)


def _zeros(constant: Op) -> ir.Attribute:
    kind = constant.results[0].type
    zero = "0" if isinstance(kind.element_type, ir.IntegerType) else "0.0"
    if isinstance(kind.element_type, ir.ComplexType):
        zero = "(0.0, 0.0)"
    return ir.Attribute.parse(f"dense<{zero}> : {kind}", constant.context)
