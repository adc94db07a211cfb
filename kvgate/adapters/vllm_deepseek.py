"""vLLM's Triton kernels around DeepSeek's attention: writes, the indexer and the compressor."""

from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from kvgate import Batch, Capabilities, Case, Precision
from kvgate.adapters import listed
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.compress.case import CompressCase
from kvgate.properties.ops.compress.operation import CompressBatch
from kvgate.properties.ops.indexer.operation import IndexerBatch
from kvgate.reference import packed
from kvgate.reference.formats import NAMED

_INDEXER = "v1.attention.ops.rocm_aiter_mla_sparse"


class VllmPacked(EngineKernels):
    """The target `vllm-packed`: the writes of DeepSeek V4's and V4.1's rows, and of MXFP4 rows."""

    engine = VLLM
    # The fp8 writes take no stride for their source. The MXFP4 write needs pages that are a whole
    # number of rows apart.
    capabilities = Capabilities(
        dtypes={"bfloat16"},
        requires={"mla", "packed_rows"},
        latent_sizes=[(512, 512)],
        row_formats=["fp8_dsv4", "fp8_dsv41", "mxfp4_mla"],
        assumes={"dense_strides"},
    )

    def load(self) -> None:
        self.fp8 = self.find(
            "models.deepseek_v41.common.ops.cache_utils", "quantize_and_insert_k_cache"
        )
        self.fp4 = self.find("v1.attention.ops.mxfp4_mla.store", "store_mxfp4_mla")

    def update_cache(self, batch: Batch) -> None:
        b = batch
        assert b.key is not None and b.row_format is not None
        rows, cache = b.key[: len(b.slot_mapping), 0], b.key_cache[:, :, 0]
        if b.row_format.codes == "e2m1":
            return VLLM.call(self.fp4, kv_c_normed=rows, slot_mapping=b.slot_mapping, cache=cache)
        VLLM.call(
            self.fp8,
            k=rows,
            k_cache=cache.flatten(1),
            slot_mapping=b.slot_mapping,
            block_size=b.page_size,
            bytes_per_token=cache.shape[2],
        )


class VllmIndexer(EngineKernels):
    """The target `vllm-indexer`: the indexer's write and its paged logits, as used on AMD GPUs."""

    engine = VLLM
    # Hopper's tensor cores sum fp8 products with about 14 bits.
    capabilities = Capabilities(
        requires={"mla", "packed_rows"},
        latent_sizes=[(128, 128)],
        row_formats=["fp8_indexer", "fp8_indexer_ue8m0", "fp8_indexer_shuffled"],
        page_sizes=lambda size: size % 64 == 0,
        gqa_ratios=[16, 32, 64],
        features={"indexer_logits"},
        precision=Precision(scores="float16"),
        assumes={"dense_strides"},
    )
    stand_ins = ("vLLM's workspace for the logits, by a new tensor",)

    def load(self) -> None:
        self.write = self.find(_INDEXER, "indexer_k_quant_and_cache_triton")
        self.score = self.find(_INDEXER, "rocm_fp8_paged_mqa_logits_triton")

    def unsupported(self, case: Case) -> str | None:
        if case.property == "indexer_logits" and case.row_format and case.row_format.code_tile > 1:
            return "vLLM's Triton logits read only the plain layout"
        return None

    def update_cache(self, batch: Batch) -> None:
        b, fmt = batch, batch.row_format
        assert b.key is not None and fmt is not None
        VLLM.call(
            self.write,
            k=b.key[:, 0],
            kv_cache=b.key_cache[:, :, 0],
            slot_mapping=b.slot_mapping,
            quant_block_size=fmt.group,
            scale_fmt="ue8m0" if fmt.power_of_two else None,
            cache_layout="SHUFFLE" if fmt.code_tile > 1 else "NORMAL",
        )

    def indexer_logits(self, batch: IndexerBatch) -> Tensor:
        """Call the kernel as for a speculative step if all lengths agree, or else as decodes."""
        b, tokens, seqs = batch, batch.num_actual_tokens, len(batch.seq_lens)
        query, table, lengths = b.index_query[:tokens], b.block_table, b.seq_lens
        if tokens != seqs * b.max_query_len:
            seq = listed.sequence_of_each_token(b).long()
            later = b.query_start_loc[seq + 1] - 1 - torch.arange(tokens, device=seq.device)
            table, lengths = table[seq], (lengths[seq] - later).int()
        logits = b.index_weights.new_full((tokens, b.max_seq_len), torch.nan)
        with mock.patch(f"vllm.{_INDEXER}._decode_logits_workspace", lambda *_: logits):
            return VLLM.call(
                self.score,
                q_fp8=query.unflatten(0, (len(lengths), -1)),
                kv_cache_fp8=b.key_cache,
                weights=b.index_weights,
                context_lens=lengths,
                block_tables=table,
                max_model_len=b.max_seq_len,
            )


class VllmCompress(EngineKernels):
    """The target `vllm-compress`: DeepSeek V4's compressor. Its entries are read from its cache."""

    engine = VLLM
    capabilities = Capabilities(
        dtypes={"float32"},
        head_sizes=[512, 1024],
        packed_kv=True,
        features={"compress"},
        precision=Precision(entries="float8_e4m3fn"),
    )

    def load(self) -> None:
        module = "models.deepseek_v4.common.ops.fused_compress_quant_cache"
        self.store = self.find(module, "compress_norm_rope_store_triton")

    def unsupported(self, case: Case) -> str | None:
        if not isinstance(case, CompressCase):
            return None
        shape = case.head_size, case.compress_ratio, case.compress_overlap
        if shape not in ((1024, 4, True), (512, 128, False)):
            return "DeepSeek V4 has entries of 512: ratio 4 with overlap, or 128 without"
        return None

    def compress(self, batch: CompressBatch) -> Tensor:
        b, tokens, fmt = batch, batch.num_actual_tokens, NAMED["fp8_dsv4"]
        seq, index = listed.sequence_of_each_token(b), torch.arange(tokens, device=b.query.device)
        pages, size, _, width = b.key_cache.shape
        # Each token's entry gets a page of its own.
        cache = torch.zeros(tokens, 1, fmt.row_bytes(512), dtype=torch.uint8, device=b.query.device)
        VLLM.call(
            self.store,
            state_cache=b.key_cache[:, :, 0].as_strided(
                (pages, size, 2 * width), b.key_cache[:, :, 0].stride()
            ),
            num_actual=tokens,
            token_to_req_indices=seq,
            positions=(b.seq_lens - b.query_start_loc[1:])[seq.long()] + index,
            slot_mapping=b.slot_mapping,
            block_table=b.block_table,
            block_size=size,
            state_width=width,
            cos_sin_cache=b.cos_sin,
            kv_cache=cache,
            k_cache_metadata=SimpleNamespace(slot_mapping=index),
            pdl_kwargs={},
            head_dim=512,
            rope_head_dim=fmt.tail,
            compress_ratio=b.compress_ratio,
            overlap=b.compress_overlap,
            use_fp4_cache=False,
            rms_norm_weight=b.norm_weight,
            rms_norm_eps=b.norm_eps,
            quant_block=fmt.group,
            token_stride=576,
            scale_dim=8,
        )
        return packed.unpack(cache[:, 0], fmt, 512).dequantized(1.0).float()
