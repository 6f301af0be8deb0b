"""The requests that a model is verified on, with JAX's answers. Which of them are stored is decided here too."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxship.core import JaxshipError, Notify, RequestSpec, dtypes, samples
from jaxship.core.buckets import Buckets
from jaxship.formats import Probe
from jaxship.reference import stand_ins
from jaxship.reference.answers import Arrays
from jaxship.reference.trials import Trials, free_of_nan

# An answer is steady if this many times its rounding noise is within its tolerance.
_NOISE_MARGIN = 4
# The first bucket is the one that the first warmup request compiles anyway.
_PROBED_BUCKETS = (2, 0)
_MOST_SIZES_TRIED = 128
_MOST_BYTES = 2**26  # Of a probe's largest array.


@dataclass(frozen=True)
class Probes:
    """The probes of one signature."""

    stored: Sequence[Probe] = ()
    private: Sequence[Probe] = ()
    """Those made from the user's examples, which check the export and are then forgotten."""


def make(trials: Trials, synthetic: Trials, buckets: Buckets, notify: Notify, *, store_examples: bool) -> Probes:
    """The probes of the signature of `trials`.

    `synthetic` answers synthetic requests. It is the same signature, or else its way around its processors.
    """
    own = [trials.probe(arrays) for arrays in _around(trials.given, trials, buckets)]
    if own and store_examples:
        probes = Probes(stored=own)
    elif own:
        # The examples stand for the model's domain. A made-up request that may lie outside it proves nothing.
        steady = [probe for probe in _synthetic_probes(synthetic, buckets) if _is_steady(probe, synthetic)]
        if not steady:
            notify(
                f"signature {trials.name!r} has no stored probes, because it gives no steady answer to synthetic "
                "inputs; --store-examples keeps the examples as probes"
            )
        probes = Probes(steady, [_with_own_noise(probe, trials) for probe in own])
    else:
        probes = Probes(stored=_synthetic_probes(synthetic, buckets))
    if not any(free_of_nan(probe.outputs) for probe in (*probes.stored, *probes.private)):
        notify(
            f"signature {trials.name!r} gives NaN on every probe, which proves little; give realistic --example inputs"
        )
    if trials.reference.emulated:
        notify(
            "this host lacks the function's devices, so JAX's answers come from the same one-device form; to "
            "compare with the original, give it a mesh of CPUs and set JAX_NUM_CPU_DEVICES"
        )
    return probes


def without_stages(bare: Trials, buckets: Buckets) -> list[Probe]:
    """The probes of a public signature that skips the stages of another."""
    return _synthetic_probes(bare, buckets)


def _more_sizes(trials: Trials, buckets: Buckets, examples: Sequence[Arrays]) -> list[dict[str, int]]:
    """Sizes to add to those of the examples: at the edges of buckets, two for each dimension, and 0 if it may be."""
    request = trials.entry.request
    covered = [samples.sizes_of(example, request) for example in examples]
    # The rows of a ragged request are padded already, and each new length costs JAX a compile.
    at_edges = [] if trials.entry.ragged else [each for each in _at_edges(trials, buckets) if each not in covered]
    return at_edges + samples.varied_sizes(request, covered + at_edges) + samples.empty_sizes(request)


def _at_edges(trials: Trials, buckets: Buckets) -> list[dict[str, int]]:
    """The least and the most that are padded to a few small buckets. Each pair costs TensorFlow one compile."""
    request = trials.entry.request
    edges = buckets.of(request)
    if not edges:
        return []
    own_request = trials.entry.trace.inputs.request
    found = []
    for place in _PROBED_BUCKETS:
        inside = {}
        for name, own in edges.items():
            inside[name] = _sizes_in_a_bucket(own, place)
        for end in (slice(None, _MOST_SIZES_TRIED), slice(None, -_MOST_SIZES_TRIED, -1)):
            choices = {name: sizes[end] for name, sizes in inside.items()}
            for sizes in itertools.islice(samples.sizes_where(request, choices, _distinct(request)), 1):
                is_small = request is not own_request or trials.reference.footprint.largest_bytes(sizes) < _MOST_BYTES
                if sizes not in found and is_small:
                    found.append(sizes)
    return found


