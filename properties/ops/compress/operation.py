"""The compressor makes one entry from each group of tokens, whose states are in a paged cache."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.precision import Precision
from kvgate.core.rng import Stream
from kvgate.core.vocabulary import spelled
from kvgate.properties.checks.call import ResultForm
from kvgate.properties.judge.compare import FP32, ROUNDOFF
from kvgate.properties.judge.expected import Expected
from kvgate.properties.operation import Mistake
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.inputs.generated import cos_sin_table
from kvgate.properties.ops.attention.inputs.given import cache_in, slots_of_each_sequence
from kvgate.properties.ops.attention.paged import CacheOperation
from kvgate.properties.ops.attention.strategies.templates import template
from kvgate.properties.property import Property
from kvgate.properties.search.drawing import Template
from kvgate.reference import compress

from .case import CompressCase, can_compress

_ROTARY = 64  # This many channels rotate, or half of a smaller entry.


@dataclass(kw_only=True, eq=False)
class CompressBatch(Batch):
    """The key cache holds each token's state, and the value cache holds that state's scores."""

    compress_ratio: int  # tokens in each group
    compress_overlap: bool = False
    norm_weight: Tensor  # [entry size]
    norm_eps: float
    cos_sin: Tensor  # [positions, rotary size]: the cosines, and then the sines
    rope_style: str = "gptj"


def _with_groups(choices: Choices, case: CompressCase, c: Any) -> CompressCase:
    """Grow each sequence that has keys until one of its new tokens ends a group."""
    ratio, overlap = choices.pick(((4, True), (128, False), (4, False), (4, True), (3, True)))

    def grown(queries: int, keys: int) -> int:
        return keys + -keys % ratio + choices.integer(0, min(queries, ratio) - 1)

    seqs = [(q, grown(q, n) if q and n else n) for q, n in case.seqs]
    return case.but(compress_ratio=ratio, compress_overlap=overlap, seqs=seqs)


class Compress(CacheOperation[CompressCase, CompressBatch]):
    name, batch_type = "compress", CompressBatch
    needed = (
        *("key_cache", "value_cache", "block_table", "query_start_loc", "seq_lens"),
        *("compress_ratio", "norm_weight", "norm_eps", "cos_sin"),
    )
    properties = (
        Property(name, 40, ("randn", "mean_v"), "nan", suits=can_compress, fit=_with_groups),
    )

    def own_fields(self, step: Step, case: CompressCase) -> dict[str, Any]:
        size = case.head_size // 2 if case.compress_overlap else case.head_size
        stream = Stream(case.seed, "compress")
        return {
            "norm_weight": 1 + torch.from_numpy(stream.normal(size)) / 4,
            "cos_sin": cos_sin_table(stream, case.max_seq_len, min(_ROTARY, size // 4 * 2)),
            "compress_ratio": case.compress_ratio,
            "compress_overlap": case.compress_overlap,
            "norm_eps": case.norm_eps,
        }

    def results(self, batch: CompressBatch, capabilities: Any) -> dict[str, ResultForm]:
        tokens, dtypes = batch.num_actual_tokens, (torch.float32, batch.key_cache.dtype)
        rows = tokens if batch.query is None else len(batch.query)
        return {"result": ResultForm((rows, len(batch.norm_weight)), dtypes, tokens)}

    def expected(self, batch: CompressBatch, precision: Precision) -> Iterator[Expected]:
        b, ratio, width = batch, batch.compress_ratio, batch.key_cache.shape[-1]
        if b.rope_style != "gptj":
            raise ValueError("the compressor's rope_style must be gptj")
        entries = torch.zeros(b.num_actual_tokens, len(b.norm_weight), dtype=torch.float64)
        limit = torch.full_like(entries, torch.inf)  # Only a token that ends a group has an entry.
        caches = cache_in(b, "key", width), cache_in(b, "value", width)
        for rows, slots in slots_of_each_sequence(b):
            states, scores = (cache.read(slots)[:, 0] for cache in caches)
            context = max(0, len(slots) - (rows.stop - rows.start))
            for group in range(context // ratio, len(slots) // ratio):
                token = rows.start + (group + 1) * ratio - 1 - context
                where = group, ratio, b.compress_overlap
                settings = b.norm_weight, b.norm_eps, b.cos_sin
                entries[token] = compress.entry(states, scores, *where, *settings)
                pooled = (compress.pooled_tokens(x, *where) for x in (states, scores))
                limit[token] = _limit(b, precision, entries[token], *pooled)
        seqs = b.query_start_loc.diff().tolist()
        yield Expected("result", entries, limit, seqs=seqs, code="wrong-entry")

    def mistakes(self, batch: CompressBatch, precision: Precision) -> Iterator[Mistake]:
        def given(**changes: Any) -> Iterator[Expected]:
            return self.expected(dataclasses.replace(batch, **changes), precision)

        cos, sin = batch.cos_sin.chunk(2, 1)
        identity = torch.cat([torch.ones_like(cos), torch.zeros_like(sin)], 1)
        late = batch.cos_sin.roll(1 - batch.compress_ratio, 0)
        yield Mistake("not-rotated", "the entry is not rotated", given(cos_sin=identity))
        says = "the entry turns by the position of its last token, not its first"
        yield Mistake("rope-position", says, given(cos_sin=late))
        yield Mistake("eps-ignored", "the norm's epsilon is left out", given(norm_eps=1e-30))

    def edges(self, capabilities: Any) -> Iterator[Template]:
        """The first group has no group before it to overlap with."""
        for (ratio, overlap), size in itertools.product(((4, True), (128, False)), (512, 1024)):
            layer: Template = {"compress_ratio": ratio, "compress_overlap": overlap}
            layer["head_size"] = size
            seqs = [(1, ratio), (9, 2 * ratio + 5), (1, ratio + 1), (1, 9 * ratio)]
            yield template(self.name, "randn", seqs, "nan_tail", "nan_foreign", **layer)
            yield template(self.name, "randn", [(1, 2 * ratio)], "huge_pool", **layer)


def _limit(
    b: CompressBatch, precision: Precision, entry: Tensor, states: Tensor, scores: Tensor
) -> Tensor:
    """Return an entry's limit: for fp32 sums, the dtype, and any declared rounding after that."""
    pooled, rotary = compress.pool(states, scores), b.cos_sin.shape[1]
    relative = (len(states) / 32 + 8 + 2 * scores.abs().amax(0)) * FP32
    error = 2 * relative * compress.pool(states.abs(), scores)
    rms = (pooled.square().mean() + b.norm_eps).sqrt()
    drift = error.square().mean().sqrt() / rms + (len(pooled) / 32 + 8) * FP32
    u = ROUNDOFF[spelled(b.key_cache.dtype)]
    limit = (error + (drift + u) * pooled.abs()) * b.norm_weight.abs() / rms
    limit[-rotary:] = limit[-rotary:].view(-1, 2).sum(1).repeat_interleave(2)
    if stored := precision.entries:
        u += ROUNDOFF[stored] + ROUNDOFF["bfloat16"]
        limit += ROUNDOFF[stored] * 2**-13 * entry.abs().max()  # for subnormal codes
    return limit + u * entry.abs() + 2**-24
