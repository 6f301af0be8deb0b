"""Choosing the buckets of a signature, from its bounds, its constraints and any examples.

The choice decides only how long a start takes and how much a request is padded. It cannot change an answer.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxship.analysis.memory import Footprint
from jaxship.core import RequestSpec, dims
from jaxship.core.buckets import MAX_SIZE, Buckets, step_after
from jaxship.lower.compiled import Entry

MOST_SHAPES = 28
"""A signature has no more warm shapes by default. It is four numbers of rows at seven lengths."""
_LENGTHS_PER_ROW_BUCKET = 7 / 4
_FEWEST_SHAPES = 4  # Left for the other dimensions, however many buckets the user has given to one.

# The last bucket of a dimension that has no bound.
_USUAL_LENGTH = 512
_USUAL_ROWS_OF_SEQUENCES = 32
_USUAL_ROWS = 1024
_SHORTEST_LENGTH = 16  # Below this, a length saves less than the fixed cost of a request.
_FEW_ROWS = 4
_WIDEST_STEP = 4  # Between two numbers of rows, unless a bound has to be reached.

# What the largest array of a warm shape may take: by choice, and to reach a bound or an example.
_USUAL_BYTES = 2**28
_MOST_BYTES = 2**31 - 2**20  # A warmup request must also fit in a protobuf.
_PAST_ANY_DEVICE_BYTES = 2**38
_SIGNIFICANT_BITS = 3  # An example's size is rounded up to these. Sizes such as 224 and 640 have no more.
_NEAR = 1.25
_MOST_TRIED = 4096  # How far to look for a size that the constraints allow.


@dataclass(eq=False)
class _Dimension:
    """A dimension whose buckets are being chosen."""

    name: str
    is_rows: bool
    top: int
    """Its last bucket."""
    needed: int
    """How far its buckets should reach if memory allows at all: to its bound, or its largest example."""
    examples: Sequence[int] = field(default_factory=list)
    count: int = 1
    """How many buckets it may have."""


def choose(entry: Entry, given: Buckets, examples: Sequence[Mapping[str, int]], most_shapes: int) -> Buckets:
    """The buckets of every dimension that is padded. `examples` are the sizes in the user's requests."""
    request = entry.trace.inputs.request
    sizes = _Sizes(request, Footprint(entry.trace))
    edges = given.of(request)
    cost_of_a_shape = 1
    for name, traced in _traced_sizes(entry).items():
        if name in entry.padding.dimensions:
            cost_of_a_shape *= len(traced)  # One compile holds the trace of every size.
        else:
            edges[name] = traced

    leaders = _leaders(request, entry.padding.dimensions, edges)
    free = [_dimension(entry, name, sizes, examples) for name in leaders if name not in edges]
    merged = _merged_rows(entry, free) if len(leaders) > 1 else None
    usual_tops = {each.name: each.top for each in free}
    _fit_in_memory(free, _tops(edges), sizes)
    limit = None
    if merged:  # Each length has a queue of its own, so short requests can be merged into larger batches.
        limit = _RowLimit(merged.name, merged.top, sizes)
        merged.top = usual_tops[merged.name]

    taken = math.prod(len(own) for own in edges.values())
    budget = max(MOST_SHAPES // (taken * cost_of_a_shape), _FEWEST_SHAPES)
    if entry.padding.obstacles:  # Warmup cannot know the sizes that requests will have along those.
        budget = _FEWEST_SHAPES
    _share_out(free, min(budget, most_shapes // taken))
    for dimension in free:
        if dimension.is_rows:
            dimension.top = max(min(dimension.top, _WIDEST_STEP ** (dimension.count - 1)), dimension.needed)
        edges[dimension.name] = sizes.allowed(dimension.name, _edges(dimension))

    if limit is None:
        return _completed(request, leaders, replace(given, edges=edges), _tops(edges), sizes)
    edges[limit.name] = limit.reached(edges)
    tops = _tops(edges)
    tops[limit.name] = min(tops[limit.name], limit.at_any_length)
    chosen = _completed(request, leaders, replace(given, edges=edges), tops, sizes)
    return replace(chosen, left_out=list(limit.exceeded(chosen.edges)))


def _tops(edges: Mapping[str, Sequence[int]]) -> dict[str, int]:
    return {name: own[-1] for name, own in edges.items()}


def _completed(
    request: RequestSpec, leaders: Sequence[str], chosen: Buckets, tops: Mapping[str, int], sizes: "_Sizes"
) -> Buckets:
    """The leaders' buckets, with those of the variables that are tied to them, and the steps past the last."""
    edges = dict(chosen.edges)
    overflow = {}
    derived: set[str] = set()
    for leader in leaders:
        own_edges = edges[leader]
        steps = sizes.allowed(leader, list(_steps_past(leader, tops, sizes)))
        derived |= request.tied_to(leader).difference(request.variables)
        for name in request.tied_to(leader).intersection(request.variables):
            edges[name] = tuple(sizes.solved(leader, size)[name] for size in own_edges)
            overflow[name] = tuple(sizes.solved(leader, size)[name] for size in steps if size > own_edges[-1])
    in_order = {name: edges[name] for name in request.variables if name in edges}
    return Buckets(in_order, chosen.pad_values, {name: overflow.get(name, ()) for name in in_order}, frozenset(derived))


def _merged_rows(entry: Entry, free: Sequence[_Dimension]) -> _Dimension | None:
    """The dimension along which requests are merged and split, if they are and its buckets are ours to choose."""
    if entry.padding.unbatchable:
        return None
    return next((each for each in free if each.is_rows and each.name == entry.padding.rows), None)


def _traced_sizes(entry: Entry) -> dict[str, tuple[int, ...]]:
    """The sizes of each variable for which the function was traced size by size."""
    plan = entry.trace.plan
    if plan is None:
        return {}
    return {name: tuple(sorted({each[name] for each in plan.sizes})) for name in plan.names}


def _leaders(request: RequestSpec, padded: Sequence[str], given: Mapping[str, object]) -> list[str]:
    """One variable of each group that equalities tie together: the one that has buckets already, if any has."""
    leaders: list[str] = []
    for name in sorted(padded, key=lambda name: name not in given):
        if request.tied_to(name).isdisjoint(leaders):
            leaders.append(name)
    return leaders


class _Sizes:
    """Which sizes each variable of a request can have, and what they cost in memory."""

    def __init__(self, request: RequestSpec, footprint: Footprint) -> None:
        self._request = request
        self._footprint = footprint
        self.least = next(request.sizes({}))
        self.bound = functools.cache(self._bound)

    def solved(self, name: str, size: int) -> dict[str, int]:
        """A variable's size, with those of the variables that are tied to it."""
        solved = dims.solve([(name, size)], self._request.constraints)
        return {each: solved[each] for each in self._request.tied_to(name) if each in solved}

    def largest_bytes(self, chosen: Mapping[str, int]) -> int:
        """The size of the largest array, with the other variables at their least."""
        sizes = dict(self.least)
        for name, size in chosen.items():
            sizes |= self.solved(name, size)
        return self._footprint.largest_bytes(sizes)

    def allowed(self, name: str, wishes: Sequence[int]) -> tuple[int, ...]:
        """For each wish, the next size that the variable's own constraints allow, or else the one before."""
        found = set()
        for wish in wishes:
            upwards = range(max(wish, self.least[name], 1), min(wish + self.least[name] + _MOST_TRIED, MAX_SIZE))
            upwards = upwards[: max(self.bound(name) - upwards.start + 1, 0)]
            downwards = range(wish, max(wish - _MOST_TRIED, 0), -1)
            candidates = (size for sizes in (upwards, downwards) for size in sizes if self._is_allowed(name, size))
            found.add(next(candidates, max(self.least[name], 1)))
        return tuple(sorted(found))

    def _is_allowed(self, name: str, size: int) -> bool:
        sizes = self.solved(name, size)
        own = [each for each in self._request.constraints if set(each.variables) <= set(sizes)]
        return all(each.holds(sizes) for each in own) and min(sizes.values()) >= 1

    def _bound(self, name: str) -> int:
        """The largest size of a variable. Another that it is compared with may have to be small, or large."""
        own_bounds = dict(self.least)
        for other in self._request.variables:
            own_bounds |= self.solved(other, self._last_size(other, None))
        return max(self._last_size(name, self.least), self._last_size(name, own_bounds))

    def _last_size(self, name: str, others: Mapping[str, int] | None) -> int:
        """Where the inequalities stop holding, with the other variables at these sizes, or else left out."""

        def is_too_large(size: int) -> bool:
            sizes = {**(others or {}), **self.solved(name, size)}
            for each in self._request.constraints:
                is_about_it = not self._request.tied_to(name).isdisjoint(each.variables)
                is_decidable = each.relation != "==" and set(each.variables) <= set(sizes)
                if is_about_it and is_decidable and not each.holds(sizes):
                    return True
            return False

        sizes = range(self.least[name], MAX_SIZE + 1)
        return self.least[name] + max(bisect.bisect_left(sizes, True, key=is_too_large) - 1, 0)


@dataclass(frozen=True)
class _RowLimit:
    """How many rows a batch may have: more than `at_any_length` only at lengths where that takes little memory."""

    name: str
    at_any_length: int
    sizes: _Sizes

    def reached(self, edges: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
        """The buckets of rows that the shortest lengths allow."""
        shortest = {name: own[0] for name, own in edges.items()}
        return tuple(rows for rows in edges[self.name] if self._allows(shortest | {self.name: rows}))

    def exceeded(self, edges: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
        """The combinations of buckets whose rows are too many for their lengths."""
        for combination in itertools.product(*edges.values()):
            chosen = dict(zip(edges, combination))
            if not self._allows(chosen):
                yield chosen

    def _allows(self, chosen: Mapping[str, int]) -> bool:
        return chosen[self.name] <= self.at_any_length or self.sizes.largest_bytes(chosen) <= _USUAL_BYTES


def _dimension(entry: Entry, name: str, sizes: _Sizes, examples: Sequence[Mapping[str, int]]) -> _Dimension:
    request = entry.trace.inputs.request
    is_rows = _counts_rows(request, name)
    if not is_rows:
        usual = _USUAL_LENGTH
    elif len(request.variables) > 1:
        usual = _USUAL_ROWS_OF_SEQUENCES
    else:
        usual = _USUAL_ROWS

    bound = sizes.bound(name)
    seen = sorted({min(_rounded_up(each[name]), bound) for each in examples})
    needed = max([sizes.least[name], 1, *seen])
    runs_in_chunks = entry.padding.unbatchable is None and name == entry.padding.rows
    if bound < MAX_SIZE and not runs_in_chunks:
        return _Dimension(name, is_rows, top=bound, needed=bound, examples=seen)
    top = min(max(usual, 4 * sizes.least[name], needed), bound)
    return _Dimension(name, is_rows, top, max(sizes.least[name], 1) if runs_in_chunks else needed, seen)


def _counts_rows(request: RequestSpec, name: str) -> bool:
    """Whether a variable is the first dimension of every input that has a symbolic one, and no later dimension."""
    symbolic = [spec for spec in request.inputs.values() if spec.variables]
    return all(spec.dims[0] == name and name not in spec.dims[1:] for spec in symbolic)


def _rounded_up(size: int) -> int:
    step = 1 << max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return -(-size // step) * step


def _fit_in_memory(free: Sequence[_Dimension], fixed: Mapping[str, int], sizes: _Sizes) -> None:
    """Lower the last buckets until the largest warm shape is one that a device can be expected to hold."""

    def lower(dimensions: Sequence[_Dimension], floors: Mapping[str, int], most_bytes: int) -> None:
        while sizes.largest_bytes({**fixed, **{each.name: each.top for each in free}}) > most_bytes:
            lowerable = [each for each in dimensions if each.top > floors[each.name]]
            if not lowerable:
                return
            largest = max(lowerable, key=lambda each: each.top)
            largest.top = max(_powers_below(largest.top)[-1], floors[largest.name])

    rows = [each for each in free if each.is_rows]
    needed = {each.name: each.needed for each in free}
    least = {each.name: max(sizes.least[each.name], 1) for each in free}
    lower(rows, {each.name: max(each.needed, _FEW_ROWS) for each in rows}, _USUAL_BYTES)
    lower(free, needed, _USUAL_BYTES)
    lower(free, least, _MOST_BYTES)


def _share_out(free: Sequence[_Dimension], most_shapes: int) -> None:
    """Give the rows and the lengths more buckets in turn, for as long as their combinations are few enough."""
    rows = [each for each in free if each.is_rows]
    lengths = [each for each in free if not each.is_rows]

    def grow(group: Sequence[_Dimension]) -> bool:
        growing = [each for each in group if each.count < len(_ladder(each))]
        shapes = math.prod(each.count + (each in growing) for each in free)
        if not growing or shapes > most_shapes:
            return False
        for each in growing:
            each.count += 1
        return True

    grow(rows)  # Or a lone request would be padded to a full batch.
    while True:
        row_count = max((each.count for each in rows), default=0)
        length_count = max((each.count for each in lengths), default=0)
        first, second = (lengths, rows) if length_count < row_count * _LENGTHS_PER_ROW_BUCKET else (rows, lengths)
        if grow(first):
            continue
        # Lengths may be too many to have a second bucket each. Then as many have one as can.
        if not any(grow([each]) for each in lengths if each.count == 1) and not grow(second):
            return


def _powers_below(size: int) -> list[int]:
    return [2**exponent for exponent in range((size - 1).bit_length())]


def _doublings(dimension: _Dimension) -> list[int]:
    """The powers of two that are worth a bucket, and the last bucket."""
    shortest = 1 if dimension.is_rows else min(_SHORTEST_LENGTH, dimension.top // 8)
    powers = [size for size in _powers_below(dimension.top) if shortest <= size <= dimension.top / _NEAR]
    return [*powers, dimension.top]


def _ladder(dimension: _Dimension) -> list[int]:
    """Every size that may become a bucket: the doublings, and then the sizes halfway between, from the largest."""
    doublings = _doublings(dimension)
    halfway = [size * 3 // 2 for size in reversed(doublings) if size >= 2 and size * 3 // 2 <= dimension.top / _NEAR]
    return doublings + halfway


def _edges(dimension: _Dimension) -> list[int]:
    """The sizes of a dimension's buckets. An example's size takes the place of the nearest one."""
    doublings = _doublings(dimension)
    count = dimension.count
    if count >= len(doublings):
        edges = _ladder(dimension)[:count]
    elif count == 1:
        edges = [dimension.top]
    elif dimension.is_rows:
        edges = [doublings[round(index * (len(doublings) - 1) / (count - 1))] for index in range(count)]
    else:  # Short requests are cheap however they are padded, so their buckets are the ones to go.
        edges = doublings[-count:]

    kept = {dimension.top, 1} if dimension.is_rows else {dimension.top}
    for size in dimension.examples[: count // 2]:
        movable = [edge for edge in edges if edge not in kept]
        if movable and doublings[0] <= size < dimension.top and size not in edges:
            edges.remove(min(movable, key=lambda edge: abs(math.log(edge / size))))
            edges.append(size)
        kept.add(size)
    return edges


def _steps_past(name: str, tops: Mapping[str, int], sizes: _Sizes) -> Iterator[int]:
    """The sizes that a request is rounded up to past the last bucket. They grow geometrically, up to the bound.

    They go as 4, 6, 8, 12 do. Once arrays may be large they go as 14, 15, 16, 18 do, so that padding seldom costs a
    request that the device could have held.
    """
    steps = range(tops[name], sizes.bound(name) + 1)
    large = bisect.bisect(steps, _MOST_BYTES, key=lambda size: sizes.largest_bytes({**tops, name: size}))
    too_large = bisect.bisect(steps, _PAST_ANY_DEVICE_BYTES, key=lambda size: sizes.largest_bytes({name: size}))
    size = steps.start
    while size < min(sizes.bound(name), steps.start + too_large):
        significant_bits = 2 if size < steps.start + large else 4
        size = min(step_after(size, significant_bits), sizes.bound(name))
        yield size
