"""How large a program's arrays are at given sizes."""

import functools
import math
from collections.abc import Iterable, Mapping

from jaxship.capture.trace import Trace
from jaxship.core.dims import INTEGERS, Size
from jaxship.jax_compat import Aval, Jaxpr, dimensions, jaxprs


class Footprint:
    """The arrays of one signature that follow from its inputs, inside loops and calls too."""

    def __init__(self, trace: Trace) -> None:
        self._inputs = trace.inputs
        self._arrays: set[tuple[tuple[Size, ...], int]] = set()
        self._seen: set[Jaxpr] = set()
        self._add(value.aval for value in trace.region.inputs)
        for operation in trace.region.operations:
            self._add(value.aval for value in operation.outputs if value.from_inputs or _is_symbolic(value.aval))
            self._add_inside(operation)

    def largest_bytes(self, sizes: Mapping[str, int]) -> int:
        """The size of the largest one. A compiler may never store it whole, but needs a few such at a time."""
        own_sizes = self._inputs.in_jax(sizes)
        value_of = functools.cache(lambda size: dimensions.evaluate(size, own_sizes.__getitem__, INTEGERS))
        return max((int(math.prod(map(value_of, shape))) * itemsize for shape, itemsize in self._arrays), default=0)

    def _add(self, avals: Iterable[Aval]) -> None:
        for aval in avals:
            if isinstance(aval, jaxprs.ShapedArray):
                self._arrays.add((aval.shape, int(aval.dtype.itemsize)))

    def _add_inside(self, operation: jaxprs.Application) -> None:
        for jaxpr in jaxprs.nested(operation):
            if jaxpr in self._seen:
                continue
            self._seen.add(jaxpr)
            for eqn in jaxprs.open_jaxpr(jaxpr)[0].eqns:
                self._add(variable.aval for variable in eqn.outvars if _is_symbolic(variable.aval))
                self._add_inside(eqn)


def _is_symbolic(aval: Aval) -> bool:
    return any(map(dimensions.is_symbolic, getattr(aval, "shape", ())))
