"""On a machine without a GPU, answer a target's questions as a named GPU would."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from kvgate.core.errors import is_users
from kvgate.core.gpus import GPUS

ASKED: ContextVar[str | None] = ContextVar("arch", default=None)  # the value of --arch

_MEMORY = 80 << 30
_HIP_VERSION = "7.0.0"
_CUDA_VERSION = "13.0"

_for_launchers = ExitStack()  # undoes `pose_for_launchers`
_answered: set[str] = set()  # the GPUs that a target has been told about


def arch(default: str = "sm90") -> str:
    return _note_told(ASKED.get() or default)


def was_told(name: str) -> bool:
    """Return whether any code in this process has been told that it has the named GPU."""
    return name in _answered


def note(name: str) -> str:
    """Return the caveat for a result whose target has asked about its GPU."""
    return f"the target was told that it has the GPU {name}, and ran on a CPU"


def capability(name: str) -> tuple[int, int]:
    """Return the compute capability as torch reports it: (9, 0) for sm90, (9, 4) for gfx942."""
    version = GPUS[name].arch
    return divmod(version if isinstance(version, int) else int(version[3:-1]), 10)


def pose_as(name: str) -> None:
    """Make torch describe this GPU to the whole process, while `is_available` stays false.

    An engine needs this: its platform is a stand-in, and it must not look for a driver.
    """
    import torch

    _for_launchers.close()
    ASKED.set(name)
    for question, answer in _description(name).items():
        setattr(torch.cuda, question, _answering(name, answer))


def pose_for_launchers(name: str) -> None:
    """Tell a user's own code that it has this GPU, whether it asks torch or Triton.

    The tensors stay on the CPU, so torch, Triton and kvgate themselves still get true answers.
    """
    import torch

    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    answers = _description(name) | {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "current_stream": stream,
        "is_current_stream_capturing": False,
        "device": nullcontext(),
        "set_device": None,
        "synchronize": None,
    }

    class Version(ModuleType):
        @property
        def hip(self) -> str | None:
            if not is_users(sys._getframe(1)):
                return vars(self)["hip"]
            return _HIP_VERSION if GPUS[_note_told(name)].backend == "hip" else None

        @property
        def cuda(self) -> str | None:
            if not is_users(sys._getframe(1)):
                return vars(self)["cuda"]
            return _CUDA_VERSION if GPUS[_note_told(name)].backend == "cuda" else None

    for question, answer in answers.items():
        posed = _for_users(_answering(name, answer), getattr(torch.cuda, question))
        _for_launchers.enter_context(mock.patch.object(torch.cuda, question, posed))
    torch.version.__class__ = Version
    _for_launchers.callback(setattr, torch.version, "__class__", ModuleType)
    if importlib.util.find_spec("triton"):
        from triton.runtime import driver

        if driver._active is None:  # otherwise `kvgate compile` has put its own there
            _for_launchers.enter_context(mock.patch.object(driver, "_active", triton_driver(name)))


def triton_driver(name: str) -> SimpleNamespace:
    """Return a driver for Triton that describes this GPU, and can launch nothing."""
    import torch
    from triton.backends.compiler import GPUTarget

    gpu = GPUS[name]
    sizes = {"multiprocessor_count": gpu.sms, "max_shared_mem": gpu.shared_memory}
    return SimpleNamespace(
        get_current_device=_answering(name, 0),
        get_current_stream=_answering(name, 0),
        get_current_target=_answering(name, GPUTarget(gpu.backend, gpu.arch, gpu.warp)),
        get_active_torch_device=lambda: torch.device("cpu"),
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=_answering(name, sizes)),
    )


def _description(name: str) -> dict[str, Any]:
    """Return the answers of the functions in torch.cuda that describe a device."""
    gpu, (major, minor) = GPUS[name], capability(name)
    properties = SimpleNamespace(
        name=gpu.product,
        major=major,
        minor=minor,
        gcnArchName=name,
        warp_size=gpu.warp,
        total_memory=_MEMORY,
        multi_processor_count=gpu.sms,
        shared_memory_per_block_optin=gpu.shared_memory,
    )
    return {
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
    }


def _note_told(name: str) -> str:
    _answered.add(name)
    return name


def _answering(name: str, answer: Any) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        _note_told(name)
        return answer

    return ask


def _for_users(posed: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        function = posed if is_users(sys._getframe(1)) else real
        return function(*args, **kwargs)

    return ask
