"""A key that the graph draws for each request."""

import jax
import numpy as np
import pytest

import jaxship
from helpers import OLDEST, assert_close, call, cli, export, quick, randn, send, serving
from jaxship.formats import SavedModel
from jaxship.runtime.process import Runtime
from jaxship_versions.targets import find_target

INPUTS, X = {"x": "f32[b,4]", "key": "key[]"}, randn(2, 4)


def sample(x, key):
    return x + jax.random.normal(key, (4,))


@pytest.mark.parametrize(("target", "buckets"), [(OLDEST, None), ("max", {"b": [2, 4]})])
def test_requests_and_replicas_differ_and_a_sent_key_repeats(target, buckets):
    result = export(sample, INPUTS, fresh_key="key", verify=True, target=target, buckets=buckets, examples=[{"x": X}])
    assert {(o.signature, o.status) for o in result.verification.outcomes} == {
        ("seeded", "passed"),
        ("serving_default", "ran"),
    }
    answers, signature = [], SavedModel(result).meta.signature_def["serving_default"]
    for _ in range(2):
        with Runtime(find_target(target).release).start() as process, process.load(result.path) as session:
            answers += [session.call(signature, {"x": X})["output_0"].tobytes() for _ in range(3)]
    assert len(set(answers)) == 6
    key = jax.random.key(7)
    assert_close(call(result, signature="seeded", x=X, key=jax.random.key_data(key)), sample(X, key))


@pytest.mark.long
def test_rest_clients_send_no_key_and_the_gate_compares_seeded_answers():
    for _ in range(2):
        result = export(sample, INPUTS, fresh_key="key", max_drift=0)
    assert jaxship.verify(result).ok and list(jaxship.diff("m/1", "m/2").drift) == ["seeded"]
    with serving("m") as url:
        first, second = (send(f"{url}:predict", {"instances": X.tolist()}) for _ in range(2))
    assert first[0] == 200 and first != second
    assert "seeded" in cli("inspect", "m").stdout


def test_an_integer_seed():
    result = export(lambda seed: jax.random.bits(jax.random.key(seed), (4,)), {"seed": "i32[]"}, fresh_key="seed")
    assert not np.array_equal(call(result)["output_0"], call(result)["output_0"])


@pytest.mark.parametrize(("name", "text"), [("kye", "did you mean 'key'"), ("x", "cannot be a fresh key")])
@quick
def test_what_cannot_be_a_fresh_key(name, text):
    with pytest.raises(jaxship.UsageError, match=text):
        export(sample, INPUTS, fresh_key=name)
