"""Measure what a failing case got wrong, so that the failure can be told from another one.

Two things are measured. The fingerprint shows whether one case is wrong in the same way in two
runs. The size says how much of the error is left once the known mistakes are allowed for, and it
can be compared between cases.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kvgate.core.verdict import GROSS, SYMPTOMS, Evidence, Failure, Verdict
from kvgate.properties.checks.evaluate import confirmations, evaluate, plain_evidence, with_evidence
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.compare import BROKEN, Errors

from ..case import Case
from ..checks.step import Step
from ..judge.judge import OUTPUT_POISON, Observed, judge
from ..judge.statistics import statistical_limit
from ..mistake import Mistake
from ..problem import Problem, Sequence
from . import mistakes

# In a step with more scores, only every n-th query is measured. Stored files depend on this number.
_MOST_SCORES = 2**23
_LEAST_SIZE = 1e-6  # An error that only the statistical tests see is given this size.
_MOST_COMBINATIONS = 64  # At most this many combinations of known mistakes are tried.


def evaluate_with_evidence(tested: BackendUnderTest, case: Case) -> Verdict:
    """Return the case's verdict, with the evidence of each failure.

    A known mistake may leave an error that only the statistical tests see. As in any other case,
    that may be chance, so it stands only if the mistake leaves one on fresh values too.
    """
    verdict = _evaluated(tested, case)
    if tested.known_causes and _sizes(verdict) == {_LEAST_SIZE}:
        fresh = (_evaluated(tested, other) for other in confirmations(case))
        if any(_sizes(each) == {0} for each in fresh):
            return with_evidence(verdict, lambda x: Evidence(plain_evidence(x).fingerprint, 0.0))
    return verdict


def _evaluated(tested: BackendUnderTest, case: Case) -> Verdict:
    collector = _Collector(tested.known_causes)
    verdict = evaluate(replace(tested, after_call=collector.after_call), case)
    return with_evidence(verdict, collector.evidence)


def _sizes(verdict: Verdict) -> set[float]:
    return {plain_evidence(failure).size for failure in verdict.failures}


class _Collector:
    """An observer of one case's calls, which then gives the evidence for each of its failures."""

    def __init__(self, known_causes: Collection[str]) -> None:
        self._causes = known_causes
        self._outputs: list[tuple[Case, Observed]] = []
        self._write_evidence: Evidence | None = None

    def after_call(self, step: Step) -> None:
        if step.attended and not any(step.output is seen.output for _, seen in self._outputs):
            self._outputs.append((step.case, step.observed))
        if self._write_evidence is None and any(x.code == "wrong-write" for x in step.failures):
            self._write_evidence = _write_evidence(step, self._causes)

    def evidence(self, failure: Failure) -> Evidence:
        if failure.code == "wrong-write" and self._write_evidence:
            return self._write_evidence
        if SYMPTOMS[failure.code] in ("output", "lse", "bits") and self._outputs:
            return _output_evidence(self._outputs, failure, self._causes)
        return plain_evidence(failure)


def _output_evidence(
    outputs: list[tuple[Case, Observed]], failure: Failure, causes: Collection[str]
) -> Evidence:
    """Measure a case's outputs. If it made several calls, the first wrong one is fingerprinted."""
    errors = (_errors_in(_every_nth_query(observed)) for _, observed in outputs)
    first = next((each for each in errors if each.excess.any()), None)
    measured = (_unexplained(case, observed, causes) for case, observed in outputs)
    sizes = [size for size in measured if size is not None]
    if not sizes:  # No sequence is wrong by itself, or the wrong rows were not measured.
        slight = failure.statistical or failure.code in ("bits-changed", "answer-changed")
        sizes = [_LEAST_SIZE if slight else GROSS]
    return Evidence(first.fingerprint() if first else (), max(sizes))


def _every_nth_query(observed: Observed) -> Observed:
    step = 1 + observed.problem.scores // _MOST_SCORES
    return observed.with_tokens(torch.arange(len(observed.output) - 1, -1, -step).flip(0))


