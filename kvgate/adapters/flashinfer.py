"""The target `flashinfer`: FlashInfer's paged prefill wrapper. It needs an NVIDIA GPU, and nvcc."""

import math

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case
from kvgate.core.errors import CannotRun
from kvgate.engines.peer import Peer

FLASHINFER = Peer("flashinfer", "FlashInfer 0.7")
_WORKSPACE_BYTES = 2**29


class FlashInfer(Backend):
    # FlashInfer's ALiBi takes no slopes. It compiles a module for each combination of dtypes, head
    # size, window and softcap.
    capabilities = Capabilities(
        attn_types={"decoder", "encoder_decoder"},
        kv_dtypes={"auto", "float8_e4m3fn", "float8_e5m2"},
        head_sizes=[64, 128, 256],
        features={"window", "softcap", "non_causal", "lse"},
        assumes={"no_empty_rows", "finite_unused_slots", "matching_kv_strides"},
    )

    def __init__(self, source: str | None = None) -> None:
        if not torch.cuda.is_available():
            raise CannotRun("FlashInfer needs an NVIDIA GPU")
        self.wrapper = FLASHINFER.call(
            FLASHINFER.find(source, "prefill", "BatchPrefillWithPagedKVCacheWrapper"),
            float_workspace_buffer=torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"),
            kv_layout="NHD",
            backend="fa2",
        )

    def unsupported(self, case: Case) -> str | None:
        if case.window is not None and not case.causal:
            return "FlashInfer's window has a left side only"
        return None

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        b, fp8 = batch, batch.key_cache.element_size() == 1
        FLASHINFER.call(
            self.wrapper.plan,
            qo_indptr=b.query_start_loc,
            paged_kv_indptr=b.kv_indptr,
            paged_kv_indices=b.kv_indices,
            paged_kv_last_page_len=b.kv_last_page_lens,
            num_qo_heads=b.query.shape[1],
            num_kv_heads=b.key_cache.shape[2],
            head_dim_qk=b.query.shape[2],
            page_size=b.page_size,
            causal=b.causal,
            sm_scale=b.scale,
            window_left=-1 if b.window is None else b.window - 1,
            logits_soft_cap=b.softcap,
            q_data_type=b.query.dtype,
            kv_data_type=b.key_cache.dtype,
        )
        output, lse = FLASHINFER.call(
            self.wrapper.run,
            q=b.query[: b.num_actual_tokens],
            paged_kv_cache=(b.key_cache, b.value_cache),
            k_scale=float(b.k_scale) if fp8 else None,
            v_scale=float(b.v_scale) if fp8 else None,
            return_lse=True,
        )
        return output, lse * math.log(2)
