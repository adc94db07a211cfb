"""The target `vllm-triton`: vLLM's unified attention and cache write, as its backend calls them."""

import dataclasses
import math
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvgate import Batch, Capabilities, Case, Precision
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.vllm.startup import VLLM

_SEGMENTS = 16  # The split path cuts each sequence's keys into this many segments.
_MIN_PROGRAMS = 128  # vLLM takes the split path if a launch has fewer programs than this,
_SPLIT_QUERIES = 8  # and no sequence has more queries than this.
_WRITE = "triton_reshape_and_cache_flash"


def cache_format(batch: Batch) -> str:
    return "fp8" if batch.key_cache.element_size() == 1 else "auto"


def on_this_platform(c: Capabilities) -> Capabilities:
    """Return the capabilities with the GPU's own fp8 format. kvgate has no query in e4m3fnuz."""
    if VLLM.fp8_dtype() == torch.float8_e4m3fn:
        return c
    kv_dtypes = {*c.kv_dtypes, "float8_e4m3fnuz"} - {"float8_e4m3fn"}
    return dataclasses.replace(c, kv_dtypes=kv_dtypes, features={*c.features} - {"fp8_query"})


def unified_arguments(b: Batch) -> dict[str, Any]:
    """Return the arguments of `unified_attention` that vLLM and AITER have in common."""
    return {
        "q": b.query[: b.num_actual_tokens],
        "k": b.key_cache,
        "v": b.value_cache,
        "out": b.output[: b.num_actual_tokens],
        "cu_seqlens_q": b.query_start_loc,
        "max_seqlen_q": b.max_query_len,
        "seqused_k": b.seq_lens,
        "max_seqlen_k": b.max_seq_len,
        "softmax_scale": b.scale,
        "block_table": b.block_table,
        "softcap": b.softcap or 0,
        "alibi_slopes": b.alibi_slopes,
        "sinks": b.sinks,
        "q_descale": b.q_scale,
    }


class WritingWithTriton(EngineKernels):
    """A target that writes its cache with vLLM's Triton kernel, in the layout `nhd` or `rocm`."""

    engine = VLLM
    needs_extra = False

    def load(self) -> None:
        self.write = self.find(f"v1.attention.ops.{_WRITE}", _WRITE)
        self.capabilities = on_this_platform(self.capabilities)

    # vLLM's own function would import all of its configuration, to look for plugins' formats.
    @mock.patch(f"vllm.v1.attention.ops.{_WRITE}.is_quantized_kv_cache", lambda name: name == "fp8")
    def update_cache(self, batch: Batch) -> None:
        self.capabilities.refuse_undeclared(batch)
        if batch.key is not None:
            names = "key", "value", "key_cache", "value_cache", "slot_mapping", "k_scale", "v_scale"
            tensors = {name: getattr(batch, name) for name in names}
            VLLM.call(self.write, **tensors, kv_cache_dtype=cache_format(batch))


