"""Serialized `tf.Example`s, to and from lists of values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxship.core import Array, DType, UsageError, dtypes
from jaxship.formats import wire_pb2 as wire

_FLOAT = np.dtype(np.float32)
_INTEGER = np.dtype(np.int64)
_LISTS = {dtypes.STRING: "bytes_list", _FLOAT: "float_list", _INTEGER: "int64_list"}
_BY_JSON_TYPE = {str: dtypes.STRING, bytes: dtypes.STRING, float: _FLOAT, int: _INTEGER}


def carrier(dtype: DType) -> DType | None:
    """Which of a feature's three types holds values of this one, if any does."""
    if dtype == dtypes.STRING:
        return dtype
    if dtypes.is_float(dtype):
        return _FLOAT
    return None if dtype.kind == "c" else _INTEGER


def encode(features: Mapping[str, Array]) -> bytes:
    """One record. Each array is of one of the three types, and is flattened."""
    example = wire.Example()
    for name, array in features.items():
        values = getattr(example.features.feature[name], _LISTS[array.dtype])
        values.SetInParent()
        values.value.extend(array.ravel().tolist())
    return bytes(example.SerializeToString(deterministic=True))


def decode(record: bytes) -> dict[str, Array]:
    """The features of one record that have a list."""
    try:
        example = wire.Example.FromString(record)
    except (DecodeError, UnicodeDecodeError):
        raise UsageError("a record is not a serialized tf.Example") from None
    features = {}
    for name, feature in example.features.feature.items():
        for dtype, kind in _LISTS.items():
            if feature.HasField(kind):
                features[name] = np.array(list(getattr(feature, kind).value), dtype)
    return features


def from_json(examples: Sequence[Any], context: Any = None) -> Array:
    """Records from objects as TF Serving's REST routes take them. Each gets the features of `context` too.

    As there, a number's spelling decides its type: `1` is an integer, and `1.0` a float.
    """
    shared = {} if context is None else _features_from_json(context)
    return np.array([encode(shared | _features_from_json(example)) for example in examples], dtypes.STRING)


def _features_from_json(example: Any) -> dict[str, Array]:
    if not isinstance(example, Mapping):
        raise UsageError("an example must be an object, with a value or a list for each feature")
    features = {}
    for name, given in example.items():
        values = given if isinstance(given, list) else [given]
        if not values:
            continue
        kinds = {_BY_JSON_TYPE.get(type(value)) for value in values}
        dtype = kinds.pop()
        if kinds or dtype is None:
            raise UsageError(f"feature {name!r} must hold only strings, only integers or only floats")
        features[name] = dtypes.to_array(values, dtype, name)
    return features
