"""Buckets: the few sizes that a dimension is padded up to, so that XLA compiles for only a few shapes."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxship.core import dims, dtypes, samples
from jaxship.core.dims import INTEGERS, Arithmetic, Constraint, Dim, Size, Truth
from jaxship.core.dtypes import Array
from jaxship.core.specs import RequestSpec
from jaxship_versions.errors import UsageError, suggest

MAX_WARMUP_RECORDS = 1000
"""TF Serving refuses to load a model with more."""
MAX_SIZE = 2**31 - 1
_MAX_REQUEST_BYTES = 2**31  # Protobuf's, so TF Serving's.


@dataclass(frozen=True)
class Buckets:
    """The sizes that some dimensions are padded up to, and the values that they are padded with."""

    edges: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Ascending sizes, by variable."""
    pad_values: Mapping[str, Any] = field(default_factory=dict)
    """By input, as the user gave them. Other inputs are padded with zero. No answer depends on them."""
    overflow: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By variable, the sizes to pad to past the last edge. Warmup leaves them out."""
    without_edges: frozenset[str] = frozenset()
    """Further variables that results must be trimmed along, such as `k` under `s == 8*k` when `s` is padded."""
    left_out: Sequence[Mapping[str, int]] = ()
    """The combinations of edges that take too much memory. At those lengths, a batch has fewer rows."""

    def of(self, request: RequestSpec) -> dict[str, tuple[int, ...]]:
        """The edges of those variables that a request has."""
        return {name: self.edges[name] for name in request.variables if name in self.edges}

    def without(self, name: str | None) -> "Buckets":
        """The buckets of every other variable."""
        edges = {other: sizes for other, sizes in self.edges.items() if other != name}
        return replace(self, edges=edges)

    def only(self, name: str, more_edges: Iterable[int]) -> "Buckets":
        """The buckets of one variable, which no other is tied to, with more edges between its own."""
        return Buckets({name: tuple(sorted({*self.edges[name], *more_edges}))}, self.pad_values, self.overflow)

    def pad(self, dim: Dim) -> bool:
        """Whether these buckets pad a dimension."""
        return any(name in self.edges or name in self.without_edges for name in dims.variables(dim))

    def fill(self, request: RequestSpec) -> dict[str, Array]:
        """The pad value of each input of a request that has one, in the input's dtype."""
        values = {}
        for name, value in self.pad_values.items():
            if name in request.inputs:
                values[name] = dtypes.to_array(value, request.inputs[name].dtype, name)
        return values

    def padded(
        self, request: RequestSpec, sizes: Mapping[str, Size], arithmetic: Arithmetic = INTEGERS
    ) -> dict[str, Size]:
        """The sizes that a request runs at.

        Where padding every dimension would break a constraint between two, each is padded in turn if it still can be.
        """
        rounded = {}
        for name, edges in self.of(request).items():
            rounded[name] = arithmetic.round_up(sizes[name], (*edges, *self.overflow.get(name, ())))

        def completed(candidate: Mapping[str, Size]) -> dict[str, Size]:
            own = [(name, candidate[name]) for name in request.variables]
            return dims.solve(own, request.constraints, arithmetic)

        between = [each for each in request.constraints if _couples(each, request, rounded)]
        if not between:
            return completed({**sizes, **rounded})

        def is_valid(candidate: Mapping[str, Size]) -> Truth:
            solved = completed(candidate)
            return arithmetic.all([constraint.holds(solved, arithmetic) for constraint in between])

        in_turn = dict(sizes)
        for name in rounded:
            group = {each: rounded[each] for each in rounded if each in request.tied_to(name)}
            fits = is_valid(in_turn | group)
            for each, size in group.items():
                in_turn[each] = arithmetic.select(fits, size, in_turn[each])
        all_fit = is_valid({**sizes, **rounded})
        for name, size in rounded.items():
            in_turn[name] = arithmetic.select(all_fit, size, in_turn[name])
        return completed(in_turn)

    def may_give_way(self, request: RequestSpec) -> bool:
        """Whether a constraint between two dimensions may keep a request from being padded."""
        return any(_couples(each, request, self.of(request)) for each in request.constraints)

    def combinations(self, request: RequestSpec, others: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """Sizes for each valid combination of buckets. Dimensions without buckets stay near `others`."""
        edges = self.of(request)
        for combination in itertools.product(*edges.values()):
            if dict(zip(edges, combination)) in self.left_out:
                continue
            choices = {name: [size] for name, size in zip(edges, combination)}
            sizes = next(samples.sizes_where(request, choices, others), None)
            if sizes is not None:
                yield sizes

    def validate(self, requests: Sequence[RequestSpec]) -> None:
        """Raise UsageError unless these buckets, which the user gave, suit the signatures."""
        self._require_known_dimensions(requests)
        require_few_warmups(sum(math.prod(map(len, self.of(request).values())) for request in requests))
        self._require_known_inputs(requests)
        for request in requests:
            if any(value.shape for value in self.fill(request).values()):
                raise UsageError("a pad value is one number")
            self._require_a_sendable_size(request)
            self._require_valid_edges(request)

    def _require_known_dimensions(self, requests: Sequence[RequestSpec]) -> None:
        known: set[str] = set()
        for request in requests:
            known.update(request.variables)
        for name in self.edges:
            if name not in known:
                hint = suggest(name, known)
                raise UsageError(f"there are buckets for {name!r}, but no input has that dimension{hint}")

    def _require_known_inputs(self, requests: Sequence[RequestSpec]) -> None:
        known: set[str] = set()
        for request in requests:
            known.update(request.inputs)
        for name in self.pad_values:
            if name not in known:
                raise UsageError(f"there is a pad value for {name!r}, but no such input{suggest(name, known)}")

    def _require_a_sendable_size(self, request: RequestSpec) -> None:
        largest_first = {name: edges[::-1] for name, edges in self.of(request).items()}
        if not largest_first:
            return
        largest = next(samples.sizes_where(request, largest_first, {}), None)
        if largest is not None and request.nbytes(largest) > _MAX_REQUEST_BYTES:
            gibibytes = request.nbytes(largest) / 2**30
            raise UsageError(
                f"a request at the largest buckets takes {gibibytes:.1f} GiB, and TF Serving takes 2 GiB",
                fix="use smaller buckets",
            )

    def _require_valid_edges(self, request: RequestSpec) -> None:
        for name, edges in self.of(request).items():
            for size in edges:
                if next(samples.sizes_where(request, {name: [size]}, {}), None) is None:
                    own = [str(constraint) for constraint in request.constraints if name in constraint.variables]
                    raise UsageError(f"bucket {name}={size} breaks the constraint {' and '.join(own)}")


def _couples(constraint: Constraint, request: RequestSpec, padded: Iterable[str]) -> bool:
    """Whether a constraint compares a padded variable with one that is not tied to it."""
    for name in padded:
        tied = request.tied_to(name)
        if not tied.isdisjoint(constraint.variables) and not tied.issuperset(constraint.variables):
            return True
    return False


def step_after(size: int, significant_bits: int = 2) -> int:
    """The next size that has only this many significant bits. With two, they go as 4, 6, 8, 12 do."""
    step = 1 << max(size.bit_length() - significant_bits, 0)
    return (size // step + 1) * step


def require_few_warmups(count: int) -> None:
    if count > MAX_WARMUP_RECORDS:
        need = f"these signatures and buckets need {count} warmup requests"
        raise UsageError(f"{need}, and TF Serving allows {MAX_WARMUP_RECORDS}", fix="use fewer buckets")


def parse_buckets(buckets: Mapping[str, Iterable[int] | int] | None, pad_values: Mapping[str, Any] | None) -> Buckets:
    """Buckets from the user's `buckets` and `pad_values`."""
    buckets = buckets or {}
    pad_values = pad_values or {}
    if not isinstance(buckets, Mapping) or not isinstance(pad_values, Mapping):
        raise UsageError('buckets and pad_values are mappings, as in buckets={"s": [16, 32]}')
    edges = {}
    for name, given in buckets.items():
        sizes = list(given) if isinstance(given, Iterable) else [given]
        if not sizes or not all(_is_a_size(size) for size in sizes):
            raise UsageError(f"the buckets of {name!r} must be positive whole numbers, not {given!r}")
        edges[name] = tuple(sorted({int(size) for size in sizes}))
    return Buckets(edges, dict(pad_values))


def _is_a_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 1 <= int(value) <= MAX_SIZE
