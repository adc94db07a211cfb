"""List the settings with which each kernel can run a workload. Its fastest setting counts."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from kvgate.adapters import listed
from kvgate.adapters.fa3 import FlashAttention3
from kvgate.adapters.flashmla import FlashMla, FlashMlaSparse
from kvgate.adapters.own_sparse import TritonSparse
from kvgate.adapters.own_triton import Triton, arguments
from kvgate.adapters.sglang_sparse import SglangSparseMla
from kvgate.adapters.vllm_decode import VllmMla
from kvgate.adapters.vllm_sparse import VllmSparseMla
from kvgate.adapters.vllm_triton import VllmTriton
from kvgate.core.precision import Precision
from kvgate.core.vocabulary import UNCACHED
from kvgate.kernels.attention import paged_attention
from kvgate.kernels.plan import plan_attention
from kvgate.kernels.sparse.attention import sparse_attention
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.inputs.given import caches_of

_FP8_QUERY = Precision(query="float8_e4m3fn", weights="float8_e4m3fn")


class Setting(NamedTuple):
    """One way to run a kernel on a batch, with any planning already done."""

    name: str
    run: Callable[[], object]  # fills batch.output, unless there is a `result`
    precision: Precision = Precision()
    plan: Callable[[], object] | None = None
    eager: Callable[[], object] | None = None  # plans and runs, to measure the host's time
    # Extracts the output from what `run` returns.
    result: Callable[[Any], torch.Tensor] | None = None

    def fill(self, output: torch.Tensor) -> None:
        returned = self.run()
        if self.result:
            output.copy_(self.result(returned).reshape(output.shape))


def settings(backend: Backend, batch: Batch) -> Iterator[Setting]:
    if type(backend) is Triton:
        return _ours(batch)
    if isinstance(backend, VllmTriton):
        return _vllm(backend, batch)
    if isinstance(backend, VllmMla):
        return (Setting(f"{n} splits", partial(backend.attend, batch, n)) for n in (2, 4, 8, 16))
    if isinstance(backend, FlashAttention3):
        return _fa3(backend, batch)
    if isinstance(backend, FlashMla):
        return _flashmla(backend, batch)
    if type(backend) in (TritonSparse, FlashMlaSparse, VllmSparseMla, SglangSparseMla):
        return iter([_sparse(backend, batch)])
    return iter([Setting("", partial(_forward, backend, batch), backend.capabilities.precision)])


def _forward(backend: Backend, batch: Batch) -> None:
    returned = backend.forward(batch)
    output = returned[0] if isinstance(returned, tuple) else returned
    if output is not None and output.data_ptr() != batch.output.data_ptr():
        batch.output.copy_(output)


def _ours(b: Batch) -> Iterator[Setting]:
    given = arguments(b)
    shared = {name: given[name] for name in ("max_query_len", "causal", "window", "chunk")}
    tensors = (given[name] for name in ("query", "key_cache", "query_start_loc", "seq_lens"))
    plan = partial(plan_attention, *tensors, **shared, value_size=b.output.shape[-1])
    run = partial(paged_attention, **given, plan=plan())
    yield Setting("", run, Triton.capabilities.precision, plan, partial(paged_attention, **given))


def _vllm(backend: VllmTriton, b: Batch) -> Iterator[Setting]:
    if b.attn_type in UNCACHED:  # run the paged kernel, with each sequence as one page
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
    if b.latent:  # FA3 takes the rotary channels as Q and K, and the latent query as `q_v`
        rank = b.output.shape[2]
        arguments |= {"q": b.query[..., rank:], "q_v": b.query[..., :rank]}
        arguments["k"] = b.key_cache[..., rank:]
    shared = ["max_seqlen_q", "max_seqlen_k", "cu_seqlens_q", "cu_seqlens_k", "sm_margin"]
    shared += ["is_causal", "window_size_left", "window_size_right"]
    shape = {name: arguments.get(name) for name in shared} | {
        "batch_size": seqs,
        "num_heads": b.query.shape[1],
        "num_heads_k": kv_heads,
        "headdim": arguments["q"].shape[2],
        "headdim_v": b.output.shape[2],
        "qkv_dtype": arguments["q"].dtype,
        "seqused_k": b.seq_lens,
        "page_size": b.page_size if "page_table" in arguments else None,
        "max_seqlen_k_new": 0,
        "has_softcap": b.softcap is not None,
    }
    for splits, packed in itertools.product((0, 1, 32), (None, True, False)):
        if splits == 32 and packed is not None:
            continue
        tuning = {"num_splits": splits, "pack_gqa": packed}
        plan = partial(backend.call, "get_scheduler_metadata", shape | tuning)
        run = partial(backend.call, "fwd", arguments | tuning | {"scheduler_metadata": plan()})
        name = f"num_splits={splits}, pack_gqa={packed}" + (", fp8 query" if fp8 else "")
        yield Setting(name, run, _FP8_QUERY if fp8 else Precision(), plan)


def _flashmla(backend: FlashMla, b: Batch) -> Iterator[Setting]:
    query = b.query.unflatten(0, (len(b.seq_lens), -1))
    causal = query.shape[1] > 1
    given = query, b.key_cache, b.output.shape[2], b.seq_lens, b.block_table, b.scale, causal
    if b.q_scale is None:
        plan = backend.ops.dense_decode_fwd(*given, None, None, None)[2:]
        run = partial(backend.ops.dense_decode_fwd, *given, *plan, None)
    else:
        rows = query.shape[1] * query.shape[2]
        plan = backend.fp8_ops.get_mla_decoding_metadata_dense_fp8(b.seq_lens, rows, 1)
        scales = b.q_scale.reshape(1), b.k_scale.reshape(1)
        run = partial(backend.fp8_ops.fwd_kvcache_mla_fp8, *given, *plan, *scales)
    yield Setting("", run, backend.capabilities.precision, result=itemgetter(0))


def _sparse(backend: Any, b: Batch) -> Setting:
    """Return the only setting of a sparse kernel. Each kernel is given its lists as slots."""
    (_, heads, rank), precision = b.output.shape, backend.capabilities.precision
    if isinstance(backend, TritonSparse):
        given = b.query, b.key_cache, None, b.topk_slots
        run = partial(
            sparse_attention, *given, output=b.output, row_format=b.row_format, scale=b.scale
        )
        return Setting("", run, precision)
    if isinstance(backend, FlashMlaSparse):  # it takes 64 or 128 heads, so engines pad the query
        query = torch.nn.functional.pad(b.query, (0, 0, 0, -heads % 64))[:, None]
        decode = partial(backend.ops.sparse_decode_fwd, query, b.key_cache, b.topk_slots)
        rest = None, None, None, rank, b.scale
        plan = decode(None, None, None, None, *rest)[2:]
        run = partial(decode, None, None, *plan, *rest)
        return Setting("", run, precision, result=lambda out: out[0][:, 0, :heads])
    if isinstance(backend, SglangSparseMla):
        run = partial(backend.attend, *b.query.split(rank, 2), *listed.as_rows(b), b.scale)
        return Setting("", run, precision, result=itemgetter(0))
    slots = torch.arange(len(b.key_cache) * b.page_size, device=b.query.device)
    unpacked = caches_of(b)[0].read(slots).to(b.query.dtype)  # vLLM reads only 16 bits
    run = partial(backend.attend, b.query, unpacked, b.topk_slots, b.scale)
    return Setting("a 16-bit cache", run, precision, result=itemgetter(0))
