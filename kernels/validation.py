"""Check the arguments of `paged_attention`. Each function raises ValueError for a bad one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvgate.kernels.addressing import (
    Csr,
    Geometry,
    geometry_of,
    require_integers,
    require_vector,
    rows_of,
)
from kvgate.kernels.fp8 import FORMATS
from kvgate.kernels.lengths import Lengths
from kvgate.kernels.placement import require_apart, same_view

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FP8 = torch.float8_e4m3fn


def overlaps(tensors: Mapping[str, Tensor | None]) -> None:
    """Refuse outputs that overlap other tensors, unless the output is exactly the query.

    That case is safe because each row is read before it is written.
    """
    query, output = tensors["query"], tensors["output"]
    assert query is not None and output is not None
    in_place = ("output", "query") if same_view(query, output) else ("output",)
    require_apart("output", output, {n: x for n, x in tensors.items() if n not in in_place})
    require_apart("lse", tensors["lse"], {n: x for n, x in tensors.items() if n != "lse"})


def geometry(cache: Tensor, layout: str, paged: bool, is_value: bool = False) -> Geometry:
    """Return a cache's sizes. An encoder's rows have no pages, so their page size is 0."""
    if paged:
        return geometry_of(cache, layout, is_value)
    rows_of("value" if is_value else "key", cache)
    return Geometry(cache.shape[0], 0, *cache.shape[1:])


def _is_quantized(x: Tensor) -> bool:
    return x.dtype == torch.int8 or x.dtype in FORMATS


def caches(
    query: Tensor, key: Tensor, value: Tensor, layout: str, paged: bool
) -> tuple[Geometry, Geometry]:
    """Check that the caches match each other and the query, and return their sizes."""
    keys, values = geometry(key, layout, paged), geometry(value, layout, paged, True)
    if not (query.dtype in _DTYPES and _is_quantized(key)) and (
        query.dtype not in (*_DTYPES, _FP8) or key.dtype != query.dtype
    ):
        raise ValueError(
            f"a {query.dtype} query with {key.dtype} keys: the query must be fp16, bf16 or fp32, "
            "and the keys the same, fp8 or int8; or both must be e4m3fn"
        )
    if keys[:3] != values[:3] or value.dtype != key.dtype or keys.head_size != query.shape[-1]:
        raise ValueError(
            f"query {list(query.shape)}, {key.dtype} keys {list(key.shape)} "
            f"and {value.dtype} values {list(value.shape)} do not match"
        )
    return keys, values


def results(
    query: Tensor,
    values: Geometry,
    output: Tensor,
    lse: Tensor | None,
    q_scale: Tensor | None,
    output_scale: Tensor | None,
) -> None:
    shape = *query.shape[:2], values.head_size
    if output.shape != shape:
        raise ValueError(f"output must be {list(shape)}, not {list(output.shape)}")
    if lse is not None and (lse.shape != shape[:2] or not lse.is_contiguous()):
        raise ValueError(f"lse must be a dense {list(shape[:2])}, not {list(lse.shape)}")
    if lse is not None and lse.dtype != torch.float32:
        raise ValueError(f"lse must be fp32, not {lse.dtype}")
    if output.dtype not in _DTYPES and not _is_quantized(output):
        raise ValueError(f"output must be fp16, bf16, fp32, fp8 or int8, not {output.dtype}")
    for name, x, scale in (("q_scale", query, q_scale), ("output_scale", output, output_scale)):
        require_vector(name, scale, 1)
        if (x.dtype not in _DTYPES) != (scale is not None):
            raise ValueError(f"{name} goes with an fp8 tensor, and that is {x.dtype}")


def lengths(given: Lengths) -> None:
    seqs = len(given.query_start_loc) - 1
    require_vector("query_start_loc", given.query_start_loc, seqs + 1)
    require_vector("indptr", given.indptr, seqs + 1)
    require_vector("seq_lens" if given.indptr is None else "last_page_lens", given.seq_lens, seqs)
    for x in given:
        require_integers("query_start_loc and the lengths", x)


def table(block_table: Tensor | Csr | None, seq_lens: Tensor | None) -> None:
    if isinstance(block_table, Csr):
        if seq_lens is not None:
            raise ValueError("a Csr table has the lengths, so seq_lens must be None")
        require_vector("indices", block_table.indices, len(block_table.indices))
        require_integers("indices", block_table.indices)
    elif block_table is None or seq_lens is None:
        if block_table is not seq_lens:
            raise ValueError("give both block_table and seq_lens, or neither for encoder attention")
    elif block_table.ndim != 2 or len(block_table) < len(seq_lens):
        raise ValueError(f"block_table {list(block_table.shape)} needs {len(seq_lens)} rows")
    elif block_table.shape[1] > 1 and block_table.stride(1) != 1:
        raise ValueError("the rows of block_table must be dense")
    else:
        require_integers("block_table", block_table)


def scoring(
    heads: int, scale: float, softcap: float | None, slopes: Tensor | None, sinks: Tensor | None
) -> None:
    for name, x in (("scale", scale), ("softcap", softcap)):
        if x is not None and not 0 < x <= torch.finfo(torch.float32).max:
            raise ValueError(f"{name} must be positive and finite, not {x}")
    require_vector("alibi_slopes", slopes, heads)
    require_vector("sinks", sinks, heads)


def masks(
    causal: bool,
    window: int | None,
    chunk: int | None,
    tree: Tensor | None,
    ranges: Tensor | None,
    causal_flags: Tensor | None,
    chunk_lookback: int,
    clamped_ranges: bool,
    query: Tensor,
    query_start_loc: Tensor,
) -> None:
    given = [x for x in (chunk, tree, ranges) if x is not None]
    if len(given) > 1 or (given and not causal):
        raise ValueError("give at most one of chunk, tree_mask and prefix_ranges, with causal=True")
    if window is not None and (chunk is not None or tree is not None):
        raise ValueError("a window does not combine with chunk or tree_mask")
    if tree is not None and not (
        tree.dtype == torch.bool
        and tree.ndim == 2
        and len(tree) >= len(query)
        and tree[:1].is_contiguous()
    ):
        raise ValueError(f"tree_mask must be bool [{len(query)}, queries], with dense rows")
    seqs = len(query_start_loc) - 1
    if ranges is not None and not (ranges.shape[::2] == (seqs, 2) and ranges.is_contiguous()):
        raise ValueError(f"prefix_ranges must be a dense [{seqs}, n, 2], not {list(ranges.shape)}")
    require_vector("causal_flags", causal_flags, seqs)
    if causal_flags is not None and (causal or causal_flags.dtype != torch.bool):
        raise ValueError("causal_flags must be bool, and goes with causal=False")
    if chunk_lookback < 0 or (chunk_lookback and chunk is None):
        raise ValueError(f"chunk_lookback is {chunk_lookback}: it needs a chunk, and is at least 0")
    if clamped_ranges and (ranges is None or window is None):
        raise ValueError("clamped_ranges needs prefix_ranges and a window")
