"""Which sizes in a program depend on given symbolic dimensions."""

from collections.abc import Sequence, Set

from jaxship.ir.records import Operation, Value
from jaxship.jax_compat import axes, dimensions, jaxprs


class Dependence:
    """Tells what depends on any of the named dimensions."""

    def __init__(self, names: Set[str]) -> None:
        self._names = names

    def mentions(self, value: object) -> bool:
        """Whether a size depends on them, or anything in a shape, a parameter or a jaxpr."""
        if isinstance(value, int):
            return False
        if isinstance(value, tuple | list):
            return any(map(self.mentions, value))
        if jaxprs.is_jaxpr(value):
            body, _ = jaxprs.open_jaxpr(value)
            return any(self.mentions(list(eqn.params.values())) for eqn in body.eqns)
        return not self._names.isdisjoint(dimensions.variables(value))

    def axes(self, value: Value) -> list[int]:
        """The axes of a value whose sizes depend on them."""
        return [axis for axis, size in enumerate(value.shape) if self.mentions(size)]

    def moved_axes(self, value: Value, new_axes: Sequence[int | None], result: Value) -> dict[int, int] | None:
        """Where each dependent axis of `value` lies in `result`. None if one is dropped, or changes its size."""
        moved = {}
        for axis in self.axes(value):
            new_axis = new_axes[axis]
            if new_axis is None or new_axis >= len(result.shape) or result.shape[new_axis] != value.shape[axis]:
                return None
            moved[axis] = new_axis
        return moved

    def in_shapes(self, operation: Operation) -> bool:
        """Whether the shape of an operand or a result depends on them."""
        return any(self.mentions(value.shape) for value in (*operation.inputs, *operation.outputs))

    def in_settings(self, operation: Operation) -> bool:
        """Whether a parameter depends on them, other than one that only states a shape."""
        return self.mentions([value for key, value in operation.params.items() if key not in axes.SHAPE_PARAMS])
