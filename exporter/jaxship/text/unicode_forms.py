"""NFC and NFKC: characters are decomposed, marks are sorted by class, and pairs are composed again.

Most text is in these forms already, so only the stretches that might not be are cut out and worked on.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxship.formats.graph import INT, INT32, STRING, Tensor
from jaxship.text import arrays, characters, pieces
from jaxship.text.characters import any_of
from jaxship.text.models.words import CODE_LIMIT, Characters

_DECOMPOSED = {"NFC": "NFD", "NFKC": "NFKD"}
_LAST_MARK = "\u0345"
"""The one mark of the highest class, before which every other is sorted."""
_CLASS_LIMIT = 256


class _Tables(NamedTuple):
    """The library's Unicode data for one form."""

    decompositions: dict[str, str]
    classes: dict[str, int]
    """For each mark that is sorted, the rank of its class, from 1."""
    compositions: dict[tuple[str, str], str]
    unstable: frozenset[str]
    """The characters that may change, or change the one before them."""


def normalize(texts: Tensor, form: str) -> Tensor:
    """A vector of texts in the form "NFC" or "NFKC"."""
    tables = _tables(form)
    stretch = f"{any_of(tables.unstable, negated=True)}?{any_of(tables.unstable)}+"
    return pieces.rewritten(texts, stretch, lambda stretches: _normalized(stretches, tables))


def _normalized(stretches: Tensor, tables: _Tables) -> Tensor:
    text = Characters(stretches)
    codes, origins = _decomposed(text.codes, tables)
    owners = text.word[origins]
    ranks = arrays.look_up(codes, {ord(mark): rank for mark, rank in tables.classes.items()}, default=0)
    is_first = ~arrays.predecessors(owners).equals(owners)

    # Each run of marks is sorted. `TopKV2` keeps the order of equal keys.
    graph = codes.graph
    runs = (is_first | ranks.equals(0)).cast(INT).running_sum()
    negated_keys = (runs * _CLASS_LIMIT + ranks) * -1
    _, order = graph.calls("TopKV2", [negated_keys, codes.size().cast(INT32)], [INT, INT32], T=INT)
    order = order.cast(INT)
    codes, owners = _composed(codes[order], ranks[order], owners, tables)

    ends = graph.concat([[0], arrays.group_sizes(owners, stretches.size(), items=owners.size()).running_sum()])
    return graph.call("UnicodeEncode", [codes.cast(INT32), ends], STRING, output_encoding="UTF-8")


def _decomposed(codes: Tensor, tables: _Tables) -> tuple[Tensor, Tensor]:
    """The characters that each decomposes into, and the place that each of those comes from."""
    graph = codes.graph
    numbers = {ord(character): number for number, character in enumerate(tables.decompositions, 1)}
    lengths = np.array([1, *map(len, tables.decompositions.values())], INT)
    pool = [0, *map(ord, "".join(tables.decompositions.values()))]

    found = arrays.look_up(codes, numbers, default=0)
    origins, places = arrays.members(graph.constant(lengths)[found])
    number = found[origins]
    parts = graph.constant(pool)[graph.constant(lengths.cumsum() - lengths)[number] + places]
    return (number > 0).where(parts, codes[origins]), origins


def _composed(codes: Tensor, ranks: Tensor, owners: Tensor, tables: _Tables) -> tuple[Tensor, Tensor]:
    """Each round makes the first composition of each cluster. One starts where nothing can join what is before."""
    graph = codes.graph
    pairs = {ord(first) * CODE_LIMIT + ord(second): ord(made) for (first, second), made in tables.compositions.items()}
    composites = arrays.Table(graph, pairs, default=-1)
    is_never_second = arrays.look_up(codes, {ord(second): 1 for _, second in tables.compositions}, default=0).equals(0)
    starts_cluster = (ranks.equals(0) & is_never_second) | ~arrays.predecessors(owners).equals(owners)
    cluster_of = starts_cluster.cast(INT).running_sum() - 1
    total = codes.size()

    def made_any(codes: Tensor, places: Tensor, made: Tensor) -> Tensor:
        return made > 0

    def compose(codes: Tensor, places: Tensor, made: Tensor) -> list[Tensor]:
        rank = ranks[places]
        is_first = starts_cluster[places]
        # A character joins the last base before it, unless a mark of its own class or a higher one lies between.
        is_base = rank.equals(0) | is_first
        base = is_base.nonzero()[(is_base.cast(INT).running_sum(exclusive=True) - 1).at_least(0)]
        rank_before = arrays.predecessors(rank)
        is_free = (rank_before.equals(0) | (rank_before < rank)) & ~is_first
        composite = composites.find(codes[base] * CODE_LIMIT + codes)
        joins = arrays.first_in_each_group(is_free & (composite >= 0), codes.size(), cluster_of[places], total)
        joining = joins.nonzero()
        staying = (~joins).nonzero()
        return [arrays.updated(codes, base[joining], composite[joining])[staying], places[staying], joining.size()]

    codes, places, _ = graph.while_loop([codes, graph.range(total), total], made_any, compose)
    return codes, owners[places]


@functools.cache
def _tables(form: str) -> _Tables:
    decompositions = characters.changes({"type": _DECOMPOSED[form]})
    canonical = characters.changes({"type": "NFD"})
    classes = _classes(canonical)

    # A character that survives NFC was composed last of the end of its decomposition and of all the rest.
    recomposed = _in_form("NFC", list(canonical.values()))
    composites = [character for character, again in zip(canonical, recomposed) if character == again]
    firsts = _in_form("NFC", [canonical[composite][:-1] for composite in composites])
    compositions = {(first, canonical[composite][-1]): composite for first, composite in zip(firsts, composites)}

    joining = {*classes, *(second for _, second in compositions)}
    results = _in_form(form, list(decompositions))
    unstable = set(joining)
    for (character, decomposed), result in zip(decompositions.items(), results):
        if result != character or decomposed[0] in joining:
            unstable.add(character)
    return _Tables(decompositions, classes, compositions, frozenset(unstable))


def _classes(decompositions: dict[str, str]) -> dict[str, int]:
    """The library sorts all marks, and two neighbours are of one class if it leaves them in either order."""
    simple = [character for character in characters.every() if character not in decompositions]
    (decomposed,) = _in_form("NFD", ["".join(f"a{_LAST_MARK}{character}" for character in simple)])
    marks = [character for character, second in zip(simple, decomposed[1::3]) if second != _LAST_MARK]
    (ordered,) = _in_form("NFD", ["".join(marks) + _LAST_MARK])
    swapped = [later + earlier for earlier, later in itertools.pairwise(ordered)]

    classes = {ordered[0]: 1}
    for (earlier, later), result in zip(itertools.pairwise(ordered), _in_form("NFD", swapped)):
        classes[later] = classes[earlier] + (result != later + earlier)
    return classes


def _in_form(form: str, texts: list[str]) -> list[str]:
    return characters.normalized({"type": form}, texts)
