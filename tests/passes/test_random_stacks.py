"""Random programs over stacks of layers give JAX's answers after the passes, and store no more than they were given."""

import jax
import numpy as np
import pytest
from stacked_programs import RandomModel

import jaxship
from helpers import SPREAD, assert_close, call, long, quick
from jaxship import passes
from jaxship.capture import closures
from jaxship.capture.trace import capture
from jaxship.core.model import all_signatures
from jaxship.core.options import CompileOptions
from jaxship.jax_compat import exports
from jaxship_versions import settings

LIMITS = {
    "stacks._SMALL_LAYER_ELEMENTS": [16],
    "stacks._MAX_UNROLLED_TURNS": [24, 24, 3, 1],
    "unstacking._MIN_SWITCHED_BYTES": [0, 2**19],
    "folding._MAX_WORKING_BYTES": [2**20, 600],
    "quantizing._MIN_ELEMENTS": [32],
    "quantizing._MIN_CHANNEL": [2],
    "packing._MANY": [32, 4],
}
"""Lower limits give small models the treatment of large ones."""
OPTIONS = {
    "default": ({}, 2e-4),
    "no folding": ({"fold": False}, 2e-4),
    "8 bits": ({"weights_dtype": np.dtype(np.int8)}, 0.2),
    "float16": ({"weights_dtype": np.dtype(np.float16)}, 0.02),
    "bfloat16 products": ({"precision": "bfloat16"}, 0.2),
}
"""The options, each with the tolerance for its answers."""


def run(region, request):
    weights = {source: source.read() for source in region.sources()}
    rules = closures.constant_rules(lambda index: weights[region.nested_weights[index]])
    exported = exports.export(lambda *inputs: region.run(weights, inputs), region.input_specs(), ["cpu"], rules)
    return exported.call(*request.values())


def stored_bytes(variables):
    return sum(source.nbytes for source in variables)


@pytest.mark.parametrize("seed", [*range(6), *map(long, range(6, 250))])
@quick
def test_the_passes_keep_the_answers(seed, monkeypatch):
    random = RandomModel(seed, width=8)
    for name, values in LIMITS.items():
        monkeypatch.setattr(f"jaxship.passes.{name}", random.pick(*values))
    chosen, tolerance = OPTIONS[random.pick(*["default"] * 4, *OPTIONS)]
    options = CompileOptions(settings.resolve(target=random.pick(*SPREAD)), **chosen)
    with jax.enable_x64(random.pick(False, False, True)):
        print(random.story)
        model = random.model()
        captured = capture(all_signatures(model), model.params, print, half_io=False)
        transformed = passes.transform(captured, options, print, lambda *_: None)
        for name, region in transformed.regions.items():
            assert_close(run(region, random.request), random.answer(name), tolerance)
    given = {source for trace in captured.traces.values() for source in trace.region.sources()}
    assert stored_bytes(transformed.variables) <= stored_bytes(given)


@pytest.mark.long
@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("seed", range(6))
def test_tensorflow_gives_the_answers(seed, target):
    random = RandomModel(1000 + 3 * seed + SPREAD.index(target), width=72)
    print(random.story)
    result = jaxship.export(random.model(), "m", target=target)
    for name in random.functions:
        assert_close(call(result, random.request, signature=name), random.answer(name), 2e-4)
