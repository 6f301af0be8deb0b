"""How one signature is batched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxship.core import Array
from jaxship.core.buckets import step_after


@dataclass(frozen=True)
class Queues:
    """A signature's queues: one for each combination of the buckets of its lengths."""

    dimension: str
    """The batch dimension."""
    lengths: tuple[str, ...]
    """The other dimensions."""
    sizes: Mapping[tuple[int, ...], Sequence[int]]
    """For each combination of the lengths' buckets, the numbers of rows that a batch may have."""
    shared: Mapping[str, Array]
    """The inputs that have no rows, with their defaults."""
    early_requests: int = 0
    """How many of its first requests go around the queues: those of warmup's first round."""

    @property
    def common_sizes(self) -> list[int]:
        """The numbers of rows that every queue allows, in ascending order."""
        return sorted(set.intersection(*map(set, self.sizes.values())))

    @property
    def sizes_alone(self) -> tuple[int, ...]:
        """The numbers of rows for a request that fits no queue.

        It is longer than any queue takes, so past the sizes that every length allows it is padded in small steps.
        """
        sizes = set().union(*self.sizes.values())
        size = self.common_sizes[-1]
        while size < max(sizes):
            sizes.add(size)
            size = step_after(size)
        return tuple(sorted(sizes))
