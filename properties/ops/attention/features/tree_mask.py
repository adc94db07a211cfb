"""A tree of speculative tokens: each sees the context, itself and its ancestors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..case import Case


class TreeMask(Feature):
    name, without = "tree_mask", "without the tree mask"
    off, options = {"tree": False}, {"tree": "tree_mask"}
    axes, irregular = {"tree_mask": ("tokens", None)}, True
    attn_types = ("decoder",)
    excludes = ("non_causal", "window", "alibi", "chunked_local", "prefix_ranges")
    mistakes = (Mistake.of_options("mask-ignored", "the tree mask is ignored", tree=None),)

    def option_values(self, case: Case, seq: int) -> Mapping[str, Any]:
        """A token's parent is any earlier token, or none."""
        queries = case.seqs[seq][0]
        mask, draws = np.eye(queries, dtype=bool), Stream(case.seed, "tree", seq)
        for token, choice in enumerate(draws.integers(2**31, queries).tolist()):
            if (parent := choice % (token + 1) - 1) >= 0:
                mask[token] |= mask[parent]
        return {"tree": mask}

    def batch_fields(self, case: Case, options: list[Options]) -> Mapping[str, Any]:
        """What lies outside a sequence's own tree says "visible"."""
        trees = [each.tree for each in options if each.tree is not None]
        mask, row = trees[0].new_ones(case.tokens + case.padding, case.max_query_len), 0
        for tree in trees:
            mask[row : row + len(tree), : len(tree)] = tree
            row += len(tree)
        return {"tree_mask": mask}

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        return {"tree": batch.tree_mask is not None}
