"""Attention that has been found, as cuDNN's kernel on CUDA and as the operations that it was everywhere else."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxship.capture.attention import kernel_p
from jaxship.ir import builder
from jaxship.ir.records import Region, Value
from jaxship.passes.attention import axes, bias, regrouping
from jaxship.passes.attention.axes import HEAD, Labelled, Labels
from jaxship.passes.attention.matching import Attention
from jaxship.passes.attention.steps import Kind, Step, scale

# Rounding may take a product a little past the bound that its operands' norms give.
_MARGIN = 1.02


class _Roles(NamedTuple):
    """The labels of the axes that make up each of the kernel's."""

    batch: list[int]
    heads: list[int]
    """Those of the keys and values."""
    groups: list[int]
    """What tells apart the queries' heads that share a key."""
    queries: list[int]


def on_cuda(found: Attention) -> Region:
    """The operations that take the place of its last one."""
    of_plain, plain = builder.as_function(found.operations, [found.result])
    needed = [*of_plain, found.query.value, found.key.value, found.value.value]
    for step in found.steps:
        if step.operand is not None:
            needed += [leaf.value for leaf in step.operand.leaves]
    arguments = list(dict.fromkeys(needed))

    def portable(*arrays: jax.Array) -> list[Any]:
        return plain(*arrays[: len(of_plain)])

    def kernel(*arrays: jax.Array) -> list[Any]:
        call = _Kernel(found, dict(zip(arguments, arrays)))
        if call.always_agrees():
            return [call.result()]
        return list(lax.cond(call.agrees(), lambda: [call.result()], lambda: portable(*arrays)))

    def either(*arrays: jax.Array) -> list[Any]:
        return list(lax.platform_dependent(*arrays, cuda=kernel, default=portable))

    return builder.traced(either, arguments, found.operations[-1])


