"""The stage that takes serialized `tf.Example`s, with one feature for each input."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxship.core import Array, DType, RequestSpec, TensorSpec, UsageError, dims, dtypes, names
from jaxship.core.dims import Constraint, Dim
from jaxship.features.stages import OwnStage
from jaxship.formats import examples, tensors
from jaxship.formats.graph import INT, INT32, STRING, Graph, Tensor
from jaxship.formats.meta_graph import MetaGraph
from jaxship.graph.sizes import GraphSizes

_SAMPLE_LENGTHS = (2, 0, 3)
_LONGEST_SAMPLE = 4096


def rows_of(request: RequestSpec, defaulted: Sequence[str] = ()) -> Dim:
    """The dimension that counts the records: the first symbolic one that an input starts with, or else a fixed one."""
    specs = {name: spec for name, spec in request.inputs.items() if spec.dims}
    symbolic = [spec.dims[0] for spec in specs.values() if isinstance(spec.dims[0], str)]
    fixed = [spec.dims[0] for name, spec in specs.items() if name not in defaulted]
    if not symbolic and not fixed:
        raise UsageError("each tf.Example is one row, and no input has rows", fix="declare them as in 'age=f32[b]'")
    return (symbolic or fixed)[0]


def own_constraints(request: RequestSpec, name: str) -> list[Constraint]:
    """The constraints on a variable alone."""
    return [constraint for constraint in request.constraints if constraint.variables == [name]]


class ExampleParser(OwnStage):
    """A `Stage` that fills the inputs in `wanted` from records.

    `defaults` are for one row's missing feature, or for the whole of an input that has no rows. A feature of variable
    length is padded to the longest in its request, with its value in `fillings` or else with nothing.
    """

    def __init__(self, wanted: RequestSpec, defaults: Mapping[str, object], fillings: Mapping[str, Array]) -> None:
        self.wanted = wanted
        self._rows = rows_of(wanted, list(defaults))
        self._fillings = fillings
        self._dense: dict[str, Array | None] = {}
        """The features of fixed length, with their defaults."""
        self._lengths: dict[str, str] = {}
        """The other features, with the dimension that each varies along."""
        self.constants: dict[str, Array] = {}
        """The inputs that have no rows."""
        for name, spec in wanted.inputs.items():
            self._add_input(name, spec, defaults.get(name))

        of_rows = [each for each in wanted.constraints if set(each.variables) <= set(dims.variables(self._rows))]
        request = RequestSpec({names.EXAMPLES_INPUT: TensorSpec(STRING, (self._rows,))}, tuple(of_rows))
        super().__init__(request, wanted.inputs, [])
        self.ragged = list(dict.fromkeys(self._lengths.values()))
        self._row_constraints = [each for each in wanted.constraints if set(each.variables) <= set(self.ragged)]
        self.results_fit = set(wanted.constraints) <= {*of_rows, *self._row_constraints}

    def _add_input(self, name: str, spec: TensorSpec, default: object) -> None:
        refusal = f"input {name!r} ({spec}) cannot be a feature of a tf.Example"
        if spec.dims[:1] != (self._rows,):
            if default is None or spec.variables:
                fix = f"start its shape with {self._rows}, or give it a fixed shape and a --default"
                raise UsageError(refusal, detail="each record is one row, and this input has no rows", fix=fix)
            self.constants[name] = _default(name, default, spec)
            return
        if examples.carrier(spec.dtype) is None:
            raise UsageError(refusal, detail="a feature holds strings, floats or integers")
        row = TensorSpec(spec.dtype, spec.dims[1:])
        if not row.variables:
            self._dense[name] = None if default is None else _default(name, default, row)
            return
        length, *rest = row.dims
        if row.variables != [length] or length in (self._rows, *rest) or not all(isinstance(n, int) for n in rest):
            fix = f"declare it as in [{self._rows},h] or [{self._rows},h,4]"
            raise UsageError(refusal, detail="a feature is a flat list, so only its first length can vary", fix=fix)
        if default is not None:
            raise UsageError(f"input {name!r} ({spec}) cannot have a default: where it is missing, it is empty")
        self._lengths[name] = str(length)

    def _carrier(self, name: str) -> DType:
        carrier = examples.carrier(self.outputs[name].dtype)
        assert carrier is not None
        return carrier

    def _item_shape(self, name: str) -> list[int]:
        """The shape of a fixed feature, or of one step of another."""
        first_fixed = 2 if name in self._lengths else 1
        return [int(size) for size in self.outputs[name].dims[first_fixed:]]

    def _filling(self, name: str) -> Array:
        nothing = b"" if self._carrier(name) == STRING else 0
        return np.array(self._fillings.get(name, nothing), self._carrier(name))

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        host = meta.graph.host
        parsed = self._parse(host, tensors[names.EXAMPLES_INPUT], after)
        count = len(self._lengths)
        dense = parsed[: len(self._dense)]
        values = parsed[len(dense) : len(dense) + count]
        splits = parsed[len(dense) + count :]

        results = {name: host.constant(value) for name, value in self.constants.items()}
        for name, tensor in zip(self._dense, dense):
            results[name] = self._narrowed(name, tensor)
        boundaries, checks = self._steps(dict(zip(self._lengths, splits)))
        sizes = {length: ends.window([1], [-1]) - ends.head(-1) for length, ends in boundaries.items()}
        for constraint in self._row_constraints:
            if constraint != Constraint(constraint.left, ">=", "0"):
                holds = constraint.holds(sizes, GraphSizes(host)).reduce("All", after=checks)
                checks = [host.require(holds, [self._breaks(constraint).encode()])]
        for name, flat in zip(self._lengths, values):
            padded = self._padded(name, flat, boundaries[self._lengths[name]], checks)
            results[name] = self._narrowed(name, padded)
        for length, own in sizes.items():
            results[names.row_sizes(length)] = own.cast(INT32)
        return {name: tensor.name for name, tensor in results.items()}

    def _parse(self, host: Graph, records: str, after: list[str]) -> list[Tensor]:
        """The fixed features, then the values of the others, and then where each row's values start."""
        dense_types = [self._carrier(name) for name in self._dense]
        ragged_types = [self._carrier(name) for name in self._lengths]
        split_types = [INT] * len(ragged_types)
        defaults = []
        for default, dtype in zip(self._dense.values(), dense_types):
            defaults.append(np.zeros(0, dtype) if default is None else default.astype(dtype))
        keys = [np.array([name.encode() for name in each], STRING) for each in ((), (), self._dense, self._lengths)]
        return host.calls(
            "ParseExampleV2",
            [records, *keys, *defaults],
            [*dense_types, *ragged_types, *split_types],
            after=after,
            Tdense=dense_types,
            dense_shapes=[tensors.shape_proto(self._item_shape(name)) for name in self._dense],
            num_sparse=0,
            sparse_types=[],
            ragged_value_types=ragged_types,
            ragged_split_types=split_types,
        )

    def _steps(self, splits: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
        """For each ragged dimension, the step at which each row starts; and the check that its features agree."""
        boundaries: dict[str, Tensor] = {}
        checks: list[str] = []
        for name, ends in splits.items():
            length = self._lengths[name]
            width = math.prod(self._item_shape(name))
            if length not in boundaries:
                boundaries[length] = ends if width == 1 else ends // width
            if boundaries[length] is not ends:
                fits = ends.equals(boundaries[length] * width).reduce("All")
                checks = [ends.graph.require(fits, [self._misfit(name).encode()], after=checks)]
        return boundaries, checks

    def _padded(self, name: str, values: Tensor, boundaries: Tensor, after: list[str]) -> Tensor:
        host = values.graph
        item = self._item_shape(name)
        if item:
            values = values.reshape(-1, *item, after=after)
        operands = [host.stack([-1, -1, *item]), values, self._filling(name), boundaries]
        attrs = {"T": values.dtype, "Tindex": INT, "Tshape": INT, "num_row_partition_tensors": 1}
        return host.call(
            "RaggedTensorToTensor", operands, values.dtype, after=after, row_partition_types=["ROW_SPLITS"], **attrs
        )

    def _narrowed(self, name: str, values: Tensor) -> Tensor:
        """A feature in its input's type. An unsigned 64-bit integer travels as its bits."""
        spec = self.outputs[name]
        narrowed = values.cast(spec.dtype)
        if values.dtype != INT or spec.dtype.itemsize == INT.itemsize:
            return narrowed
        fits = narrowed.cast(INT).equals(values).reduce("All", range(len(spec.dims)))
        return narrowed.checked(fits, f"feature {name} holds a value outside the range of {spec.dtype}")

    def _misfit(self, name: str) -> str:
        return f"feature {name} of an example does not fit {self.wanted.expectation(name)}, beside its other features"

    def _breaks(self, constraint: Constraint) -> str:
        features = [name for name, length in self._lengths.items() if length in constraint.variables]
        return f"the length of feature {' or '.join(features)} in an example breaks the constraint {constraint}"

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs for some records, which protobuf's own library reads."""
        rows = [self._row(examples.decode(record)) for record in arrays[names.EXAMPLES_INPUT]]
        results = dict(self.constants)
        for name in self._dense:
            results[name] = np.empty((len(rows), *self._item_shape(name)), self._carrier(name))
            for place, (features, _) in enumerate(rows):
                results[name][place, ...] = features[name]
        for length in self.ragged:
            results[names.row_sizes(length)] = np.array([sizes[length] for _, sizes in rows], INT32)
        for name, length in self._lengths.items():
            longest = results[names.row_sizes(length)].max(initial=0)
            results[name] = np.full((len(rows), longest, *self._item_shape(name)), self._filling(name))
            for padded, (features, sizes) in zip(results[name], rows):
                padded[: sizes[length]] = features[name]
        for name in (*self._dense, *self._lengths):
            dtype = self.outputs[name].dtype
            is_bits = dtype == np.uint64
            results[name] = results[name].astype(dtype) if is_bits else dtypes.to_array(results[name], dtype, name)
        return results

    def _row(self, given: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, int]]:
        """One record's features in their shapes, and its size along each ragged dimension."""
        features = {}
        sizes: dict[str, int] = {}
        for name in (*self._dense, *self._lengths):
            values = given.get(name, self._dense.get(name))
            if values is None and name in self._dense:
                raise UsageError(f"an example lacks feature {name!r}", fix=f"give it a --default {name}=VALUE")
            if values is None:
                values = np.zeros(0, self._carrier(name))
            if name in given and values.dtype != self._carrier(name):
                wanted = dtypes.short_name(self._carrier(name))
                raise UsageError(
                    f"feature {name!r} of an example holds {dtypes.short_name(values.dtype)}, not {wanted}"
                )
            shape = self._item_shape(name)
            if name in self._lengths:
                shape.insert(0, sizes.setdefault(self._lengths[name], values.size // math.prod(shape)))
            if values.size != math.prod(shape):
                raise UsageError(self._misfit(name))
            features[name] = values.astype(self._carrier(name)).reshape(shape)
        for constraint in self._row_constraints:
            if not constraint.holds(sizes):
                raise UsageError(self._breaks(constraint))
        return features, sizes

    def records(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """A request that holds these inputs. Its rows are cut to several lengths, and the last takes the defaults."""
        count = len(arrays[next(iter((*self._dense, *self._lengths)))])
        records = []
        for row in range(count):
            features = {}
            for name, default in self._dense.items():
                if default is None or row == 0 or row < count - 1:
                    features[name] = arrays[name][row, ...]
            for name, length in self._lengths.items():
                features[name] = arrays[name][row, : self._sample_length(length, row)]
            records.append(examples.encode({name: x.astype(self._carrier(name)) for name, x in features.items()}))
        return {names.EXAMPLES_INPUT: np.array(records, STRING)}

    def _sample_length(self, length: str, row: int) -> int | None:
        own = own_constraints(self.wanted, length)
        candidates = range(_SAMPLE_LENGTHS[row % len(_SAMPLE_LENGTHS)], _LONGEST_SAMPLE)
        return next((size for size in candidates if all(each.holds({length: size}) for each in own)), None)


def _default(name: str, value: object, spec: TensorSpec) -> Array:
    array = dtypes.to_array(value, spec.dtype, name)
    try:
        return np.array(np.broadcast_to(array, spec.shape({})))
    except ValueError:
        raise UsageError(f"the default for {name!r} has shape {list(array.shape)}, which does not fit {spec}") from None
