"""One attention layer of a real model, served by a backend from a paged cache that lasts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.memory.buffers import LastingBuffers

from ..case import Case
from ..inputs.build import assemble
from ..inputs.generated import Numbers
from ..memory.placed import LastingCache
from ..memory.placement import TABLE_PADDING, Placement, slots_in
from .step import Rows, Step


class Layer:
    """A layer's pool of shuffled pages, in which request `n` has room for `longest[n]` keys."""

    def __init__(self, longest: Sequence[int], page_size: int, seed: int) -> None:
        counts = [math.ceil(keys / page_size) for keys in longest]
        self._pool, self._memory, self._size = sum(counts) + 1, LastingBuffers(), page_size
        columns = math.ceil((max(longest) + TABLE_PADDING) / page_size)
        self._table = np.zeros((len(longest), columns), np.int64)
        pages = 1 + Stream(seed, "pages").permutation(sum(counts))
        for row, own in zip(self._table, np.split(pages, list(accumulate(counts))), strict=False):
            row[: len(own)] = own
        self._history: dict[int, Rows] = {}  # each request's keys and values, as cached

    @property
    def written(self) -> bool:
        return bool(self._history)

    def step(
        self,
        tested: BackendUnderTest,
        case: Case,
        requests: Mapping[int, Numbers],
        sinks: Tensor | None,
    ) -> Step:
        """Run one batch. Each request has its queries, and every key and value so far.

        The backend writes only the new keys. If a request has a context at the first step, the
        oracle stores it, as if another server had sent it. No request may join at a later step.
        """
        dtype = getattr(torch, case.dtype)
        numbers = [Numbers(*(x.to(dtype) for x in each)) for each in requests.values()]
        problem = assemble(case, numbers).map(lambda each: each.with_options(sinks=sinks))
        problem = replace(problem, data="given")
        if not case.paged:
            return Step(tested, case, problem).run()
        table = self._table[list(requests)]
        slots = [
            slots_in(row, self._size)[:keys]
            for row, (_, keys) in zip(table, case.seqs, strict=True)
        ]
        unowned = {} if self.written else {"foreign": np.arange(self._pool * self._size)}
        placement = Placement(self._pool, np.arange(self._pool), table, slots, unowned, 0)
        step = Step(tested, case, problem, LastingCache(self._memory, placement))
        if self.written:
            step.history = [self._history[request] for request in requests]
        else:
            for part in step.placed.caches:
                step.placed.store_context(part)
        self._history = dict(zip(requests, step.run().cached_rows, strict=True))
        return step
