"""Limits on dense data that are far tighter than the worst case, since errors average out."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.core.verdict import Failure, contrasted
from kvgate.properties.judge.bounds import Expected, Roundoff, excess, index_of_largest
from kvgate.properties.judge.correlation import correlated_sigma
from kvgate.properties.problem import Problem

_SIGMAS = 6  # on random data, where a failure is confirmed on fresh values
_SIGMAS_ON_GIVEN_DATA = 8  # which one of 10^9 elements exceeds less than once in 10^4 runs
_MOST_ROWS = 64  # of given data, whose correlations are worked out


class Statistics(NamedTuple):
    margins: dict[str, float]
    failure: Failure | None = None
    caveats: tuple[str, ...] = ()


def statistical_limit(problem: Problem, expected: Expected) -> Tensor:
    """Of each element, if its rounding errors are independent."""
    sigmas = _SIGMAS_ON_GIVEN_DATA if problem.data == "given" else _SIGMAS
    return expected.bias + sigmas * expected.sigma


def judge_random(problem: Problem, output: Tensor, expected: Expected, r: Roundoff) -> Statistics:
    element = excess(output, expected.output, statistical_limit(problem, expected))
    row = problem.row(*index_of_largest(element)[:2])
    tests = {"element": (float(element.max()), f"{problem.name(row)} is off by more than 6 sigma")}
    tests |= _overall(problem, output, expected, r, int((expected.top_weight > 0).sum()), 1.0)
    # Tensor cores' own sums lean toward zero, so a caller asks for this on short contexts only.
    default = r.weights == r.query == r.output > 2.0**-20 and not r.cache and not r.scores
    if problem.data == "offset" and default:
        tests["truncation"] = _truncation(output, expected, r)
    failed = [message for margin, message in tests.values() if not margin <= 1]
    failure = Failure("imprecise-output", failed[-1], row=row, statistical=True) if failed else None
    return Statistics({name: margin for name, (margin, _) in tests.items()}, failure)


def judge_given(problem: Problem, output: Tensor, expected: Expected, r: Roundoff) -> Statistics:
    """What independence would not explain is judged again, with its correlations worked out."""
    element = excess(output, expected.output, statistical_limit(problem, expected))
    ratios, channels = (x.flatten() for x in element.max(-1))
    order = ratios.argsort(descending=True)[: min(_MOST_ROWS, int((ratios > 0).sum()))].tolist()
    worst = [(*divmod(index, output.shape[1]), int(channels[index])) for index in order]

    def sigma(at: tuple[int, ...]) -> float:
        row = problem.row(*at[:2])
        sequence = problem.sequences[row.seq]
        query = int((sequence.query_pos == sequence.first_query + row.query).nonzero())
        own = correlated_sigma(sequence.with_one_row(query, row.head), at[2], r)
        return max(own, float(expected.sigma[at]))

    margin = float(ratios.where(ratios <= 1, 0).max())
    for at in (at for at in worst if element[at] > 1):
        limit = float(expected.bias[at]) + _SIGMAS_ON_GIVEN_DATA * sigma(at)
        margin = max(margin, float((output[at] - expected.output[at]).abs()) / limit)
        if margin > 1:
            failure = wrong_element(problem, at, output, expected.output, limit)
            return Statistics({"element": margin}, failure)
    caveats: tuple[str, ...] = ()
    if (left := int((ratios > 1).sum()) - _MOST_ROWS) > 0:
        caveats = (f"{left:,} rows with correlated rounding were held to the worst case only",)

    # Rows may repeat each other, so they count as one sample. Its channels must differ.
    if not worst or len(expected.output[worst[0][:2]].float().abs().unique()) < 8:
        return Statistics({"element": margin}, None, caveats)
    tests = _overall(problem, output, expected, r, 1, 1.0)
    if any(not own <= 1 for own, _ in tests.values()):
        growth = [sigma(at) / max(float(expected.sigma[at]), 1e-300) for at in worst[:16]]
        inflation = float(torch.tensor(growth, dtype=torch.float64).square().mean().sqrt())
        tests = _overall(problem, output, expected, r, 1, inflation)
    margins = {"element": margin} | {name: own for name, (own, _) in tests.items()}
    failed = [message for own, message in tests.values() if own > 1]
    row = problem.row(*worst[0][:2])
    return Statistics(
        margins, Failure("imprecise-output", failed[-1], row=row) if failed else None, caveats
    )


def wrong_element(
    problem: Problem, at: tuple[int, ...], output: Tensor, truth: Tensor, limit: float
) -> Failure:
    row = problem.row(*at[:2])
    code = "wrong-output" if output[at].isfinite() else "non-finite-output"
    values = f"{contrasted(output[at], truth[at])} ± {limit:.2g}"
    return Failure(code, f"{problem.name(row)}, channel {at[2]} is {values}", row=row)


def _overall(
    problem: Problem,
    output: Tensor,
    expected: Expected,
    r: Roundoff,
    samples: int,
    inflation: float,
) -> dict[str, tuple[float, str]]:
    """Each test's error over its limit, and its message. `samples` counts independent rows."""
    live = expected.top_weight[..., 0] > 0
    error, o, slope = (output - expected.output)[live], expected.output[live], expected.slope[live]
    tau = inflation * (expected.sigma**2 + expected.bias**2 / 3).sqrt()[live]
    rms = float((error / tau).square().mean().sqrt())
    message = f"the error is {rms:.2g} times what rounding explains, over the whole output"
    tests = {"aggregate": (rms / (1 + samples**-0.5), message)}
    if problem.sequences[0].options.softcap is not None:
        return tests

    # Fit error = alpha * o + beta * slope: a wrong scale of V, and of the scores.
    design = torch.stack([o / tau, slope / tau], -1)
    normal = design.flatten(0, 1).T @ design.flatten(0, 1)
    ridge = (1e-9 * normal.trace() + 1).expand(2).diag()
    influence = design @ torch.linalg.inv((normal + ridge).cpu()).to(design.device)
    fit = (influence * (error / tau)[..., None]).sum((0, 1))
    # A weight's rounding moves its whole row at once, so its effects add up within the row.
    coherent = (influence * (o / tau)[..., None]).sum(1) * r.weights * expected.concentration[live]
    variance = influence.square().sum((0, 1)) + coherent.square().sum(0) / 3
    u = max(r.output, r.scores, min(r.query, 2.0**-8))
    if r.weights > u:
        # It also moves every channel along that key's value, which can look like a wrong softmax
        # scale. At most the heaviest key's share of all channels' variance falls in one direction.
        share = (expected.top_weight / expected.concentration)[live].square()
        variance[1] += (influence[..., 1].square() * share).sum() * o.shape[-1]
    deviation = (variance * len(error) / samples).sqrt()
    for index, what in enumerate(("output", "softmax scale")):
        allowed = 1.5 * u + r.cache + 4 * float(deviation[index])
        message = f"the {what} is off by a factor of {1 + float(fit[index]):.4f}"
        tests[f"{what} factor"] = abs(float(fit[index])) / allowed, message
    return tests


def _truncation(output: Tensor, expected: Expected, r: Roundoff) -> tuple[float, str]:
    live = expected.top_weight[..., 0] > 0
    error, o = (output - expected.output)[live], expected.output[live]
    lean = float((error * o.sign()).sum() / (r.output * o.abs().sum()))
    rows = o.abs().sum(-1, keepdim=True) * expected.concentration[live]
    deviation = ((rows.square().sum() + 2 * o.square().sum()) / 3).sqrt() / o.abs().sum()
    message = f"outputs are not rounded to nearest: their size is off by {lean:+.2f} roundoffs"
    return abs(lean) / (0.4 + 3 * float(deviation)), message
