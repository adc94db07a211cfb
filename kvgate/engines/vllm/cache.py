"""A layer's cache, with the shape and strides that vLLM gives it, and K and V within it."""

import math
import mmap
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.core.memory import reserve
from kvgate.engines.vllm.layers import LAYOUT, Layer, cache_dtype_name
from kvgate.engines.vllm.startup import KNOWN, Vllm
from kvgate.properties.spec.unchecked import UncheckedCase
from kvgate.reference import layouts

_LAYERS = 2  # that share an allocation, since some layouts put other layers between a layer's pages
_SCALE_BYTES = 4  # of a token's own scale, which follows each head's codes


class EngineCache(NamedTuple):
    tensor: Tensor  # as vLLM holds it
    parts: dict[str, Tensor]  # views of it, shaped as these fields of a batch


def layout_names(vllm: Vllm, backend: Any) -> list[str]:
    """The values of VLLM_KV_CACHE_LAYOUT that a backend takes. The first is its default."""
    utilities = vllm.module("v1.attention.backends.utils")
    if hasattr(utilities, "get_supported_kv_cache_layouts"):
        return [layout.name for layout in utilities.get_supported_kv_cache_layouts([backend])]
    return ["NHD", "HND"]


def kvgate_layout(backend: Any) -> str:
    """ROCM_ATTN's kernels take each half of its cache as the layout `rocm`."""
    names = [base.__name__ for base in backend.get_impl_cls().__mro__]
    return (
        "rocm" if "RocmAttentionImpl" in names and not any("Unified" in x for x in names) else "nhd"
    )


def spec_of(vllm: Vllm, made: Layer, layer: UncheckedCase) -> Any:
    """What the layer asks the model runner for."""
    owner, config = made.owner, made.config
    if not layer.paged:
        interface = vllm.module("v1.kv_cache_interface")
        kind = getattr(interface, "EncoderOnlyAttentionSpec", interface.AttentionSpec)
        sizes = {"num_kv_heads": layer.kv_heads, "head_size": layer.head_size}
        return kind(block_size=layer.page_size, dtype=owner.kv_cache_torch_dtype, **sizes)
    if hasattr(owner, "get_kv_cache_config"):
        spec = owner.get_kv_cache_config(config).spec
    else:
        spec = owner.get_kv_cache_spec(config)
    spec = spec.copy_with_new_block_size(layer.page_size)
    return getattr(owner.attn_backend, "customize_spec", lambda same: same)(spec)


def allocate(vllm: Vllm, made: Layer, layer: UncheckedCase, spec: Any, pages: int) -> EngineCache:
    backend, interface = made.owner.attn_backend, vllm.module("v1.kv_cache_interface")
    chosen = (layer.variant or "").removeprefix(LAYOUT)
    known = layout_names(vllm, backend)
    name = chosen if chosen in known else known[0]
    if hasattr(interface, "create_kv_cache_views"):
        made.config.cache_config.kv_cache_layout = name
        order = interface.KVCacheLayout[name]
        raw = _zeros(_LAYERS * pages * spec.page_size_bytes, vllm.device)
        layer_stride, block_stride, *_ = interface.compute_layout_strides(
            spec, pages, _LAYERS, order
        )
        names = [str(index) for index in range(_LAYERS)]
        where = interface.KVCacheTensor(len(raw), names, layer_stride, block_stride)
        tensor = interface.create_kv_cache_views(raw, spec, pages, order, where)[-1]
    else:
        tensor = _by_shape(vllm, backend, layer, spec, pages, name)
        if backend.get_kv_cache_shape(3, 16, 1, layer.head_size)[0] == 2:  # K, then V
            return EngineCache(tensor, _parts(tensor.transpose(0, 1), backend, layer, pages))
    return EngineCache(tensor, _parts(tensor, backend, layer, pages))


def _by_shape(
    vllm: Vllm, backend: Any, layer: UncheckedCase, spec: Any, pages: int, name: str
) -> Tensor:
    """In older releases a backend gives a shape, and the order of its axes in memory."""
    os.environ["VLLM_KV_CACHE_LAYOUT"] = name
    vllm.module("v1.attention.backends.utils").get_kv_cache_layout.cache_clear()
    sizes = pages, layer.page_size, layer.kv_heads, layer.head_size
    shape = backend.get_kv_cache_shape(*sizes, cache_dtype_str=cache_dtype_name(layer))
    try:
        order = list(backend.get_kv_cache_stride_order())
    except (AttributeError, NotImplementedError):
        order = list(range(len(shape)))
    raw = _zeros(math.prod(shape) * spec.dtype.itemsize, vllm.device).view(spec.dtype)
    return raw.view([shape[axis] for axis in order]).permute(
        [order.index(axis) for axis in range(len(shape))]
    )


def _zeros(size: int, device: torch.device) -> Tensor:
    """On a CPU a huge pool is address space only."""
    if device.type == "cpu" and size > 2**27:
        return torch.frombuffer(reserve(size, mmap.MAP_SHARED), dtype=torch.int8)
    return torch.zeros(size, dtype=torch.int8, device=device)


def _parts(tensor: Tensor, backend: Any, layer: UncheckedCase, pages: int) -> dict[str, Tensor]:
    dtype, size, heads = getattr(torch, layer.cache_dtype), layer.page_size, layer.kv_heads
    cache, extra = tensor.view(dtype), _SCALE_BYTES if layer.scaling == "token_head" else 0
    widths = [layer.head_size + extra, layer.value_channels + extra]
    if layer.latent:
        return {"key_cache": cache.view(pages, size, 1, layer.head_size)}
    if cache.ndim == 5 or kvgate_layout(backend) == "rocm":
        halves = cache.unbind(1)
    elif cache.shape == (pages, heads, size, sum(widths)):
        halves = cache.transpose(1, 2).split(widths, -1)
    else:
        raise CannotRun(
            f"kvgate cannot tell where K and V are in a cache of shape {list(cache.shape)}; {KNOWN}"
        )
    parts = {}
    for part, half, width in zip(layouts.PARTS, halves, widths, strict=True):
        half = half.view(
            layouts.shape(kvgate_layout(backend), part, dtype, pages, size, heads, width)
        )
        parts[f"{part}_cache"] = half[..., : width - extra] if extra else half
        if extra:
            parts[f"{part[0]}_scale"] = half[..., -extra:].view(torch.float32)[..., 0]
    return parts
