"""Allocate a layer's cache with the shape and strides that vLLM gives it, and find K and V."""

import dataclasses
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun, Violation
from kvgate.core.memory import reserve
from kvgate.engines.vllm import mla
from kvgate.engines.vllm.layers import Layer, Refused, cache_dtype_name
from kvgate.engines.vllm.startup import VLLM
from kvgate.engines.vllm.variants import LAYOUT, PADDED_PAGES
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.reference import layouts
from kvgate.reference.cache import bits

_LAYERS = 2  # Layers share one allocation, since some layouts interleave the layers' pages.
_SCALE_BYTES = 4  # A token's own scale follows each head's codes.
_HUGE_BYTES = 2**27  # In a larger cache, only the pages that a step names are copied and watched.


def layout_names(backend: Any) -> list[str]:
    """Return the values of VLLM_KV_CACHE_LAYOUT that a backend takes, its default first."""
    utilities = VLLM.module("v1.attention.backends.utils")
    if hasattr(utilities, "get_supported_kv_cache_layouts"):
        return [layout.name for layout in utilities.get_supported_kv_cache_layouts([backend])]
    return ["NHD", "HND"]


def spec_gives_strides() -> bool:
    """Return whether this release computes a cache's strides from the layer's spec."""
    return hasattr(VLLM.module("v1.kv_cache_interface"), "create_kv_cache_views")


def layouts_for_padding(backend: Any) -> list[str]:
    """Return the backend's layouts that keep each page in one piece, so that it can be padded."""
    if backend.is_mla() or not spec_gives_strides():
        return []
    known = VLLM.module("v1.kv_cache_interface").KVCacheLayout
    return [name for name in layout_names(backend) if known[name].is_block_compact]


def kernel_block_size(backend: Any, page_size: int) -> int | None:
    """Return the size of the blocks that vLLM splits a page into, or None if no size fits."""
    if hasattr(backend, "get_supported_kernel_block_sizes"):
        known = backend.get_supported_kernel_block_sizes()
    else:
        known = backend.supported_kernel_block_sizes
    if any(not isinstance(each, int) and page_size % each.base == 0 for each in known):
        return page_size
    return max((n for n in known if isinstance(n, int) and page_size % n == 0), default=None)


def chosen_layout(backend: Any, layer: Case) -> str:
    """Return the layer's VLLM_KV_CACHE_LAYOUT. Raises Refused if its pages cannot be split."""
    variant = layer.variant or ""
    if variant == PADDED_PAGES:
        name = layouts_for_padding(backend)[0]
    elif variant.startswith(LAYOUT):
        name = variant.removeprefix(LAYOUT)
    else:
        name = layout_names(backend)[0]
    is_split = kernel_block_size(backend, layer.page_size) not in (layer.page_size, None)
    if is_split and spec_gives_strides():
        layout = VLLM.module("v1.kv_cache_interface").KVCacheLayout[name]
        if not (layout.is_layer_compact and layout.is_block_compact):
            raise Refused(f"vLLM cannot split a page into kernel blocks in the layout {name}")
    return name


def spec_of(built: Layer, layer: Case) -> Any:
    """Return the KVCacheSpec with which the layer asks the model runner for a cache."""
    owner, config = built.owner, built.config
    if not layer.paged:
        interface = VLLM.module("v1.kv_cache_interface")
        kind = getattr(interface, "EncoderOnlyAttentionSpec", interface.AttentionSpec)
        sizes = {"num_kv_heads": layer.kv_heads, "head_size": layer.head_size}
        return kind(block_size=layer.page_size, dtype=owner.kv_cache_torch_dtype, **sizes)
    if hasattr(owner, "get_kv_cache_config"):
        spec = owner.get_kv_cache_config(config).spec
    else:
        spec = owner.get_kv_cache_spec(config)
    spec = spec.copy_with_new_block_size(layer.page_size)
    return getattr(owner.attn_backend, "customize_spec", lambda same: same)(spec)


