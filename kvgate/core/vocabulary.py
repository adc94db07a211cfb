"""The names that capabilities and case files may use. Defaults come first."""

ATTN_TYPES = ("decoder", "encoder", "encoder_only", "encoder_decoder")
CACHED = ("decoder", "encoder_decoder")
UNCACHED = ("encoder", "encoder_only")
DTYPES = ("float16", "bfloat16", "float32")
KV_DTYPES = ("auto", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8")
LAYOUTS = ("nhd", "hnd", "vectorized", "rocm")
SCALINGS = ("tensor", "head", "token_head")
ROPE_STYLES = ("neox", "gptj")

# Features that are a method of the backend. Each has the property of the same name.
OPERATIONS = {
    "rope_write": "rope_and_update_cache",
    "page_copy": "copy_pages",
    "merge_states": "merge_states",
    "fused_step": "fused_step",
    "plan": "plan",
    **{name: name for name in ("merge_ranks", "indexer_logits", "indexer_topk", "compress")},
}
MERGES = ("merge_states", "merge_ranks")
INDEXER = ("indexer_logits", "indexer_topk")
WITHOUT_ATTENTION = ("rope_write", "page_copy", *MERGES, *INDEXER, "compress")  # nor a `forward`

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

# Each property, and what it claims.
PROPERTIES = {
    "visibility": "each query reads exactly its own keys, once",
    "needles": "a query that matches one key returns that key's value",
    "accuracy": "errors on dense inputs are no more than rounding explains",
    "extremes": "very large and very small numbers are handled",
    "poison": "NaN in memory that no query owns never reaches the output",
    "addressing": "page ids past 2^16 and offsets past 2^31 are reached",
    "write": "writes are exact and touch nothing else",
    "immutability": "inputs are not modified, whatever their strides",
    "encoder": "encoder attention never touches the cache",
    "serving_sizes": "the layers and the batches that servers run are right, however large",
    "reuse": "new lengths in the same buffers, or in a captured graph, are obeyed",
    "new_values": "new numbers in the same buffers are read, in the order of the stream",
    "repeat": "a second run gives the same answer",
    "placement": "the answer does not depend on which pages are used",
    "page_size": "the answer does not depend on the page size",
    "neighbours": "the answer does not depend on the rest of the batch",
    "chunking": "a prefill in two chunks equals one in a single step",
    "split_merge": "two ranges of keys, merged by their LSE, equal the whole",
    "life_cycle": "one cache stays right while requests come, grow, fork and go",
    "rope_write": "fused RoPE and write equals the two steps apart",
    "page_copy": "pages are copied exactly, and nothing else changes",
    "merge_states": "two attention states are weighed by their LSE",
    "fused_step": "one call that writes and attends equals the two calls apart",
    "plan": "one plan serves every layer and every replay, on dirty scratch memory",
    "merge_ranks": "the states of all ranks, weighed by their LSE, equal the whole",
    "indexer_logits": "the indexer scores each key that a query sees, up to rounding",
    "indexer_topk": "the indexer chooses keys that no other key beats beyond rounding",
    "compress": "each group of tokens is pooled, normalised and rotated into one entry",
}
# Those that run one step and judge its output. They differ only in what they draw.
AGAINST_THE_ORACLE = (
    *("visibility", "needles", "accuracy", "extremes", "poison", "addressing"),
    *("immutability", "encoder", "serving_sizes"),
)
WRITES = ("write", "rope_write")
BITWISE = ("repeat", "placement", "page_size", "neighbours", "chunking", "fused_step")

CENSUS_INPUTS = ("census", "keyed_census")
DENSE_INPUTS = ("randn", "peaked", "mean_v")
EXTREME_INPUTS = {
    "high_scores": "scores above 100, where exp overflows",
    "highest_scores": "the largest scores that the inputs allow",
    "low_scores": "rows wholly below -100, where exp underflows",
    "lowest_scores": "rows wholly below any finite stand-in for minus infinity",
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
