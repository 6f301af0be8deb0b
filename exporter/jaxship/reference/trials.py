"""Asking JAX about a compiled signature: the requests to try, its answers, and how closely they must be met."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxship.core import dtypes
from jaxship.core.compare import TF32, Tolerance, compare, distances, typical
from jaxship.core.dtypes import Array
from jaxship.core.sources import Source
from jaxship.formats import inputs
from jaxship.formats.records import Probe
from jaxship.lower.compiled import Compiled, Entry
from jaxship.reference import near_ties, stand_ins
from jaxship.reference.answers import Arrays, Reference
from jaxship_versions.errors import JaxshipError

# An output may differ by this many times the rounding noise that it was seen to have.
_NOISE_MARGIN = 16
# An output that is smaller than this may be what rounding left of larger values, which only its noise can tell.
_SMALL = 0.01
# The relative error of rounding to TF32, which keeps ten bits of the fraction.
_TF32_ERROR = 2**-11
# The relative error that a few roundings to bfloat16 leave in a value.
_BFLOAT16_ERROR = 2**-7
# Of the error that an output is allowed, what one operation may add. In float32, 16 units in the last place.
_SHARE_PER_OPERATION = 0.02


class Trials:
    """Requests for one signature, the answers that JAX gives to them, and how closely those must be met.

    A signature is a JAX function, perhaps between a preprocessor and a postprocessor, which are its *stages*. Names
    that start with `core` are about the function alone. `tolerance` is the relative one that the user chose, if any.
    """

    def __init__(self, entry: Entry, reference: Reference, examples: Sequence[Arrays], tolerance: float | None) -> None:
        self.entry = entry
        self.reference = reference
        self.name = entry.trace.name
        self._chosen_tolerance = tolerance

        requests = examples or stand_ins.examples(entry)
        self.examples = [{**entry.defaults, **request} for request in requests]
        """The user's examples or, where there are none, any stand-ins. Defaults are filled in."""
        self.given = self.examples if examples else []
        """The examples that came from the user."""

        self.core_tolerances: dict[str, Tolerance] = {}
        """The tolerance of each output of the JAX function, by the types that it is computed in."""
        for name, computed_dtypes in entry.trace.computed_dtypes.items():
            usual = Tolerance.of(computed_dtypes)
            relative = usual.relative if tolerance is None else tolerance
            self.core_tolerances[name] = Tolerance(relative, usual.absolute)

    def without_stages(self, name: str) -> "Trials":
        """The trials of the signature `name`, which calls the same JAX function directly. They have no examples."""
        entry = dataclasses.replace(self.entry, pre=None, post=None, defaults=self.entry.bare_defaults)
        bare = Trials(entry, self.reference, (), self._chosen_tolerance)
        bare.name = name
        return bare

    @functools.cached_property
    def core_examples(self) -> list[dict[str, Array]]:
        """The examples as the JAX function gets them."""
        return [self.preprocessed(example) for example in self.examples]

    def preprocessed(self, request: Arrays) -> dict[str, Array]:
        """What the JAX function gets for a request to the signature."""
        if self.entry.pre:
            return self.entry.pre.call(request)
        return dict(request)

    def answer(self, request: Arrays, *, stored: bool = False) -> dict[str, Array]:
        """The signature's outputs, from JAX. With `stored`, it uses the weights in the form that the artifact holds."""
        arrays = self.preprocessed(request)
        outputs = self.reference.answer_with_stored_weights(arrays) if stored else self.reference.answer(arrays)
        if self.entry.post:
            return self.entry.post.call(self.entry.for_the_response(outputs, arrays))
        return outputs

    def probe(self, request: Arrays) -> Probe:
        """The request, the answer that the exported model must give, and what near ties may do to that."""
        answer = self.answer(request, stored=self.reference.approximate)
        if self.reference.rounds_products:
            return self._probe_of_float32(request, answer)
        errors = {name: each.relative * _SHARE_PER_OPERATION for name, each in self.core_tolerances.items()}
        tf32_errors = {name: _TF32_ERROR for name in self._fed_by_tf32 if errors[name] < _TF32_ERROR}
        gpu_slack: Arrays = {}
        if tf32_errors and self.reference.for_a_gpu:
            gpu_slack = self._slack(request, errors | tf32_errors)
        return Probe(self.name, request, answer, self._slack(request, errors), gpu_slack)

    def _probe_of_float32(self, request: Arrays, rounded: Arrays) -> Probe:
        """A probe that holds a model with bfloat16 products to the floats of the function itself.

        What a near tie decides may fall either way in fewer bits, so there the `rounded` answer is right too.
        """
        exact = self.answer(request)
        slack = dict(self._slack(request, dict.fromkeys(self.core_tolerances, _BFLOAT16_ERROR)))
        answer = dict(rounded)
        for name, array in exact.items():
            if not dtypes.is_inexact(array.dtype):
                continue
            answer[name] = array
            if name in slack:
                either_way = slack[name] + distances(rounded[name], array)
                slack[name] = np.where(slack[name] > 0, either_way, 0).astype(slack[name].dtype)
        return Probe(self.name, request, answer, slack)

    def _slack(self, request: Arrays, errors: Mapping[str, float]) -> Arrays:
        """How far near ties may move the outputs, if the operations behind each have this relative error."""
        return near_ties.slack(self.entry, self.reference, request, errors, tolerances=self.tolerances([]))

    def tolerances(self, probes: Sequence[Probe]) -> dict[str, Tolerance]:
        """The tolerance of each output of the signature, on a CPU.

        Where a probe has a small float, the outputs may differ by their noise too, if that is small beside 1.
        """
        tolerances = dict(self.core_tolerances)
        for probe in probes:
            if not _has_small_floats(probe.outputs):
                continue
            noise = self.reference.noise(self.preprocessed(probe.inputs))
            for name, tolerance in tolerances.items():
                tolerances[name] = widened(tolerance, noise[name], most=tolerance.relative * _SMALL)
        if not self.entry.post:
            return tolerances

        # TensorFlow's ops may mix the function's outputs, and round them further. So each gets the loosest of all.
        candidates = list(tolerances.values())
        for spec in self.entry.outputs.values():
            if spec.dtype in dtypes.HALF_FLOATS:
                candidates.append(Tolerance.of([spec.dtype]))
        relative = max(each.relative for each in candidates)
        absolute = max(each.absolute for each in candidates)
        return dict.fromkeys(self.entry.outputs, Tolerance(relative, absolute))

    def gpu_tolerances(self, usual: Mapping[str, Tolerance]) -> dict[str, Tolerance]:
        """The tolerances that are looser on a GPU than the `usual` ones: those of floats that TF32 products move."""
        moved = self._fed_by_tf32
        if moved and self.entry.post:
            moved = list(usual)  # A postprocessor may carry the error to any output.
        loosened = {}
        for name in moved:
            if not dtypes.is_inexact(self.entry.outputs[name].dtype):
                continue
            tolerance = usual[name].with_tf32()
            if tolerance != usual[name]:
                loosened[name] = tolerance
        return loosened

    @property
    def _fed_by_tf32(self) -> list[str]:
        """The outputs of the JAX function that get more room for TF32 products."""
        if self._chosen_tolerance is not None:  # The user's choice holds on every device.
            return []
        return [name for name, computed in self.entry.trace.computed_dtypes.items() if TF32 in computed]

    def mismatch(self, actual: Arrays, expected: Arrays, request: Arrays, reference: str) -> tuple[str, str] | None:
        """An output in which two of JAX's own answers to `request` differ by more than rounding explains, and how.

        `reference` is what the description calls the source of `expected`.
        """
        noise = None  # It costs further runs, so it is measured only once something differs.
        for name, wanted in expected.items():
            found = actual[name]
            tolerance = self.core_tolerances[name]
            if not compare({name: found}, {name: wanted}, {name: tolerance}).mismatch:
                continue
            if noise is None:
                noise = self.reference.noise(request)
            if dtypes.is_inexact(wanted.dtype):
                tolerance = widened(tolerance, noise[name])
            else:  # Rounding may break a near tie either way.
                found = np.where(noise[name] > 0, wanted, found)
            description = compare({name: found}, {name: wanted}, {name: tolerance}, reference).mismatch
            if description:
                return name, description
        return None

    def cost_of_narrowing(self, request: Arrays) -> dict[str, float]:
        """The largest change that storing the weights in fewer bits makes to each output that is a number."""
        narrow = self.answer(request, stored=True)
        original = self.answer(request)
        changes = {}
        for name, before in original.items():
            if not dtypes.is_numeric(before.dtype):
                continue
            after = narrow[name]
            if (np.isfinite(before) & ~np.isfinite(after)).any():
                raise JaxshipError(
                    f"in fewer bits, output {name!r} of signature {self.name!r} is no longer finite",
                    fix="store the weights as bfloat16, which has float32's range, or as they are",
                )
            changes[name] = compare({name: after}, {name: before}, None).error
        return changes


