"""Prefix ranges that reach back no further than the window does, as in Gemma 4."""

from ..mistake import Mistake
from .base import Feature


class ClampedRanges(Feature):
    name, without = "clamped_ranges", "with ranges that reach past the window"
    off, options = {"clamped_ranges": False}, {"clamped_ranges": "clamped_ranges"}
    attn_types, needs = ("decoder",), ("prefix_ranges", "window")
    mistakes = (
        Mistake.of_options(
            "ranges-unclamped", "the ranges reach back past the window", clamped_ranges=False
        ),
    )
