"""The steps that scale and mask attention's scores, between the first product and the softmax."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxship.core import DType
from jaxship.passes.attention.operands import Expression
from jaxship.passes.attention.regrouping import Regrouping


class Kind(enum.Enum):
    """What a step does to the scores."""

    CAST = enum.auto()
    SCALE = enum.auto()
    """Multiplies them by its number, which is positive."""
    BIAS = enum.auto()
    """Adds its operand times its number, which is 1 or -1."""
    KEEP = enum.auto()
    """Keeps them where its operand is true, and puts its number elsewhere."""
    DROP = enum.auto()
    """Puts its number where its operand is true."""
    AT_LEAST = enum.auto()
    """Raises them to its number, which lies far below any score."""
    AT_MOST = enum.auto()
    """Lowers them to its number, which lies far above any."""


class Step(NamedTuple):
    """One operation on the scores."""

    kind: Kind
    dtype: DType
    """The type of its result."""
    number: float = 1.0
    operand: Expression | None = None
    regroupings: Sequence[Regrouping] = ()
    """Those in force where the operand meets the scores."""

    @property
    def is_mask(self) -> bool:
        return self.kind in (Kind.KEEP, Kind.DROP)

    @property
    def is_clip(self) -> bool:
        return self.kind in (Kind.AT_LEAST, Kind.AT_MOST)


def scale(steps: Sequence[Step]) -> float:
    """What the steps multiply the scores by, in all."""
    return math.prod(step.number for step in steps if step.kind is Kind.SCALE)
