"""Define the workloads that are timed, and count the least work that each one needs."""

from collections.abc import Iterable
from itertools import accumulate

import torch

from kvgate.bench import models
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.vocabulary import element_bytes
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.inputs.build import options_of
from kvgate.properties.ops.attention.memory.placed import batch_of, fields_of_features
from kvgate.properties.ops.attention.memory.placement import metadata, place
from kvgate.properties.ops.cache_write.operation import RopeBatch
from kvgate.reference import packed

_SERVED = {"property": "accuracy", "inputs": "randn", "dtype": "bfloat16"}


def _shape(seqs: list[tuple[int, int]], heads: tuple[int, int, int], **layer: object) -> Case:
    """Return a workload. Each sequence is (queries, keys), and `heads` is (query, KV, size)."""
    case = Case(**_SERVED, hazards=("shuffled_pages",))
    sizes = {"kv_heads": heads[1], "gqa_ratio": heads[0] // heads[1], "head_size": heads[2]}
    return case.but(seqs=tuple(seqs), **sizes, **layer)


_FP8 = "float8_e4m3fn"
ATTENTION = {
    "decode": _shape([(1, 4096)] * 64, (64, 8, 128)),
    "decode-fp8": _shape([(1, 4096)] * 64, (64, 8, 128), kv_dtype=_FP8),
    "decode-long": _shape([(1, 32768)], (32, 8, 128)),
    "decode-skew": _shape([(1, 65536)] + [(1, 512)] * 63, (32, 8, 128)),
    "decode-p1": _shape([(1, 4096)] * 64, (32, 8, 128), page_size=1),
    "decode-544": _shape([(1, 8192)] * 32, (16, 2, 256), page_size=544),
    "spec": _shape([(4, 4096)] * 32, (32, 8, 128)),
    "window": _shape([(1, 8192)] * 128, (64, 8, 64), window=128),
    "prefill": _shape([(8192, 8192)], (32, 8, 128)),
    "prefill-1024": _shape([(8192, 8192)], (32, 8, 128), page_size=1024),
    "prefill-fp8": _shape([(2048, 8192)] * 2, (64, 8, 128), kv_dtype=_FP8, fp8_query=True),
    "prefill-544": _shape([(4096, 8192)], (16, 2, 256), page_size=544),
    "mixed": _shape([(1, 2048)] * 63 + [(1024, 4096)], (32, 8, 128)),
    "encoder": _shape([(512, 512)] * 32, (16, 16, 64), attn_type="encoder_only", causal=False),
}
_LATENT: dict[str, object] = {"value_size": 512, "latent": True, "scale": 192**-0.5}
# These are timed by default, but left out of the means.
EXTRA = {
    "decode-fp8-q8": ATTENTION["decode-fp8"].but(fp8_query=True),
    "prefill-fp8-q16": ATTENTION["prefill-fp8"].but(fp8_query=False),
    "prefill-16bit": ATTENTION["prefill-fp8"].but(fp8_query=False, kv_dtype="auto"),
    "decode-256": _shape([(1, 1024)] * 256, (32, 8, 128)),
    "decode-mla": _shape([(1, 4096)] * 64, (16, 1, 576), **_LATENT),
    "decode-mla-fp8": _shape([(1, 4096)] * 64, (16, 1, 576), kv_dtype=_FP8, **_LATENT),
    "decode-mla-128": _shape([(1, 4096)] * 64, (128, 1, 576), **_LATENT),
}
WRITES = {
    "write": _shape([(16384, 16384)], (8, 8, 128), property="write"),
    "write-fp8": _shape([(16384, 16384)], (8, 8, 128), property="write", kv_dtype=_FP8),
    "rope-write": _shape([(16384, 16384)], (32, 8, 128), property="rope_write"),
}
DEFAULT = ATTENTION | EXTRA | WRITES  # what is timed by default


def _latent(heads: int, seqs: list[tuple[int, int]], **layer: object) -> Case:
    return _shape(seqs, (heads, 1, 576), page_size=64, **_LATENT, **layer)


_PACKED = {"topk": 2048, "row_format": "fp8_ds_mla"}
# These are timed only when asked for. A name's part before the slash is its group.
GROUPED = {
    "mla/16": _latent(16, [(1, 4096)] * 64),
    "mla/64-ragged": _latent(64, [(1, keys) for keys in models.lengths(64, 1000, 7000)]),
    "mla/128": _latent(128, [(1, 4096)] * 64),
    "mla/128-two-queries": _latent(128, [(2, 4096)] * 64),
    "mla/16-fp8": _latent(16, [(1, 4096)] * 64, kv_dtype=_FP8, fp8_query=True),
    "mla/128-fp8": _latent(128, [(1, 4096)] * 64, kv_dtype=_FP8, fp8_query=True),
    "sparse/16": _latent(16, [(1, 8192)] * 64, **_PACKED),
    "sparse/128": _latent(128, [(1, 8192)] * 64, **_PACKED),
    **{
        name: case.but(**_SERVED, hazards=("shuffled_pages",))
        for name, case in models.workloads().items()
    },
}


def named(names: Iterable[str]) -> dict[str, Case]:
    """Return the workloads with these names or in these groups. `default` is a group too."""
    known = {name: {name: case} for name, case in (DEFAULT | GROUPED).items()} | {
        "default": DEFAULT
    }
    for name, case in GROUPED.items():
        known.setdefault(name.partition("/")[0], {})[name] = case
    chosen: dict[str, Case] = {}
    for name in names:
        if name not in known:
            raise CannotRun(unknown("workload", name, known))
        chosen |= known[name]
    return chosen


def least_work(case: Case) -> tuple[int, int]:
    """Return the bytes that any kernel must move, and the tensor-core operations it must do."""
    row, stored = case.kv_heads * case.head_size, element_bytes(case.cache_dtype)
    if case.property == "write":
        return 2 * case.tokens * row * (element_bytes(case.dtype) + stored), 0
    if case.property == "rope_write":  # read Q, K and V; write Q, K and the two caches
        moves = (2 * case.gqa_ratio + 3) * element_bytes(case.dtype) + 2 * stored
        return case.tokens * row * moves, 0
    reach, pairs, keys = case.window or case.topk or case.max_seq_len, 0, 0
    for q, n in case.seqs:
        keys += min(n, reach + q - 1)
        for p in range(n - q, n):
            pairs += min(p + 1, reach) + (0 if case.causal else min(n - p, reach) - 1)
    both = case.head_size + case.value_channels
    cache = keys * case.kv_heads * case.row_width(case.head_size if case.latent else both) * stored
    queries = case.tokens * case.heads * both * element_bytes(case.dtype)
    return cache + queries, 2 * pairs * case.heads * both


def build(case: Case, device: str) -> Batch:
    """Return a batch of random values, made on the device. It is too large for memory guards."""
    generator = torch.Generator(device).manual_seed(0)
    dtype, placement = getattr(torch, case.dtype), place(case)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=device, dtype=dtype, generator=generator)

    def cache(size: int) -> torch.Tensor:
        if not case.paged:
            return torch.empty(0, dtype=dtype, device=device)
        rows = random(placement.pool, case.page_size, case.kv_heads, size)
        if case.row_format:
            return packed.pack(packed.quantize(rows, case.row_format, 1.0), case.row_format)
        return rows.to(getattr(torch, case.cache_dtype))

    starts = [0, *accumulate(queries for queries, _ in case.seqs)]
    slots = torch.full((case.tokens,), -1)
    for seq, own in enumerate(placement.slots if case.paged else []):
        if case.attn_type == "decoder":
            slots[starts[seq] : starts[seq + 1]] = torch.from_numpy(own[case.context(seq) :])
    query = random(case.tokens, case.heads, case.head_size)
    tensors = {
        "query": query.to(torch.float8_e4m3fn) if case.fp8_query else query,
        "output": query.new_empty((case.tokens, case.heads, case.value_channels)),
        "key": random(case.tokens, case.kv_heads, case.head_size),
        "key_cache": cache(case.head_size),
        "slot_mapping": slots,
        "k_scale": torch.tensor(case.k_scale),
        "v_scale": torch.tensor(case.value_scale),
        **metadata(case, placement.table),
    }
    if not case.latent:
        tensors["value"] = random(case.tokens, case.kv_heads, case.value_channels)
        tensors["value_cache"] = cache(case.value_channels)
    if case.fp8_query:
        tensors["q_scale"] = torch.tensor(1.0)
    options = [options_of(case, seq) for seq in range(len(case.seqs))]
    fields = fields_of_features(case, options, placement.slots) | tensors
    moved = {n: x.to(device) if isinstance(x, torch.Tensor) else x for n, x in fields.items()}
    batch = batch_of(case, "nhd", moved)
    if case.property != "rope_write":
        return batch
    positions = torch.arange(case.tokens)
    angles = positions[:, None] * torch.logspace(0, -4, case.head_size // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(device, dtype)
    return RopeBatch(**vars(batch), positions=positions.to(device), cos_sin=cos_sin)
