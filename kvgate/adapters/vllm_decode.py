"""The target `vllm-mla`: vLLM's Triton decode kernel, as its TRITON_MLA backend calls it."""

import torch
from torch import Tensor

from kvgate import Batch, Capabilities
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.adapters.vllm_triton import on_this_platform
from kvgate.engines.vllm.startup import VLLM

_KEYS_PER_SPLIT, _MOST_SPLITS = 512, 264


class VllmMla(EngineKernels):
    engine = VLLM
    needs_extra = False
    # The backend writes the cache with a CUDA kernel, so here the oracle does.
    capabilities = Capabilities(
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=lambda size: size % 16 == 0,
        max_query_len=1,
        requires={"mla"},
        latent_sizes=[(576, 512), (288, 256)],
        features={"window", "lse", "cuda_graph"},
        assumes={"no_empty_rows"},
    )

    def load(self) -> None:
        self.decode = self.find("v1.attention.ops.triton_decode_attention", "decode_attention_fwd")
        self.capabilities = on_this_platform(self.capabilities)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        wanted = max(1, min(batch.max_seq_len, batch.window or 2**30) // _KEYS_PER_SPLIT)
        return self.attend(batch, min(1 << (wanted - 1).bit_length(), _MOST_SPLITS))

    def attend(self, b: Batch, splits: int) -> tuple[Tensor, Tensor]:
        query, output = b.query[: b.num_actual_tokens], b.output[: b.num_actual_tokens]
        tokens, heads, rank = output.shape
        lse = query.new_empty((tokens, heads), dtype=torch.float32)
        partials = query.new_empty((tokens, heads, splits, rank + 1), dtype=torch.float32)
        VLLM.call(
            self.decode,
            q=query,
            k_buffer=b.key_cache,
            v_buffer=b.value_cache,
            o=output,
            lse=lse,
            req_to_token=b.block_table,
            b_seq_len=b.seq_lens,
            attn_logits=partials,
            num_kv_splits=splits,
            sm_scale=b.scale,
            page_size=b.page_size,
            k_scale=b.k_scale,
            v_scale=b.k_scale,
            is_mla=True,
            sliding_window=b.window,
        )
        return b.output, lse
