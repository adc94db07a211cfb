"""The target `vllm-encoder`: the kernel to which vLLM's Triton and ROCm backends give encoders."""

from torch import Tensor

from kvgate import Batch, Capabilities, Precision
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.vllm.startup import VLLM


class VllmEncoder(EngineKernels):
    engine = VLLM
    needs_extra = False
    capabilities = Capabilities(
        attn_types={"encoder", "encoder_only"},
        dtypes={"float16", "bfloat16", "float32"},
        head_sizes=lambda size: size >= 32,
        features={"window", "sinks"},
        precision=Precision(operands="tfloat32"),
    )

    def load(self) -> None:
        self.attend = self.find(
            "v1.attention.ops.triton_prefill_attention", "context_attention_fwd"
        )

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b, reach = batch, -1 if batch.window is None else batch.window - 1
        VLLM.call(
            self.attend,
            q=b.query,
            k=b.key,
            v=b.value,
            o=b.output,
            b_start_loc=b.query_start_loc,
            b_seq_len=b.seq_lens,
            max_input_len=b.max_query_len,
            is_causal=False,
            softmax_scale=b.scale,
            sliding_window_q=reach,
            sliding_window_k=reach,
            sinks=b.sinks,
        )
        return b.output
