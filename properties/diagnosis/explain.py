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
        others = [] if decisive else [*_grown(subject, case), *witnesses]
        if failure.code == "wrong-write":
            mistake = _best(WRITE_MISTAKES, _failing(subject, [case, *others], failure))
        elif symptom == "lse":
            mistake = _best(mistakes.LSE_MISTAKES, _failing(subject, [case, *others], failure))
        elif symptom == "output" and (steps := _failing(subject, [case, *others], failure)):
            if not decisive:
                mistake = _best([*mistakes.OUTPUT_MISTAKES, *mistakes.fitted(steps)], steps)
            if failure.row and not failure.statistical and case.inputs not in EXTREME_INPUTS:
                token = name_token(subject, case, failure.row)
            if not (mistake.cause or token.cause or circumstance.cause) and all(map(_close, steps)):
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
    """The mistake that reproduces the most steps, if it fails on no more than a quarter."""
    best, most = Diagnosis(), 0
    for mistake in known:
        agree = disagree = 0
        for step in steps:
            if mistake.reproduces(step):
                agree += 1
            elif not HAZARDS["nan_expired"].applies(step.case):  # a wider window reads poison there
                disagree += 1
            if 4 * disagree > len(steps):
                break
        if agree > most and agree >= 3 * disagree:
            best, most = (
                Diagnosis(mistake.cause, (f"reproduced by this mistake: {mistake.says}",)),
                agree,
            )
    return best


def _close(step: Step) -> bool:
    truth = step.expected.output
    return bool((step.output - truth).norm() < 0.03 * truth.norm())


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
    return _IMPRECISE if failure.statistical else Diagnosis()
