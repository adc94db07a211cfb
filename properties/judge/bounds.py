"""The oracle's answer for a sequence, and how far rounding alone can move it.

docs/limits.md derives these formulas. p are the softmax weights, v the values, o the output.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.properties.spec.capabilities import Precision
from kvgate.properties.spec.case import Case
from kvgate.reference.attention import SCORES_AT_ONCE, Options, attend
from kvgate.reference.masks import positions

# Unit roundoff. fp32 gets 16 times its own, for long dot products and approximate exponentials;
# tensor cores truncate to TF32, so its errors are twice as large as rounding's and of one sign.
_ROUNDOFF = {
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float32": 2.0**-20,
    "tfloat32": 2.0**-9,
    "float8_e4m3fn": 2.0**-4,
}
_FP32 = 2.0**-22  # a few fp32 operations in a row
_FP16_UNDERFLOW = 2.0**-25  # half of the smallest subnormal
_FP32_UNDERFLOW = 2.0**-100


@dataclass(frozen=True)
class Roundoff:
    """Relative errors that a precision allows, and absolute ones from underflow."""

    output: float
    query: float
    cache: float  # K and V on their way to the tensor cores
    weights: float
    scores: float
    tanh: float
    underflow: float  # of a 16-bit query, key, value or output
    weight_underflow: float  # of a normalised weight
    scaled_underflow: float  # of a weight relative to the row's largest
    k_scale: float

    @classmethod
    def of(cls, case: Case, precision: Precision) -> "Roundoff":
        dtype, fp8, u = case.dtype, case.quantized, _ROUNDOFF[case.dtype]
        if case.fp8_query and precision.fp8_query_weights:
            precision = replace(precision, weights=precision.fp8_query_weights)

        def coarsest(*names: str | None) -> float:
            # TF32 applies to fp32 inputs only.
            skip = (None, "query") if dtype == "float32" else (None, "query", "tfloat32")
            return max([0.0, *(_ROUNDOFF[name] for name in names if name and name not in skip)])

        narrow = dtype == "float16" or "float16" in (precision.operands, precision.weights)
        return cls(
            output=u,
            query=max(u, coarsest(precision.operands, precision.query)),
            cache=max(u * fp8, coarsest(precision.operands)),
            weights=max(u, coarsest(precision.operands, precision.weights)),
            scores=u if precision.scores == "query" else coarsest(precision.scores),
            tanh=min(u, 2.0**-11),  # the hardware's approximation
            underflow=_FP16_UNDERFLOW if narrow else _FP32_UNDERFLOW,
            # Kernels commonly decode fp8 to fp16 and multiply in that, whatever the query's dtype.
            weight_underflow=_FP16_UNDERFLOW if narrow or fp8 else _FP32_UNDERFLOW,
            scaled_underflow=2.0**-10
            * ("float8_e4m3fn" in (precision.operands, precision.weights)),
            k_scale=case.k_scale,
        )


class Expected(NamedTuple):
    """Each is [queries, heads, head_size], or [queries, heads, 1] for what is per row."""

    output: Tensor
    worst_case: Tensor  # no rounding within the precision can exceed this
    bias: Tensor  # the part of the error that does not average out
    sigma: Tensor  # the standard deviation of the rest
    slope: Tensor  # the output's derivative by the logarithm of the softmax scale
    top_weight: Tensor  # the heaviest key's weight: 0 in a row that sees none
    top_logit: Tensor
    concentration: Tensor  # sqrt(sum p^2)
    lse: Tensor
    lse_limit: Tensor


def expect(query: Tensor, key: Tensor, value: Tensor, options: Options, r: Roundoff) -> Expected:
    """For one sequence. Key and value are what the cache means, in float64."""
    pos = positions(len(query), len(key), query.device)
    step = max(1, SCORES_AT_ONCE // (query.shape[1] * (len(key) + 1)))
    return concatenate(
        [
            expect_at(query[at : at + step], key, value, pos[at : at + step], options, r)
            for at in range(0, len(query), step)
        ]
    )


def concatenate(parts: list[Expected]) -> Expected:
    return parts[0] if len(parts) == 1 else Expected(*map(torch.cat, zip(*parts, strict=True)))


def expect_at(
    query: Tensor, key: Tensor, value: Tensor, pos: Tensor, options: Options, r: Roundoff
) -> Expected:
    (queries, heads, _), (keys, kv_heads, _) = query.shape, key.shape
    truth = attend(query, key, value, pos, options)

    def grouped(x: Tensor) -> Tensor:  # [queries, heads, ...] to [kv_heads, rows, ...]
        return (
            x.expand(queries, heads, -1).unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
        )

    def ungrouped(x: Tensor) -> Tensor:
        return x.unflatten(1, (queries, -1)).transpose(0, 1).flatten(1, 2)

    # The sink is one more key, with k = 0 and v = 0.
    k, v = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]).transpose(0, 1) for x in (key, value))
    sink = (
        truth.lse.new_full((heads,), -torch.inf)
        if options.sinks is None
        else options.sinks.double()
    )
    logits = torch.cat([grouped(truth.logits), grouped(sink[:, None])], -1)
    q, o, lse = grouped(query.double()), grouped(truth.output), grouped(truth.lse[..., None])
    seen = logits.isfinite()
    log_p = torch.where(seen, logits - lse, -torch.inf)
    slopes = (
        None if options.alibi_slopes is None else grouped(options.alibi_slopes.double()[:, None])
    )

    noise = _score_noise(q, k, logits.nan_to_num(0, 0, 0), slopes, options, r)
    p, magnitude, squares = log_p.exp(), v.abs(), v * v

    def total(x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def spread(w: Tensor) -> Tensor:  # sum w (v - o)^2
        return (w @ squares - 2 * o * (w @ v) + o * o * total(w)).clamp(min=0)

    # Softmax ignores a common shift, so measure each score's error against the heaviest key's.
    # This holds for errors of any size, where a first-order bound fails at large scores.
    top = log_p.argmax(-1, keepdim=True)
    error = (noise.worst + noise.worst.gather(-1, top)).scatter(-1, top, 0)
    gained = (log_p + error).clamp(max=30).exp() - p
    least = total((log_p - error).exp()).clamp(min=1e-300)
    moved = (total(gained) * spread(gained)).sqrt() / least
    mass = (p + gained) @ magnitude / least

    floor = (r.scaled_underflow * p.amax(-1, keepdim=True)).clamp(min=r.weight_underflow)
    coarse = torch.where(r.weights * p < floor, torch.minimum(p, floor), 0)
    flushed = torch.where(p < 2 * floor, p, 0)
    summing = (total(seen) / 32 + 8) * _FP32 + torch.where(
        total(gained) > 0, total(p * noise.fp32), 0
    )
    unavoidable = summing * mass + 4 * r.underflow

    worst_case = (
        (r.output + r.weights) * o.abs()
        + (r.weights + r.output + 2 * r.cache) * mass
        + coarse @ magnitude
        + total(coarse) * o.abs()
        + moved
        + unavoidable
    )
    p2 = p * p
    variance = (
        (r.weights**2 + r.output**2 + r.cache**2) * (p2 @ squares)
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
        + unavoidable
    )
    lse_limit = (
        (log_p + noise.worst).logsumexp(-1, keepdim=True).clamp(min=0)
        + (r.weights + summing + total(coarse))
        + 2 * _FP32 * lse.abs().nan_to_num(0, 0, 0)
    )
    # With no keys at all the only column is the sink's, and these reductions see a masked zero.
    is_key = torch.arange(keys + 1, device=p.device) < keys
    top_weight = (p * is_key).amax(-1, keepdim=True)
    top_logit = logits.masked_fill(~is_key, -torch.inf).amax(-1, keepdim=True)
    fields = o, worst_case, bias, variance.sqrt(), slope, top_weight, top_logit, total(p2).sqrt()
    return Expected(*map(ungrouped, (*fields, lse, lse_limit)))


class _Noise(NamedTuple):
    """Of each logit, [kv_heads, rows, keys + 1]."""

    worst: Tensor
    squared: Tensor  # three times its variance
    fp32: Tensor  # the part that comes from holding the logit in fp32
    derivative: Tensor  # by the logarithm of the scale


def _score_noise(
    q: Tensor, k: Tensor, logits: Tensor, slopes: Tensor | None, options: Options, r: Roundoff
) -> _Noise:
    q = q * options.scale
    scores = q @ k.mT
    # A kernel may fold the scales into the query before rounding it, and that can underflow.
    lost = r.underflow / min(1.0, r.k_scale)
    worst = (q.abs() * (2 * r.query + 2 * r.cache + 4 * _FP32) + lost) @ k.abs().mT
    squared = (q * q * (r.query**2 + r.cache**2) + lost**2) @ (k * k).mT
    if r.scores:
        worst, squared = worst + 2 * r.scores * scores.abs(), squared + 2 * (r.scores * scores) ** 2

    fp32, rounded = _FP32 * logits.abs(), 3 * r.scores * logits.abs()
    if cap := options.softcap:
        # The cap flattens errors; take its steepest point within their reach.
        gain = 1 - torch.tanh((scores.abs() - worst).clamp(min=0) / cap) ** 2
        worst, squared = (worst * gain).clamp(max=2 * cap), squared * gain**2
        capped = torch.tanh(scores / cap)
        rounded = rounded + (r.tanh + 3 * r.scores) * cap * capped.abs()
        fp32, scores = fp32 + 2 * _FP32 * cap, scores * (1 - capped**2)
    if (
        slopes is not None
    ):  # a kernel may add slope * j, which softmax cannot tell from the distance
        fp32 = fp32 + _FP32 * slopes * k.shape[1]
    return _Noise(worst + fp32 + rounded, squared + (fp32 + rounded) ** 2, fp32, scores)
