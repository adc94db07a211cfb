"""Put the evidence together. Where it fits nothing, no cause is given."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure, Row
from kvgate.core.vocabulary import EXTRAS, EXTREME_INPUTS
from kvgate.properties.checks.attention import judge_step
from kvgate.properties.checks.evaluate import room_for
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.diagnosis import mistakes
from kvgate.properties.diagnosis.tokens import name_token
from kvgate.properties.diagnosis.write_mistakes import WRITE_MISTAKES
from kvgate.properties.spec.case import Case
from kvgate.properties.spec.hazards import HAZARDS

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
)
_IMPRECISE = Diagnosis(
    "precision", ("the error is small: something is rounded more coarsely than declared",)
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
    # A failure that needs a hazard or extreme numbers is no mistake in the formula.
    decisive = circumstance.cause in {*HAZARDS, *EXTREME_INPUTS, "empty-row"} - {"shuffled_pages"}
    parts: list[Diagnosis] = []
    single = case.property not in ("life_cycle", "rope_write")
    with suppress(Stopped, Inconclusive), room_for(case, tested.device):
        if single and (failure.code == "wrong-write" or symptom in ("output", "lse")):
            others = [] if decisive else [*_grown(tested, case), *similar]
            failing, passing = _evidence(tested, [case, *others], failure)
            if failing and (failure.code == "wrong-write" or not decisive):
                suspects = _suspects(failure, failing)
                if failure.statistical:  # larger cases may fail for another, grosser reason
                    suspects = [mistake for mistake in suspects if mistake.reproduces(failing[0])]
                parts.append(_best(suspects, failing, passing))
            if failing and symptom == "output":
                if failure.row and not failure.statistical and case.inputs not in EXTREME_INPUTS:
                    parts.append(locate(tested, case, failure.row))
                if circumstance.cause is None and all(map(_close, failing)):
                    circumstance = _IMPRECISE

    found = next((part.cause for part in parts if part.cause), None)
    lines = tuple(line for part in reversed(parts) for line in part.lines)
    if found and circumstance is _IMPRECISE:
        return Diagnosis(found, lines)
    cause = circumstance.cause if decisive else found or circumstance.cause
    # Failing all else, an opt-in feature without which the case passes says where to look.
    cause = cause or next((name for name in EXTRAS if name in needs), None)
    return Diagnosis(cause, lines + circumstance.lines)


def _grown(tested: BackendUnderTest, case: Case) -> list[Case]:
    """A shrunk case is too small to tell mistakes apart, so give it more queries and keys."""
    cases = []
    for seed, (queries, keys) in enumerate(
        [(2, 0), (0, 0), (3, 6), (0, 9), (11, 12)], case.seed + 1
    ):
        seqs = [(q + queries, n + (keys if case.paged else queries)) for q, n in case.seqs]
        inputs = "peaked" if seed % 2 and case.inputs != "census" else case.inputs
        cases.append(case.but(seqs=tuple(seqs), seed=seed, inputs=inputs))
    if case.fp8 and case.scaling == "tensor" and not case.latent:
        # With a scale of 1, swapping the scales looks the same as ignoring one.
        cases[1:4] = [other.but(k_scale=0.3, v_scale=1.7) for other in cases[1:4]]
    cases = [other for other in cases if not (other.contradiction() or tested.refusal(other))]
    return cases if case.effort < 200 else cases[:1]


def _evidence(
    tested: BackendUnderTest, cases: list[Case], failure: Failure
) -> tuple[list[Step], list[Step]]:
    """Which cases fail alike in one plain step, and which pass. None, unless the first fails."""
    writes = failure.code == "wrong-write"
    failing: list[Step] = []
    passing: list[Step] = []
    for case in (case for case in cases if not case.script):
        step = Step(tested, case)
        try:
            found = step.run(attend=False).failures if writes else judge_step(step.run()).failures
        except Stopped:
            found = step.failures
        # With one key, a wrong score shows only in the LSE.
        if any(own.code == failure.code if writes else own.row for own in found):
            failing.append(step)
        elif not writes and not found and step.attended:
            passing.append(step)
        if not failing:
            return [], []
    return failing, passing


def _suspects(failure: Failure, failing: list[Step]) -> Iterable[mistakes.Mistake]:
    if failure.code == "wrong-write":
        return WRITE_MISTAKES
    of_lse = mistakes.LSE_MISTAKES if failure.code == "wrong-lse" else ()
    return [*of_lse, *mistakes.OUTPUT_MISTAKES, *mistakes.fitted(failing)]


def _best(known: Iterable[mistakes.Mistake], failing: list[Step], passing: list[Step]) -> Diagnosis:
    """The mistake that reproduces the most failures, if it misses no more than a quarter."""
    best, most = Diagnosis(), 0
    for mistake in known:
        agree = disagree = 0
        for step in failing:
            if mistake.reproduces(step):
                agree += 1
            elif not HAZARDS["nan_expired"].applies(step.case):  # a wider window reads poison there
                disagree += 1
            if 4 * disagree > len(failing):
                break
        # A kernel may err on one path only, so passing cases count against a mistake, but lightly.
        likely = agree > most and agree >= 3 * disagree
        if likely and agree >= sum(not mistake.reproduces(step) for step in passing):
            most = agree
            best = Diagnosis(mistake.cause, (f"reproduced by this mistake: {mistake.says}",))
    return best


def _close(step: Step) -> bool:
    truth = step.expected.output
    return bool((step.output - truth).norm() < 0.03 * truth.norm())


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
    if failure.code == "bits-changed":
        return because("not-bitwise", f"the backend declares bitwise={{{case.property!r}}}")
    return _IMPRECISE if failure.statistical else Diagnosis()
