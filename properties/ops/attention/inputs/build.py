"""Build the problem of a case, with its numbers as they are before any cache rounds them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.properties.formats.codec import power_of_two
from kvgate.reference.attention import Options
from kvgate.reference.layouts import Part

from ..case import Case
from ..features import AXES
from ..problem import Data, Problem, Sequence
from . import captured, generated
from .generated import Numbers, storable

# A head's scale is the case's scale times one of these. Powers of two keep the probes exact, and a
# factor below 1 would saturate them.
_HEAD_FACTORS = {"key": (2, 1, 8, 4), "value": (1, 4, 2, 8)}
_LONGEST_UNBIASED_SUM = 2048  # Over more keys, the sums of tensor cores lean toward zero.


def build(case: Case) -> Problem:
    if case.excerpt:
        return _captured(case)
    numbers = [generated.numbers(case, seq) for seq in range(len(case.seqs))]
    for seq, each in enumerate(numbers if "shared_prefix" in case.hazards else ()):
        shared = case.shareable_pages(seq) * case.page_size * case.cp_ranks
        each.key[:shared] = numbers[0].key[:shared]
        each.value[:shared] = numbers[0].value[:shared]
    return assemble(case, numbers)


def assemble(case: Case, numbers: list[Numbers]) -> Problem:
    """Return the problem that these queries, keys and values pose under a case's settings."""
    sequences = [Sequence.whole(*each, options_of(case, seq)) for seq, each in enumerate(numbers)]
    exact = all(feature.counts_exactly for feature in case.used_features)
    all_of_k = (
        case.latent and case.value_size is None
    )  # V then holds the channels that steer scores.
    census = case.inputs in vocabulary.CENSUS_INPUTS and exact and not all_of_k
    q_scale = output_scale = None
    if case.fp8_query:  # The extreme scores must stay powers of two.
        factor = 1.0 if case.inputs.endswith("_scores") else 0.75
        q_scale = factor * _fp8_scale([each.query for each in numbers])
    if case.fp8_output:
        factor = 0.09375 if case.saturating_output else 0.75
        output_scale = factor * _fp8_scale([each.value for each in numbers])
    return Problem(
        sequences,
        case.dtype,
        _data(case),
        key_unit=storable(1, case.value_scale) if census else None,
        cross=case.attn_type == "encoder_decoder",
        kv_dtype=case.kv_dtype,
        row_format=case.row_format,
        cache_scales=_cache_scales(case),
        q_scale=q_scale,
        output_scale=output_scale,
    )


def options_of(case: Case, seq: int) -> Options:
    values: dict[str, Any] = {"causal": case.causal}
    for feature in case.used_features:
        values |= feature.option_values(case, seq)
    values |= {name: torch.from_numpy(x) for name, x in values.items() if isinstance(x, np.ndarray)}
    return Options(case.softmax_scale, **values)


def _data(case: Case) -> Data:
    if case.inputs not in vocabulary.DENSE_INPUTS:
        return "probe"
    if "shared_prefix" in case.hazards and case.inputs == "mean_v":
        return "given"  # The prefix has another sequence's mean, so two splits may nearly cancel.
    plain = not case.features and case.max_seq_len <= _LONGEST_UNBIASED_SUM
    return "offset" if case.inputs == "mean_v" and plain else "random"


def _cache_scales(case: Case) -> dict[Part, Tensor]:
    def of(part: Part, scale: float) -> Tensor:
        factors = _HEAD_FACTORS[part] if case.scaling == "head" else (1,)
        by_head = [factors[head % len(factors)] for head in range(case.kv_heads)]
        return torch.tensor(scale) * torch.tensor(by_head)[:, None]

    if not case.quantized:
        return {}
    return {"key": of("key", case.k_scale), "value": of("value", case.value_scale)}


def _fp8_scale(tensors: list[Tensor]) -> float:
    """Return the scale that gives the tensors' largest number a code from 128 to 256."""
    return power_of_two(max(float(x.abs().max()) if x.numel() else 0 for x in tensors)) / 128


def _captured(case: Case) -> Problem:
    """Return an excerpt's problem, with the captured tensors of the features that are still on."""
    recorded = captured.excerpt_of(case)
    problem = assemble(case, [Numbers(s.query, s.key, s.value) for s in recorded.sequences])

    def with_recorded(own: Sequence, theirs: Sequence) -> Sequence:
        named = (each for feature in case.used_features for each in feature.options.items())
        values = {name: getattr(theirs.options, name) for name, field in named if field in AXES}
        return own.with_options(**{name: x for name, x in values.items() if x is not None})

    if case.scaling == "head" and recorded.cache_scales:
        problem = replace(problem, cache_scales=recorded.cache_scales)
    return replace(
        problem,
        sequences=[*map(with_recorded, problem.sequences, recorded.sequences)],
        data="given",
        q_scale=recorded.q_scale or problem.q_scale if case.fp8_query else None,
        output_scale=recorded.output_scale or problem.output_scale if case.fp8_output else None,
    )
