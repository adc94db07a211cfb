"""Tensors as the arrays of another library, and back. Memory is shared wherever it can be."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.reference.cache import bits


def converter(arrays: str | Callable[[Any], Any]) -> Callable[[Tensor], Any]:
    """Return the function that turns a tensor into the arrays that a backend declares."""
    return arrays if callable(arrays) else {"numpy": _to_numpy, "jax": _to_jax}[arrays]


def as_tensor(value: Any) -> Any:
    """Return an array of any library as a tensor. Anything else is returned as it is."""
    if isinstance(value, Tensor) or not hasattr(value, "__dlpack__"):
        return value
    if type(value).__module__.startswith("jax"):
        platforms = [device.platform for device in value.devices()]
        if platforms != ["gpu"]:  # DLPack cannot give an array on a TPU, or on several devices
            value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        return torch.from_dlpack(value)  # type: ignore[attr-defined]
    if not value.flags.writeable or any(stride < 0 for stride in value.strides):
        value = value.copy()
    if value.dtype.type.__module__ != "ml_dtypes":
        return torch.from_numpy(value)
    return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))


def checked_tensor(name: str, value: Any, *shape: int | None) -> Tensor:
    """Return `value`, if it is a tensor of this shape. None stands for any size."""
    wanted = f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
    if not isinstance(value, Tensor):
        got = "missing" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be a tensor of shape {wanted}, and is {got}")
    if value.ndim != len(shape) or any(
        a not in (None, b) for a, b in zip(shape, value.shape, strict=True)
    ):
        raise ValueError(f"{name} must have the shape {wanted}, not {list(value.shape)}")
    return value.detach()


def _to_numpy(x: Tensor) -> Any:
    name = str(x.dtype).removeprefix("torch.")
    if hasattr(np, name):
        return x.numpy()
    import ml_dtypes  # NumPy itself has no bf16 or fp8

    return bits(x).numpy().view(getattr(ml_dtypes, name))


def _to_jax(x: Tensor) -> Any:
    """A tensor on the CPU goes to JAX's first device, which may be a TPU."""
    import jax

    if x.is_cuda:
        return jax.numpy.from_dlpack(x.contiguous())
    return jax.device_put(_to_numpy(x), may_alias=True)
