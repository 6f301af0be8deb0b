"""Jaxprs and their equations: opening, walking, rebuilding and applying them."""

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import core
from jax._src.core import AbstractValue as Aval
from jax._src.core import (
    InconclusiveDimensionOperation,
    Jaxpr,
    Literal,
    Primitive,
    Ref,
    ShapedArray,
    Var,
    jaxpr_as_fun,
    max_dim,
    min_dim,
)
from jax._src.core import JaxprEqn as Eqn
from jax._src.interpreters.partial_eval import convert_constvars_jaxpr, dce_jaxpr
from jax._src.lax.control_flow.solves import _custom_linear_solve_impl
from jax._src.source_info_util import user_context
from jaxlib._jax import Traceback

from jaxship.core import user_code
from jaxship.core.compare import TF32
from jaxship.core.user_code import Line

MOVES = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "gather", "stage"})
"""The primitives that only rearrange or pick values, and so round nothing."""

_CLOSED_JAXPR = getattr(core, "ClosedJaxpr", Jaxpr)  # One class from JAX 0.11 on.
_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# Calls that only wrap a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# Calls that say more than what they compute, and the names that their jaxpr goes by.
_DEFINED_BY = {"jit": ["jaxpr"], "composite": ["call_jaxpr", "jaxpr"], "custom_vmap_call": ["call"]}

# The names of the primitives that multiply matrices. A function that is already lowered may hold any product.
_PRODUCT = re.compile(r"dot|conv_general|mat(mul|vec|mat)|call_exported")
# What each preset algorithm rounds its operands to, where that is less than float32.
_PRESET_OPERANDS: dict[str, object] = {
    "BF16_BF16_BF16": np.dtype(jax.numpy.bfloat16),
    "BF16_BF16_F32": np.dtype(jax.numpy.bfloat16),
    "F16_F16_F16": np.dtype(np.float16),
    "F16_F16_F32": np.dtype(np.float16),
    "TF32_TF32_F32": TF32,
}
_MAX_SIZE_BITS = 30


class Application(Protocol):
    """A primitive with its parameters, as in an equation."""

    @property
    def primitive(self) -> Primitive: ...

    @property
    def params(self) -> Mapping[str, Any]: ...


def is_jaxpr(value: object) -> bool:
    """Whether a value is a jaxpr, closed or not."""
    return isinstance(value, Jaxpr | _CLOSED_JAXPR)


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The body of a jaxpr, closed or not, and the values of its constants."""
    body = getattr(jaxpr, "jaxpr", jaxpr)
    constants = list(getattr(jaxpr, "consts", ()))
    return body, constants


def rebuild(like: Jaxpr, constants: dict[Var, object] | None = None, **fields: object) -> Jaxpr:
    """A copy of `like` with other fields, and with `constants` (by variable) in place of its own."""
    body, values = open_jaxpr(like)
    if constants is not None:
        fields["constvars"] = list(constants)
        values = list(constants.values())
    body = body.replace(**fields)
    if isinstance(like, _CLOSED_JAXPR):
        return _CLOSED_JAXPR(body, values)
    return body


def prune(closed: Jaxpr) -> tuple[Jaxpr, list[Any], list[bool]]:
    """Remove dead code.

    Returns a jaxpr that takes the live constants and then the live inputs, the values of those constants, and for each
    input whether it is live.
    """
    body, values = open_jaxpr(closed)
    every_output = [True] * len(body.outvars)
    pruned, is_live = dce_jaxpr(convert_constvars_jaxpr(body), every_output)
    live_constants = list(itertools.compress(values, is_live))
    return pruned, live_constants, is_live[len(values) :]


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    """The same jaxpr, with all of its inputs, but only the equations that an output needs, at any depth."""
    body, values = open_jaxpr(closed)
    whole = convert_constvars_jaxpr(body)
    pruned, _ = dce_jaxpr(whole, [True] * len(body.outvars), instantiate=True)
    constants = dict(zip(pruned.invars, values))
    return rebuild(closed, constants, invars=pruned.invars[len(values) :], eqns=pruned.eqns, outvars=pruned.outvars)


def are_identical(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether two sequences of one length hold the very same objects."""
    return all(one is other for one, other in zip(first, second))


