"""Check the arguments of `assert_close`, or the tensors of a capture, and make a batch of them."""

import dataclasses
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.properties import operations
from kvgate.properties.arrays import as_tensor, checked_tensor
from kvgate.properties.formats.row_formats import format_from
from kvgate.properties.spec.record import one_of
from kvgate.reference import layouts
from kvgate.reference.cache import bits
from kvgate.reference.formats import RowFormat

from ..batch import Batch
from ..features import AXES
from .agreement import check_agreement, slots_of_new_tokens
from .given import COARSEST_FIRST, cached_kv_heads, require_rows
from .given_lengths import check_lengths
from .given_lists import check_lists, lists_from_slots

_FIELDS = {field.name: field for field in dataclasses.fields(Batch)}
_FP8 = torch.float8_e4m3fn  # the only 8-bit format of queries and outputs
_INDICES = (
    *("block_table", "kv_indptr", "kv_indices", "kv_last_page_lens"),
    *("query_start_loc", "seq_lens", "global_seq_lens", "slot_mapping"),
)


class Call(NamedTuple):
    """One call of attention that someone else made. The batch's `output` holds its result."""

    batch: Batch
    lse: Tensor | None = None
    precision: Precision = Precision()


def batch_from(output: Tensor, given: dict[str, Any]) -> Batch:
    """Return a batch whose caches hold the step. What is left out has the default of a case file.

    A name that is no field of attention raises a TypeError, and a value that does not fit raises a
    ValueError.
    """
    for name in given:
        if name not in _FIELDS:
            batch_types = (each.batch_type for each in operations.every().values())
            if any(name in each.__dataclass_fields__ for each in batch_types):
                raise TypeError(f"{name} belongs to another operation: name that in `operation`")
            raise TypeError(unknown("argument", name, _FIELDS))
    blank = {n: None if f.default is dataclasses.MISSING else f.default for n, f in _FIELDS.items()}
    tensors = {n: as_tensor(x) for n, x in given.items() if x is not None}
    b = Batch(**blank | tensors | {"output": as_tensor(output)})  # type: ignore[arg-type]
    b.attn_type = one_of("attn_type", vocabulary.ATTN_TYPES)(b.attn_type or "decoder")
    b.layout = one_of("layout", vocabulary.LAYOUTS)(b.layout or "nhd")
    if (b.cp_ranks > 1) != (b.global_seq_lens is not None):
        raise ValueError("global_seq_lens and cp_ranks above 1 need each other")
    _check_query_and_output(b)
    for name in _INDICES:
        setattr(b, name, _integers(name, getattr(b, name), 2 if name == "block_table" else 1))
    if b.attn_type in vocabulary.UNCACHED:
        _check_new_keys(b)
        check_lengths(b)
    else:
        _check_caches(b)
        _check_table_and_lists(b)
        _check_write(b)
    _check_options(b)
    return b


def checked_lse(lse: Any, b: Batch) -> Tensor | None:
    """Return an LSE for this batch as a tensor, without its padding rows."""
    if lse is None:
        return None
    tensor = checked_tensor("lse", as_tensor(lse), None, b.query.shape[1]).to(b.query.device)
    require_rows("lse", tensor, b.num_actual_tokens)
    return tensor[: b.num_actual_tokens]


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
    for name, scale in (("query", "q_scale"), ("output", "output_scale")):
        dtype = getattr(b, name).dtype
        is_exact_output = name == "output" and dtype == torch.float64
        if dtype not in (*COARSEST_FIRST, _FP8) and not is_exact_output:
            raise ValueError(f"{name} is {dtype}, not float16, bfloat16, float32 or float8_e4m3fn")
        factor = _scales(scale, getattr(b, scale), [()])
        if dtype != _FP8 and factor != 1:
            raise ValueError(f"{scale} applies only if {name} is float8_e4m3fn, and it is {dtype}")
        setattr(b, scale, factor if dtype == _FP8 else None)


