"""The nodes around the module: what they accept, how few they are, and where they run."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxship
from helpers import SPREAD, call, export, quick, runtime
from jaxship.formats import SavedModel, stored
from jaxship.formats.graph import HOST
from jaxship.runtime.process import RuntimeFailure


def running(path):
    """The nodes that compute for a request, other than constants, feeds and weights."""
    idle = ("Const", "Placeholder", "VarHandleOp", "ReadVariableOp")
    found = stored.reachable(SavedModel(path), ["serving_default"])
    return [node for owner, node in found if owner is None and node.op not in idle]


def on_the_device(path):
    return sorted(node.op for node in running(path) if node.device != HOST)


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize(
    ("inputs", "constraints"),
    [
        ({"x": "f32[b,s]", "y": "i32[b,s]", "z": "f32[]"}, ["s <= 3", "2 <= b"]),
        ({"x": "f32[2*b,3]", "y": "f32[b]"}, ["b <= 2"]),
        ({"x": "f32[b,b]", "y": "f32[s,b+1]"}, ["s >= b", "mod(s, 2) == 0"]),
    ],
)
def test_the_graph_accepts_exactly_the_shapes_that_the_spec_does(inputs, constraints, target):
    model = SavedModel(export(lambda *xs: sum(x.sum() for x in xs), inputs, constraints=constraints, target=target))
    request, definition = model.signatures["serving_default"].request, model.meta.signature_def["serving_default"]
    sizes = st.fixed_dictionaries({name: st.integers(1, 4) for name in request.variables})
    other = st.none() | st.none() | st.lists(st.integers(0, 4), max_size=4)
    verdicts = set()

    @given(sizes, st.tuples(*[other] * len(inputs)))
    def agree(sizes, others):
        specs = request.inputs.items()
        shapes = {name: spec.shape(sizes) if own is None else own for (name, spec), own in zip(specs, others)}
        arrays = {name: np.ones(shapes[name], spec.dtype) for name, spec in specs}
        try:
            request.match(shapes)
        except jaxship.JaxshipError:
            with pytest.raises(RuntimeFailure, match=r"input \w must be"):
                session.call(definition, arrays)
            verdicts.add(False)
        else:
            assert session.call(definition, arrays)["output_0"] == sum(x.size for x in arrays.values())
            verdicts.add(True)

    with runtime(target).load(model.folder) as session:
        agree()
    assert verdicts == {True, False}


def test_the_first_input_that_does_not_fit_is_named_with_the_sizes_so_far():
    result = export(lambda a, b, c: a + b + c, dict.fromkeys("abc", "f32[n,2]"))
    fits, longer = np.ones((3, 2), np.float32), np.ones((4, 2), np.float32)
    with pytest.raises(RuntimeFailure) as error:
        call(result, a=fits, b=longer, c=fits[0])
    words = "[input b must be f32[n,2], got shape] [4 2] [while earlier inputs have n =] [3]"
    assert re.search(re.escape(words), str(error.value))


@quick
def test_only_the_module_runs_on_the_device_and_more_dimensions_add_no_nodes():
    def sizes(dimensions):
        inputs = {"x": f"i64[{dimensions}]", "y": f"f64[{dimensions}]"}
        result = export(lambda x, y: x * y, inputs, constraints=["b <= 9"], base=dimensions, buckets=False)
        assert on_the_device(result) == ["StatefulPartitionedCall"]
        (call_node,) = (node for node in running(result) if node.device != HOST)
        assert not any(name.startswith("^") for name in call_node.input)
        return len(running(result))

    assert sizes("b,s") == sizes("b,s,3,t,t,5") <= 22


@quick
def test_small_tensors_are_padded_and_trimmed_on_the_cpu_and_large_ones_on_the_device():
    def placed(width):
        result = export(
            lambda x, y: x + y, dict.fromkeys("xy", f"f32[b,{width}]"), buckets={"b": [2, 64]}, batching=False
        )
        assert [node.op for node in running(result)].count("Reshape") == 1  # Both inputs share the amounts.
        return on_the_device(result)

    assert placed(512) == ["StatefulPartitionedCall"]
    assert placed(2048) == ["PadV2", "PadV2", "Slice", "StatefulPartitionedCall"]
