"""The target `vllm-ranks`: the correction that each rank makes before vLLM sums their outputs."""

import torch
from torch import Tensor

from kvgate import Capabilities, Case
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.merge.case import MergeCase


class VllmRanks(EngineKernels):
    engine = VLLM
    capabilities = Capabilities(
        head_sizes=[16, 32, 64, 128, 256, 512], features={"merge_ranks", "lse"}
    )
    stand_ins = ("the collectives between ranks, by a sum in one process",)

    def load(self) -> None:
        self.correct = self.find("v1.attention.ops.dcp", "correct_attn_out")

    def unsupported(self, case: Case) -> str | None:
        ranks = case.merged_ranks if isinstance(case, MergeCase) else 1
        return "the number of ranks must be a power of two" if ranks & (ranks - 1) else None

    def merge_ranks(self, outputs: Tensor, lses: Tensor, base_2: bool) -> tuple[Tensor, Tensor]:
        corrected = [
            VLLM.call(
                self.correct,
                out=output.clone(),
                lses=lses,
                cp_rank=rank,
                ctx=None,
                is_lse_base_on_e=not base_2,
            )
            for rank, output in enumerate(outputs)
        ]
        return torch.stack([output for output, _ in corrected]).sum(0), corrected[-1][1]
