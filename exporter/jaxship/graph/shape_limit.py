"""A limit on the shapes that clients can make a server compile, for a signature that cannot pad every request.

XLA keeps what it has compiled for good, so without a limit new shapes would in the end use up the process's memory
mappings, and stop it. Past the limit, a request of a new shape fails, and those of known shapes go on.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxship.core.dims import Size
from jaxship.formats.graph import INT, Opaque
from jaxship.graph.shapes import Shapes
from jaxship_versions import Target

_MAPPINGS_OF_A_PROCESS = 65530  # Linux's default.
_SHARES = 3  # Two versions are loaded during a rollout, and the server needs some too.
_MOST_SHAPES = 4096  # Each also keeps megabytes of memory.
_FACTOR_BYTES = 3  # So that no sum of products with sizes overflows.


def most_shapes(target: Target) -> int:
    """How many shapes one module may be compiled for, under the XLA flags that `deploy` sets."""
    return min(_MOST_SHAPES, _MAPPINGS_OF_A_PROCESS // (_SHARES * target.mappings_per_shape))


@dataclass(frozen=True)
class ShapeLimit:
    """The table of the shapes that one module has been called with."""

    module: str
    most: int

    def admit(self, shapes: Shapes, sizes: Mapping[str, Size], after: Sequence[str]) -> str:
        """A node that notes the sizes which the module is about to be called with, or fails the request."""
        host = shapes.graph
        factors = [int.from_bytes(hashlib.sha256(name.encode()).digest()[:_FACTOR_BYTES]) for name in sizes]
        key = (shapes.vector(list(sizes.values())).after(*after) * factors).reduce("Sum")
        attrs = {"key_dtype": INT, "value_dtype": INT, "shared_name": f"{self.module}_shapes"}
        table = host.call("MutableHashTableV2", [], Opaque.RESOURCE, **attrs)

        is_known = host.call("LookupTableFindV2", [table, key, 0], INT, Tin=INT, Tout=INT).equals(1)
        has_room = host.call("LookupTableSizeV2", [table], INT) < self.most
        message = (
            f"this model has been compiled for {self.most} shapes, and takes no new one until it is loaded again; "
            "send a size that was sent before"
        )
        check = host.require(is_known | has_room, [message.encode()])
        return host.add("LookupTableInsertV2", [table, key, 1], after=[check], Tin=INT, Tout=INT)
