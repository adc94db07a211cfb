"""The settings of torch that kvgate needs for a while, in a process that is not its own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Make new tensors fp32 and on the CPU, whatever the test has set, and record no gradients."""
    dtype = torch.get_default_dtype()
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    torch.set_default_dtype(torch.float32)
    try:
        with on_cpu, torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def poisoned_scratch(device: str) -> Iterator[None]:
    """On a CPU, fill `torch.empty` with NaN, so that reading unwritten scratch memory shows."""
    mode = torch.get_deterministic_debug_mode()
    if device == "cpu" and not mode:
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
