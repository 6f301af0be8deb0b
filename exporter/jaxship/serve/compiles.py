"""Counting the compiles that requests cause. TensorFlow does not report them, so they follow from the shapes."""

from collections.abc import Iterable, Mapping

from jaxship.core import Array, dtypes, samples
from jaxship.formats import Probe, SavedModel, layout, stored_buckets
from jaxship.formats.manifest import SignatureInfo

HOW_COUNTED = "the distinct shapes that were sent, after padding, that no warmup request has"
HOW_TEXT_IS_COUNTED = "each word is taken to be one token"
SPECIAL_TOKENS = 2
"""A tokenizer usually adds one token before a text and one after it."""
_LONGEST_ROW = 2**17
"""Beyond this many tokens, a length counts as unbounded."""

_Shape = frozenset[tuple[str, int]]


class CompileCounter:
    """Tells which requests to one signature have a shape that the model's warmup has not compiled."""

    def __init__(self, model: SavedModel, signature: str) -> None:
        self._model = model
        self._signature = signature
        self._inner = stored_buckets.inner_signature(model, signature)
        self._takes_text = model.entrances[signature].tokenized
        self._warm = set()
        for probe in model.records(layout.WARMUP):
            if probe.signature in (signature, self._inner):
                self._warm.add(self._shape(probe))

    @property
    def method(self) -> str:
        """How the count is made, in words for the user."""
        if self._takes_text:
            return f"{HOW_COUNTED}; {HOW_TEXT_IS_COUNTED}"
        return HOW_COUNTED

    def count(self, probes: Iterable[Probe]) -> int:
        """How many times these requests make a freshly warmed model compile."""
        return len({self._shape(probe) for probe in probes} - self._warm)

    def _shape(self, probe: Probe) -> _Shape:
        info = self._model.entrances[probe.signature]
        if info.tokenized and probe.signature != self._inner:
            info = self._model.entrances[self._inner]
            sizes = _sizes_of_texts(probe.inputs, info)
        else:
            sizes = samples.sizes_of(probe.inputs, info.request)
        known = dict.fromkeys(info.request.variables, 1) | sizes  # A request may leave out an optional input.
        return frozenset(stored_buckets.padded(info, known).items())


def row_dimensions(info: SignatureInfo) -> list[str]:
    """The symbolic dimensions that come first in some input."""
    first = {spec.dims[0] for spec in info.request.inputs.values() if spec.dims}
    return [name for name in info.request.variables if name in first]


def _sizes_of_texts(inputs: Mapping[str, Array], inner: SignatureInfo) -> dict[str, int]:
    """The sizes of the ids that a tokenizer makes of a request, if each word is one token."""
    tokens = SPECIAL_TOKENS
    for array in inputs.values():
        if array.dtype == dtypes.STRING:
            tokens += max((len(text.split()) for text in array.flat), default=0)

    rows = row_dimensions(inner)
    sizes = {}
    for name in inner.request.variables:
        if name in rows:
            sizes[name] = inputs["text"].size
            continue
        lengths = inner.request.values_of(name, 0, _LONGEST_ROW) or [tokens]
        sizes[name] = next((length for length in lengths if length >= tokens), lengths[-1])
    return sizes
