"""A server's life cycle as lines of text, and the bookkeeping of pages that they imply.

    admit R N      request R arrives with N tokens: computed elsewhere, or the encoder's
    step R:Q ...   one batch, in which each request R has Q queries
    rollback R N   R's last N tokens were speculated, and are rejected
    fork R S N     S starts from R's first N tokens, in R's own pages
    evict R        the pages behind R's window are freed
    free R         R ends

A line that makes no sense where it stands does nothing, so any line can be dropped in shrinking.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .case import Case

MAX_LINES, MAX_TOKENS = 256, 2**15
MAX_NUMBER = 9999  # in a line
NULL_PAGE = 0
_N = r"\d{1,4}"
_LINE = re.compile(
    rf"(admit|rollback) \d {_N}|step( \d:{_N})+|fork \d \d {_N}|(evict|free) \d", re.ASCII
)


class Span(NamedTuple):
    """Consecutive tokens that one line made. They have the same numbers in every request."""

    origin: tuple[int, int]  # the line and the request
    start: int
    stop: int


@dataclass
class Request:
    runs: list[Span] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    evicted: int = 0  # how many of its first pages have been freed
    written: bool = False  # whether a cross-attention step has cached its tokens

    @property
    def length(self) -> int:
        return self.runs[-1].stop if self.runs else 0

    def prefix(self, length: int, page_size: int) -> Request:
        runs = [run._replace(stop=min(run.stop, length)) for run in self.runs if run.start < length]
        pages = self.pages[: math.ceil(length / page_size)]
        return Request(runs, pages, self.evicted, self.written)


class Load(NamedTuple):
    """This event puts a request's tokens into the cache, with no attention."""

    request: Request


class Copy(NamedTuple):
    pairs: list[tuple[int, int]]


class Attend(NamedTuple):
    line: int
    seqs: tuple[tuple[int, int], ...]
    requests: list[Request]
    cached: bool


Event = Load | Copy | Attend


class Engine:
    """A server's allocator of pages. Freed pages keep their contents, and are reused first."""

    def __init__(self, layer: Case) -> None:
        self.layer = layer
        self.page_length = layer.page_size * layer.cp_ranks  # tokens in a page, over all ranks
        self.cross = layer.attn_type == "encoder_decoder"
        self.requests: dict[int, Request] = {}
        self.pool = NULL_PAGE + 1
        self._owners, self._free, self._line = Counter[int](), list[int](), -1

    def apply(self, line: str) -> list[Event]:
        self._line += 1
        numbers = map(int, re.findall(r"\d+", line))
        return list(getattr(self, f"_{line.split()[0]}_line")(*numbers) or ())

    def _admit_line(self, name: int, tokens: int) -> Iterator[Event]:
        if name not in self.requests and (tokens or not self.cross):
            self.requests[name] = Request()
            self._grow(name, tokens)
            if tokens and not self.cross:
                yield Load(self._snapshot(name))

    def _step_line(self, *numbers: int) -> Iterator[Event]:
        asked = dict(zip(numbers[::2], numbers[1::2], strict=True))
        batch = {name: q for name, q in asked.items() if q and name in self.requests}
        if not self.cross:
            if pairs := [pair for name in batch for pair in self._copy_on_write(name)]:
                yield Copy(pairs)
            for name, queries in batch.items():
                self._grow(name, queries)
        for cached in (True, False):
            if names := [name for name in batch if self.requests[name].written == cached]:
                seqs = tuple((batch[name], self.requests[name].length) for name in names)
                yield Attend(self._line, seqs, [*map(self._snapshot, names)], cached)
        for name in batch:
            self.requests[name].written = self.cross

    def _rollback_line(self, name: int, tokens: int) -> None:
        request = self.requests.get(name)
        if request and not self.cross and self._can_resume(request, request.length - tokens):
            self._replace(name, request.prefix(request.length - tokens, self.page_length))

    def _fork_line(self, name: int, other: int, tokens: int) -> None:
        request = self.requests.get(name)
        if request is None or other in self.requests or self.cross != request.written:
            return
        tokens = request.length if self.cross else min(tokens, request.length)
        if self._can_resume(request, tokens):
            self._replace(other, request.prefix(tokens, self.page_length))

    def _evict_line(self, name: int) -> None:
        if name in self.requests:
            request = self._snapshot(name)
            request.evicted = self.layer.first_visible(request.length) // self.page_length
            self._replace(name, request)

    def _free_line(self, name: int) -> None:
        self._replace(name, Request())
        del self.requests[name]

    def _can_resume(self, request: Request, length: int) -> bool:
        first_kept = request.evicted * self.page_length
        return length >= 0 and self.layer.first_visible(length) >= first_kept

    def _snapshot(self, name: int) -> Request:
        return self.requests[name].prefix(self.requests[name].length, self.page_length)

    def _replace(self, name: int, new: Request) -> None:
        old, self.requests[name] = self.requests.get(name, Request()), new
        self._owners.update(new.pages[new.evicted :])
        self._owners.subtract(old.pages[old.evicted :])
        self._free += [page for page in old.pages[old.evicted :] if not self._owners[page]]

    def _allocate(self) -> int:
        page = self._free.pop() if self._free else self.pool
        self.pool = max(self.pool, page + 1)
        self._owners[page] = 1
        return page

    def _grow(self, name: int, tokens: int) -> None:
        request = self.requests[name]
        if tokens:
            request.runs.append(Span((self._line, name), request.length, request.length + tokens))
        while len(request.pages) * self.page_length < request.length:
            request.pages.append(self._allocate())

    def _copy_on_write(self, name: int) -> Iterator[tuple[int, int]]:
        """Give a request its own copy of a shared last page. Yield the source and the copy."""
        request = self.requests[name]
        if request.length % self.page_length and self._owners[shared := request.pages[-1]] > 1:
            self._owners[shared] -= 1
            request.pages[-1] = self._allocate()
            yield shared, request.pages[-1]


def problem(lines: tuple[str, ...]) -> str | None:
    """Return what is wrong with the lines of a script, or None if nothing is."""
    if len(lines) > MAX_LINES:
        return f"at most {MAX_LINES} lines"
    for line in lines:
        if not _LINE.fullmatch(line):
            return (
                f"{line[:40]!r} is none of: admit R N, step R:Q ..., rollback R N, fork R S N, "
                "evict R, free R (R and S are 0 to 9)"
            )
    growing = (n for line in lines for n in re.findall(r"(?:admit \d |:)(\d+)", line))
    return f"at most {MAX_TOKENS} tokens in all" if sum(map(int, growing)) > MAX_TOKENS else None


def play(case: Case) -> list[Event]:
    engine = Engine(case)
    return [event for line in case.script for event in engine.apply(line)]


def steps(case: Case) -> list[Attend]:
    return [event for event in play(case) if isinstance(event, Attend)] if case.script else []


def pool_size(case: Case) -> int:
    engine = Engine(case)
    for line in case.script:
        engine.apply(line)
    return engine.pool
