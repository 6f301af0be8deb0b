"""The tokens of many strings at once. Most are one token, which a table knows, and the others are worked out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxship.formats.graph import INT, STRING, Tensor
from jaxship.text import arrays

_NOT_IN_TABLE = -1
_NOT_NEEDED = -2


class Runs(NamedTuple):
    """The ids of a vector of strings, end to end."""

    ids: Tensor
    sizes: Tensor
    """How many each string has."""


def tokens_of(
    strings: Tensor, table: Mapping[bytes, int], work_out: Callable[[Tensor], Runs], is_needed: Tensor | None
) -> Runs:
    """The ids of each string that is needed. One that `table` lacks is worked out once, however often it occurs."""
    graph = strings.graph
    whole_ids = arrays.look_up(strings, table, default=_NOT_IN_TABLE)
    if is_needed is not None:
        whole_ids = is_needed.where(whole_ids, _NOT_NEEDED)
    count = whole_ids.size()

    hard = whole_ids.equals(_NOT_IN_TABLE).nonzero()
    distinct, which = graph.calls("Unique", [strings[hard]], [STRING, INT], T=STRING, out_idx=INT)
    worked_out = work_out(distinct)

    # Each string's ids are a run in this pool: its own one place, or the run of the distinct string that it equals.
    pool = graph.concat([whole_ids, worked_out.ids])
    distinct_starts = worked_out.sizes.running_sum(exclusive=True) + count
    starts = arrays.updated(graph.range(count), hard, distinct_starts[which])
    sizes = arrays.updated((whole_ids >= 0).cast(INT), hard, worked_out.sizes[which])
    return Runs(pool[arrays.ranges(starts, sizes)], sizes)
