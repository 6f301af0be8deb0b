"""One small REST request that a stored model answers."""

from typing import Any

from jaxship.core import Array, JaxshipError, dtypes, samples
from jaxship.formats import SavedModel, layout, stored_buckets, tensors
from jaxship.formats.manifest import SignatureInfo
from jaxship.verification import rest_tensors
from jaxship.verification.synthetic import synthetic_probes


def require_callable(info: SignatureInfo) -> None:
    """Raise `JaxshipError` unless a signature can be called over REST."""
    if not info.request.inputs:
        raise JaxshipError("it has no inputs, and TF Serving cannot call such a signature over REST")
    for name, spec in (*info.request.inputs.items(), *info.outputs.items()):
        rest_tensors.require_carried(name, spec.dtype)


def body(model: SavedModel, signature: str | None) -> dict[str, Any]:
    """The body of a predict request, in the columnar form. It has every input, since REST applies no default."""
    name = model.signature(signature)
    try:
        require_callable(model.signatures[name])
    except JaxshipError as refusal:
        raise JaxshipError(f"signature {name!r} takes no REST request: {refusal.message}") from None

    arrays = {key: tensors.from_proto(proto) for key, proto in model.meta.signature_def[name].defaults.items()}
    arrays |= _inputs(model, name)
    inputs = {}
    for key in model.signatures[name].request.inputs:
        inputs[key] = rest_tensors.encode(key, arrays[key], binary=not _is_text(arrays[key]))
    return {"signature_name": name, "inputs": inputs}


def _inputs(model: SavedModel, signature: str) -> dict[str, Array]:
    """The smallest request that the model is known to take, or else a synthetic one."""
    info = model.signatures[signature]
    if model.manifest:
        signature = model.manifest.aliases.get(signature, signature)
    known = [probe for probe in model.records(layout.WARMUP) if probe.signature == signature]
    if not known:
        known = [probe for probe in model.records(layout.PROBES) if probe.signature == signature]
    # Nested lists cannot show the later dimensions of an empty array.
    known = [probe for probe in known if all(array.size for array in probe.inputs.values())]
    if not known and not info.takes_synthetic:
        raise JaxshipError(
            f"the preprocessor of signature {signature!r} takes no request that can be made up",
            fix="export it with --example FILE --store-examples, which keeps that request in the artifact",
        )
    candidates = known or synthetic_probes(model, signature)
    smallest = min(candidates, key=lambda probe: sum(array.size for array in probe.inputs.values()))

    has_a_preprocessor = stored_buckets.inner_signature(model, signature) != signature and not info.tokenized
    if model.manifest is None or has_a_preprocessor:  # It may not take other sizes.
        return dict(smallest.inputs)
    return samples.resized(smallest.inputs, info.request, next(info.request.sizes({})))


def _is_text(array: Array) -> bool:
    if array.dtype != dtypes.STRING:
        return False
    return all(item.decode(errors="replace").encode() == item for item in array.flat)
