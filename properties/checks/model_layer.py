"""One attention layer of a real model, served by a backend from a paged cache that lasts."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.properties.checks.step import Rows, Step
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.inputs.build import assemble
from kvgate.properties.inputs.generated import Numbers
from kvgate.properties.memory.buffers import Memory
from kvgate.properties.memory.placed import LastingCache
from kvgate.properties.memory.placement import TABLE_PADDING, Placement, slots_in
from kvgate.properties.spec.case import Case


class Layer:
    """For one sequence of at most `longest` keys, in shuffled pages."""

    def __init__(self, longest: int, page_size: int, seed: int) -> None:
        pages = math.ceil(longest / page_size)
        self._pool, self._memory, self._size = pages + 1, Memory(), page_size
        self._table = np.zeros((1, math.ceil((longest + TABLE_PADDING) / page_size)), np.int64)
        self._table[0, :pages] = 1 + Stream(seed, "pages").permutation(pages)
        self._history: list[Rows] | None = None

    @property
    def written(self) -> bool:
        return self._history is not None

    def step(
        self, tested: BackendUnderTest, case: Case, rows: tuple[Tensor, ...], sinks: Tensor | None
    ) -> Step:
        """`rows` are the queries, and every key and value so far. Only the new ones are written."""
        dtype = getattr(torch, case.dtype)
        problem = assemble(case, [Numbers(*(x.to(dtype) for x in rows))])
        problem = replace(problem.map(lambda each: each.with_options(sinks=sinks)), data="given")
        if not case.paged:
            return Step(tested, case, problem).run()
        slots = [slots_in(self._table[0], self._size)[: case.keys]]
        unowned = {} if self.written else {"foreign": np.arange(self._pool * self._size)}
        placement = Placement(self._pool, np.arange(self._pool), self._table, slots, unowned, 0)
        step = Step(tested, case, problem, LastingCache(self._memory, placement))
        step.history = self._history
        self._history = step.run().cached
        return step
