"""Asking JAX about a compiled model: the requests to try, and its answers to them."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxship.assemble.compiled import Compiled
from jaxship.core import Array, Notify, dtypes, samples
from jaxship.core.compare import compare, tolerance_for
from jaxship.formats import Probe, inputs
from jaxship.verification.reference import Reference


class Trials:
    def __init__(self, compiled: Compiled, examples: Sequence[object], tolerance: float | None) -> None:
        self._compiled, self._tolerance = compiled, tolerance
        self._reference = Reference(compiled.variables)
        requests = {name: (entry.request, entry.defaults) for name, entry in compiled.entries.items()}
        fitted = [inputs.conform_example(example, requests) for example in examples]
        self.examples: dict[str, list[dict[str, Array]]] = {
            name: [{**entry.defaults, **example[name]} for example in fitted if name in example]
            for name, entry in compiled.entries.items()
        }

    def tolerance(self, signature: str) -> float:
        computed = self._compiled.entries[signature].trace.computed_dtypes
        return tolerance_for(computed) if self._tolerance is None else self._tolerance

    def core(self, signature: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The answer of the JAX function alone, with no TensorFlow ops around it."""
        return self._reference.answer(self._compiled.entries[signature].trace, arrays)

    def core_request(self, signature: str, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Array]:
        """Inputs for the JAX function at these sizes: an example resized, or seeded values that give no NaN."""
        entry = self._compiled.entries[signature]
        request, examples = entry.trace.inputs.request, self.examples[signature]
        if examples:
            return samples.resized(entry.pre.call(examples[0]) if entry.pre else examples[0], request, sizes)
        defaults = {} if entry.pre else entry.defaults
        arrays = samples.seeded(request, sizes, seed=seed) | dict(defaults)
        if _free_of_nan(self.core(signature, arrays)):
            return arrays
        return samples.seeded(request, sizes, gentle=True, seed=seed) | dict(defaults)

    def answer(self, signature: str, arrays: Mapping[str, Array], *, stored: bool = False) -> dict[str, Array]:
        entry = self._compiled.entries[signature]
        arrays = entry.pre.call(arrays) if entry.pre else arrays
        outputs = self._reference.answer_with_stored_weights(entry, arrays) if stored else self.core(signature, arrays)
        return entry.post.call(outputs) if entry.post else outputs

    def probes(self, notices: Notify) -> tuple[list[Probe], float | None]:
        """Requests at two sizes or more of each dimension, with their answers, and what narrower weights cost."""
        probes, errors = [], []
        for name in self._compiled.entries:
            answers = []
            for arrays in self._requests(name):
                answers.append(outputs := self.answer(name, arrays))
                if self._compiled.narrowed_weights:
                    stored = self.answer(name, arrays, stored=True)
                    numeric = [key for key in outputs if dtypes.is_numeric(outputs[key].dtype)]
                    errors.append(
                        compare({k: stored[k] for k in numeric}, {k: outputs[k] for k in numeric}, None).error
                    )
                    outputs = stored
                probes.append(Probe(name, arrays, outputs))
            if not any(map(_free_of_nan, answers)):
                notices(
                    f"signature {name!r} gives NaN on every probe, which proves little; give realistic --example inputs"
                )
        return probes, max(errors, default=None)

    def _requests(self, signature: str) -> list[dict[str, Array]]:
        entry, examples = self._compiled.entries[signature], self.examples[signature]
        more = samples.varied_sizes(entry.request, [samples.sizes_of(example, entry.request) for example in examples])
        if examples:
            return examples + [samples.resized(examples[0], entry.request, sizes) for sizes in more]
        if entry.pre:
            return [samples.seeded(entry.request, sizes, gentle=True) | dict(entry.defaults) for sizes in more]
        return [self.core_request(signature, sizes, seed) for seed, sizes in enumerate(more)]


def _free_of_nan(outputs: Mapping[str, Array]) -> bool:
    """Infinities can be meant, as in masked logits. NaN seldom is."""
    return not any(np.isnan(array).any() for array in outputs.values() if dtypes.is_inexact(array.dtype))
