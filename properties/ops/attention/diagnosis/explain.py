"""Put the evidence together. Where it fits nothing, no cause is given."""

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

# A failure that needs a hazard or extreme numbers is no mistake in the formula.
_DECISIVE = {*HAZARDS, *EXTREME_INPUTS, "empty-row", "repeated-page"} - {"shuffled_pages"}


def explain(
    tested: BackendUnderTest,
    case: Case,
    failure: Failure,
    similar: list[Case],
    needs: Collection[str],
    circumstance: Diagnosis,
) -> Diagnosis:
    """`similar` are larger cases that fail alike. The case passes without any one of `needs`."""
    symptom = SYMPTOMS[failure.code]
    locate = residual.name_token if tested.is_recorded else tokens.name_token
    decisive = circumstance.cause in _DECISIVE
    parts: list[Diagnosis] = []
    others = [] if decisive else [*_grown(tested, case), *similar]
    with suppress(Stopped, Inconclusive), room_for(case, tested.device):
        if case.property in ("life_cycle", "rope_write", "plan") or case.copies > 1:
            pass  # one plain step does not show these
        elif failure.code == "wrong-write":
            parts.append(_mistake_in_writes(tested, [case, *others]))
        elif symptom in ("output", "lse") and (runs := _outputs(tested, [case, *others])).failing:
            if not decisive:
                suspects = mistakes.suspects(case, failure, runs.failing)
                if failure.statistical:  # larger cases may fail for another, grosser reason
                    suspects = [each for each in suspects if each.reproduces(runs.failing[0])]
                parts.append(verdict_of(_best(suspects, runs)))
            if symptom == "output":
                if failure.row and not failure.statistical and case.inputs not in EXTREME_INPUTS:
                    parts.append(locate(tested, case, failure.row))
                if circumstance.cause is None and all(map(is_close, runs.failing)):
                    circumstance = IMPRECISE

    found = next((part.cause for part in parts if part.cause), None)
    lines = tuple(line for part in reversed(parts) for line in part.lines)
    # A small error that needs a mask or a score term may as well be a mistake in that.
    formula = any(FEATURES[name].options for name in FEATURES.keys() & set(needs))
    if circumstance is IMPRECISE and (found or formula):
        circumstance = Diagnosis()
    cause = circumstance.cause if decisive else found or circumstance.cause
    # Failing all else, an opt-in feature without which the case passes says where to look.
    cause = cause or next((name for name in RARE_FEATURES if name in needs), None)
    return Diagnosis(cause, lines + circumstance.lines)


def _grown(tested: BackendUnderTest, case: Case) -> list[Case]:
    """A shrunk case is too small to tell mistakes apart, so give it more queries and keys."""
    cases = []
    if case.excerpt:
        case = case.but(excerpt=None, inputs="peaked")
    for seed, (queries, keys) in enumerate(
        [(2, 0), (0, 0), (3, 6), (0, 9), (11, 12)], case.seed + 1
    ):
        seqs = [(q + queries, n + (keys if case.paged else queries)) for q, n in case.seqs]
        dense = seed % 2 or (keys and not queries)  # so a decode, too, meets dense numbers
        inputs = "peaked" if dense and case.inputs != "census" else case.inputs
        cases.append(case.but(seqs=tuple(seqs), seed=seed, inputs=inputs))
    for index in (1, 2, 3):
        # With a scale of 1, swapping the scales looks the same as ignoring one.
        scaled = cases[index].but(k_scale=0.3, v_scale=1.7)
        if case.quantized and not case.latent and not scaled.contradiction():
            cases[index] = scaled
    if 1 < case.topk_block < 8:  # in a block of two, ignoring the mask is seeing one key too far
        cases.append(cases[-1].but(topk_block=8))
    if case.effort >= 200:  # two are affordable, and dense values rule out the most mistakes
        cases = [cases[0], case.but(inputs="peaked", seed=case.seed + 2)]
    return [other for other in cases if not (other.contradiction() or tested.refusal(other))]


class _Runs(NamedTuple, Generic[T]):
    """Of several cases, each run as one plain step. There are none unless the first one fails."""

    failing: list[T]
    passing: list[T]
    poisoned: set[int]  # the failing ones in which a wider window reads poison, by index
    path: Callable[[T], object] = lambda run: None  # equal for runs that a kernel treats alike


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
    return verdict_of(_best(known, runs)[:1])


def _outputs(tested: BackendUnderTest, cases: list[Case]) -> _Runs[Observed]:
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


def _best(suspects: Iterable[Suspect[T]], runs: _Runs[T]) -> list[Suspect[T]]:
    """Returns the mistakes that reproduce the most failures, and at least two.

    A mistake may miss a quarter of them, as a kernel may have another fault too. It may not predict
    a failure where the kernel passed, unless that run took another path.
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
