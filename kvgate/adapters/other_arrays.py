"""A backend that takes another library's arrays, made into one that takes tensors."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from kvgate.core import errors
from kvgate.properties import operations
from kvgate.properties.arrays import as_tensor, converter
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.spec.backend import defines
from kvgate.reference.cache import bits

_WRITES = ("update_cache", "copy_pages", "rope_and_update_cache")


class TakingTensors(Backend):
    def __init__(self, backend: Backend) -> None:
        self.capabilities, self.stand_ins = backend.capabilities, backend.stand_ins
        self.notes = backend.notes
        self.cpu_only = backend.cpu_only or backend.capabilities.arrays == "numpy"
        self._backend, self._convert = backend, converter(backend.capabilities.arrays)
        setattr(self, "unsupported", backend.unsupported)  # noqa: B010
        for method in (each.method for each in operations.every().values()):
            if defines(backend, method):
                setattr(self, method, partial(self._call, method))

    def _call(self, method: str, first: Any, *others: Any) -> Any:
        function: Callable[..., Any] = getattr(self._backend, method)
        others = tuple(map(self._as_array, others))
        if isinstance(first, Tensor):
            return _as_tensors(function(self._as_array(first), *others))
        batch, tensors = copy.copy(first), _tensors_of(first)
        given = {name: self._convert(x) for name, x in tensors.items()}
        vars(batch).update(given)
        returned = function(batch, *others)
        if method in _WRITES and returned is not None:
            _take_caches(batch, returned, method)
        for name, x in tensors.items():
            if (new := getattr(batch, name)) is not given[name]:
                _store(name, x, as_tensor(new), method)
        return returned if method == "plan" else _as_tensors(returned)

    def _as_array(self, x: Any) -> Any:
        return self._convert(x) if isinstance(x, Tensor) else x


def _tensors_of(batch: Batch) -> dict[str, Tensor]:
    return {name: x for name, x in vars(batch).items() if isinstance(x, Tensor) and name != "plan"}


def _as_tensors(returned: Any) -> Any:
    several = isinstance(returned, tuple | list)
    return tuple(map(as_tensor, returned)) if several else as_tensor(returned)


def _take_caches(batch: Batch, returned: Any, method: str) -> None:
    caches = [*returned] if isinstance(returned, tuple | list) else [returned]
    if len(caches) != 2 and not (batch.latent and len(caches) == 1):
        raise _bad_return(f"{method} must return (key_cache, value_cache), or None")
    batch.key_cache = caches[0]
    if not batch.latent:
        batch.value_cache = caches[1]


def _store(name: str, tensor: Tensor, new: Any, method: str) -> None:
    """Copy the returned arrays into the batch, as if the backend had written in place."""
    if not isinstance(new, Tensor) or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
        got = f"{new.dtype} {list(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
        raise _bad_return(f"{method} gave {got} as {name}, not {tensor.dtype} {list(tensor.shape)}")
    if (new.data_ptr(), new.stride()) != (tensor.data_ptr(), tensor.stride()):
        # XLA gives every NaN that it copies the same bits, and that changes nothing.
        new = new.to(tensor.device)
        kept = tensor.isnan() & new.isnan()
        bits(tensor).copy_(bits(tensor).where(kept, bits(new)))


def _bad_return(message: str) -> errors.Violation:
    return errors.Violation("bad-return", message, "")
