"""Flax keeps a partitioned or NNX weight in a box, which a checkpoint spells as {"value": array}."""

from collections.abc import Callable
from typing import TypeVar

from jaxship.capture import trees
from jaxship.core import JaxshipError, UsageError
from jaxship.core.notices import Notify
from jaxship.core.sources import Source

T = TypeVar("T")


def is_box(node: object) -> bool:
    return isinstance(node, dict) and list(node) == ["value"] and isinstance(node["value"], Source)


def opened_if_needed(attempt: Callable[[object], T], params: object, notify: Notify) -> T:
    """`attempt` on the file's own structure, or, if that fails and it has boxes, on the arrays inside them."""
    try:
        return attempt(params)
    except JaxshipError as error:
        leaves, rebuild = trees.flatten(params, is_box)
        boxed = [trees.join(path) for path, leaf in leaves if is_box(leaf)]
        if not boxed or isinstance(error, UsageError):
            raise
        try:
            result = attempt(rebuild([leaf["value"] if is_box(leaf) else leaf for _, leaf in leaves]))
        except JaxshipError as second:
            error.detail += f"\n  the file holds {boxed[0]!r} as {{'value': array}}"
            error.detail += f", and without such boxes: {second.detail or second.message}"
            raise error from error.__cause__
    notify(f"weights such as {boxed[0]!r} were saved in Flax's boxes, so the function gets the arrays inside them")
    return result
