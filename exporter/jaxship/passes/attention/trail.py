"""Following attention's scores from one operation to the next, for as long as nothing else uses them."""

from collections import ChainMap
from collections.abc import MutableMapping
from typing import TypeAlias

from jaxship.core import dtypes
from jaxship.ir.records import Operation, Value
from jaxship.passes.attention.axes import Labelled, Labels
from jaxship.passes.attention.numbers import Numbers
from jaxship.passes.attention.regrouping import Regroupings

Users: TypeAlias = MutableMapping[Value, list[Operation | None]]


class NoMatch(Exception):
    """The operations turned out not to be attention that the kernel can compute."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatch


class Trail:
    """One attempt at a match, which starts at a product that may compute scores."""

    def __init__(self, product: Operation, users: Users, numbers: Numbers) -> None:
        self.users = ChainMap({}, users)
        """The operations that take each value. What this attempt changes here stays its own."""
        self.numbers = numbers
        self.passed = [product]
        """The operations that belong to the attention so far."""
        self.regroupings = Regroupings(len(product.outputs[0].shape))

    def sole_user(self, value: Value) -> Operation | None:
        users = self.users[value]
        return users[0] if len(users) == 1 else None

    def take_sole_user(self, value: Value) -> Operation:
        users = self.users[value]
        if len(users) != 1 or users[0] is None or len(users[0].outputs) != 1:
            raise NoMatch
        self.passed.append(users[0])
        return users[0]

    def past_layouts(self, current: Labelled, regroupings: Regroupings | None = None) -> Labelled:
        """The value after the casts and the changes of layout that follow it."""
        regroupings = regroupings or self.regroupings
        while len(self.users[current.value]) == 1:
            (user,) = self.users[current.value]
            labels = None if user is None else regroupings.moved(user, current)
            if labels is None:
                break
            current = whole(self.take_sole_user(current.value).outputs[0], labels)
        return current


def whole(value: Value, labels: Labels) -> Labelled:
    """A value that must be floats, as many as the scores are, and each with its own place."""
    require(len(labels) == len(value.shape) and dtypes.is_full_float(value.aval.dtype))
    require(all(label is not None or size == 1 for label, size in zip(labels, value.shape)))
    return Labelled(value, labels)
