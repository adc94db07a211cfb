"""Every mask, score term and kind of cache. A new one is a module here, named in `_EVERY`."""

from . import (
    alibi,
    alibi_sqrt,
    chunked_local,
    context_parallel,
    csr_table,
    custom_mask,
    fp8_output,
    fp8_query,
    kv_sharing,
    non_causal,
    packed_rows,
    prefix_ranges,
    quantized_cache,
    sinks,
    softcap,
    sparse,
    tree_mask,
    value_size,
    variant,
    window,
)
from .base import Feature

_EVERY: tuple[Feature, ...] = (
    window.Window(),
    softcap.Softcap(),
    alibi.Alibi(),
    sinks.Sinks(),
    non_causal.NonCausal(),
    csr_table.CsrTable(),
    quantized_cache.PerHeadScales(),
    quantized_cache.PerTokenScales(),
    fp8_query.Fp8Query(),
    fp8_output.Fp8Output(),
    value_size.UnevenHeads(),
    value_size.Mla(),
    tree_mask.TreeMask(),
    chunked_local.ChunkedLocal(),
    prefix_ranges.PrefixRanges(),
    kv_sharing.KvSharing(),
    alibi_sqrt.AlibiSqrt(),
    prefix_ranges.ClampedRanges(),
    non_causal.CausalFlags(),
    chunked_local.ChunkLookback(),
    sparse.TokenSparse(),
    sparse.BlockSparse(),
    context_parallel.ContextParallel(),
    packed_rows.PackedRows(),
    custom_mask.CustomMask(),
    quantized_cache.QuantizedCache(),
    variant.Variant(),
)


FEATURES = {feature.name: feature for feature in _EVERY}
# These are the features that a backend declares by name, and that a case has or lacks.
CASE_FEATURES = tuple(name for name, feature in FEATURES.items() if feature.declarable)
RARE_FEATURES = tuple(name for name in CASE_FEATURES if FEATURES[name].rare)
# The features' tensors in a batch, and what each of their axes counts.
AXES = {field: axes for feature in _EVERY for field, axes in feature.axes.items()}
# Each of these features says that the backend has the method of another operation.
METHOD_FEATURES = (
    *("rope_write", "page_copy", "merge_states", "fused_step", "plan"),
    *("merge_ranks", "indexer_logits", "indexer_topk", "compress"),
)
# These are all the names that `Capabilities.features` takes.
DECLARABLE = (*CASE_FEATURES, "lse", "cuda_graph", "wide_strides", *METHOD_FEATURES)
