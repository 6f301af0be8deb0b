"""The pass for `--host-weights`, which parts each signature into the host's gathers and the module's program.

It runs before the others, so that they see the rows as further inputs, and never meet the tables.
"""

import dataclasses
import fnmatch
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxship.capture.boundary import Input
from jaxship.capture.trace import Captured, Trace
from jaxship.core import JaxshipError, RequestSpec, Source, UsageError, dtypes, suggest
from jaxship.core.options import CompileOptions
from jaxship.ir import builder
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import dimensions, exports, jaxprs
from jaxship.passes import host_gathers, host_tables
from jaxship.passes.host_tables import HostTable
from jaxship.passes.variables import Variable

NAME = "host_weights"
DESCRIPTION = "Gather from the tables of `--host-weights` in the graph, and give the module only their rows."

_MOST_CONSTANT_BYTES = 2**20  # Of a weight that ids are computed with, such as offsets. The graph holds a copy.
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Fetching:
    """What the host does for one signature, and what is left for its module."""

    host: Region
    """From the function's inputs to the rows. Its only weights are the tables, which plain gathers take."""
    kept: Mapping[str, Value]
    """The function's inputs that the module takes too."""
    trace: Trace
    """The module's part. It takes those, and then the rows."""

    def whole(self, module: Region) -> Region:
        """The region of the whole function, around the module's after the passes."""
        joined = module.substituted(dict(zip(module.inputs, [*self.kept.values(), *self.host.outputs], strict=True)))
        operations = [*self.host.operations, *joined.operations]
        return Region(self.host.inputs, operations, joined.outputs, module.nested_weights)


@dataclass(frozen=True)
class Hosted:
    """A captured model without its host tables."""

    captured: Captured
    fetching: Mapping[str, Fetching]
    """For each signature that reads one."""
    variables: Mapping[Source, Variable]
    """The tables as they are stored."""
    approximate: bool


def split(captured: Captured, options: CompileOptions) -> Hosted:
    """Take the tables that `options` name out of every signature."""
    tables = _tables(captured, options)
    variables = {}
    for table in tables.values():
        for stored, suffix in zip(table.stored, ("", ":scale")):
            variables[stored] = Variable(table.name + suffix, stored, stored.dtype, table.original, ())
    fetching = {}
    traces = dict(captured.traces)
    for name, trace in captured.traces.items():
        if not tables.keys().isdisjoint(trace.region.sources()):
            fetching[name] = _split(trace, host_gathers.with_plain_gathers(trace.region, tables), variables, captured)
            traces[name] = fetching[name].trace
    approximate = variables.keys() != tables.keys()
    return Hosted(dataclasses.replace(captured, traces=traces), fetching, variables, approximate)


def _tables(captured: Captured, options: CompileOptions) -> dict[Source, HostTable]:
    names: dict[Source, str] = {}
    for trace in captured.traces.values():
        names |= {source: captured.weights.name(source) for source in trace.region.sources()}
    tables = {}
    for pattern in options.host_weights:
        matching = [source for source, name in names.items() if _matches(name, pattern)]
        if not matching:
            largest = sorted(names, key=lambda source: -source.nbytes)[:_NAMES_SHOWN]
            raise UsageError(
                f"no weight matches --host-weights {pattern!r}{suggest(pattern, names.values())}",
                detail=f"the largest weights are {[names[source] for source in largest]}",
                fix="give a weight's name or a part of its path, in which * stands for anything",
            )
        for source in matching:
            if not dtypes.in_tensorflow(source.dtype):
                raise JaxshipError(f"weight {names[source]!r} is {source.dtype}, which TensorFlow cannot gather from")
            tables[source] = host_tables.stored_as(names[source], source, options.weights_dtype)
    return tables


def _matches(name: str, pattern: str) -> bool:
    """Whether a pattern fits a run of a name's parts, which dots or slashes divide."""
    path = "/" + name.replace(".", "/") + "/"
    return name == pattern or fnmatch.fnmatchcase(path, f"*/{pattern.replace('.', '/').strip('/')}/*")


