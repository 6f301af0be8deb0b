"""Masks and biases as the kernel's one bias, and the rule for where that gives JAX's answer.

The kernel adds its bias to the scores in float32. JAX may instead replace a score, or round it away beside a large
bias, wholly or in part. So the kernel can compute two kinds of row. In a row that is *heard*, JAX keeps the score of
each key that has any weight. In another it keeps none, as when the row is wholly masked, and the kernel gets a query of
zeros. A row that lies between the two needs the plain operations.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxship.core import DType, dtypes
from jaxship.passes.attention.steps import Kind, Step, scale

# The kernel's bias must stay finite when it is added to, so a mask is no lower than this.
_LOWEST = {dtypes.BFLOAT16: -(2.0**41), np.dtype(np.float16): -(2.0**15)}
# float16's lowest bias hides a key only among scores that are no larger than this.
_LARGEST_SCORE = 16_000
# A score that is this much lower than another has no weight beside it.
_WEIGHTLESS = 30
# A bias may cost a score as many digits as it would lose in 16 bits if it were this large itself.
_USUAL_SCORE = 8
_MOST_COMBINATIONS = 64


class Bias:
    """What the steps make of scores that are all zero.

    `operands` has each step's mask or bias, or None, with the keys along the last axis. `dtype` is the kernel's, and
    `xp` is NumPy for numbers that are known at export.
    """

    def __init__(self, steps: Sequence[Step], operands: Sequence[Any], dtype: DType, xp: ModuleType = jnp) -> None:
        self._steps = steps
        self._operands = operands
        self._dtype = dtype
        self._xp = xp
        self._wide = np.float64 if any(step.dtype == np.float64 for step in steps) else np.float32

        *_, values = after_each_step = list(self._adjusted(0))
        self.largest = values.max(-1, keepdims=True)
        self._gap = self.largest - values
        # The kernel takes each gap in 16 bits, so it rounds a key far below the largest as coarsely as JAX may.
        self._keeps_the_score = self._rounding(after_each_step) <= _epsilon(dtype) * (_USUAL_SCORE + self._gap)
        self.is_heard = (self._keeps_the_score & (self._gap == 0)).any(-1, keepdims=True)

    def for_the_kernel(self) -> Any:
        """Each row's bias, shifted to end at zero, which changes no softmax and keeps it within 16 bits."""
        return self._xp.maximum(-self._gap, _LOWEST[self._dtype]).astype(self._dtype)

    def agrees(self, largest_product: Any) -> Any:
        """Whether the kernel gives JAX's weights in every row, if no product of a query and a key is larger in size.

        No step turns a higher score into a lower one. So a score is lost if the two extremes give the same.
        """
        *_, lowest = self._adjusted(-largest_product)
        *_, highest = self._adjusted(largest_product)
        largest_score = largest_product * scale(self._steps)
        has_no_weight = self.largest - highest > 2 * largest_score + _WEIGHTLESS
        is_treated_alike = self._xp.where(self.is_heard, self._keeps_the_score, lowest == highest)
        return (has_no_weight | is_treated_alike).all() & (largest_score <= _LARGEST_SCORE)

    def _adjusted(self, product: Any) -> Iterator[Any]:
        """What a product of a query and a key has become after each step, rounded as the step rounds."""
        xp = self._xp
        score = xp.asarray(product)
        for step, operand in zip(self._steps, self._operands):
            score = score.astype(step.dtype)
            number = xp.asarray(step.number, step.dtype)
            if step.kind is Kind.SCALE:
                score = score * number
            elif step.kind is Kind.BIAS:
                score = score + number * operand
            elif step.kind is Kind.AT_LEAST:
                score = xp.maximum(score, number)
            elif step.kind is Kind.AT_MOST:
                score = xp.minimum(score, number)
            elif step.is_mask:
                score = self._masked(step, operand, score, number)
            yield score.astype(self._wide)

    def _rounding(self, after_each_step: Sequence[Any]) -> Any:
        """How much of each key's score the bias may round away. It is infinite where a mask replaces the score."""
        rounding = self._xp.zeros((), self._wide)
        for step, operand, values in zip(self._steps, self._operands, after_each_step):
            if step.is_mask:
                rounding = self._masked(step, operand, rounding, math.inf)
                continue
            if step.kind is Kind.SCALE:
                rounding = rounding * step.number
            rounding = self._xp.maximum(rounding, abs(values) * _epsilon(step.dtype))
        return rounding

    def _masked(self, step: Step, mask: Any, kept: Any, fill: Any) -> Any:
        if step.kind is Kind.KEEP:
            return self._xp.where(mask, kept, fill)
        return self._xp.where(mask, fill, kept)


def always_agrees(steps: Sequence[Step], dtype: DType) -> bool:
    """Whether the kernel gives JAX's weights for any masks and biases that the program can make.

    That is known if each of them takes one of a few numbers. The rule judges each key beside the highest in its row, so
    what holds for every row of two keys holds for longer ones.
    """
    choices = []
    for step in steps:
        numbers = {0.0} if step.operand is None else step.operand.numbers
        if numbers is None:
            return False
        choices.append(numbers)
    if math.prod(map(len, choices)) > _MOST_COMBINATIONS:
        return False

    keys = list(itertools.product(*choices))
    rows = np.array(list(itertools.product(keys, repeat=2)))
    operands = [rows[:, :, index].astype(bool if step.is_mask else step.dtype) for index, step in enumerate(steps)]
    largest_product = min(math.floor(_LARGEST_SCORE / scale(steps)), float(jnp.finfo(steps[0].dtype).max))
    with np.errstate(all="ignore"):
        return bool(Bias(steps, operands, dtype, np).agrees(float(largest_product)))


def _epsilon(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps)
