"""Check that the same tokens, presented in another way, give the same answer.

Each check compares runs with each other. Rounding may differ unless the backend declares `bitwise`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.verdict import Failure
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.compare import excess, index_of_largest
from kvgate.properties.judge.judgement import Doubt, Judgement

from ..case import Case
from ..problem import Sequence
from .step import Step

# A sequence's keys can be cut in two only if the case has no other features than these.
_SPLITTABLE = {
    "softcap",
    "non_causal",
    "csr_table",
    "per_head_scales",
    "uneven_heads",
    "mla",
    "packed_rows",
}

_MOST_ALONE = 8


class _Answer(NamedTuple):
    output: Tensor
    truth: Tensor  # It differs between runs only if one of them reads a token rounded to fp8.
    limit: Tensor
    returned: Tensor  # as `Step.returned` gives it, for comparing bit for bit


def _answer(step: Step) -> _Answer:
    expected = step.observed.expected
    return _Answer(step.observed.values(), expected.output, expected.limit, step.returned)


def _joined(steps: list[Step]) -> _Answer:
    return _Answer(*map(torch.cat, zip(*map(_answer, steps), strict=True)))


@contextmanager
def _keeping_failures(steps: list[Step]) -> Iterator[None]:
    """If a further run cannot be made, report any certain failure of the earlier runs instead."""
    try:
        yield
    except Inconclusive:
        failures = (failure for step in steps for failure in step.judge().failures)
        if certain := next((x for x in failures if not x.statistical), None):
            raise Stopped(certain) from None
        raise


def _rerun(steps: list[Step], sequences: list[Sequence] | None = None, **changes: object) -> Step:
    """Run the first step's sequences, or the given ones, in a changed case. Append the new step."""
    first = steps[0]
    case = first.case.but(**changes)
    if sequences is not None or "page_size" in changes:
        case = case.but(hazards=tuple(h for h in case.hazards if h != "shared_prefix"))
    if sequences is not None:
        case = case.but(seqs=tuple((len(s.query), len(s.key)) for s in sequences))
    with _keeping_failures(steps):
        if reason := case.contradiction() or first.tested.refusal(case):
            raise Inconclusive(f"the second run is not possible: {reason}")
        whole = [each.renumbered() for each in sequences or first.problem.sequences]
        problem = dataclasses.replace(first.problem, sequences=whole)
        steps.append(Step(first.tested, case, problem).run())
    return steps[-1]


def _compare(steps: list[Step], other: _Answer, how: str) -> Judgement:
    """Compare the first step's answer with `other`, and then each step with the oracle."""
    first = steps[0]
    case, one = first.case, _answer(first)
    apart = one.truth - other.truth
    ratio = excess(one.output, other.output + apart, one.limit + other.limit)
    code = "answer-changed"
    result = Judgement([failure for step in steps for failure in step.failures])
    result.margins["relation"] = float(ratio.max())
    if ratio.max() <= 1 and case.property in first.capabilities.bitwise:
        same_inputs = (apart.abs() <= 1e-9 * one.truth.abs() + 1e-13).all(-1, keepdim=True)
        code, ratio = "bits-changed", 2.0 * ((one.returned != other.returned) & same_inputs)
    if ratio.max() > 1:
        result.difference = ratio.amax(-1)
        at = index_of_largest(ratio)
        row = first.problem.row(*at[:2])
        values = f"{float(one.output[at]):.8g}, but {float(other.output[at]):.8g} {how}"
        result.failures.append(Failure(code, f"{first.problem.name(row)} gives {values}", row=row))
    # Runs that agree may all be wrong. Only the first run numbers its rows as the case does.
    for step in steps:
        if result.failures:
            break
        alone = step.judge()
        certain = [failure for failure in alone.failures if not failure.statistical]
        if alone.failures and not certain:
            alone = Judgement(doubts=[Doubt("a run tripped a statistical limit")])
        alone.failures = certain if step is first else [replace(x, row=None) for x in certain]
        result.include(alone)
    return result


def repeats(tested: BackendUnderTest, case: Case) -> Judgement:
    steps = [Step(tested, case).run()]
    return _compare(steps, _answer(_rerun(steps)), "on a second run")


def fuses(tested: BackendUnderTest, case: Case) -> Judgement:
    first, second = Step(tested, case).run(), Step(tested, case)
    with _keeping_failures([first]):
        second.run_fused(lambda: tested.backend.fused_step(second.placed.batch))
    result = _compare([first, second], _answer(second), "in one fused call")
    if not result.failures and "fused_step" in first.capabilities.bitwise:
        for part, write in first.writes.made.items():
            values = first.placed.codecs[part].dequantized
            if not torch.equal(values(write.stored), values(second.writes.made[part].stored)):
                message = f"the fused call and update_cache leave different {part}s in the cache"
                result.failures.append(Failure("bits-changed", message))
    return result


