"""What the adapters of sparse kernels share: flat caches, and their conventions for the LSE."""

import math

import torch
from torch import Tensor

from kvgate import Batch


def as_rows(b: Batch) -> tuple[Tensor, Tensor]:
    """Return the latent cache as [rows, 1, width], and the lists as [tokens, 1, k] of its rows.

    Pages need not be adjacent, so a row is the largest step that reaches every token.
    """
    assert b.topk_slots is not None
    pages, size, _, width = b.key_cache.shape
    page_stride, token_stride = b.key_cache.stride()[:2]
    step = math.gcd(page_stride, token_stride) if size > 1 else page_stride
    count = ((pages - 1) * page_stride + (size - 1) * token_stride) // step + 1
    slots = b.topk_slots[: b.num_actual_tokens]
    rows = slots // size * (page_stride // step) + slots % size * (token_stride // step)
    return b.key_cache.as_strided((count, 1, width), (step, width, 1)), rows.where(slots >= 0, -1)


def sequence_of_each_token(b: Batch) -> Tensor:
    tokens = torch.arange(b.num_actual_tokens, device=b.query.device, dtype=torch.int32)
    return torch.searchsorted(b.query_start_loc[1:], tokens, right=True, out_int32=True)


def with_sinks(lse: Tensor, empty: Tensor, b: Batch) -> Tensor:
    """Return kvgate's LSE, given one that lacks the sink and has any value in `empty` rows."""
    lse = lse.masked_fill(empty, -torch.inf)
    return lse if b.sinks is None else torch.logaddexp(lse, b.sinks)
