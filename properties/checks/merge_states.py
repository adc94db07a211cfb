"""Two attention states are weighed by their LSE.

Of each sequence, one state is over its context and the other over its new tokens, so a prefill has
one empty side, and a row without keys has two.
"""

import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure
from kvgate.properties.checks.property import Property
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.bounds import Roundoff, excess, index_of_largest
from kvgate.properties.judge.judge import Judgement, judge_lse
from kvgate.properties.spec.case import Case
from kvgate.reference.merge import merge_states

# By inputs: the LSEs' centre and spread.
_LSES = {"peaked": (5, 30), "high_scores": (300, 3), "low_scores": (-300, 3)}
_FP32 = 2.0**-21


def empty_rows(case: Case, side: int) -> Tensor:
    """Which rows of one of the two states have no keys."""
    empty: list[bool] = []
    for seq, (queries, keys) in enumerate(case.seqs):
        own = case.context(seq) if (side + seq + case.seed) % 2 else keys
        empty += [own == 0] * queries
    return torch.tensor(empty + [False] * case.padding)


def _state(case: Case, side: int) -> tuple[Tensor, Tensor]:
    shape = case.tokens + case.padding, case.heads, case.value_channels
    centre, spread = _LSES.get(case.inputs, (5, 2))
    output = torch.from_numpy(Stream(case.seed, "state", side).normal(*shape))
    lse = centre + spread * torch.from_numpy(Stream(case.seed, "lse", side).normal(*shape[:2]))
    empty = empty_rows(case, side)
    lse[empty] = -torch.inf
    output[empty] = torch.nan if "nan_empty_side" in case.hazards else 1024
    return output.to(getattr(torch, case.dtype)), lse


def merges_states(tested: BackendUnderTest, case: Case) -> Judgement:
    step, rows = Step(tested, case.but(fp8_output=False)), slice(case.tokens)
    states = [*_state(case, 0), *_state(case, 1)]
    gaps = (16, 0, 32, 0) if "strided_output" in case.hazards else (0, 0, 0, 0)
    names = "output_a", "lse_a", "output_b", "lse_b"
    given = [step.placed.add(n, x, 7.0, gap) for n, x, gap in zip(names, states, gaps, strict=True)]
    step.watch(
        "merge_states",
        lambda: tested.backend.merge_states(*given),
        collect=lambda returned: step.take(returned, "merge_states"),
    )

    a, lse_a, b, lse_b = (x[rows] for x in states)
    wanted, lse = merge_states(a, lse_a, b, lse_b)
    mass = merge_states(a.abs(), lse_a, b.abs(), lse_b)[0]
    # Each weight and each product may be rounded to the dtype, and an LSE in base 2 to fp32.
    r = Roundoff.of(step.problem, tested.capabilities.precision)
    u, drift = r.output, _FP32 * (4 + lse.abs().nan_to_num(0, 0, 0)[..., None])
    limit = (2 * u + drift) * mass + u * wanted.abs() + 4 * r.underflow * (mass > 0)
    ratio = excess(step.returned, wanted, limit)
    result = Judgement(step.failures, {"merge": float(ratio.max())})
    if ratio.max() > 1:
        at = index_of_largest(ratio)
        row = step.problem.row(*at[:2])
        values = f"{float(step.output[at]):.5g}, not {float(wanted[at]):.5g}"
        sides = f"from LSEs {float(lse_a[at[:2]]):.5g} and {float(lse_b[at[:2]]):.5g}"
        message = f"{step.problem.name(row)}, channel {at[2]} is {values}, {sides}"
        result.failures.append(Failure("wrong-merge", message, row=row))
    elif step.lse is not None:
        for failure in judge_lse(step.problem, step.lse, lse[..., None], drift).failures:
            result.failures.append(Failure("wrong-merge", failure.message, row=failure.row))
    return result


PROPERTIES = (Property("merge_states", merges_states, 24, ("randn", *_LSES)),)
