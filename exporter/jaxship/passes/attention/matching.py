"""Finding attention: a product, steps that scale and mask its scores, a softmax, and a product with the values.

Nothing else may use what lies between the two products, since the kernel keeps none of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.capture.attention import suits_the_kernel
from jaxship.core import DType, dtypes
from jaxship.core.dims import Size
from jaxship.ir.records import Operation, Region, Value
from jaxship.passes.attention import axes, operands, regrouping
from jaxship.passes.attention.axes import HEAD, Labelled, Labels
from jaxship.passes.attention.numbers import Numbers
from jaxship.passes.attention.regrouping import Regrouping, Regroupings
from jaxship.passes.attention.steps import Kind, Step, scale

# A higher fill is no mask: its key keeps some weight, which the kernel cannot give it.
_HIGHEST_FILL = -1000
# A clip this far out reaches only what a mask has put there, and no score.
_LEAST_LIMIT = 1e7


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


class _NoMatch(Exception):
    """The operations turned out not to be attention that the kernel can compute."""


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


class Matcher:
    """Looks for attention in one region, whose calls have been inlined."""

    def __init__(self, region: Region, numbers: Numbers) -> None:
        self._users = region.users()
        self._makers = numbers.makers
        self._numbers = numbers
        self._positions = {operation: position for position, operation in enumerate(region.operations)}
        self._passed: list[Operation] = []
        self._zeroings: list[tuple[Operation, Labelled]] = []
        """The operations that mask the terms of the softmax's sum, each with those terms."""
        self._regroupings = Regroupings(0)

    def attention_from(self, product: Operation) -> Attention | None:
        """The attention whose scores this product computes, if there is one."""
        self._passed = [product]
        self._zeroings = []
        self._regroupings = Regroupings(len(product.outputs[0].shape))
        try:
            return self._attention_from(product)
        except _NoMatch:
            return None

    def _attention_from(self, product: Operation) -> Attention:
        shape = product.outputs[0].shape
        _require(0 not in shape)
        scores = Labelled(product.outputs[0], axes.long_only(range(len(shape)), shape))
        scores, steps = self._scaled_and_masked(scores)
        _require(all(step.number <= _HIGHEST_FILL for step in steps if step.is_mask))
        _require(_clips_no_score(steps))
        shifted, key_axis = self._normalized(scores, "reduce_max", "sub")
        shifted = self._past_layouts(shifted)
        if len(self._users[shifted.value]) == 2:  # Careful code subtracts the maximum before a softmax that does too.
            shifted, second_axis = self._normalized(shifted, "reduce_max", "sub")
            _require(second_axis == key_axis)
            shifted = self._past_layouts(shifted)
        exponential = self._take_sole_user(shifted.value)
        _require(exponential.primitive is lax.exp_p)
        powers = self._past_layouts(Labelled(exponential.outputs[0], shifted.labels))
        is_divided_late = any(self._reaches_a_product(user) for user in self._users[powers.value])
        masked_row = None
        if is_divided_late:
            last, weights, sums = self._product_and_sums(powers, key_axis)
        else:
            weights, masked_row = self._weights(powers, key_axis, steps)
            last = self._take_sole_user(weights.value)
        value, result = self._value(last, weights, key_axis)
        layouts = self._divided(result, sums) if is_divided_late else []

        query, key = _query_and_key(product, key_axis)
        query, query_scales = self._unscaled(query)
        key, key_scales = self._unscaled(key)
        dtype = self._exact_type(query.value)
        # Code that widens all three has chosen float32 attention.
        _require(dtype in (product.inputs[0].aval.dtype, value.value.aval.dtype))
        _require(dtype == self._exact_type(key.value) == self._exact_type(value.value))
        _require(suits_the_kernel(dtype, _sizes(key)[HEAD]))
        regroupings = self._regroupings.in_force
        _require(_sizes(value).items() <= regrouping.sizes_after(_sizes(key), regroupings).items())
        return Attention(
            operations=sorted(set(self._passed), key=self._positions.__getitem__),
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

    def _weights(self, powers: Labelled, key_axis: int, steps: Sequence[Step]) -> tuple[Labelled, float | None]:
        """The weights as the second product takes them, and what a wholly masked row gets if they are masked again."""
        weights, summed_axis = self._normalized(powers, "reduce_sum", "div")
        _require(summed_axis == key_axis)
        weights = self._past_layouts(weights)
        if self._reaches_a_product(self._sole_user(weights.value)):
            _require(not self._zeroings)
            return weights, None
        last = self._take_sole_user(weights.value)
        for zeroing, zeroed in [*self._zeroings, (last, weights)]:
            self._require_the_same_mask(zeroing, zeroed, steps)
        return self._past_layouts(Labelled(last.outputs[0], weights.labels)), self._masked_row(last, steps)

    def _reaches_a_product(self, operation: Operation | None) -> bool:
        """Whether it is a product, or a cast or a change of layout whose result only a product takes."""
        if operation is not None and operation.primitive.name in axes.IDENTITIES | axes.MOVES:
            return self._reaches_a_product(self._sole_user(operation.outputs[0]))
        return operation is not None and operation.primitive is lax.dot_general_p

    def _product_and_sums(self, powers: Labelled, key_axis: int) -> tuple[Operation, Labelled, Labelled]:
        """The second product, what it takes, and the softmax's sums, where the powers go to both undivided."""
        _require(len(self._users[powers.value]) == 2)
        taken = {}
        for user in self._users[powers.value]:
            operand = powers
            while user is not None and (labels := axes.moved(user, operand.labels)) is not None:
                self._passed.append(user)
                operand = _whole(user.outputs[0], labels)
                user = self._sole_user(operand.value)
            if user is None:
                raise _NoMatch
            taken[user.primitive] = (user, operand)
        _require(taken.keys() == {lax.dot_general_p, lax.reduce_sum_p})
        product, weights = taken[lax.dot_general_p]
        summing, terms = taken[lax.reduce_sum_p]
        summed = summing.params["axes"]
        _require(axes.named([terms.labels[axis] for axis in summed]) == [key_axis])
        self._passed += [summing, product]
        kept = tuple(label for axis, label in enumerate(terms.labels) if axis not in summed)
        return product, weights, Labelled(summing.outputs[0], kept)

    def _divided(self, product: Labelled, sums: Labelled) -> list[Operation]:
        """Match the division of each row of the second product by its own sum. Returns the product's way there."""
        first = len(self._passed)
        of_product = self._regroupings.fork()
        dividend = self._past_layouts(product, of_product)
        layouts = self._passed[first:]
        of_sums = self._regroupings.fork()
        divisor = self._past_layouts(sums, of_sums)
        division = self._take_sole_user(divisor.value)
        _require(division.primitive is lax.div_p and division is self._sole_user(dividend.value))
        _require(division.inputs[0] is dividend.value and of_product.in_force == of_sums.in_force)
        _require(divisor.labels == tuple(None if label == HEAD else label for label in dividend.labels))
        return layouts

    def _unscaled(self, operand: Labelled) -> tuple[Labelled, list[Step]]:
        """A query or a key from before it was scaled in more than 16 bits, and that scaling."""
        maker = self._makers.get(operand.value)
        if operand.value.aval.dtype in dtypes.HALF_FLOATS or maker is None:
            return operand, []
        if maker.primitive not in (lax.mul_p, lax.div_p):
            return operand, []
        scaled = [value for value in maker.inputs if self._numbers.only(value) is None]
        _require(len(scaled) == 1 and scaled[0].shape == operand.value.shape)
        unscaled = Labelled(scaled[0], operand.labels)
        return unscaled, [self._step(maker, unscaled)]

    def _exact_type(self, value: Value) -> DType:
        """The 16-bit type that a value has, or that it was widened from."""
        earlier = [move.inputs[0] for move in axes.moves_before(value, self._makers)]
        for each in [value, *earlier]:
            dtype: DType = each.aval.dtype
            if dtype in dtypes.HALF_FLOATS:
                return dtype
            _require(dtype in (np.float32, np.float64))
        raise _NoMatch

    def _sole_user(self, value: Value) -> Operation | None:
        users = self._users[value]
        return users[0] if len(users) == 1 else None

    def _take_sole_user(self, value: Value) -> Operation:
        users = self._users[value]
        if len(users) != 1 or users[0] is None or len(users[0].outputs) != 1:
            raise _NoMatch
        self._passed.append(users[0])
        return users[0]

    def _past_layouts(self, current: Labelled, regroupings: Regroupings | None = None) -> Labelled:
        """The value after the casts and the changes of layout that follow it."""
        regroupings = regroupings or self._regroupings
        while len(self._users[current.value]) == 1:
            (user,) = self._users[current.value]
            labels = None if user is None else regroupings.moved(user, current)
            if labels is None:
                break
            current = _whole(self._take_sole_user(current.value).outputs[0], labels)
        return current

    def _scaled_and_masked(self, scores: Labelled) -> tuple[Labelled, list[Step]]:
        """The scores as the softmax takes them, which is twice, and the steps on the way there."""
        steps = []
        while len(self._users[scores.value]) == 1:
            user = self._take_sole_user(scores.value)
            labels = self._regroupings.moved(user, scores)
            if labels is None:
                steps.append(self._step(user, scores))
            elif user.primitive is lax.convert_element_type_p:
                steps.append(Step(Kind.CAST, user.outputs[0].aval.dtype))
            scores = _whole(user.outputs[0], scores.labels if labels is None else labels)
        users = [user for user in self._users[scores.value] if user and user.primitive is lax.select_n_p]
        if len(users) != 2 or len(self._users[scores.value]) != 2:
            return scores, steps

        # `jax.nn.softmax(where=...)` masks the scores once for their maximum, and again for the difference.
        first, second = (self._step(user, scores) for user in users)
        _require(_have_one_mask(first, second) and first.number == second.number)
        self._passed += users
        masked = users[1].outputs[0]
        self._users[masked] = [self._take_sole_user(user.outputs[0]) for user in users]
        return _whole(masked, scores.labels), [*steps, first]

    def _step(self, operation: Operation, scores: Labelled) -> Step:
        name = operation.primitive.name
        dtype = operation.outputs[0].aval.dtype
        _require(operation.inputs.count(scores.value) == 1)
        position = operation.inputs.index(scores.value)
        others = [value for value in operation.inputs if value is not scores.value]
        if name == "mul" or (name == "div" and position == 0):
            factor = self._number(others[0])
            _require(0 < factor < math.inf)
            return Step(Kind.SCALE, dtype, factor if name == "mul" else 1 / factor)
        if name == "add" or (name == "sub" and position == 0):
            bias = operands.expression(others[0], scores.labels, self._numbers)
            return Step(Kind.BIAS, dtype, 1.0 if name == "add" else -1.0, bias, self._regroupings.in_force)
        if name in ("max", "min"):
            return Step(Kind.AT_LEAST if name == "max" else Kind.AT_MOST, dtype, self._number(others[0]))
        _require(name == "select_n" and len(others) == 2 and others[0].aval.dtype == np.bool_)
        mask = operands.expression(others[0], scores.labels, self._numbers)
        kind = Kind.KEEP if position == 2 else Kind.DROP
        return Step(kind, dtype, self._number(others[1]), mask, self._regroupings.in_force)

    def _number(self, value: Value) -> float:
        found = self._numbers.only(value)
        if found is None:
            raise _NoMatch
        return found

    def _normalized(self, current: Labelled, reduction: str, combination: str) -> tuple[Labelled, int]:
        """Match `combination(x, reduction(x))`. Returns its result, and the label of the axis that is reduced."""
        users = [user for user in self._users[current.value] if user is not None]
        _require(len(users) == len(self._users[current.value]) == 2)
        operation, combining = users
        self._passed += users
        combined = current
        if combining.primitive is lax.transpose_p:  # `vmap` brings its axis to the front of both operands.
            combined = _whole(combining.outputs[0], axes.moved(combining, current.labels) or ())
            combining = self._take_sole_user(combined.value)
        _require(combining.primitive.name == combination and combining.inputs[0] is combined.value)
        terms = current
        while reduction == "reduce_sum" and operation.primitive in (lax.convert_element_type_p, lax.select_n_p):
            if operation.primitive is lax.select_n_p:
                self._zeroings.append((operation, terms))
            terms = _whole(operation.outputs[0], current.labels)
            operation = self._take_sole_user(terms.value)
        _require(operation.primitive.name == reduction)
        reduced = axes.named([current.labels[axis] for axis in operation.params["axes"]])
        _require(len(reduced) == 1)

        value = operation.outputs[0]
        labels = tuple(label for axis, label in enumerate(current.labels) if axis not in operation.params["axes"])
        while value is not combining.inputs[1]:
            operation = self._take_sole_user(value)
            after = labels if self._is_maximum_with_nothing(operation) else axes.moved(operation, labels)
            if after is None or not dtypes.is_float(operation.outputs[0].aval.dtype):
                raise _NoMatch
            value = operation.outputs[0]
            labels = after
        wanted = tuple(None if label in reduced else label for label in combined.labels)
        _require(len(self._users[value]) == 1 and (labels == wanted or not (labels or axes.named(wanted))))
        return _whole(combining.outputs[0], combined.labels), reduced[0]

    def _is_maximum_with_nothing(self, operation: Operation) -> bool:
        """Whether it is the maximum with minus infinity, from which `jax.nn.softmax` starts."""
        if operation.primitive is not lax.max_p:
            return False
        return any(self._numbers.only(value) == -math.inf for value in operation.inputs)

    def _masked_row(self, zeroing: Operation, steps: Sequence[Step]) -> float:
        """What is left in a wholly masked row. A select hides the NaN of its softmax, and a product does not."""
        if zeroing.primitive is not lax.mul_p:
            return 0.0
        is_undefined = self._zeroings or _fill(steps) == -math.inf
        return math.nan if is_undefined else 0.0

    def _require_the_same_mask(self, operation: Operation, weights: Labelled, steps: Sequence[Step]) -> None:
        """Match the zeroing of just those weights whose scores were masked, which matters only in a masked row."""
        _whole(operation.outputs[0], weights.labels)
        masks = [step for step in steps if step.operand is not None]
        _require(len(masks) == 1 and masks[0].is_mask and not any(step.is_clip for step in steps))
        if operation.primitive is lax.mul_p:
            (factor,) = [value for value in operation.inputs if value is not weights.value]
            cast = operands.expression(factor, weights.labels, self._numbers)
            _require(cast.operation is not None and cast.operation.primitive is lax.convert_element_type_p)
            again = Step(Kind.KEEP, factor.aval.dtype, 0.0, cast.operands[0])
        else:
            again = self._step(operation, weights)
        _require(_have_one_mask(again, masks[0]) and again.number == 0)

    def _value(self, product: Operation, weights: Labelled, key_axis: int) -> tuple[Labelled, Labelled]:
        """The values that a product takes beside the weights, and its result."""
        _require(product.primitive is lax.dot_general_p)
        position = product.inputs.index(weights.value)
        own = axes.sides(product)[position]
        other = axes.sides(product)[1 - position]
        batch, free, contracted = (tuple(weights.labels[axis] for axis in kind) for kind in own)
        value = product.inputs[1 - position]
        heads = axes.long_only([HEAD] * len(other.free), [value.shape[axis] for axis in other.free])
        labelled = other.labels(value, batch, heads, contracted)
        _require(axes.named(contracted) == [key_axis] and axes.named(heads) == [HEAD])
        result_labels = (*batch, *heads, *free) if position else (*batch, *free, *heads)
        return labelled, Labelled(product.outputs[0], result_labels)


def _clips_no_score(steps: Sequence[Step]) -> bool:
    """Whether each clip lies far beyond the scores, as they are scaled in the end."""
    for position, step in enumerate(steps):
        if step.is_clip:
            reach = step.number if step.kind is Kind.AT_MOST else -step.number
            if not reach * scale(steps[position:]) >= _LEAST_LIMIT:
                return False
    return True


def _have_one_mask(first: Step, second: Step) -> bool:
    """Whether two steps put their numbers in the same places."""
    if first.operand is None or second.operand is None:
        return False
    return first.kind is second.kind and first.operand.key == second.operand.key


def _whole(value: Value, labels: Labels) -> Labelled:
    """A value that must be floats, as many as the scores are, and each with its own place."""
    _require(len(labels) == len(value.shape) and jnp.issubdtype(value.aval.dtype, np.floating))
    _require(value.aval.dtype.itemsize > 1)
    _require(all(label is not None or size == 1 for label, size in zip(labels, value.shape)))
    return Labelled(value, labels)


def _sizes(labelled: Labelled) -> dict[int, Size]:
    return {label: size for label, size in zip(labelled.labels, labelled.value.shape) if label is not None}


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
        _require(labelled.labels.count(HEAD) == 1)
        if key_axis in free:
            key = labelled
        else:
            query = labelled
    if query is None or key is None:
        raise _NoMatch
    return query, key


def _fill(steps: Sequence[Step]) -> float:
    """What a masked score has become after steps that hold one mask and no bias."""
    fill = 0.0
    for step in steps:
        if step.kind is Kind.SCALE:
            fill *= step.number
        elif step.kind is not Kind.CAST:
            fill = step.number
        with np.errstate(over="ignore"):
            fill = float(np.asarray(fill).astype(step.dtype))
    return fill
