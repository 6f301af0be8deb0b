"""From a signature's region to a module for the target: lower it, rewrite it, and have the gate judge it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxship.capture import closures, failures, one_device
from jaxship.capture.trace import Trace
from jaxship.core import JaxshipError, Source, user_code
from jaxship.core.options import CompileOptions
from jaxship.core.problems import Problem
from jaxship.hlo import rewrites
from jaxship.hlo.gate.findings import Candidate
from jaxship.hlo.gate.judge import judge
from jaxship.hlo.placeholders import PLACEHOLDER, pass_arguments_down
from jaxship.hlo.rewrites.jaxlib_kernels import replace_jaxlib_kernels
from jaxship.hlo.stablehlo import Module
from jaxship.ir.records import Region
from jaxship.jax_compat import Exported, Rules, any_size, exports, jaxprs
from jaxship.lower import kernels, lowerings
from jaxship.lower.lowerings.base import Lowering
from jaxship.passes.variables import Variable
from jaxship_versions import Stamp, Target

SPARE_ARGUMENT = np.zeros((), np.float32)
"""Passed to a module that would have no arguments, which some releases cannot call."""

# A serialized module must stay under 2 GiB, and this leaves 64 MiB for its operations.
_MAX_CONSTANT_BYTES = 2**31 - 2**26


@dataclass(frozen=True)
class JudgedModule:
    """A module that has been through the gate."""

    module: bytes
    """Bytecode in the target's StableHLO version. Empty if there are problems."""
    rewrites: tuple[str, ...]
    """The names of the lowerings and the StableHLO rewrites that were applied."""
    notices: tuple[str, ...]
    problems: tuple[Problem, ...]
    """Why the target cannot run it."""


@dataclass(frozen=True)
class Lowered:
    """JAX's own bytecode with our lowerings, the same for every target. It takes its variables, then its inputs."""

    exported: Exported
    applied: tuple[Lowering, ...]

    def module(self) -> Module:
        """A new copy of the module, in which nested functions get their weights as arguments."""
        module = Module.from_bytecode(self.exported.mlir_module_serialized)
        if module.custom_calls(PLACEHOLDER):
            first_weight = len(module.arguments) - len(self.exported.in_avals)
            pass_arguments_down(module, first_weight)
        return module


class Unlowerable(Exception):
    """JAX failed to lower what it traced, as its cause says. It may do better at fixed sizes."""

    def __init__(self, trace: Trace, stamp: Stamp) -> None:
        self.trace = trace
        self._stamp = stamp

    def explained(self) -> JaxshipError:
        """The error for the user, with a constraint that would help, if there is one."""

        def attempt(*arguments: Any, **keywords: Any) -> None:
            closed = one_device.gathered(self.trace.attempt(*arguments, **keywords).closed)
            specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals]
            with any_size.standing_in():
                exports.export(jaxprs.jaxpr_as_fun(closed), specs, self._stamp.platforms, lowerings.rules(self._stamp))

        return failures.explain(self.trace.name, self.__cause__ or self, self.trace.inputs.request, attempt)


class _Main(NamedTuple):
    """The function that becomes a module's `main`."""

    function: Callable[..., object]
    argument_specs: Sequence[object]
    rules: Rules
    """The lowerings that it needs, besides the usual ones."""


def lower(trace: Trace, region: Region, variables: Mapping[Source, Variable], options: CompileOptions) -> Lowered:
    """Lower the final region of one signature to StableHLO. Raises `Unlowerable` where JAX cannot."""
    stamp = options.settings.stamp
    if options.self_contained:
        main = _with_constants(region, list(trace.outputs))
    else:
        main = _with_variables(region, variables)

    applied: list[Lowering] = []
    rules = main.rules + lowerings.rules(stamp, applied.append)
    try:
        with any_size.standing_in():
            exported = exports.export(main.function, main.argument_specs, stamp.platforms, rules)
    except JaxshipError:
        raise
    except Exception as error:
        is_a_limit_of_jax = isinstance(error, NotImplementedError | jaxprs.InconclusiveDimensionOperation)
        if user_code.is_our_bug(error) and not is_a_limit_of_jax:
            raise
        raise Unlowerable(trace, stamp) from error
    return Lowered(exported, tuple(dict.fromkeys(applied)))


def _with_variables(region: Region, variables: Mapping[Source, Variable]) -> _Main:
    """A `main` that takes the stored weights, and then the inputs."""
    sources = region.sources()

    def main(weights: Sequence[jax.Array], *inputs: jax.Array) -> list[jax.Array]:
        restored = {source: variables[source].restore(stored) for source, stored in zip(sources, weights)}
        return region.run(restored, inputs)

    weight_specs = [jax.ShapeDtypeStruct(source.shape, variables[source].source.dtype) for source in sources]
    if not weight_specs and not region.inputs:
        weight_specs.append(jax.ShapeDtypeStruct(SPARE_ARGUMENT.shape, SPARE_ARGUMENT.dtype))
    return _Main(main, [weight_specs, *region.input_specs()], rules=())


def _with_constants(region: Region, output_names: Sequence[str]) -> _Main:
    """A `main` that holds the weights, takes only the inputs, and names its results."""
    if sum(source.nbytes for source in region.sources()) > _MAX_CONSTANT_BYTES:
        raise JaxshipError("a single file holds its weights as constants, at most 2 GB of them; write a SavedModel")
    weights = {source: source.read() for source in region.sources()}

    def main(*inputs: jax.Array) -> dict[str, jax.Array]:
        return dict(zip(output_names, region.run(weights, inputs)))

    rules = closures.constant_rules(lambda index: weights[region.nested_weights[index]])
    return _Main(main, region.input_specs(), rules)


def finish(
    candidate: Candidate,
    target: Target,
    lowered_by: Sequence[Lowering] = (),
    on_rewritten: Callable[[Module], None] | None = None,
) -> JudgedModule:
    """Rewrite a module in place for the target, and judge it. `on_rewritten` is shown the module in between."""
    replaced_kernels = replace_jaxlib_kernels(candidate.module, candidate.stamp, kernels.find)
    applied = rewrites.rewrite(candidate.module, target, candidate.stamp)
    if on_rewritten is not None:
        on_rewritten(candidate.module)
    judgement = judge(dataclasses.replace(candidate, rewritten=True), target)

    names = [lowering.name for lowering in lowered_by]
    names += replaced_kernels
    names += [rewrite.name for rewrite in applied]
    notices = [lowering.notice for lowering in lowered_by if lowering.notice]
    notices += [rewrite.notice for rewrite in applied if rewrite.notice]
    return JudgedModule(judgement.bytecode, tuple(dict.fromkeys(names)), tuple(notices), judgement.problems)
