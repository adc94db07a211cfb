"""The judge: is an output within what rounding explains? Every limit comes from the problem."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.core.verdict import Error, Failure, contrasted
from kvgate.properties.judge import statistics
from kvgate.properties.judge.bounds import Expected, Roundoff, excess, expect, index_of_largest
from kvgate.properties.judge.sampling import affordable_scores, sampled_tokens
from kvgate.properties.problem import Problem

OUTPUT_POISON = -29952.0  # exact in every wide dtype, and larger than any answer to a case
ALL_ZEROS = "an output of all zeros would have passed"
_ELEMENTS_AT_ONCE = 2**22  # of the output, which bounds the memory that its limits take


@dataclass
class Judgement:
    failures: list[Failure] = field(default_factory=list)
    margins: dict[str, float] = field(default_factory=dict)  # each test's error over its limit
    conclusive: bool = True  # false if an output of all zeros would have passed
    error: Error | None = None
    caveats: list[str] = field(default_factory=list)
    difference: Tensor | None = None  # between a relation's runs, over its limit: [tokens, heads]

    def include(self, other: "Judgement") -> None:
        self.failures += other.failures
        self.caveats += other.caveats
        for name, margin in other.margins.items():
            self.margins[name] = max(margin, self.margins.get(name, 0))

    def saying(self, run: str) -> "Judgement":
        """With each failure's message led by the run that it came in."""
        self.failures = [replace(x, message=f"{run}, {x.message}") for x in self.failures]
        return self


class Observed(NamedTuple):
    """What a kernel made of a problem: the arguments of `judge`, and of diagnosis."""

    problem: Problem
    output: Tensor  # [tokens, heads, value size], as it was returned
    precision: Precision
    lse: Tensor | None = None

    @property
    def expected(self) -> Expected:
        return expect(self.problem, self.precision)

    def values(self) -> Tensor:
        """The output in float64. An fp8 code is given the benefit of all that rounds to it."""
        if self.problem.output_scale is None:
            return self.output.double()
        return _nearest_meaning(self.output, self.problem.output_scale, self.expected.output)

    def with_tokens(self, tokens: Tensor) -> "Observed":
        if len(tokens) == len(self.output):
            return self
        problem, tokens = self.problem.with_tokens(tokens), tokens.to(self.output.device)
        output = self.output.view(torch.uint8)[tokens].view(self.output.dtype)
        return Observed(
            problem, output, self.precision, self.lse if self.lse is None else self.lse[tokens]
        )


def judge(
    problem: Problem,
    output: Tensor,
    precision: Precision,
    lse: Tensor | None = None,
    most_scores: float = math.inf,
) -> Judgement:
    """Judge an output, and its LSE. With more than `most_scores`, a sample of it is judged.

    So it is of given data that has more scores than its device can afford.
    """
    observed, result = (
        Observed(problem, output.contiguous(), precision, lse),
        Judgement(conclusive=False),
    )
    tokens, given = torch.arange(len(output)), problem.data == "given"
    most_scores = min(most_scores, affordable_scores(output.device) if given else math.inf)
    if problem.scores > most_scores:
        values = output.float().flatten(1)
        broken = (~values.isfinite() | (values == OUTPUT_POISON)).any(1).nonzero()[:1, 0]
        tokens = sampled_tokens(problem, most_scores, broken.tolist())
        sample = f"{len(tokens):,} of the {len(output):,}" if given else "the largest steps'"
        result.caveats.append(
            f"only a sample of {sample} queries was judged; "
            "the others were checked for NaN and infinity alone"
        )
    for some in tokens.split(max(1, _ELEMENTS_AT_ONCE // output[0].numel())):
        part = _judge_part(observed.with_tokens(some))
        result.include(part)
        result.conclusive |= part.conclusive
        if part.failures:
            break
    return result


def _judge_part(observed: Observed) -> Judgement:
    problem, expected, output = observed.problem, observed.expected, observed.values()
    ratio = excess(output, expected.output, expected.limit)
    result = Judgement(
        margins={"worst case" if problem.key_unit is None else "census": float(ratio.max())}
    )
    unwritten = (output == OUTPUT_POISON) & (expected.output > 0.75 * OUTPUT_POISON)
    dense = problem.data != "probe" and problem.output_scale is None
    if unwritten.any():
        token, head, channel = index_of_largest(unwritten.int())
        row = problem.row(token, head)
        message = f"{problem.name(row)}, channel {channel} was never written"
        result.failures.append(Failure("unwritten-output", message, row=row))
    elif ratio.max() > 1:
        at = index_of_largest(ratio)
        limit = float(expected.limit[at])
        result.failures.append(
            statistics.wrong_element(problem, at, output, expected.output, limit)
        )
    elif dense and (expected.top_weight > 0).any():
        test = statistics.judge_given if problem.data == "given" else statistics.judge_random
        margins, failure, caveats = test(
            problem, output, expected, Roundoff.of(problem, observed.precision)
        )
        result.include(Judgement([failure] if failure else [], margins, caveats=[*caveats]))
    result.conclusive = _tells_zeros_apart(observed, dense)
    if observed.lse is not None:
        lse = judge_lse(problem, observed.lse, expected.lse, expected.lse_limit)
        result.margins |= lse.margins
        # Whatever spoils the output spoils its LSE too, and is not a second failure.
        result.failures = result.failures or lse.failures
    return result


def _tells_zeros_apart(observed: Observed, dense: bool) -> bool:
    """Whether an output of all zeros would fail, or else is the exact answer."""
    problem, expected = observed.problem, observed.expected
    zeros = observed._replace(output=torch.zeros_like(observed.output)).values()
    limit = expected.limit
    if dense:
        limit = torch.minimum(limit, statistics.statistical_limit(problem, expected))
    exact = (problem.key_unit is not None or problem.data == "given") and not expected.output.any()
    return exact or bool((((expected.output - zeros).abs() > limit) | (limit == 0)).any())


def judge_lse(problem: Problem, lse: Tensor, truth: Tensor, limit: Tensor) -> Judgement:
    ratio = excess(lse.double()[..., None], truth, limit)
    result = Judgement(margins={"lse": float(ratio.max())})
    if ratio.max() > 1:
        at = index_of_largest(ratio)
        row = problem.row(*at[:2])
        values = f"{contrasted(lse[at[:2]], truth[at], 6)} ± {float(limit[at]):.2g}"
        result.failures.append(
            Failure("wrong-lse", f"the LSE of {problem.name(row)} is {values}", row=row)
        )
    return result


def _nearest_meaning(codes: Tensor, scale: float, wanted: Tensor) -> Tensor:
    """Of all the numbers that round to each fp8 code, the one nearest to `wanted`."""
    grid = torch.arange(256, dtype=torch.uint8, device=codes.device).view(codes.dtype).double()
    grid, got = grid[grid.isfinite()].unique(), codes.double()
    infinity = grid.new_tensor([torch.inf])
    edges = torch.cat([-infinity, (grid[1:] + grid[:-1]) / 2, infinity]) * scale
    index = torch.searchsorted(grid, got.nan_to_num(0).contiguous())
    return torch.where(got.isnan(), got, wanted.clamp(edges[index], edges[index + 1]))
