"""The cache write, alone or fused with RoPE.

The write of every step of attention is checked too. These cases add what attention could not be
judged on: values that saturate, and slot -1 for a live token.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.precision import Precision
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure
from kvgate.core.vocabulary import ROPE_STYLES
from kvgate.properties.checks.explain import Claim
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.expected import Expected
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.operation import Mistake, Region
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.checks.written import Writes
from kvgate.properties.ops.attention.inputs.generated import cos_sin_table
from kvgate.properties.ops.attention.paged import CacheOperation, is_paged, why_no_cache
from kvgate.properties.ops.attention.strategies.templates import FP8_SCALES, template
from kvgate.properties.property import Property
from kvgate.properties.search.drawing import Template
from kvgate.properties.spec.backend import defines
from kvgate.reference import rope

from .case import WriteCase, can_rotate

_POSITIONS = 389  # rows of cos_sin


def _writes_exactly(tested: BackendUnderTest, case: WriteCase) -> Judgement:
    """Judge a step's write, which a backend may do in `forward`."""
    step = Step(tested, case).run(attend=False)
    step.written.failures = step.failures
    return step.written


class CacheWrite(CacheOperation[WriteCase, Batch]):
    name, method, is_a_feature, follows_the_write = "write", "update_cache", False, False
    changes = ("key_cache", "value_cache", "k_scale", "v_scale")
    needed = ("key", "value", "key_cache", "value_cache", "slot_mapping")
    properties = (
        Property(
            name,
            130,
            ("randn", "rounding_edges"),
            check=_writes_exactly,
            why_not=why_no_cache,
            suits=is_paged,
            vary=lambda choices, case, c: case.but(cached=False),
            cheap_tokens=True,
            large=True,
        ),
    )

    def regions(self, batch: Batch) -> list[Region]:
        return [Writes(batch)]

    def why_not(self, backend: Any) -> str | None:
        if defines(backend, self.method) or backend.capabilities.forward_writes_cache:
            return None
        return "the target has no cache write of its own"


@dataclass(kw_only=True, eq=False)
class RopeBatch(Batch):
    positions: Tensor  # int64 [tokens]: the row of cos_sin by which each token turns
    cos_sin: Tensor  # [positions, rotary size]: the cosines, and then the sines
    rope_style: str = "neox"  # "neox" pairs channels that are half apart, and "gptj" adjacent ones.


def _with_rotation(choices: Choices, case: WriteCase, c: Any) -> WriteCase:
    partial = [n for n in (case.head_size // 4 * 2, case.head_size // 8 * 2, 2) if n]
    return case.but(
        rope_style=choices.pick(ROPE_STYLES),
        rotary_size=choices.pick([None, None, *partial] if case.head_size % 2 == 0 else partial),
        seqs=[(min(queries, 5), keys) for queries, keys in case.seqs],
    )


def _with_whole_pairs(choices: Choices, case: WriteCase, c: Any) -> WriteCase:
    is_odd = (case.rotary_size or case.head_size) % 2
    return case.but(rotary_size=max(2, case.head_size - 1)) if is_odd else case


class RopeWrite(CacheOperation[WriteCase, RopeBatch]):
    """The rotation is judged on its own, and the write against the key that the kernel rotated."""

    name, method, follows_the_write = "rope_write", "rope_and_update_cache", False
    batch_type, changes = RopeBatch, ("query", "key", *CacheWrite.changes)
    needed = ("query", "positions", "cos_sin", *CacheWrite.needed)
    properties = (
        Property(
            name,
            24,
            ("randn",),
            why_not=why_no_cache,
            suits=can_rotate,
            vary=_with_rotation,
            fit=_with_whole_pairs,
            cheap_tokens=True,
        ),
    )

    def own_fields(self, step: Step, case: WriteCase) -> dict[str, Any]:
        stream = Stream(case.seed, "rope")
        cos_sin = cos_sin_table(stream, _POSITIONS, case.rotary_size or case.head_size)
        return {
            "cos_sin": cos_sin.to(getattr(torch, case.dtype)),
            "positions": torch.from_numpy(stream.integers(_POSITIONS, case.tokens + case.padding)),
            "rope_style": case.rope_style,
        }

    def regions(self, batch: RopeBatch) -> list[Region]:
        return [Writes(batch, rotates=True)]

    def expected(self, batch: RopeBatch, precision: Precision) -> Iterator[Expected]:
        return _rotated(batch, batch.cos_sin, batch.rope_style)

    def mistakes(self, batch: RopeBatch, precision: Precision) -> Iterator[Mistake]:
        (cos, sin), style = batch.cos_sin.chunk(2, 1), batch.rope_style
        other = "gptj" if style == "neox" else "neox"
        identity, backward = torch.cat([cos * 0 + 1, sin * 0], 1), torch.cat([cos, -sin], 1)
        yield Mistake("not-rotated", "nothing is rotated", _rotated(batch, identity, style))
        says = f"the channels are paired as for {other}"
        yield Mistake("rope-style", says, _rotated(batch, batch.cos_sin, other))
        says = "the rotation goes the other way"
        yield Mistake("rope-direction", says, _rotated(batch, backward, style))

    def claims(self, case: WriteCase, failure: Failure, needs: Collection[str]) -> Iterator[Claim]:
        if failure.code == "wrong-write":
            yield Claim("rope_write", "the cache must hold the key as it is after the rotation")

    def edges(self, capabilities: Any) -> Iterator[Template]:
        quantised = [name for name in capabilities.values("kv_dtype") if name != "auto"]
        formats: list[Template] = [{}, *({"kv_dtype": x, **FP8_SCALES} for x in quantised[:1])]
        for style, rotary, format in itertools.product(ROPE_STYLES, (None, 24), formats):
            layer: Template = {"rope_style": style, "rotary_size": rotary, **format}
            layer |= {"head_size": 64, "kv_heads": 2, "gqa_ratio": 3, "padding": 1}
            yield template(self.name, "randn", [(3, 17), (2, 2)], "skipped_slots", **layer)
        yield template(self.name, "randn", [(2, 5)], kv_heads=9, gqa_ratio=8, head_size=256)
        for hazard in ("huge_pool", "far_strides"):
            yield template(self.name, "randn", [(2, 20)], hazard)


def _rotated(b: RopeBatch, cos_sin: Tensor, style: str) -> Iterator[Expected]:
    """Yield the rotated query and key. Both products and their sum may be rounded."""
    size, tokens = cos_sin.shape[1], b.num_actual_tokens or len(b.query)
    for name in ("query", "key"):
        x, info = getattr(b, name), torch.finfo(b.query.dtype)
        wanted = rope.rotate(x, b.positions[: len(x)], cos_sin, style)
        cos, sin = cos_sin[b.positions[: len(x)], None].double().abs().chunk(2, -1)
        (first, second), terms = rope.pairs(size, style), torch.zeros_like(wanted)
        u, v = x[..., first].double().abs(), x[..., second].double().abs()
        terms[..., first], terms[..., second] = u * cos + v * sin, v * cos + u * sin
        limit = 0.505 * info.eps * (terms + wanted.abs()) + 2 * info.tiny * info.eps
        limit[..., size:], limit[tokens:] = 0, torch.inf  # A padding row may turn or stay.
        yield Expected(name, wanted, limit, code="wrong-rotation")
