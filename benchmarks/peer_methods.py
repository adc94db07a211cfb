"""How kernels are tested elsewhere, reconstructed: a fixed grid of randn inputs, and a tolerance.

The grid has the values of vLLM's test of its unified attention. Its 192 combinations of lengths,
heads, window, softcap and cache dtype are thinned to 24 that keep every value. Both methods also
get the cache write, and credit for any exception, including the sanitizer's.
"""

import copy
import itertools
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from kvgate import Backend, Batch, Case
from kvgate.adapters.oracle import attend
from kvgate.bench.workloads import build
from kvgate.properties.ops.attention.backend import reference_write
from kvgate.reference.cache import Cache, slots_of
from kvgate.reference.masks import positions, visible


def grid() -> Iterator[Case]:
    lengths = ((1, 1328), (5, 18), (129, 463)), ((1, 523), (1, 37), (1, 2011))
    axes = itertools.product(lengths, ((4, 1), (2, 4), (1, 5)), (None, 64, 128, 256))
    for index, (seqs, (kv_heads, ratio), window) in enumerate(axes):
        fp8 = (index + index // 4) % 2
        yield Case(
            dtype="bfloat16",
            kv_heads=kv_heads,
            gqa_ratio=ratio,
            head_size=(128, 256)[index // 2 % 2 ^ index // 4 % 2],
            window=window,
            softcap=(None, 50.0)[index % 3 == 1],
            seqs=seqs,
            hazards=("shuffled_pages",),
            **({"kv_dtype": "float8_e4m3fn", "k_scale": 0.5, "v_scale": 0.25} if fp8 else {}),
        )


def _plain_pytorch(b: Batch) -> Tensor:
    """Attention with every intermediate in the query's dtype: the yardstick of the 2x rule."""
    outputs, starts = [], b.query_start_loc.tolist()
    for seq, keys in enumerate(b.seq_lens.tolist()):
        slots, q = (
            slots_of(b.block_table[seq], keys, b.page_size),
            b.query[starts[seq] : starts[seq + 1]],
        )
        k, v = (
            Cache.of(x, "key", scale)
            .read(slots)
            .to(q.dtype)
            .repeat_interleave(q.shape[1] // x.shape[2], 1)
            for x, scale in ((b.key_cache, b.k_scale), (b.value_cache, b.v_scale))
        )
        scores = torch.einsum("qhd,khd->hqk", (q * b.scale).float(), k.float()).to(q.dtype)
        if b.softcap:
            scores = b.softcap * torch.tanh(scores / b.softcap)
        mask = visible(positions(len(q), keys), torch.arange(keys), causal=True, window=b.window)
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights.float(), v.float()).to(q.dtype))
    return torch.cat(outputs)


@cache
def _prepared(case: Case) -> tuple[Batch, Tensor, float]:
    batch = build(case, "cpu")
    written = copy.deepcopy(batch)
    reference_write(written, "nhd")
    truth = attend(written)[0]
    return batch, truth, float((_plain_pytorch(written) - truth).abs().max())


def catches(backend: Backend) -> tuple[bool, bool]:
    """Whether vLLM's tolerance, and flash-attention's rule, would fail this backend."""
    by_tolerance = by_rule = False
    for case in grid():
        pristine, truth, pytorch_error = _prepared(case)
        batch = copy.deepcopy(pristine)
        batch.output.zero_()
        try:
            backend.update_cache(batch)
            output = backend.forward(batch)[0].double()
        except Exception:
            return True, True
        atol, rtol = (0.15, 0.15) if case.fp8 else (0.015, 0.01)
        by_tolerance |= not torch.allclose(output, truth, atol=atol, rtol=rtol)
        by_rule |= not (output - truth).abs().max() <= 2 * pytorch_error + 1e-5
        if by_tolerance and by_rule:
            break
    return by_tolerance, by_rule
