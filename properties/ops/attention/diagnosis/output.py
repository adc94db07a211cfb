"""Diagnose an output from the data alone, with no further call of the kernel."""

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.properties.judge.suspects import verdict_of

from ..case import Case
from ..judge.judge import Observed, judge
from ..judge.sampling import sampled_tokens
from . import mistakes, residual

_SCORES = 2**20  # that each known mistake is tried on
IMPRECISE = Diagnosis(
    "precision", ("the error is small: something is rounded more coarsely than declared",)
)


def sample_of(observed: Observed, failure: Failure | None) -> Observed:
    """The failing query, and as many others as it is cheap to try every mistake on."""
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
    if not sample.expected.output.isfinite().all():  # ignoring a NaN input is no mistake
        return Diagnosis()
    if SYMPTOMS[failure.code] == "output":
        token = residual.from_output(observed, failure.row, slot_of, case.page_size)
    if judge(*sample).failures:  # otherwise a mistake that changes nothing would reproduce it
        suspects = mistakes.suspects(case, failure, [sample])
        found = verdict_of([each for each in suspects if each.reproduces(sample)])
        if found.lines:
            return Diagnosis(found.cause or token.cause, token.lines + found.lines)
    return IMPRECISE if failure.code == "imprecise-output" and not token.cause else token
