"""kvgate's kernels, declaring only what the Hopper kernels take, so that most cases run one.

Gate them on that GPU: `kvgate check tests/kernels/hopper_only.py:Dense`, and likewise `Sparse`.
"""

from dataclasses import replace

from kvgate.adapters.own_sparse import TritonSparse
from kvgate.adapters.own_triton import Triton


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
        """The hint picks the tiles: in bf16 three groups of warps where they fit, and else two."""
        hint = 1024 if str(batch.output.dtype) == "torch.bfloat16" else 100
        return super().forward(replace(batch, max_query_len=hint))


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
