"""The operations on a cache that attend to nothing: a write, with RoPE or not, and a page copy.

Every step is held to exact writes. These cases add what attention has no meaning for: saturation,
and slot -1 on a live token.
"""

import numpy as np
import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure, contrasted
from kvgate.core.vocabulary import ROPE_STYLES
from kvgate.properties.checks.property import Property, has_cache
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement, evidence
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.checks.written import UNTOUCHED
from kvgate.properties.ops.attention.judge.bounds import excess, index_of_largest
from kvgate.properties.ops.attention.memory.placement import slots_in
from kvgate.reference import rope
from kvgate.reference.cache import bits

_POSITIONS = 389  # rows of cos_sin


def writes_exactly(tested: BackendUnderTest, case: Case) -> Judgement:
    step = Step(tested, case).run(attend=False)
    result = Judgement(step.failures)
    result.include(step.writes.evidence())
    return result


def cos_sin_table(stream: Stream, positions: int, size: int) -> Tensor:
    """In fp32. A rational point of the unit circle is the same on every machine, unlike a sine."""
    t = 4 * stream.uniform(positions, size // 2) - 2
    return torch.from_numpy(np.concatenate([1 - t * t, 2 * t], 1) / np.tile(1 + t * t, 2)).float()


def rotates_and_writes(tested: BackendUnderTest, case: Case) -> Judgement:
    """The rotation is judged on its own, and the write against the key that the kernel rotated."""
    step, result = Step(tested, case), Judgement()
    placed, batch, dtype = step.placed, step.placed.batch, getattr(torch, case.dtype)
    stream, rows = Stream(case.seed, "rope"), slice(case.tokens)
    cos_sin = cos_sin_table(stream, _POSITIONS, case.rotary_size or case.head_size).to(dtype)
    positions = torch.from_numpy(stream.integers(_POSITIONS, case.tokens + case.padding))
    batch.cos_sin = placed.add("cos_sin", cos_sin, 7.0)
    batch.positions, batch.rope_style = placed.add("positions", positions, 0), case.rope_style
    before = {name: placed.tensors[name].clone() for name in ("query", "key")}
    # A key may be quantised straight from fp32, without the rounding to its own dtype.
    step.writes.slack = torch.finfo(dtype).eps / 2 if case.quantized else 0.0

    def collect(_: object) -> None:
        for name, original in before.items():
            got = placed.tensors[name].clone()
            placed.tensors[name].copy_(original)
            result.include(
                _judge_rotation(case, name, got[rows], original[rows], positions[rows], cos_sin)
            )
        placed.new["key"] = got

    method = tested.backend.rope_and_update_cache
    step.watch("rope_and_update_cache", lambda: method(batch), writes=True, collect=collect)
    result.failures = result.failures[:1] + step.failures
    result.include(step.writes.evidence())
    return result


def _judge_rotation(
    case: Case, name: str, got: Tensor, x: Tensor, at: Tensor, cos_sin: Tensor
) -> Judgement:
    """Each of the two products, and their sum, may be rounded to the dtype."""
    style, size, info = case.rope_style, cos_sin.shape[1], torch.finfo(x.dtype)
    wanted = rope.rotate(x, at, cos_sin, style)
    cos, sin = cos_sin[at, None].double().abs().chunk(2, -1)
    (first, second), terms = rope.pairs(size, style), torch.zeros_like(wanted)
    a, b = x[..., first].double().abs(), x[..., second].double().abs()
    terms[..., first], terms[..., second] = a * cos + b * sin, b * cos + a * sin
    limit = 0.505 * info.eps * (terms + wanted.abs()) + 2 * info.tiny * info.eps
    limit[..., size:] = 0
    ratio = excess(got.double(), wanted, limit)
    unrotated = excess(x.double(), wanted, limit).flatten(1).amax(1)
    queries = [count for count, _ in case.seqs]
    result = evidence(f"an unrotated {name}", unrotated > 1, unrotated == 0, queries)
    result.measure("rope", float(ratio.max()))
    if ratio.max() > 1:
        index = index_of_largest(ratio)
        values = contrasted(got[index], wanted[index])
        other = "gptj" if style == "neox" else "neox"
        mistakes = {
            "it was not rotated": x.double(),
            f"its channels were paired as for {other}": rope.rotate(x, at, cos_sin, other),
            "it was rotated the other way": rope.rotate(
                x, at, torch.cat([cos_sin[:, : size // 2], -cos_sin[:, size // 2 :]], 1), style
            ),
        }
        hints = [f": {how}" for how, y in mistakes.items() if (got - y).norm() < 0.02 * y.norm()]
        message = f"{name}{list(index)}, at position {int(at[index[0]])}, is {values}"
        result.failures.append(Failure("wrong-rotation", message + "".join(hints[:1])))
    return result


def copies_pages(tested: BackendUnderTest, case: Case) -> Judgement:
    """Among any pages that are present: full, partly filled, or poisoned."""
    step = Step(tested, case)
    pages = step.placed.placement.present
    order = pages[Stream(case.seed, "copies").permutation(len(pages))]
    count = max(1, len(pages) // 2 - 1)
    sources = order[count:][Stream(case.seed, "sources").integers(len(pages) - count, count)]
    # Otherwise pages of poison would all look alike.
    stream, slots = Stream(case.seed, "contents"), slots_in(order[:count], case.page_size)
    for part, channels in step.placed.channels.items():
        rows = torch.from_numpy(stream.normal(len(slots), case.kv_heads, channels))
        step.placed.store(part, slots, rows)
    return copy(step, np.stack([sources, order[:count]], 1))


def copy(step: Step, pairs: np.ndarray) -> Judgement:
    """Have the backend copy pages, and judge that bit for bit. The right copy is left in place."""
    placed, size = step.placed, step.case.page_size
    given = placed.add("pairs", torch.from_numpy(pairs), placed.placement.spare_page)
    source, target = (torch.from_numpy(slots_in(x, size)) for x in pairs.T)
    old = {part: (c.stored(target), c.scales(target)) for part, c in placed.caches.items()}
    new = {part: (c.stored(source), c.scales(source)) for part, c in placed.caches.items()}

    def collect(_: object) -> None:
        for part, cache in placed.caches.items():
            wrong = {f"{part}_cache": bits(cache.stored(target)) != bits(new[part][0])}
            if cache.token_scales is not None:
                got, wanted = (torch.as_tensor(x) for x in (cache.scales(target), new[part][1]))
                wrong[f"the {part}s' scales"] = bits(got) != bits(wanted)
            for name, differs in wrong.items():
                for slot, head, _channel in differs.nonzero()[:1].tolist():
                    (first, second), offset = pairs[slot // size], slot % size
                    where = f"offset {offset}, head {head} of {name}"
                    message = f"page {second:,} differs from its source, page {first:,}, at {where}"
                    step.failures.append(Failure("wrong-copy", message))
            cache.store(target, *old[part])

    method = step.tested.backend.copy_pages
    step.watch("copy_pages", lambda: method(placed.batch, given), collect=collect)
    for part, cache in placed.caches.items():
        cache.store(target, *new[part])
    changed = torch.stack([(bits(old[x][0]) != bits(new[x][0])).flatten(1).any(1) for x in old])
    result = evidence(UNTOUCHED, changed.any(0), ~changed.any(0), [size] * len(pairs))
    result.failures = list(step.failures)
    return result


def _can_rotate(layer: Case) -> bool:
    unsuited = {"mla", "fp8_query", "kv_sharing", "packed_rows"}
    return layer.attn_type == "decoder" and not layer.features & unsuited


def _with_rotation(choices: Choices, case: Case) -> Case:
    partial = [n for n in (case.head_size // 4 * 2, case.head_size // 8 * 2, 2) if n]
    return case.but(
        rope_style=choices.pick(ROPE_STYLES),
        rotary_size=choices.pick([None, None, *partial] if case.head_size % 2 == 0 else partial),
        seqs=[(min(queries, 5), keys) for queries, keys in case.seqs],
    )


def _writing(choices: Choices, case: Case) -> Case:
    return case.but(cached=False)


PROPERTIES = (
    Property(
        "write", writes_exactly, 130, ("randn", "rounding_edges"), suits=has_cache, adjust=_writing
    ),
    Property(
        "rope_write", rotates_and_writes, 24, ("randn",), suits=_can_rotate, adjust=_with_rotation
    ),
    Property("page_copy", copies_pages, 20, ("randn",), suits=has_cache, adjust=_writing),
)
