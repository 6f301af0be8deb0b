"""The passes for `--weights-dtype bfloat16` and `float16`, which differ only in the type."""

import dataclasses

import numpy as np

from jaxship.core import DType, dtypes, regrouped
from jaxship.core.regrouped import Joined
from jaxship.core.sources import Converted
from jaxship.ir.records import Program
from jaxship.passes.base import Context, Pass

_FIX_FOR_OVERFLOW = "store weights as bfloat16, which has the range of float32"


def narrow_weights(program: Program, context: Context) -> Program:
    """Store wider floating weights in this 16-bit type. The module converts them back, and computes as before."""
    dtype = context.options.weights_dtype
    assert dtype is not None
    underflowed: list[str] = []

    def note_underflow(name: str) -> None:
        underflowed.append(name)
        context.notify(
            f"some values are too small for {dtype} and are stored as zero, first in weight {underflowed[0]!r}"
        )

    stored_as = dict(program.stored_as)
    for source in program.sources():
        if dtypes.is_float(source.dtype) and source.dtype.itemsize > dtype.itemsize:
            leaves = [Converted(leaf, dtype, _FIX_FOR_OVERFLOW, note_underflow) for leaf in regrouped.leaves(source)]
            stored_as[source] = source.with_leaves(leaves) if isinstance(source, Joined) else leaves[0]
    return dataclasses.replace(program, stored_as=stored_as)


def _pass_for(dtype: DType) -> Pass:
    return Pass(
        name=f"{dtype.name}_weights",
        applies=lambda options: options.weights_dtype is not None and options.weights_dtype == dtype,
        run=narrow_weights,
        approximates=True,
    )


TO_BFLOAT16 = _pass_for(dtypes.BFLOAT16)
TO_FLOAT16 = _pass_for(np.dtype(np.float16))
