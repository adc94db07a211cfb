"""vLLM's compiled operations, done by the oracle, for a vLLM that is not built.

Each takes what the compiled one takes, and so can know no more than it does.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgate.reference.attention import Options, paged_attention
from kvgate.reference.cache import Cache


def install(custom_ops: Any, fp8: torch.dtype) -> None:
    """Replace functions of `vllm._custom_ops` with stand-ins."""
    stand_ins = {
        "reshape_and_cache": partial(_write, "rocm", fp8),
        "reshape_and_cache_flash": partial(_write, "nhd", fp8),
        "concat_and_cache_mla": partial(_write_latent, fp8),
        "paged_attention_rocm": partial(_decode, fp8),
    }
    for name, function in stand_ins.items():
        setattr(custom_ops, name, function)
        setattr(torch.ops._C_cache_ops, name, function)  # some backends call it from there
    for name in dir(custom_ops):
        if name.startswith("cutlass_") and "support" in name:  # asked while MLA is imported
            setattr(custom_ops, name, lambda *_: False)


def _typed(cache: Tensor, kv_cache_dtype: str, fp8: torch.dtype) -> Tensor:
    """The compiled operations go by the string, and not by the tensor's dtype."""
    formats = {"fp8": fp8, "fp8_e4m3": fp8, "fp8_e5m2": torch.float8_e5m2}
    return cache.view(formats[kv_cache_dtype]) if kv_cache_dtype in formats else cache


def _write(
    layout: str,
    fp8: torch.dtype,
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
    Cache.of(_typed(key_cache, kv_cache_dtype, fp8), "key", k_scale, layout).write(
        slot_mapping, key
    )
    Cache.of(_typed(value_cache, kv_cache_dtype, fp8), "value", v_scale, layout).write(
        slot_mapping, value
    )


def _write_latent(
    fp8: torch.dtype,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    cache = Cache.of(
        _typed(kv_cache, kv_cache_dtype, fp8)[:, :, None], "key", 1.0 if skip_scale else scale
    )
    cache.write(slot_mapping, torch.cat([kv_c, k_pe], -1)[:, None])


def _decode(
    fp8: torch.dtype,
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
    """ROCm's kernel computes the sequences that have one query, and leaves the other rows."""
    keys = Cache.of(_typed(key_cache, kv_cache_dtype, fp8), "key", k_scale, "rocm")
    values = Cache.of(_typed(value_cache, kv_cache_dtype, fp8), "value", v_scale, "rocm")
    decodes = query_start_loc.diff() == 1
    rows = query_start_loc[:-1][decodes].long()
    lengths = torch.arange(len(rows) + 1), seq_lens[decodes]
    options = Options(scale, alibi_slopes=alibi_slopes)
    out[rows] = paged_attention(
        query[rows], keys, values, block_tables[decodes], *lengths, options
    )[0].to(out.dtype)
