"""Launch a kernel: type its arguments as the compiler would, then run its programs in turn."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction, KernelParam, mangle_type

from kvgate.core.errors import CannotRun, Violation, described, is_library, users_line
from kvgate.core.launches import note_launch
from kvgate.interpreter import sanitizer
from kvgate.interpreter.language import scalar

caveats: set[str] = set()  # what the interpreter has not checked; the reader clears this set
after_program: list[Callable[[], None]] = []


@cache
def _parameters(function: Any) -> tuple[inspect.Signature, dict[str, Any]]:
    signature = inspect.signature(function)
    return signature, {
        name: KernelParam(index, parameter, False, False)
        for index, (name, parameter) in enumerate(signature.parameters.items())
    }


def _argument(name: str, value: Any, annotation: str = "") -> Any:
    if isinstance(value, tuple):
        labels = getattr(value, "_fields", range(len(value)))
        items = [_argument(f"{name}.{label}", x) for label, x in zip(labels, value, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, bool | int | float):
        # `stride: tl.int64` is how a kernel asks for 64-bit arithmetic. Triton's own
        # interpreter ignores the annotation.
        return scalar(value, tl.str_to_ty(annotation or mangle_type(value), None))
    converted = stock._implicit_cvt(value)
    sanitizer.tag(name, value, converted)
    return converted


def _run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    signature, parameters = _parameters(self.fn)
    kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    grid = grid(bound.arguments) if callable(grid) else grid
    grid = (*map(int, grid), 1, 1)[:3]

    constants = (x for name, x in bound.arguments.items() if parameters[name].is_constexpr)
    note_launch(self.fn.__name__, constants)
    sanitizer.begin_launch()
    arguments = {
        name: value
        if parameters[name].is_constexpr
        else _argument(name, value, parameters[name].annotation_type)
        for name, value in bound.arguments.items()
    }
    kernel, builder = self.rewrite(), stock.interpreter_builder
    builder.set_grid_dim(*grid)
    caveats.add("Triton kernels were interpreted, not compiled")
    with (
        _reporting_own_errors(),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            sanitizer.begin_program()
            kernel(**arguments)
            for observer in after_program:
                observer()


@contextmanager
def _reporting_own_errors() -> Iterator[None]:
    """Turn an error in the interpreter's own code into CannotRun: the kernel is not at fault."""
    try:
        yield
    except (AssertionError, CannotRun, MemoryError, OSError, Violation):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        inside = itertools.takewhile(is_library, reversed(frames))
        modules = (str(frame.f_globals["__name__"]) for frame in inside)
        raiser = next((name for name in modules if not name.startswith(("numpy", "torch"))), "")
        lacks_a_method = getattr(error, "obj", None) is stock.interpreter_builder
        if raiser in (stock.__name__, "kvgate.interpreter.numerics") or lacks_a_method:
            cause = f"{users_line(error)} ({described(error)})"
            raise CannotRun(f"the interpreter cannot run {cause}: use a GPU") from None
        raise


def _interpreted(function: Any) -> Any:
    if "interpreted" not in vars(function):
        function.interpreted = stock.InterpretedFunction(function.fn)
        function.interpreted.pre_run_hooks = function.pre_run_hooks
    return function.interpreted


def install() -> None:
    stock.InterpretedFunction.run = _run
    stock.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(
        *args, **kwargs
    )
    stock.InterpretedFunction.constexprs = property(lambda self: JITFunction(self.fn).constexprs)
    # A kernel that was decorated before the interpreter was enabled is a JITFunction.
    JITFunction.run = lambda self, *args, **kwargs: _interpreted(self).run(*args, **kwargs)
    JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self)(*args, **kwargs)
