"""Finding attention: a product, steps that scale and mask its scores, a softmax, and a product with the values.

Nothing else may use what lies between the two products, since the kernel keeps none of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax

from jaxship.capture.attention import suits_the_kernel
from jaxship.core import DType, dtypes
from jaxship.core.dims import Size
from jaxship.ir.records import Operation, Region, Value
from jaxship.passes.attention import axes, regrouping, scores, softmax
from jaxship.passes.attention.axes import HEAD, Labelled
from jaxship.passes.attention.numbers import Numbers
from jaxship.passes.attention.regrouping import Regrouping
from jaxship.passes.attention.steps import Step
from jaxship.passes.attention.trail import NoMatch, Trail, require


@dataclass(frozen=True)
class Attention:
    """Attention that has been found."""

    operations: list[Operation]
    """From the first product to the result."""
    dtype: DType
    """The 16-bit type that holds the query, the key and the value exactly."""
    query: Labelled
    key: Labelled
    value: Labelled
    product: Labelled
    """The result of the second product."""
    layouts: list[Operation]
    """What that goes through on its way to the softmax's division, in code that leaves the weights undivided."""
    regroupings: Sequence[Regrouping]
    """Those in force at the second product. The labels of the query and the key are from before any."""
    key_axis: int
    """The label of the axis that the softmax is over."""
    steps: Sequence[Step]
    masked_row: float | None
    """What a wholly masked row gets if the one mask is applied again after the softmax. None if it is not."""

    @property
    def result(self) -> Value:
        return self.operations[-1].outputs[0]


class Matcher:
    """Looks for attention in one region, whose calls have been inlined."""

    def __init__(self, region: Region, numbers: Numbers) -> None:
        self._users = region.users()
        self._numbers = numbers
        self._positions = {operation: position for position, operation in enumerate(region.operations)}

    def attention_from(self, product: Operation) -> Attention | None:
        """The attention whose scores this product computes, if there is one."""
        try:
            return _attention_from(product, Trail(product, self._users, self._numbers), self._positions)
        except NoMatch:
            return None


def _attention_from(product: Operation, trail: Trail, positions: Mapping[Operation, int]) -> Attention:
    shape = product.outputs[0].shape
    require(0 not in shape)
    unscaled = Labelled(product.outputs[0], axes.long_only(range(len(shape)), shape))
    masked, steps = scores.scaled_and_masked(trail, unscaled)
    powers, key_axis = softmax.powers_of(trail, masked)
    if softmax.is_divided_late(trail, powers):
        second_product, weights, sums = softmax.product_and_sums(trail, powers, key_axis)
        value, result = _value(second_product, weights, key_axis)
        layouts = softmax.divided(trail, result, sums)
        masked_row = None
    else:
        weights, masked_row = softmax.weights_of(trail, powers, key_axis, steps)
        value, result = _value(trail.take_sole_user(weights.value), weights, key_axis)
        layouts = []

    query, key = _query_and_key(product, key_axis)
    query, query_scales = _unscaled(trail, query)
    key, key_scales = _unscaled(trail, key)
    dtype = _exact_type(trail, query.value)
    # Code that widens all three has chosen float32 attention.
    require(dtype in (product.inputs[0].aval.dtype, value.value.aval.dtype))
    require(dtype == _exact_type(trail, key.value) == _exact_type(trail, value.value))
    require(suits_the_kernel(dtype, _sizes(key)[HEAD]))
    regroupings = trail.regroupings.in_force
    require(_sizes(value).items() <= regrouping.sizes_after(_sizes(key), regroupings).items())
    return Attention(
        operations=sorted(set(trail.passed), key=positions.__getitem__),
        dtype=dtype,
        query=query,
        key=key,
        value=value,
        product=result,
        layouts=layouts,
        regroupings=regroupings,
        key_axis=key_axis,
        steps=[*query_scales, *key_scales, *steps],
        masked_row=masked_row,
    )


def _query_and_key(product: Operation, key_axis: int) -> tuple[Labelled, Labelled]:
    """The operands of the first product. The key is the one that has the axis which the softmax is over."""
    sides = axes.sides(product)
    batch = tuple(range(len(sides[0].batch)))
    first_free = len(batch)
    query = None
    key = None
    for value, side in zip(product.inputs, sides):
        labels = range(first_free, first_free + len(side.free))
        first_free = labels.stop
        free = axes.long_only(labels, [value.shape[axis] for axis in side.free])
        labelled = side.labels(value, batch, free, (HEAD,) * len(side.contracted))
        require(labelled.labels.count(HEAD) == 1)
        if key_axis in free:
            key = labelled
        else:
            query = labelled
    if query is None or key is None:
        raise NoMatch
    return query, key


def _value(product: Operation, weights: Labelled, key_axis: int) -> tuple[Labelled, Labelled]:
    """The values that a product takes beside the weights, and its result."""
    require(product.primitive is lax.dot_general_p)
    position = product.inputs.index(weights.value)
    own = axes.sides(product)[position]
    other = axes.sides(product)[1 - position]
    batch, free, contracted = (tuple(weights.labels[axis] for axis in kind) for kind in own)
    value = product.inputs[1 - position]
    heads = axes.long_only([HEAD] * len(other.free), [value.shape[axis] for axis in other.free])
    labelled = other.labels(value, batch, heads, contracted)
    require(axes.named(contracted) == [key_axis] and axes.named(heads) == [HEAD])
    result_labels = (*batch, *heads, *free) if position else (*batch, *free, *heads)
    return labelled, Labelled(product.outputs[0], result_labels)


def _unscaled(trail: Trail, operand: Labelled) -> tuple[Labelled, list[Step]]:
    """A query or a key from before it was scaled in more than 16 bits, and that scaling."""
    maker = trail.numbers.makers.get(operand.value)
    if operand.value.aval.dtype in dtypes.HALF_FLOATS or maker is None:
        return operand, []
    if maker.primitive not in (lax.mul_p, lax.div_p):
        return operand, []
    scaled = [value for value in maker.inputs if trail.numbers.only(value) is None]
    require(len(scaled) == 1 and scaled[0].shape == operand.value.shape)
    unscaled = Labelled(scaled[0], operand.labels)
    return unscaled, [scores.step_of(trail, maker, unscaled)]


def _exact_type(trail: Trail, value: Value) -> DType:
    """The 16-bit type that a value has, or that it was widened from."""
    earlier = [move.inputs[0] for move in axes.moves_before(value, trail.numbers.makers)]
    for each in [value, *earlier]:
        dtype: DType = each.aval.dtype
        if dtype in dtypes.HALF_FLOATS:
            return dtype
        require(dtype in (np.float32, np.float64))
    raise NoMatch


def _sizes(labelled: Labelled) -> dict[int, Size]:
    return {label: size for label, size in zip(labelled.labels, labelled.value.shape) if label is not None}
