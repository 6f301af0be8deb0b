"""Models of usual shapes that have no published weights here: a ranker, BERT, and layers under a scan."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

Shapes: TypeAlias = dict[str, tuple[int, ...]]

RANKER_IDS = [f"id{index:02}" for index in range(20)]
RANKER_NUMBERS = [f"number{index}" for index in range(10)]
_EMBEDDING_WIDTH = 16
_TOWER = (256, 128, 1)
_HEAD = 64


def ranker(params: Mapping[str, Any], *features: Any) -> dict[str, Any]:
    """An embedding for each id, the numbers as they are, and a tower over them all."""
    columns = [params[f"{name}.weight"][ids] for name, ids in zip(RANKER_IDS, features)]
    columns += [number[:, None] for number in features[len(RANKER_IDS) :]]
    x = jnp.concatenate(columns, axis=1)
    for index in range(len(_TOWER)):
        x = _dense(params, f"tower.{index}", jax.nn.relu(x) if index else x)
    return {"score": jax.nn.sigmoid(x[:, 0])}


def ranker_shapes() -> Shapes:
    shapes: Shapes = {f"{name}.weight": (1000, _EMBEDDING_WIDTH) for name in RANKER_IDS}
    widths = [len(RANKER_IDS) * _EMBEDDING_WIDTH + len(RANKER_NUMBERS), *_TOWER]
    for index in range(len(_TOWER)):
        shapes |= _layer(f"tower.{index}", widths[index + 1], widths[index])
    return shapes


def bert(params: Mapping[str, Any], ids: Any, mask: Any) -> dict[str, Any]:
    """An encoder with as many layers as it has weights for, to the first token's vector."""
    x = _normalized(params, "norm", params["words.weight"][ids] + params["positions.weight"][: ids.shape[1]])
    for layer in range(sum(name.endswith("query.weight") for name in params)):
        heads = (*ids.shape, -1, _HEAD)
        query, key, value = (_dense(params, f"{layer}.{part}", x).reshape(heads) for part in ("query", "key", "value"))
        attended = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None, None] > 0).reshape(x.shape)
        x = _normalized(params, f"{layer}.norm1", x + _dense(params, f"{layer}.out", attended))
        hidden = jax.nn.gelu(_dense(params, f"{layer}.up", x))
        x = _normalized(params, f"{layer}.norm2", x + _dense(params, f"{layer}.down", hidden))
    return {"embedding": x[:, 0]}


def bert_shapes(layers: int, width: int) -> Shapes:
    shapes: Shapes = {"words.weight": (30522, width), "positions.weight": (512, width), **_layer("norm", width)}
    for layer in range(layers):
        for part in ("query", "key", "value", "out"):
            shapes |= _layer(f"{layer}.{part}", width, width)
        shapes |= _layer(f"{layer}.up", 4 * width, width) | _layer(f"{layer}.down", width, 4 * width)
        shapes |= _layer(f"{layer}.norm1", width) | _layer(f"{layer}.norm2", width)
    return shapes


def pooled(params: Mapping[str, Any], x: Any) -> dict[str, Any]:
    """Two convolutions along a sequence, and the mean over it. It masks nothing."""
    for name in ("first", "second"):
        layout = ("NWC", "WIO", "NWC")
        x = jax.nn.gelu(jax.lax.conv_general_dilated(x, params[name], (1,), "SAME", dimension_numbers=layout))
    return {"embedding": x.mean(1)}


def scanned(params: Mapping[str, Any], x: Any) -> dict[str, Any]:
    """Dense layers whose weights are stacked."""
    return {"y": jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight.T), None), x, params["stack"])[0]}


def unrolled(weights: list[Any], x: Any) -> dict[str, Any]:
    """The same layers, each with a weight of its own."""
    for weight in weights:
        x = jnp.tanh(x @ weight.T)
    return {"y": x}


def _layer(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _dense(params: Mapping[str, Any], name: str, x: Any) -> Any:
    return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]


def _normalized(params: Mapping[str, Any], name: str, x: Any) -> Any:
    return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]
