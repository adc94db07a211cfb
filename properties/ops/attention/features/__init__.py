"""Every mask, score term and cache format, and the case and the batch that their fields add up to.

A new feature is a module here, named in the three lists below.
"""

from dataclasses import dataclass
from typing import Any

from kvgate.core.vocabulary import OPERATIONS

from . import (
    alibi,
    alibi_sqrt,
    causal_flags,
    chunk_lookback,
    chunked_local,
    clamped_ranges,
    context_parallel,
    csr_table,
    fp8_output,
    fp8_query,
    kv_sharing,
    mla,
    non_causal,
    packed_rows,
    per_head_scales,
    per_token_scales,
    prefix_ranges,
    quantized_cache,
    sinks,
    softcap,
    sparse,
    tree_mask,
    uneven_heads,
    variant,
    window,
)
from .base import Feature

_EVERY: tuple[Feature[Any], ...] = (
    window.Window(),
    softcap.Softcap(),
    alibi.Alibi(),
    sinks.Sinks(),
    non_causal.NonCausal(),
    csr_table.CsrTable(),
    per_head_scales.PerHeadScales(),
    per_token_scales.PerTokenScales(),
    fp8_query.Fp8Query(),
    fp8_output.Fp8Output(),
    uneven_heads.UnevenHeads(),
    mla.Mla(),
    tree_mask.TreeMask(),
    chunked_local.ChunkedLocal(),
    prefix_ranges.PrefixRanges(),
    kv_sharing.KvSharing(),
    alibi_sqrt.AlibiSqrt(),
    clamped_ranges.ClampedRanges(),
    causal_flags.CausalFlags(),
    chunk_lookback.ChunkLookback(),
    sparse.TokenSparse(),
    sparse.BlockSparse(),
    context_parallel.ContextParallel(),
    packed_rows.PackedRows(),
    quantized_cache.QuantizedCache(),
    variant.Variant(),
)


@dataclass(frozen=True, kw_only=True)
class CaseFields(
    packed_rows.Parameters,
    context_parallel.Parameters,
    chunk_lookback.Parameters,
    causal_flags.Parameters,
    clamped_ranges.Parameters,
    variant.Parameters,
    alibi_sqrt.Parameters,
    kv_sharing.Parameters,
    prefix_ranges.Parameters,
    chunked_local.Parameters,
    tree_mask.Parameters,
    mla.Parameters,
    fp8_output.Parameters,
    fp8_query.Parameters,
    csr_table.Parameters,
    sinks.Parameters,
    alibi.Parameters,
    softcap.Parameters,
    window.Parameters,
    non_causal.Parameters,
):
    pass


@dataclass(kw_only=True, eq=False)
class BatchFields(
    packed_rows.BatchFields,
    context_parallel.BatchFields,
    sparse.BatchFields,
    chunk_lookback.BatchFields,
    causal_flags.BatchFields,
    clamped_ranges.BatchFields,
    variant.BatchFields,
    alibi_sqrt.BatchFields,
    kv_sharing.BatchFields,
    prefix_ranges.BatchFields,
    chunked_local.BatchFields,
    tree_mask.BatchFields,
    mla.BatchFields,
    fp8_output.BatchFields,
    fp8_query.BatchFields,
    quantized_cache.BatchFields,
    sinks.BatchFields,
    alibi.BatchFields,
    softcap.BatchFields,
    window.BatchFields,
    non_causal.BatchFields,
):
    pass


FEATURES = {feature.name: feature for feature in _EVERY}
# The names that `Capabilities.features` takes: those that a case has or lacks, and the rest.
CASE_FEATURES = tuple(name for name, feature in FEATURES.items() if feature.declarable)
RARE_FEATURES = tuple(name for name in CASE_FEATURES if FEATURES[name].rare)
# The features' tensors in a batch, and what each of their axes counts.
AXES = {field: axes for feature in _EVERY for field, axes in feature.axes.items()}
DECLARABLE = (*CASE_FEATURES, "lse", "cuda_graph", "wide_strides", *OPERATIONS)
