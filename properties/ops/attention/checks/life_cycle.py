"""Check that one cache stays right while a script of requests is served from it.

The expected answers come from a model with no pages, which keeps only each request's own tokens.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch

from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest, Stopped
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.memory.buffers import LastingBuffers

from .. import script
from ..case import Case
from ..inputs import generated
from ..inputs.build import assemble
from ..inputs.generated import Numbers
from ..memory.placed import LastingCache
from ..memory.placement import TABLE_PADDING, Placement, slots_in, slots_of_keys
from .graphs import captured
from .step import Rows, Step

Origin = tuple[int, int]  # the line of the script that made some tokens, and their request


def serves(tested: BackendUnderTest, case: Case) -> Judgement:
    server, events, result = _Server(tested, case), script.play(case), Judgement()
    for index, event in enumerate(events):
        try:
            judged = server.handle(event)
        except Stopped as stop:
            judged = Judgement([*stop.earlier, stop.failure])
        result.include(judged)
        if judged.failures:
            line = next((e.line for e in events[index:] if isinstance(e, script.Attend)), None)
            at = "" if line is None else f" (at line {line + 1}, `{case.script[line]}`)"
            result.failures = [
                msgspec.structs.replace(failure, message=failure.message + at)
                for failure in judged.failures
            ]
            break
    return result


class _Server:
    def __init__(self, tested: BackendUnderTest, case: Case) -> None:
        self.tested, self.case, self.memory = tested, case, LastingBuffers()
        self.pool = script.pool_size(case) + 1
        self.longest = max(step.max_seq_len for step in case.steps())
        # The tokens as generated and as the cache rounded them, each indexed by position.
        self.given: dict[Origin, Numbers] = {}
        self.cached: dict[Origin, Rows] = {}
        self.graphs: dict[object, Callable[[], Any]] = {}
        # This step never runs. It fills the pool with poison, and is used to copy and load pages.
        idle = case.steps()[0]
        every = {"foreign": np.arange(self.pool * case.page_size)}
        placement = replace(self._placement(idle, []), unowned=every)
        self.idle = Step(tested, idle, lasting=LastingCache(self.memory, placement))

    def handle(self, event: script.Event) -> Judgement:
        match event:
            case script.Load(request):
                origin, placed = request.runs[0].origin, self.idle.placed
                given = self._generate(origin, 1, request.length)
                self.cached[origin] = {}
                for part, codec in placed.codecs.items():
                    placed.store(part, self._slots(request), getattr(given, part))
                    self.cached[origin][part] = codec.through_the_cache(getattr(given, part))
            case script.Copy(pairs):
                return self._copy(torch.tensor(pairs))
            case script.Attend():
                return self._attend(event)
        return Judgement()

    def _copy(self, pairs: torch.Tensor) -> Judgement:
        """Copy pages. A fork may copy a page onto an equal one, so a pass here proves nothing."""
        failures = []
        if "page_copy" in self.tested.capabilities.features:
            page_copy: Any = operations.named("page_copy")
            failures = page_copy.judge(page_copy.call_on(self.idle, {"pairs": pairs})).failures
        for cache in self.idle.placed.caches.values():
            cache.copy_pages(pairs)
        return Judgement(failures)

    def _attend(self, event: script.Attend) -> Judgement:
        case, sequences, history = self.case.step(event), [], []
        for index, request in enumerate(event.requests):
            # Requests are numbered 0 to 9, so a cached step's queries get origins of their own.
            origin = (event.line, index + 10) if event.cached else request.runs[-1].origin
            query = self._generate(origin, *event.seqs[index]).query
            key = torch.cat([self.given[x.origin].key[x.start : x.stop] for x in request.runs])
            value = torch.cat([self.given[x.origin].value[x.start : x.stop] for x in request.runs])
            sequences.append(Numbers(query, key, value))
            history.append(self._context(request.runs if event.cached else request.runs[:-1]))
        lasting = LastingCache(self.memory, self._placement(case, event.requests))
        step = Step(self.tested, case, assemble(case, sequences), lasting)
        step.history = history
        result = self._run(step).judge()
        for request, rows in zip(event.requests, step.cached_rows, strict=True):
            self.cached.setdefault(request.runs[-1].origin, rows)
        return result

    def _run(self, step: Step) -> Step:
        """As servers do, capture a batch of decodes once for each size, and then replay it."""
        case, features = step.case, self.tested.capabilities.features
        decodes = case.max_query_len == 1 and (case.attn_type == "decoder" or case.cached)
        if self.tested.device == "cpu" or "cuda_graph" not in features or not decodes:
            return step.run()
        if len(case.seqs) not in self.graphs:
            step.placed.batch.max_seq_len = self.longest
            step.placed.remember()
            step.call(step.update_and_forward)
            self.graphs[len(case.seqs)] = captured(step)
            step.placed.undo_changes()
        return step.run_fused(self.graphs[len(case.seqs)])

    def _generate(self, origin: Origin, queries: int, keys: int) -> Numbers:
        seed = (self.case.seed * script.MAX_LINES + origin[0]) * 20 + origin[1]
        self.given[origin] = generated.numbers(self.case.but(seqs=((queries, keys),), seed=seed), 0)
        return self.given[origin]

    def _context(self, runs: list[script.Span]) -> Rows:
        return {
            part: torch.cat(
                [torch.zeros(0, self.case.kv_heads, channels, dtype=torch.float64)]
                + [self.cached[run.origin][part][run.start : run.stop] for run in runs]
            )
            for part, channels in self.idle.placed.channels.items()
        }

    def _slots(self, request: script.Request) -> np.ndarray:
        every = slots_in(np.array(request.pages), self.case.page_size)
        return slots_of_keys(self.case, every, request.length)

    def _placement(self, step: Case, requests: list[script.Request]) -> Placement:
        """Return the table. An evicted page becomes the null page, except with stale_ids."""
        columns = math.ceil((self.longest + TABLE_PADDING) / step.page_size)
        table = np.full((len(step.seqs), columns), script.NULL_PAGE)
        for row, request in zip(table, requests, strict=False):
            first = 0 if "stale_ids" in step.hazards else request.evicted
            row[first : len(request.pages)] = request.pages[first:]
        slots = [*map(self._slots, requests)] or [np.full(keys, -1) for _, keys in step.seqs]
        return Placement(self.pool, np.arange(self.pool), table, slots, {}, script.NULL_PAGE)


def can_be_served(layer: Case) -> bool:
    return layer.paged and layer.masks_by_position and not layer.shares_cache
