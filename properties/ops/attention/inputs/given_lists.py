"""Turn a user's lists of keys for sparse attention into positions, even if they name slots."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvgate.properties.spec.case import MAX_SEQS

from ..batch import Batch
from .given import cached_kv_heads, require_rows


def check_lists(b: Batch) -> None:
    """Give each list that a batch has the shape [tokens, 1 or kv_heads, k]."""
    for name in ("topk_indices", "topk_slots"):
        if (lists := getattr(b, name)) is None:
            continue
        if not isinstance(lists, Tensor) or lists.is_floating_point() or lists.ndim not in (2, 3):
            raise ValueError(
                f"{name} must be integers of shape [tokens, k] or [tokens, kv_heads, k]"
            )
        lists = (lists[:, None] if lists.ndim == 2 else lists).to(b.query.device)
        if lists.shape[1] not in (1, kv_heads := cached_kv_heads(b)):
            raise ValueError(
                f"{name} is {list(lists.shape)}: its second axis must be 1, or the {kv_heads} "
                "KV heads"
            )
        require_rows(name, lists, b.num_actual_tokens or 1)
        setattr(b, name, lists)
    if b.topk_block != 1 and (b.topk_indices is None or b.topk_slots is not None):
        raise ValueError("topk_block needs topk_indices, and topk_slots names only single keys")


def lists_from_slots(b: Batch) -> None:
    """Set `topk_indices` from `topk_slots`, by making each query a sequence of the pages it names.

    If there are more queries than a case can have sequences, neighbouring queries share a sequence.
    A slot that lies past the end of the cache is skipped.
    """
    assert b.topk_slots is not None
    slots = b.topk_slots[: b.num_actual_tokens or len(b.query)]
    size, per_seq = b.page_size, -(-len(slots) // MAX_SEQS)
    slots = slots.long().where((slots >= 0) & (slots < len(b.key_cache) * size), -1)
    tables, positions = [], []
    for some in slots.split(per_seq):
        pages = (some[some >= 0] // size).unique()
        column = torch.searchsorted(pages, (some // size).contiguous())
        positions.append((column * size + some % size).where(some >= 0, -1))
        tables.append(torch.nn.functional.pad(pages.cpu(), (0, -(-per_seq // size))))
    b.block_table = pad_sequence(tables, batch_first=True)
    b.seq_lens = torch.tensor([len(pages) * size for pages in tables])
    b.query_start_loc = (torch.arange(len(tables) + 1) * per_seq).clamp(max=len(slots))
    b.cp_ranks, b.cp_rank, b.cp_interleave, b.global_seq_lens = 1, 0, 1, None
    b.kv_indptr = b.kv_indices = b.kv_last_page_lens = None  # type: ignore[assignment]
    b.max_query_len, b.max_seq_len = per_seq, int(b.seq_lens.max())
    b.topk_indices, b.causal = torch.cat(positions).int(), True
