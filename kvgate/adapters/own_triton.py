"""The target `triton`: kvgate's own kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case
from kvgate.core import vocabulary
from kvgate.kernels import tiling
from kvgate.kernels.addressing import Csr
from kvgate.kernels.attention import paged_attention
from kvgate.kernels.cache_write import write_cache
from kvgate.kernels.device import gpu_of
from kvgate.kernels.merge_states import merge_states
from kvgate.kernels.page_copy import copy_pages
from kvgate.kernels.plan import Plan, plan_attention
from kvgate.kernels.rope_write import rope_and_write_cache
from kvgate.properties.ops.cache_write.operation import RopeBatch

_LENGTHS = ("query_start_loc", "seq_lens", "kv_indptr", "kv_last_page_lens")


class Triton(Backend):
    capabilities = Capabilities(
        attn_types=vocabulary.ATTN_TYPES,
        dtypes=vocabulary.DTYPES,
        kv_dtypes=vocabulary.KV_DTYPES,
        other_layouts={"hnd", "vectorized", "rocm"},
        features={
            *("window", "softcap", "alibi", "sinks", "non_causal", "lse"),
            *("tree_mask", "chunked_local", "prefix_ranges", "kv_sharing", "csr_table"),
            *("per_head_scales", "per_token_head_scales", "fp8_query", "fp8_output"),
            *("clamped_ranges", "causal_flags", "chunk_lookback"),
            *("uneven_heads", "mla", "cuda_graph", "wide_strides"),
            *("rope_write", "page_copy", "merge_states", "fused_step", "plan"),
        },
        uneven_sizes=[(192, 128), (64, 96), (40, 24)],
        latent_sizes=[(576, 512), (80, 64), (112, 96)],
        bitwise={"repeat", "placement", "fused_step"},
    )

    def unsupported(self, case: Case) -> str | None:
        """The largest heads in fp32 need more shared memory than some GPUs have."""
        widths = (vocabulary.element_bytes(name) for name in (case.dtype, case.cache_dtype))
        operands = tiling.Operands(case.head_size, case.value_channels, *widths)
        try:
            gpu = gpu_of(
                torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu").device
            )
        except ValueError:  # there is no GPU to ask
            return None
        return None if tiling.fits(operands, gpu) else "such heads do not fit the shared memory"

    def update_cache(self, batch: Batch) -> None:
        b = batch
        if b.attn_type in vocabulary.UNCACHED or b.key is None or b.shares_cache:
            return
        value, value_cache = (None, None) if b.latent else (b.value, b.value_cache)
        tensors = b.key, value, b.key_cache, value_cache, b.slot_mapping, b.k_scale, b.v_scale
        write_cache(*tensors, layout=b.layout or "nhd")

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # The LSE is poisoned, so that a row left unwritten cannot pass by luck.
        lse = batch.query.new_full(batch.query.shape[:2], torch.nan, dtype=torch.float32)
        if batch.plan is None:
            return paged_attention(**arguments(batch), lse=lse), lse
        plan, lengths = batch.plan
        return paged_attention(**arguments(replace(batch, **lengths)), lse=lse, plan=plan), lse

    def plan(self, batch: Batch) -> tuple[Plan, dict[str, Any]]:
        """Return a plan with the tensors of its lengths, which an engine's layers share."""
        lengths = {name: getattr(batch, name).clone() for name in _LENGTHS}
        given = arguments(replace(batch, **lengths))
        table = given["block_table"]
        keys = table if isinstance(table, Csr) else given["seq_lens"]
        same = ["max_query_len", "causal", "window", "layout"]
        same += ["chunk", "chunk_lookback", "prefix_ranges"]
        plan = plan_attention(
            *(batch.query, given["key_cache"], given["query_start_loc"], keys),
            value_size=batch.output.shape[2],
            **{name: given[name] for name in same},
        )
        return plan, lengths

    def fused_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.update_cache(batch)
        return self.forward(batch)

    def rope_and_update_cache(self, batch: RopeBatch) -> None:
        b = batch
        assert b.key is not None and b.value is not None and b.rope_style is not None
        assert b.positions is not None and b.cos_sin is not None
        rope_and_write_cache(
            *(b.query, b.key, b.value, b.key_cache, b.value_cache),
            *(b.slot_mapping[: b.num_actual_tokens], b.positions, b.cos_sin, b.k_scale, b.v_scale),
            style=b.rope_style,
            layout=b.layout or "nhd",
        )

    def copy_pages(self, batch: Batch, pairs: Tensor) -> None:
        caches = [batch.key_cache] if batch.latent else [batch.key_cache, batch.value_cache]
        copy_pages(pairs, *caches, *(x for x in (batch.k_scale, batch.v_scale) if x.ndim == 3))

    def merge_states(
        self, output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, Tensor]:
        return merge_states(output_a, lse_a, output_b, lse_b)


def arguments(b: Batch) -> dict[str, Any]:
    """Return the arguments of `paged_attention` for a batch."""
    same = ["query", "query_start_loc", "max_query_len", "scale", "causal", "window", "softcap"]
    same += ["alibi_slopes", "sinks", "k_scale", "v_scale", "output", "q_scale", "output_scale"]
    same += ["chunk", "tree_mask", "prefix_ranges"]
    same += ["causal_flags", "chunk_lookback", "clamped_ranges"]
    keys: tuple[Any, ...] = b.key_cache, b.value_cache, b.block_table, b.seq_lens
    if b.attn_type in vocabulary.UNCACHED:
        keys = b.key, b.value, None, None
    elif b.block_table is None:
        keys = *keys[:2], Csr(b.kv_indptr, b.kv_indices, b.kv_last_page_lens), None
    named = zip(("key_cache", "value_cache", "block_table", "seq_lens"), keys, strict=True)
    return {name: getattr(b, name) for name in same} | dict(named, layout=b.layout or "nhd")
