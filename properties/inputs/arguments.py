"""The arguments of `assert_close`, or the tensors of a capture, checked and made into a batch."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.properties.arrays import as_tensor
from kvgate.properties.features import AXES
from kvgate.properties.features.packed_rows import format_from
from kvgate.properties.inputs.given import COARSEST_FIRST, table_of
from kvgate.properties.inputs.given_lists import check_lists
from kvgate.properties.spec.batch import Batch
from kvgate.reference import layouts
from kvgate.reference.formats import RowFormat

_FIELDS = {field.name: field for field in dataclasses.fields(Batch)}
_FP8 = torch.float8_e4m3fn  # of queries and outputs
_INDICES = (
    "block_table",
    "query_start_loc",
    "seq_lens",
    "kv_indptr",
    "kv_indices",
    "kv_last_page_lens",
    "global_seq_lens",
)


def batch_from(output: Tensor, given: dict[str, Any]) -> Batch:
    """A batch whose caches hold the step. What is left out has the default of a case file.

    A name that is no field raises a TypeError, and a value that does not fit a ValueError.
    """
    for name in given.keys() - _FIELDS.keys():
        raise TypeError(unknown("argument", name, _FIELDS))
    blank = {n: None if f.default is dataclasses.MISSING else f.default for n, f in _FIELDS.items()}
    tensors = {n: as_tensor(x) for n, x in given.items() if x is not None}
    b = Batch(**blank | tensors | {"output": as_tensor(output)})  # type: ignore[arg-type]
    b.attn_type, b.layout = (
        vocabulary.spelled(b.attn_type or "decoder"),
        vocabulary.spelled(b.layout or "nhd"),
    )
    for name, known in (("attn_type", vocabulary.ATTN_TYPES), ("layout", vocabulary.LAYOUTS)):
        if getattr(b, name) not in known:
            raise ValueError(unknown(name, getattr(b, name), known))
    _check_query_and_output(b)
    for name in _INDICES:
        setattr(b, name, _integers(name, getattr(b, name), 2 if name == "block_table" else 1))
    if b.attn_type in vocabulary.UNCACHED:
        _check_new_keys(b)
    else:
        _check_caches(b)
        check_lists(b)
    _check_lengths(b)
    _check_options(b)
    return b


def checked_tensor(name: str, value: Any, *shape: int | None) -> Tensor:
    """`value`, if it is a tensor of this shape. None stands for any size."""
    wanted = f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
    if not isinstance(value, Tensor):
        got = "missing" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be a tensor of shape {wanted}, and is {got}")
    if value.ndim != len(shape) or any(
        a not in (None, b) for a, b in zip(shape, value.shape, strict=True)
    ):
        raise ValueError(f"{name} must have the shape {wanted}, not {list(value.shape)}")
    return value.detach()


def _from_numbers(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def _integers(name: str, value: Any, dimensions: int) -> Tensor | None:
    if value is None:
        return None
    tensor = checked_tensor(name, _from_numbers(value), *[None] * dimensions)
    if tensor.is_floating_point() and tensor.numel():
        raise ValueError(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.to("cpu", torch.int64)


def _check_query_and_output(b: Batch) -> None:
    b.query = checked_tensor("query", b.query, None, None, None)
    if not b.query.numel():
        raise ValueError(f"query is empty: its shape is {list(b.query.shape)}")
    heads = b.query.shape[1]
    if isinstance(b.output, Tensor) and b.output.ndim == 2 and b.output.shape[1] % heads == 0:
        b.output = b.output.unflatten(1, (heads, -1))
    b.output = checked_tensor("output", b.output, None, heads, None).to(b.query.device)
    for name, scale, others in (
        ("query", "q_scale", ()),
        ("output", "output_scale", (torch.float64,)),
    ):
        dtype = getattr(b, name).dtype
        if dtype not in (*COARSEST_FIRST, _FP8, *others):
            raise ValueError(f"{name} is {dtype}, not float16, bfloat16, float32 or float8_e4m3fn")
        given = getattr(b, scale)
        setattr(b, scale, _scales(scale, given, [()]) if dtype == _FP8 else None)


def _scales(name: str, value: Any, shapes: list[tuple[int, ...]]) -> Tensor:
    scales = _from_numbers(1.0 if value is None else value).detach().float()
    if (
        scales.ndim == 2 and (scales == scales[:1]).all()
    ):  # [seqs, kv_heads], as FlashAttention takes
        scales = scales[0]
    if (
        scales.ndim < 3
        and len(scales.unique()) == 1
        and (scales.numel() == 1 or 0 in scales.stride())
    ):
        scales = scales.flatten()[0]
    if tuple(scales.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have the shape {wanted}, not {list(scales.shape)}")
    if scales.ndim < 3 and not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{name} must be positive and finite")
    return scales


def _check_new_keys(b: Batch) -> None:
    b.key = checked_tensor("key", b.key, None, None, b.query.shape[2])
    b.value = checked_tensor("value", b.value, len(b.key), b.key.shape[1], b.output.shape[2])
    b.key_cache = b.value_cache = b.query.new_empty(0)
    b.k_scale = b.v_scale = torch.tensor(1.0)
    b.page_size, b.block_table = 16, torch.zeros(0, 0)


def _check_caches(b: Batch) -> None:
    assert b.layout is not None
    f = b.row_format = None if b.row_format is None else format_from(b.row_format)
    if b.latent and isinstance(b.key_cache, Tensor):
        if b.key_cache.ndim == 3:  # with no axis for its one head
            b.key_cache, b.layout = b.key_cache[:, :, None], "nhd"
        b.value_cache, b.v_scale = b.key_cache[..., : None if f else b.output.shape[2]], b.k_scale
    sizes = {}
    for part, like in (("key", b.query), ("value", b.output)):
        name, axes = f"{part}_cache", layouts.AXES[b.layout][part]  # type: ignore[index]
        cache = checked_tensor(
            f"{name}, in the layout {b.layout},", getattr(b, name), *[None] * len(axes)
        )
        width, quantized = like.shape[2], vocabulary.spelled(cache.dtype) in vocabulary.KV_DTYPES
        if f:
            cache, width = _packed_rows(name, cache, f, b.query.shape[2] if b.latent else width)
            quantized = f.layer_scale
        elif cache.dtype == torch.uint8:
            raise ValueError(
                f"{name} is uint8, which names no format: pass {name}.view(torch.float8_e4m3fn), "
                "or whichever it holds, or give row_format"
            )
        elif cache.dtype != b.key_cache.dtype or not (quantized or cache.dtype == b.query.dtype):
            raise ValueError(
                f"{name} is {cache.dtype}: both caches must have the query's dtype, or one 8-bit "
                "format"
            )
        if cache.device != b.query.device:
            raise ValueError(f"{name} is on {cache.device}, and query on {b.query.device}")
        pages, groups, slots, heads, *channels = layouts.canonical(cache, b.layout, part).shape  # type: ignore[arg-type]
        if channels[0] * channels[1] != width or not cache.numel():
            raise ValueError(
                f"{name} is {list(cache.shape)}, which in the layout {b.layout} holds no heads of "
                f"size {like.shape[2]}"
            )
        sizes[part] = pages, groups * slots, heads
        setattr(b, name, cache)
    if sizes["key"] != sizes["value"]:
        raise ValueError(
            f"the caches differ in their pages, page size or heads: {sizes['key']} and "
            f"{sizes['value']}"
        )
    if b.page_size not in (None, sizes["key"][1]):
        raise ValueError(
            f"page_size is {b.page_size}, but the caches' pages hold {sizes['key'][1]}"
        )
    b.page_size, shapes = sizes["key"][1], [(), sizes["key"][2:], sizes["key"]]
    given = (b.k_scale, b.v_scale) if quantized else (None, None)
    scales = [
        _scales(name, x, shapes).to(b.query.device)
        for name, x in zip(("k_scale", "v_scale"), given, strict=True)
    ]
    b.k_scale, b.v_scale = torch.broadcast_tensors(*scales)


def _packed_rows(name: str, cache: Tensor, f: RowFormat, head_size: int) -> tuple[Tensor, int]:
    """The cache as bytes, and those of a row."""
    if problem := f.misfit(head_size):
        raise ValueError(f"row_format: {problem}")
    width = f.row_bytes(head_size)
    if cache.element_size() != 1 or cache.shape[-1] != width:
        raise ValueError(
            f"{name} is {cache.dtype} {list(cache.shape)}, but a row of {f.name} is {width} bytes"
        )
    return cache.view(torch.uint8), width


def _check_lengths(b: Batch) -> None:
    paged = b.attn_type not in vocabulary.UNCACHED
    if paged and b.block_table is None:
        if b.kv_indptr is None or b.kv_indices is None:
            raise ValueError("give block_table, or kv_indptr and kv_indices")
        if b.seq_lens is None and b.kv_last_page_lens is not None:
            last = checked_tensor("kv_last_page_lens", b.kv_last_page_lens, len(b.kv_indptr) - 1)
            b.seq_lens = (b.kv_indptr.diff() - 1).clamp(min=0) * b.page_size + last
    if not paged:
        b.seq_lens = checked_tensor("query_start_loc", b.query_start_loc, None).diff()
    b.seq_lens = checked_tensor("seq_lens", b.seq_lens, None)
    seqs = len(b.seq_lens)
    if b.query_start_loc is None and len(b.query) == seqs:  # a batch of decodes
        b.query_start_loc = torch.arange(seqs + 1)
    starts = checked_tensor("query_start_loc", b.query_start_loc, seqs + 1)
    rows = min(len(x) for x in (b.query, b.output, b.query if paged or b.key is None else b.key))
    if starts[0] != 0 or (starts.diff() < 0).any() or starts[-1] > rows:
        raise ValueError(
            f"query_start_loc must rise from 0 to at most {rows:,}, the number of rows"
        )
    b.num_actual_tokens = int(starts[-1])
    b.max_query_len, b.max_seq_len = (
        max(starts.diff().tolist(), default=0),
        max(b.seq_lens.tolist(), default=0),
    )
    if paged and len(table_of(b)) < seqs:
        raise ValueError(f"the block table has {len(table_of(b)):,} rows for {seqs:,} sequences")


def _check_options(b: Batch) -> None:
    if isinstance(b.window, tuple | list):
        raise ValueError(
            "window is one number that counts the query too: for (left, right) give left + 1, "
            "and for (-1, -1) give None"
        )
    if b.causal is None:
        b.causal = b.attn_type == "decoder" and b.causal_flags is None
    if (b.cp_ranks > 1) != (b.global_seq_lens is not None):
        raise ValueError("global_seq_lens and cp_ranks above 1 need each other")
    b.softcap = b.softcap or None
    b.scale = b.query.shape[2] ** -0.5 if b.scale is None else float(b.scale)
    more_queries = ((b.seq_lens > 0) & (b.query_start_loc.diff() > b.seq_lens)).any()
    if b.attn_type == "decoder" and not b.causal and more_queries and b.cp_ranks == 1:
        b.attn_type = "encoder_decoder"
    counts = {"heads": b.query.shape[1], "seqs": len(b.seq_lens), "tokens": None}
    for name, axes in AXES.items():
        if getattr(b, name) is not None:
            shape = (counts[axis] if isinstance(axis, str) else axis for axis in axes)
            tensor = checked_tensor(name, getattr(b, name), *shape).to(b.query.device)
            if axes[0] == "tokens" and len(tensor) < b.num_actual_tokens:
                raise ValueError(
                    f"{name} has {len(tensor):,} rows for {b.num_actual_tokens:,} queries"
                )
            setattr(b, name, tensor)
    tree = b.tree_mask
    if tree is not None and (tree.shape[1] < b.max_query_len or tree.dtype != torch.bool):
        raise ValueError("tree_mask must be a bool tensor of shape [tokens, max_query_len]")
