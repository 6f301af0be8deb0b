"""Sentence embeddings with sentence-transformers/all-MiniLM-L6-v2, straight from its safetensors.

Its recipe is in pyproject.toml. From the repository's root:

    hf download sentence-transformers/all-MiniLM-L6-v2 model.safetensors tokenizer.json --local-dir weights/minilm
    jaxship export minilm
    jaxship run minilm --input 'text=["Ship it."]'
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

LAYERS, HEADS = 6, 12


def embed(params: Mapping[str, Array], ids: Array, mask: Array) -> dict[str, Array]:
    """Token ids and their attention mask, to unit vectors."""

    def dense(x: Array, name: str) -> Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def normalize(x: Array, name: str) -> Array:
        centered = x - x.mean(-1, keepdims=True)
        scaled = centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-12)
        return scaled * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    batch, length = ids.shape
    x = params["embeddings.word_embeddings.weight"][ids] + params["embeddings.position_embeddings.weight"][:length]
    x = normalize(x + params["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        query, key, value = (
            dense(x, f"{layer}.attention.self.{part}").reshape(batch, length, HEADS, -1)
            for part in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(mask[:, None, None, :] > 0, scores, -1e9))
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)
        x = normalize(x + dense(attended, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = jax.nn.gelu(dense(x, f"{layer}.intermediate.dense"), approximate=False)
        x = normalize(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    pooled = (x * mask[..., None]).sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1)
    return {"embedding": pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)}
