"""The target `reference`: the oracle itself, rounded to the query's dtype."""

from torch import Tensor

from kvgate import Backend, Batch, Capabilities
from kvgate.core import vocabulary
from kvgate.core.backend import reference_write
from kvgate.reference.attention import Options, paged_attention, unpaged_attention
from kvgate.reference.cache import Cache


class Reference(Backend):
    capabilities = Capabilities(
        attn_types=vocabulary.ATTN_TYPES,
        dtypes=vocabulary.DTYPES,
        kv_dtypes=vocabulary.KV_DTYPES,
        features={"window", "softcap", "alibi", "sinks", "non_causal", "lse"},
    )

    def update_cache(self, batch: Batch) -> None:
        reference_write(batch, self.capabilities.layout)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        output, lse = attend(batch, self.capabilities.layout)
        return batch.output.copy_(output), lse.float()


def attend(batch: Batch, layout: str = "nhd") -> tuple[Tensor, Tensor]:
    """A batch's output and LSE, in float64."""
    b = batch
    options = Options(b.scale, b.causal, b.window, b.softcap, b.alibi_slopes, b.sinks)
    if b.attn_type in vocabulary.UNCACHED:
        assert b.key is not None and b.value is not None
        return unpaged_attention(b.query, b.key, b.value, b.query_start_loc, options)
    keys = Cache.of(b.key_cache, "key", b.k_scale, layout)
    values = Cache.of(b.value_cache, "value", b.v_scale, layout)
    return paged_attention(
        b.query, keys, values, b.block_table, b.query_start_loc, b.seq_lens, options
    )
