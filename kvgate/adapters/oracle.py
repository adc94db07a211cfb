"""The target `reference`: the oracle itself, rounded to the output's dtype."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities
from kvgate.core import vocabulary
from kvgate.properties.ops.attention.backend import reference_write
from kvgate.properties.ops.attention.batch import oracle_options
from kvgate.properties.ops.attention.features import DECLARABLE
from kvgate.properties.ops.attention.inputs.given import caches_of, slots_of_each_sequence, table_of
from kvgate.properties.ops.cache_write.operation import RopeBatch
from kvgate.properties.ops.compress.operation import CompressBatch
from kvgate.properties.ops.indexer.operation import IndexerBatch
from kvgate.reference import compress, fp8, merge, rope, selection
from kvgate.reference.attention import Options, paged_attention, unpaged_attention


class Reference(Backend):
    capabilities = Capabilities(
        attn_types=vocabulary.ATTN_TYPES,
        dtypes=vocabulary.DTYPES,
        kv_dtypes=vocabulary.KV_DTYPES,
        other_layouts=vocabulary.LAYOUTS,
        features={*DECLARABLE} - {"cuda_graph", "wide_strides", "plan"},
        latent_sizes=[(576, 512), (512, 512), (128, 128)],
    )

    def update_cache(self, batch: Batch) -> None:
        reference_write(batch, batch.layout or self.capabilities.layout)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        output, lse = attend(batch, self.capabilities.layout)
        scale = 1.0 if batch.output_scale is None else batch.output_scale
        return batch.output.copy_(fp8.quantize(output, batch.output.dtype, scale)), lse.float()

    def fused_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.update_cache(batch)
        return self.forward(batch)

    def rope_and_update_cache(self, batch: RopeBatch) -> None:
        b, rows = batch, slice(batch.num_actual_tokens)
        assert b.key is not None
        for x in (b.query[rows], b.key[rows]):
            x.copy_(rope.rotate(x, b.positions[rows], b.cos_sin, b.rope_style))
        self.update_cache(b)

    def copy_pages(self, batch: Batch, pairs: Tensor) -> None:
        for cache in caches_of(batch, self.capabilities.layout):
            cache.copy_pages(pairs)

    def merge_states(
        self, output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, lse = merge.merge_states(output_a, lse_a, output_b, lse_b)
        return output.to(output_a.dtype), lse.float()

    def merge_ranks(self, outputs: Tensor, lses: Tensor, base_2: bool) -> tuple[Tensor, Tensor]:
        unit = math.log(2) if base_2 else 1.0
        output, lse = merge.merge_ranks(outputs, lses.double() * unit)
        return output.to(outputs.dtype), (lse / unit).float()

    def indexer_logits(self, batch: IndexerBatch) -> Tensor:
        b = batch
        logits = b.index_weights.new_full((b.num_actual_tokens, b.max_seq_len), -torch.inf)
        for rows, key, _ in _sequences(b):
            own = selection.indexer_logits(b.index_query[rows], b.index_weights[rows], key)
            seen = torch.ones_like(own, dtype=torch.bool).tril(len(key) - len(own))
            logits[rows, : len(key)] = own.where(seen, -torch.inf)
        return logits

    def indexer_topk(self, batch: IndexerBatch) -> Tensor:
        return selection.top_k(self.indexer_logits(batch), batch.index_topk)

    def compress(self, batch: CompressBatch) -> Tensor:
        b = batch
        ratio, norm = b.compress_ratio, (b.norm_weight, b.norm_eps, b.cos_sin)
        entries = b.norm_weight.new_zeros(b.num_actual_tokens, len(b.norm_weight))
        for rows, values, scores in _sequences(b):
            context = max(0, len(values) - (rows.stop - rows.start))
            for group in range(context // ratio, len(values) // ratio):
                entry = compress.entry(values, scores, group, ratio, b.compress_overlap, *norm)
                entries[rows.start + (group + 1) * ratio - 1 - context] = entry
        return entries


def _sequences(b: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each sequence's rows of the query, and the keys and values of its one KV head."""
    keys, values = caches_of(b)
    for rows, slots in slots_of_each_sequence(b):
        yield rows, keys.read(slots)[:, 0], values.read(slots)[:, 0]


def attend(batch: Batch, layout: str = "nhd") -> tuple[Tensor, Tensor]:
    """Return a batch's output and LSE, in float64."""
    b, options = batch, Options(**oracle_options(batch))
    query = b.query if b.q_scale is None else fp8.dequantize(b.query, b.q_scale)
    if b.attn_type in vocabulary.UNCACHED:
        assert b.key is not None and b.value is not None
        return unpaged_attention(query, b.key, b.value, b.query_start_loc, options)
    caches = caches_of(b, layout)
    return paged_attention(query, *caches, table_of(b), b.query_start_loc, b.seq_lens, options)
