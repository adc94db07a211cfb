"""Kernel tests often change torch's defaults, which kvgate's own tensors must not follow."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """New tensors are fp32 and on the CPU, and no gradients are recorded."""
    dtype = torch.get_default_dtype()
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    torch.set_default_dtype(torch.float32)
    try:
        with on_cpu, torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
