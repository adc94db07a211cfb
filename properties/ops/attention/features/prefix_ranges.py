"""Ranges of tokens, such as an image's, that see each other in both directions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..case import Case


_RANGES = 3  # Each sequence has this many ranges, some of which may be empty.


class PrefixRanges(Feature):
    name, without = "prefix_ranges", "without prefix ranges"
    fields, options = ("prefix_ranges",), {"ranges": "prefix_ranges"}
    shown_by = "prefix_ranges"
    axes, irregular = {"prefix_ranges": ("seqs", None, 2)}, True
    attn_types, excludes = ("decoder",), ("non_causal",)
    mistakes = (
        Mistake.of_options("mask-ignored", "the prefix ranges are ignored", ranges=None),
        Mistake.of_tensor(
            "range-off-by-one",
            "a prefix range includes its end",
            "ranges",
            lambda _, x: x + x.new_tensor([0, 1]),
        ),
    )

    def first_visible(self, case: Case, position: int) -> int:
        return 0

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        """Draw disjoint ranges, in order. Only the first can start in the cached context."""
        keys, context = case.seqs[seq][1], case.context(seq)
        stream = Stream(case.seed, "ranges", seq)
        start = stream.integers(context + 1, 1)
        edges = np.sort([*start, *(context + stream.integers(keys - context + 1, 2 * _RANGES - 1))])
        if keys - context <= 3:  # Random ranges would miss so few tokens, so one range holds all.
            edges[1:] = keys
        spans = edges.reshape(_RANGES, 2)
        return {"ranges": np.where(spans[:, :1] < spans[:, 1:], spans, 0).astype(np.int32)}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        ranges = [each.ranges for each in options if each.ranges is not None]
        return {"prefix_ranges": ranges[0].new_tensor([each.tolist() for each in ranges])}


class ClampedRanges(Feature):
    """The ranges reach back no further than the window does, as in Gemma 4."""

    name, without = "clamped_ranges", "with ranges that reach past the window"
    fields, options = ("clamped_ranges",), {"clamped_ranges": "clamped_ranges"}
    attn_types, needs = ("decoder",), ("prefix_ranges", "window")
    mistakes = (
        Mistake.of_options(
            "ranges-unclamped", "the ranges reach back past the window", clamped_ranges=False
        ),
    )
