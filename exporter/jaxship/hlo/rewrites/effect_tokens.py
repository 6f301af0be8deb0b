"""Ordered effects put tokens on `main`, which only version 9 allows. With the callbacks gone, they order nothing."""

from collections.abc import Sequence

from jaxship.hlo import stablehlo
from jaxship.hlo.stablehlo import Module, Op, Value
from jaxship.jax_compat import hlo

TOKEN = "!stablehlo.token"


def find(module: Module) -> list[Op]:
    if any(is_token(argument) for argument in module.arguments):
        return [module.main]
    return []


def is_token(value: Value) -> bool:
    return str(value.type) == TOKEN


def remove_effect_tokens(module: Module, ops: Sequence[Op]) -> None:
    """Take the tokens out of the arguments and results of `main`, which makes its own instead."""
    (main,) = ops
    block = stablehlo.entry_block(main)
    end = stablehlo.terminator(block)
    _drop_attributes_of_tokens(main, "arg_attrs", block.arguments)
    _drop_attributes_of_tokens(main, "res_attrs", end.operands)
    stablehlo.rebuild(end, [value for value in end.operands if not is_token(value)])
    for index, argument in reversed(list(enumerate(block.arguments))):
        if is_token(argument):
            with stablehlo.before(block.operations[0]):
                argument.replace_all_uses_with(hlo.create_token())
            block.erase_argument(index)
    stablehlo.sync_function_type(main)
    for op in module.ops("stablehlo.after_all"):
        if not len(op.operands):  # JAX's way to make a token, which older releases reject.
            with stablehlo.before(op):
                token = hlo.create_token()
            stablehlo.replace(op, [token])


def _drop_attributes_of_tokens(main: Op, key: stablehlo.AttributeList, values: Sequence[Value]) -> None:
    entries = stablehlo.argument_attributes(main, key)
    kept = [entry for entry, value in zip(entries, values) if not is_token(value)]
    stablehlo.set_argument_attributes(main, kept, key)
