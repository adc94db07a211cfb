"""Compute the oracle's answer, and how far rounding alone can move it.

docs/limits.md derives these formulas. Below, p is the softmax weights, v the values, o the output.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.core.vocabulary import spelled
from kvgate.properties.judge.compare import FP32, ROUNDOFF
from kvgate.reference.attention import SCORES_AT_ONCE
from kvgate.reference.formats import RowFormat

from ..problem import Problem, Sequence

PER_KEY_IN_TILES = FP32 / 32  # Tensor cores add 32 keys to a sum in one step.
_ADDED_SINGLY = 2 * 2.0**-24  # one fp32 addition in the softmax's numerator, one in its denominator
_FP16_UNDERFLOW = 2.0**-25  # half of the smallest subnormal
_FP32_UNDERFLOW = 2.0**-100
_E4M3_UNDERFLOW = 2.0**-10
_WEIGHT_SCALE = 2.0**7  # Kernels scale weights up by at least this before rounding them to fp8.
_PARTIAL_SUMS = 3  # how far a sum of terms with random signs strays, in standard deviations


@dataclass(frozen=True)
class Roundoff:
    """The relative errors that a precision allows, and the absolute errors from underflow."""

    output: float
    query: float
    cache: float  # K and V on their way to the tensor cores
    weights: float
    scores: float
    tanh: float
    per_key: float  # what each key adds to the error of an fp32 sum
    underflow: float  # in a 16-bit query, key, value or output
    weight_underflow: float  # in a normalised weight
    scaled_underflow: float  # in a weight, relative to the row's largest weight
    query_underflow: float  # in a query that has the scales folded in

    @property
    def coarsest(self) -> float:
        return max(self.output, self.query, self.cache, self.weights, self.scores)

    @classmethod
    def in_dtype(
        cls,
        dtype: torch.dtype,
        precision: Precision,
        cache_dtype: torch.dtype | None = None,
        row_format: RowFormat | None = None,
    ) -> "Roundoff":
        """Return the roundoffs for an operation other than attention. fp8 inputs count as bf16."""
        name = spelled(dtype) if dtype.itemsize > 1 else "bfloat16"
        is_quantised = cache_dtype is not None and cache_dtype.itemsize == 1
        kv_dtype = spelled(cache_dtype) if is_quantised and not row_format else "auto"
        problem = Problem([], name, kv_dtype=kv_dtype, row_format=row_format)
        if is_quantised:
            problem = replace(problem, cache_scales={"key": torch.ones(1)})
        return cls.of(problem, precision)

    @classmethod
    def of(cls, problem: Problem, precision: Precision) -> "Roundoff":
        dtype, fp8, u = problem.dtype, bool(problem.cache_scales), ROUNDOFF[problem.dtype]
        if problem.q_scale is not None and precision.fp8_query_weights:
            precision = replace(precision, weights=precision.fp8_query_weights)
        fp8_operands: str | None = None
        if problem.kv_dtype.startswith("float8"):
            declared = precision.fp8_cache_operands
            fp8_operands = problem.kv_dtype if declared == "cache" else declared

        def coarsest(*names: str | None) -> float:
            # TF32 applies to fp32 inputs only.
            skip = (None, "query") if dtype == "float32" else (None, "query", "tfloat32")
            return max([0.0, *(ROUNDOFF[name] for name in names if name and name not in skip)])

        narrow = dtype == "float16" or "float16" in (precision.operands, precision.weights)
        underflow = _FP16_UNDERFLOW if narrow else _FP32_UNDERFLOW
        k_scale = float(problem.cache_scales["key"].min()) if fp8 else 1.0
        weight_formats = precision.operands, precision.weights, fp8_operands
        fp8_weights = any("float8" in str(name) for name in weight_formats)
        lightest = _E4M3_UNDERFLOW / (1 if precision.light_weights_vanish else _WEIGHT_SCALE)
        f = problem.row_format
        inexact = f is not None and f.scales == "float32" and not f.power_of_two
        scale_error = coarsest(precision.group_scales) if inexact else 0.0
        # Exact fp32 has no tensor cores, so a kernel may add keys one by one. On random data those
        # errors average out, but equal terms all round the same way.
        singly = dtype == "float32" and problem.data in ("probe", "given")
        return cls(
            output=u,
            query=max(u, coarsest(precision.operands, precision.query, fp8_operands)),
            cache=max(u if fp8 else 0.0, coarsest(precision.operands)) + scale_error,
            weights=max(u, coarsest(*weight_formats)),
            scores=u if precision.scores == "query" else coarsest(precision.scores),
            tanh=min(u, 2.0**-11),  # The hardware's tanh is only this accurate.
            per_key=_ADDED_SINGLY if singly else PER_KEY_IN_TILES,
            underflow=underflow,
            # Kernels commonly decode fp8 to fp16 and multiply in that, whatever the query's dtype.
            weight_underflow=_FP16_UNDERFLOW if narrow or fp8 else _FP32_UNDERFLOW,
            scaled_underflow=lightest if fp8_weights else 0.0,
            query_underflow=underflow / min(1.0, k_scale),
        )


class RightAnswer(NamedTuple):
    """Each field is [queries, heads, head_size], or [queries, heads, 1] if it describes a row."""

    output: Tensor
    limit: Tensor  # No rounding within the declared precision can exceed this.
    bias: Tensor  # the part of the error that does not average out
    sigma: Tensor  # the standard deviation of the rest
    slope: Tensor  # the output's derivative by the logarithm of the softmax scale
    size: Tensor  # |o|, or sqrt(sum p^2 v^2) if larger: the usual size when values cancel
    top_weight: Tensor  # the heaviest key's weight: 0 in a row that sees none
    top_logit: Tensor
    concentration: Tensor  # sqrt(sum p^2)
    lse: Tensor
    lse_limit: Tensor


# A problem's limits are asked for again and again while a failure is diagnosed.
_ANSWERS: WeakKeyDictionary[Problem, dict[Precision, RightAnswer]] = WeakKeyDictionary()


def expect(problem: Problem, precision: Precision) -> RightAnswer:
    """Return the answer and its limits for every query of a problem, in order."""
    remembered = _ANSWERS.setdefault(problem, {})
    if precision not in remembered:
        r = Roundoff.of(problem, precision)
        found = RightAnswer(*in_blocks(problem, partial(_answer_of_block, r)))
        limit = found.limit
        if problem.key_unit is not None:
            # A census may be off by a quarter of one key, if the row sees a key of its own class.
            quarter = 0.25 * found.top_weight * problem.key_unit
            limit = torch.where(found.top_logit == 0, torch.minimum(limit, quarter), limit)
        limit = limit.masked_fill(found.top_logit == -torch.inf, 0)  # A row without keys is exact.
        remembered[precision] = found._replace(limit=limit)
    return remembered[precision]


Fields = tuple[Tensor, ...]  # each is [queries, heads, ...]


def in_blocks(problem: Problem, compute: Callable[[Sequence], Fields]) -> Fields:
    """Apply `compute` to pieces of the sequences that fit in memory, and join its results."""
    sequences = (each for each in problem.sequences if len(each.query))
    return _joined([_sequence_in_blocks(each, compute) for each in sequences])


def _joined(parts: list[Fields], axis: int = 0) -> Fields:
    if len(parts) == 1:
        return parts[0]
    return tuple(torch.cat(each, axis) for each in zip(*parts, strict=True))


def _sequence_in_blocks(sequence: Sequence, compute: Callable[[Sequence], Fields]) -> Fields:
    """Apply `compute` to a few queries at a time, and in a long sequence to one KV head too."""
    (queries, heads, _), ratio = sequence.query.shape, sequence.gqa_ratio
    if heads > ratio and sequence.key.numel() > SCORES_AT_ONCE // 4:
        groups = (
            sequence.with_heads(slice(h * ratio, (h + 1) * ratio), slice(h, h + 1))
            for h in range(heads // ratio)
        )
        return _joined([_sequence_in_blocks(group, compute) for group in groups], axis=1)
    # A CPU is fastest on blocks that fit in its cache, and a GPU on few launches.
    at_once = SCORES_AT_ONCE * 2 if sequence.query.is_cuda else SCORES_AT_ONCE // 4
    step = max(1, at_once // (heads * (len(sequence.key) + 1)))
    blocks = (sequence.with_queries(slice(at, at + step)) for at in range(0, queries, step))
    return _joined([compute(block.without_unseen_keys()) for block in blocks])


@torch.inference_mode()  # This makes each of the many small operations cheaper.
def _answer_of_block(r: Roundoff, sequence: Sequence) -> RightAnswer:
    query, key, value = sequence.query.double(), sequence.key.double(), sequence.value.double()
    (queries, heads, _), (keys, kv_heads, _), options = query.shape, key.shape, sequence.options
    truth = replace(sequence, query=query, key=key, value=value).attend()

    def grouped(x: Tensor) -> Tensor:  # [queries, heads, ...] to [kv_heads, rows, ...]
        by_kv_head = x.expand(queries, heads, -1).unflatten(1, (kv_heads, -1))
        return by_kv_head.transpose(0, 1).flatten(1, 2)

    def ungrouped(x: Tensor) -> Tensor:
        return x.unflatten(1, (queries, -1)).transpose(0, 1).flatten(1, 2)

    # The sink is one more key, with k = 0 and v = 0.
    k, v = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]).transpose(0, 1) for x in (key, value))
    no_sink = truth.lse.new_full((heads,), -torch.inf)
    sink = no_sink if options.sinks is None else options.sinks.double()
    logits = torch.cat([grouped(truth.logits), grouped(sink[:, None])], -1)
    q, o, lse = grouped(query), grouped(truth.output), grouped(truth.lse[..., None])
    seen = logits.isfinite()
    log_p = torch.where(seen, logits - lse, -torch.inf)
    alibi = options.alibi_slopes
    slopes = None if alibi is None else grouped(alibi.double()[:, None])

    noise = score_noise(q, k, logits.nan_to_num(0, 0, 0), slopes, sequence, r)
    p, magnitude, squares = log_p.exp(), v.abs(), v * v

    def total(x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def spread(w: Tensor) -> Tensor:  # sum w (v - o)^2
        return (w @ squares - 2 * o * (w @ v) + o * o * total(w)).clamp(min=0)

    # Softmax ignores a common shift, so measure each score's error against the heaviest key's.
    # This holds for errors of any size, where a first-order bound fails at large scores.
    top = log_p.argmax(-1, keepdim=True)
    error = (noise.worst + noise.worst.gather(-1, top)).scatter(-1, top, 0)
    gained = (log_p + error).clamp(max=30).exp() - p  # the most that each weight can grow
    least_sum = total((log_p - error).exp()).clamp(min=1e-300)
    moved = (total(gained) * spread(gained)).sqrt() / least_sum  # the most that o can move
    mass = (p + gained) @ magnitude / least_sum  # the most that sum p |v| can be

    coarse, flushed = underflowing(p, r)
    in_fp32 = 8 * FP32 + torch.where(total(gained) > 0, total(p * noise.fp32), 0)
    summing = total(seen) * r.per_key + in_fp32

    worst_case = (
        (r.output + r.weights) * o.abs()
        + (r.weights + r.output + 2 * r.cache) * mass
        + coarse @ magnitude
        + total(coarse) * o.abs()
        + moved
        + summing * mass
        + 4 * r.underflow
    )
    p2 = p * p
    uncancelled = (p2 @ squares).sqrt()
    partial_sums = torch.minimum(mass, o.abs() + _PARTIAL_SUMS * uncancelled)
    variance = (
        (r.weights**2 + r.output**2 + r.cache**2) * uncancelled**2
        + r.weights**2 * total(p2) * o * o
        + (coarse * coarse) @ squares
        + spread(p2 * noise.squared)
    ) / 3
    slope = (p * noise.derivative) @ v - total(p * noise.derivative) * o
    bias = (
        (2 * r.output + r.cache) * o.abs()
        + (r.output + r.cache + (r.tanh if options.softcap else 0)) * slope.abs()
        + flushed @ magnitude
        + total(flushed) * o.abs()
        + total(seen) * PER_KEY_IN_TILES * partial_sums
        + in_fp32 * mass
        + 4 * r.underflow
    )
    lse_limit = (
        (log_p + noise.worst).logsumexp(-1, keepdim=True).clamp(min=0)
        + (r.weights + summing + total(coarse))
        + 2 * FP32 * lse.abs().nan_to_num(0, 0, 0)
    )
    # The sink's column is masked, not cut off, so that a row without keys can still be reduced.
    is_key = torch.arange(keys + 1, device=p.device) < keys
    top_weight = (p * is_key).amax(-1, keepdim=True)
    top_logit = logits.masked_fill(~is_key, -torch.inf).amax(-1, keepdim=True)
    of_elements = o, worst_case, bias, variance.sqrt(), slope, torch.maximum(o.abs(), uncancelled)
    of_rows = top_weight, top_logit, total(p2).sqrt(), lse, lse_limit
    return RightAnswer(*map(ungrouped, (*of_elements, *of_rows)))


def underflowing(p: Tensor, r: Roundoff) -> tuple[Tensor, Tensor]:
    """Return each weight's error if it is subnormal, and each weight that may be flushed to 0."""
    floor = (r.scaled_underflow * p.amax(-1, keepdim=True)).clamp(min=r.weight_underflow)
    coarse = torch.where(r.weights * p < floor, torch.minimum(p, floor), 0)
    return coarse, torch.where(p < 2 * floor, p, 0)


