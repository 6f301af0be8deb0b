"""Which products can do with bfloat16 operands, and which of those with a bfloat16 result.

bfloat16 keeps eight bits of a number, which is enough where only its relative error matters. It is not enough for a
position, a count or an angle: 1001 becomes 1000, and the sine of that is another number altogether.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.ir.nest import Nest
from jaxship.ir.records import Operation, Region, Value
from jaxship.passes.highest_precision import PRODUCTS

_DEFAULT_PRECISIONS = (None, (lax.Precision.DEFAULT, lax.Precision.DEFAULT))
# These have an error as large as their operand's absolute one.
_PERIODIC = frozenset({"sin", "cos", "tan", "rem"})
# So have these for a complex operand. One that is only multiplied, as a query is by a rotation, is no angle.
_EXPONENTIAL = frozenset({"exp", "exp2", "expm1", "pow", "sinh", "cosh", "tanh", "logistic"})
# The results of these are no larger than one, whatever their operands were.
_BOUNDED = frozenset({"sin", "cos", "tanh", "logistic", "erf", "erfc"})
# These only choose. A generator's positions may follow from the tokens that it chose, and its logits are no angles.
_CHOOSING = frozenset({"argmax", "argmin", "eq", "ne", "lt", "le", "gt", "ge"})
_SOFTMAX = frozenset({"exp", "reduce_max"})
# These keep each element as it is, so that integers among other values are still integers.
_PLACING = frozenset({"concatenate", "stack", "pad", "dynamic_update_slice", "scatter", "select_n"})
_COUNTING = frozenset({"iota", "dim_as_value"})
_SUMMING = frozenset({"reduce_sum", "cumsum", "reduce_window_sum", *PRODUCTS})


class _Origin(enum.IntEnum):
    """What a value is computed from. A value with several origins has the highest of them."""

    FIXED = 0
    """Weights and constants alone."""
    FLAGS = 1
    """Booleans, as in a mask or a one-hot row. bfloat16 holds them exactly, but not their sums."""
    INTEGERS = 2
    """Positions or other integers, and besides those only what is fixed."""
    ACTIVATIONS = 3
    """The request's floats, or what has been looked up for it."""
    BOTH = 4
    """Activations in some elements, and integers in others."""


class Choice(NamedTuple):
    """The products that are narrowed, by their results."""

    narrow_operands: set[Value]
    narrow_results: set[Value]


def choose(nest: Nest, region: Region) -> Choice:
    """Decide for each float32 product of a signature. One that asks for a precision keeps it."""
    origins = _origins(nest, region)
    periodic = [*_operands_of(nest, _PERIODIC), *_complex_exponents(nest)]
    angles = nest.leading_to(periodic, _hands_on_errors)
    uniform = {each.outputs[0] for each in nest.operations if _repeats_a_number(each)}
    narrowed = []
    for operation in nest.operations:
        if not _is_plain_float32_product(operation) or _is_outer_product(operation):
            continue
        if _is_inner_product(operation) or not uniform.isdisjoint(operation.inputs):
            continue
        if _can_be_narrow([origins[value] for value in operation.inputs[:2]]) and operation.outputs[0] not in angles:
            narrowed.append(operation)

    operands = []
    for operation in narrowed:
        operands += operation.inputs[:2]
    between_products = nest.leading_to(operands, _is_no_product)
    logits = nest.leading_to(_operands_of(nest, _SOFTMAX), _is_no_product)
    results = {operation.outputs[0] for operation in narrowed}
    return Choice(results, (results & between_products) - logits)


def _can_be_narrow(operands: Sequence[_Origin]) -> bool:
    """Whether a product of these can. Flags look up rows of weights, and sum or count anything else."""
    if set(operands) == {_Origin.FLAGS, _Origin.FIXED}:
        return True
    return set(operands) - {_Origin.FIXED} == {_Origin.ACTIVATIONS}


def _repeats_a_number(operation: Operation) -> bool:
    """Whether it makes an array such as `ones`, a product with which is a sum."""
    return operation.primitive is lax.broadcast_in_dim_p and not operation.inputs[0].shape


def _hands_on_errors(operation: Operation) -> bool:
    """Whether the absolute error of its result can grow with that of its operands."""
    return operation.primitive.name not in _BOUNDED and operation.primitive.name not in _CHOOSING


