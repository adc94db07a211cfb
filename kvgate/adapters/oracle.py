"""The target `reference`: the oracle itself, rounded to the output's dtype."""

from torch import Tensor

from kvgate import Backend, Batch, Capabilities
from kvgate.core import vocabulary
from kvgate.properties.features import DECLARABLE
from kvgate.properties.inputs.given import caches_of, table_of
from kvgate.properties.spec.backend import reference_write
from kvgate.properties.spec.batch import oracle_options
from kvgate.reference import fp8, merge, rope
from kvgate.reference.attention import Options, paged_attention, unpaged_attention


class Reference(Backend):
    capabilities = Capabilities(
        attn_types=vocabulary.ATTN_TYPES,
        dtypes=vocabulary.DTYPES,
        kv_dtypes=vocabulary.KV_DTYPES,
        other_layouts=vocabulary.LAYOUTS,
        features={*DECLARABLE} - {"cuda_graph", "wide_strides", "plan"},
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

    def rope_and_update_cache(self, batch: Batch) -> None:
        b, rows = batch, slice(batch.num_actual_tokens)
        assert b.key is not None and b.positions is not None and b.cos_sin is not None
        for x in (b.query[rows], b.key[rows]):
            x.copy_(rope.rotate(x, b.positions[rows], b.cos_sin, b.rope_style or "neox"))
        self.update_cache(b)

    def copy_pages(self, batch: Batch, pairs: Tensor) -> None:
        for cache in caches_of(batch, self.capabilities.layout):
            cache.copy_pages(pairs)

    def merge_states(
        self, output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, lse = merge.merge_states(output_a, lse_a, output_b, lse_b)
        return output.to(output_a.dtype), lse.float()


def attend(batch: Batch, layout: str = "nhd") -> tuple[Tensor, Tensor]:
    """A batch's output and LSE, in float64."""
    b, options = batch, Options(**oracle_options(batch))
    query = b.query if b.q_scale is None else fp8.dequantize(b.query, b.q_scale)
    if b.attn_type in vocabulary.UNCACHED:
        assert b.key is not None and b.value is not None
        return unpaged_attention(query, b.key, b.value, b.query_start_loc, options)
    caches = caches_of(b, layout)
    return paged_attention(query, *caches, table_of(b), b.query_start_loc, b.seq_lens, options)