class EngineCache:
    """vLLM's own cache for a layer. The gate's pages are copied into it, and back."""

    def __init__(self, built: Layer, layer: Case, spec: Any, pages: int) -> None:
        backend = built.owner.attn_backend
        self._layer, self._pages = layer, pages
        self._has_copies = mla.row_size(layer) != layer.head_size
        self.block_size = kernel_block_size(backend, layer.page_size) or layer.page_size
        self._blocks = pages * layer.page_size // self.block_size
        name = chosen_layout(backend, layer)
        if spec_gives_strides():
            built.config.cache_config.kv_cache_layout = name
            self._memory, self.tensor = self._allocate_by_spec(spec, name)
            by_block = self.tensor
        else:
            self._memory, self.tensor = self._allocate_by_shape(backend, spec, name)
            halves_lead = backend.get_kv_cache_shape(3, 16, 1, layer.head_size)[0] == 2
            by_block = self.tensor.transpose(0, 1) if halves_lead else self.tensor
        self._codes = by_block.view(getattr(torch, layer.cache_dtype))
        self._scale_bytes = _SCALE_BYTES if layer.scaling == "token_head" else 0
        self._widths = [x + self._scale_bytes for x in (layer.head_size, layer.value_channels)]

    def _allocate_by_spec(self, spec: Any, name: str) -> tuple[Tensor, Tensor]:
        interface, pages = VLLM.module("v1.kv_cache_interface"), self._pages
        if self._layer.variant == PADDED_PAGES:
            spec = dataclasses.replace(spec, page_size_padded=spec.page_size_bytes * 3 // 2)
        layout = interface.KVCacheLayout[name]
        memory = _zeros(_LAYERS * pages * spec.page_size_bytes, VLLM.device)
        strides = interface.compute_layout_strides(spec, pages, _LAYERS, layout)
        names = [str(index) for index in range(_LAYERS)]
        where = interface.KVCacheTensor(len(memory), names, *strides[:2])
        views = interface.create_kv_cache_views(memory, spec, pages, layout, where, self.block_size)
        return memory, views[-1]

    def _allocate_by_shape(self, backend: Any, spec: Any, name: str) -> tuple[Tensor, Tensor]:
        """Allocate as older releases do: from the backend's shape and the order of its axes."""
        layer = self._layer
        os.environ["VLLM_KV_CACHE_LAYOUT"] = name
        VLLM.module("v1.attention.backends.utils").get_kv_cache_layout.cache_clear()
        sizes = self._blocks, self.block_size, layer.kv_heads, mla.row_size(layer)
        shape = backend.get_kv_cache_shape(*sizes, cache_dtype_str=cache_dtype_name(layer))
        try:
            order = list(backend.get_kv_cache_stride_order())
        except (AttributeError, NotImplementedError):
            order = list(range(len(shape)))
        memory = _zeros(math.prod(shape) * spec.dtype.itemsize, VLLM.device)
        in_memory = memory.view(spec.dtype).view([shape[axis] for axis in order])
        return memory, in_memory.permute([order.index(axis) for axis in range(len(shape))])

    @property
    def has_opaque_halves(self) -> bool:
        """Whether each block has a half for K and a half for V, in an order that the backend picks.

        A layer with two KV heads looks the same, so the answer is valid only for other layers.
        """
        return not self._layer.latent and self._codes.shape[1] == 2

    @contextmanager
    def holding_pages(self, batch: Batch, page_layout: str | None) -> Iterator[None]:
        """Copy the batch's caches into this cache, and copy them back after the step.

        `page_layout` is the order inside opaque halves, or None if the cache's shape gives it.
        """
        is_huge = len(self._memory) > _HUGE_BYTES
        pages: Tensor | slice = slice(None)
        if is_huge:
            named = torch.cat([batch.block_table.flatten(), batch.block_table.new_zeros(1)])
            written = batch.slot_mapping[batch.slot_mapping >= 0] // batch.page_size
            pages = torch.cat([named.long(), written]).unique()
        parts = self._parts(page_layout).items()
        pairs = [(bits(view), bits(getattr(batch, name))) for name, view in parts]
        for view, given in pairs:
            view[pages] = self._for_vllm(given[pages]).reshape(-1, *view.shape[1:])
        try:
            yield
        finally:
            for view, given in pairs:
                given[pages] = self._for_the_gate(view[pages]).reshape(-1, *given.shape[1:])
        if not is_huge:
            self._check_surroundings()

    def _for_vllm(self, rows: Tensor) -> Tensor:
        return rows[..., mla.sources(self._layer)] if self._has_copies else rows

    def _for_the_gate(self, rows: Tensor) -> Tensor:
        """Return one copy of each latent. Raise Violation if a write has made the copies differ."""
        if not self._has_copies:
            return rows
        first = rows[..., mla.first_copy(self._layer)]
        if not torch.equal(self._for_vllm(first), rows):
            message = "the step wrote equal channels of a latent differently"
            raise Violation("stray-write", message, "kv_cache")
        return first

    def _check_surroundings(self) -> None:
        """Raise Violation unless the other layer's pages and all padding still hold zeros."""
        if self._memory.count_nonzero() > self.tensor.view(torch.int8).count_nonzero():
            self._memory.zero_()
            message = "the step wrote to another layer's cache, or to the padding of a page"
            raise Violation("stray-write", message, "kv_cache")

    def _parts(self, page_layout: str | None) -> dict[str, Tensor]:
        """Return a view for each of a batch's caches, by page, slot, head and channel.

        The slots and the channels may each take several axes.
        """
        layer, codes, size = self._layer, self._codes, self.block_size
        if layer.latent:
            return {"key_cache": self._by_page(codes.view(self._blocks, size, 1, -1))}
        if page_layout is not None:
            halves = codes.unbind(1)
        elif codes.shape == (self._blocks, layer.kv_heads, size, sum(self._widths)):
            halves, page_layout = codes.transpose(1, 2).split(self._widths, -1), "nhd"
        elif codes.shape == (self._blocks, size, layer.kv_heads, sum(self._widths)):
            halves, page_layout = codes.split(self._widths, -1), "nhd"
        else:
            raise CannotRun(
                f"kvgate cannot tell where K and V are in a cache of shape {list(codes.shape)}; "
                f"{VLLM.written_for}"
            )
        parts = {}
        for part, half, width in zip(layouts.PARTS, halves, self._widths, strict=True):
            sizes = self._blocks, size, layer.kv_heads, width
            half = half.view(layouts.shape(page_layout, part, codes.dtype, *sizes))
            if self._scale_bytes:
                half, scales = half.split([width - self._scale_bytes, self._scale_bytes], -1)
                parts[f"{part[0]}_scale"] = self._by_page(scales.view(torch.float32))
            parts[f"{part}_cache"] = self._by_page(layouts.canonical(half, page_layout, part))
        return parts

    def _by_page(self, by_block: Tensor) -> Tensor:
        return by_block.unflatten(0, (self._pages, -1))


def _zeros(size: int, device: torch.device) -> Tensor:
    """Return `size` zero bytes. On a CPU, a huge pool takes memory only where it is used."""
    if device.type == "cpu" and size > _HUGE_BYTES:
        return torch.frombuffer(reserve(size, mmap.MAP_SHARED), dtype=torch.int8)
    return torch.zeros(size, dtype=torch.int8, device=device)
