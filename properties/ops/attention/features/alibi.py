"""ALiBi: each head lowers a score by its slope times the distance between query and key."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream

from ..mistake import Mistake, head_mistakes
from .base import Feature

if TYPE_CHECKING:
    from ..case import Case


class Alibi(Feature):
    name, without = "alibi", "with ALiBi off"
    fields, options = ("alibi",), {"alibi_slopes": "alibi_slopes"}
    label, shown_by = "ALiBi", "alibi_slopes"
    attn_types = ("decoder", "encoder", "encoder_only")
    axes = {"alibi_slopes": ("heads",)}
    rare, architectural, counts_exactly = False, True, False
    mistakes = (
        Mistake.of_options("alibi-ignored", "ALiBi is ignored", alibi_slopes=None),
        Mistake.of_tensor(
            "alibi-sign", "the ALiBi bias has the wrong sign", "alibi_slopes", lambda _, x: -x
        ),
        *head_mistakes("alibi_slopes", "ALiBi slopes"),
    )

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        octave = 2.0 ** -(2 + 3 * np.arange(case.heads) % 8)
        slopes = (1 + Stream(case.seed, "slopes").uniform(case.heads)) * octave
        return {"alibi_slopes": slopes.astype(np.float32)}