class _Kernel:
    """One attention, in the kernel's layout."""

    def __init__(self, found: Attention, arrays: Mapping[Value, jax.Array]) -> None:
        self._found = found
        self._arrays = arrays
        self._query, self._query_labels = self._regrouped(found.query)
        self._key, self._key_labels = self._regrouped(found.key)
        self._sizes: dict[Any, Any] = dict(zip(self._query_labels, self._query.shape))
        self._sizes.update(zip(self._key_labels, self._key.shape))
        self._roles = self._choose_roles()
        batch, heads, groups, queries = self._roles
        self._of_scores = [batch, heads + groups, queries, [found.key_axis]]
        self._key = self._without_hidden_keys()
        self._bias = None
        if any(step.operand is not None for step in found.steps):
            operands = [None if step.operand is None else self._operand(step) for step in found.steps]
            self._bias = bias.Bias(found.steps, operands, self._query.dtype)

    def _regrouped(self, operand: Labelled) -> tuple[jax.Array, Labels]:
        """An operand of the first product, with its axes merged and split as the scores' are by the second."""
        array = self._arrays[operand.value].astype(self._found.dtype)
        return regrouping.regrouped(array, operand.labels, (), self._found.regroupings)

    def _choose_roles(self) -> _Roles:
        """Any choice gives the same answer. The kernel is fastest with the longest axis as the queries."""
        found = self._found
        own = [label for label in axes.named(self._query_labels) if label != HEAD]
        shared = sorted(label for label in axes.named(self._key_labels) if label not in (HEAD, found.key_axis))
        free = [label for label in own if label not in shared]

        def length(label: int) -> tuple[bool, float]:
            size = self._sizes[label]
            return size == self._sizes[found.key_axis], size if isinstance(size, int) else math.inf

        # Padding cannot lie among the heads that share a key, so every axis that may be padded goes with the queries.
        longest = sorted(free, key=length)[-1:]
        queries = [label for label in free if label in longest or not isinstance(self._sizes[label], int)]
        heads = [label for label in shared[-1:] if isinstance(self._sizes[label], int)]
        batch = [label for label in shared if label not in heads]
        return _Roles(batch, heads, [label for label in free if label not in queries], queries)

    def always_agrees(self) -> bool:
        """Whether the kernel gives JAX's answer to every request."""
        return self._bias is None or bias.always_agrees(self._found.steps, self._query.dtype)

    def agrees(self) -> jax.Array:
        """Whether it does to this one. No product of a query and a key is larger than that of their norms."""
        assert self._bias is not None
        norms = _largest_norm(self._query, self._query_labels) * _largest_norm(self._key, self._key_labels)
        answer: jax.Array = self._bias.agrees(norms * _MARGIN)
        return answer

    def result(self) -> jax.Array:
        found = self._found
        batch, heads, groups, queries = self._roles
        of_queries = [batch, queries, heads + groups, [HEAD]]
        of_keys = [batch, [found.key_axis], heads, [HEAD]]
        result = self._attended(
            self._laid_out(self._query, self._query_labels, of_queries),
            self._laid_out(self._key, self._key_labels, of_keys),
            self._laid_out(self._arrays[found.value.value].astype(found.dtype), found.value.labels, of_keys),
        )
        order = _flat(of_queries)
        separate = result.reshape([self._sizes[label] for label in order])
        ordered = axes.arranged(separate, tuple(order), axes.named(found.product.labels))
        result = ordered.reshape(found.product.value.shape).astype(found.product.value.aval.dtype)
        for operation in found.layouts:
            (result,) = operation.apply([result])
        return result

    def _attended(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """Bind the kernel. A row that is not heard gets a query of zeros, or of NaN if JAX's softmax is NaN there."""
        found = self._found
        options = {"scale": float(scale(found.steps)), "causal": False, "window": 0}
        result: jax.Array
        if self._bias is None:
            result = kernel_p.bind(query, key, value, **options, biased=False)
            return result
        shifted = self._merged(self._bias.for_the_kernel(), self._of_scores)
        whole = jnp.broadcast_to(shifted, (*shifted.shape[:2], query.shape[1], key.shape[1]))
        is_heard = self._by_query(self._bias.is_heard)
        stand_in = jnp.where(self._by_query(jnp.isfinite(self._bias.largest)), 0, jnp.nan).astype(query.dtype)
        result = kernel_p.bind(jnp.where(is_heard, query, stand_in), key, value, whole, **options, biased=True)
        if found.masked_row is None:
            return result
        return jnp.where(is_heard, result, found.masked_row)

    def _by_query(self, of_rows: jax.Array) -> jax.Array:
        """What there is one of for each row of the scores, in the layout of the kernel's queries."""
        return self._merged(of_rows, self._of_scores).swapaxes(1, 2)

    def _without_hidden_keys(self) -> jax.Array:
        """The keys, with zeros for those that a mask hides from every query. A bias would not hide a NaN in them."""
        order = _flat(self._of_scores)
        of_queries = [axis for axis, label in enumerate(order) if label not in self._key_labels]
        own = axes.named(self._key_labels)
        key = axes.arranged(self._key, self._key_labels, own)
        for step in self._found.steps:
            if not step.is_mask:
                continue
            mask = self._operand(step)
            visible = mask if step.kind is Kind.KEEP else ~mask
            is_seen = visible.any(of_queries, keepdims=True)
            key = jnp.where(axes.arranged(is_seen, axes.long_only(order, is_seen.shape), own), key, 0)
        return key.reshape(self._key.shape)

    def _operand(self, step: Step) -> jax.Array:
        """A step's mask or bias, with an axis for each label of the scores, of size 1 where it does not vary."""
        assert step.operand is not None
        own = sorted({label for leaf in step.operand.leaves for label in axes.named(leaf.labels)})
        array = step.operand.compute(self._arrays, own)
        array, labels = regrouping.regrouped(array, tuple(own), step.regroupings, self._found.regroupings)
        return axes.arranged(array, labels, _flat(self._of_scores))

    def _laid_out(self, array: jax.Array, labels: Labels, layout: Sequence[Sequence[int]]) -> jax.Array:
        """A query, a key or a value, repeated along any axis of the layout that it lacks."""
        order = _flat(layout)
        whole = jnp.broadcast_to(axes.arranged(array, labels, order), [self._sizes[label] for label in order])
        return self._merged(whole, layout)

    def _merged(self, array: jax.Array, layout: Sequence[Sequence[int]]) -> jax.Array:
        """The array with each group of labels as one axis, which has size 1 if the array does not vary along it."""
        sizes = dict(zip(_flat(layout), array.shape))
        for labels in layout:
            if any(sizes[label] != 1 for label in labels):
                sizes.update({label: self._sizes[label] for label in labels})
        shape = [math.prod(sizes[label] for label in labels) for labels in layout]
        return jnp.broadcast_to(array, list(sizes.values())).reshape(shape)


def _largest_norm(array: jax.Array, labels: Labels) -> jax.Array:
    squares = jnp.square(array.astype(jnp.float32))
    return jnp.sqrt(squares.sum(labels.index(HEAD)).max())


def _flat(layout: Sequence[Sequence[int]]) -> list[int]:
    return [label for labels in layout for label in labels]
