"""Choose the queries of a large step that get the full tests."""

import torch
from torch import Tensor

from ..problem import Problem

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, even over the rows within a tile.


def turns(problem: Problem) -> Tensor:
    """Return the order in which each sequence's tokens are sampled. The last query has turn 0."""
    found = []
    for sequence in problem.sequences:
        back = torch.arange(len(sequence.query), dtype=torch.float64).flip(0)
        found.append((back * _GOLDEN % 1).argsort().argsort())
    return torch.cat(found)


def sampled_tokens(problem: Problem, most_scores: float, first: list[int]) -> Tensor:
    """Return ascending tokens: those in `first`, then an equal number from each sequence."""
    costs = [
        torch.full((len(each.query),), each.query.shape[1] * len(each.key))
        for each in problem.sequences
    ]
    turn = turns(problem)
    turn[first] = -1
    order = turn.argsort(stable=True)
    count = int((torch.cat(costs)[order].cumsum(0) <= most_scores).sum())
    return order[: max(count, len(first), 1)].sort().values
