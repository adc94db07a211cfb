"""What vLLM's kernel files import, for a vLLM that was never built."""

import ast
import enum
import inspect
import math
from pathlib import Path
from typing import Any

import torch

from kvgate.adapters.peer import Peer, StandIns, capability, interpreted
from kvgate.core.errors import CannotRun

_H100_SHARED_MEMORY = 232_448


def _definitions(path: Path, *names: str) -> dict[str, Any]:
    """Some top-level definitions of a file whose imports would pull in the whole of vLLM."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    scope: dict[str, Any] = {**vars(enum), "torch": torch, "__name__": __name__}
    exec(compile(tree, str(path), "exec"), scope)
    return {name: scope[name] for name in names if name in scope}


class _Platform:
    """An NVIDIA GPU."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("is_"):
            return lambda *_: name in ("is_cuda", "is_cuda_alike")
        raise CannotRun(f"vLLM asks its platform for {name}; {VLLM.known}")

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def get_device_capability(self) -> tuple[int, int]:
        return capability()

    def has_device_capability(self, wanted: int) -> bool:
        return capability() >= divmod(wanted, 10)

    def is_device_capability_family(self, wanted: int) -> bool:
        return capability()[0] == wanted // 10


class _Silent:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def _dispatcher(*, kernel: Any = None, **_: Any) -> Any:
    """vLLM's decorator of functions that give a kernel's grid and arguments, less its warm-up."""

    def decorate(dispatch: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> None:
            grid, arguments = dispatch(*args, **kwargs)
            given = inspect.signature(dispatch).bind(*args, **kwargs).arguments
            kernel[grid](**{n: x for n, x in given.items() if n in kernel.arg_names} | arguments)

        return dispatch if kernel is None else launch

    return decorate


def _stand_ins(root: Path) -> StandIns:
    import triton

    def unset(name: str) -> bool:
        if not name.startswith("VLLM_"):
            raise AttributeError(name)
        return False

    def shared_memory() -> int:
        if interpreted():
            return _H100_SHARED_MEMORY
        properties = triton.runtime.driver.active.utils.get_device_properties
        return int(properties(torch.cuda.current_device())["max_shared_mem"])

    quantized = {"is_quantized_kv_cache": lambda name: name.startswith("fp8")}
    modes = _definitions(root / "v1/kv_cache_interface.py", "KVQuantMode")
    return {
        "v1.attention.ops": {},
        "_custom_ops": {},
        "platforms.rocm": dict.fromkeys(
            ("on_rdna", "use_rocm_custom_paged_attention"), lambda *_: False
        ),
        "utils.math_utils": {"RCP_LN2": 1 / math.log(2)},
        "utils.mem_utils": {"get_max_shared_memory_bytes": shared_memory},
        "envs": {"__getattr__": unset},
        "logger": {"init_logger": lambda name: _Silent()},
        "platforms": {"current_platform": _Platform()},
        "triton_utils": {"triton": triton, "tl": triton.language, "HAS_TRITON": True}
        | dict.fromkeys(
            ("use_tensor_descriptor", "tensor_descriptor_compatible"), lambda *_: False
        ),
        "model_executor.warmup.jit_warmup": {"WarmupChoices": object},
        "model_executor.warmup.jit_warmup_triton_helper": {
            "DispatchSpec": object,
            "TritonWarmupTensor": object,
            "triton_kernel_dispatcher_with_warmup": _dispatcher,
        },
        "v1.kv_cache_interface": modes | quantized,
        "utils.torch_utils": quantized,
        "model_executor.layers.quantization.utils.quant_utils": {
            "FP8_DTYPE": torch.float8_e4m3fn,
            "get_fp8_min_max": lambda: (-448.0, 448.0),
        },
    }


VLLM = Peer("vllm", "vLLM 0.34 and 0.35", _stand_ins)


def function(source: str | None, module: str, name: str) -> Any:
    return VLLM.find(source, f"v1.attention.ops.{module}", name)
