"""Running cases on targets, many per process, and classing each result."""

import contextlib
import functools
import hashlib
import logging
import shutil
import tempfile
import time
import traceback
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxship
from jaxship.capture import attention, boundary
from jaxship.core import dtypes
from jaxship.core.compare import Tolerance, Tolerances, compare
from jaxship.core.names import DEFAULT_SIGNATURE
from jaxship.core.options import CompileOptions
from jaxship.formats import layout
from jaxship.formats.reader import SavedModel
from jaxship.formats.records import Probe
from jaxship.hlo.branches import reachable
from jaxship.hlo.stablehlo import Module
from jaxship.jax_compat import jaxprs
from jaxship.pipeline.compiling import compile_model
from jaxship.reference.trials import Trials, trials_of
from jaxship.runtime import branches
from jaxship.runtime.process import Runtime, RuntimeFailure, TensorFlow
from jaxship_versions import settings
from jaxship_versions.targets import DEFAULT_TARGET, Target, all_targets, find_target
from tools.conformance.case import Arrays, Case

RIGHT, REFUSED, LATE, WRONG, NO_DTYPE = "right", "refused", "failed late", "wrong", "dtype not in release"
CRASHED = "crashed"
"""A bug of ours: the export ended in a traceback."""
_BRANCH_TARGETS = (all_targets()[0], find_target(DEFAULT_TARGET), all_targets()[-1])
_CASES_PER_RUNTIME = 400  # TensorFlow keeps everything that it has compiled.
_FLOAT_POISONS = (np.nan, np.inf, np.nan, -np.inf)
Runtimes = Mapping[Target, TensorFlow]


class Question:
    """A case with its requests and JAX's answers."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.specs, self.requests = case.make()

        self._names: list[str] = []
        self._answer = jax.jit(self._call)
        computed = jaxprs.dtypes_by_output(self._answer.trace(*self.requests[0].values()).jaxpr)
        self.tolerances = dict(zip(self._names, map(Tolerance.of, computed)))

    def _call(self, *arrays: Any) -> Any:
        with attention.standing_in():
            outputs = boundary.leave(self.case.fn(*arrays), half_io=True)
        self._names[:] = outputs
        return list(outputs.values())

    @functools.cached_property
    def answers(self) -> list[Arrays]:
        return [dict(zip(self._names, map(np.asarray, self._answer(*request.values())))) for request in self.requests]

    def digest(self, model: SavedModel) -> str:
        arrays = (array.tobytes() for request in self.requests for array in request.values())
        return model.sha256(layout.GRAPH) + model.sha256(layout.DATA) + hashlib.sha256(b"".join(arrays)).hexdigest()

    def grade(self, model: SavedModel, runtime: TensorFlow, platform: str = "cpu") -> tuple[str, str]:
        """Call the model's branch for `platform`. A runtime that crashes is started again for the next call."""
        on_gpu = bool(runtime.runtime.gpu)
        try:
            with branches.view(model, "cpu" if on_gpu else platform) as folder, runtime.load(folder) as session:
                for request, answer in zip(self.requests, self.answers):
                    actual = session.call(model.meta.signature_def[DEFAULT_SIGNATURE], request)
                    if mismatch := self._mismatch(actual, answer, request, on_gpu):
                        return WRONG, f"{platform}: {mismatch}"
        except RuntimeFailure as error:
            return LATE, f"{platform}: {error}"
        return RIGHT, ""

    def _mismatch(self, actual: Arrays, answer: Arrays, request: Arrays, on_gpu: bool) -> str | None:
        if {n: (x.shape, x.dtype) for n, x in actual.items()} != {n: (x.shape, x.dtype) for n, x in answer.items()}:
            return compare(actual, answer, None).mismatch
        if self.case.mismatch:
            return self.case.mismatch(actual, answer, request)
        found, wanted = (self.case.invariants({name: each[name] for name in answer}) for each in (actual, answer))

        def under(tolerances: Tolerances, slack: Arrays | None = None) -> str | None:
            loosest = max(tolerances.values(), key=lambda tolerance: tolerance.relative)
            return compare(
                found, wanted, {name: tolerances.get(name, loosest) for name in wanted}, slack=slack
            ).mismatch

        # As `export --verify` does, but only where it could matter, since it takes another compilation.
        if not under(self.tolerances):
            return None
        return under(self.bounds(request, answer)[on_gpu], self.gpu_slack(request) if on_gpu else None)

    def bounds(self, request: Arrays, answer: Arrays) -> tuple[Tolerances, Tolerances]:
        """Those of verification, on the CPU and on a GPU. On the CPU, integers must be equal."""
        usual = self._trials.tolerances([Probe("", request, answer)])
        return usual, usual | self._trials.gpu_tolerances(usual)

    def gpu_slack(self, request: Arrays) -> Arrays:
        """How far near ties may move each element on a GPU."""
        probe = self._trials.probe(request)
        return {**probe.slack, **probe.gpu_slack}

    @functools.cached_property
    def _trials(self) -> Trials:
        model = jaxship.Model(self.case.fn, inputs=self.specs, constraints=self.case.constraints)
        options = CompileOptions(settings.resolve(target="max"), half_io=True)
        return trials_of(compile_model(model, options, lambda _: None), (), None)[DEFAULT_SIGNATURE]


