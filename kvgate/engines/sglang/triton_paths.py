"""Set up the backends that have kernels in Triton, but take compiled ones unless told otherwise."""

import os
from typing import Any

from kvgate.engines import aiter
from kvgate.engines.sglang.startup import SGLANG

# SGLang would choose these from the model's name, which kvgate's runner does not have.
SERVER_ARGS: dict[str | None, dict[str, Any]] = {
    "dsa": {"dsa_prefill_backend": "triton", "dsa_decode_backend": "triton"}
}


def choose(backend_name: str | None) -> list[str]:
    """Make the backend take its Triton kernels, and return the stand-ins that the result lists."""
    if backend_name == "dsa":
        os.environ["SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD"] = "0"
        os.environ["SGLANG_OPT_USE_TOPK_V2"] = "0"  # The indexer does not run, and needs no plan.
        return ["DSA's default kernels and its dense prefill, by its `triton` kernels"]
    if backend_name == "qsa" and SGLANG.posed:
        SGLANG.module("srt.layers.attention.qwen_sparse_attn_backend").is_hip = lambda: True
        return ["QSA's decode in FlashAttention, by the Triton decode that it has for AMD GPUs"]
    if backend_name == "aiter" and SGLANG.posed:
        aiter.start_for_an_engine(SGLANG.root.parent)
        os.environ["SGLANG_USE_AITER_UNIFIED_ATTN"] = "1"
        return [
            "AITER's compiled kernels, by its Triton one, as SGLANG_USE_AITER_UNIFIED_ATTN=1 asks",
            "the AMD GPU, of which only AITER is told",
        ]
    return []
