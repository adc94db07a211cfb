"""Fill new integer tensors with varying numbers, as a GPU's allocator would leave them.

Torch's own debugging fill uses one value throughout. That often hides a read of unwritten metadata,
since a start that equals its end is just an empty range.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

_MOST_ELEMENTS = 2**20  # A larger tensor may be address space that is never touched.


def _with_garbage(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(allocate)
    def allocate_and_fill(*args: Any, **kwargs: Any) -> torch.Tensor:
        x = allocate(*args, **kwargs)
        plain = type(x) is torch.Tensor and x.is_cpu and not torch.compiler.is_compiling()
        if plain and x.dtype in (torch.int32, torch.int64) and x.numel() <= _MOST_ELEMENTS:
            x.copy_((torch.arange(x.numel()) * -37 % 101 + 1).view(x.shape))
        return x

    return allocate_and_fill


def install() -> None:
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        setattr(owner, name, _with_garbage(getattr(owner, name)))
    for name in ("empty", "empty_like"):  # TorchScript recognises its builtins by identity.
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
