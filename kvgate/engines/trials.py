"""Find out which of a backend's kernels can run without a GPU, by trying a step with each.

A backend picks its kernel by the head sizes, the cache's dtype and the kind of step. Often only
some of those kernels are in Triton, and the others are in a compiled library.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kvgate.core.errors import CannotRun, Violation, located
from kvgate.engines.steps import error_of, trial_batch
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features.value_size import sizes

_DECODE, _PREFILL = [(1, 5)], [(2, 6)]


def leave_out_compiled_kernels(backend: Backend, plain: Case) -> None:
    """Narrow the backend's capabilities to what runs here, and add a note for all that does not.

    `plain` is a layer that the backend takes. If it can finish no decode, this raises CannotRun.
    """
    decode, declared = plain.but(seqs=_DECODE), backend.capabilities
    by_sizes = {pair: decode.but(**sizes(*pair)) for pair in declared.latent_sizes}
    _require_a_decode(backend, by_sizes.values() if plain.latent else [decode])
    if plain.latent:
        running = _running(backend, "the head sizes", by_sizes)
        decode, declared = by_sizes[running[0]], replace(declared, latent_sizes=running)
    by_dtype = {name: decode.but(kv_dtype=name) for name in sorted(declared.kv_dtypes)}
    declared = replace(declared, kv_dtypes=_running(backend, "the cache dtype", by_dtype))
    if lack := _lack(_error(backend, decode.but(seqs=_PREFILL))):
        backend.notes = [*backend.notes, f"not tested: prefills ({lack})"]
        declared = replace(declared, max_query_len=1)
    backend.capabilities = declared


def _require_a_decode(backend: Backend, decodes: Iterable[Case]) -> None:
    """Raise CannotRun if each of these raises. Engines have many ways to say what they lack."""
    errors = [_error(backend, case) for case in decodes]
    if all(error and not isinstance(error, Violation) for error in errors):
        raise CannotRun(_lack(errors[0]) or f"a plain decode raises {located(errors[0])}")


def _running(backend: Backend, label: str, cases: dict[Any, Case]) -> list[Any]:
    """Return the values whose cases can run, and note the others."""
    lacks = {value: x for value, case in cases.items() if (x := _lack(_error(backend, case)))}
    notes = (f"not tested: {label} {value} ({lack})" for value, lack in lacks.items())
    backend.notes = [*backend.notes, *notes]
    return [value for value in cases if value not in lacks]


def _error(backend: Backend, case: Case) -> Any:
    """Return what a step raises, or None if it finishes or the backend refuses it."""
    if backend.unsupported(case):
        return None
    try:
        return error_of(backend.forward, trial_batch(case, backend.capabilities, "cpu"))
    except CannotRun as error:
        return error


def _lack(error: Exception | None) -> str | None:
    """Return the library that an error finds missing. Any other error is for the gate to report."""
    if isinstance(error, ModuleNotFoundError):
        return f"the target lacks a module: {located(error)}"
    return str(error) if isinstance(error, CannotRun) else None
