"""What vLLM's kernel files import, for a vLLM that was never built."""

import ast
import enum
import inspect
import math
from pathlib import Path
from typing import Any

import torch

from kvgate.adapters.peer import Peer, StandIns, capability, interpreted
from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.core.gpus import GPUS


def _definitions(path: Path, *names: str) -> dict[str, Any]:
    """Some top-level definitions of a file whose imports would pull in the whole of vLLM."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    scope: dict[str, Any] = {**vars(enum), "torch": torch, "__name__": __name__}
    exec(compile(tree, str(path), "exec"), scope)
    return {name: scope[name] for name in names if name in scope}


def _amd_arch() -> str:
    """The name of the AMD GPU that vLLM runs on or is told it does. Empty for an NVIDIA one."""
    if interpreted() or not torch.cuda.is_available():
        return posing.arch() if posing.arch().startswith("gfx") else ""
    if torch.version.hip is None:
        return ""
    return str(torch.cuda.get_device_properties().gcnArchName).partition(":")[0]


def fp8_dtype() -> torch.dtype:
    """vLLM views every fp8 cache as this."""
    return torch.float8_e4m3fnuz if _amd_arch() == "gfx942" else torch.float8_e4m3fn


class _Platform:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("is_"):
            vendor = "is_rocm" if _amd_arch() else "is_cuda"
            return lambda *_: name in (vendor, "is_cuda_alike")
        raise CannotRun(f"vLLM asks its platform for {name}; {VLLM.known}")

    def fp8_dtype(self) -> torch.dtype:
        return fp8_dtype()

    def is_fp8_fnuz(self) -> bool:
        return fp8_dtype() == torch.float8_e4m3fnuz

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


def _rocm_platform(arch: str) -> dict[str, Any]:
    """The compiled decode kernel is never chosen, so that the Triton one is tested."""
    answers = {f"on_{name}": arch == name for name in ("gfx1100", "gfx1151", "gfx1201")}
    answers |= dict.fromkeys(("on_rdna", "on_gfx1x"), arch.startswith("gfx1"))
    answers["use_rocm_custom_paged_attention"] = False
    functions = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
    return functions | {"get_cdna_version": lambda: {"gfx942": 3, "gfx950": 4}.get(arch, 0)}


def _stand_ins(root: Path) -> StandIns:
    import triton

    def unset(name: str) -> bool:
        if not name.startswith("VLLM_"):
            raise AttributeError(name)
        return False

    def shared_memory() -> int:
        if interpreted():
            return GPUS[posing.arch()].shared_memory
        properties = triton.runtime.driver.active.utils.get_device_properties
        return int(properties(torch.cuda.current_device())["max_shared_mem"])

    largest = 448.0 if fp8_dtype() == torch.float8_e4m3fn else 224.0
    quantized = {"is_quantized_kv_cache": lambda name: name.startswith("fp8")}
    modes = _definitions(root / "v1/kv_cache_interface.py", "KVQuantMode")
    return {
        "v1.attention.ops": {},
        "_custom_ops": {},
        "platforms.rocm": _rocm_platform(_amd_arch()),
        "utils.math_utils": {"RCP_LN2": 1 / math.log(2)},
        "utils.mem_utils": {"get_max_shared_memory_bytes": shared_memory},
        "envs": {"__getattr__": unset},
        "logger": {"init_logger": lambda name: _Silent()},
        "platforms": {"current_platform": _Platform()},
        "triton_utils": {"triton": triton, "tl": triton.language, "HAS_TRITON": True}
        | {"LOG2E": 1 / math.log(2), "LOGE2": math.log(2)}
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
            "FP8_DTYPE": fp8_dtype(),
            "get_fp8_min_max": lambda: (-largest, largest),
        },
    }


VLLM = Peer("vllm", "vLLM 0.34 and 0.35 (vllm/NAME takes 0.12 and later)", _stand_ins)


def function(source: str | None, module: str, name: str) -> Any:
    return VLLM.find(source, f"v1.attention.ops.{module}", name)