def ignores_placement(tested: BackendUnderTest, case: Case) -> Judgement:
    steps = [Step(tested, case).run()]
    second = _rerun(steps, seed=case.seed + 1, hazards=sorted({*case.hazards, "shuffled_pages"}))
    return _compare(steps, _answer(second), "in other pages")


def ignores_page_size(tested: BackendUnderTest, case: Case) -> Judgement:
    others = (size for size in tested.capabilities.values("page_size") if size != case.page_size)
    cases = (case.but(page_size=size) for size in others)
    size = next((x.page_size for x in cases if not (x.contradiction() or tested.refusal(x))), None)
    if size is None:
        raise Inconclusive("no other page size is supported")
    steps = [Step(tested, case).run()]
    second = _rerun(steps, page_size=size)
    return _compare(steps, _answer(second), f"with page size {size}")


def ignores_neighbours(tested: BackendUnderTest, case: Case) -> Judgement:
    if len(case.seqs) == 1:
        raise Inconclusive("the batch has one sequence")
    steps = [Step(tested, case).run()]
    asking = [each for each in steps[0].problem.sequences if len(each.query)]
    longest = sorted(range(len(asking)), key=lambda index: -len(asking[index].key))[:_MOST_ALONE]
    # Each of the longest sequences runs alone, and those between two of them run together.
    cuts = sorted({0, len(asking), *longest, *(index + 1 for index in longest)})
    apart = [_rerun(steps, asking[start:end]) for start, end in itertools.pairwise(cuts)]
    how = "in a batch of its own" if len(asking) <= _MOST_ALONE else "in a smaller batch"
    return _compare(steps, _joined(apart), how)


def ignores_chunking(tested: BackendUnderTest, case: Case) -> Judgement:
    if not can_be_chunked(case):
        raise Inconclusive("only a causal mask that is the same for every chunk can be cut")
    if not any(queries > 1 and keys for queries, keys in case.seqs):
        raise Inconclusive("there is no causal prefill to cut")
    steps = [Step(tested, case).run()]
    early, late = [], []
    for each in steps[0].problem.sequences:
        cut = len(each.query) // 2
        if cut:
            early_keys = slice(max(0, each.first_query + cut))
            early.append(each.with_queries(slice(cut)).with_keys(early_keys))
        if len(each.query):
            late.append(each.with_queries(slice(cut, None)))
    chunks = [_rerun(steps, early), _rerun(steps, late)]
    # Put the rows of both chunks back in the order of the whole step.
    is_late = torch.cat([torch.arange(queries) >= queries // 2 for queries, _ in case.seqs])
    order = is_late.int().argsort(stable=True).argsort()
    return _compare(steps, _Answer(*(x[order] for x in _joined(chunks))), "in two chunks")


def merges(tested: BackendUnderTest, case: Case) -> Judgement:
    """Attend to two ranges of keys and weigh them by their LSE, as cascade attention does."""
    if not can_be_split(case) or any(q != 1 or n < 2 for q, n in case.seqs):
        raise Inconclusive("only plain decodes of two keys or more can be split")
    first = Step(tested, case).run()
    steps = [first]
    cuts = [(sequence, len(sequence.key) // 3 + 1) for sequence in first.problem.sequences]
    halves = [
        _rerun(steps, [sequence.with_keys(slice(cut)) for sequence, cut in cuts]),
        _rerun(steps, [sequence.with_keys(slice(cut, None)) for sequence, cut in cuts]),
    ]
    lses = [step.lse[..., None] for step in halves if step.lse is not None]
    weights = torch.stack(lses).softmax(0)
    true_weights = torch.stack([step.observed.expected.lse for step in halves]).softmax(0)
    output, truth, limit, _ = map(torch.stack, zip(*map(_answer, halves), strict=True))
    weight_error = torch.stack([step.observed.expected.lse_limit for step in halves]).sum(0).expm1()
    apart = (truth[0] - truth[1]).abs()
    reweighed = weight_error * true_weights.prod(0) * (1 + weight_error) * apart
    merged = _Answer(
        (weights * output).sum(0),
        (true_weights * truth).sum(0),
        (true_weights * limit).sum(0) * (1 + weight_error) + reweighed,
        first.returned,
    )
    return _compare(steps, merged, "when two ranges of its keys are merged by their LSE")


def can_be_chunked(layer: Case) -> bool:
    return layer.causal and layer.masks_by_position


def can_be_split(layer: Case) -> bool:
    return layer.paged and layer.features <= _SPLITTABLE


def as_decodes(choices: Choices, case: Case, c: object) -> Case:
    return case.but(seqs=[(1, max(keys, 2)) for queries, keys in case.seqs if queries and keys])
