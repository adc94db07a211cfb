"""Merge attention states by their LSE: either two states, or the states of all ranks.

One of a sequence's two states is over its context, and the other is over its new tokens. So a
prefill has one empty state, and a row without keys has two. A rank's state is empty until a key
reaches that rank.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.precision import Precision
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure
from kvgate.properties import operations
from kvgate.properties.checks.call import ResultForm
from kvgate.properties.checks.explain import Claim
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.expected import Expected
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.ops.attention.checks.step import Step, results_like
from kvgate.properties.ops.attention.judge.bounds import Roundoff
from kvgate.properties.ops.attention.paged import PagedOperation
from kvgate.properties.ops.attention.strategies.templates import template
from kvgate.properties.property import Property
from kvgate.properties.search.drawing import Template
from kvgate.reference.merge import merge_ranks

from .case import MergeCase

# The centre and the spread of the LSEs, for each kind of inputs.
_LSES = {"randn": (5, 2), "peaked": (5, 30), "high_scores": (300, 3), "low_scores": (-300, 3)}
_LSE_ERROR = 2.0**-21  # the relative error of a few fp32 operations

State = tuple[Tensor, Tensor]  # an output and its LSE, with the padding rows


@dataclass(eq=False)
class TwoStates:
    output_a: Tensor
    lse_a: Tensor
    output_b: Tensor
    lse_b: Tensor


@dataclass(eq=False)
class RankStates:
    outputs: Tensor
    lses: Tensor
    base_2: bool = False


def _with_empty_sides(choices: Choices, case: MergeCase, c: Any) -> MergeCase:
    has_nan = choices.sometimes(2) and not c.waives("nan_empty_side")
    return case.but(hazards=["nan_empty_side"]) if has_nan else case


def _with_short_sequences(choices: Choices, case: MergeCase, c: Any) -> MergeCase:
    """Shorten some sequences, so that some ranks have no keys."""
    seqs = [(q, min(n, q + 1) if case.paged and choices.sometimes(2) else n) for q, n in case.seqs]
    return _with_empty_sides(choices, case.but(seqs=seqs), c)


def _with_ranks(choices: Choices, case: MergeCase, c: Any) -> MergeCase:
    ranks = case.cp_ranks if case.cp_ranks > 1 else choices.pick((2, 4, 8, 3))
    return case.but(merged_ranks=ranks, base_2=choices.sometimes(2))


class _Merge(PagedOperation[MergeCase, Any]):
    def claims(self, case: MergeCase, failure: Failure, needs: Collection[str]) -> Iterator[Claim]:
        if "empty rows" in needs or not case.keys:
            with_keys = case.but(seqs=[(queries, keys or queries) for queries, keys in case.seqs])
            yield Claim(
                "empty-row", "a row with no keys must give output 0 and LSE -inf", with_keys
            )
        if "base_2" in needs:
            words = "it happens only when the LSEs are in base 2"
            yield Claim("lse-base-2", words, case.but(base_2=False))


class MergeStates(_Merge):
    name, batch_type = "merge_states", TwoStates
    parameters = ("output_a", "lse_a", "output_b", "lse_b")
    axes = {
        **dict.fromkeys(("output_a", "output_b"), ("tokens", "heads", "head_size")),
        **dict.fromkeys(("lse_a", "lse_b"), ("tokens", "heads")),
    }
    properties = (Property(name, 24, tuple(_LSES), vary=_with_empty_sides),)

    def build(self, case: MergeCase) -> TwoStates:
        (a, lse_a), (b, lse_b) = (_as_given(case, _drawn_state(case, side)) for side in (0, 1))
        return TwoStates(_with_gaps(case, a, 16), lse_a, _with_gaps(case, b, 32), lse_b)

    def results(self, batch: TwoStates, capabilities: Any) -> dict[str, ResultForm]:
        return results_like(batch.output_a, len(batch.output_a), capabilities)

    def expected(self, batch: TwoStates, precision: Precision) -> Iterator[Expected]:
        outputs = torch.stack([batch.output_a, batch.output_b])
        return _merged(outputs, torch.stack([batch.lse_a, batch.lse_b]), precision)

    def edges(self, capabilities: Any) -> Iterator[Template]:
        for inputs in ("randn", "high_scores", "low_scores"):
            yield template(self.name, inputs, [(2, 9), (2, 2), (2, 2), (1, 0)], gqa_ratio=3)
        yield template(self.name, "randn", [(1, 1), (1, 1), (1, 0)], "nan_empty_side")


class MergeRanks(_Merge):
    name, batch_type, parameters = "merge_ranks", RankStates, ("outputs", "lses", "base_2")
    axes = {
        "outputs": ("ranks", "tokens", "heads", "head_size"),
        "lses": ("ranks", "tokens", "heads"),
    }
    properties = (Property(name, 32, tuple(_LSES), vary=_with_short_sequences, fit=_with_ranks),)

    def build(self, case: MergeCase) -> RankStates:
        return _stacked(case, [_drawn_state(case, rank) for rank in range(case.merged_ranks)])

    def check(self, tested: BackendUnderTest, case: MergeCase) -> Judgement:
        """If the backend can attend as one rank, run it as each rank and merge those results."""
        attends = "lse" in tested.capabilities.features and isinstance(case, MergeCase)
        if not attends or case.cp_ranks == 1 or operations.why_not(tested.backend, "accuracy"):
            return super().check(tested, case)
        ranks = [case.but(cp_rank=rank, fp8_output=False) for rank in range(case.cp_ranks)]
        if any(map(tested.refusal, ranks)) or tested.is_recorded:
            return super().check(tested, case)
        result, states = Judgement(), []
        for rank in ranks:
            step = Step(tested, rank).run()
            result.include(step.judge().saying(f"on rank {rank.cp_rank}"))
            if result.failures:
                return result
            assert step.lse is not None
            states.append((_padded(step.output, case.padding), _padded(step.lse, case.padding)))
        result.include(self.judge(self.placed(tested, case, _stacked(case, states))))
        return result

    def results(self, batch: RankStates, capabilities: Any) -> dict[str, ResultForm]:
        return results_like(batch.outputs[0], batch.outputs.shape[1], capabilities)

    def expected(self, batch: RankStates, precision: Precision) -> Iterator[Expected]:
        return _merged(batch.outputs, batch.lses, precision, batch.base_2, may_be_large=True)

    def edges(self, capabilities: Any) -> Iterator[Template]:
        """The last rank gets its first key in the middle of a prefill, or not at all."""
        short = [(1, 1), (3, 3), (1, 40)]
        for count, base_2 in itertools.product((2, 4, 8, 3), (False, True)):
            merged: Template = {"merged_ranks": count, "base_2": base_2, "gqa_ratio": 3}
            for inputs in ("randn", "high_scores"):
                yield template(self.name, inputs, [*short, (1, 0)], **merged)
            for hazard in ("nan_empty_side", "infinite_empty_lse"):
                yield template(self.name, "low_scores", short, hazard, **merged)
            yield template(self.name, "peaked", short, cp_ranks=count, **merged)


def _empty_rows(case: MergeCase, side: int) -> Tensor:
    """Return which rows of one state have no keys."""
    empty: list[bool] = []
    for seq, (queries, keys) in enumerate(case.seqs):
        if case.property == "merge_ranks":
            first = side * case.cp_interleave
            empty += [position < first for position in range(keys - queries, keys)]
        else:
            own = case.context(seq) if (side + seq + case.context_first) % 2 else keys
            empty += [own == 0] * queries
    return torch.tensor(empty + [False] * case.padding)


def _drawn_state(case: MergeCase, side: int) -> State:
    shape = case.tokens + case.padding, case.heads, case.value_channels
    centre, spread = _LSES.get(case.inputs, _LSES["randn"])
    output = torch.from_numpy(Stream(case.seed, "state", side).normal(*shape))
    lse = centre + spread * torch.from_numpy(Stream(case.seed, "lse", side).normal(*shape[:2]))
    lse[_empty_rows(case, side)] = -torch.inf
    return output, lse


def _as_given(case: MergeCase, state: State) -> State:
    """Return a state with poison in its empty rows, and with LSEs in the case's convention."""
    output, lse = state
    empty, poison = lse == -torch.inf, torch.nan if "nan_empty_side" in case.hazards else 1024
    output = output.masked_fill(empty[..., None], poison).to(getattr(torch, case.dtype))
    lse = lse.masked_fill(empty & ("infinite_empty_lse" in case.hazards), torch.inf)
    return output, (lse / math.log(2) if case.base_2 else lse).float()


