"""SGLang's own KV pool and allocator, and the gate's pages copied into the pool and back."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgate.core.memory import reserve
from kvgate.engines.sglang.flags import ONE_POOL
from kvgate.engines.sglang.layer import LAYER_ID, LayerConfig
from kvgate.properties.ops.attention.batch import Batch
from kvgate.reference.cache import bits

_LARGE = 2**25  # elements, beyond which a pool is neither filled nor copied whole


class Room(NamedTuple):
    """The sizes of a server's pools, or those that a step needs."""

    pages: int
    requests: int
    columns: int  # pages in a request's row

    def holds(self, needed: "Room") -> bool:
        return all(have >= need for have, need in zip(self, needed, strict=True))

    def with_spare(self) -> "Room":
        """Enough more that the steps that follow can usually keep the same server."""
        return Room(self.pages + min(self.pages, 256), max(8, 2 * self.requests), 2 * self.columns)


def has_window_pool(config: LayerConfig) -> bool:
    """By default a model's local layers have a pool of their own, with other slot numbers.

    A window of 1 reaches SGLang as none, and it refuses to keep such a layer in that pool.
    """
    local = config.chunk is not None or (config.window is not None and config.window > 1)
    return local and config.variant != ONE_POOL


def make_pool_and_allocator(config: LayerConfig, room: Room) -> tuple[Any, Any]:
    """The gate chooses the pages, so the allocator is never asked for one and gets no stock."""
    page = config.page_size
    slots = (room.pages - 1) * page  # SGLang adds the reserved page
    common = {"dtype": config.cache_dtype, "device": config.device}
    shape = common | {
        "page_size": page,
        "head_num": config.kv_heads,
        "head_dim": config.head_size,
        "v_head_dim": config.value_size,
        "enable_memory_saver": False,
    }
    if has_window_pool(config):
        full_slots = room.requests * room.columns * page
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
        pool = MHATokenToKVPool(size=slots, layer_num=1, **shape)
    if page == 1:
        return pool, TokenToKVPoolAllocator(size=1, kvcache=pool, need_sort=False, **common)
    return pool, PagedTokenToKVPoolAllocator(
        size=page, page_size=page, kvcache=pool, need_sort=False, **common
    )


@contextmanager
def holding_pages(pool: Any, batch: Batch) -> Iterator[None]:
    """Put the batch's caches in the pool, and afterwards copy back whatever they have become.

    Page 0 does not come back: it is where SGLang sends the writes of rows that have no slot.
    """
    pages: Tensor | slice = slice(0, len(batch.key_cache))
    if batch.key_cache.numel() > _LARGE:
        pages = batch.block_table.long().unique()
    pairs = [
        (bits(cache), bits(buffer).unflatten(0, (-1, batch.page_size)))
        for cache, buffer in (
            (batch.key_cache, pool.get_key_buffer(LAYER_ID)),
            (batch.value_cache, pool.get_value_buffer(LAYER_ID)),
        )
    ]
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
