"""Attention agrees with the oracle."""

import torch

from kvgate.core.verdict import Error
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judge import Judgement, hard_limit, judge_lse, judge_output
from kvgate.properties.memory.codec import nearest_meaning
from kvgate.properties.spec.case import Case
from kvgate.reference import fp8
from kvgate.reference.attention import SCORES_AT_ONCE, attend
from kvgate.reference.masks import positions


def agrees_with_oracle(tested: BackendUnderTest, case: Case) -> Judgement:
    step = Step(tested, case).run()
    result = judge_step(step)
    if case.inputs == "randn" and not result.failures:
        result.error = _error(step)
    return result


def judge_step(step: Step) -> Judgement:
    case, truth = step.case, step.expected.output
    result = judge_output(case, step.output, step.expected, step.roundoff)
    if case.fp8_output:
        zeros = torch.zeros_like(truth, dtype=torch.float8_e4m3fn)
        missed = truth - nearest_meaning(zeros, step.inputs.output_scale, truth)
        limit = hard_limit(case, step.expected)
        result.conclusive = bool(((missed.abs() > limit) | (limit == 0)).any())
    if step.lse is not None:
        lse = judge_lse(case, step.lse, step.expected.lse, step.expected.lse_limit)
        result.margins |= lse.margins
        # Whatever spoils the output spoils its LSE too, and is not a second failure.
        result.failures = result.failures or lse.failures
    result.failures = step.failures + result.failures
    return result


def _error(step: Step) -> Error | None:
    """What the kernel costs, and apart from it what quantising its inputs and output does."""
    case, truth = step.case, step.expected.output
    if not truth.any() or case.heads * case.max_query_len * case.max_seq_len > SCORES_AT_ONCE:
        return None
    kernel = float((step.output - truth).norm() / truth.norm())
    if not (case.quantized or case.fp8_output):
        return Error(kernel)
    exact = torch.cat(
        [
            attend(*s[:3], positions(len(s.query), len(s.key)), s.under(step.inputs.options)).output
            for s in step.inputs.sequences
        ]
    )
    if case.fp8_output:
        scale = step.inputs.output_scale
        truth = fp8.dequantize(fp8.quantize(truth, torch.float8_e4m3fn, scale), scale)
    return Error(kernel, float((truth - exact).norm() / exact.norm()))