def _split(trace: Trace, region: Region, tables: Mapping[Source, Variable], captured: Captured) -> Fetching:
    gathers = [operation for operation in region.operations if any(x.source in tables for x in operation.inputs)]
    fetched = {}
    for gather in gathers:
        (rows,) = gather.outputs
        fetched[rows] = Value(jaxprs.ShapedArray(rows.shape, rows.aval.dtype), from_inputs=True)
    others = [operation for operation in region.operations if operation not in gathers]
    module = region.with_operations(others).substituted(fetched).pruned()
    used = set(module.used_values())
    fetched = {rows: argument for rows, argument in fetched.items() if argument in used}

    inputs = trace.inputs
    rows_leaves = []
    free_names = (f"rows {number}" for number in itertools.count(1) if f"rows {number}" not in inputs.request.inputs)
    for name, rows in zip(free_names, fetched):
        rows_leaves.append(Input(name, inputs.spec_of(rows.aval), rows.aval.dtype))
    kept = _kept(inputs.leaves, region.inputs, used, rows_leaves)
    leaves = (*(leaf for leaf in inputs.leaves if leaf.name in kept), *rows_leaves)
    request = RequestSpec({leaf.name: leaf.spec for leaf in leaves}, inputs.request.constraints)
    module_trace = dataclasses.replace(
        trace,
        inputs=dataclasses.replace(inputs, leaves=leaves, request=request),
        region=dataclasses.replace(module, inputs=[*kept.values(), *fetched.values()]),
    )
    without_effects = [operation for operation in region.operations if not operation.eqn.effects]
    host = builder.expanded(Region(region.inputs, without_effects, list(fetched)).pruned())
    return Fetching(_with_constants(host, tables, captured), kept, module_trace)


def _kept(
    leaves: Sequence[Input], values: Sequence[Value], used: set[Value], rows: Sequence[Input]
) -> dict[str, Value]:
    """The inputs that the module needs: for their elements, or for a size that the rows do not have."""
    known = {dim for leaf in rows for dim in leaf.spec.dims}
    kept = {}
    for leaf, value in zip(leaves, values):
        if value in used or not known.issuperset(leaf.spec.variables):
            kept[leaf.name] = value
    return kept


def _with_constants(host: Region, tables: Mapping[Source, Variable], captured: Captured) -> Region:
    """The host's region, with a constant for each small weight and for all that follows from constants alone."""
    constants: dict[Value, Value] = {}
    operations = []
    for operation in host.operations:
        for value in operation.inputs:
            if value.source is not None and value.source not in tables and value not in constants:
                constants[value] = Value(value.aval, constant=_small_weight(value.source, operation, captured))
        operation = operation.substituted(constants)
        if not _is_constant(operation):
            operations.append(operation)
            continue
        with exports.on_the_cpu():
            results = operation.apply([value.constant for value in operation.inputs])
        for value, result in zip(operation.outputs, results):
            constants[value] = Value(value.aval, constant=np.asarray(result))
    return host.with_operations(operations)


def _is_constant(operation: Operation) -> bool:
    if operation.primitive.name == "dim_as_value" or any(value.constant is None for value in operation.inputs):
        return False
    are_plain = all(isinstance(getattr(value.aval, "dtype", None), np.dtype) for value in operation.outputs)
    return are_plain and not any(dimensions.is_symbolic(size) for value in operation.outputs for size in value.shape)


def _small_weight(source: Source, user: Operation, captured: Captured) -> np.ndarray:
    if source.nbytes > _MOST_CONSTANT_BYTES:
        name = captured.weights.name(source)
        raise JaxshipError(
            "the host cannot compute the ids of a table that stays in its memory",
            detail=f"they follow from weight {name!r}, which is on the device",
            location=user.location,
            fix=f"add --host-weights {name!r}",
        )
    return source.read()
