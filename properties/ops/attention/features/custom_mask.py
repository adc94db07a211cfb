"""An arbitrary mask, which says for each query which of its sequence's keys it sees."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.choices import Choices
from kvgate.core.rng import Stream
from kvgate.core.vocabulary import MASK_PATTERNS
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case

_BLOCK = (
    48  # This divides no usual tile, so some tiles are empty, some are full and some are mixed.
)


class CustomMask(Feature):
    name, without = "custom_mask", "without the custom mask"
    fields, options = ("mask_pattern",), {"custom_mask": "custom_mask"}
    label = "{case.mask_pattern} mask"
    axes, irregular, counts_exactly = {"custom_mask": ("tokens", None)}, True, False
    attn_types, needs = ("decoder",), ("non_causal",)
    excludes = (
        "window",
        "alibi",
        "causal_flags",
        "token_sparse",
        "block_sparse",
        "context_parallel",
    )
    mistakes = (Mistake.of_options("mask-ignored", "the custom mask is ignored", custom_mask=None),)

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {"mask_pattern": choices.pick(reversed(MASK_PATTERNS))}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield from super().simplifications(case, simplest)
        yield Trait("hidden keys", "when the mask hides no key", case.but(mask_pattern="full"))

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        """Draw a mask in which each query sees at least itself."""
        queries, keys = case.seqs[seq]
        position, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
        if case.mask_pattern == "full":
            mask = np.ones((queries, keys), bool)
        elif case.mask_pattern == "later":
            mask = key >= position
        else:
            block = _BLOCK if case.mask_pattern == "blocks" else 1
            seen = Stream(case.seed, "mask", seq).integers(
                2, queries // block + 1, keys // block + 1
            )
            mask = seen[np.arange(queries)[:, None] // block, key // block] == 0
        return {"custom_mask": mask | (key == position)}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        """Pad each mask with True, so that a kernel which reads the padding sees too much."""
        masks = [each.custom_mask for each in options if each.custom_mask is not None]
        whole, row = masks[0].new_ones(case.tokens + case.padding, max(1, case.max_seq_len)), 0
        for mask in masks:
            whole[row : row + len(mask), : mask.shape[1]] = mask
            row += len(mask)
        return {"custom_mask": whole}

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        return {"mask_pattern": None if batch.custom_mask is None else "random"}
