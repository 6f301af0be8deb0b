"""Following axes through reshapes that merge or split them, as code for grouped heads does around its softmax."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation
from jaxship.passes.attention import axes
from jaxship.passes.attention.axes import Labelled, Labels


class Run(NamedTuple):
    """Axes that lie next to each other."""

    labels: tuple[int, ...]
    sizes: tuple[Size, ...]


class Regrouping(NamedTuple):
    """Some axes, and those that a reshape has made of them."""

    before: Run
    after: Run


class Regroupings:
    """The regroupings that the scores have been through. One that a later reshape undoes is forgotten."""

    def __init__(self, first_free_label: int) -> None:
        self._first_free_label = first_free_label
        self.in_force: tuple[Regrouping, ...] = ()

    def fork(self) -> Regroupings:
        """A copy. Two forks that follow the same reshapes give the same labels."""
        return copy.copy(self)

    def moved(self, operation: Operation, scores: Labelled) -> Labels | None:
        """The labels of an operation's result, if it only moves the elements of the scores."""
        if operation.primitive is lax.reshape_p and operation.params["dimensions"] is None:
            return self._reshape(scores, operation.outputs[0].shape)
        return axes.moved(operation, scores.labels)

    def _reshape(self, scores: Labelled, shape: Sequence[Size]) -> Labels:
        """Follow a reshape of the scores, which have elements. Returns the labels of its result."""
        whole = Run(tuple(axes.named(scores.labels)), _long(scores.value.shape))
        labels: list[int] = []
        for run, sizes in _runs(whole, _long(shape)):
            labels += self._labels_after(run, sizes)
        remaining = iter(labels)
        return tuple(None if size == 1 else next(remaining) for size in shape)

    def _labels_after(self, run: Run, sizes: tuple[Size, ...]) -> tuple[int, ...]:
        if run.sizes == sizes:
            return run.labels
        for earlier in self.in_force:
            if earlier.after == run and earlier.before.sizes == sizes:
                self.in_force = tuple(each for each in self.in_force if each is not earlier)
                return earlier.before.labels
        labels = range(self._first_free_label, self._first_free_label + len(sizes))
        self._first_free_label = labels.stop
        after = Run(tuple(labels), sizes)
        self.in_force += (Regrouping(run, after),)
        return after.labels


def _long(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(size for size in shape if size != 1)


def _runs(whole: Run, sizes: tuple[Size, ...]) -> Iterator[tuple[Run, tuple[Size, ...]]]:
    """Cut a reshape into its shortest runs of axes, each with the sizes that it is given."""
    for count, new_count in itertools.product(range(1, len(whole.sizes)), range(1, len(sizes))):
        if math.prod(whole.sizes[:count]) == math.prod(sizes[:new_count]):
            yield Run(whole.labels[:count], whole.sizes[:count]), sizes[:new_count]
            yield from _runs(Run(whole.labels[count:], whole.sizes[count:]), sizes[new_count:])
            return
    yield whole, sizes


def sizes_after(sizes: dict[int, Size], regroupings: Sequence[Regrouping]) -> dict[int, Size]:
    """The sizes by label that `regrouped` would give an array, from those that it has before any regrouping."""
    for before, after in regroupings:
        if not sizes.keys().isdisjoint(before.labels):
            others = {label: size for label, size in sizes.items() if label not in before.labels}
            sizes = others | dict(zip(after.labels, after.sizes))
    return sizes


def regrouped(
    array: jax.Array, labels: Labels, given: Sequence[Regrouping], wanted: Sequence[Regrouping]
) -> tuple[jax.Array, Labels]:
    """An array that meets the scores under the `given` regroupings, as it would meet them under those `wanted`."""
    undone = [Regrouping(each.after, each.before) for each in reversed(given) if each not in wanted]
    done = [each for each in wanted if each not in given]
    for before, after in undone + done:
        if set(labels).isdisjoint(before.labels):
            continue
        others = [label for label in axes.named(labels) if label not in before.labels]
        array = axes.arranged(array, labels, [*others, *before.labels])
        leading = array.shape[: len(others)]
        array = jnp.broadcast_to(array, (*leading, *before.sizes)).reshape(*leading, *after.sizes)
        labels = (*others, *after.labels)
    return array, labels
