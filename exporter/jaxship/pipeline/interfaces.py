"""What surrounds a signature's function: the stages before and after it, its defaults and its fresh key."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxship.capture.trace import Trace
from jaxship.core import Array, JaxshipError, RequestSpec, TensorSpec, UsageError, dtypes, suggest
from jaxship.core.model import Signature
from jaxship.core.names import seeded_signature
from jaxship.lower.compiled import Entry, Interface
from jaxship.pipeline.features import Features
from jaxship.pipeline.text import TextStages

_MIN_KEY_ITEMSIZE = 4  # A narrower seed would soon repeat.


def build(trace: Trace, signature: Signature, text: TextStages, features: Features, fresh_key: str | None) -> Interface:
    """One signature's function, with all that the graph is to do around it."""
    interface = _with_stages(trace, signature, text, features)
    return _with_defaults(interface, features.signature_defaults(interface, signature.defaults), fresh_key)


def _with_stages(trace: Trace, signature: Signature, text: TextStages, features: Features) -> Interface:
    """A function with the user's processors, or with a tokenizer and labels, before and after it."""
    for processor in (signature.preprocess, signature.postprocess):
        if processor is not None and not hasattr(processor, "_before"):
            raise UsageError("wrap pre- and post-processing functions in jaxship.tf.Processor")
    lookups = features.behind(trace, signature)
    wanted = lookups.request if lookups else trace.inputs.request
    preprocessor = signature.preprocess and signature.preprocess._before(wanted)
    handed_on = {}
    if preprocessor:
        handed_on = _handed_on(preprocessor.outputs, wanted, trace, has_postprocessor=bool(signature.postprocess))
    postprocessor = signature.postprocess and signature.postprocess._after({**trace.outputs, **handed_on})
    tokenizer = text.tokenizer
    decoder = text.decoder
    if (preprocessor and tokenizer) or (postprocessor and decoder):
        raise UsageError(
            "a tokenizer takes the place of a preprocessor, and labels or decoding that of a postprocessor"
        )
    if tokenizer and lookups:
        raise UsageError("a tokenizer cannot go with Keras's lookup layers", fix="give those inputs a --vocabulary")
    interface = Interface(
        trace=trace,
        defaults={},
        pre=preprocessor or tokenizer,
        post=postprocessor or decoder,
        bare_name=text.ids_signature,
    )
    return features.around(interface, lookups, signature.defaults)


def _handed_on(
    made: Mapping[str, TensorSpec], wanted: RequestSpec, trace: Trace, *, has_postprocessor: bool
) -> dict[str, TensorSpec]:
    """What a preprocessor returns beside the function's inputs, which the postprocessor gets beside its outputs."""
    others = {name: spec for name, spec in made.items() if name not in wanted.inputs}
    for name in others:
        if not has_postprocessor:
            raise JaxshipError(
                f"the preprocessor must return the function's inputs, {list(wanted.inputs)}",
                detail=f"it also returns {name!r}, and there is no postprocessor to take that",
                fix="leave it out, add a postprocessor, or return an input as it was sent with --pass-through",
            )
        if name in trace.outputs:
            raise JaxshipError(f"the preprocessor and the function both return {name!r}", fix="rename one")
    return others


def _with_defaults(entry: Interface, given: Mapping[str, object], fresh_key: str | None) -> Interface:
    """The entry with the values of the inputs that a request may leave out, of which a fresh key is one."""
    defaults = {name: _default(name, value, entry.request) for name, value in given.items()}
    if fresh_key is None or fresh_key not in entry.request.inputs:
        return dataclasses.replace(entry, defaults=defaults)

    spec = entry.request.inputs[fresh_key]
    is_wide_integer = spec.dtype.kind in "iu" and spec.dtype.itemsize >= _MIN_KEY_ITEMSIZE
    if spec.variables or not is_wide_integer or fresh_key in defaults:
        raise UsageError(
            f"input {fresh_key!r} ({spec}) cannot be a fresh key, which has a fixed shape and no default",
            fix=f"declare '{fresh_key}=key[]', or an integer seed, and split it in the function",
        )
    defaults[fresh_key] = np.zeros(spec.shape({}), spec.dtype)
    return dataclasses.replace(entry, defaults=defaults, fresh_key=fresh_key)


def _default(name: str, value: object, request: RequestSpec) -> Array:
    """The user's default for an input, in that input's type and shape."""
    if name not in request.inputs:
        raise UsageError(f"there is a default for {name!r}, but no such input{suggest(str(name), request.inputs)}")
    spec = request.inputs[name]
    if spec.variables:
        raise UsageError(
            f"input {name!r} ({spec}) cannot have a default, because its shape follows the request",
            fix="add a signature that leaves the input out and builds it in the function",
        )
    array = dtypes.to_array(value, spec.dtype, name)
    try:
        return np.array(np.broadcast_to(array, spec.shape({})))
    except ValueError:
        raise UsageError(
            f"the default for input {name!r} has shape {list(array.shape)}, which does not fit {spec}"
        ) from None


def require_fresh_key(key: str | None, entries: Mapping[str, Entry], aliases: Mapping[str, str]) -> None:
    """Check that a fresh key is an input, and that the names of the signatures which take it are free."""
    if key is None:
        return
    inputs: set[str] = set()
    for entry in entries.values():
        inputs.update(entry.request.inputs)
    if key not in inputs:
        raise UsageError(f"the fresh key {key!r} is no input{suggest(key, inputs)}", fix=f"add --input '{key}=key[]'")
    for name, entry in entries.items():
        twin = seeded_signature(name)
        if entry.fresh_key and twin in (*entries, *aliases):
            raise UsageError(f"with a fresh key, the name {twin!r} is that of the signature which takes the key")
