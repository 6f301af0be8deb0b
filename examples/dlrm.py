"""A DLRM ranker over 26 string features, 13 numbers and a history of items. docs/rankers.md goes through it.

The first command makes up a checkpoint and vocabularies. The recipe is in pyproject.toml:

    python examples/dlrm.py weights/dlrm
    jaxship export dlrm
"""

import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jaxship

CATEGORIES = [f"c{number}" for number in range(1, 27)]
NUMBERS = [f"n{number}" for number in range(1, 14)]
INPUTS = {**dict.fromkeys(CATEGORIES, "i32[b]"), **dict.fromkeys(NUMBERS, "f32[b]"), "history": "i32[b,h]"}
LONGEST_HISTORY = 32
WIDTH = 16
_VECTORS = len(CATEGORIES) + 2  # With that of the numbers, and that of the history.
_LAYERS = {
    "bottom": [len(NUMBERS), 512, 256, 64, WIDTH],
    "top": [WIDTH + _VECTORS * (_VECTORS - 1) // 2, 512, 256, 1],
}

Params = Mapping[str, jax.Array]


def apply(params: Params, *columns: jax.Array) -> dict[str, jax.Array]:
    """The chance of a click. The history holds earlier values of `c1`, and shares its table."""
    features = dict(zip(INPUTS, columns))
    history = params["tables.c1"][features["history"]]
    interest = history.sum(1) / jnp.maximum(history.shape[1], 1)
    vectors = [params[f"tables.{name}"][features[name]] for name in CATEGORIES]
    numbers = jnp.stack([features[name] for name in NUMBERS], 1)
    return {"click": score(params, numbers, [*vectors, interest])}


def score(params: Params, numbers: jax.Array, vectors: Sequence[jax.Array]) -> jax.Array:
    """The dense part: a network on the numbers, the product of each pair of vectors, and a network on those."""
    dense = jax.nn.relu(_network(params, "bottom", jnp.log1p(jnp.maximum(numbers, 0))))
    stacked = jnp.stack([dense, *vectors], 1)
    products = jnp.einsum("bid,bjd->bij", stacked, stacked)
    first, second = np.triu_indices(_VECTORS, 1)
    logits = _network(params, "top", jnp.concatenate([dense, products[:, first, second]], 1))
    return jax.nn.sigmoid(logits[:, 0])


def _network(params: Params, name: str, x: jax.Array) -> jax.Array:
    for layer in range(len(_LAYERS[name]) - 1):
        if layer > 0:
            x = jax.nn.relu(x)
        x = x @ params[f"{name}.{layer}.kernel"] + params[f"{name}.{layer}.bias"]
    return x


def write_checkpoint(folder: Path, entries: int = 10_000) -> None:
    """Write made-up weights, and for each category a vocabulary such as `c1-1`, `c1-2` and so on."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    params = {}
    for name in CATEGORIES:
        params[f"tables.{name}"] = rng.standard_normal((entries + 1, WIDTH), np.float32) / WIDTH**0.5
        (folder / f"{name}.txt").write_text("".join(f"{name}-{number}\n" for number in range(1, entries + 1)))
    for name, widths in _LAYERS.items():
        for layer, shape in enumerate(itertools.pairwise(widths)):
            params[f"{name}.{layer}.kernel"] = rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
            params[f"{name}.{layer}.bias"] = np.zeros(shape[1], np.float32)
    save_file(params, folder / "model.safetensors")


model = jaxship.Model(
    apply,
    inputs=INPUTS,
    constraints=[f"h <= {LONGEST_HISTORY}"],
    defaults={**dict.fromkeys(CATEGORIES, ""), **dict.fromkeys(NUMBERS, 0.0)},
)

if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
