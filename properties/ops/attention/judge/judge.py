"""The judge: is an output within what rounding explains? Every limit comes from the problem."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.core.verdict import Failure, contrasted
from kvgate.properties.judge.compare import excess, index_of_largest
from kvgate.properties.judge.judgement import ZEROS, Doubt, Judgement, evidence

from ..problem import Problem
from . import statistics
from .bounds import Expected, Roundoff, expect, nearest_meaning
from .sampling import sampled_tokens, turns
from .screen import clearly_right
from .tolerance import far_lses, far_rows

OUTPUT_POISON = -29952.0  # exact in every wide dtype, and larger than any answer to a case
TOO_FAR = "a row is far from the truth, though no further than rounding could explain"
_FLOAT64_NOISE = 2.0**-40  # what the oracle leaves of terms that cancel exactly
_ELEMENTS_AT_ONCE = 2**22  # of the output, which bounds the memory that its limits take
_SCORES_IN_FULL = 2**21  # a larger step has a sample of this size, and the rest is screened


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
        return nearest_meaning(self.output, self.problem.output_scale, self.expected.output)

    def with_tokens(self, tokens: Tensor) -> "Observed":
        if len(tokens) == len(self.output):
            return self
        problem, tokens = self.problem.with_tokens(tokens), tokens.to(self.output.device)
        output = self.output.view(torch.uint8)[tokens].view(self.output.dtype)
        return Observed(
            problem, output, self.precision, self.lse if self.lse is None else self.lse[tokens]
        )


def judge(
    problem: Problem, output: Tensor, precision: Precision, lse: Tensor | None = None
) -> Judgement:
    """Judge every row of an output, and of its LSE."""
    observed, result = Observed(problem, output.contiguous(), precision, lse), Judgement()
    # A token that only the screen has seen says nothing about zeros, for or against.
    zeros_fail = torch.zeros(len(output), dtype=torch.bool)
    zero_is_right = torch.ones(len(output), dtype=torch.bool)
    for tokens in _tokens_for_the_full_tests(observed):
        part = observed.with_tokens(tokens)
        result.include(_judge_part(part))
        if result.failures:
            return result
        zeros_fail[tokens], zero_is_right[tokens] = _what_zeros_would_get(part)
    # Where every answer is exactly zero, any other answer is the plainly wrong one.
    zeros_fail |= zero_is_right.all()
    rows = [len(each.query) for each in problem.sequences]
    result.include(evidence(ZEROS, zeros_fail, zero_is_right, rows))
    return result


def _tokens_for_the_full_tests(observed: Observed) -> Iterator[Tensor]:
    """Yield groups of tokens: all those of a small step, and some of a large one.

    A large step gives a sample, with a query of each sequence, and then every token that the screen
    did not clear.
    """
    problem, output = observed.problem, observed.output
    tokens, at_once = torch.arange(len(output)), max(1, _ELEMENTS_AT_ONCE // output[0].numel())
    if problem.scores <= _SCORES_IN_FULL:
        yield from tokens.split(at_once)
        return
    last_queries = tokens[turns(problem) == 0].tolist()
    sample = sampled_tokens(problem, _SCORES_IN_FULL, last_queries)
    yield from sample.split(at_once)
    r = Roundoff.of(problem, observed.precision)
    for some in filter(len, tokens[~torch.isin(tokens, sample)].split(at_once)):
        part = observed.with_tokens(some)
        doubtful = some[~clearly_right(part.problem, part.output, part.lse, r)]
        if len(doubtful):
            yield doubtful


def _judge_part(observed: Observed) -> Judgement:
    problem, expected, output = observed.problem, observed.expected, observed.values()
    r = Roundoff.of(problem, observed.precision)
    ratio = excess(output, expected.output, expected.limit)
    result = Judgement(
        margins={"worst case" if problem.key_unit is None else "census": float(ratio.max())}
    )
    unwritten = (output == OUTPUT_POISON) & (expected.output > 0.75 * OUTPUT_POISON)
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
    elif problem.data != "probe" and (expected.top_weight > 0).any():
        test = statistics.judge_given if problem.data == "given" else statistics.judge_random
        result.include(test(problem, output, expected, r))
    far = far_rows(problem, r, output, expected.output, expected.size)
    if observed.lse is not None and problem.data == "given":
        far |= far_lses(r, observed.lse, expected.lse[..., 0])
    for token, head in far.nonzero()[:1].tolist():
        result.doubts.append(Doubt(TOO_FAR, problem.name(problem.row(token, head))))
    if observed.lse is not None:
        lse = judge_lse(problem, observed.lse, expected.lse, expected.lse_limit)
        result.margins |= lse.margins
        # Whatever spoils the output spoils its LSE too, and is not a second failure.
        result.failures = result.failures or lse.failures
    return result


def _what_zeros_would_get(observed: Observed) -> tuple[Tensor, Tensor]:
    """Return which tokens would not have passed as zeros, and which have zero as their answer."""
    problem, expected = observed.problem, observed.expected
    zeros = nearest_meaning(
        torch.zeros_like(observed.output), problem.output_scale, expected.output
    )
    limit = expected.limit
    if problem.data != "probe":
        limit = torch.minimum(limit, statistics.statistical_limit(problem, expected))
    failing = ((zeros - expected.output).abs() > limit).any(-1)
    r = Roundoff.of(problem, observed.precision)
    failing |= far_rows(problem, r, zeros, expected.output, expected.size)
    exactly_zero = expected.top_logit == -torch.inf
    if problem.key_unit is not None or problem.data == "given":  # whose values may cancel
        exactly_zero = expected.output.abs() <= _FLOAT64_NOISE * expected.size
    return failing.any(1).cpu(), exactly_zero.flatten(1).all(1).cpu()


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