def _scales(name: str, value: Any, shapes: list[tuple[int, ...]]) -> Tensor:
    scales = _from_numbers(1.0 if value is None else value).detach().float()
    if scales.ndim == 2 and (scales == scales[:1]).all():
        scales = scales[0]  # FlashAttention takes scales as [seqs, kv_heads].
    is_one_number = scales.numel() == 1 or 0 in scales.stride()
    if scales.ndim < 3 and is_one_number and len(scales.unique()) == 1:
        scales = scales.flatten()[0]
    if tuple(scales.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have the shape {wanted}, not {list(scales.shape)}")
    if scales.ndim < 3 and not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{name} must be positive and finite")
    return scales


def _check_new_keys(b: Batch) -> None:
    for name in ("key_cache", "value_cache", "row_format", "topk_indices", "topk_slots"):
        given = getattr(b, name)
        if given is not None and not (isinstance(given, Tensor) and not given.numel()):
            raise ValueError(f"{name} does not apply to {b.attn_type}, which reads key and value")
    b.key = checked_tensor("key", b.key, None, None, b.query.shape[2])
    b.value = checked_tensor("value", b.value, len(b.key), b.key.shape[1], b.output.shape[2])
    b.key_cache = b.value_cache = b.query.new_empty(0)
    b.k_scale = b.v_scale = torch.tensor(1.0)
    b.page_size, b.block_table = 16, torch.zeros(0, 0)


def _check_caches(b: Batch) -> None:
    b.row_format = None if b.row_format is None else format_from(b.row_format)
    if b.latent and isinstance(b.key_cache, Tensor):
        _take_values_from_keys(b)
    sizes = _checked_cache(b, "key", b.query.shape[2])
    if sizes != (of_values := _checked_cache(b, "value", b.output.shape[2])):
        raise ValueError(
            f"the caches differ in their pages, page size or heads: {sizes} and {of_values}"
        )
    if b.page_size not in (None, sizes[1]):
        raise ValueError(f"page_size is {b.page_size}, but the caches' pages hold {sizes[1]}")
    b.page_size, shapes = sizes[1], [(), sizes[2:], sizes]
    has_scales = b.row_format.layer_scale if b.row_format else _is_quantized(b.key_cache)
    names = "k_scale", "v_scale"
    scales = (_scales(name, getattr(b, name) if has_scales else None, shapes) for name in names)
    b.k_scale, b.v_scale = torch.broadcast_tensors(*(x.to(b.query.device) for x in scales))


def _is_quantized(cache: Tensor) -> bool:
    return vocabulary.spelled(cache.dtype) in vocabulary.KV_DTYPES


def _take_values_from_keys(b: Batch) -> None:
    """Make a latent batch's value cache a view of its key cache."""
    if b.key_cache.ndim == 3:  # The cache has no axis for its one head.
        b.key_cache, b.layout = b.key_cache[:, :, None], "nhd"
    values = b.key_cache if b.row_format else b.key_cache[..., : b.output.shape[2]]
    if b.row_format or b.key_cache.dtype != torch.uint8:  # Bare bytes are refused later.
        _require_same("value_cache", b.value_cache, values, "the first channels of key_cache")
    _require_same("v_scale", b.v_scale, 1.0 if b.k_scale is None else b.k_scale, "k_scale")
    b.value_cache, b.v_scale = values, b.k_scale


def _checked_cache(b: Batch, part: layouts.Part, head_size: int) -> tuple[int, ...]:
    """Check one of the two caches, and return its number of pages, page size and KV heads."""
    assert b.layout is not None
    name, any_shape, width = f"{part}_cache", [None] * len(layouts.AXES[b.layout][part]), head_size
    cache = checked_tensor(f"{name}, in the layout {b.layout},", getattr(b, name), *any_shape)
    is_usable = _is_quantized(cache) or cache.dtype == b.query.dtype
    if b.row_format:
        cache = _as_bytes(name, cache, b.row_format, b.query.shape[2] if b.latent else head_size)
        width = cache.shape[-1]
    elif cache.dtype == torch.uint8:
        raise ValueError(
            f"{name} is uint8, which names no format: pass {name}.view(torch.float8_e4m3fn), "
            "or whichever it holds, or give row_format"
        )
    elif cache.dtype != b.key_cache.dtype or not is_usable:
        raise ValueError(
            f"{name} is {cache.dtype}: both caches must have the query's dtype, or one 8-bit format"
        )
    if cache.device != b.query.device:
        raise ValueError(f"{name} is on {cache.device}, and query on {b.query.device}")
    pages, groups, slots, heads, *channels = layouts.canonical(cache, b.layout, part).shape
    if channels[0] * channels[1] != width or not cache.numel():
        raise ValueError(
            f"{name} is {list(cache.shape)}, which in the layout {b.layout} holds no heads of "
            f"size {head_size}"
        )
    setattr(b, name, cache)
    return pages, groups * slots, heads


def _require_same(name: str, given: Any, wanted: Any, what: str) -> None:
    """Refuse an argument that a latent cache has no use for, unless it equals `wanted`."""
    if given is None:
        return
    given, wanted = _from_numbers(given), _from_numbers(wanted)
    same = given.dtype == wanted.dtype and given.numel() == wanted.numel()
    if same and given.data_ptr() != wanted.data_ptr():
        same = torch.equal(bits(given).flatten(), bits(wanted).flatten().to(given.device))
    if not same:
        raise ValueError(f"with latent=True, {name} must be left out, or else be {what}")


def _as_bytes(name: str, cache: Tensor, f: RowFormat, head_size: int) -> Tensor:
    if problem := f.misfit(head_size):
        raise ValueError(f"row_format: {problem}")
    width = f.row_bytes(head_size)
    if cache.element_size() != 1 or cache.shape[-1] != width:
        raise ValueError(
            f"{name} is {cache.dtype} {list(cache.shape)}, but a row of {f.name} is {width} bytes"
        )
    return cache.view(torch.uint8)


def _check_table_and_lists(b: Batch) -> None:
    check_lists(b)
    only_slots = b.topk_slots is not None and b.topk_indices is None
    of_sequences = b.block_table, b.kv_indices, b.seq_lens, b.query_start_loc
    if not only_slots or any(x is not None for x in of_sequences):
        check_lengths(b)
        check_agreement(b)
    if only_slots:
        lists_from_slots(b)
        check_lengths(b)
    b.topk_slots = None


def _check_write(b: Batch) -> None:
    """Leave `key`, `value` and `slot_mapping` with one row for each token, or else all None."""
    slots, needed = b.slot_mapping, ("key",) if b.latent else ("key", "value")
    if slots is not None and b.attn_type == "decoder":  # The later rows are padding.
        slots, missing = slots[: b.num_actual_tokens], max(0, b.num_actual_tokens - len(slots))
        slots = torch.nn.functional.pad(slots, (0, missing), value=-1)
    writes_nothing = slots is None or not (slots >= 0).any()
    if b.shares_cache or (b.key is None and b.value is None and writes_nothing):
        b.key = b.value = b.slot_mapping = None  # type: ignore[assignment]
        return
    if slots is None or any(getattr(b, name) is None for name in needed):
        raise ValueError(f"to judge the write, give all of {', '.join(needed)} and slot_mapping")
    if b.attn_type == "decoder":
        slots = _with_every_new_token(b, slots)
    elif writes_nothing and b.max_seq_len and b.cp_ranks == 1:
        raise ValueError("slot_mapping names no slot, so there is no write of key to judge")
    if len(slots) and slots.max() >= (pool := len(b.key_cache) * b.page_size):
        raise ValueError(f"slot_mapping names slot {int(slots.max()):,}, and the pool has {pool:,}")
    kv_heads = cached_kv_heads(b)
    for name, like in zip(needed, (b.query, b.output), strict=False):
        rows = getattr(b, name)
        if isinstance(rows, Tensor) and rows.shape[1:] == (kv_heads * like.shape[2],):
            rows = rows.unflatten(1, (kv_heads, -1))
        rows = checked_tensor(name, rows, None, kv_heads, like.shape[2])
        if len(rows) < len(slots) or rows.dtype not in COARSEST_FIRST:
            raise ValueError(
                f"{name} is {rows.dtype} {list(rows.shape)}, but must hold {len(slots):,} rows as "
                "they were before any quantising"
            )
        setattr(b, name, rows.to(b.query.device))
    if b.latent:
        first_channels = b.key[..., : b.output.shape[2]]  # type: ignore[index]
        _require_same("value", b.value, first_channels, "the first channels of key")
        b.value = None
    b.slot_mapping = slots


def _with_every_new_token(b: Batch, slots: Tensor) -> Tensor:
    """Return a slot for each new token. A token with slot -1 must be in the cache already."""
    from_table = slots_of_new_tokens(b)
    if b.topk_indices is None:
        return from_table
    # With lists of keys, the table may be one that `lists_from_slots` made up.
    skipped = ((slots < 0) & (from_table >= 0)).nonzero()[:, 0].tolist()
    if skipped:
        raise ValueError(
            f"slot_mapping gives token {skipped[0]:,} no slot, so its write cannot be judged"
        )
    return slots


def _check_options(b: Batch) -> None:
    if isinstance(b.window, tuple | list) or b.window == -1:
        raise ValueError(
            "window is one number that counts the query too: for (left, right) give left + 1, "
            "and for (-1, -1) or -1 give None"
        )
    if b.causal is None:
        b.causal = b.attn_type == "decoder" and b.causal_flags is None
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
            if axes[0] == "tokens":
                require_rows(name, tensor, b.num_actual_tokens)
            setattr(b, name, tensor)
    mask = b.custom_mask
    if mask is not None and (mask.shape[1] < b.max_seq_len or mask.dtype != torch.bool):
        raise ValueError("custom_mask must be a bool tensor of shape [tokens, max_seq_len]")
    if b.tree_mask is not None:
        _check_tree(b, b.tree_mask)


def _check_tree(b: Batch, tree: Tensor) -> None:
    if tree.shape[1] < b.max_query_len or tree.dtype != torch.bool:
        raise ValueError("tree_mask must be a bool tensor of shape [tokens, max_query_len]")
    for seq, (start, end) in enumerate(pairwise(b.query_start_loc.tolist())):
        if tree[start:end, : end - start].triu(1).any():
            raise ValueError(
                f"tree_mask lets a token of sequence {seq} see a later one, but a tree only "
                "narrows the causal mask"
            )
