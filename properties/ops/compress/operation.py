"""The compressor makes one entry from each group of tokens, whose states are in a paged cache."""

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure, Row, contrasted
from kvgate.properties.checks.property import Property
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import ZEROS, Judgement
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.judge.bounds import FP32, ROUNDOFF, excess
from kvgate.properties.ops.attention.rules import can_compress
from kvgate.properties.ops.cache_write.operation import cos_sin_table
from kvgate.reference import compress

_EPS = (1e-6, 0.25)  # the second is large enough to show if it is left out
_ROTARY = 64  # channels, or half of a smaller entry


def compresses(tested: BackendUnderTest, case: Case) -> Judgement:
    step, ratio = Step(tested, case).run(attend=False), case.compress_ratio
    batch, size = step.placed.batch, case.head_size // (2 if case.compress_overlap else 1)
    stream, rotary = Stream(case.seed, "compress"), min(_ROTARY, size // 4 * 2)
    weight = 1 + torch.from_numpy(stream.normal(size)) / 4
    cos_sin = cos_sin_table(stream, case.max_seq_len, rotary)
    batch.norm_weight = step.placed.add("norm_weight", weight, 7.0)
    batch.cos_sin, batch.rope_style = step.placed.add("cos_sin", cos_sin, 7.0), "gptj"
    batch.compress_ratio, batch.compress_overlap = ratio, case.compress_overlap
    batch.norm_eps = eps = _EPS[case.seed % 2]
    got = step.result_of("compress", (torch.float32, getattr(torch, case.dtype)), size)

    worst, zeros_fail = 0.0, torch.zeros(case.tokens, dtype=torch.bool)
    ends_a_group = torch.zeros_like(zeros_fail)
    for seq, sequence in enumerate(step.stored.sequences):
        all_values, all_scores = sequence.key[:, 0], sequence.value[:, 0]
        for group in range(case.context(seq) // ratio, len(sequence.key) // ratio):
            row = Row(seq, (group + 1) * ratio - 1 - sequence.first_query, 0)
            where = group, ratio, case.compress_overlap
            wanted = compress.entry(all_values, all_scores, *where, weight, eps, cos_sin)
            values, scores = (compress.pooled_tokens(x, *where) for x in (all_values, all_scores))
            limit = _limit(step, wanted, values, scores, weight, eps, rotary)
            token = step.problem.token(row)
            own, ends_a_group[token] = got[token], True
            zeros_fail[token] = (wanted.abs() > limit).any()
            ratios = excess(own.double(), wanted, limit)
            worst = max(worst, float(ratios.max()))
            if worst > 1:
                at = int(ratios.argmax())
                numbers = f"{contrasted(own[at], wanted[at], 6)} ± {float(limit[at]):.2g}"
                right = (ratios[: size - rotary] <= 1).all()
                hint = ": only the rotated channels are wrong" if right else ""
                message = f"sequence {seq}, entry {group}, channel {at} is {numbers}{hint}"
                return Judgement([*step.failures, Failure("wrong-entry", message)])
    result = step.evidence(ZEROS, zeros_fail, ~ends_a_group)
    result.measure("compress", worst)
    return result


def _limit(
    step: Step,
    wanted: Tensor,
    values: Tensor,
    scores: Tensor,
    weight: Tensor,
    eps: float,
    rotary: int,
) -> Tensor:
    """The arithmetic is fp32. An entry may be rounded to the dtype, and then as is declared."""
    pooled = compress.pool(values, scores)
    relative = (len(values) / 32 + 8 + 2 * scores.abs().amax(0)) * FP32
    error = 2 * relative * compress.pool(values.abs(), scores)
    rms = (pooled.square().mean() + eps).sqrt()
    drift = error.square().mean().sqrt() / rms + (len(pooled) / 32 + 8) * FP32
    u = ROUNDOFF[step.case.dtype]
    limit = (error + (drift + u) * pooled.abs()) * weight.abs() / rms
    limit[-rotary:] = limit[-rotary:].view(-1, 2).sum(1).repeat_interleave(2)
    if stored := step.capabilities.precision.entries:
        u += ROUNDOFF[stored] + ROUNDOFF["bfloat16"]
        limit += ROUNDOFF[stored] * 2**-13 * wanted.abs().max()  # subnormal codes under one scale
    return limit + u * wanted.abs() + 2**-24


def _with_groups(choices: Choices, case: Case) -> Case:
    """Each sequence with keys grows until one of its new tokens ends a group."""
    ratio, overlap = choices.pick(((4, True), (128, False), (4, False), (4, True), (3, True)))

    def grown(queries: int, keys: int) -> int:
        return keys + -keys % ratio + choices.integer(0, min(queries, ratio) - 1)

    seqs = [(q, grown(q, n) if q and n else n) for q, n in case.seqs]
    return case.but(compress_ratio=ratio, compress_overlap=overlap, seqs=seqs)


PROPERTIES = (
    Property(
        "compress", compresses, 40, ("randn", "mean_v"), "nan", can_compress, adjust=_with_groups
    ),
)
