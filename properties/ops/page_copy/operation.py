"""The page copy, which must be exact, and must change no other page."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.core.rng import Stream
from kvgate.properties.judge.expected import Expected, Index
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.memory.placement import slots_in
from kvgate.properties.ops.attention.paged import CacheOperation, is_paged, why_no_cache
from kvgate.properties.ops.attention.strategies.templates import template
from kvgate.properties.property import Property
from kvgate.properties.search.drawing import Template
from kvgate.reference.cache import bits

from .case import PageCopyCase


@dataclass(kw_only=True, eq=False)
class CopyBatch(Batch):
    pairs: Tensor  # int64 [copies, 2]: each source page, and its destination


class PageCopy(CacheOperation[PageCopyCase, CopyBatch]):
    name, method, follows_the_write = "page_copy", "copy_pages", False
    batch_type, parameters = CopyBatch, ("batch", "pairs")
    changes = ("key_cache", "value_cache", "k_scale", "v_scale")
    needed = ("key_cache", "value_cache", "pairs")
    properties = (
        Property(
            name,
            20,
            ("randn",),
            why_not=why_no_cache,
            suits=is_paged,
            vary=lambda choices, case, c: case.but(cached=False),
        ),
    )

    def own_fields(self, step: Step, case: PageCopyCase) -> dict[str, Any]:
        """Choose among all the pages that are present: full, partly filled, or poisoned."""
        pages = step.placed.placement.present
        order = pages[Stream(case.seed, "copies").permutation(len(pages))]
        count = max(1, len(pages) // 2 - 1)
        sources = order[count:][Stream(case.seed, "sources").integers(len(pages) - count, count)]
        # The destinations get numbers of their own, since pages of poison all look alike.
        stream, slots = Stream(case.seed, "contents"), slots_in(order[:count], case.page_size)
        for part, channels in step.placed.channels.items():
            rows = torch.from_numpy(stream.normal(len(slots), case.kv_heads, channels))
            step.placed.store(part, slots, rows)
        return {"pairs": torch.from_numpy(np.stack([sources, order[:count]], 1))}

    def expected(self, batch: CopyBatch, precision: Precision) -> Iterator[Expected]:
        return (_copied(batch, name) for name in self.changed_in(batch))

    def edges(self, capabilities: Any) -> Iterator[Template]:
        for page in capabilities.values("page_size")[:3]:
            yield template(self.name, "randn", [(1, 3 * page + 1)], page_size=page, kv_heads=3)
        yield template(self.name, "randn", [(1, 50)], feature="per_token_head_scales", kv_heads=3)
        for hazard in ("huge_pool", "far_strides"):
            yield template(self.name, "randn", [(1, 70)], hazard)


def _copied(b: CopyBatch, name: str) -> Expected:
    (sources, destinations), pool = b.pairs.long().T, getattr(b, name)

    def place(at: Index) -> str:
        source, destination = b.pairs[at[0]].tolist()
        element = f"{name}{[destination, *at[1:]]}"
        return f"page {destination:,} differs from its source, page {source:,}: {element}"

    pages = bits(pool)[sources].view(pool.dtype)
    return Expected(name, pages, 0.0, destinations, [1] * len(pages), "wrong-copy", place)
