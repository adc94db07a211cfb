"""Fill new integer scratch memory with numbers that vary, as a GPU's allocator would leave it.

torch's own debugging fill is one value throughout, and a record of equal fields is often harmless.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

_MOST = 2**20  # elements; more may be address space that is never touched


def _littering(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(allocate)
    def littered(*args: Any, **kwargs: Any) -> torch.Tensor:
        x = allocate(*args, **kwargs)
        plain = type(x) is torch.Tensor and x.is_cpu and not torch.compiler.is_compiling()
        if plain and x.dtype in (torch.int32, torch.int64) and x.numel() <= _MOST:
            x.copy_((torch.arange(x.numel()) * -37 % 101 + 1).view(x.shape))
        return x

    return littered


def install() -> None:
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        setattr(owner, name, _littering(getattr(owner, name)))
    for name in ("empty", "empty_like"):  # TorchScript knows the originals by identity
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
