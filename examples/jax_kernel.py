"""Paged attention in JAX, under the whole gate.

    kvgate check examples/jax_kernel.py:Paged
    kvgate check examples/jax_kernel.py:Buggy

XLA compiles each new shape, which takes most of the run.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import kvgate


@jax.jit
def write(cache: Any, rows: Any, slots: Any, scale: Any) -> Any:
    rows, (pages, page_size) = rows[: len(slots)], cache.shape[:2]
    if cache.dtype != rows.dtype:
        largest = float(jnp.finfo(cache.dtype).max)
        rows = jnp.clip(rows.astype(jnp.float32) / scale, -largest, largest)
    page = jnp.where(slots < 0, pages, slots // page_size)  # past the end, so it is dropped
    return cache.at[page, slots % page_size].set(rows.astype(cache.dtype), mode="drop")


@jax.jit
def decode(query: Any, keys: Any, values: Any, table: Any, lengths: Any, scale: Any) -> Any:
    """Online softmax over each sequence's pages. Returns fp32 [seqs, heads, head_size]."""
    _, page_size, kv_heads, size = keys.shape
    dot = partial(jnp.einsum, precision="highest")

    def sequence(arguments: Any) -> Any:
        q, pages, length = arguments
        q = q.astype(jnp.float32).reshape(kv_heads, -1, size)

        def add_page(column: Any, state: Any) -> Any:
            peak, total, output = state
            live = column * page_size + jnp.arange(page_size) < length
            k = keys[pages[column]].astype(jnp.float32)
            v = jnp.where(live[:, None, None], values[pages[column]].astype(jnp.float32), 0)
            scores = jnp.where(live, dot("hgd,shd->hgs", q, k) * scale, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, output * decay + dot("hgs,shd->hgd", weights, v)

        zeros = jnp.zeros_like(q[..., :1])
        start = zeros - jnp.inf, zeros, jnp.zeros_like(q)
        _, total, output = jax.lax.fori_loop(0, -(-length // page_size), add_page, start)
        return jnp.where(total > 0, output / total, 0).reshape(-1, size)

    return jax.lax.map(sequence, (query[: len(lengths)], table, lengths))


class Paged(kvgate.Backend):
    capabilities = kvgate.Capabilities(
        arrays="jax",
        dtypes={"bfloat16"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=[16, 544],
        head_sizes=[64, 128],
        max_query_len=1,
        assumes={"small_pool"},  # a write makes a new pool
    )

    def update_cache(self, b: Any) -> Any:
        return (
            write(b.key_cache, b.key, b.slot_mapping, b.k_scale),
            write(b.value_cache, b.value, b.slot_mapping, b.v_scale),
        )

    def forward(self, b: Any) -> Any:
        quantized = b.key_cache.dtype != b.query.dtype
        k_scale, v_scale = (float(b.k_scale), float(b.v_scale)) if quantized else (1.0, 1.0)
        caches = b.key_cache, b.value_cache
        output = decode(b.query, *caches, b.block_table, b.seq_lens, b.scale * k_scale)
        return (output * v_scale).astype(b.query.dtype)


class Buggy(Paged):
    """It counts the slot -1 from the end, as an index in JAX does."""

    def update_cache(self, b: Any) -> Any:
        slots = b.slot_mapping % (len(b.key_cache) * b.page_size)
        return super().update_cache(replace(b, slot_mapping=slots))
