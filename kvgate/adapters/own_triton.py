"""The target `triton`: kvgate's own kernels."""

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities
from kvgate.core import vocabulary
from kvgate.kernels.attention import paged_attention
from kvgate.kernels.cache_write import write_cache


class Triton(Backend):
    capabilities = Capabilities(
        attn_types=vocabulary.ATTN_TYPES,
        dtypes=vocabulary.DTYPES,
        kv_dtypes=vocabulary.KV_DTYPES,
        features=vocabulary.FEATURES,
        bitwise={"repeat", "placement"},
    )

    def update_cache(self, batch: Batch) -> None:
        b = batch
        if b.attn_type not in vocabulary.UNCACHED and b.key is not None and b.value is not None:
            write_cache(
                b.key, b.value, b.key_cache, b.value_cache, b.slot_mapping, b.k_scale, b.v_scale
            )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        b, paged = batch, batch.attn_type not in vocabulary.UNCACHED
        keys, values = (b.key_cache, b.value_cache) if paged else (b.key, b.value)
        assert keys is not None and values is not None
        # Poisoned like the output, so that a row left unwritten cannot pass by luck.
        lse = b.query.new_full(b.query.shape[:2], torch.nan, dtype=torch.float32)
        paged_attention(
            b.query,
            keys,
            values,
            b.block_table if paged else None,
            b.query_start_loc,
            b.seq_lens if paged else None,
            max_query_len=b.max_query_len,
            scale=b.scale,
            causal=b.causal,
            window=b.window,
            softcap=b.softcap,
            alibi_slopes=b.alibi_slopes,
            sinks=b.sinks,
            k_scale=b.k_scale,
            v_scale=b.v_scale,
            output=b.output,
            lse=lse,
        )
        return b.output, lse
