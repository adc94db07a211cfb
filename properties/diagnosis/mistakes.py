"""Known mistakes. One is named only if the oracle, making it, reproduces the kernel's output."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.properties.checks.step import Step
from kvgate.properties.inputs.generated import Sequence
from kvgate.properties.judge import bounds
from kvgate.properties.judge.judge import judge_lse, judge_output


class Mistake(NamedTuple):
    cause: str
    says: str
    reproduces: Callable[[Step], bool]


def _output(cause: str, says: str, make: Callable[[Step, Sequence], bounds.Expected]) -> Mistake:
    def reproduces(step: Step) -> bool:
        expected = bounds.concatenate([make(step, s) for s in step.stored if len(s.query)])
        # Where the mistake leaves a row with no keys, a kernel may return anything.
        lost = (expected.top_weight == 0) & (step.expected.top_weight > 0)
        output = torch.where(lost, 0, step.output)
        if lost.all() or judge_output(step.case, output, expected, step.roundoff).failures:
            return False
        return (
            step.lse is None
            or bool(lost.any())
            or not judge_lse(step.case, step.lse, expected.lse, expected.lse_limit).failures
        )

    return Mistake(cause, says, reproduces)


def _expect(step: Step, sequence: Sequence, **options: Any) -> bounds.Expected:
    changed = replace(sequence.under(step.inputs.options), **options)
    return bounds.expect(*sequence[:3], changed, step.roundoff)


def _option(cause: str, says: str, **options: Any) -> Mistake:
    return _output(cause, says, lambda step, sequence: _expect(step, sequence, **options))


def _per_head(
    cause: str, says: str, name: str, change: Callable[[Step, Tensor], Tensor]
) -> Mistake:
    def make(step: Step, sequence: Sequence) -> bounds.Expected:
        given = getattr(step.inputs.options, name)
        return _expect(step, sequence, **{name: given if given is None else change(step, given)})

    return _output(cause, says, make)


def _mask(
    cause: str, says: str, back: float = 0, ahead: float = 0, top_left: bool = False
) -> Mistake:
    """Each row reaches `back` and `ahead` further than it should."""

    def make(step: Step, sequence: Sequence) -> bounds.Expected:
        (query, key, value, *_), case = sequence, step.case
        reach = (case.window or math.inf) - 1
        options, rows = replace(step.inputs.options, causal=False, window=None), []
        for index in range(len(query)):
            pos = index + (0 if top_left else len(key) - len(query))
            low = int(min(len(key), max(0, pos - reach - back)))
            high = int(max(0, min(len(key), pos + (0 if case.causal else reach) + ahead + 1)))
            seen = query[index : index + 1], key[low:high], value[low:high]
            rows.append(bounds.expect_at(*seen, torch.tensor([pos - low]), options, step.roundoff))
        return bounds.concatenate(rows)

    return _output(cause, says, make)


def _window(cause: str, says: str, change: int) -> Mistake:
    return _output(
        cause,
        says,
        lambda step, s: _expect(step, s, window=step.case.window and step.case.window + change),
    )


def _scaled(
    cause: str, says: str, factors: Callable[[float, float], tuple[float, float]]
) -> Mistake:
    """K and V come out multiplied by these functions of the two cache scales."""

    def make(step: Step, sequence: Sequence) -> bounds.Expected:
        k, v = factors(step.case.k_scale, step.case.value_scale) if step.case.quantized else (1, 1)
        return _expect(step, sequence._replace(key=sequence.key * k, value=sequence.value * v))

    return _output(cause, says, make)


def _heads(says: str, kv_head: Callable[[Tensor, int], Tensor]) -> Mistake:
    def make(step: Step, sequence: Sequence) -> bounds.Expected:
        read = kv_head(torch.arange(step.case.heads), step.case.kv_heads)
        return _expect(
            step, sequence._replace(key=sequence.key[:, read], value=sequence.value[:, read])
        )

    return _output("wrong-kv-head", says, make)


def _softmax_scale(cause: str, says: str, scale: Callable[[Step], float]) -> Mistake:
    return _output(cause, says, lambda step, sequence: _expect(step, sequence, scale=scale(step)))


def _channels(says: str, used: Callable[[int], int]) -> Mistake:
    def make(step: Step, sequence: Sequence) -> bounds.Expected:
        kept = torch.arange(step.case.head_size) < used(step.case.head_size)
        return _expect(step, sequence._replace(key=sequence.key * kept))

    return _output("channels-dropped", says, make)


def _first_heads_scale(step: Step, sequence: Sequence) -> bounds.Expected:
    k, v = (torch.as_tensor(step.placed.codecs[part].fixed) for part in ("key", "value"))
    key, value = sequence.key * k.flatten()[0] / k, sequence.value * v.flatten()[0] / v
    return _expect(step, sequence._replace(key=key, value=value))


def _chunk_as_window(step: Step, sequence: Sequence) -> bounds.Expected:
    return _expect(step, sequence, chunk=None, window=step.case.chunk or step.case.window)


def _ranges_inclusive(step: Step, sequence: Sequence) -> bounds.Expected:
    ranges = sequence.ranges
    return _expect(step, sequence, ranges=ranges if ranges is None else ranges + torch.arange(2))


def _by_kv_head(step: Step, x: Tensor) -> Tensor:
    return x[torch.arange(len(x)) // step.case.gqa_ratio]


def _within_group(step: Step, x: Tensor) -> Tensor:
    return x[torch.arange(len(x)) % step.case.gqa_ratio]


OUTPUT_MISTAKES = (
    _option("causal-ignored", "the causal mask is not applied", causal=False),
    _window("window-off-by-one", "the window is one key too wide", 1),
    _window("window-off-by-one", "the window is one key too narrow", -1),
    _option("window-ignored", "the window is ignored", window=None),
    _mask("window-one-sided", "the window is applied on the left only", ahead=math.inf),
    _mask(
        "top-left-causal", "the mask is aligned top-left, as if nothing were cached", top_left=True
    ),
    _mask("causal-off-by-one", "each query also sees the key after it", ahead=1),
    _mask("causal-off-by-one", "each query misses its own key", ahead=-1),
    _option("causal-forced", "a causal mask is applied to non-causal attention", causal=True),
    _option("mask-ignored", "the tree mask is ignored", tree=None),
    _option("mask-ignored", "the chunk is ignored", chunk=None),
    _option("mask-ignored", "the prefix ranges are ignored", ranges=None),
    _output("chunk-as-window", "the chunk slides, as a window does", _chunk_as_window),
    _output("range-off-by-one", "a prefix range includes its end", _ranges_inclusive),
    _output("wrong-head", "every head takes the first head's cache scale", _first_heads_scale),
    _option("softcap-ignored", "the softcap is ignored", softcap=None),
    _option("alibi-ignored", "ALiBi is ignored", alibi_slopes=None),
    _option("sinks-ignored", "the sinks are ignored", sinks=None),
    _per_head("alibi-sign", "the ALiBi bias has the wrong sign", "alibi_slopes", lambda _, x: -x),
    _per_head("wrong-head", "ALiBi slopes are indexed by KV head", "alibi_slopes", _by_kv_head),
    _per_head(
        "wrong-head", "ALiBi slopes are indexed within the group", "alibi_slopes", _within_group
    ),
    _per_head("wrong-head", "sinks are indexed by KV head", "sinks", _by_kv_head),
    _per_head("wrong-head", "sinks are indexed within the group", "sinks", _within_group),
    _per_head("sink-scaled", "the sink is scaled", "sinks", lambda s, x: x * s.case.softmax_scale),
    _per_head("sink-scaled", "the sink is taken as base 2", "sinks", lambda _, x: x * math.log(2)),
    *(
        _per_head(
            "sink-repeated",
            f"the sink is counted {times} times: once for each split?",
            "sinks",
            lambda _, x, times=times: x + math.log(times),  # type: ignore[misc]
        )
        for times in (2, 3, 4, 8, 16)
    ),
    _heads("head h reads KV head h % kv_heads, not h // ratio", lambda h, count: h % count),
    _channels("q.k stops at a power of two of channels", lambda size: 1 << size.bit_length() - 1),
    _channels("q.k stops at a multiple of 16 channels", lambda size: max(8, size // 16 * 16)),
    _channels("q.k stops at 128 channels", lambda size: 128),
    _heads("every head reads KV head 0", lambda h, count: h * 0),
    _scaled("kv-scale-ignored", "k_scale and v_scale are not applied", lambda k, v: (1 / k, 1 / v)),
    _scaled("kv-scale-ignored", "k_scale is not applied", lambda k, v: (1 / k, 1)),
    _scaled("kv-scale-ignored", "v_scale is not applied", lambda k, v: (1, 1 / v)),
    _scaled("kv-scales-swapped", "k_scale and v_scale are swapped", lambda k, v: (v / k, k / v)),
    _scaled("kv-scales-swapped", "k_scale is used for V too", lambda k, v: (1, k / v)),
    _scaled("kv-scales-swapped", "v_scale is used for K too", lambda k, v: (v / k, 1)),
    _scaled("kv-scale-inverted", "the cache is divided by its scales", lambda k, v: (k**-2, v**-2)),
    _scaled("fp8-format", "e4m3fnuz codes are read as e4m3fn", lambda k, v: (2, 2)),
    _scaled("fp8-format", "e4m3fn codes are read as e4m3fnuz", lambda k, v: (0.5, 0.5)),
    _option("scale-ignored", "the softmax scale is not applied", scale=1.0),
    _softmax_scale(
        "q-scale-ignored",
        "q_scale is not applied",
        lambda s: s.case.softmax_scale / s.inputs.q_scale,
    ),
    _channels("q.k stops at 512 channels, before the rotary ones", lambda size: 512),
    _softmax_scale(
        "scale-ignored", "the scale is always head_size^-0.5", lambda s: s.case.head_size**-0.5
    ),
    _softmax_scale(
        "scale-wrong", "exp2 is used without log2(e)", lambda s: s.case.softmax_scale * math.log(2)
    ),
)


def fitted(steps: list[Step]) -> Iterator[Mistake]:
    """A wrong factor on the output or on the scores, measured where there is most to measure."""
    step = max(steps, key=lambda step: step.output.numel() * min(step.case.max_seq_len, 8))
    output, truth = step.output.nan_to_num(0, 0, 0), step.expected.output
    gain = float((output * truth).sum() / truth.square().sum())
    if gain > 0 and abs(gain - 1) > step.roundoff.output:  # less than that is a way of rounding
        yield _output(
            "output-factor",
            f"the output is {gain:.4g} times what it should be",
            lambda step, s: _expect(step, s._replace(value=s.value * gain)),
        )
    factor = 1.0
    for _ in range(5):  # Gauss-Newton
        scale = step.case.softmax_scale * factor
        now = bounds.concatenate(
            [_expect(step, s, scale=scale) for s in step.stored if len(s.query)]
        )
        change = ((output - now.output) * now.slope).sum() / now.slope.square().sum()
        factor *= float(change.nan_to_num(0).clamp(-1, 1).exp())
    says = f"the scores are {factor:.4g} times what they should be"
    yield _softmax_scale("scale-wrong", says, lambda step: step.case.softmax_scale * factor)


def _lse(cause: str, says: str, undo: Callable[[Step, Tensor], Tensor]) -> Mistake:
    def reproduces(step: Step) -> bool:
        assert step.lse is not None
        truth = step.expected.lse, step.expected.lse_limit
        return not judge_lse(step.case, undo(step, step.lse), *truth).failures

    return Mistake(cause, says, reproduces)


def _with_sink(step: Step, lse: Tensor) -> Tensor:
    sinks = step.inputs.options.sinks
    return lse if sinks is None else torch.logaddexp(lse, sinks.double())


LSE_MISTAKES = (
    _lse("lse-base-2", "the LSE is in base 2, not natural", lambda _, x: x * math.log(2)),
    _lse("lse-without-sink", "the LSE leaves out the sink", _with_sink),
    _lse(
        "lse-layout", "the LSE is laid out [heads, tokens]", lambda _, x: x.reshape(x.shape[::-1]).T
    ),
    _lse(
        "empty-row",
        "a row with no keys has LSE +inf, not -inf",
        lambda _, x: x.where(x != math.inf, -math.inf),
    ),
)
