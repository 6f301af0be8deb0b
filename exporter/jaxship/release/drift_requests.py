"""What two versions are compared on: every way that a client can call them, and every row of their tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxship.core import Array, JaxshipError, dtypes, samples
from jaxship.core.coverage import Coverage
from jaxship.core.dims import Dim
from jaxship.core.names import seeded_signature
from jaxship.formats import Probe, SavedModel, layout, tensors
from jaxship.formats.manifest import SignatureInfo
from jaxship.release import vocabularies
from jaxship.verification.synthetic import synthetic_probes

_SYNTHETIC_ROWS = 256  # Enough for a share of changed labels to mean something.

Request = Mapping[str, Array]


@dataclass(frozen=True)
class Route:
    """A name that clients can call in both versions, and the signature that answers it repeatably in each."""

    name: str
    old: str
    new: str


def routes(before: SavedModel, after: SavedModel) -> list[Route]:
    """Every distinct way to call both versions. An alias is left out while it leads where another name does."""

    def is_indirect(name: str) -> bool:
        return _resolve_alias(before, name) != name or before.entrances[name].random

    shared = [name for name in before.entrances if name in after.entrances and not _is_a_view(name, before, after)]
    found: dict[tuple[str, str], Route] = {}
    for name in sorted(shared, key=is_indirect):
        old = _resolve_alias(before, name)
        new = _resolve_alias(after, name)
        if before.entrances[old].random and after.entrances[new].random:
            old = seeded_signature(old)
            new = seeded_signature(new)
        if old in before.entrances and new in after.entrances:
            found.setdefault((old, new), Route(name, old, new))
    return list(found.values())


def _is_a_view(name: str, before: SavedModel, after: SavedModel) -> bool:
    """Whether a signature only renames the outputs of another, in both versions."""
    return bool(before.entrances[name].view_of) and before.entrances[name].view_of == after.entrances[name].view_of


def _resolve_alias(model: SavedModel, name: str) -> str:
    return model.manifest.aliases.get(name, name) if model.manifest else name


def completed(request: Request, model: SavedModel, signature: str) -> dict[str, Array] | None:
    """A request with the version's own defaults, as a server fills them in. None if the signature does not take it."""
    defaults = model.meta.signature_def[signature].defaults
    arrays = {name: tensors.from_proto(proto) for name, proto in defaults.items()}
    arrays.update(request)

    spec = model.entrances[signature].request
    given_dtypes = {name: array.dtype for name, array in arrays.items()}
    wanted_dtypes = {name: tensor.dtype for name, tensor in spec.inputs.items()}
    if given_dtypes != wanted_dtypes:
        return None
    try:
        spec.match({name: array.shape for name, array in arrays.items()})
    except JaxshipError:
        return None
    return arrays


class Requests:
    """The requests for each route. `examples` are the user's, by the new version's signatures."""

    def __init__(self, before: SavedModel, after: SavedModel, examples: Sequence[Probe]) -> None:
        self._before = before
        self._after = after
        self._examples = examples
        self._probes = before.records(layout.PROBES)

    def groups(self, route: Route, *, thorough: bool) -> Iterator[Iterable[Request]]:
        """The usual requests, those without their optional inputs, and with `thorough` sweeps and the largest sizes.

        A share of changed answers is taken within each group, so that one cannot thin out another.
        """
        info = self._before.entrances[route.old]
        examples = self._fitting(route, self._examples)
        usual = examples or self._fitting(route, self._probes) or self._fitting(route, self._synthetic(route))
        if not usual:
            return
        coverage = Coverage(info.request, info.outputs, self._index_ranges(route), usual[0])
        if not examples and _takes_any_numbers(info):
            sizes = coverage.many_rows(length=4, most=_SYNTHETIC_ROWS)
            optional_values = {name: usual[0][name] for name in info.optional}
            usual.append(samples.seeded(info.request, sizes) | optional_values)
        yield usual

        for lookups in vocabularies.changed(info, self._after.entrances[route.new]).values():
            yield vocabularies.requests(self._before, self._after, lookups, coverage, thorough=thorough)

        for name in info.optional:
            yield [_without(request, [name]) for request in usual]
        if len(info.optional) > 1:
            yield [_without(request, info.optional) for request in usual]
        if thorough:
            yield from coverage.sweeps()
            yield coverage.at_largest_sizes()

    def _fitting(self, route: Route, probes: Sequence[Probe]) -> list[Request]:
        """The requests of the route's probes that both versions take. A new input is left to its default."""
        old_inputs = self._before.entrances[route.old].inputs
        found: list[Request] = []
        for probe in probes:
            if probe.signature not in (route.old, route.new):
                continue
            known = {name: array for name, array in probe.inputs.items() if name in old_inputs}
            request = completed(known, self._before, route.old)
            if request is not None and completed(request, self._after, route.new) is not None:
                found.append(request)
        return found

    def _synthetic(self, route: Route) -> list[Probe]:
        if not self._before.entrances[route.old].takes_synthetic:
            return []
        return synthetic_probes(self._before, route.old)

    def _index_ranges(self, route: Route) -> Mapping[str, Sequence[tuple[int, Dim]]]:
        """The lowest and highest values to sweep, for each input that is used as an index.

        The old version's are preferred, since a row that it lacks is one that no client asks for.
        """
        info = self._before.entrances[route.old]
        if info.index_ranges is not None:
            return info.index_ranges
        new_ranges = self._after.entrances[route.new].index_ranges
        if new_ranges is None:
            return self._guessed_index_ranges(info)
        usable = {}
        for name, ranges in new_ranges.items():
            fixed = [(low, high) for low, high in ranges if isinstance(high, int)]
            if fixed and name in info.inputs:
                usable[name] = fixed
        return usable

    def _guessed_index_ranges(self, info: SignatureInfo) -> dict[str, list[tuple[int, Dim]]]:
        """Ranges for versions that record none: any integer but a mask may index the longest matrix."""
        rows = 0
        for entry in self._before.variables.values():
            shape = tensors.shape_of(entry.shape)
            if len(shape) > 1:
                rows = max(rows, shape[0])
        if rows == 0:
            return {}
        ranges: dict[str, list[tuple[int, Dim]]] = {}
        for name, spec in info.request.inputs.items():
            if spec.dims and dtypes.is_integer(spec.dtype) and "mask" not in name.lower():
                ranges[name] = [(0, rows - 1)]
        return ranges


def _without(request: Request, names: Sequence[str]) -> Request:
    return {name: array for name, array in request.items() if name not in names}


def _takes_any_numbers(info: SignatureInfo) -> bool:
    """Whether a signature is ours, so that its sizes are known, and has no text and no processor that may refuse."""
    is_ours = bool(info.accepted)  # Only our own exports record tolerances.
    is_numeric = all(dtypes.is_numeric(spec.dtype) for spec in info.request.inputs.values())
    return is_ours and is_numeric and info.takes_synthetic
