"""JAX's answer to a request whose rows differ in size: each row alone, with no padding at all."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxship.core import Array, samples
from jaxship.core.names import row_sizes
from jaxship.lower.compiled import Entry


def row_by_row(
    answer: Callable[[Mapping[str, Array]], dict[str, Array]], entry: Entry, inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """The answers to the rows of a request, stacked, with zeros past each one's own sizes."""
    request = entry.trace.inputs.request
    batch = entry.padding.rows
    assert batch is not None
    sizes = samples.sizes_of(inputs, request)
    outputs = {name: np.zeros(spec.shape(sizes), spec.dtype) for name, spec in entry.trace.outputs.items()}
    for row in range(sizes[batch]):
        own_sizes = sizes | {batch: 1} | {name: int(inputs[row_sizes(name)][row]) for name in entry.ragged}
        alone = {}
        for name, spec in request.inputs.items():
            start = row if spec.dims[:1] == (batch,) else 0
            alone[name] = inputs[name][_block(start, spec.shape(own_sizes))]
        for name, array in answer(alone).items():
            outputs[name][_block(row, array.shape)] = array
    return outputs


def _block(start: int, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The elements of this shape that begin at row `start`."""
    if not shape:
        return ()
    return (slice(start, start + shape[0]), *map(slice, shape[1:]))
