"""TensorFlow ops before and after the JAX function in a signature: decoding, lookups, strings."""

import gc
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from jaxship.capture import boundary, trees
from jaxship.core import Array, JaxshipError, UsageError, dims, dtypes
from jaxship.core.problems import Problem
from jaxship.core.specs import RequestSpec, TensorSpec, parse_spec
from jaxship.formats import SavedModel
from jaxship.formats.meta_graph import MetaGraph
from jaxship.hlo.gate import tensorflow_ops
from jaxship.tf import failures
from jaxship.tf.fragment import Fragment
from jaxship_versions import Target


class Processor:
    """A function of TensorFlow ops, for a model's `preprocess` or `postprocess`.

        decode = Processor(lambda jpeg: {"image": ...}, inputs={"jpeg": "string[b]"})
        label = Processor(lambda outputs: {"name": table.lookup(outputs["best"])})

    A preprocessor is called with the request's `inputs`, in order, and returns the JAX function's inputs: a dict by
    name, or in their order. A postprocessor takes no `inputs`: it is called with the dict of the function's named
    outputs. Lookup tables and their files are found and stored. Variables are stored as constants.
    """

    def __init__(
        self, fn: Callable[..., Any], inputs: Mapping[str, str] | None = None, constraints: Sequence[str] = ()
    ) -> None:
        self._fn = fn
        self._request = None
        if inputs is not None:
            specs = {name: parse_spec(text) for name, text in inputs.items()}
            self._request = RequestSpec(specs, dims.parse_constraints(constraints))
            self._request.validate()

    def _before(self, core: RequestSpec) -> "_Stage":
        """Trace it as the preprocessor of a JAX function that takes `core`."""
        own = self._request
        if own is None:
            raise UsageError(
                'a preprocessor needs the inputs that clients send, as in Processor(fn, inputs={"text": "string[b]"})'
            )

        def function(tensors: Mapping[str, Any]) -> dict[str, Any]:
            result = self._fn(*(tensors[name] for name in own.inputs))
            return _as_inputs(result, list(core.inputs), failures.definition_of(self._fn))

        # The function's constraints hold for the request too, where it has the same dimensions.
        constraints = list(own.constraints)
        for constraint in core.constraints:
            if set(constraint.variables) <= set(own.variables):
                constraints.append(constraint)
        stage = _Stage(function, RequestSpec(own.inputs, tuple(dict.fromkeys(constraints))))
        for name, wanted in core.inputs.items():
            given = stage.outputs[name]
            if not _may_fit(given, wanted):
                raise JaxshipError(
                    f"the preprocessor returns {given} for {name!r}, but the function takes {wanted}",
                    location=failures.definition_of(self._fn),
                    fix="cast or reshape it in the preprocessor, or change the input's spec",
                )
        return stage

    def _after(self, outputs: Mapping[str, TensorSpec]) -> "_Stage":
        """Trace it as the postprocessor of a JAX function that returns `outputs`."""
        if self._request is not None:
            raise UsageError("a postprocessor is called with the function's outputs, so it takes no inputs=")
        return _Stage(lambda tensors: boundary.name_outputs(self._fn(dict(tensors))), RequestSpec(outputs))


def _as_inputs(result: Any, names: list[str], location: str | None) -> dict[str, Any]:
    """A preprocessor's result under the function's input names: by key if it is a dict, and otherwise in order.

    A dict may hold more, for the postprocessor.
    """
    leaves = trees.flatten(result)[0]
    keys = names
    if isinstance(result, Mapping):
        keys = [trees.join(path, ".") for path, _ in leaves]
    if len(leaves) != len(keys) or not set(keys) >= set(names):
        returned = str(keys) if isinstance(result, Mapping) else f"{len(leaves)} tensors"
        raise JaxshipError(
            f"the preprocessor must return the function's inputs, {names}",
            detail=f"it returns {returned}",
            location=location,
            fix="return a dict with those keys, or one tensor for each in that order",
        )
    return {key: leaf for key, (_, leaf) in zip(keys, leaves)}


def _may_fit(given: TensorSpec, wanted: TensorSpec) -> bool:
    """Whether nothing that TensorFlow knows of a result keeps it from being the input `wanted`."""
    if given.dtype != wanted.dtype:
        return False
    if given.any_rank:
        return True
    if len(given.dims) != len(wanted.dims):
        return False
    for given_size, wanted_size in zip(given.dims, wanted.dims):
        if isinstance(given_size, int) and isinstance(wanted_size, int) and given_size != wanted_size:
            return False
    return True


