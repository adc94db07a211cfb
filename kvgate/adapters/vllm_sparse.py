"""vLLM's Triton kernels for sparse attention. The oracle writes their caches."""

import torch
from torch import Tensor

from kvgate import Batch, Capabilities, Case
from kvgate.adapters import listed
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.vllm.startup import VLLM

_EMPTY_LSE = -1e29  # In a row without keys, the sparse MLA kernel's LSE is below this.
_OPEN_GATE = 100.0  # The sigmoid of this is 1, so QSA's output gate changes nothing.


class VllmSparseMla(EngineKernels):
    """The target `vllm-sparse-mla`: the kernel of XPU_MLA_SPARSE, for DeepSeek V3.2 and V4."""

    engine = VLLM
    needs_extra = False
    capabilities = Capabilities(
        dtypes={"bfloat16"},
        requires={"mla", "token_sparse"},
        latent_sizes=[(576, 512), (512, 512)],
        topk_sizes=lambda k: k % 16 == 0,
        features={"sinks", "lse", "non_causal"},
    )

    def load(self) -> None:
        self.attend = self.find(
            "v1.attention.ops.xpu_mla_sparse", "triton_bf16_mla_sparse_interface"
        )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        b, (rows, indices) = batch, listed.as_rows(batch)
        output, _, lse = VLLM.call(
            self.attend,
            q=b.query[: b.num_actual_tokens],
            kv=rows,
            indices=indices,
            sm_scale=b.scale,
            block_dpe=b.query.shape[2] - b.output.shape[2],
            attn_sink=b.sinks,
        )
        return output, listed.with_sinks(lse, lse < _EMPTY_LSE, b)


class VllmQsa(EngineKernels):
    """The target `vllm-qsa`: Qwen's token-sparse GQA, with its output gate open."""

    engine = VLLM
    capabilities = Capabilities(
        dtypes={"bfloat16"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        head_sizes=[16, 32, 64, 128, 256],
        requires={"token_sparse"},
        features={"non_causal", "fp8_query"},
        variants={"the prefill configuration"},
    )

    def load(self) -> None:
        self.attend = self.find("models.qwen4_exp.nvidia.ops.qsa", "qsa_sparse_paged_attention")

    def unsupported(self, case: Case) -> str | None:
        if case.fp8 and not case.fp8_query:
            return "QSA takes an fp8 query with an fp8 cache"
        return "QSA's scale is always head_size^-0.5" if case.scale else None

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b, tokens = batch, slice(batch.num_actual_tokens)
        assert b.topk_indices is not None
        indices = b.topk_indices[tokens, 0]
        entry = torch.arange(1, indices.shape[1] + 1, device=indices.device, dtype=torch.int32)
        count = (entry * (indices >= 0)).amax(1, keepdim=True)  # the entries up to the last key
        VLLM.call(
            self.attend,
            q=b.query[tokens],
            k_cache=b.key_cache,
            v_cache=b.value_cache,
            indices=torch.cat([indices, count], 1),
            block_table=b.block_table,
            token_to_req=listed.sequence_of_each_token(b),
            use_prefill_config=b.variant is not None,
            out=b.output[tokens],
            k_scale=None if b.q_scale is None else float(b.k_scale * b.q_scale),
            v_scale=None if b.q_scale is None else float(b.v_scale),
            output_gate=b.output.new_full(b.output[tokens].shape, _OPEN_GATE),
        )
        return b.output


class VllmMinimax(EngineKernels):
    """The target `vllm-minimax`: MiniMax M3's block-sparse attention, one block to a page."""

    engine = VLLM
    # The kernel reads as many entries as a query can have, and does not look for -1 among them.
    capabilities = Capabilities(
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=[128],
        head_sizes=lambda size: size % 16 == 0,
        layout="hnd",
        packed_kv=True,
        requires={"block_sparse"},
        topk_blocks=[128],
        assumes={"full_lists", "no_empty_rows"},
        variants={"the decode kernel"},
    )

    def load(self) -> None:
        module = "models.minimax_m3.common.ops.sparse_attn"
        self.prefill = self.find(module, "minimax_m3_sparse_attn")
        self.decode = self.find(module, "minimax_m3_sparse_attn_decode")

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b, tokens, (*rows, size) = batch, slice(batch.num_actual_tokens), batch.key_cache.shape
        assert b.topk_indices is not None
        shared = {
            "q": b.query[tokens],
            "kv_cache": b.key_cache.as_strided((*rows, 2 * size), b.key_cache.stride()),
            "topk_idx": b.topk_indices[tokens].transpose(0, 1),
            "block_table": b.block_table,
            "seq_lens": b.seq_lens,
            "num_kv_heads": rows[1],
            "sm_scale": b.scale,
            "output": b.output[tokens],
            "k_scale": b.k_scale,
            "v_scale": b.v_scale,
        }
        if b.variant is None:
            VLLM.call(
                self.prefill,
                cu_seqlens_q=b.query_start_loc,
                prefix_lens=b.seq_lens - b.query_start_loc.diff(),
                max_query_len=b.max_query_len,
                **shared,
            )
        else:
            VLLM.call(
                self.decode,
                decode_query_len=b.max_query_len,
                query_start_loc=b.query_start_loc,
                token_to_req_indices=listed.sequence_of_each_token(b),
                **shared,
            )
        return b.output
