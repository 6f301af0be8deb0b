"""XLA's estimate of what one request costs."""

import re
from collections.abc import Mapping

from jaxship.core import JaxshipError, UsageError, dims, suggest
from jaxship.core.dims import Dim
from jaxship.formats.inspection import Cost
from jaxship.formats.stored import StoredModule
from jaxship.hlo import rewrites, stablehlo
from jaxship.hlo.rewrites import effect_tokens, shape_assertions
from jaxship.hlo.stablehlo import Module
from jaxship.jax_compat import hlo, ir, mlir
from jaxship_versions import all_targets

_LISTED_SHAPE = re.compile(r"\.shape = \((.*?)\)(?=,args|,kwargs|\.?\"?$)")


def argument_dims(stored: StoredModule, module: Module) -> list[list[Dim]]:
    """The shape of each array argument. A symbolic dimension whose name is not known is called after its axis."""
    arguments = module.arguments
    if len(stored.stamp.platforms) > 1:
        arguments = arguments[1:]  # The platform index.
    listed_shapes = _symbolic_shapes(module)

    shapes = []
    for argument in arguments:
        if effect_tokens.is_token(argument):
            continue
        kind = argument.type
        names = [f"d{axis}" for axis in range(kind.rank)]
        if listed_shapes and not kind.has_static_shape and len(listed_shapes[0]) == kind.rank:
            names = listed_shapes.pop(0)
        shape: list[Dim] = [names[axis] if kind.is_dynamic_dim(axis) else size for axis, size in enumerate(kind.shape)]
        shapes.append(shape)
    return shapes


def _symbolic_shapes(module: Module) -> list[list[str]]:
    """The shapes of the symbolic arguments, in order. A module names dimensions only in its assertions' messages."""
    for op in shape_assertions.find(module):
        message = str(stablehlo.attributes(op).get("error_message", ""))
        _, marker, rest = message.partition("shapes specifications: ")
        if not marker:
            continue
        listing, _, _ = rest.partition(". ")
        shapes = []
        for text in _LISTED_SHAPE.findall(listing):
            shapes.append([dim for dim in dims.split_commas(text) if dim])
        return shapes
    return []


def variables(stored: StoredModule, module: Module) -> list[str]:
    """The names of the symbolic dimensions that the cost depends on."""
    names = []
    for shape in argument_dims(stored, module):
        for dim in shape:
            names += dims.variables(dim)
    return list(dict.fromkeys(names))


def analyze(stored: StoredModule, module: Module, sizes: Mapping[str, int]) -> Cost:
    """The cost of a request of these sizes, on the CPU's branch where there is one. Nothing of the model is run."""
    missing = [name for name in variables(stored, module) if name not in sizes]
    if missing:
        raise UsageError(
            f"the cost depends on {' and '.join(missing)}; pass --size {missing[0]}=N{suggest(missing[0], sizes)}"
        )
    shapes = []
    for shape in argument_dims(stored, module):
        shapes.append([dims.evaluate(dim, sizes) for dim in shape])
    static = module.copy()
    rewrites.rewrite(static, all_targets()[-1], stored.stamp)
    specialize(static, stored, shapes)
    with mlir.diagnostics(static.context):
        try:
            refined = mlir.refine_shapes(static.mlir)
        except (ValueError, RuntimeError) as error:
            reason = re.sub(r"^.*?error: ", "", str(error).partition("\n")[0])[:300]
            raise UsageError(f"module {stored.name!r} does not take these sizes: {reason}") from None
        for source in ("executable", "lowering"):
            try:
                cost = mlir.analyze_cost(refined, compiled=source == "executable")
            except (ValueError, RuntimeError):
                continue
            flops = int(max(0, cost.get("flops", 0)))
            accessed = int(max(0, cost.get("bytes accessed", 0)))
            return Cost(source, flops, accessed, cost.get("memory"))
    raise JaxshipError(f"XLA cannot estimate the cost of module {stored.name!r}")


def specialize(module: Module, stored: StoredModule, shapes: list[list[int]]) -> None:
    """Fix the platform index, and give the arguments static types, as XlaCallModule does."""
    main = module.main
    platforms = stored.stamp.platforms
    block = stablehlo.entry_block(main)
    with stablehlo.before(block.operations[0]):
        if len(platforms) > 1:
            branch = platforms.index("cpu") if "cpu" in platforms else 0
            index = stablehlo.integer(branch, bits=block.arguments[0].type.element_type.width)
            block.arguments[0].replace_all_uses_with(index)
            block.erase_argument(0)
        for argument, shape in zip(block.arguments, shapes):
            if not stablehlo.is_static(argument):
                dynamic = hlo.convert(argument.type, argument)
                argument.replace_all_uses_except(dynamic, dynamic.owner.operation)
                argument.set_type(ir.RankedTensorType.get(shape, argument.type.element_type))
    stablehlo.drop_attributes(main, "arg_attrs")
    stablehlo.sync_function_type(main)
    module.changed()
