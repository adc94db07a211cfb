"""Read a batch of a user's tensors as a case and as a problem."""

import dataclasses
import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvgate.core import vocabulary
from kvgate.reference.attention import Options
from kvgate.reference.cache import Cache, slots_of
from kvgate.reference.layouts import PARTS, Part, canonical
from kvgate.reference.packed_cache import PackedCache, cache_of

from ..batch import Batch, feature_fields, oracle_options
from ..case import Case
from ..problem import Problem, Sequence

COARSEST_FIRST = (torch.bfloat16, torch.float16, torch.float32)


def table_of(b: Batch) -> Tensor:
    """Return the block table in two dimensions, whichever form the batch has."""
    return table_from_csr(b) if b.block_table is None else b.block_table


def table_from_csr(b: Batch) -> Tensor:
    rows = torch.tensor_split(b.kv_indices, b.kv_indptr[1:].tolist())[:-1]
    return pad_sequence(list(rows), batch_first=True, padding_value=-1)


def cache_in(b: Batch, part: Part, channels: int, layout: str = "nhd") -> Cache:
    """Return one of a batch's caches, whose heads have this many channels."""
    tensor, scale = (b.key_cache, b.k_scale) if part == "key" else (b.value_cache, b.v_scale)
    return cache_of(tensor, scale, part, b.layout or layout, b.row_format, channels)


def cached_kv_heads(b: Batch) -> int:
    return canonical(b.key_cache, b.layout or "nhd", "key").shape[3]


def require_rows(name: str, x: Tensor, queries: int) -> None:
    if len(x) < queries:
        raise ValueError(f"{name} has {len(x):,} rows for {queries:,} queries")


def caches_of(b: Batch, layout: str = "nhd") -> tuple[Cache, Cache]:
    keys, value_size = cache_in(b, "key", b.query.shape[-1], layout), b.output.shape[-1]
    if b.latent and isinstance(keys, PackedCache):
        return keys, dataclasses.replace(keys, used=value_size)
    return keys, cache_in(b, "value", value_size, layout)


def slots_of_each_sequence(b: Batch) -> list[tuple[slice, Tensor]]:
    """Return each sequence's rows of the query, and the slots of its keys."""
    rows = (slice(*ends) for ends in pairwise(b.query_start_loc.tolist()))
    sequences = zip(rows, table_of(b), b.seq_lens.tolist(), strict=False)
    return [(own, slots_of(pages, keys, b.page_size)) for own, pages, keys in sequences]


def case_of(b: Batch) -> Case:
    """Return a batch's shapes and settings. Raise a ValueError if they contradict each other."""
    paged, heads = b.attn_type not in vocabulary.UNCACHED, b.query.shape[1]
    kv_heads = b.key.shape[1] if b.key is not None and not paged else caches_of(b)[0].cells.shape[3]
    if not kv_heads or heads % kv_heads:
        raise ValueError(
            f"{heads} query heads cannot share {kv_heads} KV heads: is the layout {b.layout}?"
        )
    fields = feature_fields(b)
    scaled = "kv_dtype" in fields or (b.row_format is not None and b.row_format.layer_scale)
    if scaled and b.k_scale.ndim < 3:
        fields["k_scale"] = float(b.k_scale.min())
        fields["v_scale"] = 1.0 if b.latent else float(b.v_scale.min())
    dtypes = (dtype for dtype in COARSEST_FIRST if dtype in (b.query.dtype, b.output.dtype))
    lengths = b.seq_lens if b.global_seq_lens is None else b.global_seq_lens
    case = Case(
        property="accuracy",
        inputs="randn",
        attn_type=b.attn_type,
        dtype=next(dtypes, torch.bfloat16),
        kv_heads=kv_heads,
        gqa_ratio=heads // kv_heads,
        head_size=b.query.shape[2],
        page_size=b.page_size,
        layout=b.layout if paged and b.layout != "nhd" else None,
        scale=None if math.isclose(b.scale, b.query.shape[2] ** -0.5) else b.scale,
        seqs=list(zip(b.query_start_loc.diff().tolist(), lengths.tolist(), strict=True)),
        **fields,
    )
    for seq, (own, (_, keys)) in enumerate(zip(b.seq_lens.tolist(), case.seqs, strict=True)):
        if own != case.stored(keys):
            raise ValueError(
                f"seq_lens gives sequence {seq} {own:,} keys, but rank {case.cp_rank} holds "
                f"{case.stored(keys):,} of its {keys:,}"
            )
    return case


