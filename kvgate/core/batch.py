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

    block_table: Tensor  # int32 [seqs, columns]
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
    k_scale: Tensor  # fp32 scalars; to be ignored unless the cache is quantised
    v_scale: Tensor
