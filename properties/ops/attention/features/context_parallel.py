"""Context parallelism: one rank attends with every query, over its own share of the keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.choices import Choices
from kvgate.core.ladder import smaller_values
from kvgate.properties.spec.shrinking import Simplest, Trait, with_defaults

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


def _own_keys(sequence: Sequence) -> Sequence:
    o = sequence.options
    own = sequence.key_pos // o.cp_interleave % o.cp_ranks == o.cp_rank
    return sequence.with_keys(own).with_options(cp_ranks=1, cp_rank=0)


def _local_positions(_: Problem, sequence: Sequence) -> Sequence:
    own = _own_keys(sequence)
    shift = len(own.key) - sequence.length
    return replace(own, key_pos=own.key_pos.argsort(), query_pos=own.query_pos + shift)


def _one_at_a_time(_: Problem, sequence: Sequence) -> Sequence:
    own, o = _own_keys(sequence), sequence.options
    return replace(own, key_pos=own.key_pos.argsort() * o.cp_ranks + o.cp_rank)


class ContextParallel(Feature):
    name, without = "context_parallel", "on one rank"
    fields = ("cp_ranks", "cp_rank", "cp_interleave")
    label = "rank {case.cp_rank} of {case.cp_ranks}, interleave {case.cp_interleave}"
    options = {name: name for name in (*fields, "global_seq_lens")}
    axes, attn_types = {"global_seq_lens": ("seqs",)}, ("decoder",)
    excludes = ("window", "chunked_local", "tree_mask", "prefix_ranges")
    irregular, counts_exactly = True, False
    mistakes = (
        Mistake("local-positions", "the mask takes a rank's keys for all keys", _local_positions),
        Mistake("interleave-ignored", "keys are taken to be dealt one at a time", _one_at_a_time),
    )

    def problems(self, case: Case) -> Iterator[str]:
        if case.cp_rank >= case.cp_ranks:
            yield "cp_rank must be below cp_ranks"
        if case.cp_interleave > 1 and (case.cp_ranks == 1 or case.page_size % case.cp_interleave):
            yield "cp_interleave needs cp_ranks, and must divide page_size"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        ranks = choices.pick((2, 4, 3, 8))
        return {
            "cp_ranks": ranks,
            "cp_rank": ranks - 1 - choices.integer(0, ranks - 1),
            "cp_interleave": choices.pick((1, 1, math.gcd(case.page_size, 4), case.page_size)),
        }

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield from super().simplifications(case, simplest)
        yield from with_defaults(case, ["cp_interleave"])

    def smaller(self, case: Case) -> Iterator[Case]:
        for ranks in smaller_values(case.cp_ranks, 2):
            yield case.but(cp_ranks=ranks, cp_rank=min(case.cp_rank, ranks - 1))
        yield from (case.but(cp_rank=rank) for rank in smaller_values(case.cp_rank, 0))
        yield from (case.but(cp_interleave=size) for size in smaller_values(case.cp_interleave, 2))

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        return {name: getattr(case, name) for name in self.fields}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        lengths = np.array([keys for _, keys in case.seqs], np.int32)
        return {**self.option_values(case, 0), "global_seq_lens": lengths}
