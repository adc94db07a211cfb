"""The target `aiter`: the Triton unified attention of AMD's AITER."""

import dataclasses

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case, Precision
from kvgate.adapters.vllm_triton import unified_arguments
from kvgate.core.errors import CannotRun
from kvgate.engines.aiter import AITER, unified_attention
from kvgate.engines.peer import interpreted
from kvgate.engines.steps import error_of, trial_batch


class Aiter(Backend):
    # AITER states no sizes, so these are what vLLM's ROCM_AITER_UNIFIED_ATTN backend gives it.
    # Where a tile is a page, the kernel loads whole pages and multiplies the surplus by zero.
    capabilities = Capabilities(
        kv_dtypes={"auto", "float8_e4m3fn"},
        page_sizes=lambda size: size % 16 == 0,
        head_sizes=lambda size: size >= 32,
        features={"window", "softcap", "alibi", "sinks", "fp8_query"},
        precision=Precision(fp8_query_weights="float8_e4m3fn"),
        assumes={"padded_block_table", "finite_unused_slots", "no_empty_rows"},
    )

    def __init__(self, source: str | None = None) -> None:
        if not interpreted() and torch.version.hip is None:
            raise CannotRun("AITER's launch options need an AMD GPU: use --device cpu")
        self.attend = unified_attention(source)
        if self._refuses_an_fp8_query():
            features = {*self.capabilities.features} - {"fp8_query"}
            self.capabilities = dataclasses.replace(self.capabilities, features=features)

    def _refuses_an_fp8_query(self) -> bool:
        """Try a small step. AITER 0.1.7 asserts that the query has no scale."""
        case = Case(dtype="bfloat16", kv_dtype="float8_e4m3fn", fp8_query=True, seqs=[(1, 1)])
        batch = trial_batch(case, self.capabilities, "cpu" if interpreted() else "cuda")
        return isinstance(error_of(self.forward, batch), AssertionError)

    def unsupported(self, case: Case) -> str | None:
        if case.alibi and case.sinks:
            return "AITER's ALiBi is a signed offset, defined only for rows without a sink"
        return None

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        fp8 = batch.key_cache.element_size() == 1
        AITER.call(
            self.attend,
            **unified_arguments(batch),
            causal=True,
            window_size=(-1, -1) if batch.window is None else (batch.window - 1, 0),
            k_descale=batch.k_scale if fp8 else None,
            v_descale=batch.v_scale if fp8 else None,
        )
        return batch.output
