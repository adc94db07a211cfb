"""Plain tolerances, which a row must meet however much its rounding could explain.

Where scores are huge, the derived limits allow almost anything. A row that is within those limits
but outside these tolerances does not fail, but it makes the case inconclusive.
"""

import torch
from torch import Tensor

from kvgate.properties.judge.compare import FP32

from ..problem import Problem
from .bounds import Roundoff

# Kernel tests commonly give `torch.allclose` these values, as both atol and rtol.
_USUAL = {"bfloat16": 2e-2, "float16": 1e-2, "float32": 1e-3}


def row_tolerance(r: Roundoff) -> float:
    """Return the share of a row's size by which it may be off, and still count as shown right."""
    return min(max(16 * r.coarsest, 1 / 64), 1 / 4)


def usual_tolerance(problem: Problem, r: Roundoff, truth: Tensor, size: Tensor) -> Tensor:
    """Return the error that `torch.allclose` would allow each element, with usual settings.

    Where large values cancel, so that `size` is above |truth| + 1, it allows more.
    """
    return max(_USUAL[problem.dtype], 5 * r.coarsest) * torch.maximum(truth.abs() + 1, size)


def far_rows(problem: Problem, r: Roundoff, output: Tensor, truth: Tensor, size: Tensor) -> Tensor:
    """Return which rows of an output, [tokens, heads], are too far from the truth to pass."""
    error = output - truth
    near = error.norm(dim=-1) <= (row_tolerance(r) * size + r.underflow).norm(dim=-1)
    if problem.data == "given":  # `assert_close` must be as strict as the test that it replaces.
        near &= (error.abs() <= usual_tolerance(problem, r, truth, size)).all(-1)
    return ~near


def far_lses(r: Roundoff, lse: Tensor, truth: Tensor) -> Tensor:
    """Return which LSEs, [tokens, heads], are too far from the truth to pass.

    An error in an LSE is a relative error in the sum that it stands for.
    """
    near = (lse - truth).abs() <= row_tolerance(r) + 8 * FP32 * truth.abs()
    return ~torch.where(truth.isfinite(), near, lse == truth)
