"""`kvgate.check_case`: one case against one backend, for a Hypothesis test."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import hypothesis
from hypothesis.errors import InvalidArgument

from kvgate import interpreter
from kvgate.adapters.loading import backend_of
from kvgate.core.errors import Mismatch
from kvgate.core.verdict import Verdict
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.operations import mismatch, why_not
from kvgate.properties.search.required import required
from kvgate.properties.spec import coverage
from kvgate.properties.spec.case import BaseCase
from kvgate.reports import findings
from kvgate.runner.result import Finding
from kvgate.runner.triage.investigation import Investigator
from kvgate.runner.workers import protocol
from kvgate.runner.workers.answers import InProcess, verdict_on
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.server import choose_device
from kvgate.testing.defaults import poisoned_scratch, torch_defaults

_DEFAULT_DEADLINE = timedelta(milliseconds=200)
_SUSPICIOUS_MARGIN = 0.85  # Sound kernels use less of any limit than this.
_SHRINK_SECONDS = 15.0
_WITHOUT_GAPS: set[tuple[type, object, str]] = set()  # backend, declaration and property


def check_case(backend: Any, case: BaseCase, *, device: str = "auto") -> None:
    """Run a case in this process, and raise `kvgate.Mismatch` if the backend gets it wrong.

    `backend` is a `Backend`, its class, a gated function or a target's name. A case that the
    backend refuses, or that proves nothing, is rejected if Hypothesis drew it, and otherwise raises
    a ValueError. On a CPU, this makes the process interpret its Triton kernels.
    """
    __tracebackhide__ = True
    if not isinstance(case, BaseCase):
        raise TypeError(f"check_case takes a backend and then a kvgate.Case, not {case!r}")
    with _outside_the_default_deadline(), torch_defaults():
        tested = _tested(backend, str(device))
        if reason := case.contradiction() or next(
            iter(tested.capabilities.reasons_against(case)), None
        ):
            raise ValueError(f"{case} does not fit the backend: {reason}")
        reason = why_not(tested.backend, case.property)
        for each in () if reason else (*case.history, case.but(history=())):
            with poisoned_scratch(tested.device):
                verdict = verdict_on(tested, each)
            if verdict.failures:
                raise Mismatch(_report(tested, Finding(each, verdict.failures[0], original=each)))
            reason = verdict.reason
            _guide_hypothesis(verdict)
        if reason and hypothesis.currently_in_test_context():
            _refuse_a_gap(tested, case)
        if reason and _is_searching():
            hypothesis.event(f"kvgate did not judge a case: {reason}")
            hypothesis.reject()
        if reason:
            raise ValueError(f"{case} was not checked: {reason}")


def _tested(given: Any, wanted: str) -> BackendUnderTest:
    device = choose_device(wanted, worker=None)
    if device == "cpu" and ("triton" in sys.modules or isinstance(given, str)):
        interpreter.enable_if_installed()
    backend = backend_of(given)
    if problem := mismatch(backend):
        raise ValueError(problem)
    return BackendUnderTest(backend, backend.capabilities, device)


def _refuse_a_gap(tested: BackendUnderTest, case: BaseCase) -> None:
    """Raise a ValueError if `unsupported` refuses, in every form, something that is declared.

    Hypothesis would otherwise reject each such case, and pass on the others.
    """
    main = operations.must_cover_each_value(operations.applicable(tested.backend))
    property = case.property if case.property in main else main[0]
    key = type(tested.backend), tested.capabilities, property
    if key in _WITHOUT_GAPS or not tested.refusal(case):
        return
    found = required(tested.capabilities, tested.refusal, property, every_value=True, layers=[])
    refused = {requirement: why for requirement, why in found.requirements.items() if why}
    if refused:
        raise ValueError(coverage.in_words(refused)[0])
    _WITHOUT_GAPS.add(key)


def _guide_hypothesis(verdict: Verdict) -> None:
    """If a case passed only narrowly, ask Hypothesis to look for worse ones near it.

    Other cases are not reported, since Hypothesis spends half its examples near the best one.
    """
    closest = max(verdict.margins.values(), default=0)
    if _is_searching() and verdict.status == "passed" and closest > _SUSPICIOUS_MARGIN:
        with suppress(InvalidArgument):  # A test that checks several cases can report only one.
            hypothesis.target(closest, label="kvgate: error over its limit")


def _is_searching() -> bool:
    """Return whether Hypothesis is still searching or shrinking, and will not show this case."""
    if not hypothesis.currently_in_test_context():
        return False
    return not hypothesis.control.current_build_context().is_final


def _was_drawn() -> bool:
    """Return whether Hypothesis drew the case, and the test's author did not write it."""
    if not hypothesis.currently_in_test_context():
        return False
    return bool(hypothesis.control.current_build_context().data.nodes)


def _report(tested: BackendUnderTest, finding: Finding) -> str:
    """Return the failure in words. Only the final case is diagnosed, as that takes more runs.

    Hypothesis shrinks the choices that a case was drawn from, so an edge case or a sweep stays as
    large as it was drawn. The gate's own shrinker goes on from there.
    """
    if not _is_searching():
        with poisoned_scratch(tested.device), Pool(workers=InProcess(tested)) as pool:
            investigator = Investigator(pool, protocol.Target(), tested.capabilities.simplest())
            if _was_drawn():
                investigator.shrink(finding, (), time.monotonic() + _SHRINK_SECONDS)
            investigator.examine(finding, [])
    return "FAIL  " + "\n".join(
        [*findings.described(finding), f"  {findings.as_case_file(finding)}"]
    )


@contextmanager
def _outside_the_default_deadline() -> Iterator[None]:
    """Keep this block out of the default deadline, as compiling would make a test seem flaky.

    A deadline that the test sets itself still applies.
    """
    in_test = hypothesis.currently_in_test_context()
    if not in_test or hypothesis.settings().deadline != _DEFAULT_DEADLINE:
        yield
        return
    # Hypothesis has no public way to stop its clock, but leaves out the time of garbage collection.
    counter: Any = sys.modules.get("hypothesis.internal.conjecture.junkdrawer")
    uncounted, start = getattr(counter, "_gc_cumulative_time", None), time.perf_counter()
    if uncounted is None:
        warnings.warn(
            "kvgate cannot stop this version of Hypothesis's clock while a kernel compiles: give "
            "the test @settings(deadline=None)",
            stacklevel=4,
        )
    try:
        yield
    finally:
        if uncounted is not None:
            counter._gc_cumulative_time = uncounted + time.perf_counter() - start
