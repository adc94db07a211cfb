"""Sparse attention's lists of keys, and the indexer that chooses them."""

import torch
from torch import Tensor


def times_listed(indices: Tensor, key_pos: Tensor, block: int) -> Tensor:
    """Return how often each list names each key or its block, as [queries, lists, keys].

    indices: [queries, lists, k], in any order. An entry that names no key, such as -1, is skipped.
    """
    ordered = indices.long().sort(-1).values.contiguous()
    wanted = (key_pos // block).expand(*indices.shape[:2], -1).contiguous()
    return torch.searchsorted(ordered, wanted, right=True) - torch.searchsorted(ordered, wanted)


def indexer_logits(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
    """Return [queries, keys] logits from [queries, heads, d], [queries, heads] and [keys, d]."""
    dots = torch.einsum("qhd,kd->qhk", query.double(), key.double())
    return torch.einsum("qh,qhk->qk", weights.double(), dots.clamp(min=0))


def top_k(logits: Tensor, k: int) -> Tensor:
    """Return the indices of each row's k largest logits above -inf, padded with -1."""
    values, indices = torch.nn.functional.pad(logits, (0, k), value=-torch.inf).topk(k)
    return indices.where(values > -torch.inf, -1)
