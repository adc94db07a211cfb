"""Note what really happened in an engine's steps, and which key each slot was last given."""

from typing import NamedTuple

from .backend import Workload
from .model import Chunk, Step

PREFIX_HIT = "a prefix hit"
NEAR_MISS = "a nearly shared prefix"
CHUNKED = "a chunked prefill"
MIXED = "a prefill beside a decode"
EVICTION = "an eviction"
PREEMPTION = "a preemption"
ABORT = "an abort"
PAGE_LEFT_WINDOW = "a page freed as it left a window"
NEXT_TURN = "a session's next turn"
ACCEPTED = "an accepted draft"
REJECTED = "a rejected draft"
PADDED = "a padded CUDA graph"


class Write(NamedTuple):
    history: int
    request: int
    position: int
    step: int
    is_rejected_draft: bool


class Log:
    def __init__(self, workload: Workload) -> None:
        self._case, self._model = workload.case, workload.model
        self.events: set[str] = set()
        self.writes: list[dict[int, Write]] = [{} for _ in self._case.layers]  # by layer and slot
        self.answers: dict[int, list[int]] = {}  # each request's answer so far
        self._running: set[int] = set()  # the requests that hold pages
        self._preempted: set[int] = set()
        self._ended: set[int] = set()  # An engine may run these again before it notices.
        self._pages: dict[tuple[int, ...], int] = {}  # a full page's history, by place and tokens

    def add(self, number: int, step: Step) -> None:
        requests = self._model.requests
        aborted = {n for n in self._running if requests[n].aborted == number}
        self._note(ABORT, bool(aborted))
        self._running -= {*aborted, *step.preempted}
        self._ended |= aborted
        self._preempted.update(step.preempted)
        for chunk in step.chunks:
            self._add_chunk(chunk)
            self._add_writes(number, step, chunk)
        in_prompt = {x.positions[0] < len(requests[x.request].prompt) for x in step.chunks}
        self._note(PADDED, step.padding > 0)
        self._note(MIXED, len(in_prompt) == 2)
        for layer, call in zip(self._case.layers, step.layers, strict=False):
            lost_a_page = any(table[0] in (0, *call.free_pages) for table in call.tables)
            self._note(PAGE_LEFT_WINDOW, bool(layer.window) and lost_a_page)
        for request, answer in step.answers.items():
            self._note(ACCEPTED, len(answer) > len(self.answers.get(request, ())) + 1)
            self.answers[request] = answer
            if answer == requests[request].answer:
                self._running.discard(request)
                self._ended.add(request)

    def _note(self, event: str, happened: bool) -> None:
        if happened:
            self.events.add(event)

    def _add_chunk(self, chunk: Chunk) -> None:
        request, page = self._model.requests[chunk.request], self._case.page_size
        first, end = chunk.positions[0], chunk.positions[-1] + 1
        text, histories = request.text(end), self._model.histories(chunk)
        if chunk.request not in self._running | self._ended:
            self._running.add(chunk.request)
            self._note(NEXT_TURN if request.resumes else PREFIX_HIT, first > 0)
            self._note(PREEMPTION, chunk.request in self._preempted)
        self._note(CHUNKED, end < len(request.prompt))
        self._note(REJECTED, chunk.tokens != text[first:])
        for stop in range(first - first % page + page, min(end, len(request.prompt)) + 1, page):
            tokens, history = (stop, *text[stop - page : stop]), histories[stop - 1]
            is_lookalike = self._pages.setdefault(tokens, history) != history
            self._note(NEAR_MISS, is_lookalike and self._case.prefix_caching)

    def _add_writes(self, number: int, step: Step, chunk: Chunk) -> None:
        histories = self._model.histories(chunk)
        text = self._model.requests[chunk.request].text(len(histories))
        for layer, call in enumerate(step.layers):
            is_rejected = False
            rows = zip(chunk.positions, chunk.tokens, call.slots[chunk.rows], strict=True)
            for position, token, slot in rows:
                is_rejected |= token != text[position]
                new = Write(histories[position], chunk.request, position, number, is_rejected)
                old = self.writes[layer].get(slot, new)
                self.writes[layer][slot] = new
                if self._case.prefix_caching and (slot + 1) % call.page_size == 0:
                    self._note(EVICTION, old.history != new.history and old.request != new.request)
