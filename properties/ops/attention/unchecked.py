"""A case's fields, and what follows from them, before they are checked."""

import builtins
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .excerpt import Excerpt
from .features import FEATURES, CaseFields
from .features.base import Feature


@dataclass(frozen=True, kw_only=True)
class UncheckedCase(CaseFields):
    excerpt: Excerpt | None = None  # with the inputs "captured": where the numbers come from

    @cached_property
    def used_features(self) -> tuple[Feature[Any], ...]:
        return tuple(feature for feature in FEATURES.values() if feature.used(self))

    @builtins.property
    def features(self) -> frozenset[str]:
        """The features that a backend must declare to be given this case."""
        return frozenset(feature.name for feature in self.used_features if feature.declarable)

    @builtins.property
    def layer(self) -> tuple[Any, ...]:
        """Equal for cases that can share a compiled kernel."""
        sizes = self.kv_heads, self.gqa_ratio, self.head_size, self.page_size, self.value_size
        declared = (feature for feature in self.used_features if feature.declarable)
        settings = ((name, getattr(self, name)) for feature in declared for name in feature.off)
        return (
            self.attn_type,
            self.dtype,
            self.kv_dtype,
            *sizes,
            self.layout,
            self.variant,
            *settings,
        )

    @builtins.property
    def pool_elements(self) -> int:
        pages = sum(map(self.pages, range(len(self.seqs)))) + 3
        slots = pages * self.page_size if self.paged else self.keys
        return slots * self.kv_heads * max(self.head_size, self.value_channels)

    def step_effort(self) -> int:
        """About how many loop iterations an interpreted kernel takes for `seqs`."""
        if self.topk:  # no two queries share their keys
            listed = math.ceil(self.topk * min(self.topk_block, self.max_seq_len) / 64)
            return self.kv_heads * self.tokens * math.ceil(self.gqa_ratio / 16) * (1 + listed)
        tiles = (math.ceil(q * self.gqa_ratio / 16) * (1 + math.ceil(n / 64)) for q, n in self.seqs)
        return self.kv_heads * sum(tiles)

    def first_visible(self, position: int) -> int:
        """No query from this position on reads an earlier key."""
        firsts = (feature.first_visible(self, position) for feature in self.used_features)
        return min((first for first in firsts if first is not None), default=0)

    def expired_pages(self, seq: int) -> int:
        """How many of a sequence's pages lie wholly before its window."""
        return self.first_visible(self.context(seq)) // self.page_size if self.paged else 0

    def feature_problems(self) -> Iterator[str]:
        used = {feature.name: feature for feature in self.used_features}
        for feature in FEATURES.values():
            yield from feature.problems(self)
        for feature in used.values():
            field = next(iter(feature.off))
            if self.attn_type not in feature.attn_types:
                yield f"{field} does not apply to {self.attn_type}"
            for other in (name for name in feature.needs if name not in used):
                yield f"{field} needs {other}"
            for other in (name for name in feature.excludes if name in used):
                theirs = next(iter(used[other].off))
                yield f"{field} cannot be combined with {theirs}={getattr(self, theirs)}"