def export(question: Question, target: Target, base: Path) -> SavedModel | dict[str, str]:
    """The model, or the result of a case that has none."""
    case = question.case
    model = jaxship.Model(case.fn, inputs=question.specs, constraints=case.constraints)
    options: dict[str, Any] = {"half_io": True, "allow_non_finite": True, "pad_values": _poisons(question)}
    try:
        return SavedModel(jaxship.export(model, base, target=target.name, attention=case.attention, **options))
    except jaxship.Refusal as refusal:
        kinds = {problem.kind for problem in refusal.problems}
        return {"status": NO_DTYPE if kinds == {"element_type"} else REFUSED, "detail": refusal.problems[0].message}
    except jaxship.JaxshipError as error:
        return {"status": REFUSED, "detail": error.detail or error.message}
    except Exception:
        return {"status": CRASHED, "detail": traceback.format_exc()}


def _poisons(question: Question) -> dict[str, Any]:
    """What to pad each input with, so that padding which leaks is seen: NaN, an infinity, or a wild index."""
    poisons: dict[str, Any] = {}
    for place, (name, array) in enumerate(question.requests[0].items()):
        if not dtypes.in_tensorflow(array.dtype):
            continue
        if dtypes.is_inexact(array.dtype):
            poisons[name] = _FLOAT_POISONS[(place + zlib.crc32(question.case.name.encode())) % len(_FLOAT_POISONS)]
        elif dtypes.is_integer(array.dtype):
            poisons[name] = min(np.iinfo(array.dtype).max, np.iinfo(np.int32).max)
        else:
            poisons[name] = True
    return poisons


def _padding(model: SavedModel) -> dict[str, Any]:
    """For a case with symbolic sizes, whether all of them have buckets, or else why not."""
    info = model.signatures[DEFAULT_SIGNATURE]
    if not info.request.variables:
        return {}
    return {"padded": not info.unpadded, "unpadded": "; ".join(info.unpadded.values())}


def ours(
    question: Question, runtimes: Runtimes, elsewhere: Runtimes, scratch: Path, seen: dict[str, Any]
) -> dict[str, Any]:
    """Many harnesses differ only in name. The same model and requests, to the byte, are not run again.

    The runtimes `elsewhere` run the CUDA branch on the CPU.
    """
    results, key = {}, None
    for target, runtime in runtimes.items():
        saved = export(question, target, scratch / target.name)
        if isinstance(saved, dict):
            results[target.name] = saved
            continue
        if not results and (key := question.digest(saved)) in seen:
            return seen[key]
        status, detail = question.grade(saved, runtime, "cuda" if runtime.runtime.gpu else "cpu")
        if status == RIGHT and target in elsewhere and question.case.attention != "fused" and _has_branches(saved):
            status, detail = question.grade(saved, elsewhere[target], "cuda")
        results[target.name] = {"status": status, "detail": detail, **_padding(saved)}
    if key:
        seen[key] = results
    return results


def _has_branches(model: SavedModel) -> bool:
    module = Module.from_bytecode(model.call_modules()[0][1].attr["module"].s)
    platforms = ("cuda", "cpu")
    return bool(module.ops("stablehlo.case")) and reachable(module, platforms, "cuda") != reachable(
        module, platforms, "cpu"
    )


def run(
    cases: Iterable[Case],
    targets: Sequence[Target],
    *,
    peer: bool = False,
    device: str = "cpu",
    tensorflow: str | None = None,
) -> Iterator[dict[str, Any]]:
    """One record per case. A case that JAX itself cannot run on the CPU has no results."""
    logging.getLogger("jaxship").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        stack.callback(logging.getLogger("jaxship").setLevel, logging.NOTSET)
        processes = stack.enter_context(contextlib.ExitStack())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "case"
        seen: dict[str, Any] = {}
        for index, case in enumerate(cases):
            if index % _CASES_PER_RUNTIME == 0:
                processes.close()
                jax.clear_caches()
                each = {target: Runtime.of(target.name, tensorflow, 120, device) for target in targets}
                runtimes = {target: processes.enter_context(runtime.start()) for target, runtime in each.items()}
                elsewhere = {
                    target: processes.enter_context(runtime.start(any_platform=True))
                    for target, runtime in each.items()
                    if target in _BRANCH_TARGETS and device == "cpu" and not peer
                }
            record: dict[str, Any] = {"case": case.name, "suite": case.suite, "time": time.time(), "results": {}}
            with jax.enable_x64(case.x64), warnings.catch_warnings(action="ignore"):
                try:
                    question = Question(case)
                    _ = question.answers
                except Exception as error:
                    yield record | {"jax": f"{type(error).__name__}: {str(error)[:200]}"}
                    continue
                if peer:
                    from tools.conformance.peer import jax2tf_results

                    record["results"] = jax2tf_results(question, runtimes, scratch)
                else:
                    record["results"] = ours(question, runtimes, elsewhere, scratch, seen)
            shutil.rmtree(scratch, ignore_errors=True)
            yield record
