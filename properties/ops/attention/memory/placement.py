"""Decide which page holds which tokens, and build the block table as an engine would."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream

from ..case import Case
from ..hazards import HAZARDS

TABLE_PADDING = 256  # Unless it is tight, the table has room for this many more keys.
_UNOWNED_PAGES = 3


@dataclass(frozen=True)
class Placement:
    pool: int  # pages in the cache
    present: np.ndarray  # the sorted ids of the pages that are filled; a huge pool has gaps
    table: np.ndarray  # [seqs, columns]
    slots: list[np.ndarray]  # each sequence's slot for each key; -1 if expired or on another rank
    unowned: dict[str, np.ndarray]  # the other slots of present pages, by region
    spare_page: int  # the page that unused columns of the table name


def place(case: Case) -> Placement:
    """Return the case's placement. The result is cached, so the caller must not change it."""
    moving = [name for name in case.hazards if HAZARDS[name].kind in ("table", "addresses")]
    return _place(case.but(hazards=moving))


@lru_cache(maxsize=4)
def _place(case: Case) -> Placement:
    hazards, size, seqs = case.hazards, case.page_size, range(len(case.seqs))
    shared = [case.shareable_pages(s) if s and "shared_prefix" in hazards else 0 for s in seqs]
    count = sum(case.pages(s) - shared[s] for s in seqs) + _UNOWNED_PAGES
    stream = Stream(case.seed, "pages")
    ids = _first_page(case, count) + (
        stream.permutation(count) if "shuffled_pages" in hazards else np.arange(count)
    )

    own: list[np.ndarray] = []
    taken = 0
    for seq in seqs:
        fresh = ids[taken : taken + case.pages(seq) - shared[seq]]
        own.append(np.concatenate([own[0][: shared[seq]], fresh]) if seq else fresh)
        taken += len(fresh)
    expired = [case.expired_pages(seq) for seq in seqs]
    live = set(np.concatenate([own[seq][expired[seq] :] for seq in seqs]).tolist())
    spare = 0 if "null_page" in hazards else int(ids[taken + 1])

    reach = case.max_seq_len + (0 if "tight_table" in hazards else TABLE_PADDING)
    table = np.full((len(case.seqs), max(1, math.ceil(reach / size))), spare)
    if "stale_ids" in hazards and live:
        table = _sorted(live)[stream.integers(len(live), *table.shape)]
    recycles = "null_page" in hazards or "stale_ids" in hazards
    slots, tails = [], []
    for seq, (_, keys) in enumerate(case.seqs):
        kept = slice(expired[seq] if recycles else 0, len(own[seq]))
        table[seq, kept] = own[seq][kept]
        every = slots_in(own[seq], size)
        every[: expired[seq] * size] = -1
        slots.append(slots_of_keys(case, every, keys) if case.paged else every)
        tails.append(every[case.stored(keys) :])

    present, used = {0, *ids.tolist()}, set(ids[:taken].tolist())
    pages = {"foreign": present - used - {spare}, "spare": {spare}, "expired": used - live}
    if "null_page" in hazards and any(expired):
        pages["expired"].add(0)
    unowned = {region: slots_in(_sorted(some), size) for region, some in pages.items()}
    unowned["tail"] = np.concatenate(tails)
    return Placement(max(present) + 1, _sorted(present), table, slots, unowned, spare)


def _sorted(pages: set[int]) -> np.ndarray:
    return np.array(sorted(pages), np.int64)


def _first_page(case: Case, count: int) -> int:
    if "huge_pool" in case.hazards:
        narrower = case.head_size if case.latent else min(case.head_size, case.value_channels)
        return math.ceil(2**31 / (case.page_size * case.kv_heads * case.row_width(narrower)))
    if "high_pages" in case.hazards:
        return 2**16
    if "far_strides" in case.hazards:
        return 4 * count  # The pool then spans little more than the 2^32 elements that it must.
    return int("null_page" in case.hazards or "reserved_page" in case.hazards)


def slots_in(pages: np.ndarray, page_size: int) -> np.ndarray:
    return (pages[:, None].astype(np.int64) * page_size + np.arange(page_size)).ravel()


def slots_of_keys(case: Case, slots: np.ndarray, keys: int) -> np.ndarray:
    """Return the slot of each of a sequence's keys, given all the slots of its pages."""
    found = np.full(keys, -1)
    found[case.held(keys)] = slots[: case.stored(keys)]
    return found


def metadata(case: Case, table: np.ndarray) -> dict[str, Tensor]:
    """Return a batch's lengths, and its block table in both dense and CSR form."""
    pages = [case.pages(seq) for seq in range(len(case.seqs))]
    lengths = [case.stored(keys) for _, keys in case.seqs]
    used = [row[:count] for row, count in zip(table, pages, strict=True)]
    lists = {
        "block_table": table,
        "query_start_loc": [0, *accumulate(queries for queries, _ in case.seqs)],
        "seq_lens": lengths,
        "kv_indptr": [0, *accumulate(pages)],
        "kv_indices": np.concatenate(used),
        "kv_last_page_lens": [
            keys - (count - 1) * case.page_size if count else 0
            for keys, count in zip(lengths, pages, strict=True)
        ],
    }
    return {name: torch.from_numpy(np.array(x, dtype=np.int32)) for name, x in lists.items()}
