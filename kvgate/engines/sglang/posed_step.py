"""Answer what a backend asks about its GPU during a step, when that GPU is only posed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime import driver

from kvgate.core import posing
from kvgate.core.errors import is_users


@contextmanager
def on_the_posed_gpu(gpu: str) -> Iterator[None]:
    """Give the backend a device and a stream, and make `Tensor.is_cuda` true for it.

    QSA, for one, leaves its kernels for a reference in torch if its query is not on a GPU. The
    pools still learn the truth, so that they write with their own fallback.
    """
    is_cuda = property(lambda tensor: _is_a_backends(sys._getframe(1)))
    stream = SimpleNamespace(cuda_stream=0)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", is_cuda),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.cuda, "current_stream", lambda device=None: stream),
        mock.patch.object(driver, "_active", posing.triton_driver(gpu)),
        _WithoutPinning(),
    ):
        yield


def _is_a_backends(frame: FrameType) -> bool:
    """Return whether a frame is in SGLang's backends or attention kernels, or in a plugin."""
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("sglang."):
        return ".attention." in module
    return is_users(frame)


class _WithoutPinning(TorchFunctionMode):
    """Allocate ordinary memory where pinned memory is asked for, which needs a driver."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})
