"""Put the evidence together. Where it fits nothing, no cause is given."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure, Row
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.properties.checks.evaluate import evaluate, room_for
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.diagnosis import mistakes
from kvgate.properties.diagnosis.mistakes import Suspect
from kvgate.properties.diagnosis.output import IMPRECISE, is_close, sample_of
from kvgate.properties.diagnosis.packed_mistakes import PACKED_MISTAKES
from kvgate.properties.diagnosis.tokens import name_token
from kvgate.properties.diagnosis.write_mistakes import WRITE_MISTAKES
from kvgate.properties.features import FEATURES, RARE_FEATURES
from kvgate.properties.judge.judge import Observed
from kvgate.properties.spec.case import Case
from kvgate.properties.spec.hazards import HAZARDS

T = TypeVar("T")

# Failures whose own message is the explanation.
_EVIDENT = (
    "stray-write",
    "out-of-bounds",
    "race",
    "modified-input",
    "unwritten-output",
    "bad-return",
    "raised",
    "wrong-copy",
    "wrong-rotation",
    "wrong-merge",
    "wrong-logits",
    "wrong-selection",
    "wrong-entry",
)


def explain(
    tested: BackendUnderTest,
    case: Case,
    failure: Failure,
    similar: list[Case],
    needs: list[str],
    locate: Callable[[BackendUnderTest, Case, Row], Diagnosis] = name_token,
) -> Diagnosis:
    """`similar` are larger cases that fail alike; the case passes without any of `needs`."""
    circumstance, symptom = _circumstance(case, failure, needs), SYMPTOMS[failure.code]
    if circumstance.cause == "stale_ids" and _fails_on_shared_pages(tested, case):
        words = "it happens when the table names a page twice, by a stale id or a shared prefix"
        return Diagnosis("repeated-page", (words,))
    # A failure that needs a hazard or extreme numbers is no mistake in the formula.
    decisive = circumstance.cause in {*HAZARDS, *EXTREME_INPUTS, "empty-row"} - {"shuffled_pages"}
    parts: list[Diagnosis] = []
    others = [] if decisive else [*_grown(tested, case), *similar]
    with suppress(Stopped, Inconclusive), room_for(case, tested.device):
        if case.property in ("life_cycle", "rope_write", "plan") or case.copies > 1:
            pass  # one plain step does not show these
        elif failure.code == "wrong-write":
            known = PACKED_MISTAKES if case.row_format else WRITE_MISTAKES
            parts.append(_best(known, _writes(tested, [case, *others])))
        elif symptom in ("output", "lse") and (runs := _outputs(tested, [case, *others])).failing:
            if not decisive:
                suspects = mistakes.suspects(case, failure, runs.failing)
                if failure.statistical:  # larger cases may fail for another, grosser reason
                    suspects = [each for each in suspects if each.reproduces(runs.failing[0])]
                parts.append(_best(suspects, runs))
            if symptom == "output":
                if failure.row and not failure.statistical and case.inputs not in EXTREME_INPUTS:
                    parts.append(locate(tested, case, failure.row))
                if circumstance.cause is None and all(map(is_close, runs.failing)):
                    circumstance = IMPRECISE

    found = next((part.cause for part in parts if part.cause), None)
    lines = tuple(line for part in reversed(parts) for line in part.lines)
    # A small error that needs a mask or a score term may as well be a mistake in that.
    formula = any(FEATURES[name].options for name in FEATURES.keys() & needs)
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
    if case.fp8 and case.scaling == "tensor" and not case.latent:
        # With a scale of 1, swapping the scales looks the same as ignoring one.
        cases[1:4] = [other.but(k_scale=0.3, v_scale=1.7) for other in cases[1:4]]
    if case.effort >= 200:  # two are affordable, and dense values rule out the most mistakes
        cases = [cases[0], case.but(inputs="peaked", seed=case.seed + 2)]
    return [other for other in cases if not (other.contradiction() or tested.refusal(other))]


class _Runs(NamedTuple, Generic[T]):
    """Of several cases, each run as one plain step. There are none unless the first one fails."""

    failing: list[T]
    passing: list[T]
    poisoned: set[int]  # the failing ones in which a wider window reads poison, by index
    path: Callable[[T], object] = lambda run: None  # equal for runs that a kernel treats alike


def _writes(tested: BackendUnderTest, cases: list[Case]) -> _Runs[Step]:
    runs = _Runs[Step]([], [], set())
    for case in cases:
        step = Step(tested, case)
        with suppress(Stopped):
            step.run(attend=False)
        if any(failure.code == "wrong-write" for failure in step.failures):
            runs.failing.append(step)
        if not runs.failing:
            break
    return runs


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


def _best(suspects: Iterable[Suspect[T]], runs: _Runs[T]) -> Diagnosis:
    """The mistake that reproduces the most failures, and at least two.

    It may miss a quarter of them, as a kernel may have another fault too. It may not predict a
    failure where the kernel passed, unless that run took another path.
    """
    best, most = Diagnosis(), 1
    for suspect in suspects:
        agreeing, disagree = list[T](), 0
        for index, run in enumerate(runs.failing):
            if suspect.reproduces(run):
                agreeing.append(run)
            elif index not in runs.poisoned:
                disagree += 1
            if 4 * disagree > len(runs.failing):
                break
        if len(agreeing) > most and len(agreeing) >= 3 * disagree:
            paths = {runs.path(run) for run in agreeing}
            if all(suspect.reproduces(run) for run in runs.passing if runs.path(run) in paths):
                best, most = suspect.diagnosis(), len(agreeing)
    return best


def _is_decode(observed: Observed) -> bool:
    return all(len(sequence.query) <= 1 for sequence in observed.problem.sequences)


def _fails_on_shared_pages(tested: BackendUnderTest, case: Case) -> bool:
    """Stale ids name a live page a second time. So does a shared prefix, with no stale column."""
    queries, keys = max(case.seqs)
    seqs = [(queries, keys + case.page_size)] * 2
    plain = case.but(seqs=seqs, hazards=[name for name in case.hazards if name != "stale_ids"])
    shared = plain.but(hazards=[*plain.hazards, "shared_prefix"])
    return [evaluate(tested, x).status for x in (plain, shared)] == ["passed", "failed"]


def _circumstance(case: Case, failure: Failure, needs: list[str]) -> Diagnosis:
    """What can be said from the things that the failure depends on."""

    def because(cause: str, words: str) -> Diagnosis:
        return Diagnosis(cause, (words,))

    has_minus_one = {"padding", "skipped_slots", "empty rows"} & {*needs} or not case.keys
    if failure.code == "stray-write" and has_minus_one and "short_slot_mapping" not in needs:
        return because("negative-slot", "a row whose slot is -1 must write nothing")
    if failure.code == "stray-write" and case.shares_cache:
        return because("shared-cache", "a layer that shares another's cache must write nothing")
    hazards = [name for name in HAZARDS if name in needs]
    if hazards:
        name = max(hazards, key=lambda name: name != "shuffled_pages")
        hint = ": an index is too narrow" if HAZARDS[name].kind == "addresses" else ""
        return because(name, f"it happens only when {HAZARDS[name].means}{hint}")
    if failure.row and case.seqs[failure.row.seq][1] == 0:
        return because(
            "empty-row", "a row with no keys must give output 0 and LSE -inf (or its sink)"
        )
    if "copies" in needs:
        rows = case.copies * case.tokens
        return because("many-rows", f"it happens only in a large batch: this has {rows:,} rows")
    if "plan" in needs:
        return because("reused-plan", "it happens only when a plan is made apart, or used again")
    if "base_2" in needs:
        return because("lse-base-2", "it happens only when the LSEs are in base 2")
    if failure.code in _EVIDENT:
        return Diagnosis(failure.code)
    if case.inputs in EXTREME_INPUTS and "inputs" in needs:
        return because(case.inputs, f"it happens only with {EXTREME_INPUTS[case.inputs]}")
    if case.property == "rope_write":
        return because("rope_write", "the cache must hold the key as it is after the rotation")
    if case.property == "fused_step":
        return because("fused-step", "it happens only in the fused call")
    if case.property in ("reuse", "life_cycle"):
        return because(
            "stale-state", "it happens only after another step has used the same buffers"
        )
    if case.property == "new_values":
        return because(
            "stale-values", "it uses an earlier call's numbers, or does not keep to the stream"
        )
    if failure.code == "bits-changed":
        return because("not-bitwise", f"the backend declares bitwise={{{case.property!r}}}")
    return IMPRECISE if failure.statistical else Diagnosis()
