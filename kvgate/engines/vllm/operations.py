"""Stand-ins for vLLM's compiled operations, which use the oracle if vLLM is not built.

Each stand-in takes only the compiled operation's arguments, so it cannot hide a wrong argument.
"""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.reference.attention import Options, paged_attention
from kvgate.reference.cache import Cache
from kvgate.reference.layouts import Part
from kvgate.reference.merge import merge_states


def install(custom_ops: Any) -> None:
    """Replace functions of `vllm._custom_ops` with stand-ins."""
    stand_ins = {
        "reshape_and_cache": partial(_write, "rocm"),
        "reshape_and_cache_flash": partial(_write, "nhd"),
        "concat_and_cache_mla": _write_latent,
        "gather_and_maybe_dequant_cache": _gather_latents,
        "merge_attn_states": _merge,
        "paged_attention_rocm": _decode,
    }
    for name, function in stand_ins.items():
        setattr(custom_ops, name, function)
        setattr(torch.ops._C_cache_ops, name, function)  # some backends call it from there
    for name in dir(custom_ops):
        if name.startswith("cutlass_") and "support" in name:  # importing MLA calls these
            setattr(custom_ops, name, lambda *_: False)


def _cache(
    tensor: Tensor, kv_cache_dtype: str, part: Part, scale: Tensor | float, layout: str = "nhd"
) -> Cache:
    """Return the cache as the compiled operations see it. They go by `kv_cache_dtype` alone."""
    fp8 = importlib.import_module("vllm.platforms").current_platform.fp8_dtype()
    formats = {"fp8": fp8, "fp8_e4m3": fp8, "fp8_e5m2": torch.float8_e5m2}
    return Cache.of(tensor.view(formats.get(kv_cache_dtype, tensor.dtype)), part, scale, layout)


def _write(
    layout: str,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    if interleaved_v:
        raise NotImplementedError("kvgate has no stand-in for a write that interleaves V")
    _cache(key_cache, kv_cache_dtype, "key", k_scale, layout).write(slot_mapping, key)
    _cache(value_cache, kv_cache_dtype, "value", v_scale, layout).write(slot_mapping, value)


def _write_latent(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    cache = _cache(kv_cache[:, :, None], kv_cache_dtype, "key", 1.0 if skip_scale else scale)
    cache.write(slot_mapping, torch.cat([kv_c, k_pe], -1)[:, None])


def _gather_latents(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Tensor,
    seq_starts: Tensor | None = None,
) -> None:
    """Copy a stretch of each sequence's context from the cache into the first rows of `dst`."""
    cache = _cache(src_cache[:, :, None], kv_cache_dtype, "key", scale)
    seqs = token_to_seq[:num_tokens].long()
    positions = torch.arange(num_tokens, device=dst.device) - cu_seq_lens[seqs]
    if seq_starts is not None:
        positions += seq_starts[seqs]
    pages = block_table[seqs, positions // cache.page_size].long()
    dst[:num_tokens] = cache.read(pages * cache.page_size + positions % cache.page_size)[:, 0]


def _merge(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    if prefill_tokens_with_context is not None or output_scale is not None:
        raise CannotRun("kvgate has no stand-in for a merge of only some tokens, or into fp8")
    merged, lse = merge_states(prefix_output, prefix_lse.T, suffix_output, suffix_lse.T)
    output.copy_(merged)
    if output_lse is not None:
        output_lse.copy_(lse.T)


def _decode(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    *,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    **_: Any,
) -> None:
    """Attend for the sequences that have one query. Like ROCm's kernel, leave the other rows."""
    keys = _cache(key_cache, kv_cache_dtype, "key", k_scale, "rocm")
    values = _cache(value_cache, kv_cache_dtype, "value", v_scale, "rocm")
    decodes = query_start_loc.diff() == 1
    rows = query_start_loc[:-1][decodes].long()
    lengths = torch.arange(len(rows) + 1), seq_lens[decodes]
    options = Options(scale, alibi_slopes=alibi_slopes)
    out[rows] = paged_attention(
        query[rows], keys, values, block_tables[decodes], *lengths, options
    )[0].to(out.dtype)
