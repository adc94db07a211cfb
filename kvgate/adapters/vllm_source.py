"""Import vLLM's kernel files unedited, with no build and without its package initialisers."""

import ast
import enum
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kvgate.core.errors import CannotRun

KNOWN = "this adapter was written for vLLM 0.35"


def locate(source: str | None) -> Path:
    """The folder `vllm` itself: in a checkout, an unpacked wheel or an installation."""
    if source is not None:
        if not (Path(source) / "vllm" / "v1").is_dir():
            raise CannotRun(f"--source {source}: expected the folder that holds vllm/")
        return Path(source).absolute() / "vllm"
    if "vllm" in sys.modules:
        return Path(sys.modules["vllm"].__path__[0])
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise CannotRun("vLLM is not installed: give --source DIR, the folder that holds vllm/")
    return Path(spec.submodule_search_locations[0])


def function(source: str | None, module: str, name: str, parameters: Iterable[str] = ()) -> Any:
    """A function of `vllm.v1.attention.ops`. One that has moved is not a kernel's failure."""
    root = locate(source)
    if getattr(sys.modules.get("vllm"), "_stands_in_for", None) != root:
        _stand_in(root)
    try:
        found = getattr(importlib.import_module(f"vllm.v1.attention.ops.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise CannotRun(f"cannot load {name} from {module}.py: {error}; {KNOWN}") from None
    if missing := sorted(set(parameters) - set(inspect.signature(found).parameters)):
        raise CannotRun(f"{name} takes no {', '.join(missing)}; {KNOWN}")
    return found


def definitions(path: Path, *names: str) -> dict[str, Any]:
    """Some top-level definitions of a file whose imports would pull in the whole of vLLM."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    scope: dict[str, Any] = {**vars(enum), "torch": torch, "__name__": __name__}
    exec(compile(tree, str(path), "exec"), scope)
    return {name: scope[name] for name in names if name in scope}


def capability() -> tuple[int, int]:
    """The interpreter takes the code paths of an H100."""
    import triton

    return (9, 0) if triton.knobs.runtime.interpret else torch.cuda.get_device_capability()


class _Platform:
    """An NVIDIA GPU."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("is_"):
            return lambda *_: name in ("is_cuda", "is_cuda_alike")
        raise CannotRun(f"vLLM asks its platform for {name}; {KNOWN}")

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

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


def _stand_in(root: Path) -> None:
    import triton

    def unset(name: str) -> bool:
        if not name.startswith("VLLM_"):
            raise AttributeError(name)
        return False

    quantized = {"is_quantized_kv_cache": lambda name: name.startswith("fp8")}
    modes = definitions(root / "v1/kv_cache_interface.py", "KVQuantMode")
    modules: dict[str, dict[str, Any]] = {
        "": {"__path__": [str(root)], "_stands_in_for": root},
        ".v1.attention.ops": {"__path__": [str(root / "v1/attention/ops")]},
        ".envs": {"__getattr__": unset},
        ".logger": {"init_logger": lambda name: _Silent()},
        ".platforms": {"current_platform": _Platform()},
        ".triton_utils": {"triton": triton, "tl": triton.language, "HAS_TRITON": True}
        | dict.fromkeys(
            ("use_tensor_descriptor", "tensor_descriptor_compatible"), lambda *_: False
        ),
        ".model_executor.warmup.jit_warmup": {"WarmupChoices": object},
        ".model_executor.warmup.jit_warmup_triton_helper": {
            "DispatchSpec": object,
            "TritonWarmupTensor": object,
            "triton_kernel_dispatcher_with_warmup": _dispatcher,
        },
        ".v1.kv_cache_interface": modes | quantized,
        ".utils.torch_utils": quantized,
        ".model_executor.layers.quantization.utils.quant_utils": {
            "FP8_DTYPE": torch.float8_e4m3fn,
            "get_fp8_min_max": lambda: (-448.0, 448.0),
        },
    }
    for name in [name for name in sys.modules if name.split(".")[0] == "vllm"]:
        del sys.modules[name]
    for name, contents in modules.items():
        _module(f"vllm{name}").__dict__.update(contents)


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]
