"""Decide whether an output is within what rounding explains. Every limit comes from the problem."""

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
from .bounds import RightAnswer, Roundoff, dequantized_toward, expect
from .sampling import sampled_tokens, turns
from .screen import clearly_right
from .tolerance import far_lses, far_rows

OUTPUT_POISON = -29952.0  # It is exact in fp16, bf16 and fp32, and larger than any right answer.
TOO_FAR = "a row is far from the truth, though no further than rounding could explain"
_FLOAT64_NOISE = 2.0**-40  # Terms that cancel exactly may leave this much in the oracle.
_ELEMENTS_AT_ONCE = 2**22  # Judging this much output at a time bounds the memory for its limits.
_SCORES_IN_FULL = 2**21  # A larger step has a sample of this size tested, and the rest screened.


class Observed(NamedTuple):
    """A problem, and what a kernel returned for it. The fields are the arguments of `judge`."""

    problem: Problem
    output: Tensor  # [tokens, heads, value size], as it was returned
    precision: Precision
    lse: Tensor | None = None

    @property
    def expected(self) -> RightAnswer:
        return expect(self.problem, self.precision)

    @property
    def roundoff(self) -> Roundoff:
        return Roundoff.of(self.problem, self.precision)

    def values(self) -> Tensor:
        """Return the output in float64. An fp8 code is read as near to the truth as it can be."""
        return dequantized_toward(self.output, self.problem.output_scale, self.expected.output)

    def excess(self) -> Tensor:
        """Return each element's error, divided by its worst-case limit."""
        return excess(self.values(), self.expected.output, self.expected.limit)

    def lse_excess(self) -> Tensor:
        assert self.lse is not None
        return excess(self.lse.double()[..., None], self.expected.lse, self.expected.lse_limit)

    def with_tokens(self, tokens: Tensor) -> "Observed":
        if len(tokens) == len(self.output):
            return self
        problem, tokens = self.problem.with_tokens(tokens), tokens.to(self.output.device)
        output = self.output.view(torch.uint8)[tokens].view(self.output.dtype)
        lse = None if self.lse is None else self.lse[tokens]
        return Observed(problem, output, self.precision, lse)


def judge(
    problem: Problem, output: Tensor, precision: Precision, lse: Tensor | None = None
) -> Judgement:
    """Judge every row of an output, and of its LSE."""
    observed, result = Observed(problem, output.contiguous(), precision, lse), Judgement()
    # Tokens that are only screened do not count when asking whether zeros would have passed.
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
    """Yield groups of tokens: every token of a small step, and some tokens of a large step.

    A large step gives a sample that includes the last query of each sequence, and then every token
    that the screen did not clear.
    """
    problem, output = observed.problem, observed.output
    tokens, at_once = torch.arange(len(output)), max(1, _ELEMENTS_AT_ONCE // output[0].numel())
    if problem.scores <= _SCORES_IN_FULL:
        yield from tokens.split(at_once)
        return
    last_queries = tokens[turns(problem) == 0].tolist()
    sample = sampled_tokens(problem, _SCORES_IN_FULL, last_queries)
    yield from sample.split(at_once)
    for some in filter(len, tokens[~torch.isin(tokens, sample)].split(at_once)):
        part = observed.with_tokens(some)
        doubtful = some[~clearly_right(part.problem, part.output, part.lse, observed.roundoff)]
        if len(doubtful):
            yield doubtful


def _judge_part(observed: Observed) -> Judgement:
    problem, expected, output = observed.problem, observed.expected, observed.values()
    r, ratio = observed.roundoff, excess(output, expected.output, expected.limit)
    name = "worst case" if problem.key_unit is None else "census"
    result = Judgement(margins={name: float(ratio.max())})
    unwritten = (output == OUTPUT_POISON) & (expected.output > 0.75 * OUTPUT_POISON)
    if unwritten.any():
        token, head, channel = index_of_largest(unwritten.int())
        row = problem.row(token, head)
        message = f"{problem.name(row)}, channel {channel} was never written"
        result.failures.append(Failure("unwritten-output", message, row=row))
    elif ratio.max() > 1:
        at = index_of_largest(ratio)
        limit = float(expected.limit[at])
        result.failures = [statistics.wrong_element(problem, at, output, expected.output, limit)]
    elif problem.data != "probe" and (expected.top_weight > 0).any():
        test = statistics.judge_given if problem.data == "given" else statistics.judge_random
        result.include(test(problem, output, expected, r))
    far = far_rows(problem, r, output, expected.output, expected.size)
    if observed.lse is not None and problem.data == "given":
        far |= far_lses(r, observed.lse, expected.lse[..., 0])
    if far.any():
        row = problem.row(*far.nonzero()[0].tolist())
        result.doubts.append(Doubt(TOO_FAR, problem.name(row)))
    if observed.lse is not None:
        lse = _judge_lse(observed, observed.lse)
        result.margins |= lse.margins
        # A fault in the output usually shows in the LSE too, and is reported only once.
        result.failures = result.failures or lse.failures
    return result


def _what_zeros_would_get(observed: Observed) -> tuple[Tensor, Tensor]:
    """Return which tokens would not have passed as zeros, and which have zero as their answer."""
    problem, expected = observed.problem, observed.expected
    zeros = torch.zeros_like(observed.output)
    zeros = dequantized_toward(zeros, problem.output_scale, expected.output)
    limit = expected.limit
    if problem.data != "probe":
        limit = torch.minimum(limit, statistics.statistical_limit(problem, expected))
    failing = ((zeros - expected.output).abs() > limit).any(-1)
    failing |= far_rows(problem, observed.roundoff, zeros, expected.output, expected.size)
    exactly_zero = expected.top_logit == -torch.inf
    if problem.key_unit is not None or problem.data == "given":  # These values may cancel exactly.
        exactly_zero = expected.output.abs() <= _FLOAT64_NOISE * expected.size
    return failing.any(1).cpu(), exactly_zero.flatten(1).all(1).cpu()


def _judge_lse(observed: Observed, lse: Tensor) -> Judgement:
    problem, expected, ratio = observed.problem, observed.expected, observed.lse_excess()
    result = Judgement(margins={"lse": float(ratio.max())})
    if ratio.max() > 1:
        at = index_of_largest(ratio)
        row, values = problem.row(*at[:2]), contrasted(lse[at[:2]], expected.lse[at], 6)
        message = f"the LSE of {problem.name(row)} is {values} ± {expected.lse_limit[at]:.2g}"
        result.failures.append(Failure("wrong-lse", message, row=row))
    return result
