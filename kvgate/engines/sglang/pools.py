"""Make SGLang's own KV pool and allocator, and copy the gate's pages into the pool and back."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgate.core.memory import reserve
from kvgate.engines.sglang.flags import ONE_POOL
from kvgate.engines.sglang.layer import LAYER_ID
from kvgate.engines.sglang.startup import SGLANG
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.reference.cache import bits

_INDEX_HEAD_SIZE = 128
_LARGE = 2**25  # A pool with more elements than this is neither filled nor copied whole.


class PoolSizes(NamedTuple):
    """The sizes of a server's pools, or those that a step needs."""

    pages: int
    requests: int
    columns: int  # pages in a request's row

    def holds(self, needed: "PoolSizes") -> bool:
        return all(have >= need for have, need in zip(self, needed, strict=True))

    def with_spare(self) -> "PoolSizes":
        """Return larger sizes, so that later steps can usually reuse the same pools."""
        return PoolSizes(
            self.pages + min(self.pages, 256), max(8, 2 * self.requests), 2 * self.columns
        )


def has_window_pool(config: Case) -> bool:
    """Return whether the layer is in the pool for local layers, which has its own slot numbers.

    A window of 1 reaches SGLang as no window, and SGLang keeps no such layer in that pool.
    """
    local = config.chunk is not None or (config.window is not None and config.window > 1)
    return local and config.variant != ONE_POOL


def make_pool_and_allocator(config: Case, sizes: PoolSizes) -> tuple[Any, Any]:
    """Return a pool and its allocator. The gate picks the pages, so the allocator has few."""
    page = config.page_size
    slots = (sizes.pages - 1) * page  # SGLang adds the reserved page
    common = {"dtype": getattr(torch, config.cache_dtype), "device": SGLANG.device.type}
    shape = common | {
        "page_size": page,
        "head_num": config.kv_heads,
        "head_dim": config.head_size,
        "v_head_dim": config.value_channels,
        "enable_memory_saver": False,
    }
    if has_window_pool(config):
        full_slots = sizes.requests * sizes.columns * page
        with _LazyZeros():
            pool = SWAKVPool(
                size=full_slots,
                size_swa=slots,
                swa_attention_layer_ids=[LAYER_ID],
                full_attention_layer_ids=[LAYER_ID + 1],
                **shape,
            )
        return pool, SWATokenToKVPoolAllocator(
            size=full_slots, size_swa=page, page_size=page, kvcache=pool, need_sort=False, **common
        )
    with _LazyZeros():
        pool = _pool(config, slots, sizes.requests, shape)
    if page == 1:
        return pool, TokenToKVPoolAllocator(size=1, kvcache=pool, need_sort=False, **common)
    return pool, PagedTokenToKVPoolAllocator(
        size=page, page_size=page, kvcache=pool, need_sort=False, **common
    )


def _pool(config: Case, slots: int, requests: int, shape: dict[str, Any]) -> Any:
    """Return the kind of pool that a model with this layer has. Its indexer's part stays unused."""
    common = {name: shape[name] for name in ("dtype", "device", "page_size")} | {"size": slots}
    if config.latent:
        rank, rotary = config.value_channels, config.head_size - config.value_channels
        common |= {"kv_lora_rank": rank, "qk_rope_head_dim": rotary, "enable_memory_saver": False}
        if config.topk:
            sizes = {"index_head_dim": _INDEX_HEAD_SIZE, "kv_cache_dim": config.head_size}
            return DSATokenToKVPool(layer_num=1, **sizes, **common)
        return MLATokenToKVPool(layer_num=1, **common)
    if config.topk:
        return QSATokenToKVPool(
            head_num=config.kv_heads,
            head_dim=config.head_size,
            full_attention_layer_ids=[LAYER_ID],
            mamba_pool=None,
            qsa_index_kv_heads=1,
            qsa_index_head_dim=_INDEX_HEAD_SIZE,
            qsa_compress_ratio=1,  # With larger groups, a prefill could resume only between two.
            qsa_token_topk=config.topk,
            num_request_slots=requests + 1,
            **common,
        )
    return MHATokenToKVPool(size=slots, layer_num=1, **shape)


@contextmanager
def holding_pages(pool: Any, batch: Batch) -> Iterator[None]:
    """Copy the batch's caches into the pool, and copy them back after the step.

    Page 0 is not copied back, because SGLang sends the writes of rows without a slot there.
    """
    pages: Tensor | slice = slice(0, len(batch.key_cache))
    if batch.key_cache.numel() > _LARGE:
        pages = batch.block_table.long().unique()
    parts = [(batch.key_cache, pool.get_key_buffer(LAYER_ID))]
    if not batch.latent:
        parts.append((batch.value_cache, pool.get_value_buffer(LAYER_ID)))
    pairs = [(bits(x), bits(buffer).unflatten(0, (-1, batch.page_size))) for x, buffer in parts]
    for cache, buffer in pairs:
        buffer[pages] = cache[pages]
    yield
    for cache, buffer in pairs:
        buffer[0] = cache[0]
        cache[pages] = buffer[pages]


class _LazyZeros(TorchFunctionMode):
    """On a CPU, make a large `torch.zeros` cost memory only where it is then used."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and kwargs.get("device") == "cpu" and isinstance(args[0], tuple):
            shape, dtype = args[0], kwargs["dtype"]
            if math.prod(shape) > _LARGE:
                # Shared memory does not count toward the limit that stops copies of a huge pool.
                memory = reserve(math.prod(shape) * dtype.itemsize, mmap.MAP_SHARED)
                return torch.frombuffer(memory, dtype=dtype).view(shape)
        return func(*args, **kwargs)