def callee(eqn: Application) -> Jaxpr | None:
    """What a plain call computes, once nothing will be differentiated. A jit that states shardings is not plain."""
    if eqn.primitive.name not in _CALLS:
        return None
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None
    return eqn.params.get(_CALLS[eqn.primitive.name])


def defining_jaxpr(eqn: Application) -> Jaxpr | None:
    """What a call computes that says more than that, such as a `jit` with shardings."""
    for key in _DEFINED_BY.get(eqn.primitive.name, ()):
        if key in eqn.params:
            return eqn.params[key]
    return None


def defining_function(eqn: Application) -> Callable[..., Sequence[Any]] | None:
    """The function that a primitive is lowered to, if it stands for one."""
    if eqn.primitive.name == "call_hi_primitive":
        return functools.partial(eqn.primitive.to_lojax, **eqn.params)
    if eqn.primitive.name == "custom_linear_solve":
        return functools.partial(_custom_linear_solve_impl, **eqn.params)
    return None


def is_kernel(eqn: Eqn) -> bool:
    """Whether an operation is a Pallas kernel, whose region works on references and not on values."""
    return bool(eqn.primitive.name == "pallas_call")


def lowered_params(eqn: Eqn) -> dict[str, Any]:
    """What decides how an operation is lowered. Derivative rules are made anew by each trace, and do not."""
    if eqn.primitive.name in _DERIVATIVES:
        return {"context": eqn.ctx, "call_jaxpr": eqn.params["call_jaxpr"]}
    return {"context": eqn.ctx, **eqn.params}


def traceback_of(eqn: Eqn, outer: Traceback | None) -> Traceback | None:
    """Where an equation was traced, inside a call that was traced at `outer`."""
    inner = eqn.source_info.traceback
    if inner is not None and outer is not None:
        return inner + outer
    return inner or outer


def line_of(traceback: Traceback | None) -> Line | None:
    """The user's own line in one of JAX's tracebacks."""
    frames = traceback.frames if traceback else ()
    return user_code.user_line(Line(frame.file_name, frame.line_num) for frame in frames)


def traced_at(eqn: Eqn, traceback: Traceback | None) -> contextlib.AbstractContextManager[None]:
    """Give the operations that are traced meanwhile the source location of another."""
    context: contextlib.AbstractContextManager[None] = user_context(traceback, name_stack=eqn.source_info.name_stack)
    return context


def bind(
    eqn: Eqn, primitive: Primitive, params: dict[str, Any], traceback: Traceback | None, arguments: Sequence[Any]
) -> list[Any]:
    """Apply a primitive in the context in which `eqn` was traced."""
    with traced_at(eqn, traceback), eqn.ctx.manager:
        result = primitive.bind(*arguments, **primitive.get_bind_params(params))
    return as_results(primitive, result)


def bind_anywhere(primitive: Primitive, params: dict[str, Any], arguments: Sequence[Any]) -> list[Any]:
    """Apply a primitive that has no jaxpr of its own, without the shardings that it was traced with."""
    unsharded = dict(params)
    for key in unsharded:
        if "sharding" in key:
            unsharded[key] = None
    return as_results(primitive, primitive.bind(*arguments, **unsharded))


def as_results(primitive: Primitive, result: Any) -> list[Any]:
    """What a primitive's `bind` has returned, as a list, whether the primitive has one result or several."""
    return list(result) if primitive.multiple_results else [result]


def scope_constraints(scope: jax.export.SymbolicScope) -> list[str]:
    """The constraints that a scope was made with, as they were written."""
    return [constraint.debug_str for constraint in scope._explicit_constraints]


def key_implementation(dtype: Any) -> Any:
    """The generator that the dtype of a PRNG key belongs to."""
    return dtype._impl


