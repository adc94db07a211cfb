"""The target `vllm-rocm`: the Triton path of vLLM's ROCM_ATTN backend, and its cache write."""

from unittest import mock

from torch import Tensor

from kvgate import Batch, Capabilities, Case, Precision
from kvgate.adapters.vllm_triton import WritingWithTriton, cache_format
from kvgate.engines.vllm.startup import VLLM


class VllmRocm(WritingWithTriton):
    # These follow RocmAttentionBackend. It declines sinks, views every fp8 cache as e4m3, and gives
    # encoders to another kernel. Its caches are views of one buffer, dense within a page.
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=lambda size: size % 16 == 0,
        head_sizes=[32, 64, 80, 96, 128, 160, 192, 224, 256],
        layout="rocm",
        features={"window", "alibi", "non_causal"},
        precision=Precision(operands="tfloat32"),
        assumes={"padded_block_table", "dense_heads", "matching_kv_strides"},
        reads_new_kv=True,
    )

    def load(self) -> None:
        super().load()
        name = "chunked_prefill_paged_decode"
        self.attend = self.find(f"v1.attention.ops.{name}", name)

    def unsupported(self, case: Case) -> str | None:
        if case.alibi and not case.causal:
            return "vLLM's prefill kernel refuses ALiBi unless it is causal"
        if any(queries > 1 and not keys for queries, keys in case.seqs):
            return "vLLM's prefill kernel takes a key from `key` for every query"
        return None

    # The compiled decode kernel is never chosen, so that the Triton one is tested.
    @mock.patch("vllm.platforms.rocm.use_rocm_custom_paged_attention", lambda *_: False)
    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        rows = "query", "key", "value", "output"
        same = ["key_cache", "value_cache", "block_table", "query_start_loc", "seq_lens", "causal"]
        same += ["max_seq_len", "max_query_len", "k_scale", "v_scale", "alibi_slopes"]
        VLLM.call(
            self.attend,
            **{name: getattr(batch, name)[: batch.num_actual_tokens] for name in rows},
            **{name: getattr(batch, name) for name in same},
            kv_cache_dtype=cache_format(batch),
            sliding_window=batch.window or 0,
            sm_scale=batch.scale,
        )
        return batch.output
