"""The named edge cases of an engine, which try every form of a situation that a draw seldom has."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from kvgate.properties.search.drawing import Template

from .backend import Capabilities
from .parts import Layer, RequestPlan
from .traffic import Drawn


def edges(page: int, c: Capabilities) -> Iterator[Template]:
    """Yield the edge cases for pages of this size. A real model keeps its own layers in all."""
    for is_async, drafts in itertools.product((False, True), (0, 3)):
        settings = {"async_scheduling": is_async, "drafts": drafts}
        yield _trace(_every_ending(page)) | settings | {"prefix_caching": True}
        for template in _every_resumption(page, c.admits_with_headroom):
            yield template | settings
        if drafts:
            model = {} if c.layers else {"layers": [Layer(window=page + 1)]}
            yield {"seqs": _leaving_each_page(page)} | model | settings
    for window, has_full_layer in ((page + 1, True), (2 * page, False), (3 * page, True)):
        layers = [Layer(window=window), Layer()] if has_full_layer else [Layer(window=window)]
        model = {} if c.layers else {"layers": layers}
        yield _trace(_every_length_of_a_hit(page)) | model | {"prefix_caching": True}
    for copies in (2, 3, 4):
        yield _evicting_one_copy(page, copies)


def _trace(requests: list[Drawn]) -> Template:
    seqs, plans = zip(*requests, strict=True)
    return {"seqs": seqs, "requests": plans}


def _every_ending(page: int) -> list[Drawn]:
    """Return requests that end in each way, on each side of the end of a page.

    A later request repeats each of them, and so reads whatever it left in the prefix cache.
    """
    endings = ("length", "stop", "abort", "next turn")
    drawn, repeats = [], []
    for salt, (ending, offset) in enumerate(itertools.product(endings, (-1, 0, 1))):
        tokens, decodes = page + offset, 3
        plan = RequestPlan(salt=salt, stops=ending == "stop")
        if ending == "abort":
            drawn.append(
                Drawn((tokens - decodes, 2 * page), replace(plan, aborted_after=decodes + 1))
            )
        else:
            drawn.append(Drawn((tokens - decodes, tokens), plan))
        if ending == "next turn":
            drawn.append(Drawn((tokens + 4, tokens + 4), RequestPlan(resumes=True)))
        repeats.append(Drawn((page + 3, page + 3), RequestPlan(salt=salt, arrives=12)))
    return drawn + repeats


def _every_resumption(page: int, has_headroom: bool) -> Iterator[Template]:
    """Yield traces in which a request is preempted as it needs its third page, and later resumes.

    That page comes right after its prompt, or within its answer. The request then finds its first
    two pages in the prefix cache, or computes them again one at a time.
    """
    for prompt in (2 * page, 2 * page - 2):
        older = [Drawn((1, 9), RequestPlan(branch=1))]
        if has_headroom:  # Two other requests then need their second page, and take the headroom.
            older = [Drawn((prompt - page, page + 8), RequestPlan(branch=x)) for x in (1, 2)]
        trace = _trace([*older, Drawn((prompt, 2 * page + 2), RequestPlan())])
        trace["spare_pages"] = len(older) if has_headroom else 0
        yield trace | {"prefix_caching": True}
        yield trace | {"chunk_tokens": page}


def _leaving_each_page(page: int) -> list[tuple[int, int]]:
    """Return the lengths of answers that each cross the end of another page.

    A rejected draft moves a window back, onto a page that it seemed to have left. Drafts are
    rejected only at some places in the text, so several places are tried.
    """
    return [(end - lead, end + 3) for end in range(2 * page, 7 * page, page) for lead in (3, 6)]


def _evicting_one_copy(page: int, copies: int) -> Template:
    """Return a trace that fills the pool with copies of a page, evicts one, and wants the page."""
    plans = [RequestPlan(arrives=step) for step in range(copies)]
    drawn = [Drawn((page, page), plan) for plan in (*plans, RequestPlan(arrives=copies, branch=1))]
    drawn.append(Drawn((page + 1, page + 1), RequestPlan(arrives=copies + 1)))
    return _trace(drawn) | {"prefix_caching": True, "spare_pages": copies - 2}


def _every_length_of_a_hit(page: int) -> list[Drawn]:
    """Return a long prompt, and then prompts that leave it after each number of its pages."""
    drawn = [Drawn((5 * page + 1, 5 * page + 1), RequestPlan())]
    for step, pages in enumerate((4, 2, 3, 1, 5), 1):
        plan = RequestPlan(arrives=step, branch=step, branch_at=pages * page)
        drawn.append(Drawn((pages * page + 1, pages * page + 1), plan))
    return drawn
