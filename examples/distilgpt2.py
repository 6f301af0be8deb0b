"""Greedy generation with distilbert/distilgpt2: the prompt, the KV cache and the loop, inside one signature.

Its recipe is in pyproject.toml. From the repository's root:

    hf download distilbert/distilgpt2 tokenizer.json --local-dir weights/distilgpt2
    jaxship export distilgpt2
    jaxship run distilgpt2 --input 'text=["The capital of France is"]'

Prompts are padded on the right. It needs huggingface_hub.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

import jaxship

LAYERS, HEADS, WIDTH, POSITIONS, NEW_TOKENS = 6, 12, 768, 1024, 16


def forward(
    params: Mapping[str, Array], ids: Array, positions: Array, cache: list, slot: Array | int, visible: Array
) -> tuple[Array, list]:
    """Write the keys and values of `ids` into the cache at `slot`, and attend to its `visible` entries."""

    def affine(x: Array, name: str) -> Array:
        return x @ params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

    def normalize(x: Array, name: str) -> Array:
        centered = x - x.mean(-1, keepdims=True)
        scaled = centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5)
        return scaled * params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

    x = params["transformer.wte.weight"][ids] + params["transformer.wpe.weight"][positions]
    updated = []
    for layer, entries in enumerate(cache):
        projected = affine(normalize(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        query, *fresh = (part.reshape(*ids.shape, HEADS, -1) for part in jnp.split(projected, 3, -1))
        keys, values = (jax.lax.dynamic_update_slice_in_dim(old, new, slot, 1) for old, new in zip(entries, fresh))
        updated.append((keys, values))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys) / query.shape[-1] ** 0.5
        attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible[:, None], scores, -1e9)), values)
        x += affine(attended.reshape(x.shape), f"h.{layer}.attn.c_proj")
        x += affine(
            jax.nn.gelu(affine(normalize(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")), f"h.{layer}.mlp.c_proj"
        )
    return normalize(x, "ln_f"), updated


def generate(params: Mapping[str, Array], ids: Array, mask: Array) -> dict[str, Array]:
    batch, length = ids.shape
    slots, counts = jnp.arange(length + NEW_TOKENS), mask.sum(1)
    real = jnp.pad(mask > 0, ((0, 0), (0, NEW_TOKENS)), constant_values=True)
    cache = [(jnp.zeros((batch, length + NEW_TOKENS, HEADS, WIDTH // HEADS)),) * 2] * LAYERS

    def pick(hidden: Array) -> Array:
        return jnp.einsum("bd,vd->bv", hidden, params["transformer.wte.weight"]).argmax(-1)

    def step(state: tuple[Array, list], index: Array) -> tuple[tuple[Array, list], Array]:
        token, cache = state
        visible = (real & (slots <= length + index))[:, None]
        hidden, cache = forward(params, token[:, None], (counts + index)[:, None], cache, length + index, visible)
        token = pick(hidden[:, 0])
        return (token, cache), token

    hidden, cache = forward(
        params, ids, jnp.arange(length), cache, 0, real[:, None] & (slots <= jnp.arange(length)[:, None])
    )
    first = pick(hidden[jnp.arange(batch), jnp.where(mask > 0, jnp.arange(length), 0).max(1)])
    _, rest = jax.lax.scan(step, (first, cache), jnp.arange(NEW_TOKENS - 1))
    return {"tokens": jnp.concatenate([first[:, None], rest.T], 1)}


def model() -> jaxship.Model:
    from huggingface_hub import hf_hub_download

    params = jaxship.load_params(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    return jaxship.Model(generate, params, {"ids": "i32[b,s]", "mask": "i32[b,s]"}, [f"s <= {POSITIONS - NEW_TOKENS}"])