def _sizes_in_a_bucket(edges: Sequence[int], place: int) -> range:
    """The sizes of the first bucket, or else of one near `place` that holds several, so that some are padded."""
    buckets = [range(previous + 1, last + 1) for previous, last in itertools.pairwise((0, *edges))]
    if place == 0:
        return buckets[0]
    preferred = buckets[place:] + buckets[:place][::-1]
    return next((sizes for sizes in preferred if len(sizes) > 1), preferred[0])


def _distinct(request: RequestSpec) -> dict[str, int]:
    return samples.varied_sizes(request)[0]


def _around(examples: Sequence[Arrays], trials: Trials, buckets: Buckets) -> list[Arrays]:
    """The examples, and the first at other sizes."""
    if not examples:
        return []
    more_sizes = _more_sizes(trials, buckets, examples)
    return [*examples, *(samples.resized(examples[0], trials.entry.request, sizes) for sizes in more_sizes)]


def _synthetic_probes(trials: Trials, buckets: Buckets) -> list[Probe]:
    """Probes that hold nothing of the user's: stand-ins for text and features, and otherwise seeded values."""
    examples = stand_ins.examples(trials.entry)
    if examples:
        return [trials.probe(arrays) for arrays in _around(examples, trials, buckets)]
    probes = []
    for seed, sizes in enumerate(_more_sizes(trials, buckets, [])):
        request = _synthetic_request(trials, sizes, seed)
        if request is not None:
            probes.append(trials.probe(request))
    return probes


def _synthetic_request(trials: Trials, sizes: Mapping[str, int], seed: int) -> Arrays | None:
    """Ever gentler values are tried until the answer has no NaN. None if the processors turn them all down."""
    entry = trials.entry
    candidates = [samples.seeded(entry.request, sizes, gentle=True, seed=seed), samples.ones(entry.request, sizes)]
    if not entry.pre:
        candidates.insert(0, samples.seeded(entry.request, sizes, seed=seed))
    answered = None
    for arrays in candidates:
        request = arrays | dict(entry.defaults)
        try:
            answer = trials.answer(request)
        except JaxshipError:
            if not entry.stages:
                raise
            continue  # A processor has turned it down.
        answered = request
        if free_of_nan(answer):
            break
    return answered


def _is_steady(probe: Probe, trials: Trials) -> bool:
    """Whether JAX's own answer is a number, and stays within the tolerance when it is rounded differently."""
    inputs = trials.preprocessed(probe.inputs)
    answer = trials.reference.answer(inputs)
    if not free_of_nan(answer):
        return False
    for name, noise in trials.reference.noise(inputs).items():
        # A postprocessor may carry a near tie from any output to any other.
        has_slack = bool(probe.slack) if trials.entry.post else name in probe.slack
        if has_slack or not dtypes.is_inexact(answer[name].dtype):
            continue
        with np.errstate(all="ignore"):
            allowed = trials.core_tolerances[name].around(answer[name].astype(complex))
        if (_NOISE_MARGIN * noise > allowed).any():
            return False
    return True


def _with_own_noise(probe: Probe, trials: Trials) -> Probe:
    """A private probe, with slack for the noise of its small outputs.

    The manifest's tolerances follow from the stored probes alone, so they have no room for it.
    """
    usual = trials.tolerances([])
    slack = dict(probe.slack)
    for name, tolerance in trials.tolerances([probe]).items():
        if dtypes.is_inexact(probe.outputs[name].dtype) and tolerance.absolute > usual[name].absolute:
            room = np.full(probe.outputs[name].shape, tolerance.absolute, np.float32)
            slack[name] = np.maximum(room, slack.get(name, 0))
    return dataclasses.replace(probe, slack=slack)