def _errors_in(observed: Observed) -> Errors:
    """Return the errors of an output. Any LSE counts as one more channel."""
    problem, expected, got = observed.problem, observed.expected, observed.values()
    wanted, limit = expected.output, expected.limit
    if problem.data == "random":
        limit = torch.minimum(limit, statistical_limit(problem, expected))
    # The limits are sized for the right answer. A wrong answer's rounding grows with its own size.
    noise = limit + (observed.roundoff.output + observed.roundoff.weights) * got.abs()
    if observed.lse is not None:
        got = torch.cat([got, observed.lse[..., None]], -1)
        wanted = torch.cat([wanted, expected.lse], -1)
        limit, noise = (torch.cat([x, expected.lse_limit], -1) for x in (limit, noise))
    return _past_limit(got, wanted, limit, noise)


def _past_limit(got: Tensor, wanted: Tensor, limit: Tensor | float, noise: Tensor) -> Errors:
    error = torch.where(got == wanted, 0, got - wanted)
    broken = ~error.isfinite() | ((got == OUTPUT_POISON) & (error != 0))
    return Errors.past(limit, error, noise, broken)


def _unexplained(case: Case, observed: Observed, causes: Collection[str]) -> float | None:
    """Return the largest error that no known mistake accounts for, or None if nothing is wrong.

    Each sequence is taken alone, since a kernel may make a mistake in its decodes only. A slight
    error may show only in the statistics of the whole batch.
    """
    known = [mistake for mistake in mistakes.fixed_mistakes(case) if mistake.cause in causes]
    tried, batch = _combinations(known), _every_nth_query(observed)
    sizes = []
    for seq, alone in _each_sequence(batch):
        if judge(*alone).failures:
            expired_keys = case.expired_pages(seq) * case.page_size
            sizes.append(min(_size_under(each, alone, expired_keys) for each in [None, *tried]))
    if not sizes and judge(*batch).failures:
        return 0.0 if any(mistakes.reproduces(each, batch) for each in tried) else _LEAST_SIZE
    return max(sizes, default=None)


def _each_sequence(observed: Observed) -> Iterator[tuple[int, Observed]]:
    start = 0
    for seq, sequence in enumerate(observed.problem.sequences):
        tokens = torch.arange(start, start + len(sequence.query))
        start += len(tokens)
        if len(tokens):
            alone = observed.with_tokens(tokens)
            yield seq, alone._replace(problem=replace(alone.problem, sequences=[sequence]))


def _combinations(known: list[Mistake]) -> list[Mistake]:
    """Return each way to make some of these mistakes at once, with at most one of each cause."""
    causes = dict.fromkeys(mistake.cause for mistake in known)
    choices = ([None, *(each for each in known if each.cause == cause)] for cause in causes)
    chosen = ([*filter(None, choice)] for choice in itertools.product(*choices))
    return [_together(some) for some in itertools.islice(chosen, _MOST_COMBINATIONS) if some]


def _together(some: list[Mistake]) -> Mistake:
    def change(problem: Problem, sequence: Sequence) -> Sequence:
        for mistake in some:
            sequence = mistake.change(problem, sequence)
        return sequence

    return some[0]._replace(change=change)


def _size_under(mistake: Mistake | None, alone: Observed, expired_keys: int) -> float:
    """Return how far a wrong sequence is from what the oracle gives when it makes `mistake`."""
    (sequence,) = alone.problem.sequences
    if mistake:
        changed = mistake.change(alone.problem, sequence)
        read = changed.without_unseen_keys().key_pos
        # An expired page holds other numbers than the oracle's, so no answer can be predicted.
        if (read < expired_keys).any() or mistakes.reproduces(mistake, alone):
            return 0.0
        alone = alone._replace(problem=replace(alone.problem, sequences=[changed]))
    worst = float(_errors_in(alone).excess.abs().max())
    largest_value = float(sequence.value.abs().max()) if sequence.value.numel() else 0.0
    if worst >= min(largest_value, BROKEN):
        return GROSS
    return max(_LEAST_SIZE, float(f"{worst / largest_value:.2g}"))


def _write_evidence(step: Step, causes: Collection[str]) -> Evidence:
    codecs, writes = step.writes.codecs, step.writes.made
    got = torch.cat([codecs[part].dequantized(x.stored) for part, x in writes.items()], -1).double()
    wanted = torch.cat([codecs[part].dequantized(x) for part, x in step.writes.held.items()], -1)
    fingerprint = _past_limit(got, wanted.double(), 0.0, 2.0**-20 * got.abs()).fingerprint()
    known = (mistake for mistake in codecs["key"].mistakes() if mistake.cause in causes)
    explained = any(mistake.reproduces(list(writes.values())) for mistake in known)
    return Evidence(fingerprint, 0.0 if explained else GROSS)
