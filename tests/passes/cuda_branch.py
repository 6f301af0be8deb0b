"""Runs a program's CUDA branch on the CPU, where what cuDNN documents stands in for its kernel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxship
from helpers import DEFAULT
from jaxship import passes
from jaxship.capture import attention
from jaxship.capture.trace import capture
from jaxship.core.model import all_signatures
from jaxship.core.options import CompileOptions
from jaxship.ir import rewriting
from jaxship.jax_compat import exports, lowering
from jaxship_versions import settings


def documented(query, key, value, *rest, scale, causal, window, biased):
    """What cuDNN documents, with its own masks. It may multiply what lies past a length by zero."""
    assert query.dtype == key.dtype == value.dtype != np.float32
    # They are widened first, since XLA can abort on repeating bfloat16 on a processor without AVX-512.
    key, value = (jnp.repeat(x.astype(np.float32), query.shape[2] // key.shape[2], 2) for x in (key, value))
    scores = scale * jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=np.float32)
    if biased:
        assert rest[0].dtype == query.dtype and rest[0].shape[2:] == scores.shape[2:]
        scores += rest[0]
    keys = jnp.arange(key.shape[1])
    behind = jnp.arange(query.shape[1])[:, None] - keys
    if causal:
        scores += jnp.where(behind >= 0, 0, -np.inf)
    if window:
        scores += jnp.where(behind < window, 0, -np.inf)
    if rest[biased:]:
        scores += jnp.where(keys < rest[-1][:, None, None, None], 0, -np.inf)
    return [jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), value).astype(query.dtype)]


def fused(fn, inputs, params=None):
    """A function's trace, and its program after the passes."""
    options = CompileOptions(settings.resolve(target=DEFAULT), attention="fused")
    model = jaxship.Model(fn, params, inputs)
    with attention.standing_in(fused=True):
        captured = capture(all_signatures(model), model.params, print, half_io=False)
    (trace,) = captured.traces.values()
    (region,) = passes.transform(captured, options, print, lambda *_: None).regions.values()
    return trace, region


def kernels(region):
    return [each for each in rewriting.walk(region) if each.primitive is attention.kernel_p]


def run(region, *arrays, kernel=documented):
    weights = {source: source.read() for source in region.sources()}
    rules = ((attention.kernel_p, lowering.rule_from_function(kernel)),)
    exported = exports.export(lambda *x: region.run(weights, x), region.input_specs(), ["cuda"], rules)
    anywhere = dataclasses.replace(exported, disabled_safety_checks=(jax.export.DisabledSafetyCheck.platform(),))
    (answer,) = anywhere.call(*arrays)
    return np.asarray(answer)
