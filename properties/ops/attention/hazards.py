"""The hazards of a paged step: states of memory that engines produce and tidy tests do not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvgate.properties.spec.hazards import COMMON_HAZARDS, Hazard

if TYPE_CHECKING:
    from .case import Case

WRITES = ("write", "rope_write")  # the properties in which a live token may have no slot


def _paged(case: Case) -> bool:
    return case.paged


def _has_new_tokens(case: Case) -> bool:
    return not case.cached


def _has_tail(case: Case) -> bool:
    return case.paged and any(case.stored(keys) % case.page_size for _, keys in case.seqs)


def _has_expired(case: Case) -> bool:
    return any(case.expired_pages(seq) for seq in range(len(case.seqs)))


def _has_prefix(case: Case) -> bool:
    return any(case.shareable_pages(seq) for seq in range(1, len(case.seqs)))


def _fits_high_pages(case: Case) -> bool:
    return case.paged and case.page_size * case.kv_heads * case.head_size <= 2**16


def _has_lists(case: Case) -> bool:
    return case.topk is not None


# These are the assumptions with which a backend waives a hazard.
_FULL = ("full_lists",)
_FINITE = ("finite_unused_slots",)
_DENSE = ("dense_strides",)
_SMALL = ("small_pool",)
_HEADS = (*_DENSE, "dense_heads")

HAZARDS = {
    "shuffled_pages": Hazard("table", "pages are in no order", _paged),
    "shared_prefix": Hazard("table", "sequences share their first pages", _has_prefix),
    "stale_ids": Hazard("table", "unused table columns name live pages", _paged),
    "null_page": Hazard("table", "unused table columns name page 0", _paged),
    "reserved_page": Hazard("table", "no sequence owns page 0", _paged),
    "tight_table": Hazard(
        "table", "the block table has no spare columns", _paged, ("padded_block_table",)
    ),
    "nan_tail": Hazard("nan", "the rest of a last page holds NaN", _has_tail, _FINITE),
    "nan_foreign": Hazard("nan", "pages of no sequence hold NaN", _paged, _FINITE),
    "nan_expired": Hazard("nan", "pages before the window hold NaN", _has_expired, _FINITE),
    "nan_spare": Hazard("nan", "spare table columns name a page of NaN", _paged, _FINITE),
    "nan_padding": COMMON_HAZARDS["nan_padding"],
    "nan_empty_side": Hazard(
        "nan",
        "a state without keys has NaN for its output",
        lambda case: case.property.startswith("merge_"),
        _FINITE,
    ),
    "nan_output": Hazard("nan", "the output arrives full of NaN"),
    "fused_qkv": Hazard(
        "strides",
        "query, key and value are slices of one tensor",
        lambda case: case.attn_type != "encoder_decoder",
        _DENSE,
    ),
    "strided_query": Hazard("strides", "query has gaps between heads", waived_by=_DENSE),
    "strided_output": Hazard("strides", "output has gaps between heads", waived_by=_DENSE),
    "head_gaps": Hazard(
        "strides", "key and value have gaps between heads", _has_new_tokens, _HEADS
    ),
    "head_major_rows": Hazard(
        "strides", "key and value are views of [heads, tokens, size]", _has_new_tokens, _HEADS
    ),
    "interleaved_kv": Hazard("strides", "K and V alternate by page", _paged, _DENSE),
    "packed_kv": Hazard(
        "strides",
        "K and V are parts of one tensor",
        lambda case: case.paged and not case.latent,
        _DENSE,
    ),
    "head_major_cache": Hazard(
        "strides", "the caches have their slot and head axes swapped in memory", _paged, _DENSE
    ),
    "padded_cache": Hazard("strides", "the caches have gaps between rows", _paged, _DENSE),
    "uneven_kv": Hazard(
        "strides", "K and V have different strides", waived_by=(*_DENSE, "matching_kv_strides")
    ),
    "strided_table": Hazard("strides", "the block table is a slice of a wider one", _paged, _DENSE),
    "high_pages": Hazard("addresses", "page ids exceed 2^16", _fits_high_pages, _SMALL),
    "huge_pool": Hazard("addresses", "offsets exceed 2^31 in a large pool", _paged, _SMALL),
    "far_strides": Hazard(
        "addresses", "offsets exceed 2^32 through a large page stride", _paged, (*_DENSE, *_SMALL)
    ),
    "far_tokens": Hazard(
        "addresses",
        "the last token is 2^31 elements from the first",
        lambda case: (
            case.attn_type != "encoder_decoder" and 3 <= case.tokens <= 64 and not case.padding
        ),
        _DENSE,
        "wide_strides",
    ),
    "far_heads": Hazard(
        "addresses",
        "the last head is 2^31 elements from the first",
        lambda case: case.kv_heads == case.heads >= 3 and not case.row_format,
        _HEADS,
        "wide_strides",
    ),
    "far_slots": Hazard(
        "addresses",
        "a page's last slot is 2^32 elements from its first",
        lambda case: case.paged and 3 <= case.page_size <= 64 and not case.row_format,
        _DENSE,
        "wide_strides",
    ),
    "far_table": Hazard(
        "addresses",
        "the block table's last row is 2^31 entries from its first",
        lambda case: case.paged and not case.csr and 3 <= len(case.seqs) <= 64,
        _DENSE,
        "wide_strides",
    ),
    "loud_keys": Hazard("other", "unowned slots hold very large keys"),
    "idle_scales": Hazard(
        "other",
        "an unquantised cache comes with scales other than 1",
        lambda case: not case.quantized,
    ),
    "short_slot_mapping": Hazard(
        "other",
        "slot_mapping is shorter than key",
        lambda case: case.padding > 0 and not case.cached,
    ),
    "skipped_slots": Hazard(
        "other", "slot -1 falls between live slots", lambda case: case.property in WRITES
    ),
    "unsorted_indices": Hazard(
        "indices", "the lists of keys are in no order", _has_lists, ("sorted_indices",)
    ),
    "repeated_indices": Hazard(
        "indices", "a list names a key twice", _has_lists, ("distinct_indices",)
    ),
    "short_lists": Hazard("indices", "a list ends before it must", _has_lists, _FULL),
    "index_gaps": Hazard(
        "indices", "-1 comes before keys in a list", _has_lists, (*_FULL, "compact_lists")
    ),
    "empty_lists": Hazard("indices", "a list names no key", _has_lists, (*_FULL, "no_empty_rows")),
    "infinite_empty_lse": Hazard(
        "other",
        "a rank without keys has LSE +inf",
        lambda case: case.property == "merge_ranks",
        ("negative_empty_lse",),
    ),
}
