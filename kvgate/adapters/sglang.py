"""The target `sglang`: SGLang's Triton kernels for a batch of decodes and for any other batch."""

import math
from typing import Any

import torch
from torch import Tensor

from kvgate import Batch, Capabilities, Case, Precision
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.sglang.startup import SGLANG
from kvgate.reference import fp8

_SPLITS = 8  # The server cuts a decode's keys into at most this many parts by default.


class Sglang(EngineKernels):
    engine = SGLANG
    needs_extra = False
    # The server drops expired keys from extend's list, and `sglang/triton` tests that. Here the
    # keys stay, so that the kernel's own window is tested on every key.
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn", "float8_e5m2"},
        head_sizes=lambda size: size >= 16,
        features={"window", "softcap", "sinks", "non_causal", "tree_mask"},
        precision=Precision(operands="tfloat32", fp8_cache_operands="cache"),
        assumes={"finite_unused_slots", "no_empty_rows"},
    )

    def load(self) -> None:
        self.extend = self.find("kernels.ops.attention.extend_attention", "extend_attention_fwd")
        self.decode = self.find("kernels.ops.attention.decode_attention", "decode_attention_fwd")

    def unsupported(self, case: Case) -> str | None:
        if case.has_empty_rows and any(queries != 1 for queries, _ in case.seqs):
            return "SGLang's extend takes a key from `key` for every query"
        if "uneven_kv" in case.hazards:
            return "SGLang has one list of slots for both caches"
        return None

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b, queries = batch, batch.query_start_loc.diff()
        query, output = b.query[: b.num_actual_tokens], b.output[: b.num_actual_tokens]
        shared = {"sm_scale": b.scale, "logit_cap": b.softcap or 0.0, "sinks": b.sinks}
        shared |= {"k_scale": 1.0, "v_scale": 1.0}
        key, value = b.key, b.value
        assert key is not None and value is not None
        if b.key_cache.dtype != query.dtype:
            shared |= {"k_scale": float(b.k_scale), "v_scale": float(b.v_scale)}
            key = _as_cached(key, b.key_cache.dtype, float(b.k_scale))
            value = _as_cached(value, b.value_cache.dtype, float(b.v_scale))
        # Models pass W - 1 for a window of W, and the layer takes 0 to mean that there is none.
        window_size = b.window - 1 if b.window is not None and b.window > 1 else None
        if (queries == 1).all():
            # The server lists W - 1 keys for a decode, although the query's own is among them.
            first = (b.seq_lens - (window_size or b.max_seq_len)).clamp(min=0)
            scratch = *output.shape[:2], _SPLITS
            SGLANG.call(
                self.decode,
                q=query,
                o=output,
                attn_logits=query.new_empty((*scratch, output.shape[2]), dtype=torch.float32),
                attn_lse=query.new_empty(scratch, dtype=torch.float32),
                num_kv_splits=torch.full_like(b.seq_lens, _SPLITS),
                max_kv_splits=_SPLITS,
                **_slots(b, first, b.seq_lens) | shared,
            )
        else:
            SGLANG.call(
                self.extend,
                q_extend=query,
                k_extend=key,
                v_extend=value,
                o_extend=output,
                qo_indptr=b.query_start_loc,
                is_causal=b.causal,
                max_len_extend=b.max_query_len,
                sliding_window_size=window_size or -1,
                **_custom_mask(b),
                **_slots(b, torch.zeros_like(queries), b.seq_lens - queries) | shared,
            )
        return b.output


def _as_cached(rows: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """Round new rows as the cache does, since extend reads them directly and decode does not."""
    return fp8.dequantize(fp8.quantize(rows, dtype, scale), scale).to(rows.dtype)


def _custom_mask(b: Batch) -> dict[str, Tensor | None]:
    """Return a tree as each sequence's [queries, keys] mask, flattened one after another."""
    if b.tree_mask is None:
        return {"custom_mask": None, "mask_indptr": None}
    queries = b.query_start_loc.diff()
    trees = b.tree_mask[: b.num_actual_tokens].split(queries.tolist())
    masks = [
        torch.nn.functional.pad(tree[:, : len(tree)], (keys - len(tree), 0), value=True).flatten()
        for tree, keys in zip(trees, b.seq_lens.tolist(), strict=True)
    ]
    ends = (queries.long() * b.seq_lens).cumsum(0)
    return {"custom_mask": torch.cat(masks), "mask_indptr": torch.nn.functional.pad(ends, (1, 0))}


def _slots(b: Batch, first: Tensor, end: Tensor) -> dict[str, Any]:
    """Return the caches as [slots, heads, size], and each sequence's slots from `first` to `end`.

    Pages need not be adjacent, so slots are counted in the largest stride that reaches every token.
    """
    pages, size, *row = b.key_cache.shape
    page_stride, token_stride, *row_strides = b.key_cache.stride()
    step = math.gcd(page_stride, token_stride)
    count = ((pages - 1) * page_stride + (size - 1) * token_stride) // step + 1
    key = torch.arange(b.max_seq_len, device=end.device)
    slots = b.block_table[:, key // size].long() * page_stride + key % size * token_stride
    return {
        "k_buffer": b.key_cache.as_strided((count, *row), (step, *row_strides)),
        "v_buffer": b.value_cache.as_strided((count, *row), (step, *row_strides)),
        "kv_indptr": torch.nn.functional.pad((end - first).cumsum(0), (1, 0)).int(),
        "kv_indices": slots[(first[:, None] <= key) & (key < end[:, None])] // step,
    }
