"""Screen every row of a large step cheaply, so that few rows need the full tests.

The screen computes the oracle's answer, but only the largest terms of each limit. A row that is
within those terms is within the whole limit too. Any other row goes on to the full tests.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..problem import Problem, Sequence
from .bounds import Roundoff, dequantized_toward, in_blocks
from .statistics import SIGMAS
from .tolerance import row_tolerance, usual_tolerance


def clearly_right(problem: Problem, output: Tensor, lse: Tensor | None, r: Roundoff) -> Tensor:
    """Return, for each token, whether all its heads are within the screen's narrower limit."""
    truth, limit, true_lse = in_blocks(problem, partial(_narrow_limits, problem, r))
    error = dequantized_toward(output, problem.output_scale, truth) - truth
    right = (error.abs() <= limit).flatten(1).all(1)
    if lse is not None:
        right &= ((lse - true_lse).abs() <= r.weights).all(1)
    return right.cpu()


@torch.inference_mode()
def _narrow_limits(problem: Problem, r: Roundoff, sequence: Sequence) -> tuple[Tensor, ...]:
    """Return the output, a limit that no full test goes below, and the LSE."""
    value = sequence.value.double()
    truth = replace(sequence, value=value).attend()
    o = truth.output.abs()
    p = truth.logits.sub_(truth.lse.nan_to_num(neginf=0)[..., None]).exp_()
    quarter_of_a_key = o.new_tensor(torch.inf)  # Only a census has this limit.
    if problem.key_unit is not None and len(value):
        quarter_of_a_key = 0.25 * problem.key_unit * p.amax(-1, keepdim=True)

    def weighted(weights: Tensor, x: Tensor) -> Tensor:
        grouped = weights.unflatten(1, (x.shape[1], -1))
        return torch.einsum("qhgk,khd->qhgd", grouped, x).flatten(1, 2)

    mass = weighted(p, value.abs())
    uncancelled = weighted(p.square_(), value.square()).sqrt()
    sigma = ((r.weights**2 + r.output**2 + r.cache**2) / 3) ** 0.5 * uncancelled
    limit = 2 * r.output * o + torch.minimum(SIGMAS * sigma, (r.weights + r.output) * mass)
    size = torch.maximum(o, uncancelled)
    limit = limit.minimum(row_tolerance(r) * size).minimum(usual_tolerance(problem, r, o, size))
    return truth.output, limit.minimum(quarter_of_a_key), truth.lse
