"""Mean-pooled embeddings with answerdotai/ModernBERT-base, straight from its safetensors.

Its recipe is in pyproject.toml. From the repository's root:

    hf download answerdotai/ModernBERT-base model.safetensors tokenizer.json --local-dir weights/modernbert
    jaxship export modernbert
    jaxship run modernbert --input 'text=["Ship it."]'
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

LAYERS = 22
HEADS = 12
GLOBAL_EVERY = 3
"""Every third layer attends to the whole text. The others attend to `REACH` tokens on either side."""
REACH = 64
GLOBAL_ROTARY_BASE = 160_000.0
LOCAL_ROTARY_BASE = 10_000.0


def embed(params: Mapping[str, Array], ids: Array, mask: Array) -> dict[str, Array]:
    """Token ids and their attention mask, to unit vectors."""

    def dense(x: Array, name: str) -> Array:
        return x @ params[f"model.{name}.weight"].T

    def normalize(x: Array, name: str) -> Array:
        centered = x - x.mean(-1, keepdims=True)
        return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5) * params[f"model.{name}.weight"]

    batch, length = ids.shape
    positions = jnp.arange(length)
    is_token = mask[:, None, None, :] > 0
    is_near = jnp.abs(positions[:, None] - positions) <= REACH

    x = normalize(params["model.embeddings.tok_embeddings.weight"][ids], "embeddings.norm")
    for index in range(LAYERS):
        layer = f"layers.{index}"
        if index % GLOBAL_EVERY == 0:
            base = GLOBAL_ROTARY_BASE
            is_seen = is_token
        else:
            base = LOCAL_ROTARY_BASE
            is_seen = is_token & is_near

        normalized = normalize(x, f"{layer}.attn_norm") if index else x
        projected = dense(normalized, f"{layer}.attn.Wqkv").reshape(batch, length, 3 * HEADS, -1)
        query, key, value = jnp.split(projected, 3, axis=2)
        query = rotated(query, positions, base)
        key = rotated(key, positions, base)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(is_seen, scores, -1e9))
        x = x + dense(jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape), f"{layer}.attn.Wo")

        hidden, gate = jnp.split(dense(normalize(x, f"{layer}.mlp_norm"), f"{layer}.mlp.Wi"), 2, axis=-1)
        x = x + dense(jax.nn.gelu(hidden, approximate=False) * gate, f"{layer}.mlp.Wo")

    pooled = (normalize(x, "final_norm") * mask[..., None]).sum(1)
    return {"embedding": pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)}


def rotated(x: Array, positions: Array, base: float) -> Array:
    """Rotary position embedding: each head's two halves are turned by an angle that grows with the position."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * base ** (-jnp.arange(half) / half)
    first, second = jnp.split(x, 2, axis=-1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
