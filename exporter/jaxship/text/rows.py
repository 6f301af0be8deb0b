"""From texts to the rows that a function takes: truncated, put into the template, and padded.

A tokenizer's *template* says what a row holds. Each of its items is either some ids of its own, such as `[CLS]`, or the
tokens of text "A" or "B".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays
from jaxship.text.characters import Unsupported
from jaxship.text.encoder import Encoder, Needed
from jaxship.text.pieces import prefixed

MAX_TEXT_BYTES = 2**20

_NO_PROCESSOR: Part = {
    "type": "TemplateProcessing",
    "single": [{"seq": "A"}],
    "pair": [{"seq": "A"}, {"seq": "B", "type_id": 1}],
}


@dataclass(frozen=True)
class Layout:
    """How a signature's texts become rows."""

    widths: Sequence[int]
    """For each number of tokens up to the bound, the length of a row that holds them."""
    prefix: str
    """What is put before each text. In a pair, that is the first."""
    pad_id: int
    pad_type: int
    pads_on_the_left: bool
    truncates_from_the_left: bool
    may_truncate: bool
    """Whether a text that is over the bound is shortened. Otherwise its request fails."""

    @property
    def bound(self) -> int:
        return len(self.widths) - 1


class Rows(NamedTuple):
    """What a tokenizer gives a function. Each is a matrix with a row for each text, or pair of texts."""

    ids: Tensor
    mask: Tensor
    types: Tensor
    sizes: Tensor
    """A vector of the length that each row would have alone. Past that, it holds padding."""


class _Stretch(NamedTuple):
    """For each row, a run of ids in a vector."""

    start: Tensor
    length: Tensor


def template_of(tokenizer: Part, texts: int) -> list[Part]:
    """The tokenizer's template for one text, or for two."""
    processor = tokenizer["post_processor"] or _NO_PROCESSOR
    if processor["type"] != "TemplateProcessing":
        raise Unsupported(f"the post-processor {processor['type']}")
    return list(processor["pair" if texts > 1 else "single"])


def count_own_tokens(template: Sequence[Part]) -> int:
    """How many places of each row the template takes for itself."""
    return sum(len(item.get("ids", ())) for item in template)


def rows_of(texts: Sequence[Tensor], tokenizer: Part, encoder: Encoder, layout: Layout) -> Rows:
    """The rows for one vector of texts, or for a pair of vectors."""
    graph = texts[0].graph
    is_pair = len(texts) > 1
    template = template_of(tokenizer, len(texts))
    room = layout.bound - count_own_tokens(template)

    row_count = texts[0].size()
    texts = [_within_limit(each) for each in texts]
    if layout.prefix:
        texts[0] = prefixed(texts[0], layout.prefix)
    # In a pair, the whole lengths decide what is kept. One token past the room shows that a text is too long.
    needed = None if is_pair else Needed(room + (not layout.may_truncate), layout.truncates_from_the_left)
    ids, sizes = encoder.tokens(graph.concat(texts), needed)

    if not layout.may_truncate:
        longest = sizes.reshape(len(texts), -1).reduce("Sum").largest()
        message = f"a prompt has more than the {layout.bound} tokens that this model takes, and would lose its end"
        sizes = sizes.checked(longest <= room, message)
    lengths = sizes.reshape(len(texts), -1).unstack(len(texts))
    starts = sizes.running_sum(exclusive=True).reshape(len(texts), -1).unstack(len(texts))
    kept_lengths = _shortened_pair(lengths[0], lengths[1], room) if is_pair else [lengths[0].at_most(room)]
    kept = []
    for start, length, kept_length in zip(starts, lengths, kept_lengths):
        if layout.truncates_from_the_left:
            start = start + length - kept_length
        kept.append(_Stretch(start, kept_length))
    return _fill_template(template, ids, kept, row_count, layout)


def _within_limit(texts: Tensor) -> Tensor:
    message = f"a text has over {MAX_TEXT_BYTES} bytes, which this model's tokenizer does not take"
    return texts.checked(texts.lengths().largest() <= MAX_TEXT_BYTES, message)


def _shortened_pair(first: Tensor, second: Tensor, room: int) -> list[Tensor]:
    """How many tokens each text of a pair keeps.

    The longer gives way, down to half the room. It keeps the odd place; of equals, the second does.
    """
    shorter = first.at_most(second).at_most(room // 2)
    longer = first.at_least(second).at_most(shorter * -1 + room)
    first_is_longer = first > second
    return [first_is_longer.where(longer, shorter), first_is_longer.where(shorter, longer)]


def _fill_template(
    template: Sequence[Part],
    ids: Tensor,
    kept: Sequence[_Stretch],
    row_count: Tensor,
    layout: Layout,
) -> Rows:
    """Lay out the rows. `kept` says, for each text, which of `ids` it has kept.

    Each row is a series of stretches from one pool, which holds the pad id, the template's own ids, and then `ids`.
    """
    graph = ids.graph
    fixed_ids = [layout.pad_id]
    first_token = 1 + count_own_tokens(template)
    stretches = []
    for item in template:
        if "seq" in item:
            text = kept["AB".index(item["seq"])]
            stretches.append(_Stretch(text.start + first_token, text.length))
        else:
            start = graph.full([row_count], len(fixed_ids))
            stretches.append(_Stretch(start, graph.full([row_count], len(item["ids"]))))
            fixed_ids += item["ids"]
    pool = graph.concat([fixed_ids, ids])

    # These have a column for each item of the template.
    starts = graph.stack([stretch.start for stretch in stretches], axis=1)
    lengths = graph.stack([stretch.length for stretch in stretches], axis=1)
    ends_in_row = lengths.running_sum(axis=1)
    shifts = starts - ends_in_row + lengths  # From a place in the row to its place in the pool.

    # These have a column for each place of the rows. Padding belongs to an item past the template's last.
    counts = ends_in_row.reduce("Max", 1)
    sizes = graph.constant(list(layout.widths))[counts]
    columns = graph.full([row_count, 1], 0) + graph.range(sizes.largest(layout.widths[0]))
    if layout.pads_on_the_left:
        columns = columns - (sizes - counts).reshape(-1, 1)
        columns = (columns < 0).where(layout.bound, columns)
    items = arrays.how_many_reached(ends_in_row, columns)
    mask = items < len(template)
    flat_items = items.at_most(len(template) - 1) + graph.range(row_count).reshape(-1, 1) * len(template)
    places_in_pool = mask.where(shifts.reshape(-1)[flat_items] + columns, 0)
    type_of_item = [item.get("type_id", 0) for item in template]
    return Rows(pool[places_in_pool], mask, graph.constant([*type_of_item, layout.pad_type])[items], sizes)
