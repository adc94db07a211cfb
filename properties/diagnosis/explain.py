"""Put the evidence together. Where it fits nothing, no cause is given."""

from collections.abc import Iterable
from contextlib import suppress

from kvgate.core.case import Case
from kvgate.core.hazards import HAZARDS
from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.properties.attention import judge_step
from kvgate.properties.diagnosis import mistakes
from kvgate.properties.diagnosis.tokens import name_token
from kvgate.properties.diagnosis.write_mistakes import WRITE_MISTAKES
from kvgate.properties.evaluate import room_for
from kvgate.properties.step import Step
from kvgate.properties.subject import Inconclusive, Stopped, Subject

# Failures whose own message is the explanation.
_EVIDENT = (
    "stray-write",
    "out-of-bounds",
    "race",
    "modified-input",
    "unwritten-output",
    "bad-return",
    "raised",
)
_IMPRECISE = Diagnosis(
    "precision", ("the error is small: something is rounded more coarsely than declared",)
)


def explain(
    subject: Subject, case: Case, failure: Failure, witnesses: list[Case], needs: list[str]
) -> Diagnosis:
    """`witnesses` are larger cases that fail alike; the case passes without any of `needs`."""
    symptom, mistake, token = SYMPTOMS[failure.code], Diagnosis(), Diagnosis()
    circumstance = _circumstance(case, failure, needs)
    # A failure that needs a hazard or extreme numbers is no mistake in the formula.
    decisive = circumstance.cause in {*HAZARDS, *EXTREME_INPUTS, "empty-row"} - {"shuffled_pages"}
    with suppress(Stopped, Inconclusive), room_for(case, subject.device):
        if failure.code == "wrong-write" or symptom in ("output", "lse"):
            others = [] if decisive else [*_grown(subject, case), *witnesses]
            failing, passing = _evidence(subject, [case, *others], failure)
            if failing and not (decisive and failure.code != "wrong-write"):
                mistake = _best(_suspects(failure, failing), failing, passing)
            if failing and symptom == "output":
                if failure.row and not failure.statistical and case.inputs not in EXTREME_INPUTS:
                    token = name_token(subject, case, failure.row)
                if not (token.cause or circumstance.cause) and all(map(_close, failing)):
                    circumstance = _IMPRECISE

    order = (circumstance,) if decisive else (mistake, token, circumstance)
    cause = next((part.cause for part in order if part.cause), None)
    unneeded = circumstance is _IMPRECISE and mistake.cause is not None
    return Diagnosis(cause, token.lines + mistake.lines + (() if unneeded else circumstance.lines))


def _grown(subject: Subject, case: Case) -> list[Case]:
    """A shrunk case is too small to tell mistakes apart, so give it more queries and keys."""
    cases = []
    for seed, (queries, keys) in enumerate(
        [(2, 0), (0, 0), (3, 6), (0, 9), (11, 12)], case.seed + 1
    ):
        seqs = [(q + queries, n + (keys if case.paged else queries)) for q, n in case.seqs]
        inputs = "peaked" if seed % 2 and case.inputs != "census" else case.inputs
        cases.append(case.but(seqs=tuple(seqs), seed=seed, inputs=inputs))
    cases = [other for other in cases if not (other.contradiction() or subject.refusal(other))]
    return cases if case.effort < 200 else cases[:1]


def _evidence(
    subject: Subject, cases: list[Case], failure: Failure
) -> tuple[list[Step], list[Step]]:
    """Which cases fail alike in one plain step, and which pass. None, unless the first fails."""
    writes = failure.code == "wrong-write"
    failing: list[Step] = []
    passing: list[Step] = []
    for case in cases:
        step = Step(subject, case)
        try:
            found = step.run(attend=False).failures if writes else judge_step(step.run()).failures
        except Stopped:
            found = step.failures
        # With one key, a wrong score shows only in the LSE.
        if any(own.code == failure.code if writes else own.row for own in found):
            failing.append(step)
        elif not writes and not found and hasattr(step, "output"):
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
    if case.property == "reuse":
        return because(
            "stale-state", "it happens only after another step has used the same buffers"
        )
    if failure.code == "bits-changed":
        return because("not-bitwise", f"the backend declares bitwise={{{case.property!r}}}")
    return _IMPRECISE if failure.statistical else Diagnosis()
