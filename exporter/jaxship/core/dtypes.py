"""Element types under their NumPy, short, StableHLO and TensorFlow names."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from jaxship_versions.errors import UsageError, suggest

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

STRING = np.dtype(object)
"""TensorFlow's string tensors are arrays of `bytes` objects."""
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_FLOATS = (np.dtype(np.float16), BFLOAT16)

# The types that every target can hold in a tensor, with TensorFlow's DataType number and name.
_TENSORFLOW = {
    np.dtype(kind): (number, name)
    for kind, number, name in (
        (np.float32, 1, "DT_FLOAT"),
        (np.float64, 2, "DT_DOUBLE"),
        (np.int32, 3, "DT_INT32"),
        (np.uint8, 4, "DT_UINT8"),
        (np.int16, 5, "DT_INT16"),
        (np.int8, 6, "DT_INT8"),
        (STRING, 7, "DT_STRING"),
        (np.complex64, 8, "DT_COMPLEX64"),
        (np.int64, 9, "DT_INT64"),
        (np.bool_, 10, "DT_BOOL"),
        (BFLOAT16, 14, "DT_BFLOAT16"),
        (np.uint16, 17, "DT_UINT16"),
        (np.complex128, 18, "DT_COMPLEX128"),
        (np.float16, 19, "DT_HALF"),
        (np.uint32, 22, "DT_UINT32"),
        (np.uint64, 23, "DT_UINT64"),
    )
}
_BY_NUMBER = {number: dtype for dtype, (number, _) in _TENSORFLOW.items()}
_NARROW_NAME = re.compile(r"u?int[24]|float[48]_\w+")
_NARROW = [np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if _NARROW_NAME.fullmatch(name)]
"""The types that JAX can compute with, and that cannot be an input or an output of a graph."""
_SHORT_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}
_EXACT_IN_FLOAT64 = 2**53
_MAX_RANK = 64  # NumPy's.


def short_name(dtype: DType) -> str:
    """A dtype's name in a spec, such as `f32`, `bf16`, `i64`, `bool` or `string`."""
    if dtype == STRING:
        return "string"
    shortened = re.sub(r"^[a-z]+", lambda kind: _SHORT_KINDS.get(kind[0], kind[0]), dtype.name)
    return shortened.replace("_", "")


def _dtypes_by_name() -> dict[str, DType]:
    """Every name that a user may write for a dtype."""
    by_name: dict[str, DType] = {}
    for dtype in (*_TENSORFLOW, *_NARROW):
        if dtype != STRING:  # NumPy calls it `object`.
            by_name[dtype.name] = dtype
        by_name[short_name(dtype)] = dtype
    for bits in (16, 32, 64):
        by_name[f"fp{bits}"] = by_name[f"f{bits}"]
    by_name["str"] = STRING
    return by_name


_BY_NAME = _dtypes_by_name()


def parse_dtype(text: str) -> DType:
    """The dtype of a short name or of NumPy's name."""
    name = text.strip().lower()
    if name in ("float", "int", "uint", "complex"):
        size = 64 if name == "complex" else 32
        raise UsageError(f"dtype {text!r} has no width; write {name}{size} or {name}{2 * size}")
    if name not in _BY_NAME:
        raise UsageError(f"unknown dtype {text!r}{suggest(name, _BY_NAME)}")
    return _BY_NAME[name]


def is_numeric(dtype: DType) -> bool:
    """Whether JAX can compute with a dtype, which holds for truth values too."""
    return dtype != STRING and (in_tensorflow(dtype.newbyteorder("=")) or dtype in _NARROW)


def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def is_full_float(dtype: DType) -> bool:
    """Whether a dtype is a float of 16 bits or more. Some narrower ones lack infinities or NaN."""
    return is_float(dtype) and dtype.itemsize > 1


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_inexact(dtype: DType) -> bool:
    """Whether a dtype is a float or a complex number."""
    return is_float(dtype) or dtype.kind == "c"


def in_tensorflow(dtype: DType) -> bool:
    """Whether every target can hold a dtype in a tensor."""
    return dtype in _TENSORFLOW


def to_enum(dtype: DType) -> int:
    """TensorFlow's DataType number for a dtype."""
    number, _ = _TENSORFLOW[dtype]
    return number


def enum_name(dtype: DType) -> str:
    """TensorFlow's name for a dtype, such as `DT_FLOAT`."""
    _, name = _TENSORFLOW[dtype]
    return name


def from_enum(number: int) -> DType | None:
    """The dtype of a DataType number, or None for one that we do not handle."""
    return _BY_NUMBER.get(number)


def describe_enum(number: int) -> str:
    """A short name for any DataType number."""
    dtype = from_enum(number)
    return f"dtype{number}" if dtype is None else short_name(dtype)


def raw_bytes(array: Array) -> Array:
    """The array's values in C order as a flat view of bytes, copying only when it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def to_array(value: Any, dtype: DType, name: str) -> Array:
    """Convert the value of input `name` to its dtype. Floats may be rounded, and nothing else may change a value."""
    wanted = f"input {name!r} takes {short_name(dtype)}"
    try:
        if dtype == STRING:
            return _to_strings(value, wanted)
        array = _read_numbers(value, dtype)
    except (ValueError, OverflowError) as error:
        if _is_ragged(value):
            raise UsageError(f"{wanted}, but its rows differ in length") from None
        raise UsageError(f"{wanted}, but {error}") from None
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise UsageError(f"{wanted}, but holds complex numbers")
    if not is_numeric(array.dtype):
        raise UsageError(f"{wanted}, but holds text, nulls or numbers too large")

    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        is_kept = _survives(array, converted)
    if not is_kept.all():
        raise UsageError(f"{wanted}, which cannot hold its value {array[~is_kept].flat[0]}")
    return converted


def _survives(original: Array, converted: Array) -> Array:
    """Which elements a conversion has kept. A float may be rounded, but must not overflow."""
    if is_inexact(converted.dtype):
        return np.asarray(np.isfinite(converted) == np.isfinite(original))
    return np.asarray(converted == original)


def _to_strings(value: Any, wanted: str) -> Array:
    items = np.array(value, STRING)
    if not all(isinstance(item, str | bytes) for item in items.flat):
        raise UsageError(f"{wanted}, so every element must be text or bytes")
    encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in items.flat]
    return np.array(encoded, STRING).reshape(items.shape)


def _read_numbers(value: Any, dtype: DType) -> Array:
    """A value as an array of whichever dtype holds it exactly. `dtype` is the one that it is meant for."""
    array = np.asarray(value)
    # NumPy reads a list with integers past int64 as floats.
    may_be_rounded = is_integer(dtype) and array.dtype.kind == "f" and isinstance(value, list)
    if may_be_rounded and np.abs(array).max(initial=0) >= _EXACT_IN_FLOAT64:
        return np.array(value, dtype)
    return array


def _is_ragged(value: Any) -> bool:
    """Whether nested sequences have rows of different lengths, or rows beside single values, at some depth."""
    level = [value]
    for _ in range(_MAX_RANK):
        lengths = {_row_length(item) for item in level}
        if len(lengths) > 1:
            return True
        if not lengths or None in lengths:
            return False
        level = list(itertools.chain.from_iterable(level))
    return False


def _row_length(item: Any) -> int | None:
    """The length of a sequence or an array. None for a single value, which a string is."""
    is_sequence = isinstance(item, Sequence) and not isinstance(item, str | bytes)
    if is_sequence or getattr(item, "ndim", 0) > 0:
        return len(item)
    return None
