"""When a module cannot be written in a target's StableHLO, finding every op that is to blame."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from jaxship.hlo import stablehlo
from jaxship.hlo.gate.findings import Finding
from jaxship.hlo.stablehlo import Module, Op
from jaxship.jax_compat import func, ir
from jaxship_versions import Target

# These cannot stand alone, and have been there from the start.
_STRUCTURE = ("builtin.module", "func.func", "func.call", "func.return", "stablehlo.return", "stablehlo.composite")
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")


def findings(module: Module, target: Target, explained: set[Op], reason: str) -> Iterator[Finding]:
    """Try each distinct op in a module of its own. Ops that another finding has `explained` are left out."""
    alike = defaultdict(list)
    for op in module.ops(*(name for name in module.index if name not in (*_STRUCTURE, *_CONTROL_FLOW))):
        types = tuple(value.type for value in (*op.operands, *op.results))
        known_types = all(str(t.element_type) in target.element_types for t in types if hasattr(t, "element_type"))
        if op not in explained and known_types and not (explained and op.name.startswith("sdy.")):
            attributes = () if op.name == "stablehlo.constant" else tuple(stablehlo.attributes(op).items())
            alike[op.name, types, attributes].append(op)
    found = bool(explained)
    for ops in alike.values():
        alone = _isolate(ops[0])
        writable = functools.cache(functools.partial(_writable, alone))
        if alone and not writable(target.bytecode_version):
            found = True
            for op in ops:
                yield Finding(op, "too_new", op.name, lambda t, _, w=writable: w(t.bytecode_version), any_branch=True)  # type: ignore[misc]
    if not found:
        subject = f"the module ({reason.splitlines()[0][:200]})"
        yield Finding(
            module.main, "too_new", subject, lambda t, _: _writable(module, t.bytecode_version), any_branch=True
        )


def _writable(module: Module | None, version: str) -> bool:
    try:
        return bool(module and module.to_bytecode(version))
    except ValueError:
        return False


def _isolate(op: Op) -> Module | None:
    """None for an op that refers to anything outside itself."""
    inside = stablehlo.walk(op)
    own = {result for inner in inside for result in inner.results}
    own |= {argument for inner in inside for region in inner.regions for argument in region.blocks[0].arguments}
    if any(value not in own for inner in inside[:-1] for value in inner.operands):
        return None
    with op.context, ir.Location.unknown():
        module = ir.Module.create()
        kind = ir.FunctionType.get([value.type for value in op.operands], [value.type for value in op.results])
        block = func.FuncOp("main", kind, ip=ir.InsertionPoint(module.body)).add_entry_block()
        with ir.InsertionPoint(block):
            clone = op.clone().operation
            for index, argument in enumerate(block.arguments):
                clone.operands[index] = argument
            func.ReturnOp(list(clone.results))
    try:
        module.operation.verify()
    except ir.MLIRError:
        return None
    return Module(module)