def _complex_exponents(nest: Nest) -> list[Value]:
    return [value for value in _operands_of(nest, _EXPONENTIAL) if value.aval.dtype.kind == "c"]


def _operands_of(nest: Nest, names: frozenset[str]) -> list[Value]:
    """The floats that operations of these kinds take."""
    operands = []
    for operation in nest.operations:
        if operation.primitive.name in names:
            operands += [value for value in operation.inputs if _has_type(value, np.inexact)]
    return operands


def _has_type(value: Value, kind: Any) -> bool:
    dtype = getattr(value.aval, "dtype", None)
    return dtype is not None and bool(jnp.issubdtype(dtype, kind))


def _is_no_product(operation: Operation) -> bool:
    return operation.primitive.name not in PRODUCTS


def _is_plain_float32_product(operation: Operation) -> bool:
    if _is_no_product(operation) or operation.params["precision"] not in _DEFAULT_PRECISIONS:
        return False
    return all(value.aval.dtype == np.float32 for value in operation.inputs[:2])


def _is_outer_product(operation: Operation) -> bool:
    """Whether a product sums nothing, so that it is only a multiplication."""
    if operation.primitive is not lax.dot_general_p:
        return False
    (contracted, _), _ = operation.params["dimension_numbers"]
    terms = math.prod(operation.inputs[0].shape[axis] for axis in contracted)
    return isinstance(terms, int) and terms == 1


def _is_inner_product(operation: Operation) -> bool:
    """Whether a product uses each element once, as a norm does, so that it is only a sum."""
    if operation.primitive is not lax.dot_general_p:
        return False
    contracted, batch = operation.params["dimension_numbers"]
    return all(len(value.shape) == len(contracted[0]) + len(batch[0]) for value in operation.inputs)


def _origins(nest: Nest, region: Region) -> Mapping[Value, _Origin]:
    """The origin of every value. It only ever rises, so the values that go round a loop settle."""
    origins: dict[Value, _Origin] = defaultdict(lambda: _Origin.FIXED)
    linked = defaultdict(list)
    for before, after in nest.links:
        linked[before].append(after)

    def raise_to(value: Value, origin: _Origin) -> bool:
        if origin <= origins[value]:
            return False
        origins[value] = origin
        for after in linked[value]:
            raise_to(after, origin)
        return True

    for value in region.inputs:
        raise_to(value, _origin_by_type(value) or _Origin.ACTIVATIONS)
    is_settled = False
    while not is_settled:
        is_settled = True
        for operation in nest.operations:
            for result in operation.outputs:
                if raise_to(result, _origin_of(result, operation, origins)):
                    is_settled = False
    return origins


def _origin_by_type(value: Value) -> _Origin | None:
    if _has_type(value, np.integer):
        return _Origin.INTEGERS
    return _Origin.FLAGS if _has_type(value, np.bool_) else None


def _origin_of(result: Value, operation: Operation, origins: Mapping[Value, _Origin]) -> _Origin:
    """The origin of one result of an operation."""
    name = operation.primitive.name
    if name in _COUNTING:
        return _Origin.INTEGERS
    if all(origins[value] is _Origin.FIXED for value in operation.inputs):
        return _Origin.FIXED
    by_type = _origin_by_type(result)
    if by_type is not None:
        return by_type
    if name == "convert_element_type":
        return origins[operation.inputs[0]]
    if name in _BOUNDED:
        return _Origin.ACTIVATIONS
    floats = [value for value in operation.inputs if _has_type(value, np.inexact)]
    found = {origins[value] for value in floats} - {_Origin.FIXED}
    if found == {_Origin.FLAGS}:
        if any(origins[value] is _Origin.FIXED and value.shape for value in floats):
            return _Origin.ACTIVATIONS  # They pick from what is fixed.
        return _Origin.INTEGERS if name in _SUMMING else _Origin.FLAGS
    if name in PRODUCTS and not _is_outer_product(operation):
        return _Origin.ACTIVATIONS
    if not found:  # Integers or a mask have picked from what is fixed.
        return _Origin.ACTIVATIONS
    if name in _PLACING and len(found - {_Origin.FLAGS}) > 1:
        return _Origin.BOTH
    return max(found)
