"""kvgate's kernels, declaring only what the Hopper kernels take, so that most cases run one.

Gate them on that GPU: `kvgate check tests/kernels/hopper_only.py:Dense`, and likewise the others.
"""

from dataclasses import replace
from unittest.mock import patch

from kvgate.adapters.own_sparse import TritonSparse
from kvgate.adapters.own_triton import Triton
from kvgate.kernels import decoded_copy


class Dense(Triton):
    capabilities = replace(
        Triton.capabilities,
        dtypes={"float16", "bfloat16"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        head_sizes=range(48, 257, 16),
        other_layouts={"hnd"},
        features={
            *("window", "softcap", "alibi", "sinks", "non_causal", "lse", "chunked_local"),
            *("chunk_lookback", "per_head_scales", "fp8_query", "uneven_heads", "mla"),
            *("cuda_graph", "wide_strides"),
        },
        uneven_sizes=[(192, 128), (128, 64)],
        latent_sizes=[(576, 512)],
        bitwise={"repeat", "placement"},
    )

    def forward(self, batch):
        """Pick the hint so that bf16 gets three groups of warps where they fit, and fp16 two."""
        hint = 1024 if str(batch.output.dtype) == "torch.bfloat16" else 100
        return super().forward(replace(batch, max_query_len=hint))


class Latent(Triton):
    capabilities = replace(Dense.capabilities, attn_types={"decoder"}, requires={"mla"})

    def forward(self, batch):
        """With this hint, up to 16 heads over an fp8 cache get the narrow kernel."""
        return super().forward(replace(batch, max_query_len=1))


class Narrow(Triton):
    capabilities = replace(
        Dense.capabilities,
        attn_types={"decoder", "encoder_decoder"},
        kv_dtypes={"float8_e4m3fn"},
        head_sizes=[128],
        features=Dense.capabilities.features - {"mla", "uneven_heads"},
    )

    def forward(self, batch):
        """With this hint, up to 16 query heads on a KV head get the narrow kernel."""
        return super().forward(replace(batch, max_query_len=1))


class Copied(Triton):
    """Every step gets the decoded copy, which otherwise only a long prefill does."""

    capabilities = replace(
        Dense.capabilities,
        attn_types={"decoder", "encoder_decoder"},
        kv_dtypes={"float8_e4m3fn"},
        features=Dense.capabilities.features
        - {"window", "chunked_local", "chunk_lookback", "fp8_query", "mla"},
    )

    def forward(self, batch):
        with patch.multiple(decoded_copy, LEAST_ROWS=0, MOST_BYTES=10_000):
            return super().forward(replace(batch, max_query_len=100))


class Sparse(TritonSparse):
    capabilities = replace(
        TritonSparse.capabilities,
        other_layouts=(),
        requires={"mla", "token_sparse"},
        features={"packed_rows", "sinks", "softcap", "non_causal", "lse", "cuda_graph"},
        latent_sizes=[(576, 512)],
        row_formats=["fp8_ds_mla", "fp8_ds_mla_ue8m0"],
        variants=(),
    )

    def forward(self, batch):
        return super().forward(replace(batch, variant="slots"))