def nested(eqn: Application) -> Iterator[Jaxpr]:
    """The jaxprs among an operation's parameters."""
    for value in eqn.params.values():
        if isinstance(value, tuple | list):
            yield from filter(is_jaxpr, value)
        elif is_jaxpr(value):
            yield value


def map_nested(eqn: Eqn, change: Callable[[Jaxpr], Jaxpr]) -> Eqn:
    """`eqn` with `change` applied to each of its jaxprs. It is the same object if none changed."""

    def visit(value: Any) -> Any:
        if is_jaxpr(value):
            return change(value)
        if not isinstance(value, tuple | list) or not any(map(is_jaxpr, value)):
            return value
        items = [visit(item) for item in value]
        if are_identical(items, value):
            return value
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)

    params = {key: visit(value) for key, value in eqn.params.items()}
    if are_identical(params.values(), eqn.params.values()):
        return eqn
    return eqn.replace(params=params)


def computed_dtypes(jaxpr: Jaxpr, seen: set[int]) -> Iterator[Any]:
    """The dtype of every result that is computed, not merely moved. `seen` holds the ids of the regions to skip."""
    seen.add(id(jaxpr))
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        regions = list(nested(eqn))
        for region in regions:
            if id(region) not in seen:
                yield from computed_dtypes(region, seen)
        if regions or eqn.primitive.name in MOVES:
            continue
        for variable in eqn.outvars:
            if hasattr(variable.aval, "dtype"):
                yield variable.aval.dtype
        yield from _operand_precision(eqn)


def _operand_precision(eqn: Eqn) -> list[object]:
    """What a product may round its operands to, besides their own dtypes."""
    if not _PRODUCT.search(eqn.primitive.name):
        return []
    precision = eqn.params.get("precision")
    own = [getattr(atom.aval, "dtype", None) for atom in eqn.invars]
    if isinstance(precision, jax.lax.DotAlgorithm):
        if precision.num_primitive_operations != 1:  # Several products of parts make up for the rounding.
            return []
        kinds = (precision.lhs_precision_type, precision.rhs_precision_type, precision.accumulation_type)
        return [np.dtype(kind) for kind in kinds if kind not in own]
    if isinstance(precision, jax.lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        rounded_to = _PRESET_OPERANDS.get(precision.name, np.dtype(np.float32))
        if "F64" in precision.name or any(rounded_to is dtype for dtype in own):
            return []
        return [rounded_to]
    if isinstance(precision, tuple) and set(precision) == {jax.lax.Precision.HIGHEST}:
        return []
    if any(str(dtype) in ("float32", "complex64") for dtype in own):
        return [TF32]
    return []


def dtypes_by_output(closed: Jaxpr) -> list[frozenset[object]]:
    """For each output, its own dtype and those of the results that it is computed from."""
    body, _ = open_jaxpr(closed)
    everything = frozenset(computed_dtypes(closed, set()))
    inexact = [kind for kind in everything if kind is TF32 or jax.numpy.issubdtype(kind, np.inexact)]
    if len(body.outvars) < 2 or len(inexact) < 2:  # Then the outputs cannot differ in how they are rounded.
        return [everything | {output.aval.dtype} for output in body.outvars]
    whole = convert_constvars_jaxpr(body)
    by_output = []
    for index, output in enumerate(body.outvars):
        only_this = [other == index for other in range(len(body.outvars))]
        part, _ = dce_jaxpr(whole, only_this)
        by_output.append(frozenset(computed_dtypes(part, set())) | {output.aval.dtype})
    return by_output


def surely(comparison: Callable[[], bool]) -> bool:
    """Whether a comparison of dimensions holds for every size that they can take."""
    try:
        return comparison()
    except InconclusiveDimensionOperation:
        return False


def bits_of(size: Any) -> int | None:
    """The least `bits`, from 1, for which a dimension never exceeds `2**bits`. None if it has no bound."""
    for bits in range(1, _MAX_SIZE_BITS + 1):
        if surely(functools.partial(operator.le, size, 2**bits)):
            return bits
    return None
