"""Attention states are weighed by their LSE: two of them, or those of all ranks.

Of each sequence, one of two states is over its context and the other over its new tokens, so a
prefill has one empty side, and a row without keys has two. A rank is empty until a key reaches it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure, contrasted
from kvgate.properties.checks.property import Property
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import ZEROS, Judgement
from kvgate.properties.ops.attention.backend import why_not
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.judge.bounds import Roundoff, excess, index_of_largest
from kvgate.properties.ops.attention.judge.judge import judge_lse
from kvgate.reference.merge import merge_ranks

# By inputs: the LSEs' centre and spread.
_LSES = {"peaked": (5, 30), "high_scores": (300, 3), "low_scores": (-300, 3)}
_FP32 = 2.0**-21

State = tuple[Tensor, Tensor]  # an output and its LSE, with the padding rows


def empty_rows(case: Case, side: int) -> Tensor:
    """Which rows of one state have no keys."""
    empty: list[bool] = []
    for seq, (queries, keys) in enumerate(case.seqs):
        if case.property == "merge_ranks":
            first = side * case.cp_interleave
            empty += [position < first for position in range(keys - queries, keys)]
        else:
            own = case.context(seq) if (side + seq + case.seed) % 2 else keys
            empty += [own == 0] * queries
    return torch.tensor(empty + [False] * case.padding)


def _drawn_state(case: Case, side: int) -> State:
    shape = case.tokens + case.padding, case.heads, case.value_channels
    centre, spread = _LSES.get(case.inputs, (5, 2))
    output = torch.from_numpy(Stream(case.seed, "state", side).normal(*shape))
    lse = centre + spread * torch.from_numpy(Stream(case.seed, "lse", side).normal(*shape[:2]))
    lse[empty_rows(case, side)] = -torch.inf
    return output, lse


def _as_given(case: Case, state: State) -> State:
    """With poison for the output of each empty row, and the LSE in the case's convention."""
    output, lse = state
    empty = lse == -torch.inf
    output = output.masked_fill(
        empty[..., None], torch.nan if "nan_empty_side" in case.hazards else 1024
    )
    lse = lse.masked_fill(empty & ("infinite_empty_lse" in case.hazards), torch.inf)
    return output.to(getattr(torch, case.dtype)), (lse / _unit(case)).float()


def _unit(case: Case) -> float:
    """What an LSE of 1 is, as a natural logarithm."""
    return math.log(2) if case.base_2 else 1.0


def merges_states(tested: BackendUnderTest, case: Case) -> Judgement:
    step = Step(tested, case.but(fp8_output=False))
    states = [_as_given(case, _drawn_state(case, side)) for side in (0, 1)]
    gaps = (16, 0, 32, 0) if "strided_output" in case.hazards else (0, 0, 0, 0)
    tensors = zip(
        ("output_a", "lse_a", "output_b", "lse_b"), [*states[0], *states[1]], gaps, strict=True
    )
    given = [step.placed.add(name, x, 7.0, gap) for name, x, gap in tensors]
    return _judged(step, states, lambda: tested.backend.merge_states(*given))


def merges_ranks(tested: BackendUnderTest, case: Case) -> Judgement:
    """A backend that attends on one rank plays each in turn, and then merges its own results."""
    case, result, states = case.but(fp8_output=False), Judgement(), []
    ranks = [case.but(cp_rank=rank) for rank in range(case.cp_ranks)]
    attends = "lse" in tested.capabilities.features and not why_not(tested.backend, "accuracy")
    if case.cp_ranks > 1 and attends and not any(map(tested.refusal, ranks)):
        for rank in ranks:
            step = Step(tested, rank).run()
            result.include(step.judge().saying(f"on rank {rank.cp_rank}"))
            if result.failures:
                return result
            assert step.lse is not None
            padded = (
                torch.cat([x, x.new_zeros(case.padding, *x.shape[1:])])
                for x in (step.output, step.lse)
            )
            states.append((next(padded), next(padded)))
    else:
        states = [_drawn_state(case, rank) for rank in range(case.merged_ranks)]
    step, states = Step(tested, case), [_as_given(case, state) for state in states]
    outputs, lses = map(torch.stack, zip(*states, strict=True))
    outputs = step.placed.add(
        "outputs", outputs, 7.0, 16 if "strided_output" in case.hazards else 0
    )
    lses = step.placed.add("lses", lses, 7.0)
    result.include(
        _judged(step, states, lambda: tested.backend.merge_ranks(outputs, lses, case.base_2))
    )
    return result


def _judged(step: Step, states: list[State], merge: Callable[[], Any]) -> Judgement:
    case, method = step.case, step.case.property
    results: list[tuple[Tensor, Tensor | None]] = []

    def keep(returned: Any) -> None:
        results.append(step.results(returned, step.placed.tensors["output"], case.tokens, method))

    step.watch(method, merge, collect=keep)
    ((got, got_lse),) = results
    outputs, lses = (torch.stack(x)[:, : case.tokens] for x in zip(*states, strict=True))
    natural = lses.double() * _unit(case)
    wanted, lse = merge_ranks(outputs, natural)
    mass = merge_ranks(outputs.abs(), natural)[0]
    # Each weight, product and partial sum may be rounded to the dtype, and an LSE to fp32.
    r, count = Roundoff.of(step.problem, step.capabilities.precision), len(states)
    u, drift = r.output, _FP32 * (2 + count + lse.abs().nan_to_num(0, 0, 0)[..., None])
    limit = (count * u + drift) * mass + u * wanted.abs() + 2 * count * r.underflow * (mass > 0)
    if method == "merge_ranks":  # a real output can be so large that its weight's underflow shows
        limit += r.underflow * outputs.double().abs().where(natural.isfinite()[..., None], 0).sum(0)
    ratio = excess(got.double(), wanted, limit)
    zeros_fail, empty = (wanted.abs() > limit).flatten(1).any(1), (wanted == 0).flatten(1).all(1)
    result = step.evidence(ZEROS, zeros_fail | empty.all(), empty)
    result.measure("merge", float(ratio.max()))
    if ratio.max() > 1:
        at = index_of_largest(ratio)
        row = step.problem.row(*at[:2])
        values = contrasted(got[at], wanted[at])
        sides = "from LSEs " + " and ".join(f"{x:.5g}" for x in lses[:, at[0], at[1]].tolist())
        message = f"{step.problem.name(row)}, channel {at[2]} is {values}, {sides}"
        result.failures.append(Failure("wrong-merge", message, row=row))
    elif got_lse is not None:
        for failure in judge_lse(
            step.problem, got_lse * _unit(case), lse[..., None], drift
        ).failures:
            result.failures.append(Failure("wrong-merge", failure.message, row=failure.row))
    return result


def _with_ranks(choices: Choices, case: Case) -> Case:
    """Short sequences leave some ranks without keys."""
    ranks = case.cp_ranks if case.cp_ranks > 1 else choices.pick((2, 4, 8, 3))
    seqs = [(q, min(n, q + 1) if case.paged and choices.sometimes(2) else n) for q, n in case.seqs]
    return case.but(merged_ranks=ranks, base_2=choices.sometimes(2), seqs=seqs)


PROPERTIES = (
    Property("merge_states", merges_states, 24, ("randn", *_LSES)),
    Property("merge_ranks", merges_ranks, 32, ("randn", *_LSES), adjust=_with_ranks),
)
