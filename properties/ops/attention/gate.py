"""The decorator that turns a kernel into pytest tests."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from kvgate.properties.spec.backend import BaseBackend

from .backend import Backend
from .batch import Batch
from .capabilities import Capabilities

Gated = str | BaseBackend | type[BaseBackend]


class _Function(Backend):
    def __init__(self, function: Callable[[Batch], Any], capabilities: Capabilities) -> None:
        self.function, self.capabilities = function, capabilities

    def forward(self, batch: Batch) -> Any:
        return self.function(batch)


def gate(target: Any = None, /, **capabilities: Any) -> Any:
    """Make one pytest test for each property. The keywords are those of `Capabilities`.

    @kvgate.gate(page_sizes=[16], features={"window"})
    def test_my_kernel(batch): ...

    test_my_backend = kvgate.gate(MyBackend)  # or an instance, or a built-in target's name
    """
    declared = Capabilities(**capabilities)

    def decorate(kernel: Any) -> Any:
        is_class = isinstance(kernel, type) and issubclass(kernel, BaseBackend)
        if is_class or isinstance(kernel, str | BaseBackend):
            if capabilities:
                raise TypeError("a backend declares its own capabilities: give gate() none")
            return _marked(_empty_test(), kernel)
        if not callable(kernel) or isinstance(kernel, type):
            raise TypeError(
                f"gate() takes a function, a Backend or a target's name, not {kernel!r}"
            )
        try:
            inspect.signature(kernel).bind("batch")
        except TypeError:
            raise TypeError(
                "a gated function takes the batch and needs nothing else: it runs in a worker "
                "process, away from self, fixtures and parameters"
            ) from None

        @wraps(kernel)  # A new function lets one kernel be gated in several ways.
        def test(batch: Batch) -> Any:
            return kernel(batch)

        return _marked(test, _Function(kernel, declared))

    return decorate if target is None else decorate(target)


def gated(candidate: object) -> Gated | None:
    """Return the backend behind a test that `gate` made, or None for any other object."""
    return getattr(candidate, "_kvgate", None) if inspect.isfunction(candidate) else None


def _empty_test() -> Callable[[Batch], None]:
    def test(batch: Batch) -> None:
        raise TypeError("this test is run by kvgate's pytest plugin")

    return test


def _marked(function: Any, target: Gated) -> Any:
    function._kvgate = target
    return function
