"""The adapter that docs/tutorial.md writes, for the paged decode kernel of the Conch library.

    pip install conch-triton-kernels==1.3
    kvgate check examples/conch_decode.py:ConchDecode --device cpu --arch sm90

Conch 1.3 has real bugs, so the run fails. The tutorial shows how to record them as known.
"""

from conch.ops.attention.paged_attention import paged_attention
from conch.platforms import current_platform

import kvgate

# Conch reads the bytes of an fp8 cache in the format of the GPU that it finds.
FP8 = "float8_e4m3fnuz" if current_platform.is_amd() else "float8_e4m3fn"


class ConchDecode(kvgate.Backend):
    capabilities = kvgate.Capabilities(
        dtypes={"float16"},
        kv_dtypes={"auto", FP8},
        page_sizes=[16, 32],
        head_sizes=[64, 128],
        gqa_ratios=[1, 4],
        max_query_len=1,
        assumes={"matching_kv_strides", "no_empty_rows"},
        precision=kvgate.Precision(scores="query"),
    )

    def unsupported(self, case):
        if case.fp8 and case.page_size != 32:
            return "our server gives an fp8 cache pages of 32 tokens"
        return None

    def forward(self, batch):
        rows = batch.num_actual_tokens
        paged_attention(
            batch.query[:rows],
            batch.key_cache,
            batch.value_cache,
            batch.block_table,
            batch.seq_lens,
            output=batch.output[:rows],
            scale=batch.scale,
            kv_cache_dtype="fp8" if batch.key_cache.element_size() == 1 else "auto",
            k_scale=batch.k_scale,
            v_scale=batch.v_scale,
        )
        return batch.output
