"""Attention sinks: each head has one more logit, unscaled, whose value is zero."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core import vocabulary
from kvgate.core.rng import Stream

from ..mistake import Mistake, head_mistakes
from .base import Feature

if TYPE_CHECKING:
    from ..case import Case


def _repeated(times: int) -> Mistake:
    says = f"the sink is counted {times} times: once for each split?"
    return Mistake.of_tensor("sink-repeated", says, "sinks", lambda _, x: x + math.log(times))


class Sinks(Feature):
    name, without = "sinks", "with sinks off"
    fields, options = ("sinks",), {"sinks": "sinks"}
    axes, shown_by = {"sinks": ("heads",)}, "sinks"
    rare, architectural = False, True
    mistakes = (
        Mistake.of_options("sinks-ignored", "the sinks are ignored", sinks=None),
        *head_mistakes("sinks", "sinks"),
        Mistake.of_tensor(
            "sink-scaled", "the sink is scaled", "sinks", lambda s, x: x * s.options.scale
        ),
        Mistake.of_tensor(
            "sink-scaled", "the sink is taken as base 2", "sinks", lambda _, x: x * math.log(2)
        ),
        *map(_repeated, (2, 3, 4, 8, 16)),
    )

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        """Draw sinks that take a good share of the weight. They fit bf16, which FA3 uses."""
        noise = Stream(case.seed, "sinks").normal(case.heads).astype(np.float64)
        if case.inputs in vocabulary.CENSUS_INPUTS:  # A sink weighs no more than one key does.
            sinks = -np.abs(noise)
        elif case.inputs == "loud_sinks":
            levels = np.array([4, 120, -120, 12, 1e4])
            sinks = noise + levels[(np.arange(case.heads) + case.first_sink_level) % len(levels)]
        else:
            seen = min(case.max_seq_len, case.window or case.max_seq_len)
            sinks = noise + 0.7 * seen.bit_length() * (2 if case.inputs == "peaked" else 1)
        mantissa, exponent = np.frexp(sinks.astype(np.float32))
        return {"sinks": np.ldexp(np.round(mantissa * 2**8), exponent - 8)}
