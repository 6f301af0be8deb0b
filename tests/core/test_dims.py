import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import quick
from jaxship.core import dims, samples
from jaxship.core.specs import RequestSpec, parse_spec
from jaxship_versions.errors import JaxshipError, UsageError

pytestmark = quick


def request(*specs, constraints=()):
    return RequestSpec({f"x{i}": parse_spec(text) for i, text in enumerate(specs)}, dims.parse_constraints(constraints))


@pytest.mark.parametrize("text", ["f32[b,3]", " Float32 [ b , 3 , ] ", "F32(b, 03)", "fp32[b,1+2]"])
def test_specs_as_people_type_them(text):
    assert str(parse_spec(text)) == "f32[b,3]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f32", "DTYPE"),
        ("f33[2]", "did you mean 'f32'"),
        ("float[2]", "no width"),
        ("f32[None]", "needs a name"),
        ("f32[-2]", "negative"),
        ("f32[b,,2]", "not a dimension"),
        ("f32[1.5]", "not a dimension"),
        ("f32[__import__('os')]", "not a dimension"),
        ("f32[9^9^9]", "not a dimension"),
        ("f32[1//0]", "zero"),
        ("f32[" + "(" * 500 + "b" + ")" * 500 + "]", "not a dimension"),
    ],
)
def test_malformed_specs(text, message):
    with pytest.raises(UsageError, match=message):
        parse_spec(text)


def test_constraints_as_people_type_them():
    parsed = dims.parse_constraints(["1 < s<513", "mod(b, 2) = 0, b \u2265 4"])
    assert list(map(str, parsed)) == ["1 <= s - 1", "s <= 512", "mod(b, 2) == 0", "b >= 4"]


@pytest.mark.parametrize(
    ("specs", "constraints", "message"),
    [
        (["f32[seq]"], ["seqq <= 4"], "did you mean 'seq'"),
        (["f32[a+b]"], [], "cannot be told"),
        (["f32[b]"], ["b >= 9", "b <= 3"], "no sizes"),
        (["f32[b]"], ["b"], "must compare"),
    ],
)
def test_impossible_requests(specs, constraints, message):
    with pytest.raises(UsageError, match=message):
        request(*specs, constraints=constraints).validate()


@given(st.integers(1, 999), st.integers(1, 999), st.integers(1, 9), st.integers(0, 9))
def test_sizes_are_recovered_from_shapes(a, b, factor, offset):
    spec = request(f"f32[a+b, {factor}*a+{offset}]", "f32[max(a,b)]")
    assert spec.match({name: s.shape({"a": a, "b": b}) for name, s in spec.inputs.items()}) == {"a": a, "b": b}
    with pytest.raises(JaxshipError, match="input 'x1' must be"):
        spec.match({"x0": (a + b, factor * a + offset), "x1": (max(a, b) + 1,)})


@pytest.mark.parametrize(
    "constraints",
    [
        [],
        ["s <= 2"],
        ["s >= 5000"],
        ["mod(s, 128) == 0"],
        ["b <= s", "s <= 3"],
        ["s == 2*b"],
        ["s > 1024", "mod(s, 128) == 0"],
    ],
)
def test_each_dimension_is_probed_at_two_sizes(constraints):
    spec = request("f32[b,s]", constraints=constraints)
    chosen = samples.varied_sizes(spec)
    assert all(constraint.holds(sizes) for constraint in spec.constraints for sizes in chosen)
    assert all(len({sizes[name] for sizes in chosen}) >= 2 for name in "bs")


def test_unrelated_dimensions_do_not_exhaust_the_search():
    assert next(request("f32[b,h,w]", "f32[b,k]", constraints=["k < h"]).sizes({})) == {"b": 1, "h": 2, "w": 1, "k": 1}
