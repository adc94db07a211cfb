"""Test dense data against limits far below the worst case, since rounding errors average out."""

from itertools import chain

import torch
from torch import Tensor

from kvgate.core.verdict import Failure, contrasted
from kvgate.properties.judge.compare import excess, index_of_largest
from kvgate.properties.judge.judgement import Judgement

from ..problem import Problem, Sequence
from .bounds import RightAnswer, Roundoff
from .correlation import correlated_sigma

SIGMAS = 6  # This is enough on random data, because a failure is confirmed on fresh values.
_SIGMAS_ON_GIVEN_DATA = 8  # Among 10^9 elements, one exceeds this less than once in 10^4 runs.
_WORST_ROWS = 16  # The correlation of this many rows stands for that of a whole sequence.
_DISTINCT_CHANNELS = 8  # With fewer distinct values, a row's errors cannot average out.

Tests = dict[str, tuple[float, str]]  # each test's error over its limit, and its message


def statistical_limit(problem: Problem, expected: RightAnswer) -> Tensor:
    """Return each element's limit, if its rounding errors are independent."""
    sigmas = _SIGMAS_ON_GIVEN_DATA if problem.data == "given" else SIGMAS
    return expected.bias + sigmas * expected.sigma


def judge_random(problem: Problem, output: Tensor, expected: RightAnswer, r: Roundoff) -> Judgement:
    element = excess(output, expected.output, statistical_limit(problem, expected))
    row = problem.row(*index_of_largest(element)[:2])
    tests = {"element": (float(element.max()), f"{problem.name(row)} is off by more than 6 sigma")}
    tests |= _pooled_tests(problem, output, expected, r, int((expected.top_weight > 0).sum()), 1.0)
    # Tensor cores' own long sums lean toward zero, so only short contexts have "offset" data.
    default = r.weights == r.query == r.output > 2.0**-20 and not r.cache and not r.scores
    if problem.data == "offset" and default:
        tests["truncation"] = _truncation(output, expected, r)
    failed = [message for margin, message in tests.values() if margin > 1]
    result = Judgement(margins={name: margin for name, (margin, _) in tests.items()})
    if failed:  # The last test gives the most specific message.
        result.failures = [Failure("imprecise-output", failed[-1], row=row, statistical=True)]
    return result


def judge_given(problem: Problem, output: Tensor, expected: RightAnswer, r: Roundoff) -> Judgement:
    """Judge each sequence by itself, so that the right ones cannot outweigh a wrong one."""
    result, start = Judgement(), 0
    for sequence in problem.sequences:
        rows = slice(start, start + len(sequence.query))
        if (expected.top_weight[rows] > 0).any():
            result.include(_judge_sequence(problem, sequence, rows, output, expected, r))
        if result.failures:
            break
        start = rows.stop
    return result


