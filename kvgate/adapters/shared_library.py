"""The target `port.so`: a shared library with the interface of kvgate.h."""

import ctypes
import math
import mmap
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgate.adapters import strays
from kvgate.core import guard_pages
from kvgate.core.errors import CannotRun, Violation, unknown
from kvgate.properties import operations
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.declaration import from_assignments
from kvgate.reference.formats import RowFormat

VERSION = 1
_OF_A_CASE = ("heads", "tokens", "max_query_len", "max_seq_len")
# A name with kvgate's prefix, as C spells it or as C++ mangles it.
_PREFIXED = re.compile(rb"(?:_Z\d+)?(?i:kvgate)\w*")


class _Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("tensor", ctypes.c_void_p),
        ("text", ctypes.c_char_p),
        ("number", ctypes.c_double),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        ("fields", ctypes.POINTER(_Field)),
        ("count", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SharedLibrary(Backend):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        try:
            self._library = ctypes.CDLL(str(self._path), os.RTLD_NOW)
        except OSError as error:
            raise CannotRun(f"cannot load {error}") from None
        self._declare(path)
        self._refuse_unused_functions(path)
        if self._defines("unsupported"):
            setattr(self, "unsupported", self._unsupported)  # noqa: B010
        for operation in operations.every().values():
            if self._defines(operation.method):
                setattr(self, operation.method, partial(self._operate, operation))

    def _declare(self, path: Path) -> None:
        if not self._defines("version") or not self._defines("capabilities"):
            raise CannotRun(f"{path} has no KVGATE_DECLARE(...): see `kvgate header`")
        if (version := self._library.kvgate_version()) != VERSION:
            raise CannotRun(f"{path} has version {version} of kvgate.h, and this is {VERSION}")
        self._library.kvgate_capabilities.restype = ctypes.c_char_p
        text = (self._library.kvgate_capabilities() or b"").decode(errors="replace")
        words = re.sub(r"\s*([=,])\s*", r"\1", text.lower()).split()
        devices = [word for word in words if word.startswith("device=")]
        if set(devices) not in (set(), {"device=cpu"}, {"device=cuda"}):
            raise CannotRun(f"{path} declares {' '.join(devices)}: give device=cpu or device=cuda")
        self.cpu_only = self.guard_pages = "device=cuda" not in devices
        try:
            self.capabilities = from_assignments(word for word in words if word not in devices)
        except ValueError as error:
            raise CannotRun(f"the declaration of {path}: {error}") from None

    def _refuse_unused_functions(self, path: Path) -> None:
        """Raise if a function is meant for kvgate and would never be called, or judged."""
        methods = (each.method for each in operations.every().values())
        known = [f"kvgate_{name}" for name in ("version", "capabilities", "unsupported", *methods)]
        for name in _prefixed_names(self._path):
            if name in known or not hasattr(self._library, name):
                continue
            if name.startswith("_Z"):
                raise CannotRun(
                    f"{path} exports the C++ name {name}, which kvgate cannot call: "
                    "put KVGATE_API before the function, or make it static"
                )
            raise CannotRun(f"{path} exports an {unknown('function', name, known)}")
        for each in operations.every().values():
            feature, method = each.name, each.method
            if (
                each.is_a_feature
                and self._defines(method)
                and feature not in self.capabilities.features
            ):
                raise CannotRun(
                    f"{path} exports kvgate_{method}, but does not declare features={feature}"
                )

    def _defines(self, name: str) -> bool:
        return hasattr(self._library, f"kvgate_{name}")

    def _call(self, method: str, fields: Mapping[str, Any], stream: int = 0) -> str | None:
        capsules, entries = [], []  # a capsule keeps its DLTensor alive
        for name, x in fields.items():
            if isinstance(x, Tensor):
                capsules.append(torch.utils.dlpack.to_dlpack(x))  # type: ignore[attr-defined]
                entries.append(_Field(name.encode(), tensor=_pointer_in(capsules[-1], b"dltensor")))
            elif isinstance(x, str | RowFormat):
                text = x if isinstance(x, str) else x.name
                entries.append(_Field(name.encode(), text=text.encode()))
            elif isinstance(x, int | float):
                entries.append(_Field(name.encode(), number=x))
        batch = _Batch((_Field * len(entries))(*entries), len(entries), stream)
        function = getattr(self._library, f"kvgate_{method}")
        function.restype = ctypes.c_char_p
        message = function(ctypes.byref(batch))
        return None if message is None else message.decode(errors="replace") or "no reason given"

    def _run(self, method: str, fields: Mapping[str, Any]) -> None:
        tensors = {name: x for name, x in fields.items() if isinstance(x, Tensor)}
        if not self.cpu_only:
            if not all(x.is_cuda for x in tensors.values()):
                raise CannotRun(f"{self._path.name} declares device=cuda, and needs a GPU")
            message = self._call(method, fields, torch.cuda.current_stream().cuda_stream)
        else:
            with strays.watching(self._path, tensors):
                message = self._call(method, fields)
        if message is not None:
            raise Violation("raised", f"kvgate_{method} failed: {message[:1000]}", self._path.name)

    def _unsupported(self, case: BaseCase) -> str | None:
        derived = {name: getattr(case, name, None) for name in _OF_A_CASE}
        return self._call("unsupported", case.DEFAULTS | case.changed_fields() | derived)

    def _operate(self, operation: Any, *arguments: Any) -> Any:
        """Call an operation's function. It gets the batch's fields, and its results to fill."""
        batch = operation.batch_in(arguments)
        beside = next(x for x in vars(batch).values() if isinstance(x, Tensor))
        results = {}
        for name, form in operation.results(batch, self.capabilities).items():
            own = getattr(batch, name, None)
            results[name] = _blank(beside, form.shape, form.dtypes[0]) if own is None else own
        self._run(operation.method, vars(batch) | results)
        filled = tuple(results.values())
        return filled[0] if len(filled) == 1 else filled or None


def _prefixed_names(library: Path) -> list[str]:
    """Return every word in the file that has kvgate's prefix, which includes its exports."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return sorted({word.decode() for word in _PREFIXED.findall(data)})


def _blank(beside: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a poisoned tensor for the library to fill. On a CPU it has guard pages."""
    poison, count = math.nan if dtype.is_floating_point else 0x7F, math.prod(shape)
    if beside.is_cuda or not count:
        return beside.new_full(shape, poison, dtype=dtype)
    memory = guard_pages.allocate(count * dtype.itemsize, 0, end_at_edge=True)
    return torch.frombuffer(memory, dtype=dtype).view(shape).fill_(poison)
