"""Host tables for JAX to answer with. They are mapped, so that only the rows which it reads take memory."""

import mmap
import tempfile

import numpy as np

from jaxship.core import Array, JaxshipError, Source, dtypes

LARGE_BYTES = 2**24


def mapped(source: Source) -> Array:
    """A weight's values, in a temporary file that goes when the array does."""
    try:
        with tempfile.TemporaryFile() as file:
            for chunk in source.chunks():
                file.write(dtypes.raw_bytes(chunk).data)
            file.flush()
            pages = mmap.mmap(file.fileno(), source.nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        message = f"cannot keep a copy of weight {source.name!r} for JAX to answer with: {error}"
        raise JaxshipError(message, fix="set TMPDIR to a folder that has room for the tables") from None
    return np.frombuffer(pages, source.dtype).reshape(source.shape)


def blank(source: Source) -> Array:
    """Zeros in place of a weight, which is not read."""
    pages = mmap.mmap(-1, source.nbytes, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, source.dtype).reshape(source.shape)
