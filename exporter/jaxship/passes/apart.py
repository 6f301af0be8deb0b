"""Keeping some operations apart on the CPU, in a branch that is always taken.

XLA fuses nothing into a branch, and starts nothing in it before all its operands are ready. Its CPU compiler drops an
optimization barrier too early for either.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxship.ir import builder
from jaxship.ir.records import Operation, Region, Value


def on_the_cpu(operations: list[Operation], unknown: Value) -> Region:
    """What takes the place of the last of these operations, and computes them all.

    `unknown` holds numbers that the compiler cannot know. Its first chooses between two branches that are the same.
    On other platforms the choice is a constant, so the branch is folded away.
    """
    last = operations[-1]
    arguments, function = builder.as_function(operations, last.outputs)
    return builder.traced(functools.partial(_in_a_branch, function), [unknown, *arguments], last)


def _in_a_branch(function: Callable[..., list[Any]], unknown: jax.Array, *arrays: jax.Array) -> list[Any]:
    first = lax.slice(unknown, [0] * unknown.ndim, [1] * unknown.ndim).reshape(())
    choice = lax.platform_dependent(cpu=lambda: first >= 0, default=lambda: jnp.array(True))
    return list(lax.cond(choice, function, function, *arrays))
