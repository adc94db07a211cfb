"""Someone else's lists of keys for sparse attention, as positions whichever way they came."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.rules import MAX_SEQS
from kvgate.reference import layouts


def check_lists(b: Batch) -> None:
    """For a batch whose caches have been checked. `topk_indices` decides, if both are given."""
    name = "topk_slots" if b.topk_indices is None else "topk_indices"
    if (lists := getattr(b, name)) is None:
        return
    if not isinstance(lists, Tensor) or lists.is_floating_point() or lists.ndim not in (2, 3):
        raise ValueError(f"{name} must be integers of shape [tokens, k] or [tokens, kv_heads, k]")
    lists = (lists[:, None] if lists.ndim == 2 else lists).to(b.query.device)
    kv_heads = layouts.canonical(b.key_cache, b.layout or "nhd", "key").shape[3]
    if lists.shape[1] not in (1, kv_heads):
        raise ValueError(
            f"{name} is {list(lists.shape)}: its second axis must be 1, or the {kv_heads} KV heads"
        )
    if name == "topk_slots" and b.topk_block != 1:
        raise ValueError("topk_slots names single keys: give blocks as topk_indices")
    b.topk_indices = lists if name == "topk_indices" else _from_slots(b, lists[: len(b.query)])
    b.topk_slots = None


def _from_slots(b: Batch, slots: Tensor) -> Tensor:
    """Slots need no table, so each query becomes a sequence of the pages that it names.

    Past the most sequences that a case has, neighbouring queries share one. A slot that is past
    the cache is skipped.
    """
    size, each = b.page_size, -(-len(slots) // MAX_SEQS)
    slots = slots.long().where((slots >= 0) & (slots < len(b.key_cache) * size), -1)
    tables, positions = [], []
    for some in slots.split(each):
        pages = (some[some >= 0] // size).unique()
        column = torch.searchsorted(pages, (some // size).contiguous())
        positions.append((column * size + some % size).where(some >= 0, -1))
        tables.append(torch.nn.functional.pad(pages.cpu(), (0, -(-each // size))))
    b.block_table = pad_sequence(tables, batch_first=True)
    b.seq_lens = torch.tensor([len(pages) * size for pages in tables])
    b.query_start_loc = (torch.arange(len(tables) + 1) * each).clamp(max=len(slots))
    b.cp_ranks, b.cp_rank, b.cp_interleave, b.global_seq_lens = 1, 0, 1, None
    b.causal = True
    return torch.cat(positions).int()
