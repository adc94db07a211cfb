"""The target `vllm-triton`: vLLM's unified attention and cache write, as its backend calls them."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case, Precision
from kvgate.adapters.peer import capability
from kvgate.adapters.vllm_source import VLLM, function

_SEGMENTS = 16  # into which the split path cuts the keys
_MIN_PROGRAMS = 128  # with fewer than this, vLLM takes the split path
_SPLIT_QUERIES = 8  # but not for longer queries than this


def cache_format(batch: Batch) -> str:
    return "fp8" if batch.key_cache.element_size() == 1 else "auto"


class CacheWrite:
    """It tells the layouts `nhd` and `rocm` apart by their rank."""

    def __init__(self, source: str | None) -> None:
        name = "triton_reshape_and_cache_flash"
        self.write = function(source, name, name)

    def __call__(self, batch: Batch) -> None:
        if batch.key is None:
            return
        same = "key", "value", "key_cache", "value_cache", "slot_mapping", "k_scale", "v_scale"
        arguments, gpu = {name: getattr(batch, name) for name in same}, capability()
        with mock.patch("torch.cuda.get_device_capability", lambda device=None: gpu):
            VLLM.call(self.write, **arguments, kv_cache_dtype=cache_format(batch))


class VllmTriton(Backend):
    # The sizes and dtypes are those of TritonAttentionBackend. It views every fp8 cache as e4m3fn,
    # and gives encoders to another kernel.
    capabilities = Capabilities(
        attn_types={"decoder", "encoder_decoder"},
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=lambda size: size % 16 == 0,
        head_sizes=lambda size: size >= 32,
        features={"window", "softcap", "alibi", "sinks", "non_causal", "cuda_graph"},
        precision=Precision(operands="tfloat32"),
        assumes={"padded_block_table", "no_empty_rows", "dense_heads", "matching_kv_strides"},
    )

    def __init__(self, source: str | None = None) -> None:
        self.attend = function(source, "triton_unified_attention", "unified_attention")
        self.modes = function(source, "triton_unified_attention", "KVQuantMode")
        self.write = CacheWrite(source)

    def unsupported(self, case: Case) -> str | None:
        if case.alibi and (case.sinks or not case.causal):
            # slope * (key - context) differs from the distance by a constant in each causal row.
            return "vLLM's ALiBi is a signed offset, defined only for causal rows without a sink"
        return None

    def update_cache(self, batch: Batch) -> None:
        self.capabilities.refuse_undeclared(batch)
        self.write(batch)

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

        fp8 = b.key_cache.element_size() == 1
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
            "causal": b.causal,
            "window_size": (-1, -1) if b.window is None else (b.window - 1, 0),
            "block_table": b.block_table,
            "softcap": b.softcap or 0,
            "alibi_slopes": b.alibi_slopes,
            "sinks": b.sinks,
            "q_descale": None,
            "k_descale": b.k_scale,
            "v_descale": b.v_scale,
            "kv_quant_mode": self.modes.FP8_PER_TENSOR if fp8 else self.modes.NONE,
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": segments,
            "softmax_segm_output": scratch(1 << (head_size - 1).bit_length()),
            "softmax_segm_max": scratch(),
            "softmax_segm_expsum": scratch(),
        }