class VllmTriton(WritingWithTriton):
    # The sizes and dtypes are those of TritonAttentionBackend. That backend views every fp8 cache
    # as e4m3fn, and gives encoders to another kernel.
    capabilities = Capabilities(
        attn_types={"decoder", "encoder_decoder"},
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn", "int8"},
        page_sizes=lambda size: size % 16 == 0,
        head_sizes=lambda size: size >= 32,
        features={"window", "softcap", "alibi", "sinks", "non_causal", "cuda_graph"}
        | {"fp8_query", "per_token_head_scales", "alibi_sqrt"}
        | {"prefix_ranges", "chunked_local", "tree_mask"}
        | {"clamped_ranges", "causal_flags", "chunk_lookback"},
        precision=Precision(operands="tfloat32", fp8_query_weights="float8_e4m3fn"),
        assumes={"padded_block_table", "no_empty_rows", "dense_heads", "matching_kv_strides"},
    )

    def load(self) -> None:
        super().load()
        self.attend = self.find("v1.attention.ops.triton_unified_attention", "unified_attention")
        self.modes = self.find("v1.kv_cache_interface", "KVQuantMode")
        per_token = f"{_WRITE}_per_token_head_quant"
        self.write_with_scales = self.find(f"v1.attention.ops.{_WRITE}", per_token)

    def unsupported(self, case: Case) -> str | None:
        looks_ahead = not case.causal or case.prefix_ranges
        if case.alibi and not case.alibi_sqrt and (case.sinks or looks_ahead):
            # slope * (key - context) differs from the distance by a constant in each causal row.
            return "vLLM's ALiBi is a signed offset, defined only for causal rows without a sink"
        if case.kv_dtype == "int8" and case.scaling != "token_head":
            return "vLLM has no int8 cache with fixed scales"
        if case.scaling == "token_head" and case.kv_dtype == "float8_e4m3fnuz":
            return "vLLM scales each token to 224 in e4m3fnuz, where kvgate expects 240"
        if case.scaling == "token_head" and case.fp8_query:
            return "vLLM quantises the query only over a cache with one scale"
        if case.scaling == "token_head" and "short_slot_mapping" in case.hazards:
            return "vLLM pads slot_mapping for the write that makes each token's scale"
        if case.tree and sum(queries > 1 for queries, _ in case.seqs) > 1:
            return "vLLM's qq_bias is one tree for the whole batch"
        return None

    def update_cache(self, batch: Batch) -> None:
        if batch.key is None or batch.k_scale.ndim < 3:
            return super().update_cache(batch)
        self.capabilities.refuse_undeclared(batch)
        names = "key", "value", "key_cache", "value_cache", "slot_mapping"
        VLLM.call(
            self.write_with_scales,
            **{name: getattr(batch, name) for name in names},
            k_scale_cache=batch.k_scale,
            v_scale_cache=batch.v_scale,
            kv_quant_mode=self._mode(batch),
        )

    def _mode(self, b: Batch) -> Any:
        if b.k_scale.ndim == 3:
            kind = "INT8" if b.key_cache.dtype == torch.int8 else "FP8"
            return self.modes[f"{kind}_PER_TOKEN_HEAD"]
        return self.modes.FP8_PER_TENSOR if b.key_cache.element_size() == 1 else self.modes.NONE

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        VLLM.call(self.attend, **self.arguments(batch))
        return batch.output

    def arguments(self, batch: Batch, segments: int = _SEGMENTS) -> dict[str, Any]:
        b, (_, heads, head_size) = batch, batch.query.shape
        threshold = _MIN_PROGRAMS // b.key_cache.shape[2]
        rows = min(b.num_actual_tokens, threshold * _SPLIT_QUERIES)

        def scratch(*trailing: int) -> Tensor:
            return b.query.new_empty((rows, heads, segments, *trailing), dtype=torch.float32)

        scales = "{}_scale_cache" if b.k_scale.ndim == 3 else "{}_descale"
        window, ranges = b.chunk * (b.chunk_lookback + 1) if b.chunk else b.window, b.prefix_ranges
        return unified_arguments(b) | {
            "causal": b.causal if b.causal_flags is None else b.causal_flags,
            "window_size": (-1, -1) if window is None else (window - 1, 0),
            "chunk_lookback": b.chunk_lookback if b.chunk else -1,
            "mm_prefix_clamp_sliding_window": b.clamped_ranges,
            "mm_prefix_range": None if ranges is None else ranges - ranges.new_tensor([0, 1]),
            "qq_bias": _tree_bias(b),
            "use_alibi_sqrt": b.alibi_sqrt,
            "k_descale": None,
            "v_descale": None,
            scales.format("k"): b.k_scale,
            scales.format("v"): b.v_scale,
            "kv_quant_mode": self._mode(b),
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": segments,
            "softmax_segm_output": scratch(1 << (head_size - 1).bit_length()),
            "softmax_segm_max": scratch(),
            "softmax_segm_expsum": scratch(),
        }


def _tree_bias(b: Batch) -> Tensor | None:
    """Return the longest sequence's tree as a bias. Every other sequence has only one query."""
    if b.tree_mask is None:
        return None
    first = b.query_start_loc[b.query_start_loc.diff().argmax()]
    return torch.where(b.tree_mask[first : first + b.max_query_len], 0.0, -math.inf).contiguous()
