"""The names that capabilities and case files may use. Defaults come first."""

from collections.abc import Collection, Iterable

ATTN_TYPES = ("decoder", "encoder", "encoder_only", "encoder_decoder")
CACHED = ("decoder", "encoder_decoder")
UNCACHED = ("encoder", "encoder_only")
DTYPES = ("float16", "bfloat16", "float32")
KV_DTYPES = ("auto", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8")
LAYOUTS = ("nhd", "hnd", "vectorized", "rocm")
SCALINGS = ("tensor", "head", "token_head")
ROPE_STYLES = ("neox", "gptj")

ASSUMPTIONS = {
    "finite_unused_slots": "no NaN or infinity where no query may read",
    "padded_block_table": "valid columns reach 256 keys past the longest sequence",
    "exact_page_list": "kv_indices ends at the last entry of kv_indptr",
    "no_empty_rows": "every query sees a key",
    "dense_strides": "every tensor is contiguous",
    "dense_heads": "a token's heads are adjacent in key and value",
    "matching_kv_strides": "the two caches have the same strides",
    "small_pool": "page ids stay below 2^16, and offsets into the cache below 2^31",
    "sorted_indices": "each list of keys ascends",
    "distinct_indices": "no list names a key twice",
    "compact_lists": "-1 comes only after a list's last key",
    "full_lists": "each list is as long as k and the keys that its query sees allow",
    "negative_empty_lse": "a rank without keys has LSE -inf, and never +inf",
}

BITWISE = ("repeat", "placement", "page_size", "neighbours", "chunking", "fused_step")

MASK_PATTERNS = ("full", "later", "blocks", "random")
CENSUS_INPUTS = ("census", "keyed_census")
DENSE_INPUTS = ("randn", "peaked", "mean_v")
EXTREME_INPUTS = {
    "high_scores": "scores above 100, where exp overflows",
    "highest_scores": "the largest scores that the inputs allow",
    "low_scores": "rows wholly below -100, where exp underflows",
    "lowest_scores": "the lowest scores, which overflow fp16 and lie below stand-ins for -inf",
    "near_cap": "scores near the softcap",
    "loud_sinks": "sinks far above or below every score",
    "large_values": "large values of one sign",
    "small_values": "values near the bottom of the dtype's range",
    "heavy_key": "one key that outweighs each of many others",
}
INPUTS = (*CENSUS_INPUTS, "needles", *DENSE_INPUTS, *EXTREME_INPUTS, "rounding_edges")


_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
    "float8_e4m3fn": ("fp8", "fp8_e4m3", "fp8_e4m3fn", "e4m3", "e4m3fn", "float8_e4m3", "f8_e4m3"),
    "float8_e4m3fnuz": ("fp8_e4m3fnuz", "e4m3fnuz", "fp8_fnuz"),
    "float8_e5m2": ("fp8_e5m2", "e5m2", "f8_e5m2"),
    "int8": ("i8",),
    "tfloat32": ("tf32",),
}


def spelled(name: object) -> str:
    """A name as this module spells it, from BF16, torch.bfloat16, fp8-e4m3 and the like."""
    word = str(name).strip().lower().removeprefix("torch.").replace("-", "_")
    return next((usual for usual, others in _SPELLINGS.items() if word in others), word)


def element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2 if dtype in DTYPES else 1


def in_order(known: Iterable[str], chosen: Collection[str]) -> list[str]:
    """Return the chosen names in the order in which they are known."""
    return [name for name in known if name in chosen]
