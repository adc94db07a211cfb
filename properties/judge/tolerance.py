"""Plain tolerances, which a row must meet however much its rounding could explain.

Where scores are huge, the derived limits allow almost anything. A row that is within them but not
within these tolerances is no fault. It is not shown to be right either.
"""

import torch
from torch import Tensor

from kvgate.properties.judge.bounds import FP32, Roundoff
from kvgate.properties.problem import Problem

# What kernel tests commonly give `torch.allclose` as both atol and rtol.
_USUAL = {"bfloat16": 2e-2, "float16": 1e-2, "float32": 1e-3}


def usual_tolerance(problem: Problem, r: Roundoff, truth: Tensor, size: Tensor) -> Tensor:
    """Return each element's room in a usual test. It is more only where large values cancel."""
    return max(_USUAL[problem.dtype], 5 * r.coarsest) * torch.maximum(truth.abs() + 1, size)


def far_rows(problem: Problem, r: Roundoff, output: Tensor, truth: Tensor, size: Tensor) -> Tensor:
    """Return which rows of an output, [tokens, heads], are too far from the truth to pass."""
    error = output - truth
    near = error.norm(dim=-1) <= (r.tolerance * size + r.underflow).norm(dim=-1)
    if problem.data == "given":  # `assert_close` takes the place of such a test
        near &= (error.abs() <= usual_tolerance(problem, r, truth, size)).all(-1)
    return ~near


def far_lses(r: Roundoff, lse: Tensor, truth: Tensor) -> Tensor:
    """As `far_rows`. An error in an LSE is a relative error in the sum that it stands for."""
    near = (lse - truth).abs() <= r.tolerance + 8 * FP32 * truth.abs()
    return ~torch.where(truth.isfinite(), near, lse == truth)
