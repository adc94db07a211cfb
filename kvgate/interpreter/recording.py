"""Speed up the interpreter: check an operation's types once, and then repeat its steps.

Triton's language turns an operation into calls of a builder, and never looks at the data. So the
same types and constants always give the same calls, which are recorded on the first use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import interpreter as stock

from kvgate.interpreter.numerics import Handle

_FUNCTIONS = """abs arange broadcast_to cast clamp dot exp exp2 expand_dims fma full join load log
log2 maximum minimum permute program_id reshape rsqrt sqrt store trans where"""
_METHODS = "__getitem__ __invert__ __lshift__ __ne__ __neg__ __rshift__ __xor__ to"
_PLAIN = (int, bool, str, type(None))
_MOST_RECORDINGS = 20_000  # of one operation


class _Call(NamedTuple):
    method: Callable[..., Any]
    arguments: list[Any]
    handles: list[tuple[int, int]]  # each handle's index in `arguments`, and in the values


class _Recorder:
    """A builder that records its calls. `values` has the operands, then each call's result."""

    def __init__(self, operands: list[Any]) -> None:
        self.values, self.calls = list(operands), list[_Call]()
        self.repeatable = len({*map(id, operands)}) == len(operands)
        self._constants: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        method = getattr(stock.interpreter_builder, name)
        if not callable(method):
            return method

        def recorded(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            given = [(at, x) for at, x in enumerate(arguments) if isinstance(x, Handle)]
            varying = [(at, x) for at, x in given if all(x is not y for y in self._constants)]
            if name.startswith("get_") or (
                name in ("create_splat", "create_make_range") and not varying
            ):
                self._constants.append(result)
                return result
            handles = [(at, self.place_of(x)) for at, x in varying]
            self.calls.append(_Call(method, list(arguments), handles))
            self.values.append(result)
            self.repeatable &= not keywords
            return result

        return recorded

    def place_of(self, handle: Any) -> int:
        places = [index for index, value in enumerate(self.values) if value is handle]
        self.repeatable &= bool(places)
        return places[0] if places else 0


def like(model: Any, handle: Any) -> Any:
    """Return a tensor with the type of `model`, without checking that type again."""
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = fields = model.__dict__.copy()
    fields["handle"] = handle
    return tensor


def _key_of(value: Any, operands: list[Any]) -> Any:
    """Return a key for an argument's type or constant. Add a tensor's handle to `operands`."""
    kind = type(value)
    if kind is tl.tensor and isinstance(value.handle, Handle):  # a block pointer has no Handle
        operands.append(value.handle)
        return value.type.name, getattr(value.dtype, "const", False)
    if kind in _PLAIN:
        return kind, value
    if kind is tl.constexpr:
        return kind, _key_of(value.value, operands)
    if kind in (tuple, list, tl.tuple):
        return kind, *[_key_of(each, operands) for each in value]
    if kind in (float, slice, tl.dtype, tl.PropagateNan):
        return repr(value)
    raise LookupError(kind)


def _recorded(operation: Callable[..., Any], operands: list[Any]) -> tuple[Any, Any]:
    """Return an operation's result, and a function that repeats it on other operands or None."""
    semantic = stock.interpreter_semantic
    outer, recorder = semantic.builder, _Recorder(operands)
    semantic.builder = recorder
    try:
        result = operation()
    finally:
        semantic.builder = outer
    if type(result) is not tl.tensor:
        return result, None
    if not recorder.calls and all(result.handle is not x for x in operands):  # it is a constant
        return result, lambda values: like(result, result.handle)
    last, model = recorder.place_of(result.handle), like(result, None)
    calls = recorder.calls
    for call in calls:  # so that no tensor is kept alive
        for at, _ in call.handles:
            call.arguments[at] = None

    def repeat(values: list[Any]) -> Any:
        for method, constants, handles in calls:
            arguments = constants.copy()
            for at, place in handles:
                arguments[at] = values[place]
            values.append(method(*arguments))
        return like(model, values[last])

    return result, repeat if recorder.repeatable else None


def remembering(slow: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an operation, so that it is recorded once for each set of types and constants."""
    known: dict[Any, Any] = {}

    def operation(*args: Any, **kwargs: Any) -> Any:
        operands: list[Any] = []
        if stock.interpreter_semantic.builder is not stock.interpreter_builder:
            return slow(*args, **kwargs)  # as part of another operation, which is being recorded
        try:
            key = *kwargs, *[_key_of(x, operands) for x in (*args, *kwargs.values())]
        except LookupError:
            return slow(*args, **kwargs)
        if repeat := known.get(key):
            return repeat(operands)
        if len(known) >= _MOST_RECORDINGS:
            known.clear()
        result, known[key] = _recorded(lambda: slow(*args, **kwargs), operands)
        return result

    return operation


def install() -> None:
    for module in (tl, tl.core, tl.math):
        for name in filter(vars(module).__contains__, _FUNCTIONS.split()):
            setattr(module, name, remembering(getattr(module, name)))
    for name in _METHODS.split():
        setattr(tl.tensor, name, remembering(getattr(tl.tensor, name)))
