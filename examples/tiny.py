"""A two-layer network with made-up weights.

Its recipe is in pyproject.toml:

    jaxship export tiny
"""

from typing import Any

import jax
import numpy as np

import jaxship

rng = np.random.default_rng(0)
params = {
    "hidden": {"kernel": rng.standard_normal((4, 16), np.float32), "bias": np.zeros(16, np.float32)},
    "output": {"kernel": rng.standard_normal((16, 3), np.float32), "bias": np.zeros(3, np.float32)},
}


def apply(params: Any, x: jax.Array) -> dict[str, jax.Array]:
    hidden = jax.nn.gelu(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    logits = hidden @ params["output"]["kernel"] + params["output"]["bias"]
    return {"probabilities": jax.nn.softmax(logits), "label": logits.argmax(-1)}


model = jaxship.Model(apply, params=params, inputs={"x": "f32[b,4]"})
