"""How a batch hands its results to its requests: through tables, under tickets that no two requests share.

Each request draws a number from a counter, which gives it a range of tickets, one for each row. The batcher may split
a request into pieces that go in different batches. A batch stores each piece's results under the ticket of its first
row, rounded up to a multiple of `step`. Only a request's first and last piece can have under `step` rows, so no two
pieces get one key, and a request knows which keys to ask for. A piece that was not computed is simply not there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxship.core import DType
from jaxship.formats import tensors
from jaxship.formats.graph import INT, INT32, Graph, Opaque, Tensor

MOST_PIECES = 8
"""A request looks up this many keys, so one of more rows than they can hold is not queued."""
KEPT_REQUESTS = 256
"""A request that has given up may never collect its results. They go once this many later ones have been answered."""

_TABLE_TYPES: dict[str, Any] = {"Tin": INT, "Tout": Opaque.VARIANT}


@dataclass(frozen=True)
class Answers:
    """The counter and the tables of one signature. Its methods add nodes that use them."""

    name: str
    """It names the resources, so each signature has its own."""
    step: int
    """No full batch has fewer rows."""

    @property
    def most_rows(self) -> int:
        return (MOST_PIECES - 1) * self.step + 1

    @property
    def _tickets_per_request(self) -> int:
        return MOST_PIECES * self.step

    def draw_ticket(self, host: Graph) -> Tensor:
        """The first ticket of the request that is being served."""
        attrs = {"dtype": INT, "shape": tensors.shape_proto(()), "shared_name": f"{self.name}_requests"}
        counter = host.call("VarHandleOp", [], Opaque.RESOURCE, **attrs)
        host.add_initializer(host.add("AssignVariableOp", [counter, 0], dtype=INT))
        last_number = int(np.iinfo(INT).max) // self._tickets_per_request
        number = host.call("ResourceCountUpTo", [counter], INT, limit=last_number, T=INT)
        return number * self._tickets_per_request

    def is_among_the_first(self, first_ticket: Tensor, count: int) -> Tensor:
        """Whether the request with this ticket is one of the first `count` since the model was loaded."""
        return first_ticket < count * self._tickets_per_request

    def is_idle(self, first_ticket: Tensor) -> Tensor:
        """Whether the latest request to be answered is the one just before that with this ticket."""
        host = first_ticket.graph
        latest = self._latest(host)
        host.initialize_once("AssignVariableOp", [latest, 0], dtype=INT)
        answered = host.call("ReadVariableOp", [latest], INT, dtype=INT)
        return (answered + self._tickets_per_request).equals(first_ticket)

    def note_answered(self, first_ticket: Tensor, after: Sequence[str]) -> str:
        """A node that records for `is_idle` that a request has its answer."""
        host = first_ticket.graph
        return host.add("AssignVariableOp", [self._latest(host), first_ticket], after=after, dtype=INT)

    def _latest(self, host: Graph) -> Tensor:
        attrs = {"dtype": INT, "shape": tensors.shape_proto(()), "shared_name": f"{self.name}_answered"}
        return host.call("VarHandleOp", [], Opaque.RESOURCE, **attrs)

    def store(self, tickets: Tensor, results: Sequence[Tensor]) -> list[str]:
        """In a batch, put each piece of each result in its table. Returns the nodes that must run."""
        graph = tickets.graph
        real, _ = graph.calls("Unique", [tickets], [INT, INT32], T=INT)  # The padding repeats the first row.
        requests = real // self._tickets_per_request
        _, _, lengths = graph.calls("UniqueWithCounts", [requests], [INT] * 3, T=INT, out_idx=INT)
        boundaries = graph.concat([[0], lengths.running_sum()])
        first_tickets = real[lengths.running_sum(exclusive=True)]
        keys = (first_tickets + (self.step - 1)) // self.step * self.step
        oldest_kept = real.reduce("Min") - KEPT_REQUESTS * self._tickets_per_request
        effects = []
        for index, result in enumerate(results):
            table = self._table(graph, index)
            pieces = _encode([boundaries], result.head(real.size()))
            effects.append(_remove_older(table, oldest_kept))
            effects.append(graph.add("LookupTableInsertV2", [table, keys, pieces], **_TABLE_TYPES))
        return effects

    def collect(self, first_ticket: Tensor, empty_results: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Take a request's pieces out of the tables. Returns each result, and how many rows the shortest has.

        `empty_results` have each result's shape, but no rows.
        """
        graph = first_ticket.graph
        keys = first_ticket + np.arange(MOST_PIECES) * self.step
        results = []
        row_counts = []
        removals = []
        for index, empty in enumerate(empty_results):
            table = self._table(graph, index)
            pieces = graph.call("LookupTableFindV2", [table, keys, _encode([], empty)], Opaque.VARIANT, **_TABLE_TYPES)
            boundaries, result = _join(pieces, empty.dtype)
            results.append(result)
            row_counts.append(boundaries[MOST_PIECES])
            removals.append(graph.add("LookupTableRemoveV2", [table, keys.after(pieces.node)], Tin=INT))
        fewest = row_counts[0] if len(row_counts) == 1 else graph.stack(row_counts).reduce("Min")
        return results, fewest.after(*removals)

    def _table(self, graph: Graph, index: int) -> Tensor:
        """One output's table. A batch finds it by name: given its handle, BatchFunction would be placed on the CPU."""
        attrs = {"key_dtype": INT, "value_dtype": Opaque.VARIANT, "shared_name": f"{self.name}_answers_{index}"}
        return graph.call("MutableHashTableV2", [], Opaque.RESOURCE, **attrs)


def _remove_older(table: Tensor, oldest_kept: Tensor) -> str:
    graph = table.graph
    keys, _ = graph.calls("LookupTableExportV2", [table], [INT, Opaque.VARIANT], Tkeys=INT, Tvalues=Opaque.VARIANT)
    abandoned = keys[(keys < oldest_kept).nonzero()]
    return graph.add("LookupTableRemoveV2", [table, abandoned], Tin=INT)


def _encode(boundaries: Sequence[Tensor], rows: Tensor) -> Tensor:
    """A table holds scalars, and a variant is one. With `boundaries`, there is one for each piece of the rows."""
    attrs = {"RAGGED_RANK": len(boundaries), "Tvalues": rows.dtype, "Tsplits": INT, "batched_input": bool(boundaries)}
    return rows.graph.call("RaggedTensorToVariant", [*boundaries, rows], Opaque.VARIANT, **attrs)


def _join(pieces: Tensor, dtype: DType) -> list[Tensor]:
    """Where each piece starts and ends, and the rows of them all."""
    attrs = {"input_ragged_rank": 0, "output_ragged_rank": 1, "Tvalues": dtype, "Tsplits": INT}
    return pieces.graph.calls("RaggedTensorFromVariant", [pieces], [INT, dtype], **attrs)
