"""`CompileOptions`: what decides the modules and variables that a model compiles to.

Options are declared in `jaxship_versions.options`. Each field of its `PassOptions` is an attribute here.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxship.core import dtypes
from jaxship.core.buckets import Buckets, parse_buckets
from jaxship.core.dtypes import DType
from jaxship_versions import Settings
from jaxship_versions.errors import UsageError
from jaxship_versions.options import ExportOptions, PassOptions

INT8 = np.dtype(np.int8)


@dataclass(frozen=True)
class CompileOptions(PassOptions):
    """The user's `PassOptions`, with the resolved settings and what follows from the other options."""

    settings: Settings
    _: KW_ONLY
    weights_dtype: DType | None = None
    """A narrower type to store floating weights in."""
    host_weights: Sequence[str] = ()
    """Patterns for the names of the tables that the graph gathers from, in place of the modules."""
    buckets: Buckets = field(default_factory=Buckets)
    """The user's own buckets. A function that needs concrete sizes is traced at every size up to the last."""
    pads: bool = False
    """Whether the modules are to take padded inputs."""
    joins: bool = False
    """Whether the modules may take many small inputs as one array, and return outputs likewise."""
    batching: bool = False
    """Whether requests are to be merged, where that is safe."""
    self_contained: bool = False
    """Whether each module holds its weights, as constants, and names its results."""
    dump: Path | None = None
    """The declared option, which is a `Path` once it has been parsed."""

    @classmethod
    def of(cls, options: ExportOptions, settings: Settings) -> Self:
        is_turned_off = options.no_buckets or options.buckets is False
        given = parse_buckets(None if isinstance(options.buckets, bool) else options.buckets, options.pad_values)
        if is_turned_off and given.edges:
            raise UsageError("--no-buckets turns padding off, so it cannot go with --bucket", fix="leave one out")
        return cls(
            settings,
            weights_dtype=_parse_weights_dtype(options.weights_dtype),
            host_weights=options.host_weights or (),
            buckets=given,
            pads=not is_turned_off,
            joins=True,
            batching=options.batching,
            self_contained=options.format != "savedmodel",
            **options.keywords(PassOptions),
        )


def _parse_weights_dtype(given: Any) -> DType | None:
    if given is None:
        return None
    name = given if isinstance(given, str) else np.dtype(given).name
    dtype = dtypes.parse_dtype(name)
    if dtype not in (*dtypes.HALF_FLOATS, INT8):
        raise UsageError(f"weights can be stored as bfloat16, float16 or int8, not {dtype}")
    return dtype
