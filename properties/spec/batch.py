"""What a backend is given for one step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True, eq=False)
class Batch:
    """Tensors may be strided views with a dense last dimension. Unowned slots hold anything."""

    query: Tensor  # [tokens, heads, head_size]; rows from num_actual_tokens on are padding
    output: Tensor  # like query; arrives poisoned
    key: (
        Tensor | None
    )  # this step's [rows, kv_heads, head_size]; None on later cross-attention steps
    value: Tensor | None
    slot_mapping: Tensor  # int64; -1 writes nothing; may be shorter than key
    key_cache: Tensor  # in the declared layout; empty for the two encoder types
    value_cache: Tensor

    block_table: Tensor  # int32 [seqs, columns]; None in some cases of the feature csr_table
    kv_indptr: Tensor  # the same table in CSR form
    kv_indices: Tensor
    kv_last_page_lens: Tensor
    query_start_loc: Tensor  # int32 [seqs + 1]
    seq_lens: Tensor  # int32 [seqs]; counts this step's keys too
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    page_size: int

    attn_type: str
    causal: bool
    scale: float
    window: int | None  # counts the query's own position
    softcap: float | None
    alibi_slopes: Tensor | None  # fp32 [heads]
    sinks: Tensor | None  # fp32 [heads]
    k_scale: Tensor  # to be ignored unless the cache is quantised; fp32, scalar by default
    v_scale: Tensor

    # The rest keep these values unless the backend declares the feature named.
    layout: str | None = None  # of this step's caches, which varies only with `other_layouts`
    q_scale: Tensor | None = None  # fp8_query: query is e4m3fn, and means query * q_scale
    output_scale: Tensor | None = None  # fp8_output: output is e4m3fn, and holds o / output_scale
    latent: bool = False  # mla: value and value_cache are views of the first channels of the keys
    tree_mask: Tensor | None = None  # bool [tokens, max_query_len]: over its sequence's new keys
    chunk: int | None = None  # chunked_local: a query at p sees the keys from p - p % chunk on
    prefix_ranges: Tensor | None = None  # int32 [seqs, ranges, 2]: [start, end), seen both ways
    shares_cache: bool = False  # kv_sharing: the cache holds this step already, so write nothing
    positions: Tensor | None = None  # rope_write: int64 [tokens], rows of cos_sin
    cos_sin: Tensor | None = None  # [positions, rotary size]: the cosines, then the sines
    rope_style: str | None = None  # "neox" pairs channels half apart, "gptj" adjacent ones


def batch_features(b: Batch) -> set[str]:
    """The features that a batch uses, read from the batch alone."""
    used = {
        "window": b.window is not None,
        "softcap": b.softcap is not None,
        "alibi": b.alibi_slopes is not None,
        "sinks": b.sinks is not None,
        "non_causal": b.attn_type == "decoder" and not b.causal,
        "csr_table": b.block_table is None,
        "per_head_scales": b.k_scale.ndim == 1,
        "per_token_head_scales": b.k_scale.ndim == 3,
        "fp8_query": b.q_scale is not None,
        "fp8_output": b.output_scale is not None,
        "uneven_heads": b.output.shape[-1] != b.query.shape[-1] and not b.latent,
        "mla": b.latent,
        "tree_mask": b.tree_mask is not None,
        "chunked_local": b.chunk is not None,
        "prefix_ranges": b.prefix_ranges is not None,
        "kv_sharing": b.shares_cache,
    }
    return {name for name, on in used.items() if on}
