"""A classifier, distilbert/distilbert-base-uncased-finetuned-sst-2-english, that takes text and returns its label.

Its recipe is in pyproject.toml. From the repository's root:

    hf download distilbert/distilbert-base-uncased-finetuned-sst-2-english \\
        model.safetensors vocab.txt config.json tokenizer_config.json --local-dir weights/sentiment
    jaxship export sentiment
    jaxship run sentiment --input 'text=["A fine film."]'
"""

from collections.abc import Mapping

import jax
from jax import Array

LAYERS, HEADS = 6, 12


def classify(params: Mapping[str, Array], ids: Array, mask: Array) -> dict[str, Array]:
    def dense(x: Array, name: str) -> Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def normalize(x: Array, name: str) -> Array:
        return jax.nn.standardize(x, epsilon=1e-12) * params[f"{name}.weight"] + params[f"{name}.bias"]

    words, positions = (params[f"distilbert.embeddings.{kind}_embeddings.weight"] for kind in ("word", "position"))
    x = normalize(words[ids] + positions[: ids.shape[1]], "distilbert.embeddings.LayerNorm")
    for layer in (f"distilbert.transformer.layer.{index}" for index in range(LAYERS)):
        heads = (dense(x, f"{layer}.attention.{part}_lin").reshape(*ids.shape, HEADS, -1) for part in "qkv")
        attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None, :] > 0).reshape(x.shape)
        x = normalize(x + dense(attended, f"{layer}.attention.out_lin"), f"{layer}.sa_layer_norm")
        hidden = jax.nn.gelu(dense(x, f"{layer}.ffn.lin1"), approximate=False)
        x = normalize(x + dense(hidden, f"{layer}.ffn.lin2"), f"{layer}.output_layer_norm")
    probabilities = jax.nn.softmax(dense(jax.nn.relu(dense(x[:, 0], "pre_classifier")), "classifier"))
    return {"label": probabilities.argmax(-1), "score": probabilities.max(-1)}
