"""Check that a batch agrees with itself where it says one thing twice, as in two forms of table.

Otherwise the oracle would read one form, and the kernel perhaps the other.
"""

import torch
from torch import Tensor

from kvgate.reference.parallel import rank_of

from ..batch import Batch
from .given import table_from_csr, table_of


def check_agreement(b: Batch) -> None:
    """Raise a ValueError for a contradiction, in a paged batch whose lengths have been checked."""
    if b.block_table is not None and b.kv_indices is not None:
        _check_tables(b)
    if b.topk_slots is not None:
        _check_listed_slots(b, b.topk_slots[: b.num_actual_tokens].cpu().long())
    elif b.slot_mapping is not None and b.attn_type == "decoder" and b.topk_indices is None:
        _check_slot_mapping(b)


def _check_tables(b: Batch) -> None:
    csr = table_from_csr(b)
    for seq, keys in enumerate(b.seq_lens.tolist()):
        used = slice(seq, seq + 1), slice(-(-keys // b.page_size))
        if not torch.equal(b.block_table[used], csr[used]):
            raise ValueError(f"block_table and kv_indices give sequence {seq} different pages")


def slots_of_new_tokens(b: Batch) -> Tensor:
    """Return the slot that the table gives each of a decoder's new tokens, or -1 if it has none."""
    lengths = b.seq_lens if b.global_seq_lens is None else b.global_seq_lens
    seq = _sequence_of_each_token(b)
    return _slots_at(b, torch.arange(len(seq)) + (lengths - b.query_start_loc[1:])[seq])


def _check_slot_mapping(b: Batch) -> None:
    """A token that is written elsewhere than its table says will never be read."""
    given = b.slot_mapping[: b.num_actual_tokens]
    wanted = slots_of_new_tokens(b)[: len(given)]
    if len(misplaced := ((given >= 0) & (given != wanted)).nonzero()):
        token = int(misplaced[0])
        raise ValueError(
            f"slot_mapping sends token {token:,} to slot {int(given[token]):,}, but the block "
            f"table has that token in slot {int(wanted[token]):,}"
        )


def _check_listed_slots(b: Batch, slots: Tensor) -> None:
    if b.topk_indices is not None:
        wanted = _slots_at(b, b.topk_indices[: len(slots)].cpu().long())
        if not torch.equal(slots.clamp(min=-1), wanted):
            raise ValueError("topk_slots and topk_indices name different keys")
        return
    table, in_cache = table_of(b), (slots >= 0) & (slots < len(b.key_cache) * b.page_size)
    for seq, own in enumerate(slots.where(in_cache, -1).split(b.query_start_loc.diff().tolist())):
        pages = table[seq, : -(-int(b.seq_lens[seq]) // b.page_size)]
        if not torch.isin(own[own >= 0] // b.page_size, pages).all():
            raise ValueError(f"topk_slots names a page that the table does not give sequence {seq}")


def _sequence_of_each_token(b: Batch) -> Tensor:
    return torch.repeat_interleave(b.query_start_loc.diff())


def _slots_at(b: Batch, positions: Tensor) -> Tensor:
    """Return the slot of each token's positions, [tokens, ...], or -1 where the cache has none."""
    seq = _sequence_of_each_token(b).view(-1, *[1] * (positions.ndim - 1))
    rounds, offset = positions // (b.cp_ranks * b.cp_interleave), positions % b.cp_interleave
    index = rounds * b.cp_interleave + offset  # among the keys that this rank holds
    table = torch.nn.functional.pad(table_of(b), (0, 1))
    held = (positions >= 0) & (index < b.seq_lens[seq])
    held &= rank_of(positions, b.cp_ranks, b.cp_interleave) == b.cp_rank
    pages = table[seq, (index // b.page_size).clamp(0, table.shape[1] - 1)]
    return (pages * b.page_size + index % b.page_size).where(held, -1)
