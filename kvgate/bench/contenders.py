"""Each kernel's ways to run a workload, with any planning already done. The fastest one counts."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from kvgate.adapters.fa3 import FlashAttention3
from kvgate.adapters.own_triton import Triton, arguments
from kvgate.adapters.vllm_decode import VllmMla
from kvgate.adapters.vllm_triton import VllmTriton
from kvgate.core.precision import Precision
from kvgate.core.vocabulary import UNCACHED
from kvgate.kernels.attention import paged_attention
from kvgate.kernels.plan import plan_attention
from kvgate.properties.spec.backend import Backend
from kvgate.properties.spec.batch import Batch

_FP8_QUERY = Precision(query="float8_e4m3fn", weights="float8_e4m3fn")


class Setting(NamedTuple):
    name: str
    run: Callable[[], object]  # fills batch.output
    precision: Precision = Precision()
    plan: Callable[[], object] | None = None
    eager: Callable[[], object] | None = None  # planning and running, for the host's time


def settings(backend: Backend, batch: Batch) -> Iterator[Setting]:
    if type(backend) is Triton:
        return _ours(batch)
    if isinstance(backend, VllmTriton):
        return _vllm(backend, batch)
    if isinstance(backend, VllmMla):
        return (Setting(f"{n} splits", partial(backend.attend, batch, n)) for n in (2, 4, 8, 16))
    if isinstance(backend, FlashAttention3):
        return _fa3(backend, batch)
    return iter([Setting("", partial(_forward, backend, batch), backend.capabilities.precision)])


def _forward(backend: Backend, batch: Batch) -> None:
    returned = backend.forward(batch)
    output = returned[0] if isinstance(returned, tuple) else returned
    if output is not None and output.data_ptr() != batch.output.data_ptr():
        batch.output.copy_(output)


def _ours(b: Batch) -> Iterator[Setting]:
    given = arguments(b)
    shared = {name: given[name] for name in ("max_query_len", "causal", "window")}
    tensors = (given[name] for name in ("query", "key_cache", "query_start_loc", "seq_lens"))
    plan = partial(plan_attention, *tensors, **shared, value_size=b.output.shape[-1])
    run = partial(paged_attention, **given, plan=plan())
    yield Setting("", run, Triton.capabilities.precision, plan, partial(paged_attention, **given))


def _vllm(backend: VllmTriton, b: Batch) -> Iterator[Setting]:
    if b.attn_type in UNCACHED:  # the unified kernel, with each sequence as one page
        assert b.key is not None and b.value is not None
        pages = torch.arange(len(b.seq_lens), dtype=torch.int32, device=b.query.device)[:, None]
        caches = [x.unflatten(0, (len(pages), -1)) for x in (b.key, b.value)]
        b = dataclasses.replace(b, key_cache=caches[0], value_cache=caches[1], block_table=pages)
    splits = (16, 64) if b.max_query_len <= 8 else (16,)
    for segments in splits:
        given = backend.arguments(b, segments)
        if b.q_scale is None:
            run = partial(backend.attend, **given)
            yield Setting(f"{segments} segments", run, eager=run)
        if b.key_cache.element_size() == 1:
            fp8 = {"q": b.query.to(b.key_cache.dtype), "q_descale": torch.ones_like(b.k_scale)}
            yield Setting(
                f"{segments} segments, fp8 query",
                partial(backend.attend, **given | fp8),
                _FP8_QUERY,
                eager=partial(backend.attend, **given | fp8),
            )


def _fa3(backend: FlashAttention3, b: Batch) -> Iterator[Setting]:
    arguments, fp8 = backend.arguments(b), b.key_cache.element_size() == 1
    seqs, kv_heads = len(b.seq_lens), arguments["k"].shape[-2]
    if fp8:
        scales = {
            "q_descale": torch.ones_like(b.k_scale),
            "k_descale": b.k_scale,
            "v_descale": b.v_scale,
        }
        arguments |= {name: scale.expand(seqs, kv_heads) for name, scale in scales.items()}
        arguments["q"] = b.query.to(b.key_cache.dtype)
    shared = ["max_seqlen_q", "max_seqlen_k", "cu_seqlens_q", "cu_seqlens_k", "sm_margin"]
    shared += ["is_causal", "window_size_left", "window_size_right"]
    shape = {name: arguments.get(name) for name in shared} | {
        "batch_size": seqs,
        "num_heads": b.query.shape[1],
        "num_heads_k": kv_heads,
        "headdim": b.query.shape[2],
        "headdim_v": b.query.shape[2],
        "qkv_dtype": arguments["q"].dtype,
        "seqused_k": b.seq_lens,
        "page_size": b.page_size if "page_table" in arguments else None,
        "max_seqlen_k_new": 0,
        "has_softcap": False,
    }
    for splits, packed in itertools.product((0, 1, 32), (None, True, False)):
        if splits == 32 and packed is not None:
            continue
        tuning = {"num_splits": splits, "pack_gqa": packed}
        plan = partial(backend.call, "get_scheduler_metadata", shape | tuning)
        run = partial(backend.call, "fwd", arguments | tuning | {"scheduler_metadata": plan()})
        name = f"num_splits={splits}, pack_gqa={packed}" + (", fp8 query" if fp8 else "")
        yield Setting(name, run, _FP8_QUERY if fp8 else Precision(), plan)
