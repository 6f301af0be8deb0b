"""BPE's loop. Each round makes the earliest merge of every word, and every later merge that nothing can prevent.

So the number of rounds follows the depth of the tokens, and hardly the length of a word.
"""

import numpy as np

from jaxship.formats.graph import INT, Tensor
from jaxship.text import arrays
from jaxship.text.models.merges import Merges
from jaxship.text.models.words import MAX_WORD_BYTES, Tokens

FIELD_BITS = 21
"""Ids and the places of merges have this many bits, so that two make a key and three a value."""

_FIELD = 1 << FIELD_BITS
_MAX_WORK = MAX_WORD_BYTES**2
"""The most that a word's rounds times its length may be. A word within the usual limit cannot come to it."""


def table_of(merges: Merges) -> dict[int, int]:
    """The `Prospects` of pairs of tokens, with each pair and its prospects packed into one integer."""
    table = {-1: _packed(*[len(merges.in_order)] * 3)}  # It makes the keys integers even if there is no merge.
    for (first, second), prospects in merges.prospects().items():
        table[first * _FIELD + second] = _packed(*prospects)
    return table


def _packed(merge: int, takes_second: int, takes_first: int) -> int:
    return (takes_first * _FIELD + takes_second) * _FIELD + merge


def merged(start: Tokens, word_count: Tensor, merges: Merges, table: dict[int, int], limits_work: bool) -> Tokens:
    """The tokens that are left when no more can be merged. With `limits_work`, a word that takes too long fails."""
    graph = word_count.graph
    none = len(merges.in_order)
    prospects = arrays.Table(graph, table, default=_packed(none, none, none))
    results = graph.constant([*(merge.result for merge in merges.in_order), 0])
    total = start.ids.size()
    starts_word = ~arrays.predecessors(start.words).equals(start.words)
    word_sizes = arrays.group_sizes(start.words, word_count, items=total)

    # A token's place is that of its first part. So a merge changes the first of its tokens, and removes the second.
    def tokens_are_left(ids: Tensor, *_: Tensor) -> Tensor:
        return ids.size() > 0

    def merge_round(ids: Tensor, places: Tensor, final: Tensor, rounds: Tensor) -> list[Tensor]:
        # These are about each token and the one before it.
        word = start.words[places]
        found = prospects.find(starts_word[places].where(-1, arrays.predecessors(ids) * _FIELD + ids))
        merge = _field(found, 0)
        level = graph.constant([*merges.levels, none])[merge] if merges.has_ties else merge
        earliest = level.by_segment("Min", word, word_count)
        earliest_here = earliest[word]
        is_active = earliest_here < none

        is_earliest = level.equals(earliest_here) & is_active
        rival_before = arrays.predecessors(_field(found, 1))
        rival_after = arrays.successors(_field(found, 2), none)
        is_certain = (level < rival_before) & (level <= rival_after)
        joins = is_certain | _every_other_in_a_run(is_earliest, ids.size())
        if any(merges.must_wait):
            must_wait = graph.constant([*merges.must_wait, False])[merge]
            joins = must_wait.where(arrays.first_in_each_group(is_earliest, ids.size(), word, word_count), joins)

        if limits_work:
            longest = (earliest < none).where(word_sizes, 0).largest()
            message = b"a text has a word so long and repetitive that this model's tokenizer does not take it"
            check = graph.require(rounds * longest <= _MAX_WORK, [message])
            rounds = rounds.after(check)
        grown = arrays.successors(joins.where(merge, none), none)
        staying = (is_active & ~joins).nonzero()
        done = (~is_active).nonzero()
        grown = grown[staying]
        new_ids = (grown < none).where(results[grown], ids[staying])
        return [new_ids, places[staying], arrays.updated(final, places[done], ids[done]), rounds + 1]

    initial = [start.ids, graph.range(total), graph.full([total], -1), np.int64(0)]
    _, _, ids_by_place, _ = graph.while_loop(initial, tokens_are_left, merge_round)
    kept = (ids_by_place >= 0).nonzero()
    return Tokens(ids_by_place[kept], start.words[kept])


def _field(packed: Tensor, number: int) -> Tensor:
    graph = packed.graph
    if number:
        packed = graph.call("RightShift", [packed, number * FIELD_BITS], INT, T=INT)
    return graph.call("BitwiseAnd", [packed, _FIELD - 1], INT, T=INT)


def _every_other_in_a_run(flags: Tensor, count: Tensor) -> Tensor:
    """The first, third and so on of each run of true flags. Neighbouring merges, as in "aaa", share a token."""
    run = (~flags).cast(INT).running_sum() - 1
    distance = flags.graph.range(count) - (~flags).nonzero()[run]
    return flags.graph.call("BitwiseAnd", [distance, 1], INT, T=INT) > 0
