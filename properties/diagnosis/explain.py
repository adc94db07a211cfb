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
_EVIDENT = ("out-of-bounds", "race", "modified-input", "unwritten-output", "bad-return", "raised")


def explain(
    subject: Subject, case: Case, failure: Failure, witnesses: list[Case], needs: list[str]
) -> Diagnosis:
    """`witnesses` are larger cases that fail alike; the case passes without any of `needs`."""
    symptom, mistake, token = SYMPTOMS[failure.code], Diagnosis(), Diagnosis()
    with suppress(Stopped, Inconclusive), room_for(case, subject.device):
        if failure.code == "wrong-write":
            mistake = _best(WRITE_MISTAKES, _failing(subject, [case, *witnesses], failure))
        elif symptom in ("output", "lse") and (
            steps := _failing(subject, [case, *witnesses], failure)
        ):
            known = [*mistakes.OUTPUT_MISTAKES, *mistakes.fitted(steps)]
            mistake = _best(mistakes.LSE_MISTAKES if symptom == "lse" else known, steps)
            if symptom == "output" and failure.row and not failure.statistical:
                token = name_token(subject, case, failure.row)
    circumstance = _circumstance(case, failure, needs)

    lines = token.lines + mistake.lines + circumstance.lines
    vague = circumstance.cause == "shuffled_pages"
    order = (
        (mistake, token, circumstance) if vague and token.cause else (mistake, circumstance, token)
    )
    return Diagnosis(next((part.cause for part in order if part.cause), None), lines)


def _failing(subject: Subject, cases: list[Case], failure: Failure) -> list[Step]:
    """The cases that show the failure in one plain step; none, unless the first does."""
    steps: list[Step] = []
    for case in cases:
        step, found = Step(subject, case), []
        try:
            step.run(attend=case.property != "write" and failure.code != "wrong-write")
            found = judge_step(step).failures if hasattr(step, "output") else step.failures
        except Stopped:
            found = step.failures
        if any(own.symptom == failure.symptom for own in found):
            steps.append(step)
        if not steps:
            break
    return steps


def _best(known: Iterable[mistakes.Mistake], steps: list[Step]) -> Diagnosis:
    """A tiny case fits many mistakes. The larger ones must agree, and choose among them."""
    fits = [mistake for mistake in known if steps and mistake.reproduces(steps[0])]
    votes = [sum(mistake.reproduces(step) for step in steps[1:]) for mistake in fits]
    if not fits or 4 * max(votes) < 3 * (len(steps) - 1):
        return Diagnosis()
    best = fits[votes.index(max(votes))]
    return Diagnosis(best.cause, (f"reproduced by this mistake: {best.says}",))


def _circumstance(case: Case, failure: Failure, needs: list[str]) -> Diagnosis:
    """What can be said from the things that the failure depends on."""

    def because(cause: str, words: str) -> Diagnosis:
        return Diagnosis(cause, (words,))

    if failure.code == "stray-write" and {"padding", "skipped_slots", "empty rows"} & {*needs}:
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
    if failure.statistical:
        return because(
            "precision", "something is rounded more coarsely than the declared precision"
        )
    return Diagnosis()
