"""Choosing a backend, as an engine does: the first that has no reason to refuse."""

from collections.abc import Iterable

from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case


def reasons_against(
    backend: Backend, case: Case, declared: Capabilities | None = None
) -> list[str]:
    """The backend's own refusal is asked only about what its capabilities declare."""
    reasons = (declared or backend.capabilities).reasons_against(case)
    if not reasons:
        refusals = map(backend.unsupported, case.steps() if case.script else [case])
        reasons = [str(reason) for reason in refusals if reason][:1]
    return reasons


def select(backends: Iterable[Backend], case: Case) -> Backend:
    """The first backend that supports `case`. If none does, a LookupError gives their reasons."""
    if problem := case.contradiction():
        raise ValueError(problem)
    refusals = []
    for backend in backends:
        if not (reasons := reasons_against(backend, case)):
            return backend
        refusals.append(f"\n  {type(backend).__name__}: {'; '.join(reasons)}")
    raise LookupError("no backend supports this configuration" + "".join(refusals))
