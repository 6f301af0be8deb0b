"""Trying a JAX that we have not tested: a name can stay while what it does changes."""

import functools

import jax
import numpy as np

from jaxship.core import Notify
from jaxship.jax_compat import exports, jaxprs, lowering, mlir, support
from jaxship_versions import version_tuple


def run(notify: Notify) -> None:
    if jax.__version__ not in support.TESTED:
        _try(jax.__version__)
        if version_tuple(jax.__version__) > version_tuple(newest := list(support.TESTED)[-1]):
            notify(
                f"JAX {jax.__version__} is newer than {newest}, the newest that jaxship is tested with; use --verify"
            )


@functools.cache
def _try(_version: str) -> None:
    """Take one operation the whole way: trace it, apply it again, lower it by a rule of ours, and write it."""
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    try:
        (call,) = jaxprs.prune(jax.make_jaxpr(jax.jit(lambda x: jax.lax.abs(x)))(spec))[0].eqns
        (eqn,) = jaxprs.open_jaxpr(jaxprs.callee(call))[0].eqns
        rules = ((eqn.primitive, lowering.rule_from_function(lambda x: [-x])),)
        exported = exports.export(
            lambda x: jaxprs.bind(eqn, eqn.primitive, eqn.params, None, [x]), [spec], ["cpu"], rules
        )
        written = mlir.serialize(mlir.deserialize(exported.mlir_module_serialized, mlir.new_context()), "1.0.0")
        replaced = "vhlo.negate_v1" in mlir.versioned_op_names(written)
    except Exception as error:
        raise support.unsupported(f"a trial export fails with {type(error).__name__}: {error}") from error
    if not replaced:
        raise support.unsupported("it ignores our lowerings")
