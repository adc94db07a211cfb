"""Speed, with no change of meaning. Most of the interpreter's time goes to re-deriving types.

An operator's result type depends only on its operands' types. So the first use of each
combination takes Triton's own route, and later uses go straight to numpy, provided that numpy
gave the same bits that first time.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kvgate.interpreter.numerics import Handle

_Formula = Callable[[Any, Any], np.ndarray]

_PLAIN = {"int32": np.int32, "uint32": np.uint32, "int64": np.int64, "fp32": np.float32}
_ARITHMETIC: dict[str, _Formula] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero, as in C
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_COMPARISONS: dict[str, _Formula] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}


def _result(data: np.ndarray, like: Any, origin: Any = None) -> Any:
    """A tensor of the same type as `like`, skipping the checks that `like` has passed."""
    handle = object.__new__(Handle)
    handle.data, handle.dtype = data, like.handle.dtype
    handle.attr = {} if origin is None else {"origin": origin}
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(like.__dict__)
    tensor.handle = handle
    return tensor


def _formula(name: str, x: Any, y: Any, result: Any) -> _Formula | None:
    """How numpy computes x (name) y from the operands' data, where that is beyond doubt."""
    kinds = {operand.dtype.name for operand in (x, y) if isinstance(operand, tl.tensor)}
    if isinstance(x, tl.tensor) and x.dtype.is_ptr():
        if name != "add":
            return None
        width = max(1, x.dtype.element_ty.primitive_bitwidth // 8)
        return lambda a, b: a + (np.asarray(b, np.int64) * width).view(np.uint64)
    if name in ("and", "or") and kinds == {"int1"} and result.dtype == tl.int1:
        return _ARITHMETIC[name]
    if not kinds <= _PLAIN.keys():
        return None
    if name in _COMPARISONS:
        mixed = len(kinds) > 1 or (float in (type(x), type(y)) and kinds != {"fp32"})
        return None if mixed else _COMPARISONS[name]
    dtype, op = _PLAIN.get(result.dtype.name), _ARITHMETIC[name]
    return dtype and (lambda a, b: op(np.asarray(a, dtype), np.asarray(b, dtype)))


def _shorten_operator(name: str, reflected: bool) -> None:
    method = f"__{'r' if reflected else ''}{name}__"
    slow = getattr(tl.tensor, method, None)
    if slow is None:
        return
    known: dict[tuple[Any, ...], tuple[_Formula | None, Any]] = {}

    def operator(self: Any, other: Any, **semantic: Any) -> Any:
        while type(other) is tl.constexpr:
            other = other.value
        if type(other) is tl.tensor:
            key, data = (self.type.name, other.type.name), other.handle.data
        elif type(other) in (int, float) and other == other:
            key, data = (self.type.name, (type(other), other)), other
        else:
            return slow(self, other)
        operands = (data, self.handle.data) if reflected else (self.handle.data, data)
        formula, like = known.get(key, (None, None))
        if formula is not None:
            return _result(formula(*operands), like, self.handle.attr.get("origin"))
        result = slow(self, other)
        if like is None:
            formula = _formula(name, *((other, self) if reflected else (self, other)), result)
            known[key] = formula if formula and _same(formula(*operands), result) else None, result
        return result

    setattr(tl.tensor, method, operator)


def _same(data: np.ndarray, result: Any) -> bool:
    expected = result.handle.data
    same_kind = (data.dtype, data.shape) == (expected.dtype, expected.shape)
    return same_kind and data.tobytes() == expected.tobytes()


def _shorten_indexing() -> None:
    """x[:, None] and the like are the only indexing that there is."""
    slow, known = tl.tensor.__getitem__, {}

    def getitem(self: Any, index: Any, **semantic: Any) -> Any:
        key = self.type.name, repr(index)
        if key not in known:
            known[key] = slow(self, index)
        like = known[key]
        data = self.handle.data.reshape(like.handle.data.shape)
        return _result(data, like, self.handle.attr.get("origin"))

    tl.tensor.__getitem__ = getitem


def _shorten_casts() -> None:
    slow, known = tl.tensor.to, {}

    def to(self: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(dtype, tl.dtype):
            return slow(self, dtype, *args, **kwargs)
        if self.dtype.name == dtype.name:
            return self
        if self.dtype.name not in _PLAIN or dtype.name not in _PLAIN:
            return slow(self, dtype)
        key = self.type.name, dtype.name
        if key not in known:
            known[key] = slow(self, dtype)
        return _result(self.handle.data.astype(_PLAIN[dtype.name]), known[key])

    tl.tensor.to = to


def _shorten_ranges() -> None:
    slow = tl.arange
    known = cache(slow)

    def arange(start: Any, end: Any, **semantic: Any) -> Any:
        if type(start) is not int or type(end) is not int:
            return slow(start, end)
        like = known(start, end)
        return _result(like.handle.data, like)

    tl.arange = arange


def _memoise_constructors() -> None:
    make_tensor, make_type = tl.tensor.__init__, tl.block_type.__init__
    fields: dict[Any, dict[str, Any]] = {}

    def tensor(self: Any, handle: Any, type: Any) -> None:
        key = type.name, getattr(type.scalar, "const", False)
        if key not in fields:
            make_tensor(self, None, type)
            fields[key] = dict(self.__dict__)
        self.__dict__.update(fields[key])
        self.handle = handle

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, getattr(element_ty, "const", False), *map(int, shape)
        if key not in fields:
            make_type(self, element_ty, shape)
            fields[key] = dict(self.__dict__)
        self.__dict__.update(fields[key])

    tl.tensor.__init__, tl.block_type.__init__ = tensor, block_type


def install() -> None:
    builder = stock.interpreter_builder
    # Compiled code wraps around silently unless it is built for debugging.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    numpy_dtype, numpy_dtypes = stock._get_np_dtype, {}

    def cached_dtype(dtype: Any) -> Any:
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    stock._get_np_dtype = cached_dtype
    stock.InterpretedFunction.rewrite = cache(stock.InterpretedFunction.rewrite)
    _memoise_constructors()
    _shorten_indexing()
    _shorten_casts()
    _shorten_ranges()
    for name in (*_ARITHMETIC, *_COMPARISONS):
        _shorten_operator(name, reflected=False)
    for name in _ARITHMETIC:
        _shorten_operator(name, reflected=True)
