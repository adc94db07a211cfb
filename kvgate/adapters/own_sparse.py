"""The targets `triton-sparse` and `triton-indexer`: kvgate's own kernels for sparse models."""

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case
from kvgate.kernels.cache_write import write_cache
from kvgate.kernels.page_copy import copy_pages
from kvgate.kernels.sparse import indexer, packing
from kvgate.kernels.sparse.attention import Share, sparse_attention
from kvgate.kernels.sparse.compress import compress
from kvgate.kernels.sparse.ranks import merge_ranks
from kvgate.kernels.sparse.write import write_packed
from kvgate.properties.ops.compress.operation import CompressBatch
from kvgate.properties.ops.indexer.operation import IndexerBatch


class _Writes(Backend):
    def unsupported(self, case: Case) -> str | None:
        return packing.unsupported(case.row_format, case.head_size) if case.row_format else None

    def update_cache(self, batch: Batch) -> None:
        b, layout = batch, batch.layout or "nhd"
        assert b.key is not None and b.value is not None
        if b.row_format is None:
            value, cache = (None, None) if b.latent else (b.value, b.value_cache)
            tensors = b.key, value, b.key_cache, cache, b.slot_mapping, b.k_scale, b.v_scale
            return write_cache(*tensors, layout=layout)
        write_packed(b.key, b.key_cache, b.slot_mapping, b.row_format, b.k_scale, layout=layout)
        if not b.latent:
            given = b.value, b.value_cache, b.slot_mapping, b.row_format, b.v_scale
            write_packed(*given, layout=layout, is_value=True)


class TritonSparse(_Writes):
    capabilities = Capabilities(
        kv_dtypes={"auto", "float8_e4m3fn"},
        other_layouts={"hnd"},
        features={
            *("token_sparse", "block_sparse", "context_parallel", "packed_rows", "mla"),
            *("sinks", "softcap", "non_causal", "lse", "cuda_graph", "merge_ranks", "page_copy"),
        },
        latent_sizes=[(576, 512), (512, 512), (80, 64)],
        variants={"slots"},  # lists of single keys are then given as slots, with no table
        bitwise={"repeat", "placement", "page_size"},
    )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        b, rows = batch, slice(batch.num_actual_tokens)
        # The LSE is poisoned, so that a row left unwritten cannot pass by luck.
        lse = b.query.new_full(b.query[rows].shape[:2], torch.nan, dtype=torch.float32)
        lengths = b.seq_lens if b.global_seq_lens is None else b.global_seq_lens
        slots = b.variant == "slots" and b.topk_slots is not None
        sparse_attention(
            *(b.query[rows], b.key_cache, None if b.latent else b.value_cache),
            *(
                (b.topk_slots,)
                if slots
                else (b.topk_indices, b.block_table, b.query_start_loc, lengths)
            ),
            output=b.output[rows],
            lse=lse,
            block=b.topk_block,
            share=None if slots else Share(b.cp_ranks, b.cp_rank, b.cp_interleave),
            row_format=b.row_format,
            layout=b.layout or "nhd",
            scale=b.scale,
            causal=b.causal,
            softcap=b.softcap,
            sinks=b.sinks,
            k_scale=b.k_scale,
            v_scale=b.v_scale,
        )
        return b.output, lse

    def merge_ranks(self, outputs: Tensor, lses: Tensor, base_2: bool) -> tuple[Tensor, Tensor]:
        return merge_ranks(outputs, lses, base_2)

    def copy_pages(self, batch: Batch, pairs: Tensor) -> None:
        copy_pages(pairs, batch.key_cache, *(() if batch.latent else (batch.value_cache,)))


class TritonIndexer(_Writes):
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        head_sizes=lambda size: size % 8 == 0,
        features={"mla", "indexer_logits", "indexer_topk", "compress"},
        latent_sizes=[(128, 128)],
        row_formats=["fp8_indexer", "fp8_indexer_ue8m0", "fp8_indexer_shuffled"],
    )

    def indexer_logits(self, batch: IndexerBatch) -> Tensor:
        b = batch
        return indexer.indexer_logits(
            *(b.index_query, b.index_weights, b.key_cache, b.block_table),
            query_start_loc=b.query_start_loc,
            seq_lens=b.seq_lens,
            max_seq_len=b.max_seq_len,
            row_format=b.row_format,
            k_scale=b.k_scale,
        )

    def indexer_topk(self, batch: IndexerBatch) -> Tensor:
        b = batch
        return indexer.top_k(self.indexer_logits(b), b.query_start_loc, b.seq_lens, b.index_topk)

    def compress(self, batch: CompressBatch) -> Tensor:
        b = batch
        return compress(
            *(b.key_cache, b.value_cache, b.block_table, b.query_start_loc, b.seq_lens),
            *(len(b.query), b.norm_weight, b.cos_sin),
            ratio=b.compress_ratio,
            overlap=b.compress_overlap,
            eps=b.norm_eps,
        )
