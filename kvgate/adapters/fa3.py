"""The target `fa3`: the FlashAttention 3 library in vLLM's wheel. It needs a Hopper GPU."""

from typing import Any

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case
from kvgate.core import vocabulary
from kvgate.core.errors import CannotRun
from kvgate.engines.vllm.startup import VLLM


def hopper_library(project: str, source: str | None, path: str) -> Any:
    """Load a compiled library from vLLM's wheel without starting vLLM, and return its operators."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        raise CannotRun(f"{project} needs a Hopper GPU")
    library = VLLM.locate(source) / f"{path}.abi3.so"
    if not library.exists():
        raise CannotRun(f"{library} is missing: use an unpacked wheel, not a bare checkout")
    torch.ops.load_library(str(library))
    return getattr(torch.ops, path.rpartition("/")[2])


class FlashAttention3(Backend):
    # With an fp8 cache the kernel needs fp8 queries too. It loads whole tiles of V and multiplies
    # the surplus by zero, so unused slots must be finite.
    capabilities = Capabilities(
        attn_types=vocabulary.ATTN_TYPES,
        head_sizes=lambda size: size % 8 == 0 and size <= 256,
        features={"window", "softcap", "sinks", "non_causal", "lse", "context_parallel"},
        assumes={"finite_unused_slots"},
    )

    def __init__(self, source: str | None = None) -> None:
        self.ops = hopper_library("FlashAttention 3", source, "vllm_flash_attn/_vllm_fa3_C")

    def unsupported(self, case: Case) -> str | None:
        if case.sinks and case.heads > 64:
            return "FlashAttention 3 takes sinks for at most 64 heads"
        if case.cp_interleave > 1:
            return "FlashAttention 3 deals keys to ranks one at a time"
        return None

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        return batch.output, self.call("fwd", self.arguments(batch))[1].T

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call an operator by name. Its schema has no defaults, so pass None for the rest."""
        operator = getattr(self.ops, name).default
        names = [argument.name for argument in operator._schema.arguments]
        if missing := sorted(arguments.keys() - set(names)):
            raise CannotRun(f"{name} takes no {', '.join(missing)}; {VLLM.written_for}")
        return operator(*(arguments.get(name) for name in names))

    def arguments(self, batch: Batch) -> dict[str, Any]:
        b, reach = batch, -1 if batch.window is None else batch.window - 1
        keys: dict[str, Any] = {"k": b.key, "v": b.value, "cu_seqlens_k": b.query_start_loc}
        if b.attn_type not in vocabulary.UNCACHED:
            keys = {"k": b.key_cache, "v": b.value_cache}
            keys |= {"page_table": b.block_table, "seqused_k": b.seq_lens}
        return keys | {
            "q": b.query[: b.num_actual_tokens],
            "out": b.output[: b.num_actual_tokens],
            "cu_seqlens_q": b.query_start_loc,
            "max_seqlen_q": b.max_query_len,
            "max_seqlen_k": b.max_seq_len,
            "softmax_scale": b.scale,
            "is_causal": b.causal,
            "window_size_left": reach,
            "window_size_right": 0 if b.causal and b.window else reach,
            "softcap": b.softcap or 0.0,
            "s_aux": None if b.sinks is None else b.sinks.bfloat16(),
            "is_rotary_interleaved": True,
            "num_splits": 0,
            "sm_margin": 0,
            "cp_world_size": b.cp_ranks,
            "cp_rank": b.cp_rank,
            "cp_tot_seqused_k": b.global_seq_lens,
        }
