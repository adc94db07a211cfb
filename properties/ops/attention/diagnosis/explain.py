"""Explain a wrong output or write. No cause is named unless the evidence fits it."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.properties.checks.evaluate import room_for
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.formats.codec import Write
from kvgate.properties.judge.suspects import Suspect, verdict_of

from ..case import Case
from ..checks.step import Step
from ..features import FEATURES, RARE_FEATURES
from ..hazards import HAZARDS
from ..judge.judge import Observed
from . import mistakes, residual, tokens
from .output import IMPRECISE, is_close, sample_of

T = TypeVar("T")

# A failure that needs a hazard or extreme numbers does not come from a mistake in the formula.
_DECISIVE = {*HAZARDS, *EXTREME_INPUTS, "empty-row", "repeated-page"} - {"shuffled_pages"}


def explain(
    tested: BackendUnderTest,
    case: Case,
    failure: Failure,
    similar: list[Case],
    needs: Collection[str],
    circumstance: Diagnosis,
) -> Diagnosis:
    """Return the cause of a failure, or only what is known about it.

    `similar` holds larger cases that fail alike. The case passes without any one of `needs`.
    """
    symptom, decisive = SYMPTOMS[failure.code], circumstance.cause in _DECISIVE
    has_other_calls = case.property in ("life_cycle", "rope_write", "plan")
    is_one_step = not (has_other_calls or case.stands_for_more_sequences)
    cases = [case] if decisive else [case, *_grown(tested, case), *similar]
    mistake = token = Diagnosis()
    with suppress(Stopped, Inconclusive), room_for(case, tested.device):
        if is_one_step and failure.code == "wrong-write":
            mistake = _mistake_in_writes(tested, cases)
        elif is_one_step and symptom in ("output", "lse"):
            runs = _run_each(tested, cases)
            if runs.failing and not decisive:
                mistake = _mistake_in_outputs(case, failure, runs)
            if runs.failing and symptom == "output":
                token = _wrong_token(tested, case, failure)
                if circumstance.cause is None and all(map(is_close, runs.failing)):
                    circumstance = IMPRECISE

    found = mistake.cause or token.cause
    # A small error that needs a mask or a score term may be a mistake in that feature instead.
    formula = any(FEATURES[name].options for name in FEATURES.keys() & set(needs))
    if circumstance is IMPRECISE and (found or formula):
        circumstance = Diagnosis()
    cause = circumstance.cause if decisive else found or circumstance.cause
    # As a last resort, name an opt-in feature without which the case passes.
    cause = cause or next((name for name in RARE_FEATURES if name in needs), None)
    return Diagnosis(cause, token.lines + mistake.lines + circumstance.lines)


def _wrong_token(tested: BackendUnderTest, case: Case, failure: Failure) -> Diagnosis:
    if not failure.row or failure.statistical or case.inputs in EXTREME_INPUTS:
        return Diagnosis()
    if tested.is_recorded:
        return residual.from_step(Step(tested, case).run(), failure.row)
    return tokens.name_token(tested, case, failure.row)


def _grown(tested: BackendUnderTest, case: Case) -> list[Case]:
    """Return the case with more queries and keys. A shrunk case cannot tell mistakes apart."""
    cases = []
    if case.excerpt:
        case = case.but(excerpt=None, inputs="peaked")
    growth = [(2, 0), (0, 0), (3, 6), (0, 9), (11, 12)]
    for seed, (queries, keys) in enumerate(growth, case.seed + 1):
        seqs = [(q + queries, n + (keys if case.paged else queries)) for q, n in case.seqs]
        dense = seed % 2 or (keys and not queries)  # A decode gets dense numbers too.
        inputs = "peaked" if dense and case.inputs != "census" else case.inputs
        cases.append(case.but(seqs=tuple(seqs), seed=seed, inputs=inputs))
    for index in (1, 2, 3):
        # With a scale of 1, swapping the scales looks the same as ignoring one.
        scaled = cases[index].but(k_scale=0.3, v_scale=1.7)
        if case.quantized and not case.latent and not scaled.contradiction():
            cases[index] = scaled
    if 1 < case.topk_block < 8:  # In a block of two, ignoring the mask looks like an off-by-one.
        cases.append(cases[-1].but(topk_block=8))
    if case.causal_flags:  # With the other flag first, a key is leaked instead of dropped.
        cases.append(cases[-1].but(first_is_causal=not case.first_is_causal))
    if case.effort >= 200:  # Only two runs are affordable, and dense values rule out the most.
        cases = [cases[0], case.but(inputs="peaked", seed=case.seed + 2)]
    return [other for other in cases if not (other.contradiction() or tested.refusal(other))]


class _Runs(NamedTuple, Generic[T]):
    """The results of several cases, each run as one step. It is empty if the first case passes."""

    failing: list[T]
    passing: list[T]
    poisoned: set[int]  # the indices of the failing runs in which too wide a window reads poison
    path: Callable[[T], object] = lambda run: None  # It is equal for runs on the same code path.


def _mistake_in_writes(tested: BackendUnderTest, cases: list[Case]) -> Diagnosis:
    """Name the narrowest of a cache format's mistakes that reproduces the writes of these cases."""
    runs = _Runs[list[Write]]([], [], set())
    known: tuple[Suspect[list[Write]], ...] = ()
    for case in cases:
        step = Step(tested, case)
        with suppress(Stopped):
            step.run(attend=False)
        if any(failure.code == "wrong-write" for failure in step.failures):
            runs.failing.append(list(step.writes.made.values()))
            known = known or tuple(step.placed.codecs["key"].mistakes())
        if not runs.failing:
            break
    return verdict_of(_best_fitting(known, runs)[:1])


