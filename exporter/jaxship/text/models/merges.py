"""What can be worked out about a BPE model's merges before any text is seen.

BPE makes the earliest merge of a word, again and again, and of equals the leftmost. The tables here say when a later
merge is certain to be made and gives the same result if it is made now, so that a round can make many.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Pair = tuple[int, int]


class Merge(NamedTuple):
    """Two tokens that become one. Several merges may share a rank."""

    rank: float
    first: int
    second: int
    result: int


class Prospects(NamedTuple):
    """What can become of two neighbouring tokens. Each field is the place of a merge, or one past the last for none."""

    merge: int
    """Their own merge."""
    takes_second: int
    """The earliest merge of the second with the first, or with any token that the first can grow into."""
    takes_first: int
    """The earliest merge of the first with the second, or with any token that the second can grow into."""


class Merges:
    """The merges of a model that can ever be made, in order.

    Whatever surrounds it, a token is made by the same merges as it is alone. So only one merge can make each.
    """

    def __init__(self, listed: Iterable[Merge], spellings: Mapping[int, Sequence[int]]) -> None:
        """`spellings` has, for each token, those that BPE would start from."""
        by_pair = {(merge.first, merge.second): merge for merge in listed}
        self.whole: set[int] = set()
        """The tokens that their own text becomes."""
        possible = []
        for token, spelling in spellings.items():
            tokens, last = _merged(spelling, by_pair)
            if tokens == [token]:
                self.whole.add(token)
                if last is not None:
                    possible.append(last)
        self.in_order = sorted(possible)

        first_of_rank: dict[float, int] = {}
        for place, merge in enumerate(self.in_order):
            first_of_rank.setdefault(merge.rank, place)
        self.levels = [first_of_rank[merge.rank] for merge in self.in_order]
        """For each merge, the place of the first that has its rank."""
        self.has_ties = len(first_of_rank) < len(self.in_order)

        first_use: dict[int, float] = {}
        for merge in self.in_order:
            first_use.setdefault(merge.first, merge.rank)
            first_use.setdefault(merge.second, merge.rank)
        hasty_ranks = {merge.rank for merge in self.in_order if first_use.get(merge.result, _NO_RANK) <= merge.rank}
        self.must_wait = [merge.rank in hasty_ranks for merge in self.in_order]
        """For each merge, whether one of its rank makes way for one that is no later. Such a merge awaits its turn."""

    def prospects(self) -> dict[Pair, Prospects]:
        """The prospects of every pair of tokens that has any."""
        made_by = {merge.result: merge for merge in self.in_order}
        own = {}
        takes_second: dict[Pair, int] = {}
        takes_first: dict[Pair, int] = {}
        for place, (merge, level) in enumerate(zip(self.in_order, self.levels)):
            own[merge.first, merge.second] = place
            # The first token of a merge may have grown leftward from its last part, or from the last part of that.
            end = merge.first
            takes_second.setdefault((end, merge.second), level)
            while end in made_by:
                end = made_by[end].second
                takes_second.setdefault((end, merge.second), level)
            start = merge.second
            takes_first.setdefault((merge.first, start), level)
            while start in made_by:
                start = made_by[start].first
                takes_first.setdefault((merge.first, start), level)

        none = len(self.in_order)
        return {
            pair: Prospects(own.get(pair, none), takes_second.get(pair, none), takes_first.get(pair, none))
            for pair in takes_second | takes_first
        }


_NO_RANK = float("inf")
_NO_MERGE = Merge(_NO_RANK, -1, -1, -1)


def _merged(spelling: Sequence[int], by_pair: Mapping[Pair, Merge]) -> tuple[list[int], Merge | None]:
    """The tokens that BPE makes of these, and its last merge."""
    tokens = list(spelling)
    ranks = [by_pair.get(pair, _NO_MERGE).rank for pair in itertools.pairwise(tokens)]
    last = None
    while ranks and (earliest := min(ranks)) < _NO_RANK:
        place = ranks.index(earliest)
        last = by_pair[tokens[place], tokens[place + 1]]
        tokens[place : place + 2] = [last.result]
        del ranks[place]
        if place > 0:
            ranks[place - 1] = by_pair.get((tokens[place - 1], last.result), _NO_MERGE).rank
        if place < len(ranks):
            ranks[place] = by_pair.get((last.result, tokens[place + 1]), _NO_MERGE).rank
    return tokens, last