def _stacked(case: MergeCase, states: list[State]) -> RankStates:
    outputs, lses = map(torch.stack, zip(*(_as_given(case, x) for x in states), strict=True))
    return RankStates(_with_gaps(case, outputs, 16), lses, case.base_2)


def _padded(x: Tensor, rows: int) -> Tensor:
    return torch.cat([x, x.new_zeros(rows, *x.shape[1:])])


def _with_gaps(case: MergeCase, x: Tensor, gap: int) -> Tensor:
    if "strided_output" not in case.hazards:
        return x
    return torch.nn.functional.pad(x, (0, gap))[..., :-gap]


def _merged(
    outputs: Tensor,
    lses: Tensor,
    precision: Precision,
    base_2: bool = False,
    may_be_large: bool = False,
) -> Iterator[Expected]:
    """Yield the merged output and LSE, with limits for rounding each weight, product and sum."""
    unit, count = math.log(2) if base_2 else 1.0, len(outputs)
    natural, r = lses.double() * unit, Roundoff.in_dtype(outputs.dtype, precision)
    (wanted, lse), mass = merge_ranks(outputs, natural), merge_ranks(outputs.abs(), natural)[0]
    drift = _LSE_ERROR * (2 + count + lse.abs().nan_to_num(0, 0, 0))
    limit = (count * r.output + drift[..., None]) * mass + r.output * wanted.abs()
    limit += 2 * count * r.underflow * (mass > 0)
    if may_be_large:  # A kernel's own output can be so large that its weight's underflow shows.
        limit += r.underflow * outputs.double().abs().where(natural.isfinite()[..., None], 0).sum(0)
    yield Expected("output", wanted, limit, code="wrong-merge")
    yield Expected("lse", lse / unit, drift / unit, code="wrong-merge")
