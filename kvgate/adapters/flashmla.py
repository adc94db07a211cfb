"""FlashMLA's kernels from vLLM's wheel. They need a Hopper GPU. The oracle writes the cache."""

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case, Precision
from kvgate.adapters import listed
from kvgate.adapters.fa3 import hopper_library


class FlashMla(Backend):
    """The target `flashmla`: dense decode, over a 16-bit cache, or in fp8 throughout."""

    capabilities = Capabilities(
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=[64],
        max_query_len=1,
        requires={"mla"},
        features={"lse", "fp8_query"},
        precision=Precision(fp8_query_weights="float8_e4m3fn", light_weights_vanish=True),
        assumes={"dense_strides"},
    )

    def __init__(self, source: str | None = None) -> None:
        self.ops = hopper_library("FlashMLA", source, "_flashmla_C")
        self.fp8_ops = hopper_library("FlashMLA", source, "_flashmla_extension_C")

    def unsupported(self, case: Case) -> str | None:
        if case.fp8 and not (case.fp8_query and case.dtype == "bfloat16"):
            return "over an fp8 cache, FlashMLA takes an fp8 query and gives bf16"
        return None

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        b, query = batch, batch.query[: batch.num_actual_tokens, None]
        given = query, b.key_cache, b.output.shape[2], b.seq_lens, b.block_table, b.scale, False
        if b.q_scale is None:
            output, lse, *_ = self.ops.dense_decode_fwd(*given, None, None, None)
        else:
            plan = self.fp8_ops.get_mla_decoding_metadata_dense_fp8(b.seq_lens, query.shape[2], 1)
            scales = b.q_scale.reshape(1), b.k_scale.reshape(1)
            output, lse = self.fp8_ops.fwd_kvcache_mla_fp8(*given, *plan, *scales)
        return output[:, 0], listed.with_sinks(lse[..., 0], lse[..., 0] == torch.inf, b)


class FlashMlaSparse(Backend):
    """The target `flashmla-sparse`: its prefill over bf16, and its decode over packed rows."""

    # The decode kernel rounds a row's fp32 scales to bf16.
    capabilities = Capabilities(
        dtypes={"bfloat16"},
        gqa_ratios=[64, 128],
        requires={"mla", "token_sparse"},
        latent_sizes=[(576, 512), (512, 512)],
        row_formats=["fp8_ds_mla", "fp8_ds_mla_ue8m0", "fp8_dsv4"],
        topk_sizes=lambda k: k % 128 == 0,
        features={"lse", "sinks", "non_causal"},
        precision=Precision(group_scales="bfloat16"),
        assumes={"dense_strides"},
        variants={"a second cache"},  # DeepSeek V4 has one. Here it gets half of each list.
    )

    def __init__(self, source: str | None = None) -> None:
        self.ops = hopper_library("FlashMLA", source, "_flashmla_C")

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        b, query, rank = batch, batch.query[: batch.num_actual_tokens], batch.output.shape[2]
        assert b.topk_slots is not None
        if b.row_format is None:
            given = query, *listed.as_rows(b), b.scale, rank, b.sinks, None, None
            output, _, lse = self.ops.sparse_prefill_fwd(*given)
            return output, listed.with_sinks(lse, lse == torch.inf, b)
        slots: Tensor = b.topk_slots[: len(query)]
        second: tuple[Tensor | None, ...] = None, None, None
        if b.variant and b.row_format.name == "fp8_dsv4":
            slots, rest = (half.contiguous() for half in slots.chunk(2, 2))
            second = b.key_cache, rest, None
        output, lse, *_ = self.ops.sparse_decode_fwd(
            *(query[:, None], b.key_cache, slots, None, b.sinks, None, None, *second),
            *(rank, b.scale, None, False),
        )
        return output[:, 0], listed.with_sinks(lse[..., 0], lse[..., 0] == torch.inf, b)