def _judge_sequence(
    problem: Problem,
    sequence: Sequence,
    rows: slice,
    whole: Tensor,
    of_all: RightAnswer,
    r: Roundoff,
) -> Judgement:
    """Judge one sequence. Allow for correlation only where independent errors would fail."""
    output, expected = whole[rows], RightAnswer(*(x[rows] for x in of_all))
    element = excess(output, expected.output, statistical_limit(problem, expected))
    ratios, worst_channels = element.max(-1, keepdim=True)
    order = ratios.flatten().argsort(descending=True).tolist()
    worst_first = [divmod(index, output.shape[1]) for index in order[: int((ratios > 0).sum())]]

    def sigma(at: tuple[int, int], channels: Tensor) -> Tensor:
        correlated = correlated_sigma(sequence.with_one_row(*at), channels, r)
        return expected.sigma[at][channels].clamp(min=correlated)

    result = Judgement(margins={"element": float(element.where(element <= 1, 0).max())})
    beyond = worst_first[: int((ratios > 1).sum())]
    # A wrong output usually fails on its worst element alone, which is far cheaper than a row.
    looks = [(at, worst_channels[at]) for at in beyond[:1]]
    for at, channels in chain(looks, ((at, (element[at] > 1).nonzero()[:, 0]) for at in beyond)):
        limit = expected.bias[at][channels] + _SIGMAS_ON_GIVEN_DATA * sigma(at, channels)
        ratio, index = excess(output[at][channels], expected.output[at][channels], limit).max(0)
        result.measure("element", float(ratio))
        if ratio > 1:
            place = rows.start + at[0], at[1], int(channels[index])
            failure = wrong_element(problem, place, whole, of_all.output, float(limit[index]))
            return Judgement([failure], result.margins)

    if not worst_first:
        return result
    if len(expected.output[worst_first[0]].float().abs().unique()) < _DISTINCT_CHANNELS:
        return result
    # Rows may repeat each other, so they count as one sample.
    tests = _pooled_tests(problem, output, expected, r, 1, 1.0)
    if any(margin > 1 for margin, _ in tests.values()):
        growth = [
            sigma(at, worst_channels[at]) / expected.sigma[at][worst_channels[at]].clamp(min=1e-300)
            for at in worst_first[:_WORST_ROWS]
        ]
        inflation = float(torch.cat(growth).square().mean().sqrt())
        tests = _pooled_tests(problem, output, expected, r, 1, inflation)
    row = problem.row(rows.start + worst_first[0][0], worst_first[0][1])
    for name, (margin, message) in tests.items():
        result.measure(name, margin)
        if margin > 1:
            message = f"in sequence {row.seq}, {message}"
            result.failures = [Failure("imprecise-output", message, row=row)]
    return result


def wrong_element(
    problem: Problem, at: tuple[int, ...], output: Tensor, truth: Tensor, limit: float
) -> Failure:
    row = problem.row(*at[:2])
    code = "wrong-output" if output[at].isfinite() else "non-finite-output"
    values = f"{contrasted(output[at], truth[at])} ± {limit:.2g}"
    return Failure(code, f"{problem.name(row)}, channel {at[2]} is {values}", row=row)


def _pooled_tests(
    problem: Problem,
    output: Tensor,
    expected: RightAnswer,
    r: Roundoff,
    samples: int,
    inflation: float,
) -> Tests:
    """Run the tests that pool all rows. `samples` counts the rows that are independent."""
    live = expected.top_weight[..., 0] > 0
    error, o, slope = (output - expected.output)[live], expected.output[live], expected.slope[live]
    tau = inflation * (expected.sigma**2 + expected.bias**2 / 3).sqrt()[live]
    rms = float((error / tau).square().mean().sqrt())
    message = f"the error is {rms:.2g} times what rounding explains, over the whole output"
    tests = {"aggregate": (rms / (1 + samples**-0.5), message)}
    if problem.sequences[0].options.softcap is not None:
        return tests

    # Fit error = alpha * o + beta * slope. Alpha is a wrong scale of V, and beta of the scores.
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
        # A coarse weight moves every channel along its key's value, which can look like a wrong
        # softmax scale. One direction gets at most the heaviest key's share of the row's variance.
        share = (expected.top_weight / expected.concentration)[live].square()
        variance[1] += (influence[..., 1].square() * share).sum() * o.shape[-1]
    deviation = (variance * len(error) / samples).sqrt()
    for index, what in enumerate(("output", "softmax scale")):
        allowed = 1.5 * u + r.cache + 4 * float(deviation[index])
        message = f"the {what} is off by a factor of {1 + float(fit[index]):.4f}"
        tests[f"{what} factor"] = abs(float(fit[index])) / allowed, message
    return tests


def _truncation(output: Tensor, expected: RightAnswer, r: Roundoff) -> tuple[float, str]:
    live = expected.top_weight[..., 0] > 0
    error, o = (output - expected.output)[live], expected.output[live]
    lean = float((error * o.sign()).sum() / (r.output * o.abs().sum()))
    rows = o.abs().sum(-1, keepdim=True) * expected.concentration[live]
    deviation = ((rows.square().sum() + 2 * o.square().sum()) / 3).sqrt() / o.abs().sum()
    message = f"outputs are not rounded to nearest: their size is off by {lean:+.2f} roundoffs"
    return abs(lean) / (0.4 + 3 * float(deviation)), message
