"""What can be said of a failure from the things that it depends on.

That a shrunk case passes without a hazard may be an accident of its size. A writer that computes
wrong slots, for example, is right for a single token if that token's slot is 0. So a hazard is
blamed only if a longer case passes without it too. The same holds for extreme inputs, and for a row
that has no keys.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.core.vocabulary import AGAINST_THE_ORACLE, EXTREME_INPUTS
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest

from ..case import Case
from ..hazards import HAZARDS
from .output import IMPRECISE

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


class _Claim(NamedTuple):
    cause: str
    words: str
    control: Case | None = None  # the case without what the claim blames


def circumstance_of(
    tested: BackendUnderTest, case: Case, failure: Failure, needs: list[str]
) -> Diagnosis:
    """Returns the first claim that no further run refutes. The case passes without each need."""
    for claim in _claims(case, failure, needs):
        if claim.control and not _stands(tested, claim.control, failure):
            continue
        if claim.cause == "stale_ids" and _fails_on_shared_pages(tested, case):
            words = "it happens when the table names a page twice, by a stale id or a shared prefix"
            return Diagnosis("repeated-page", (words,))
        shares = claim.cause == "stale-state" and case.script  # a fork shares its parent's pages
        if shares and _fails_on_shared_pages(tested, case.steps()[-1]):
            return Diagnosis(
                "shared_prefix", (f"it happens when {HAZARDS['shared_prefix'].means}",)
            )
        return Diagnosis(claim.cause, (claim.words,) if claim.words else ())
    return IMPRECISE if failure.statistical else Diagnosis()


def _claims(case: Case, failure: Failure, needs: list[str]) -> Iterator[_Claim]:
    """Yields every cause that the shrunk case suggests, the most telling first."""
    has_minus_one = {"padding", "skipped_slots", "empty rows"} & {*needs} or not case.keys
    if failure.code == "stray-write" and has_minus_one and "short_slot_mapping" not in needs:
        yield _Claim(
            "negative-slot", "a row whose slot is -1 must write nothing", _with_slots(case)
        )
    if failure.code == "stray-write" and case.shares_cache:
        yield _Claim("shared-cache", "a layer that shares another's cache must write nothing")
    hazards = [name for name in HAZARDS if name in needs]
    for name in sorted(hazards, key=lambda name: name == "shuffled_pages"):
        hint = ": an index is too narrow" if HAZARDS[name].kind == "addresses" else ""
        control = case.but(hazards=[other for other in case.hazards if other != name])
        yield _Claim(name, f"it happens only when {HAZARDS[name].means}{hint}", control)
    # A script has sequences of its own, and those of later copies are numbered on.
    if failure.row and not case.script and case.seqs[failure.row.seq % len(case.seqs)][1] == 0:
        words = "a row with no keys must give output 0 and LSE -inf (or its sink)"
        yield _Claim("empty-row", words, _with_keys(case))
    if "copies" in needs:
        rows = case.copies * case.tokens
        yield _Claim("many-rows", f"it happens only in a large batch: this has {rows:,} rows")
    if "plan" in needs:
        yield _Claim("reused-plan", "it happens only when a plan is made apart, or used again")
    if "base_2" in needs:
        words = "it happens only when the LSEs are in base 2"
        yield _Claim("lse-base-2", words, case.but(base_2=False))
    if failure.code in _EVIDENT:
        yield _Claim(failure.code, "")
    if case.inputs in EXTREME_INPUTS and "inputs" in needs:
        property = "accuracy" if case.property in AGAINST_THE_ORACLE else case.property
        control = case.but(property=property, inputs="randn")
        yield _Claim(case.inputs, f"it happens only with {EXTREME_INPUTS[case.inputs]}", control)
    if case.property == "rope_write":
        yield _Claim("rope_write", "the cache must hold the key as it is after the rotation")
    if case.property == "fused_step":
        yield _Claim("fused-step", "it happens only in the fused call")
    if case.property in ("reuse", "life_cycle"):
        yield _Claim("stale-state", "it happens only after another step has used the same buffers")
    if case.property == "new_values":
        words = "it uses an earlier call's numbers, or does not keep to the stream"
        yield _Claim("stale-values", words)
    if failure.code == "bits-changed":
        yield _Claim("not-bitwise", f"the backend declares bitwise={{{case.property!r}}}")


def _with_keys(case: Case) -> Case:
    return case.but(seqs=[(queries, keys or queries) for queries, keys in case.seqs])


def _with_slots(case: Case) -> Case:
    """Returns the case with no row whose slot is -1."""
    hazards = [name for name in case.hazards if name != "skipped_slots"]
    return _with_keys(case).but(padding=0, hazards=hazards)


def _stands(tested: BackendUnderTest, control: Case, failure: Failure) -> bool:
    """Whether a claim stands: its control can be run, and is free of the failure when longer."""
    if control.script or control.excerpt or control.contradiction():  # it cannot be made longer
        return True
    more = 2 * control.page_size + 3 if control.paged else 3
    prefills = [(q + 3, n + more) if n else (q, n) for q, n in control.seqs]
    decodes = [(q, n + more) if n else (q, n) for q, n in control.seqs]
    for seqs in (prefills, decodes):
        verdict = evaluate(tested, control.but(seqs=seqs))
        if verdict.status != "refused":
            return not any(_alike(failure, other) for other in verdict.failures)
    return not tested.refusal(control)


def _alike(one: Failure, other: Failure) -> bool:
    def kind(failure: Failure) -> tuple[object, ...]:
        not_finite = failure.code == "non-finite-output"
        return SYMPTOMS[failure.code], not_finite, failure.statistical, failure.location

    return kind(one) == kind(other)


def _fails_on_shared_pages(tested: BackendUnderTest, case: Case) -> bool:
    """Whether two sequences of this layer pass with pages of their own, and fail if they share."""
    queries, keys = max(case.seqs)
    seqs = [(queries, keys + case.page_size)] * 2
    hazards = [name for name in case.hazards if name not in ("stale_ids", "shared_prefix")]
    plain = case.but(seqs=seqs, hazards=hazards)
    shared = plain.but(hazards=[*plain.hazards, "shared_prefix"])
    return [evaluate(tested, x).status for x in (plain, shared)] == ["passed", "failed"]
