"""Keras's lookup layers, which JAX cannot run. Those at a model's inputs become lookups in the graph."""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from jaxship.capture import frameworks, trees
from jaxship.capture.frameworks import keras_signature
from jaxship.core import Array, DType, JaxshipError, Notify, TensorSpec, UsageError, dtypes, specs
from jaxship.core.model import Signature
from jaxship.features.lookup import Lookup
from jaxship.features.stages import LookedUp
from jaxship.features.vocabulary import Vocabulary

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.Hashing)
_MOVE_IT = "apply it directly to an Input of the outermost functional model, or else use a jaxship.tf.Processor"


def cut(signature: Signature, model: Any, notify: Notify) -> tuple[Signature, dict[str, LookedUp]]:
    """The signature of the model behind its lookup layers, and for each input of ids, where those come from."""
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, _LOOKUPS)]
    if not layers:
        return signature, {}
    functional = getattr(model, "_functional", model)
    sent = keras_signature.symbolic_inputs(model)
    names = {id(tensor): name for name, tensor in sent.items()}
    nodes = [node for level in getattr(functional, "_nodes_by_depth", {}).values() for node in level]
    heads = [node for node in nodes if isinstance(node.operation, _LOOKUPS)]
    _require_at_the_inputs(layers, nodes, names)

    used = [tensor for node in nodes for tensor in node.input_tensors] + list(functional.outputs)
    uses = Counter(map(id, used))
    tensors = {}
    layer_of = {}
    for name, tensor in sent.items():
        own = [node for node in heads if node.input_tensors[0] is tensor]
        if uses[id(tensor)] > len(own) or not own:
            tensors[name] = tensor
        for node in own:
            key = name if uses[id(tensor)] == 1 else f"{name}:{node.operation.name}"
            tensors[key] = node.outputs[0]
            layer_of[key] = (name, node.operation)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That these keys are not the tensors' names.
        behind = keras.Model(tensors, functional._outputs_struct, name=model.name)

    inputs = dict(frameworks.own_inputs(behind, None, notify))
    declared = _declared(signature.inputs, list(sent))
    sources = {}
    for key in tensors:
        name, layer = layer_of.get(key, (key, None))
        inputs[key] = declared.get(name, inputs[key])
        if layer is None:
            continue
        spec = specs.parse_spec(inputs[key])
        dtype = spec.dtype if declared else dtypes.parse_dtype(sent[name].dtype)
        lookup = _lookup_of(layer, name, dtype)
        id_type = np.int32 if lookup.count <= np.iinfo(np.int32).max else np.int64
        inputs[key] = str(TensorSpec(np.dtype(id_type), spec.dims))
        sources[key] = LookedUp(name, lookup)
    return dataclasses.replace(signature, fn=behind, inputs={key: inputs[key] for key in tensors}), sources


def _require_at_the_inputs(layers: list[Any], nodes: list[Any], inputs: Mapping[int, str]) -> None:
    at_inputs = set()
    elsewhere: set[int] = set()
    for node in nodes:
        operation = node.operation
        if isinstance(operation, _LOOKUPS) and id(node.input_tensors[0]) in inputs:
            at_inputs.add(id(operation))
        elif isinstance(operation, keras.Layer):
            elsewhere.update(map(id, operation._flatten_layers()))
    for layer in layers:
        if id(layer) in elsewhere or id(layer) not in at_inputs:
            raise JaxshipError(
                f"Keras layer {layer.name!r} is a {type(layer).__name__} that is not at the model's inputs",
                detail="it runs in TensorFlow and not in JAX, so it can only come before the compiled function",
                fix=_MOVE_IT,
            )


def _declared(inputs: Mapping[str, Any], names: list[str]) -> dict[str, str]:
    """The user's own specs of the model's Inputs, if there are any."""
    declared = {trees.join(path, "."): spec for path, spec in trees.flatten(dict(inputs))[0]}
    if declared and (set(declared) != set(names) or not all(isinstance(spec, str) for spec in declared.values())):
        raise UsageError(
            f"a Keras model with lookup layers takes its Inputs by name, {names}, and {list(declared)} are declared",
            fix="declare each as clients send it, as in 'city=string[b,1]', or declare none",
        )
    return declared


def _lookup_of(layer: Any, name: str, dtype: DType) -> Lookup:
    subject = f"Keras layer {layer.name!r}"
    is_inverted = getattr(layer, "invert", False)
    if layer.output_mode != "int" or is_inverted or type(layer).call not in [kind.call for kind in _LOOKUPS]:
        raise JaxshipError(
            f"{subject} does not simply give ids, so it cannot become a lookup in the graph",
            fix="use the stock layer with output_mode='int' and no invert, and follow it with a CategoryEncoding",
        )
    takes_strings = isinstance(layer, keras.layers.StringLookup)
    if not isinstance(layer, keras.layers.Hashing) and takes_strings != (dtype == dtypes.STRING):
        wanted = "strings" if takes_strings else "integers"
        raise UsageError(f"{subject} takes {wanted}, but input {name!r} is {dtypes.short_name(dtype)}")

    salt = getattr(layer, "salt", None)
    lookup = Lookup(dtype=dtype, salt=salt and tuple(salt), original=functools.partial(_call, layer))
    if isinstance(layer, keras.layers.Hashing):
        if layer.mask_value is None or layer.num_bins == 1:
            return dataclasses.replace(lookup, buckets=layer.num_bins)
        if dtypes.is_float(dtype):
            raise UsageError(f"{subject} has a mask_value, so input {name!r} must hold strings or integers")
        return dataclasses.replace(lookup, buckets=layer.num_bins - 1, mask=_as_key(layer.mask_value))

    entries = [_as_key(entry) for entry in layer.get_vocabulary(include_special_tokens=False)]
    return dataclasses.replace(
        lookup,
        vocabulary=Vocabulary.of([entry if isinstance(entry, bytes) else b"%d" % entry for entry in entries]),
        buckets=layer.num_oov_indices,
        mask=None if layer.mask_token is None else _as_key(layer.mask_token),
        by_remainder=not takes_strings and getattr(layer, "oov_method", "floormod") == "floormod",
    )


def _as_key(value: Any) -> bytes | int:
    if isinstance(value, str):
        return value.encode()
    return value if isinstance(value, bytes) else int(value)


def _call(layer: Any, values: Array) -> Array:
    """What the layer itself gives. It has imported TensorFlow already."""
    if not values.size:
        return np.zeros(values.shape, np.int64)
    try:
        flat = values.ravel().tolist() if values.dtype == dtypes.STRING else values.ravel().astype(np.int64)
        return np.asarray(layer.call(flat)).reshape(values.shape)
    except Exception as error:
        raise UsageError(f"Keras layer {layer.name!r} refuses a value", detail=str(error).strip()) from None
