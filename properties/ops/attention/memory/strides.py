"""Choose each tensor's strides, and which tensors share an allocation, under a case's hazards."""

import math

import torch

from kvgate.properties.memory.buffers import View, laid_out
from kvgate.properties.memory.watched import GAP
from kvgate.reference import layouts

from ..case import Case
from .placement import Placement

Allocation = dict[str, View]
Spaced = tuple[Allocation, list[tuple[int, int]] | None]  # with its used ranges, if it is huge


def channels_of(case: Case) -> dict[layouts.Part, int]:
    """Return the head size of K, and that of V unless V is a view of K."""
    if case.latent:
        return {"key": case.head_size}
    return {"key": case.head_size, "value": case.value_channels}


def activations(case: Case, new_rows: int) -> list[Spaced]:
    """Return the allocations of the query, key, value and output."""
    *sources, output = _activations(case, new_rows)
    groups = [sources[:1], sources[1:]] if case.fp8_query else [sources]
    axes = {"far_tokens": 0, "far_heads": 1}
    return [each for group in (*groups, [output]) for each in _spaced(case, group, axes)]


def caches(case: Case, placement: Placement, layout: str) -> list[Spaced]:
    can_be_far = layout == "nhd" and "packed_kv" not in case.hazards
    allocations = _caches(case, placement, layout)
    if case.row_format:
        multiple = case.row_format.page_multiple
        for views in allocations:
            for name, view in views.items():
                views[name] = _with_stride(view, math.ceil(view.strides[0] / multiple) * multiple)
    return _spaced(case, allocations, {"far_slots": 1, "far_heads": 2} if can_be_far else {})


def _spaced(case: Case, allocations: list[Allocation], axes: dict[str, int]) -> list[Spaced]:
    """Apply any of the hazards in `axes`, each of which stretches the axis that it maps to."""
    if allocations and (hazards := axes.keys() & case.hazards):
        return [_far_apart(allocations, axes[next(iter(hazards))])]
    return [(views, None) for views in allocations]


def _activations(case: Case, new_rows: int) -> list[Allocation]:
    hazards, size = case.hazards, case.head_size
    shape = case.tokens + case.padding, case.heads, size
    query = laid_out(shape, gap=GAP if "strided_query" in hazards else 0)
    output_gap = 2 * GAP if "strided_output" in hazards else 0
    output = {"output": laid_out((*shape[:2], case.value_channels), gap=output_gap)}
    if case.cached:
        return [{"query": query}, output]
    swap = (0, 1) if "head_major_rows" in hazards else (0, 0)
    key, value = (
        laid_out((new_rows, case.kv_heads, n), gap=GAP if "head_gaps" in hazards else 0, swap=swap)
        for n in (size, case.value_channels)
    )
    value = _with_gap(value) if "uneven_kv" in hazards and swap == (0, 0) else value
    views = {"query": query, "key": key} | ({} if case.latent else {"value": value})
    fusible = case.attn_type != "encoder_decoder" and swap == (0, 0) and not case.fp8_query
    if "fused_qkv" in hazards and fusible:
        return [_side_by_side(views), output]
    return [*({name: view} for name, view in views.items()), output]


def _caches(case: Case, placement: Placement, layout: str) -> list[Allocation]:
    hazards, dtype = case.hazards, getattr(torch, case.cache_dtype)
    sizes = placement.pool, case.page_size, case.kv_heads
    shapes = {
        part: layouts.shape(layout, part, dtype, *sizes, case.row_width(channels))
        for part, channels in channels_of(case).items()
    }
    # Other layouts fix the strides within a head. A format with separate scales fixes a whole page.
    plain = layout in ("nhd", "hnd") and not (case.row_format and case.row_format.scales_apart)

    def view(part: layouts.Part) -> View:
        shape = shapes[part]
        swap = (1, 2) if plain and "head_major_cache" in hazards else (0, 0)
        result = laid_out(shape, gap=GAP if plain and "padded_cache" in hazards else 0, swap=swap)
        if "padded_cache" in hazards:
            result = _with_gap(result)
        if part == "value" and "uneven_kv" in hazards:
            result = _with_gap(laid_out(shape, gap=2 * GAP if plain else 0))
        return result

    views = {f"{part}_cache": view(part) for part in shapes}
    if "packed_kv" in hazards and not case.latent:
        return [_packed(case, placement, shapes, plain)]
    # A huge pool gets no gaps, which would make it several times larger.
    if "huge_pool" in hazards or "high_pages" in hazards:
        return [{f"{part}_cache": laid_out(shape)} for part, shape in shapes.items()]
    if "far_strides" in hazards:
        return [_side_by_side(views, _far_stride(placement))]
    if "interleaved_kv" in hazards:
        return [_side_by_side(views)]
    return [{name: view} for name, view in views.items()]


def _packed(
    case: Case, placement: Placement, shapes: dict[layouts.Part, tuple[int, ...]], by_row: bool
) -> Allocation:
    """Put K and then V in each row, as vLLM does. In a layout without rows, alternate by page."""
    huge = {"huge_pool", "high_pages"} & {*case.hazards}
    if by_row:
        swap = (1, 2) if "head_major_cache" in case.hazards else (0, 0)
        *rows, width = shapes["key"]
        both = laid_out((*rows, width + shapes["value"][-1]), swap=swap)
        views = {
            "key_cache": View(shapes["key"], both.strides),
            "value_cache": View(shapes["value"], both.strides, width),
        }
    else:
        views = _side_by_side({f"{part}_cache": laid_out(shape) for part, shape in shapes.items()})
    stride = views["key_cache"].strides[0]
    if "far_strides" in case.hazards:
        stride = max(stride, _far_stride(placement))
    elif "padded_cache" in case.hazards and not huge:
        stride += GAP
    return {name: _with_stride(view, stride) for name, view in views.items()}


def _far_stride(placement: Placement) -> int:
    """Return a page stride that puts every used page at least 2^32 elements from the start."""
    return math.ceil(2**32 / int(placement.present[1]) / 256) * 256


def _far_apart(allocations: list[Allocation], axis: int) -> Spaced:
    """Return one allocation in which the last index of `axis` is 2^31 elements from the first."""
    shapes = {name: view.shape for views in allocations for name, view in views.items()}
    size = max(shape[axis] for shape in shapes.values())
    # Past 2^32 an unsigned offset wraps too. That takes 8 GiB, so only slots go that far.
    reach = 2**32 if axis == 1 and "key_cache" in shapes else 2**31
    stride, joined, used = math.ceil(reach / (size - 1) / 256) * 256, {}, 0
    for name, shape in shapes.items():
        slab = laid_out((*shape[:axis], 1, *shape[axis + 1 :]))
        joined[name] = View(shape, (*slab.strides[:axis], stride, *slab.strides[axis + 1 :]), used)
        used += math.ceil(slab.end / GAP) * GAP
    return joined, [(index * stride, index * stride + used) for index in range(size)]


def _with_stride(view: View, stride: int) -> View:
    """Return the view with another stride between its tokens or pages."""
    return view._replace(strides=(stride, *view.strides[1:]))


def _with_gap(view: View) -> View:
    return _with_stride(view, view.strides[0] + GAP)


def _side_by_side(views: Allocation, at_least: int = 0) -> Allocation:
    """Return one allocation in which the views alternate, token by token or page by page."""
    stride = max(at_least, sum(view.strides[0] for view in views.values()))
    joined, offset = {}, 0
    for name, view in views.items():
        joined[name] = View(view.shape, (stride, *view.strides[1:]), offset)
        offset += view.strides[0]
    return joined
