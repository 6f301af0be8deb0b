"""The server's side of TF Serving's regress and classify routes, whose JSON it turns into `tf.Example`s."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxship.core import Array, DType, JaxshipError, dtypes
from jaxship.core.names import METHOD_INPUT
from jaxship.formats import examples
from jaxship.formats.manifest import SignatureInfo

_OUTPUTS: dict[str, dict[str, DType]] = {
    "regress": {"outputs": np.dtype(np.float32)},
    "classify": {"scores": np.dtype(np.float32), "classes": dtypes.STRING},
}
"""What each method may return."""


def read_request(method: str, body: Mapping[str, object], signature: str, info: SignatureInfo) -> dict[str, Array]:
    """The input of a signature that has the form which `method` requires."""
    inputs = {name: spec.dtype for name, spec in info.request.inputs.items()}
    outputs = {name: spec.dtype for name, spec in info.outputs.items()}
    if inputs != {METHOD_INPUT: dtypes.STRING} or not outputs.items() <= _OUTPUTS[method].items():
        raise JaxshipError(
            f"signature {signature!r} cannot {method}, which takes the one string input {METHOD_INPUT!r} and returns "
            f"only {' and '.join(map(repr, _OUTPUTS[method]))}",
            fix=f'export with --tf-example, and send "signature_name": "{method}"',
        )
    given = body.get("examples")
    if not isinstance(given, list) or not given:
        raise JaxshipError("'examples' must be a list that is not empty")
    return {METHOD_INPUT: examples.from_json(given, body.get("context"))}


def write_response(method: str, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Any]:
    """A number for each example, or a list of pairs of a label and a score."""
    count = len(inputs[METHOD_INPUT])
    shapes = {array.shape for array in outputs.values()}
    shape = shapes.pop()
    fits = shape[1:] in ((), (1,)) if method == "regress" else len(shape) == 2
    if shapes or shape[:1] != (count,) or not fits:
        raise JaxshipError(f"an output of shape {list(shape)} is no answer to {method} for {count} examples")
    if method == "regress":
        return {"results": outputs["outputs"].ravel().tolist()}

    scores = outputs.get("scores", np.zeros(shape)).tolist()
    labels = outputs.get("classes", np.full(shape, b"", dtypes.STRING)).tolist()
    results = []
    for own_labels, own_scores in zip(labels, scores):
        results.append([[label.decode(errors="replace"), score] for label, score in zip(own_labels, own_scores)])
    return {"results": results}
