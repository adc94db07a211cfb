"""The masks that are data: a sequence's tree of draft tokens, and its bidirectional ranges."""

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.properties.spec.case import Case

RANGES = 3  # for each sequence; an unused one is empty


def tree(case: Case, seq: int) -> Tensor | None:
    """Each new token sees itself and its ancestors. A parent is any earlier token, or none."""
    if not case.tree:
        return None
    queries = case.seqs[seq][0]
    mask, draws = np.eye(queries, dtype=bool), Stream(case.seed, "tree", seq)
    for token, choice in enumerate(draws.integers(2**31, queries).tolist()):
        if (parent := choice % (token + 1) - 1) >= 0:
            mask[token] |= mask[parent]
    return torch.from_numpy(mask)


def ranges(case: Case, seq: int) -> Tensor | None:
    """Disjoint and in order. The first starts anywhere, and the others among this step's tokens."""
    if not case.prefix_ranges:
        return None
    keys, context = case.seqs[seq][1], case.context(seq)
    stream = Stream(case.seed, "ranges", seq)
    start = stream.integers(context + 1, 1)
    edges = np.sort([*start, *(context + stream.integers(keys - context + 1, 2 * RANGES - 1))])
    if keys - context <= 3:  # too few for chance: one range holds them all
        edges[1:] = keys
    spans = edges.reshape(RANGES, 2)
    return torch.from_numpy(np.where(spans[:, :1] < spans[:, 1:], spans, 0)).int()


def batched(case: Case, trees: list[Tensor]) -> Tensor:
    """[rows, max_query_len]. What lies outside a sequence's own tree says "visible"."""
    mask, row = torch.ones(case.tokens + case.padding, case.max_query_len, dtype=torch.bool), 0
    for each in trees:
        mask[row : row + len(each), : len(each)] = each
        row += len(each)
    return mask
