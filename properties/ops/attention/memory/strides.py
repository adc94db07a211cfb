"""How the hazards lay tensors out. Each function gives the views of one or more allocations."""

import math

import torch

from kvgate.properties.memory.buffers import View, laid_out
from kvgate.properties.memory.watched import GAP
from kvgate.reference import layouts

from ..case import Case
from .placement import Placement

Allocation = dict[str, View]
Spaced = tuple[Allocation, list[tuple[int, int]] | None]  # and its used spans, if it is huge


def channels_of(case: Case) -> dict[layouts.Part, int]:
    """The parts that have memory of their own, and their head sizes."""
    if case.latent:
        return {"key": case.head_size}
    return {"key": case.head_size, "value": case.value_channels}


def activations(case: Case, new_rows: int) -> list[Spaced]:
    """Query, key, value and output."""
    *sources, output = _activations(case, new_rows)
    groups = [sources[:1], sources[1:]] if case.fp8_query else [sources]
    axes = {"far_tokens": 0, "far_heads": 1}
    return [each for group in (*groups, [output]) for each in _spaced(case, group, axes)]


def caches(case: Case, placement: Placement, layout: str) -> list[Spaced]:
    axes = {"far_slots": 1, "far_heads": 2} if layout == "nhd" else {}
    if "packed_kv" in case.hazards:
        axes = {}
    allocations = _caches(case, placement, layout)
    if case.row_format:
        allocations = [_aligned(views, case.row_format.page_multiple) for views in allocations]
    return _spaced(case, allocations, axes)


def _aligned(views: Allocation, multiple: int) -> Allocation:
    return {
        name: view._replace(strides=(-(-view.strides[0] // multiple) * multiple, *view.strides[1:]))
        for name, view in views.items()
    }


def _spaced(case: Case, allocations: list[Allocation], axes: dict[str, int]) -> list[Spaced]:
    for hazard in axes.keys() & case.hazards if allocations else ():
        return [_far_apart(allocations, axes[hazard])]
    return [(views, None) for views in allocations]


def _activations(case: Case, new_rows: int) -> list[Allocation]:
    hazards, size = case.hazards, case.head_size
    shape = case.tokens + case.padding, case.heads, size
    query = laid_out(shape, gap=GAP if "strided_query" in hazards else 0)
    output = {
        "output": laid_out(
            (*shape[:2], case.value_channels), gap=2 * GAP if "strided_output" in hazards else 0
        )
    }
    if case.cached:
        return [{"query": query}, output]
    swap = (0, 1) if "head_major_rows" in hazards else (0, 0)
    key, value = (
        laid_out((new_rows, case.kv_heads, n), gap=GAP if "head_gaps" in hazards else 0, swap=swap)
        for n in (size, case.value_channels)
    )
    value = _spread(value, 0) if "uneven_kv" in hazards and swap == (0, 0) else value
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
    # The other layouts fix the strides within a head, and scales that lie apart those in a page.
    plain = layout in ("nhd", "hnd") and not (case.row_format and case.row_format.scales_apart)

    def view(part: layouts.Part) -> View:
        shape = shapes[part]
        swap = (1, 2) if plain and "head_major_cache" in hazards else (0, 0)
        result = laid_out(shape, gap=GAP if plain and "padded_cache" in hazards else 0, swap=swap)
        if "padded_cache" in hazards:
            result = _spread(result, 0)
        if part == "value" and "uneven_kv" in hazards:
            result = _spread(laid_out(shape, gap=2 * GAP if plain else 0), 0)
        return result

    views = {f"{part}_cache": view(part) for part in shapes}
    if "packed_kv" in hazards and not case.latent:
        return [_packed(case, placement, shapes, plain)]
    # Gaps would multiply an already huge pool.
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
    """K and then V in each row, as vLLM keeps them. Layouts without rows alternate by page."""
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
    return {
        name: view._replace(strides=(stride, *view.strides[1:])) for name, view in views.items()
    }


def _far_stride(placement: Placement) -> int:
    """A page stride that puts every used page at least 2^32 elements out."""
    return math.ceil(2**32 / int(placement.present[1]) / 256) * 256


def _far_apart(
    allocations: list[Allocation], axis: int
) -> tuple[Allocation, list[tuple[int, int]]]:
    """One allocation in which the last index of `axis` is 2^31 elements out, and its used spans."""
    shapes = {name: view.shape for views in allocations for name, view in views.items()}
    size = max(shape[axis] for shape in shapes.values())
    # Past 2^32 an unsigned offset wraps too. That is 8 GiB on a GPU, so only slots go as far.
    reach = 2**32 if axis == 1 and "key_cache" in shapes else 2**31
    stride, joined, used = math.ceil(reach / (size - 1) / 256) * 256, {}, 0
    for name, shape in shapes.items():
        slab = laid_out((*shape[:axis], 1, *shape[axis + 1 :]))
        joined[name] = View(shape, (*slab.strides[:axis], stride, *slab.strides[axis + 1 :]), used)
        used += math.ceil(slab.end / GAP) * GAP
    return joined, [(index * stride, index * stride + used) for index in range(size)]


def _spread(view: View, axis: int) -> View:
    strides = list(view.strides)
    strides[axis] += GAP
    return view._replace(strides=tuple(strides))


def _side_by_side(views: Allocation, at_least: int = 0) -> Allocation:
    """One allocation, in which each token or page of the first is followed by that of the next."""
    stride = max(at_least, sum(view.strides[0] for view in views.values()))
    joined, offset = {}, 0
    for name, view in views.items():
        joined[name] = View(view.shape, (stride, *view.strides[1:]), offset)
        offset += view.strides[0]
    return joined
