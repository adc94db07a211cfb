"""Speed up the interpreter: send arithmetic straight to numpy.

An operator's result type depends only on its operands' types. So the first use of each
combination takes Triton's own route, and later uses go straight to numpy, provided that numpy
gave the same bits that first time.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kvgate.interpreter import recording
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


def _result(data: np.ndarray, model: Any, origin: Any) -> Any:
    handle = object.__new__(Handle)
    handle.data, handle.dtype = data, model.handle.dtype
    handle.attr = {} if origin is None else {"origin": origin}
    return recording.like(model, handle)


def _formula(name: str, x: Any, y: Any, result: Any) -> _Formula | None:
    """Return a numpy function for the operator `name` on these types, or None if in doubt."""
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
    if dtype and kinds == {result.dtype.name} and name != "truediv":
        return op  # numpy gives a Python number the dtype of the array beside it
    if dtype is None:
        return None
    return lambda a, b: op(np.asarray(a, dtype), np.asarray(b, dtype))


def _shorten_operator(name: str, reflected: bool) -> None:
    method = f"__{'r' if reflected else ''}{name}__"
    if not hasattr(tl.tensor, method):
        return
    slow = recording.remembering(getattr(tl.tensor, method))
    known: dict[tuple[Any, ...], tuple[_Formula | None, Any]] = {}

    def operator(self: Any, other: Any, **semantic: Any) -> Any:
        if stock.interpreter_semantic.builder is not stock.interpreter_builder:
            return slow(self, other)  # as part of an operation that is being recorded
        while type(other) is tl.constexpr:
            other = other.value
        if type(other) is tl.tensor:
            key, data = (self.type.name, other.type.name), other.handle.data
        elif type(other) in (int, float) and not math.isnan(other):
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
            agrees = formula is not None and _same(formula(*operands), result)
            known[key] = (formula if agrees else None), result
        return result

    setattr(tl.tensor, method, operator)


def _same(data: np.ndarray, result: Any) -> bool:
    expected = result.handle.data
    same_kind = (data.dtype, data.shape) == (expected.dtype, expected.shape)
    return same_kind and data.tobytes() == expected.tobytes()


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
    Handle.__post_init__ = lambda self: None  # it only checks the interpreter's own bookkeeping
    stock.InterpretedFunction.rewrite = cache(stock.InterpretedFunction.rewrite)
    recording.install()
    for name in (*_ARITHMETIC, *_COMPARISONS):
        _shorten_operator(name, reflected=False)
    for name in _ARITHMETIC:
        _shorten_operator(name, reflected=True)
