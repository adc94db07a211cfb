"""The target `vllm-merge`: vLLM's Triton merge of two attention states."""

from torch import Tensor

from kvgate import Capabilities
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.vllm.startup import VLLM


class VllmMerge(EngineKernels):
    engine = VLLM
    needs_extra = False
    # The kernel takes one head stride for both sides, and derives the token stride from it.
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        features={"merge_states", "lse"},
        assumes={"finite_unused_slots", "dense_strides"},
    )

    def load(self) -> None:
        self.merge = self.find("v1.attention.ops.triton_merge_attn_states", "merge_attn_states")

    def merge_states(
        self, output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, lse = output_a.new_empty(output_a.shape), lse_a.new_empty(lse_a.shape)
        VLLM.call(
            self.merge,
            output=output,
            output_lse=lse.T,
            prefix_output=output_a,
            prefix_lse=lse_a.T,
            suffix_output=output_b,
            suffix_lse=lse_b.T,
        )
        return output, lse