class Noise(NamedTuple):
    """The rounding errors of each logit. Every field is [kv_heads, rows, keys + 1]."""

    worst: Tensor
    squared: Tensor  # three times the error's variance
    fp32: Tensor  # the part that comes from holding the logit in fp32
    own: Tensor  # all that comes from rounding the logit itself, not q or k
    derivative: Tensor  # the logit's derivative by the logarithm of the softmax scale


def score_noise(
    q: Tensor, k: Tensor, logits: Tensor, slopes: Tensor | None, sequence: Sequence, r: Roundoff
) -> Noise:
    options, lost = sequence.options, r.query_underflow
    q = q * options.scale
    scores = q @ k.mT
    worst = (q.abs() * (2 * r.query + 2 * r.cache + 4 * FP32) + lost) @ k.abs().mT
    squared = (q * q * (r.query**2 + r.cache**2) + lost**2) @ (k * k).mT
    if r.scores:
        worst, squared = worst + 2 * r.scores * scores.abs(), squared + 2 * (r.scores * scores) ** 2

    fp32, rounded = FP32 * logits.abs(), 3 * r.scores * logits.abs()
    if cap := options.softcap:
        # The cap flattens errors. Take the steepest point of the cap that an error can reach.
        gain = 1 - torch.tanh((scores.abs() - worst).clamp(min=0) / cap) ** 2
        worst, squared = (worst * gain).clamp(max=2 * cap), squared * gain**2
        capped = torch.tanh(scores / cap)
        rounded = rounded + (r.tanh + 3 * r.scores) * cap * capped.abs()
        fp32, scores = fp32 + 2 * FP32 * cap, scores * (1 - capped**2)
    if slopes is not None and len(sequence.key):
        # A kernel may add slope * j, which after softmax equals the bias by distance.
        fp32 = fp32 + FP32 * slopes * (sequence.length + 1)
    own = fp32 + rounded
    return Noise(worst + own, squared + own**2, fp32, own, scores)


def dequantized_toward(output: Tensor, scale: float | None, wanted: Tensor) -> Tensor:
    """Return an output in float64.

    With a scale it holds fp8 codes. Each then stands for the number nearest to `wanted` among all
    those that round to that code.
    """
    if scale is None:
        return output.double()
    grid = torch.arange(256, dtype=torch.uint8, device=output.device).view(output.dtype).double()
    grid, got = grid[grid.isfinite()].unique(), output.double()
    infinity = grid.new_tensor([torch.inf])
    edges = torch.cat([-infinity, (grid[1:] + grid[:-1]) / 2, infinity]) * scale
    index = torch.searchsorted(grid, got.nan_to_num(0).contiguous())
    return torch.where(got.isnan(), got, wanted.clamp(edges[index], edges[index + 1]))
