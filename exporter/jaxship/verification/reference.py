"""JAX's answer to a request, from the user's own function."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxship.assemble.compiled import Entry
from jaxship.capture import closures
from jaxship.capture.trace import Trace
from jaxship.core import Array, JaxshipError, Source, user_code
from jaxship.core.user_code import hand_over
from jaxship.jax_compat import exports
from jaxship.lower import lowerings, program
from jaxship.transforms.variables import Variable


class Reference:
    """Runs traces on the CPU, whose arithmetic is that of the runtimes we compare with. Each weight is read once."""

    def __init__(self, variables: Mapping[Source, Variable]) -> None:
        self._variables = variables
        self._values: dict[Source, Array] = {}
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def answer(self, trace: Trace, inputs: Mapping[str, Array]) -> dict[str, Array]:
        used = set(trace.steps.sources())
        sources = [source for source in trace.parameters if source in used]

        def function(values: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            known = dict(zip(sources, values))
            return trace.function(
                [known[s] if s in known else jnp.zeros(s.shape, s.dtype) for s in trace.parameters], arguments
            )

        return self._call(trace, function, sources, inputs, "original")

    def answer_with_stored_weights(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The same, with each weight rounded as it is stored."""
        stored = [self._variables[source].source for source in entry.steps.sources()]

        def function(values: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
            # The steps have symbolic shapes, which only an exported function can be called with.
            main, specs, _ = program.with_variables(entry.steps, self._variables)
            rules = lowerings.reference_rules() + closures.constant_rules(lambda index: stored[index].read())
            weights = values if values or arguments else [program.SPARE_ARGUMENT]
            return dict(zip(entry.trace.outputs, exports.export(main, specs, ["cpu"], rules).call(weights, *arguments)))

        return self._call(entry.trace, function, stored, inputs, "stored")

    def _call(
        self,
        trace: Trace,
        function: Callable[..., object],
        sources: Sequence[Source],
        inputs: Mapping[str, Array],
        kind: str,
    ) -> dict[str, Array]:
        for source in sources:
            if source not in self._values:
                self._values[source] = source.read()
        arguments = (
            [self._values[s] for s in sources],
            [inputs[i.name].astype(i.argument_dtype) for i in trace.inputs.leaves],
        )
        key = trace.name, kind, tuple(array.shape for array in arguments[1])
        with _explained(trace.name), jax.default_device(jax.devices("cpu")[0]):
            if key not in self._compiled:
                self._compiled[key] = exports.compile_with_rules(function, arguments, lowerings.reference_rules())
            return {name: np.array(value) for name, value in hand_over(self._compiled[key], *arguments).items()}


@contextlib.contextmanager
def _explained(signature: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, JaxshipError) or user_code.is_our_bug(error):
            raise
        raise user_code.failure(f"JAX cannot run signature {signature!r} on the CPU to compare with", error) from error
