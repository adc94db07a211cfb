"""What the backends of every operation have in common, and how an engine chooses among them."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from kvgate.properties.spec.capabilities import BaseCapabilities
from kvgate.properties.spec.case import BaseCase, CapturedCall

F = TypeVar("F", bound=Callable[..., Any])
B = TypeVar("B", bound="BaseBackend")


class BaseBackend:
    """A kernel under test. It has one method for each operation that it offers."""

    capabilities: Any  # Its class says which operations these are.
    stand_ins: Collection[str] = ()  # what replaces parts of the code under test, for the report
    notes: Collection[str] = ()  # sentences for the report, such as why a feature is not declared
    cpu_only = False  # Its tensors are on the CPU, even where there is a GPU.
    guard_pages = False  # On a CPU, each of its buffers lies against pages that can be closed.
    slow_to_load = False  # On a CPU, new workers are forked from one that has already loaded it.

    def unsupported(self, case: Any) -> str | None:
        """Return a reason to refuse a combination of things that are each declared, or None."""
        return None


def placeholder(method: F) -> F:
    """Mark a base class's method as no kernel, so that `defines` is false until it is replaced."""
    method.is_placeholder = True  # type: ignore[attr-defined]
    return method


def defines(backend: BaseBackend | type[BaseBackend], name: str) -> bool:
    method = getattr(backend, name, None)
    return method is not None and not getattr(method, "is_placeholder", False)


def reasons_against(
    backend: BaseBackend, case: BaseCase, declared: BaseCapabilities | None = None
) -> list[str]:
    """Return why a backend does not take a case. `unsupported` sees only what is declared."""
    reasons = (declared or backend.capabilities).reasons_against(case)
    if reasons or isinstance(case, CapturedCall):
        return reasons
    refusal = next(filter(None, map(backend.unsupported, case.steps() or [case])), None)
    return [str(refusal)] if refusal else []


def select(backends: Iterable[B], case: BaseCase) -> B:
    """Return the first of the backends that supports `case`, as a serving engine would choose.

    If none does, raise a `LookupError` that gives each backend's reasons.
    """
    if problem := case.contradiction():
        raise ValueError(problem)
    refusals = []
    for backend in backends:
        if not (reasons := reasons_against(backend, case)):
            return backend
        refusals.append(f"\n  {type(backend).__name__}: {'; '.join(reasons)}")
    raise LookupError("no backend supports this configuration" + "".join(refusals))