def pages_of(b: Batch, case: Case, only: range | None = None) -> list[Tensor]:
    """Return each sequence's pages. An id outside the pool becomes -1, if no query reads it."""
    table, pool, found = table_of(b).long().cpu(), len(b.key_cache), []
    for seq in only or range(len(case.seqs)):
        (queries, keys), pages = case.seqs[seq], table[seq, : case.pages(seq)]
        if len(pages) < case.pages(seq):
            raise ValueError(
                f"sequence {seq} has {keys:,} keys, but the block table holds {len(pages):,} "
                f"pages of {b.page_size} for it"
            )
        missing = (pages < 0) | (pages >= pool)
        first_read = case.expired_pages(seq)
        if queries and missing[first_read:].any():
            raise ValueError(
                f"the block table gives sequence {seq} the page {int(pages[missing][-1]):,}, and "
                f"the pool has {pool:,}"
            )
        found.append(pages.masked_fill(missing, -1))
    return found


def problem_of(b: Batch, case: Case, every_key: bool = False, only: range | None = None) -> Problem:
    """Return the problem that a batch poses. Raise a ValueError if a number in use is not finite.

    Only the pages that the block table names are read. In sparse attention, the keys that no list
    names are left out unless `every_key` is set. With `only`, the problem ends with those
    sequences, and the earlier sequences keep their places but have no tokens.
    """
    options, sequences, device = Options(**oracle_options(b)), [], b.query.device
    only, starts = only or range(len(case.seqs)), b.query_start_loc.tolist()
    pages = dict(zip(only, pages_of(b, case, only), strict=True)) if case.paged else {}
    for seq in only:
        start, end = starts[seq : seq + 2]
        query = b.query[start:end]
        if b.q_scale is not None:
            query = query.float() * float(b.q_scale)
        length = case.seqs[seq][1] if end > start else 0
        first, key_pos = length - len(query), torch.from_numpy(case.held(length)).to(device)
        own = dataclasses.replace(options.for_sequence(seq, start, end), tree_start=first)
        if case.paged:
            slots = slots_of(pages[seq], len(key_pos), b.page_size).to(device)
            kept = (slots >= 0) & (_is_listed(own, key_pos) | every_key)
            slots, key_pos = slots[kept], key_pos[kept]
            key, value = (_dequantized(cache, slots) for cache in caches_of(b))
        else:
            assert b.key is not None and b.value is not None
            key, value = b.key[start:end].to(device), b.value[start:end].to(device)
        query_pos = torch.arange(first, length, device=device)
        sequences.append(Sequence(query, key, value, own, query_pos, key_pos, first))
        _require_finite(sequences[-1], seq, case.first_visible(case.context(seq)))
    empty = sequences[0].with_queries(slice(0)).with_keys(slice(0))
    return Problem(
        [empty] * only.start + sequences,
        case.dtype,
        cross=case.attn_type == "encoder_decoder",
        kv_dtype=case.kv_dtype,
        row_format=case.row_format,
        cache_scales=cache_scales(b, case),
        q_scale=None if b.q_scale is None else float(b.q_scale),
        output_scale=None if b.output_scale is None else float(b.output_scale),
    )


def cache_scales(b: Batch, case: Case) -> dict[Part, Tensor]:
    """Return the scales of a quantised cache, as `Problem.cache_scales` holds them."""
    if not case.quantized:
        return {}
    one = torch.ones((), device=b.query.device)
    scales = (one, one) if b.k_scale.ndim == 3 else (b.k_scale, b.v_scale)
    return {part: x.expand(case.kv_heads)[:, None] for part, x in zip(PARTS, scales, strict=True)}


def _is_listed(options: Options, key_pos: Tensor) -> Tensor:
    if options.topk_indices is None:
        return torch.ones_like(key_pos, dtype=torch.bool)
    return torch.isin(key_pos // options.topk_block, options.topk_indices)


def _dequantized(cache: Cache, slots: Tensor) -> Tensor:
    """Return these slots' numbers. fp32 holds code * scale far more exactly than a limit asks."""
    if isinstance(cache, PackedCache):
        return torch.cat([cache.read(some).float() for some in slots.split(2**12)])
    stored = cache.stored(slots)
    return stored.float() * cache.scales(slots) if stored.element_size() == 1 else stored


def _require_finite(sequence: Sequence, seq: int, first_visible: int) -> None:
    seen = (sequence.key_pos >= first_visible) & _is_listed(sequence.options, sequence.key_pos)
    for name in ("query", "key", "value"):
        broken = ~getattr(sequence, name).isfinite().flatten(1).all(1)
        positions = broken.nonzero() if name == "query" else sequence.key_pos[broken & seen]
        if len(positions):
            raise ValueError(
                f"{name} {int(positions[0]):,} of sequence {seq} holds NaN or infinity, so the "
                "step has no right answer"
            )
