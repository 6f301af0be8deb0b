"""The signature that a built Keras model has of its own: its inputs' names and specs, and its outputs' names."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import keras

from jaxship.capture import boundary, inference, trees
from jaxship.core import Notify, UsageError
from jaxship.jax_compat import any_size

_BATCH = "b"
_MAX_TRIALS = 64  # Each one traces the model. Axes that are still together after that keep one size.


class _Axis(NamedTuple):
    """An axis of an input, other than the batch, whose size Keras leaves open."""

    input: str
    position: int


_Groups = list[list[_Axis]]
"""Open axes, in groups that each have one size."""


def inputs_of(model: Any, call: Callable[[Mapping[str, Any]], Any], notify: Notify) -> dict[str, Any]:
    """The inputs of a model, as a user would declare them. `call` runs the model on named inputs."""
    tensors = symbolic_inputs(model)
    if not tensors:
        return _from_first_call(model, notify)

    def traces(groups: _Groups) -> bool:
        declared = boundary.parse_inputs(_specs(tensors, groups), (), half_io=False)
        try:
            with any_size.standing_in():
                jax.eval_shape(lambda arrays: call(declared.entered(arrays)), declared.abstract(declared.symbols()))
        except Exception:  # Capture explains the failure, if it is not one of these sizes.
            return False
        return True

    return _specs(tensors, _independent_axes(tensors, traces))


def with_output_names(model: Any, result: Any) -> Any:
    """A model's result, with each output under the name that the user gave its layer. A dict keeps its own keys."""
    values = list(result) if type(result) in (list, tuple) else [result]
    if not all(isinstance(value, jax.Array) for value in values):
        return result
    layers = _output_layers(model, len(values))
    if len(layers) != len(values):
        return result

    output_counts = Counter(layer.name for layer in layers)
    names = []
    for index, layer in enumerate(layers):
        if _is_generated(layer.name, type(layer).__name__):
            names.append(f"output_{index}")
        elif output_counts[layer.name] > 1:
            earlier = [each for each in layers[:index] if each.name == layer.name]
            names.append(f"{layer.name}_{len(earlier)}")
        else:
            names.append(layer.name)
    if len(set(names)) < len(names):
        return result
    return dict(zip(names, values))


def _output_layers(model: Any, count: int) -> list[Any]:
    """The layer behind each of `count` outputs. Empty for a model that records no graph."""
    if isinstance(model, keras.Sequential):
        return list(model.layers[-1:]) * count
    if isinstance(model, keras.Function):
        return [tensor._keras_history.operation for tensor in model.outputs]
    return []


def _is_generated(name: str, class_name: str) -> bool:
    """Whether Keras made a name up. It numbers such names through the process, so they change from run to run."""
    stem = re.sub(r"_\d+$", "", name)
    return stem.replace("_", "") == class_name.replace("_", "").lower()


def symbolic_inputs(model: Any) -> dict[str, Any]:
    """The model's Inputs, by the names that they get in a signature. Empty if it has none."""
    if isinstance(model, keras.Function):
        nest = model.input
    elif isinstance(model, keras.Sequential):
        nest = getattr(model, "inputs", [])
    else:
        return {}
    leaves, _ = trees.flatten(nest)
    tensors = {}
    for index, (path, tensor) in enumerate(leaves):
        if any(isinstance(step, str) for step in path):
            tensors[trees.join(path, ".")] = tensor
        elif _is_generated(tensor.name, "InputLayer") or _is_generated(tensor.name, "KerasTensor"):
            tensors[f"input_{index}"] = tensor
        else:
            tensors[tensor.name] = tensor
    if len(tensors) < len(leaves):  # One of our names is taken. Keras's own are distinct.
        return {tensor.name: tensor for _, tensor in leaves}
    return tensors


def _independent_axes(tensors: Mapping[str, Any], traces: Callable[[_Groups], bool]) -> _Groups:
    """The open axes, together only where the model needs them equal, as it does ids and their mask.

    Keras does not record that. Axes at one position start together, and part wherever the model still traces.
    """
    by_position: dict[int, list[_Axis]] = {}
    apart = []
    for name, tensor in tensors.items():
        for position, size in enumerate(tensor.shape):
            if size is None and position > 0:
                axis = _Axis(name, position)
                by_position.setdefault(position, []).append(axis)
                apart.append([axis])
    if len(apart) == len(by_position) or traces(apart):
        return apart

    settled: _Groups = []
    pending = list(by_position.values())
    trials_left = _MAX_TRIALS
    while pending:
        group = pending.pop()
        for halves in itertools.islice(_divisions(group), trials_left):
            trials_left -= 1
            if traces([*settled, *pending, *halves]):
                pending += halves
                break
        else:
            settled.append(group)
    return settled


def _divisions(group: Sequence[_Axis]) -> Iterator[_Groups]:
    """Each way to divide a group in two, from the most uneven."""
    for size in range(1, len(group) // 2 + 1):
        for part in itertools.combinations(group, size):
            yield [list(part), [axis for axis in group if axis not in part]]


def _specs(tensors: Mapping[str, Any], groups: _Groups) -> dict[str, Any]:
    """Each Input's spec. The groups are called s, s2, s3 and so on, in the order in which they appear."""
    group_of = {}
    for index, group in enumerate(groups):
        group_of.update(dict.fromkeys(group, index))
    dimension_names: dict[int, str] = {}
    specs = {}
    for name, tensor in tensors.items():
        shape = []
        for position, size in enumerate(tensor.shape):
            if size is not None:
                shape.append(str(size))
            elif position == 0:
                shape.append(_BATCH)
            else:
                next_name = f"s{len(dimension_names) + 1}" if dimension_names else "s"
                shape.append(dimension_names.setdefault(group_of[_Axis(name, position)], next_name))
        specs[name] = f"{tensor.dtype}[{','.join(shape)}]"
    return specs


def _from_first_call(model: Any, notify: Notify) -> dict[str, Any]:
    """The inputs of a model with no Inputs. Keras records the shapes that it was built on, and not the types."""
    parameters = inference.parameters_of(model.call)
    if not parameters:
        return {}
    # The round trip turns the containers that Keras tracks into plain ones.
    config = json.loads(json.dumps(keras.Layer.get_build_config(model) or {}))
    shapes = {key.removesuffix("_shape"): shape for key, shape in config.get("shapes_dict", {}).items()}
    if config.get("input_shape") is not None:
        shapes = {parameters[0].name: config["input_shape"]}
    leaves, rebuild = trees.flatten(shapes, _is_shape)
    is_known = bool(leaves) and all(None not in shape[1:] for _, shape in leaves)
    # A float cannot hold every id, and an Embedding would take one without complaint.
    takes_ids = any(isinstance(layer, keras.layers.Embedding) for layer in model._flatten_layers())
    if not is_known or takes_ids:
        raise UsageError(
            f"Keras model {model.name!r} has no Inputs, so it does not record the shapes and types that it takes",
            fix=f"declare its inputs, as in --input '{parameters[0].name}=i32[b,128]' or Model(model, inputs=...)",
        )

    specs = []
    for _, shape in leaves:
        dims = [_BATCH, *map(str, shape[1:])] if shape else []
        specs.append(f"{model.input_dtype}[{','.join(dims)}]")
    notify(f"Keras model {model.name!r} has no Inputs, so it takes what it was built on, as {', '.join(specs)}")
    return dict(rebuild(specs))


def _is_shape(node: Any) -> bool:
    return isinstance(node, list) and all(size is None or isinstance(size, int) for size in node)
