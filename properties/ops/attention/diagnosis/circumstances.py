"""Name a cause for a step's failure from the settings without which the case passes.

Each claim is tried on a longer case before it is made: see `kvgate.properties.checks.explain`.
"""

from collections.abc import Collection, Iterable, Iterator

from kvgate.core.verdict import Diagnosis, Failure
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.explain import Claim, evident_claims, first_standing, hazard_claims
from kvgate.properties.checks.tested import BackendUnderTest

from ..case import Case
from ..hazards import HAZARDS
from .output import IMPRECISE


def circumstance_of(
    tested: BackendUnderTest,
    case: Case,
    failure: Failure,
    needs: Collection[str],
    own_claims: Iterable[Claim],
) -> Diagnosis:
    """Return the first claim that no further run refutes. The failure needs all of `needs`."""
    claim = first_standing(tested, _claims(case, failure, needs, own_claims), failure)
    if claim is None:
        return IMPRECISE if failure.statistical else Diagnosis()
    if claim.cause == "stale_ids" and _fails_on_shared_pages(tested, case):
        words = "it happens when the table names a page twice, by a stale id or a shared prefix"
        return Diagnosis("repeated-page", (words,))
    may_fork = claim.cause == "stale-state" and case.script  # A fork shares its parent's pages.
    if may_fork and _fails_on_shared_pages(tested, case.steps()[-1]):
        return Diagnosis("shared_prefix", (f"it happens when {HAZARDS['shared_prefix'].means}",))
    return claim.diagnosis()


def _claims(
    case: Case, failure: Failure, needs: Collection[str], own_claims: Iterable[Claim]
) -> Iterator[Claim]:
    """Yield every cause that the shrunk case suggests, the most telling first."""
    has_minus_one = {"padding", "skipped_slots", "empty rows"} & {*needs} or not case.keys
    if failure.code == "stray-write" and has_minus_one and "short_slot_mapping" not in needs:
        yield Claim("negative-slot", "a row whose slot is -1 must write nothing", _with_slots(case))
    if failure.code == "stray-write" and case.shares_cache:
        yield Claim("shared-cache", "a layer that shares another's cache must write nothing")
    yield from hazard_claims(case, needs)
    # A script does not use `seqs`. With copies, the sequence numbers run on past `len(seqs)`.
    if failure.row and not case.script and case.seqs[failure.row.seq % len(case.seqs)][1] == 0:
        words = "a row with no keys must give output 0 and LSE -inf (or its sink)"
        yield Claim("empty-row", words, _with_keys(case))
    if "copies" in needs:
        rows = case.copies * case.tokens
        yield Claim("many-rows", f"it happens only in a large batch: this has {rows:,} rows")
    if "plan" in needs:
        yield Claim("reused-plan", "it happens only when a plan is made apart, or used again")
    yield from own_claims
    yield from evident_claims(failure)
    if case.inputs in EXTREME_INPUTS and "inputs" in needs:
        property = "accuracy" if case.against_the_oracle else case.property
        control = case.but(property=property, inputs="randn")
        yield Claim(case.inputs, f"it happens only with {EXTREME_INPUTS[case.inputs]}", control)
    if case.property == "fused_step":
        yield Claim("fused-step", "it happens only in the fused call")
    if case.property in ("reuse", "life_cycle"):
        yield Claim("stale-state", "it happens only after another step has used the same buffers")
    if case.property == "new_values":
        words = "it uses an earlier call's numbers, or does not keep to the stream"
        yield Claim("stale-values", words)
    if failure.code == "bits-changed":
        yield Claim("not-bitwise", f"the backend declares bitwise={{{case.property!r}}}")


def _with_keys(case: Case) -> Case:
    return case.but(seqs=[(queries, keys or queries) for queries, keys in case.seqs])


def _with_slots(case: Case) -> Case:
    """Return the case without any row whose slot is -1."""
    hazards = [name for name in case.hazards if name != "skipped_slots"]
    return _with_keys(case).but(padding=0, hazards=hazards)


def _fails_on_shared_pages(tested: BackendUnderTest, case: Case) -> bool:
    """Return whether two sequences pass with pages of their own, but fail if they share pages."""
    queries, keys = max(case.seqs)
    seqs = [(queries, keys + case.page_size)] * 2
    hazards = [name for name in case.hazards if name not in ("stale_ids", "shared_prefix")]
    plain = case.but(seqs=seqs, hazards=hazards)
    shared = plain.but(hazards=[*plain.hazards, "shared_prefix"])
    return [evaluate(tested, x).status for x in (plain, shared)] == ["passed", "failed"]
