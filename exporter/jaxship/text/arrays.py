"""Operations on vectors that the tokenizers share: lookup tables, items that lie in groups, and paths."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxship.formats.graph import INT, Graph, Opaque, Operand, Tensor


class Table:
    """A table in the graph from bytes, or from integers, to integers. The loader fills it."""

    def __init__(self, graph: Graph, entries: Mapping[Any, int], default: int) -> None:
        # A table cannot be empty, so one without entries gets a key that gives the default.
        keys = graph.constant(list(entries) or [b""])
        values = graph.constant(list(entries.values()) or [default])
        # Python's loader shares tables by name between models, so the name follows the content.
        digest = hashlib.sha256(repr(entries).encode()).hexdigest()
        attrs = {"shared_name": f"jaxship_{digest[:16]}", "key_dtype": keys.dtype, "value_dtype": INT}
        self._handle = graph.call("HashTableV2", [], Opaque.RESOURCE, **attrs)
        self._default = default
        graph.initialize_once("LookupTableImportV2", [self._handle, keys, values], Tin=keys.dtype, Tout=INT)

    def find(self, keys: Tensor) -> Tensor:
        """The value of each key, or the default."""
        operands = [self._handle, keys, self._default]
        return self._handle.graph.call("LookupTableFindV2", operands, INT, Tin=keys.dtype, Tout=INT)


def look_up(keys: Tensor, entries: Mapping[Any, int], default: int) -> Tensor:
    """The value that `entries` has for each key, or the default."""
    return Table(keys.graph, entries, default).find(keys)


def updated(vector: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """The vector, with `values` at `places`."""
    operands = [vector, places.reshape(-1, 1), values]
    return vector.graph.call("TensorScatterUpdate", operands, vector.dtype, T=vector.dtype, Tindices=INT)


class Members(NamedTuple):
    """For each item of groups that lie end to end: its group, and its place in that group."""

    groups: Tensor
    places: Tensor


def members(sizes: Tensor) -> Members:
    """The items of groups that have these sizes."""
    ends = sizes.running_sum()
    total = sizes.reduce("Sum")
    # An item's group is the number of groups that have ended by its place.
    groups = group_sizes(ends, total + 1, items=sizes.size()).window([0], [total]).running_sum()
    starts = ends - sizes
    return Members(groups, sizes.graph.range(total) - starts[groups])


def ranges(starts: Tensor, sizes: Tensor) -> Tensor:
    """The runs of consecutive integers that have these starts and sizes, end to end."""
    total = sizes.reduce("Sum")
    places = sizes.running_sum(exclusive=True)
    # Each result is its own place, shifted. The shift changes only where a run starts, and is -1 before the first.
    shifts = starts - places
    changes = (shifts - predecessors(shifts)).by_segment("Sum", places, total + 1).window([0], [total])
    return changes.running_sum() + sizes.graph.range(total - 1, -1)


def how_many_reached(ascending: Tensor, values: Tensor) -> Tensor:
    """For each value in a row, how many of that row's `ascending` numbers are no larger."""
    return ascending.graph.call("UpperBound", [ascending, values], INT, T=INT, out_type=INT)


def group_sizes(groups: Tensor, count: Tensor, *, items: Tensor) -> Tensor:
    """How many items each of `count` groups has. `groups` has the group of each, and `items` is their number."""
    return groups.graph.full([items], 1).by_segment("Sum", groups, count)


def predecessors(values: Tensor) -> Tensor:
    """The element before each one of a vector, and -1 for the first."""
    return values.graph.concat([[-1], values]).window([0], [values.size()])


def successors(values: Tensor, last: Operand) -> Tensor:
    """The element after each one of a vector, and `last` for the last."""
    graph = values.graph
    return graph.concat([values, graph.stack([last])]).window([1], [-1])


def first_in_each_group(flags: Tensor, count: Tensor, groups: Tensor, group_count: Tensor) -> Tensor:
    """Of `count` flags, only the first that is true in each group."""
    places = flags.graph.range(count)
    first_places = flags.where(places, count).by_segment("Min", groups, group_count)
    return first_places[groups].equals(places)


def followed(starts: Tensor, following: Tensor) -> Tensor:
    """The places on the paths from `starts`, in ascending order. `following` has each place's next, or -1 for none."""
    graph = starts.graph
    count = following.size()

    def found_more(reached: Tensor, jumps: Tensor, newly_reached: Tensor) -> Tensor:
        return newly_reached > 0

    def double_the_stride(reached: Tensor, jumps: Tensor, newly_reached: Tensor) -> list[Tensor]:
        further = jumps[reached]
        further = further[(further < count).nonzero()]
        return [graph.concat([reached, further]), jumps[jumps], further.size()]

    # A path that has ended goes to one more place, which leads to itself.
    jumps = graph.concat([(following < 0).where(count, following), count.reshape(1)])
    reached, _, _ = graph.while_loop([starts, jumps, count], found_more, double_the_stride)
    is_reached = updated(graph.full([count], False), reached, graph.full([reached.size()], True))
    return is_reached.nonzero()