def _mistake_in_outputs(case: Case, failure: Failure, runs: _Runs[Observed]) -> Diagnosis:
    suspects = mistakes.suspects(case, failure, runs.failing)
    if failure.statistical:  # The larger cases may fail for another, grosser reason.
        suspects = [each for each in suspects if each.reproduces(runs.failing[0])]
    return verdict_of(_best_fitting(suspects, runs))


def _run_each(tested: BackendUnderTest, cases: list[Case]) -> _Runs[Observed]:
    runs = _Runs[Observed]([], [], set(), _is_decode)
    for case in cases:
        step = Step(tested, case)
        with suppress(Stopped):
            found = step.run().judge().failures
            # With one key, a wrong score shows only in the LSE.
            if wrong := next((failure for failure in found if failure.row), None):
                if HAZARDS["nan_expired"].applies(case):
                    runs.poisoned.add(len(runs.failing))
                runs.failing.append(sample_of(step.observed, wrong))
            elif not found:
                runs.passing.append(sample_of(step.observed, None))
        if not runs.failing:
            break
    return runs


def _best_fitting(suspects: Iterable[Suspect[T]], runs: _Runs[T]) -> list[Suspect[T]]:
    """Return the mistakes that reproduce the most failing runs, if that is two runs or more.

    A mistake may miss a quarter of those runs, as a kernel may have a second fault. It must not
    predict a failure where the kernel passed, unless that run took another code path.
    """
    best, most = list[Suspect[T]](), 2
    for suspect in suspects:
        agreeing, disagree = list[T](), 0
        for index, run in enumerate(runs.failing):
            if suspect.reproduces(run):
                agreeing.append(run)
            elif index not in runs.poisoned:
                disagree += 1
            if 4 * disagree > len(runs.failing):
                break
        if len(agreeing) >= most and len(agreeing) >= 3 * disagree:
            paths = {runs.path(run) for run in agreeing}
            if all(suspect.reproduces(run) for run in runs.passing if runs.path(run) in paths):
                best = [*best, suspect] if len(agreeing) == most else [suspect]
                most = len(agreeing)
    return best


def _is_decode(observed: Observed) -> bool:
    return all(len(sequence.query) <= 1 for sequence in observed.problem.sequences)
