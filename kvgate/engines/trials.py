"""Find out which of a backend's kernels can run without a GPU, by trying a step with each.

A backend picks its kernel by the head sizes, the cache's dtype and the kind of step. Often only
some of those kernels are in Triton, and the others are in a compiled library.
"""

from dataclasses import replace
from typing import Any

from kvgate.core.errors import CannotRun, located
from kvgate.engines.steps import error_of, trial_batch
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features.value_size import sizes

_DECODE, _PREFILL = [(1, 5)], [(2, 6)]


def leave_out_compiled_kernels(backend: Backend, plain: Case) -> None:
    """Narrow the backend's capabilities to what runs here, and add a note for all that does not.

    `plain` is a layer that the backend takes. If it can run no decode, this raises CannotRun.
    """
    decode, declared = plain.but(seqs=_DECODE), backend.capabilities
    if plain.latent:
        by_sizes = {pair: decode.but(**sizes(*pair)) for pair in declared.latent_sizes}
        running = _running(backend, "the head sizes", by_sizes)
        decode, declared = by_sizes[running[0]], replace(declared, latent_sizes=running)
    elif stop := _stop(backend, decode):
        raise CannotRun(stop)
    by_dtype = {name: decode.but(kv_dtype=name) for name in sorted(declared.kv_dtypes)}
    declared = replace(declared, kv_dtypes=_running(backend, "the cache dtype", by_dtype))
    if stop := _stop(backend, decode.but(seqs=_PREFILL)):
        backend.notes = [*backend.notes, f"not tested: prefills ({stop})"]
        declared = replace(declared, max_query_len=1)
    backend.capabilities = declared


def _running(backend: Backend, label: str, cases: dict[Any, Case]) -> list[Any]:
    """Return the values whose cases can run, and note the others."""
    stops = {value: stop for value, case in cases.items() if (stop := _stop(backend, case))}
    if len(stops) == len(cases):
        raise CannotRun(next(iter(stops.values())))
    notes = (f"not tested: {label} {value} ({stop})" for value, stop in stops.items())
    backend.notes = [*backend.notes, *notes]
    return [value for value in cases if value not in stops]


def _stop(backend: Backend, case: Case) -> str | None:
    """Return why a step cannot run here. A step that merely fails can run, and the gate runs it."""
    if backend.unsupported(case):
        return None
    try:
        error = error_of(backend.forward, trial_batch(case, backend.capabilities, "cpu"))
    except CannotRun as stop:
        return str(stop)
    if isinstance(error, ModuleNotFoundError):
        return f"the target lacks a module: {located(error)}"
    return None
