"""Element types under their NumPy, short, StableHLO and TensorFlow names."""

import re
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
_NARROW = [np.dtype(getattr(ml_dtypes, n)) for n in dir(ml_dtypes) if re.fullmatch(r"u?int[24]|float[48]_\w+", n)]
_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def short_name(dtype: DType) -> str:
    """`f32`, `bf16`, `i64`, `bool`, `string`."""
    if dtype == STRING:
        return "string"
    return re.sub(r"^[a-z]+", lambda kind: _SHORT.get(kind[0], kind[0]), dtype.name).replace("_", "")


_BY_NAME = {name: dtype for dtype in (*_TENSORFLOW, *_NARROW) for name in (dtype.name, short_name(dtype))}
_BY_NAME.pop("object")
_BY_NAME |= {"fp16": _BY_NAME["f16"], "fp32": _BY_NAME["f32"], "fp64": _BY_NAME["f64"], "str": STRING}


def parse_dtype(text: str) -> DType:
    name = text.strip().lower()
    if name in ("float", "int", "uint", "complex"):
        size = 64 if name == "complex" else 32
        raise UsageError(f"dtype {text!r} has no width; write {name}{size} or {name}{2 * size}")
    if name not in _BY_NAME:
        raise UsageError(f"unknown dtype {text!r}{suggest(name, _BY_NAME)}")
    return _BY_NAME[name]


def is_numeric(dtype: DType) -> bool:
    """Whether JAX can compute with it."""
    return dtype != STRING and (in_tensorflow(dtype.newbyteorder("=")) or dtype in _NARROW)


def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def in_tensorflow(dtype: DType) -> bool:
    return dtype in _TENSORFLOW


def to_enum(dtype: DType) -> int:
    return _TENSORFLOW[dtype][0]


def enum_name(dtype: DType) -> str:
    return _TENSORFLOW[dtype][1]


def from_enum(number: int) -> DType | None:
    return _BY_NUMBER.get(number)


def describe_enum(number: int) -> str:
    dtype = from_enum(number)
    return f"dtype{number}" if dtype is None else short_name(dtype)


def raw_bytes(array: Array) -> Array:
    """The array's values in C order as a flat view of bytes, copying only when it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def to_array(value: Any, dtype: DType, name: str) -> Array:
    """Floats may be rounded to the input's type. Nothing else may change a value."""
    wanted = f"input {name!r} takes {short_name(dtype)}"
    try:
        if dtype == STRING:
            items = np.array(value, dtype)
            if not all(isinstance(item, str | bytes) for item in items.flat):
                raise UsageError(f"{wanted}, so every element must be text or bytes")
            return np.array([i.encode() if isinstance(i, str) else bytes(i) for i in items.flat], dtype).reshape(
                items.shape
            )
        array = np.asarray(value)
        if (
            is_integer(dtype)
            and array.dtype.kind == "f"
            and isinstance(value, list)
            and np.abs(array).max(initial=0) >= 2**53
        ):
            array = np.array(value, dtype)  # NumPy reads a list with integers past int64 as floats.
    except (ValueError, OverflowError) as error:
        ragged = "inhomogeneous" in str(error)
        raise UsageError(f"{wanted}, but {'its rows differ in length' if ragged else error}") from None
    if not is_numeric(array.dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise UsageError(
            f"{wanted}, but holds "
            f"{'complex numbers' if array.dtype.kind == 'c' else 'text, nulls or numbers too large'}"
        )
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        same = np.isfinite(converted) == np.isfinite(array) if is_inexact(dtype) else converted == array
    if not same.all():
        raise UsageError(f"{wanted}, which cannot hold its value {array[~same].flat[0]}")
    return converted
