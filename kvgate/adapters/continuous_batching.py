"""The targets `transformers-eager` and `transformers-sdpa`: continuous batching's attention.

The library keeps a window in a ring, which the gate's pages cannot represent. So each call makes a
new cache, writes the contexts into it as an earlier step would, and then runs the step.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import ContinuousBatchingConfig, PreTrainedConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.utils import build_attention_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvgate import Backend, Batch, Capabilities, Case, Precision
from kvgate.core.errors import CannotRun
from kvgate.engines.engine import release
from kvgate.reference.cache import slots_of

_MOST_SCORES = 2**26


class _ContinuousBatching(Backend):
    implementation: str
    stand_ins = (
        "the scheduler and the model, by one layer's step",
        "the gate's pages, by a copy: their ids, strides and unused slots do not reach the kernel",
    )

    def __init__(self) -> None:
        version = transformers.__version__
        if release(version) < (5, 27):  # earlier releases cannot make a cache for the stand-in
            raise CannotRun(f"this target needs transformers 5.27 or later, not {version}")

    def unsupported(self, case: Case) -> str | None:
        if case.heads * case.tokens * case.keys > _MOST_SCORES:
            return "it scores every query against the whole batch's keys, which are too many"
        return None

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b, cache = batch, _cache(batch)
        assert b.key is not None and b.value is not None
        (allocator,), tokens = cache.cache_allocators.values(), b.num_actual_tokens
        reads, writes, queries, keys = [[]], [[]], [], []  # type: ignore[var-annotated]
        for seq, (start, end) in enumerate(pairwise(b.query_start_loc.tolist())):
            if end > start:
                context = int(b.seq_lens[seq]) - (end - start)
                _admit(cache, b, seq, context)
                cache.extend_read_and_write_indices(str(seq), context, end - start, reads, writes)
                queries.append(end - start)
                keys.append(allocator.get_seqlen_k(context, end - start))
        key, value = _update(cache, b.key[:tokens], b.value[:tokens], reads[0], writes[0])
        mask = b.query.new_full((1, 1, tokens, sum(keys)), torch.finfo(b.query.dtype).min)
        build_attention_mask(mask, [0, *accumulate(queries)], [0, *accumulate(keys)], b.window or 1)

        layer = SimpleNamespace(num_key_value_groups=b.query.shape[1] // b.key.shape[1])
        if b.sinks is not None:
            layer.sinks = b.sinks
        attend: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS[self.implementation]
        options = {"scaling": b.scale, "sliding_window": b.window, "softcap": b.softcap}
        return attend(layer, _as_heads(b.query[:tokens]), key, value, mask, **options)[0][0]


class Eager(_ContinuousBatching):
    implementation = "paged|eager"
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        features={"window", "softcap", "sinks"},
        precision=Precision(scores="query"),
        assumes={"no_empty_rows"},
    )


class Sdpa(_ContinuousBatching):
    implementation = "sdpa"
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"}, features={"window"}, assumes={"no_empty_rows"}
    )


def _cache(b: Batch) -> Any:
    config = PreTrainedConfig(num_hidden_layers=1, sliding_window=b.window)
    pages = sum(-(-keys // b.page_size) for keys in b.seq_lens.tolist())
    settings = ContinuousBatchingConfig(max_batch_tokens=b.num_actual_tokens, num_blocks=pages)
    settings.page_size = b.page_size
    rows = torch.Size([1, b.key_cache.shape[2], 1, b.key_cache.shape[3]])
    cached = {0: [(rows, b.query.dtype, b.query.device)] * 2}
    return PagedAttentionCache(config, settings, b.query.device, cached, b.query.dtype)


def _admit(cache: Any, b: Batch, seq: int, context: int) -> None:
    request = RequestState(request_id=str(seq), initial_tokens=[])
    assert cache.can_store_request_tokens(request, int(b.seq_lens[seq]))
    if context:
        slots, writes = slots_of(b.block_table[seq], context, b.page_size), [list[int]()]
        cache.extend_read_and_write_indices(str(seq), 0, context, None, writes)
        rows = (x[slots // b.page_size, slots % b.page_size] for x in (b.key_cache, b.value_cache))
        _update(cache, next(rows), next(rows), [], writes[0])


def _update(cache: Any, key: Tensor, value: Tensor, reads: list[int], writes: list[int]) -> Any:
    kwargs: dict[str, Any] = {
        name: [torch.tensor(slots, dtype=torch.int64, device=key.device)]
        for name, slots in (("read_index", reads), ("write_index", writes))
    }
    (kind,) = cache.cache_allocators
    kwargs |= {
        "cu_seq_lens_k": {kind: torch.zeros(0)},
        "max_length_k": {kind: 0},
    }  # FlashAttention's
    return cache.update(_as_heads(key), _as_heads(value), 0, kwargs=kwargs)


def _as_heads(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]
