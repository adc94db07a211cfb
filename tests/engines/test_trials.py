"""Trying a backend's steps leaves out only what lacks a library, and says so."""

import pytest

from kvgate import Backend, Capabilities, Case
from kvgate.core.errors import CannotRun, Violation
from kvgate.engines.trials import leave_out_compiled_kernels

FP8 = "float8_e4m3fn"


def tried(error, when):
    """Return a backend that raises `error` for the batches that `when` picks, after its trials."""

    class Partly(Backend):
        capabilities = Capabilities(kv_dtypes={"auto", FP8})

        def forward(self, batch):
            if when(batch):
                raise error
            return batch.output

    leave_out_compiled_kernels(backend := Partly(), Case())
    return backend


def test_a_cache_dtype_that_needs_a_library_is_left_out_with_a_note():
    backend = tried(CannotRun("no library"), lambda batch: batch.key_cache.itemsize == 1)
    assert backend.capabilities.kv_dtypes == {"auto"}
    assert backend.notes == [f"not tested: the cache dtype {FP8} (no library)"]


def test_a_prefill_that_needs_a_module_is_left_out_with_a_note():
    backend = tried(ModuleNotFoundError("cutlass"), lambda batch: batch.max_query_len > 1)
    assert backend.capabilities.max_query_len == 1
    assert backend.notes[0].startswith("not tested: prefills (the target lacks a module")


@pytest.mark.parametrize(
    ("error", "when"),
    [
        (AssertionError(), lambda batch: batch.max_query_len > 1),
        (AssertionError(), lambda batch: batch.key_cache.itemsize == 1),
        (Violation("out-of-bounds", "a read past the table", "kernel.py:1"), lambda batch: True),
    ],
)
def test_a_step_that_merely_fails_stays_declared(error, when):
    backend = tried(error, when)
    assert backend.capabilities == type(backend).capabilities
    assert not backend.notes


@pytest.mark.parametrize("error", [CannotRun("no library"), RuntimeError("no library")])
def test_a_backend_that_finishes_no_decode_cannot_run(error):
    with pytest.raises(CannotRun, match="no library"):
        tried(error, lambda batch: True)
