"""Attention agrees with the oracle. These properties differ in what they draw."""

import torch

from kvgate.core.verdict import Error
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference import fp8
from kvgate.reference.attention import SCORES_AT_ONCE

from ..case import Case
from .busy import judge_while_busy
from .copies import judge_copies
from .step import Step


def agrees_with_oracle(tested: BackendUnderTest, case: Case) -> Judgement:
    step = Step(tested, case).run()
    result = step.judge()
    if result.failures:
        return result
    if (
        case.inputs == "randn"
        and case.scores <= SCORES_AT_ONCE
        and case.property != "serving_sizes"
    ):
        result.error = _error(step)
    if case.copies > 1:
        result.include(judge_copies(step))
    elif case.property == "serving_sizes" and tested.device != "cpu":
        result.include(judge_while_busy(step))
    return result


def _error(step: Step) -> Error | None:
    """What the kernel costs, and apart from it what quantising its inputs and output does."""
    case, truth = step.case, step.observed.expected.output
    if not truth.any():
        return None
    kernel = float((step.observed.values() - truth).norm() / truth.norm())
    if not (case.quantized or case.fp8_output):
        return Error(kernel)
    exact = torch.cat([sequence.attend().output for sequence in step.problem.sequences])
    if (scale := step.problem.output_scale) is not None:
        truth = fp8.dequantize(fp8.quantize(truth, torch.float8_e4m3fn, scale), scale)
    return Error(kernel, float((truth - exact).norm() / exact.norm()))