class _Stage:
    """A processor traced for one signature. TensorFlow saves it, and we graft the saved graph into ours.

    In that graph the inputs are `arg0` onward and the outputs `result0` onward, since TensorFlow restricts names.
    """

    def __init__(self, function: Callable[[Mapping[str, Any]], dict[str, Any]], request: RequestSpec) -> None:
        self.request = request
        self._output_names: list[str] = []
        try:
            self._function = self._trace(function)
            self._fragment = _saved_fragment(self._function)
        except Exception as error:
            raise failures.in_tracing(error) from error
        self.assets = self._fragment.assets
        self.passed: list[str] = []
        self.ragged: list[str] = []
        self.outputs = self._infer_outputs()

    def _trace(self, function: Callable[[Mapping[str, Any]], dict[str, Any]]) -> Any:
        """Return TensorFlow's concrete function, and note the names of its outputs."""

        def flat(*tensors: Any) -> dict[str, Any]:
            results = function(dict(zip(self.request.inputs, tensors)))
            self._output_names = list(results)
            return {f"result{index}": tf.convert_to_tensor(value) for index, value in enumerate(results.values())}

        specs = []
        for index, spec in enumerate(self.request.inputs.values()):
            specs.append(tf.TensorSpec(spec.known_sizes, spec.dtype, f"arg{index}"))
        return tf.function(flat, autograph=True).get_concrete_function(*specs)

    def _by_name(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """The saved graph's results under the names that the user's function gave them."""
        return {name: results[f"result{index}"] for index, name in enumerate(self._output_names)}

    def _batch_dimension(self) -> str | None:
        """The symbolic first dimension that all inputs share, if there is one."""
        first_dimensions = {spec.dims[0] for spec in self.request.inputs.values() if spec.dims}
        if len(first_dimensions) != 1:
            return None
        (shared,) = first_dimensions
        return shared if isinstance(shared, str) else None

    def _infer_outputs(self) -> dict[str, TensorSpec]:
        """The outputs' specs. TensorFlow does not name dimensions, so an unknown first one is taken for the batch."""
        batch = self._batch_dimension()
        specs = {}
        for index, (name, tensor) in enumerate(self._by_name(self._function.structured_outputs).items()):
            dtype = dtypes.from_enum(tensor.dtype.as_datatype_enum)
            if dtype is None:
                raise JaxshipError(
                    f"the processor's result {name!r} has dtype {tensor.dtype.name}, which a signature cannot carry"
                )
            if tensor.shape.rank is None:
                specs[name] = TensorSpec(dtype, (), any_rank=True)
                continue
            shape = []
            for axis, size in enumerate(tensor.shape.as_list()):
                if size is not None:
                    shape.append(size)
                elif axis == 0 and batch is not None:
                    shape.append(batch)
                else:
                    shape.append(f"out{index}_{axis}")
            specs[name] = TensorSpec(dtype, tuple(shape))
        return specs

    def problems(self, target: Target) -> list[Problem]:
        return tensorflow_ops.problems(self._fragment.nodes(), self._fragment.functions, target)

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        inputs = {f"arg{index}": tensors[name] for index, name in enumerate(self.request.inputs)}
        return self._by_name(self._fragment.graft(meta, inputs, after))

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        try:
            tensors = []
            for name, spec in self.request.inputs.items():
                tensors.append(tf.constant(np.array(arrays[name]), tf.as_dtype(spec.dtype)))
            results = self._by_name(self._function(*tensors))
        except tf.errors.OpError as error:
            raise failures.in_running(error) from None
        return {name: np.asarray(tensor.numpy(), self.outputs[name].dtype) for name, tensor in results.items()}


def _saved_fragment(function: Any) -> Fragment:
    """Have TensorFlow save a concrete function, with its tables and files, and read the result back."""
    holder = tf.Module()
    holder.resources = _resources(function)
    with tempfile.TemporaryDirectory() as folder:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(holder, folder, signatures=function, options=options)
        checkpoint = tf.train.load_checkpoint(str(Path(folder, "variables", "variables")))
        return Fragment(SavedModel(folder), checkpoint.get_tensor)


def _resources(function: Any) -> list[Any]:
    """The tables, assets and variables behind a function's captured tensors, which saving needs."""
    if not function.captured_inputs:
        return []
    # A tensor does not know the object that owns it, so every live table and asset is asked for its tensor.
    table_type = tf.saved_model.experimental.TrackableResource
    asset_type = tf.saved_model.Asset
    owners = {}
    for item in gc.get_objects():
        # isinstance would read `__class__`, which wakes lazy modules and proxies.
        if issubclass(type(item), table_type):
            owners[id(getattr(item, "_resource_handle", None))] = item
        elif issubclass(type(item), asset_type):
            owners[id(item.asset_path)] = item
    for variable in function.variables:
        owners[id(variable.handle)] = variable
    # In the order of capture, by which the fragment matches variables with their stored values.
    return [owners[id(tensor)] for tensor in function.captured_inputs if id(tensor) in owners]
