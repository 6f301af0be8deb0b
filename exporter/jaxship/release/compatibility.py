"""Whether the clients of one version's signatures still work with another's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from jaxship.core import JaxshipError, TensorSpec, dims
from jaxship.formats.manifest import SignatureInfo
from jaxship.release.edges import edge_sizes


@dataclass(frozen=True)
class Change:
    """One way in which a version differs from the one before it."""

    subject: Literal["signature", "stamp", "weights", "vocabulary", "outputs"]
    """What has changed."""
    description: str
    """How it has changed, in words."""
    breaking: bool = False
    """Whether a request that works now could fail, or get a response of another form."""


def signature_changes(old: Mapping[str, SignatureInfo], new: Mapping[str, SignatureInfo]) -> list[Change]:
    """The signatures that are removed or added, and then the changes within each of the others."""
    changes = [_breaking(f"{name!r} is removed") for name in old if name not in new]
    changes += [_harmless(f"{name!r} is added") for name in new if name not in old]
    for name in old:
        if name not in new:
            continue
        for change in _changes_within(old[name], new[name]):
            changes.append(Change("signature", f"{name!r}: {change.description}", change.breaking))
    return changes


def _breaking(description: str) -> Change:
    return Change("signature", description, breaking=True)


def _harmless(description: str) -> Change:
    return Change("signature", description)


def _changes_within(old: SignatureInfo, new: SignatureInfo) -> Iterator[Change]:
    yield from _input_changes(old, new)
    yield from _output_changes(old, new)
    broken = _broken_request(old, new)
    if broken:
        yield _breaking(broken)
    else:
        yield from _harmless_shape_changes(old, new)
    if old.buckets != new.buckets:
        yield _harmless(f"buckets were {old.buckets or 'none'}, and are {new.buckets or 'none'}")


def _input_changes(old: SignatureInfo, new: SignatureInfo) -> Iterator[Change]:
    """Changes to the inputs' names, defaults and dtypes, all of which break some client."""
    before = old.request.inputs
    after = new.request.inputs
    for name, spec in after.items():
        if name not in before and name in new.optional:
            yield _breaking(f"input {name!r} is new, and its default does not apply over REST")
        elif name not in before:
            yield _breaking(f"input {name!r} is new, and required")
        elif name in old.optional and name not in new.optional:
            yield _breaking(f"input {name!r} no longer has a default")
        elif spec.dtype != before[name].dtype:
            yield _breaking(f"input {name!r} was {before[name]}, and is {spec}")
    for name in before:
        if name not in after:
            yield _breaking(f"input {name!r} is removed")


def _output_changes(old: SignatureInfo, new: SignatureInfo) -> Iterator[Change]:
    """Changes to the outputs' names and dtypes."""
    for name in old.outputs:
        if name not in new.outputs:
            yield _breaking(f"output {name!r} is removed")
    # REST returns a sole output without its name, so a second one changes the form of every response.
    no_longer_sole = len(old.outputs) == 1 and len(new.outputs) > 1
    for name, spec in new.outputs.items():
        if name not in old.outputs and no_longer_sole:
            yield _breaking(f"output {name!r} is new, so REST responses now name their outputs")
        elif name not in old.outputs:
            yield _harmless(f"output {name!r} is new")
        elif spec.dtype != old.outputs[name].dtype:
            yield _breaking(f"output {name!r} was {old.outputs[name]}, and is {spec}")


def _harmless_shape_changes(old: SignatureInfo, new: SignatureInfo) -> Iterator[Change]:
    """Changes to the inputs' shapes and constraints, given that no request has been found to break."""
    for name, spec in old.request.inputs.items():
        if name not in new.request.inputs or spec.dtype != new.request.inputs[name].dtype:
            continue
        was = old.request.expectation(name)
        now = new.request.expectation(name)
        if was != now:
            yield _harmless(f"input {name!r} was {was}, and is {now}")


def _broken_request(old: SignatureInfo, new: SignatureInfo) -> str | None:
    """How a valid request now fails or gets an answer of another shape, if one at the edge of the constraints does."""
    for old_sizes in edge_sizes(old.request, new.request):
        shapes = {name: spec.shape(old_sizes) for name, spec in old.request.inputs.items() if not spec.any_rank}
        try:
            new_sizes = new.request.match(shapes)
        except JaxshipError as error:
            return f"a request that was valid now fails: {error}"
        for name, was in old.outputs.items():
            now = new.outputs.get(name)
            if now is not None and _shapes_differ(was, old_sizes, now, new_sizes):
                return f"output {name!r} was {was}, and is {now}"
    return None


def _shapes_differ(
    was: TensorSpec, old_sizes: Mapping[str, int], now: TensorSpec, new_sizes: Mapping[str, int]
) -> bool:
    """Whether two specs are known to give different shapes, each at its own sizes."""
    if was.any_rank or now.any_rank:
        return False
    if len(was.dims) != len(now.dims):
        return True
    for old_dim, new_dim in zip(was.dims, now.dims):
        old_size = _size(old_dim, old_sizes)
        new_size = _size(new_dim, new_sizes)
        if old_size is not None and new_size is not None and old_size != new_size:
            return True
    return False


def _size(dim: dims.Dim, sizes: Mapping[str, int]) -> int | None:
    """A dimension's size, or None if the request does not decide it."""
    if not set(dims.variables(dim)) <= set(sizes):
        return None
    return int(dims.evaluate(dim, sizes))
