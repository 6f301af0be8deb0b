"""Programs that others wrote: reading any form of MLIR, running it as it is, and calling an export on one device."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax._src.export._export import _ensure_backends_initialized
from jax._src.interpreters.mlir import module_to_bytecode
from jax._src.lib import _jax
from jax.export import Exported
from jaxlib.mlir import ir

from jaxship.core import Array
from jaxship.jax_compat import meshes, mlir


def parse(data: bytes, context: ir.Context) -> ir.Module:
    """A module from text or bytecode, be its ops StableHLO's versioned ones or the plain ones."""
    # jaxlib has no call that loads the dialects of versioned ops and quantized types. A pass loads those that it needs.
    mlir.run_passes(ir.Module.parse("", context), "stablehlo-legalize-to-vhlo", "vhlo-legalize-to-stablehlo")
    module = ir.Module.parse(data, context)
    if any(op.operation.name.startswith("vhlo.") for op in module.body.operations):
        return mlir.deserialize(data, context)
    return module


def without_mhlo(module: ir.Module) -> ir.Module:
    """The same program with StableHLO's ops in place of those of MHLO, its forerunner."""
    return parse(_jax.mlir.mhlo_to_stablehlo(module_to_bytecode(module)), module.context)


def run_on_the_cpu(module: ir.Module, arguments: Sequence[Array]) -> list[Array]:
    """The results of a static module, from jaxlib's XLA, with jaxlib's own kernels."""
    _ensure_backends_initialized(("cpu",))
    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(module_to_bytecode(module), _jax.DeviceList((device,)))
    with jax.enable_x64(True):
        results = executable.execute([jax.device_put(argument, device) for argument in arguments])
        return [np.asarray(result) for result in results]


def on_one_device(exported: Exported) -> Exported:
    """An export whose arguments and results are whole arrays on one device.

    Its module is unchanged. That is written for the whole arrays too, unless it has per-device code.
    """
    unplaced_inputs = (None,) * len(exported.in_avals)
    unplaced_outputs = (None,) * len(exported.out_avals)
    return dataclasses.replace(
        exported,
        nr_devices=1,
        in_avals=tuple(map(meshes.unsharded, exported.in_avals)),
        out_avals=tuple(map(meshes.unsharded, exported.out_avals)),
        in_shardings_hlo=unplaced_inputs,
        out_shardings_hlo=unplaced_outputs,
        _in_named_shardings=unplaced_inputs,
        _out_named_shardings=unplaced_outputs,
    )
