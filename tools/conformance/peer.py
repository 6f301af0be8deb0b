"""The same cases through jax2tf, and whether `jaxship check` foretells what happens to each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from jax.experimental import jax2tf

from jaxship.capture import boundary
from jaxship.core import specs
from jaxship.formats import stored
from jaxship.formats.reader import SavedModel
from jaxship.hlo import parsing
from jaxship.hlo.gate import graph
from jaxship.hlo.gate.findings import Candidate
from jaxship.hlo.gate.judge import judge
from jaxship.runtime.process import TensorFlow
from jaxship_versions.targets import Target
from tools import peer_settings
from tools.conformance.runner import REFUSED, RIGHT, Question


def jax2tf_results(question: Question, runtimes: Mapping[Target, TensorFlow], scratch: Path) -> dict[str, Any]:
    """jax2tf has no target. Each release gets the oldest serialization version, and the next if that does better."""
    results: dict[str, Any] = {}
    for version in peer_settings.VERSIONS:
        waiting = {
            target: runtime
            for target, runtime in runtimes.items()
            if not results or (results[target.name]["status"] != RIGHT and version in target.serialization_versions)
        }
        for name, result in _results(question, waiting, scratch / str(version), version).items() if waiting else ():
            if name not in results or result["status"] == RIGHT:
                results[name] = result
    return results


def _results(question: Question, runtimes: Mapping[Target, TensorFlow], scratch: Path, version: int) -> dict[str, Any]:
    try:
        model = _export(question, scratch, version)
    except Exception as error:
        return {
            target.name: {"status": REFUSED, "detail": f"{type(error).__name__}: {str(error)[:120]}"}
            for target in runtimes
        }
    modules, results = [(module, parsing.parse(module)) for module in stored.modules(model)], {}
    for target, runtime in runtimes.items():
        result = dict(zip(("status", "detail"), question.grade(model, runtime)))
        problems = graph.problems(model, target)
        problems += [
            problem
            for module, parsed in modules
            for problem in judge(Candidate(parsed, module.stamp, module), target, ["cpu"], quick=True).problems
        ]
        results[target.name] = result | {"check": not problems, "reason": problems[0].message if problems else ""}
    return results


def _export(question: Question, scratch: Path, version: int) -> SavedModel:
    parsed = {name: specs.parse_spec(text) for name, text in question.specs.items()}
    converted = jax2tf.convert(
        lambda *inputs: boundary.leave(question.case.fn(*inputs), half_io=True),
        polymorphic_shapes=[",".join(map(str, spec.dims)) for spec in parsed.values()],
        polymorphic_constraints=question.case.constraints,
        with_gradient=False,
    )
    signature = [
        tf.TensorSpec([d if isinstance(d, int) else None for d in s.dims], s.dtype, name) for name, s in parsed.items()
    ]
    with peer_settings.best(version):
        function = tf.function(converted, autograph=False, jit_compile=True).get_concrete_function(*signature)
    tf.saved_model.save(tf.Module(), str(scratch), signatures=function)
    return SavedModel(scratch)
