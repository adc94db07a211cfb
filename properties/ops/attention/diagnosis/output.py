"""Diagnose an output from the data alone, with no further call of the kernel."""

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.properties.judge.suspects import verdict_of

from ..case import Case
from ..judge.judge import Observed, judge
from ..judge.sampling import sampled_tokens
from . import mistakes, residual

_SCORES = 2**20  # Each known mistake is tried on a sample of about this many scores.
IMPRECISE = Diagnosis(
    "precision", ("the error is small: something is rounded more coarsely than declared",)
)


def sample_of(observed: Observed, failure: Failure | None) -> Observed:
    """Return the failing query, with as many others as every mistake can cheaply be tried on."""
    problem = observed.problem
    if problem.scores <= _SCORES:
        return observed
    first = [problem.token(failure.row)] if failure and failure.row else []
    return observed.with_tokens(sampled_tokens(problem, _SCORES, first))


def is_close(observed: Observed) -> bool:
    truth = observed.expected.output
    return bool((observed.values() - truth).norm() < 0.03 * truth.norm())


def diagnose(
    observed: Observed, case: Case, failure: Failure, slot_of: residual.SlotOf
) -> Diagnosis:
    if failure.row is None or failure.code in ("non-finite-output", "unwritten-output"):
        return Diagnosis()
    token, sample = Diagnosis(), sample_of(observed, failure)
    if not sample.expected.output.isfinite().all():  # Ignoring a NaN input is not a mistake.
        return Diagnosis()
    if SYMPTOMS[failure.code] == "output":
        token = residual.from_output(observed, failure.row, slot_of, case.page_size)
    if judge(*sample).failures:  # A passing sample would match any mistake that changes nothing.
        suspects = mistakes.suspects(case, failure, [sample])
        found = verdict_of([each for each in suspects if each.reproduces(sample)])
        if found.lines:
            return Diagnosis(found.cause or token.cause, token.lines + found.lines)
    return IMPRECISE if failure.code == "imprecise-output" and not token.cause else token
