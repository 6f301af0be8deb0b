"""JAX's answers, on the CPU, whose arithmetic is that of the runtimes we compare with."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxship.analysis.memory import Footprint
from jaxship.analysis.rounding import Decisions
from jaxship.capture import attention, closures, one_device, trees
from jaxship.capture import trace as tracing
from jaxship.capture.weights import memory
from jaxship.capture.weights.registry import is_key
from jaxship.core import dtypes, samples, user_code
from jaxship.core.dtypes import Array
from jaxship.core.names import row_sizes
from jaxship.core.sources import Converted, Source
from jaxship.core.user_code import hand_over
from jaxship.ir.builder import expanded
from jaxship.ir.records import Operation, Region
from jaxship.jax_compat import any_size, exports, jaxprs, meshes
from jaxship.lower import lowerings
from jaxship.lower.compiled import Compiled, Entry
from jaxship.passes import bfloat16_products, quantizing
from jaxship.reference import large_tables, ragged
from jaxship.reference.nudging import Nudged
from jaxship_versions import PLATFORM_CHECK
from jaxship_versions.errors import JaxshipError

Arrays: TypeAlias = Mapping[str, Array]
_Function: TypeAlias = Callable[[Sequence[jax.Array], Sequence[jax.Array]], object]
"""Takes the weights and then the inputs, and returns the outputs by name."""

_NOISE_SEEDS = 4
# With a result this large, the runs for those seeds take longer than optimizing them does.
_WORTH_OPTIMIZING_BYTES = 2**20
_WORTH_OPTIMIZING_WEIGHTS = 2**27
_GOLDEN_RATIO_MULTIPLIER = np.uint32(2654435761)  # Scrambles the bits of a float.
_DROPPED_BITS = 20  # What is left is small enough for an accurate sine.


class _Kind(enum.Enum):
    """The functions that are compiled for one signature."""

    OWN = enum.auto()
    STORED_WEIGHTS = enum.auto()
    TRACED = enum.auto()
    WITHOUT_INFINITIES = enum.auto()
    NUDGED = enum.auto()
    NOISE = enum.auto()


class Reference:
    """JAX's answers for one signature. `values` holds the weights that have been read, for all signatures.

    With `blank_tables`, large host tables in files are taken to hold zeros, so that they need not be read.
    """

    def __init__(
        self, entry: Entry, compiled: Compiled, values: dict[Source, Array], *, blank_tables: bool = False
    ) -> None:
        self._blank_tables = blank_tables
        self._tables = {*compiled.host_tables, *(compiled.variables[table].origin for table in compiled.host_tables)}
        self._entry = entry
        self._trace = entry.trace
        self._variables = compiled.variables
        self._values = values
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        self.approximate = compiled.approximate
        """Whether the exported model computes with fewer bits than the function, so that it has answers of its own."""
        has_8_bit_weights = quantizing.PASS.name in compiled.passes
        self.rounds_products = bfloat16_products.PASS.name in compiled.passes and not has_8_bit_weights
        """Whether it multiplies in bfloat16 where the function does in float32, and loses no more than that."""
        stamp = compiled.settings.stamp
        self.for_a_gpu = stamp.platforms != ("cpu",) or stamp.disables(PLATFORM_CHECK)
        """Whether the exported model may run on another device than a CPU."""
        self.emulated = False
        """Whether the function needs devices that this host lacks, so that its answers come from our rewriting."""

    def answer(self, inputs: Arrays, *, hurried: bool = False) -> dict[str, Array]:
        """The answer of the user's own function and objects. `hurried` compiles faster, and may round differently."""
        function, weights = self._own
        if not self.emulated:
            try:
                return self._call(_Kind.OWN, function, weights, inputs, hurried)
            except JaxshipError:
                if not self._trace.spread:
                    raise
                self.emulated = True
        return self._call(_Kind.OWN, functools.partial(one_device.call, function), weights, inputs, hurried)

    @functools.cached_property
    def _own(self) -> tuple[_Function, list[Any]]:
        """The user's function and its weights, as under `jax.jit`: arrays are arguments, the rest is closed over."""
        callee = self._trace.own()
        used = set(self._trace.region.sources())
        used |= {source.source for source in used if isinstance(source, Converted)}
        try:
            leaves, structure = jax.tree.flatten(callee.weights)
            rebuild = structure.unflatten
        except (TypeError, ValueError):  # JAX cannot sort keys of mixed types, so the user cannot have either.
            paths, rebuild = trees.flatten(callee.weights)
            leaves = [leaf for _, leaf in paths]

        arrays = {}
        for index, leaf in enumerate(leaves):
            array = self._on_host(leaf, used)
            if array is not None:
                arrays[index] = array

        def function(weights: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> object:
            given = list(leaves)
            for index, weight in zip(arrays, weights):
                given[index] = tracing.restore(leaves[index], weight)
            with attention.standing_in():
                return callee.call(rebuild(given), arguments)

        return function, list(arrays.values())

    def _on_host(self, leaf: Any, used: set[Source]) -> object:
        """A weight as an argument that is tied to no device. None for what is not an array of numbers."""
        if isinstance(leaf, jaxprs.Ref):
            leaf = leaf[...]
        elif is_key(leaf):
            leaf = jax.random.key_data(leaf)
        if not memory.is_array(leaf):
            return None
        if isinstance(leaf, Source | np.ndarray | np.generic) and not dtypes.is_numeric(leaf.dtype):
            return None
        if isinstance(leaf, Source):
            if leaf in used:
                return self._read(leaf)
            # If a weight that we leave unread does matter, the answers will differ.
            return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
        if getattr(leaf, "weak_type", False) or (isinstance(leaf, np.ndarray) and leaf.dtype.isnative):
            return leaf
        return memory.source_of(leaf, "").read()

    def _read(self, source: Source) -> Array:
        if source in self._values:
            return self._values[source]
        if source not in self._tables or source.nbytes < large_tables.LARGE_BYTES:
            self._values[source] = source.read()
        elif self._blank_tables and any(leaf is source for _, leaf in trees.flatten(self._trace.own().weights)[0]):
            self._values[source] = large_tables.blank(source)
        else:
            self._values[source] = large_tables.mapped(source)
        return self._values[source]

    def _weights(self, region: Region) -> list[Array]:
        return [self._read(source) for source in region.sources()]

    def _stored_weights(self, region: Region) -> list[Array]:
        return [self._read(self._variables[source].source) for source in region.sources()]

    def _restored(self, region: Region, stored: Sequence[jax.Array]) -> dict[Source, jax.Array]:
        return {source: self._variables[source].restore(array) for source, array in zip(region.sources(), stored)}

    def _named(self, results: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return dict(zip(self._trace.outputs, results))

    def answer_with_stored_weights(self, inputs: Arrays) -> dict[str, Array]:
        """The answer of the region after the passes, with each weight rounded as it is stored."""
        region = self._entry.region

        def main(stored: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            return self._named(region.run(self._restored(region, stored), arguments))

        return self._run(_Kind.STORED_WEIGHTS, region, main, self._stored_weights(region), inputs)

    def traced_answer(self, inputs: Arrays) -> dict[str, Array]:
        """The answer of the region as it was captured."""
        return self._outputs(_Kind.TRACED, self._trace.region, list(self._trace.outputs), inputs)

    def answer_without_infinities(self, inputs: Arrays) -> dict[str, Array]:
        """The answer with 1 or -1 for each infinity in a weight, or in a constant outside loops and branches."""
        region = self._trace.expanded

        def apply(operation: Operation, operands: list[Any]) -> list[Any]:
            for position, value in enumerate(operation.inputs):
                if value.source is not None or value.constant is not None:
                    operands[position] = _without_infinities(operands[position])
            return operation.apply(operands)

        def main(weights: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            return self._named(region.run(_by_source(region, weights), arguments, apply))

        finite = [np.asarray(_without_infinities(weight)) for weight in self._weights(region)]
        return self._run(_Kind.WITHOUT_INFINITIES, region, main, finite, inputs, hurried=True)

    @functools.cached_property
    def _exported_region(self) -> Region:
        """The region whose near ties are the exported model's."""
        return expanded(self._entry.region) if self.approximate else self._trace.expanded

    @functools.cached_property
    def decisions(self) -> Decisions:
        """Where rounding decides in the exported model."""
        return Decisions(self._exported_region)

    def nudged(self, inputs: Arrays, seed: int, error: float) -> dict[str, Array]:
        """The answer with near ties falling as `seed` has it. See `Nudged`."""
        region = self._exported_region

        def main(values: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            *arrays, seed, error = values
            weights = self._restored(region, arrays) if self.approximate else _by_source(region, arrays)
            return self._named(Nudged(self.decisions, weights, seed, error).run(region, arguments))

        arrays = self._stored_weights(region) if self.approximate else self._weights(region)
        values = [*arrays, np.float32(seed), np.float32(error)]
        return self._run(_Kind.NUDGED, region, main, values, inputs, hurried=self._is_small(inputs))

    def noise(self, inputs: Arrays) -> dict[str, Array]:
        """How far each element of the answer moves when every result on its way is rounded a little differently."""
        still = self._shaken_answer(inputs, seed=0)
        moved = [self._shaken_answer(inputs, seed) for seed in range(1, _NOISE_SEEDS + 1)]
        noise = {}
        for name, array in still.items():
            with np.errstate(all="ignore"):
                distances = [np.abs(answer[name].astype(complex) - array) for answer in moved]
            noise[name] = np.nan_to_num(np.max(distances, 0), nan=0, posinf=0)
        return noise

    def _shaken_answer(self, inputs: Arrays, seed: int) -> dict[str, Array]:
        region = self._trace.expanded

        def main(values: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            *weights, seed = values
            phases = itertools.count()

            def shake(arrays: Sequence[jax.Array]) -> list[jax.Array]:
                return [_shaken(array, seed, next(phases)) for array in arrays]

            def apply(operation: Operation, operands: list[Any]) -> list[jax.Array]:
                results = operation.apply(operands)
                return results if operation.primitive.name in jaxprs.MOVES else shake(results)

            return self._named(region.run(_by_source(region, weights), shake(arguments), apply))

        values = [*self._weights(region), np.float32(seed)]
        return self._run(_Kind.NOISE, region, main, values, inputs, hurried=self._is_small(inputs))

    def _is_small(self, inputs: Arrays) -> bool:
        """Whether a few runs take less time than it would to optimize them."""
        largest = self.footprint.largest_bytes(samples.sizes_of(inputs, self._trace.inputs.request))
        weight_bytes = sum(source.nbytes for source in self._trace.region.sources())
        return largest < _WORTH_OPTIMIZING_BYTES and weight_bytes < _WORTH_OPTIMIZING_WEIGHTS

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(self._trace)

    def _outputs(self, kind: Hashable, region: Region, names: Sequence[str], inputs: Arrays) -> dict[str, Array]:
        def main(weights: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            return dict(zip(names, region.run(_by_source(region, weights), arguments)))

        return self._run(kind, region, main, self._weights(region), inputs, hurried=True)

    def _run(
        self,
        kind: Hashable,
        region: Region,
        main: _Function,
        weights: Sequence[Any],
        inputs: Arrays,
        *,
        hurried: bool = False,
    ) -> dict[str, Array]:
        """Call a function that runs `region`."""
        return self._call(kind, functools.partial(_through_an_export, region, main, weights), weights, inputs, hurried)

    def _call(
        self, kind: Hashable, function: _Function, weights: Sequence[Any], inputs: Arrays, hurried: bool
    ) -> dict[str, Array]:
        """Call a function on a request, or on each row alone if they are ragged."""
        call = functools.partial(self._call_once, kind, function, weights, hurried=hurried)
        if any(row_sizes(name) in inputs for name in self._entry.ragged):
            return ragged.row_by_row(call, self._entry, inputs)
        return call(inputs)

    def _call_once(
        self, kind: Hashable, function: _Function, weights: Sequence[Any], inputs: Arrays, hurried: bool
    ) -> dict[str, Array]:
        """Call a function on the CPU. It is compiled once for each `kind` and each shape of the inputs."""
        arrays = [inputs[leaf.name].astype(leaf.argument_dtype) for leaf in self._trace.inputs.leaves]
        key = (kind, hurried, tuple(array.shape for array in arrays))
        try:
            with contextlib.ExitStack() as contexts:
                contexts.enter_context(exports.on_the_cpu())
                if kind is not _Kind.OWN:  # Only the user's own function may rely on the user's mesh.
                    contexts.enter_context(jax.set_mesh(None))
                if key not in self._compiled:
                    self._compiled[key] = exports.compile_with_rules(
                        function, (weights, arrays), lowerings.reference_rules(), hurried=hurried
                    )
                results = hand_over(self._compiled[key], weights, arrays)
                results = hand_over(jax.block_until_ready, results)
                return {name: np.array(value) for name, value in results.items()}
        except Exception as error:
            if isinstance(error, JaxshipError) or user_code.is_our_bug(error):
                raise
            message = f"JAX cannot run signature {self._trace.name!r} on the CPU to compare with"
            raise user_code.failure(message, error) from error


def _through_an_export(
    region: Region, main: _Function, arrays: Sequence[Any], weights: Sequence[jax.Array], arguments: Sequence[jax.Array]
) -> object:
    """Call `main`, which runs `region`. Only an exported function can be called with symbolic shapes.

    `arrays` are the values of the traced `weights`. The nested weights come first among them, and become constants.
    """
    rules = lowerings.reference_rules() + closures.constant_rules(arrays.__getitem__)
    weight_specs = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
    if any(meshes.names_devices(operation.eqn) for operation in region.operations):
        main = functools.partial(one_device.call, main)  # JAX could not refine the shapes of sharded operations.
    with any_size.standing_in():
        exported = exports.export(main, [weight_specs, region.input_specs()], ["cpu"], rules)
        return exported.call(weights, arguments)


def _by_source(region: Region, weights: Sequence[jax.Array]) -> dict[Source, jax.Array]:
    return dict(zip(region.sources(), weights))


def _without_infinities(x: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(x), np.floating):
        return x
    return jnp.where(jnp.isinf(x), jnp.sign(x), x)


def _shaken(x: jax.Array, seed: jax.Array, phase: int) -> jax.Array:
    """Move floats by up to two units in the last place, unless `seed` is zero. Whole numbers, as in a mask, stay."""
    is_array = isinstance(getattr(x, "dtype", None), np.dtype) and not isinstance(x, jax.Ref)
    if not is_array or not dtypes.is_inexact(x.dtype) or x.dtype.itemsize < 2:
        return x
    size = jnp.abs(x).astype(np.float32)
    scrambled = (jax.lax.bitcast_convert_type(size, np.uint32) * _GOLDEN_RATIO_MULTIPLIER) >> _DROPPED_BITS
    shift = 2 * float(jnp.finfo(x.dtype).eps) * jnp.sin(seed * (scrambled.astype(np.float32) + phase))
    return jnp.where(size == jnp.round(size), x, x + x * shift.astype(x.dtype))
