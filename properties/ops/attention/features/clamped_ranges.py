"""Prefix ranges that reach back no further than the window does, as in Gemma 4."""

from dataclasses import dataclass

from ..mistake import Mistake
from .base import BaseBatch, BaseCase, Feature


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    clamped_ranges: bool = False


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    clamped_ranges: bool = False  # within a range too, a query at p sees j only if p - j < window


class ClampedRanges(Feature[Parameters]):
    name, without = "clamped_ranges", "with ranges that reach past the window"
    off, options = {"clamped_ranges": False}, {"clamped_ranges": "clamped_ranges"}
    attn_types, needs = ("decoder",), ("prefix_ranges", "window")
    mistakes = (
        Mistake.of_options(
            "ranges-unclamped", "the ranges reach back past the window", clamped_ranges=False
        ),
    )
