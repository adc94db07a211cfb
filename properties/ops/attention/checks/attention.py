"""Run one step and compare it with the oracle. Several properties share this check."""

import torch

from kvgate.core.verdict import Error
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference import fp8
from kvgate.reference.attention import SCORES_AT_ONCE

from ..case import Case
from .busy import judge_while_busy
from .shared_pages import judge_copies, judge_sweep
from .step import Step


def agrees_with_oracle(tested: BackendUnderTest, case: Case) -> Judgement:
    if case.sweep:
        return judge_sweep(tested, case)
    step = Step(tested, case).run()
    result = step.judge()
    if result.failures:
        return result
    is_large = case.property == "serving_sizes"
    if case.inputs == "randn" and case.scores <= SCORES_AT_ONCE and not is_large:
        result.error = _relative_error(step)
    if case.copies > 1:
        result.include(judge_copies(step))
    elif is_large and tested.device != "cpu":
        result.include(judge_while_busy(step))
    return result


def _relative_error(step: Step) -> Error | None:
    """Return the kernel's error, and separately the error of quantising its inputs and output."""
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
