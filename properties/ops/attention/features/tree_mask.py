"""A tree of speculative tokens: each sees the context, itself and its ancestors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..case import Case


class TreeMask(Feature):
    name, without = "tree_mask", "without the tree mask"
    fields, options = ("tree",), {"tree": "tree_mask"}
    axes, irregular = {"tree_mask": ("tokens", None)}, True
    attn_types, shown_by = ("decoder",), "tree_mask"
    excludes = ("non_causal", "window", "alibi", "chunked_local", "prefix_ranges")
    mistakes = (Mistake.of_options("mask-ignored", "the tree mask is ignored", tree=None),)

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        """Draw a tree in which a token's parent is any earlier token, or none."""
        queries = case.seqs[seq][0]
        mask, draws = np.eye(queries, dtype=bool), Stream(case.seed, "tree", seq)
        for token, choice in enumerate(draws.integers(2**31, queries).tolist()):
            if (parent := choice % (token + 1) - 1) >= 0:
                mask[token] |= mask[parent]
        return {"tree": mask}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        """Pad each tree with True, so that a kernel which reads the padding sees too much."""
        trees = [each.tree for each in options if each.tree is not None]
        mask, row = trees[0].new_ones(case.tokens + case.padding, case.max_query_len), 0
        for tree in trees:
            mask[row : row + len(tree), : len(tree)] = tree
            row += len(tree)
        return {"tree_mask": mask}
