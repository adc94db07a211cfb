"""The tensors and settings that a backend is given for one step of attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from kvgate.core import vocabulary
from kvgate.reference.formats import RowFormat

from .features import FEATURES

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True, eq=False)
class Batch:
    """One step's tensors and settings, under vLLM's names.

    A tensor may be a strided view, but its last dimension is dense. A slot that no sequence owns
    may hold anything. The fields of a feature keep their defaults unless the backend declares it.
    """

    # A file holds each of these texts as an index into its list.
    NUMBERED: ClassVar = {"attn_type": vocabulary.ATTN_TYPES, "layout": vocabulary.LAYOUTS}

    # The step's tokens.
    query: Tensor  # [tokens, heads, head_size]; the rows from num_actual_tokens on are padding
    output: Tensor  # It is shaped like the query, and arrives filled with poison.
    key: Tensor | None  # [rows, kv_heads, head_size], or None on a later cross-attention step
    value: Tensor | None
    slot_mapping: Tensor  # int64; a row whose slot is -1, or is missing, is not written
    query_start_loc: Tensor  # int32 [seqs + 1]: the row at which each sequence's queries start
    seq_lens: Tensor  # int32 [seqs]: each sequence's keys, including this step's
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    attn_type: str

    # The cache.
    key_cache: Tensor  # It has the declared layout, and is empty for the two encoder types.
    value_cache: Tensor
    page_size: int
    layout: str | None = None  # It varies only if the backend declares `other_layouts`.
    k_scale: Tensor  # fp32, by default a scalar; ignore both scales unless the cache is quantised
    v_scale: Tensor
    row_format: RowFormat | None = None  # With packed_rows, the caches are uint8 rows of this.
    latent: bool = False  # With mla, value and value_cache are views of the keys' first channels.
    shares_cache: bool = False  # With kv_sharing, the cache holds this step already: write nothing.

    # Which pages each sequence has, as a table and in CSR form.
    block_table: Tensor  # int32 [seqs, columns]; it is None in some cases of the feature csr_table
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_last_page_lens: Tensor

    # The masks. Below, p is a query's position and j is a key's.
    causal: bool
    causal_flags: Tensor | None = None  # bool [seqs]: which are causal, though `causal` is false
    window: int | None  # The query sees j only if |p - j| < window.
    chunk: int | None = None  # With chunked_local, the query sees the keys from p - p % chunk on.
    chunk_lookback: int = 0  # It also sees this many whole chunks before its own.
    tree_mask: Tensor | None = None  # bool [tokens, max_query_len], over its sequence's new keys
    prefix_ranges: Tensor | None = None  # int32 [seqs, ranges, 2]: [start, end), seen both ways
    clamped_ranges: bool = False  # Within a range too, the query sees j only if p - j < window.
    custom_mask: Tensor | None = None  # bool [tokens, max_seq_len]: the keys that each query sees
    topk_indices: Tensor | None = None  # int32 [tokens, 1 or kv_heads, k]: keys or blocks, or -1
    topk_slots: Tensor | None = None  # With token_sparse, these are the same keys as cache slots.
    topk_block: int = 1  # keys in each block

    # The scores.
    scale: float
    softcap: float | None
    alibi_slopes: Tensor | None  # fp32 [heads]
    alibi_sqrt: bool = False  # The slopes multiply sqrt(p - j), for j <= p.
    sinks: Tensor | None  # fp32 [heads]

    # With context_parallel, key j is in the cache of rank j // cp_interleave % cp_ranks. `seq_lens`
    # and the table then count this rank's keys, and the queries are the last of `global_seq_lens`.
    cp_ranks: int = 1
    cp_rank: int = 0
    cp_interleave: int = 1
    global_seq_lens: Tensor | None = None  # int32 [seqs]

    q_scale: Tensor | None = None  # With fp8_query, the query is e4m3fn and means query * q_scale.
    output_scale: Tensor | None = None  # With fp8_output, it is e4m3fn and holds o / output_scale.
    variant: str | None = None  # one of the backend's `variants`, or None for its defaults
    plan: Any = None  # what the backend's `plan` returned, if that was called for this step


def feature_fields(batch: Batch) -> dict[str, Any]:
    """Return the fields of a case that say which features a batch uses. No tensor is read."""
    found = (feature.case_fields(batch) for feature in FEATURES.values())
    return {name: value for fields in found for name, value in fields.items()}


def oracle_options(batch: Batch) -> dict[str, Any]:
    """Return the fields of the oracle's `Options` for a whole batch."""
    named = (each for feature in FEATURES.values() for each in feature.options.items())
    options = {option: x for option, field in named if (x := getattr(batch, field)) is not None}
    return {"scale": batch.scale, "causal": batch.causal, **options}
