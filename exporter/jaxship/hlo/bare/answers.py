"""What jaxlib's XLA answers for a StableHLO file, before any rewrite for a target."""

import itertools

import numpy as np

from jaxship.core import DEFAULT_SIGNATURE, JaxshipError, samples
from jaxship.formats import Probe
from jaxship.hlo import cost
from jaxship.hlo.bare.reading import BareModule
from jaxship.hlo.rewrites import sharding
from jaxship.jax_compat import foreign, ir, mlir

_SIZES = (4, 12, 1, 2, 3, 8, 16, 32, 64, 128, 224, 256)
"""Tried in turn for all symbolic dimensions at once, since the file does not say which sizes are valid."""
_PROBES = 2
_MAX_REQUEST_BYTES = 2**31


def probes(bare: BareModule) -> list[Probe]:
    """Synthetic requests that the module takes. Each has its answer, unless jaxlib cannot compile the module."""
    request = bare.signature.request
    candidates = (_probe(bare, size) for size in (_SIZES if request.variables else _SIZES[:1]))
    found = list(itertools.islice(filter(None, candidates), _PROBES))
    if not found:
        raise JaxshipError(
            f"cannot make up inputs for {bare.stored.name}",
            fix="retarget it without --verify, and give inputs to jaxship run",
        )
    return found


def _probe(bare: BareModule, size: int) -> Probe | None:
    """A request in which each symbolic dimension has this size. None if the module does not take it."""
    request = bare.signature.request
    sizes = dict.fromkeys(request.variables, size)
    if request.nbytes(sizes) > _MAX_REQUEST_BYTES:
        return None
    module = bare.module.copy()
    if sharding.is_annotated(module):
        sharding.remove_sharding(module, ())
    cost.specialize(module, bare.stored, [list(spec.shape(sizes)) for spec in request.inputs.values()])
    with mlir.diagnostics(module.context):
        try:
            static = mlir.refine_shapes(module.mlir) if module.is_polymorphic() else module.mlir
        except (ValueError, RuntimeError, ir.MLIRError):
            return None
        inputs = samples.seeded(request, sizes, gentle=True)
        try:
            results = foreign.run_on_the_cpu(static, list(inputs.values()) or [np.zeros((), np.float32)])
        except (ValueError, RuntimeError):
            return Probe(DEFAULT_SIGNATURE, inputs)
    return Probe(DEFAULT_SIGNATURE, inputs, dict(zip(bare.signature.outputs, results)))
