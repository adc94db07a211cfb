"""Which queries to judge, when a step has more scores than the oracle can afford."""

import torch
from torch import Tensor

from kvgate.properties.problem import Problem

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, over every remainder of a tile too
_SCORES_ON_A_CPU, _SCORES_ON_A_GPU = 2**27, 2**34  # each takes some tens of seconds


def affordable_scores(device: torch.device) -> int:
    return _SCORES_ON_A_CPU if device.type == "cpu" else _SCORES_ON_A_GPU


def sampled_tokens(problem: Problem, most_scores: float, first: list[int]) -> Tensor:
    """Ascending rows of the output: those in `first`, then the same number of each sequence."""
    ranks, costs = [], []
    for sequence in problem.sequences:
        queries, heads = sequence.query.shape[:2]
        back = torch.arange(queries, dtype=torch.float64).flip(0)  # so the last query comes first
        ranks.append((back * _GOLDEN % 1).argsort().argsort())
        costs.append(torch.full((queries,), heads * len(sequence.key)))
    rank = torch.cat(ranks)
    rank[first] = -1
    order = rank.argsort(stable=True)
    count = int((torch.cat(costs)[order].cumsum(0) <= most_scores).sum())
    return order[: max(count, len(first), 1)].sort().values
