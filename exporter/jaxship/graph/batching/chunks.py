"""A loop that computes a request's rows a batch at a time, so that it needs no shape but those that warmup compiles."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxship.formats.graph import INT, Graph, Opaque, Tensor, Type

_ANY = np.int32(-1)


def in_chunks(
    compute: Callable[[list[Tensor]], list[Tensor]],
    total: Tensor,
    rows: Sequence[Tensor],
    result_types: Sequence[Type],
    sizes: Tensor,
) -> list[Tensor]:
    """`compute(rows)` for arrays of `total` rows. Each call gets one of the `sizes`."""
    graph = total.graph
    last_row = total - 1
    largest = sizes.reduce("Max")

    def rows_are_left(start: Tensor, *_: Tensor) -> Tensor:
        return start < total

    def compute_next_chunk(start: Tensor, *lists: Tensor) -> list[Tensor]:
        stop = start + (sizes >= total - start).where(sizes, largest).reduce("Min")
        places = graph.range(stop, start).at_most(last_row)  # The last chunk is filled up with its last row.
        results = compute([x[places] for x in rows])
        return [stop, *map(_appended, lists, results)]

    empty_lists = [_empty_list(graph, dtype) for dtype in result_types]
    _, *lists = graph.while_loop([0, *empty_lists], rows_are_left, compute_next_chunk)
    results = []
    for chunks, dtype in zip(lists, result_types):
        joined, _ = graph.calls("TensorListConcat", [chunks], [dtype, INT], element_dtype=dtype)
        results.append(joined.head(total))
    return results


def _empty_list(graph: Graph, dtype: Type) -> Tensor:
    """A list of any length, for arrays of any shape."""
    return graph.call("EmptyTensorList", [_ANY, _ANY], Opaque.VARIANT, element_dtype=dtype, shape_type=_ANY.dtype)


def _appended(chunks: Tensor, chunk: Tensor) -> Tensor:
    return chunks.graph.call("TensorListPushBack", [chunks, chunk], Opaque.VARIANT, element_dtype=chunk.dtype)