def trials_of(compiled: Compiled, examples: Sequence[object], tolerance: float | None) -> dict[str, Trials]:
    """The trials of each signature of a model. An example goes to every signature that it fits."""
    requests = {name: (entry.request, entry.defaults) for name, entry in compiled.entries.items()}
    examples_by_signature: dict[str, list[Arrays]] = {name: [] for name in compiled.entries}
    for example in examples:
        for name, arrays in inputs.conform_example(example, requests, compiled.aliases).items():
            examples_by_signature[name].append(arrays)

    weights_read: dict[Source, Array] = {}  # The signatures share it, so that each weight is read once.
    trials = {}
    for name, entry in compiled.entries.items():
        reference = Reference(entry, compiled, weights_read)
        trials[name] = Trials(entry, reference, examples_by_signature[name], tolerance)
    return trials


def widened(tolerance: Tolerance, noise: Array, most: float = math.inf) -> Tolerance:
    """The tolerance, with room for the rounding noise that an output was seen to have, up to `most`."""
    room = min(most, _NOISE_MARGIN * float(noise.max(initial=0)))
    # One digit, so that the last bits of this machine's arithmetic do not reach the manifest.
    rounded = float(f"{room:.0e}")
    return Tolerance(tolerance.relative, max(tolerance.absolute, rounded))


def free_of_nan(outputs: Arrays) -> bool:
    """Whether no output holds a NaN. Infinities can be meant, as in masked logits, but NaN seldom is."""
    floats = [array for array in outputs.values() if dtypes.is_inexact(array.dtype)]
    return not any(np.isnan(array).any() for array in floats)


def _has_small_floats(outputs: Arrays) -> bool:
    floats = [array for array in outputs.values() if dtypes.is_inexact(array.dtype) and array.size]
    return any(typical(array) < _SMALL for array in floats)
