"""JAX's own answers, and the padding, batching and warmup plans that rest on them."""
