"""Make the server's arguments, with one of the flags that must not change an answer."""

from functools import cache
from typing import Any

from sglang.srt.arg_groups.choices import DETERMINISTIC_ATTENTION_BACKEND_CHOICES
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.runtime_context import get_context

from kvgate.engines.sglang.triton_paths import SERVER_ARGS

DETERMINISTIC = "--enable-deterministic-inference"
ONE_POOL = "--disable-hybrid-swa-memory"
_TRITON_SPLITS = "--triton-attention-num-kv-splits 3"

_FIELDS: dict[str | None, dict[str, Any]] = {
    None: {},
    DETERMINISTIC: {"enable_deterministic_inference": True},
    ONE_POOL: {"disable_hybrid_swa_memory": True},
    _TRITON_SPLITS: {"triton_attention_num_kv_splits": 3},
}


def variants(backend_name: str | None) -> list[str]:
    """Return the flags that SGLang accepts together with the backend of this name."""
    flags = [ONE_POOL]
    if backend_name in DETERMINISTIC_ATTENTION_BACKEND_CHOICES:
        flags.append(DETERMINISTIC)
    if backend_name == "triton":
        flags.append(_TRITON_SPLITS)
    return flags


@cache
def server_args(backend_name: str | None, variant: str | None, page_size: int) -> Any:
    """Return the arguments. With chunked prefill or graphs, SGLang makes every layer causal."""
    eager = PhaseConfig(backend=Backend.DISABLED)
    with get_context().override_server_args(
        attention_backend=backend_name,
        page_size=page_size,
        chunked_prefill_size=-1,
        cuda_graph_config=CudaGraphConfig(decode=eager, prefill=eager),
        **_FIELDS[variant],
        **SERVER_ARGS.get(backend_name, {}),
    ) as arguments:
        return arguments
