"""The target `conch`: conch's cache write, and its paged (decode) and varlen attention."""

from typing import Any

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Precision
from kvgate.engines.peer import Peer

CONCH = Peer("conch", "conch 1.3")


class Conch(Backend):
    # A page is one tile of tl.dot. The launchers assert that K and V have the same strides.
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=lambda size: size >= 16 and size.bit_count() == 1,
        head_sizes=lambda size: size >= 16,
        features={"softcap", "non_causal"},
        precision=Precision(operands="tfloat32", scores="query"),
        assumes={"no_empty_rows", "matching_kv_strides"},
    )

    def __init__(self, source: str | None = None) -> None:
        self.paged = CONCH.find(source, "ops.attention.paged_attention", "paged_attention")
        self.varlen = CONCH.find(source, "ops.attention.varlen_attention", "varlen_attention")
        self.write = CONCH.find(source, "ops.vllm.reshape_and_cache", "reshape_and_cache")

    def update_cache(self, batch: Batch) -> None:
        self.capabilities.refuse_undeclared(batch)
        b = batch
        CONCH.call(self.write, key=b.key, value=b.value, slot_mapping=b.slot_mapping, **_cache(b))

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b = batch
        shared = _cache(b) | {
            "query": b.query[: b.num_actual_tokens],
            "output": b.output[: b.num_actual_tokens],
            "block_table": b.block_table,
            "seq_lens": b.seq_lens,
            "scale": b.scale,
            "softcap": b.softcap or 0.0,
        }
        if (b.query_start_loc.diff() == 1).all():
            CONCH.call(self.paged, **shared)
        else:
            CONCH.call(
                self.varlen,
                cu_seqlens_q=b.query_start_loc,
                max_seqlen_q=b.max_query_len,
                max_seqlen_k=b.max_seq_len,
                causal=b.causal,
                q_scale=torch.ones_like(b.k_scale),
                **shared,
            )
        return b.output


def _cache(b: Batch) -> dict[str, Any]:
    same = {name: getattr(b, name) for name in ("key_cache", "value_cache", "k_scale", "v_scale")}
    return same | {"kv_cache_dtype": "fp8" if b.key_cache.element_size() == 1 else "auto"}
