"""Texts that stand in for a user's examples where a signature has a tokenizer. Probes and warmup send them."""

import numpy as np

from jaxship.core import Array, dtypes, samples
from jaxship.lower.compiled import Entry
from jaxship.text.inputs import Tokenizing

_TEXTS = ["Ship it.", "A caf\u00e9's na\u00efve r\u00e9sum\u00e9, 2 times!", "\u4f60\u597d \U0001f600"]


def stand_in_examples(entry: Entry) -> list[dict[str, Array]]:
    """One request of real sentences if the signature has a tokenizer, and otherwise none.

    Synthetic strings would not do, because they are all the same.
    """
    stage = entry.pre
    if not isinstance(stage, Tokenizing):
        return []
    request = stage.request
    sizes = next(request.sizes({name: [len(_TEXTS)] for name in request.variables}))
    texts = _texts_that_fit(stage)
    text_inputs = samples.resized(as_text_inputs(texts, stage), request, sizes)
    other_inputs = samples.seeded(request, sizes, gentle=True)
    return [{**other_inputs, **entry.defaults, **text_inputs}]


def _texts_that_fit(stage: Tokenizing) -> Array:
    """The sentences, cut short if a generator would fail them for their length."""
    for length in range(max(map(len, _TEXTS)), -1, -1):
        texts = np.array([text[:length].encode() for text in _TEXTS], dtypes.STRING)
        if all(len(encoded.ids) <= stage.layout.bound for encoded in stage.encode(as_text_inputs(texts, stage))):
            break
    return texts


def as_text_inputs(texts: Array, stage: Tokenizing) -> dict[str, Array]:
    """A vector of texts for each text input of a tokenizer. In a pair, each text meets the one before it."""
    return {name: np.roll(texts, shift) for shift, name in enumerate(stage.texts)}
