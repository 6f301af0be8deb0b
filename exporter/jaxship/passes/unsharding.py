"""The pass for a function that says on which devices its weights and activations lie, as large models do.

A served model runs on one device, so those statements do nothing. But other passes cannot follow a weight through one.
"""

import dataclasses
import functools

import jax

from jaxship.capture import one_device
from jaxship.ir import builder
from jaxship.ir.records import Operation, Program, Region
from jaxship.jax_compat import meshes
from jaxship.passes import opening
from jaxship.passes.base import Context, Pass


def drop_shardings(program: Program, context: Context) -> Program:
    """Trace a function again without its shardings, where they would hide a weight from the passes that follow."""
    return program.map(_of_signature)


def _hides_a_weight(operation: Operation) -> bool:
    return any(value.from_weights for value in operation.inputs) and meshes.names_devices(operation.eqn)


def _of_signature(region: Region) -> Region:
    if not any(map(_hides_a_weight, region.operations)):
        return region
    sources = list(dict.fromkeys(value.source for value in region.used_values() if value.source is not None))
    weights = [builder.weight(source) for source in sources]
    inputs = [dataclasses.replace(value, aval=meshes.unsharded(value.aval)) for value in region.inputs]

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return region.run(dict(zip(sources, arrays)), arrays[len(sources) :])

    again = builder.traced(functools.partial(one_device.call, function), weights + inputs, region.operations[0])
    return Region(inputs, again.operations, again.outputs, region.nested_weights).pruned()


PASS = Pass(name="drop_shardings", applies=opening.PASS.applies, run=drop_shardings)
