"""Draw the requests of a trace. Their lengths fall near the ends of pages, where engines err."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from kvgate.core.choices import Choices

from .parts import RequestPlan


class Drawn(NamedTuple):
    lengths: tuple[int, int]  # as in a case's `seqs`
    plan: RequestPlan


def requests(choices: Choices, page: int, is_crowded: bool) -> list[Drawn]:
    """Return a trace's requests. Those of a crowded one arrive together, and each soon grows."""
    drawn, step, has_priorities = list[Drawn](), 0, choices.sometimes(3)
    for _ in range(choices.pick((2, 3, 3, 4, 4, 5))):
        lengths = (_outgrowing_a_page if is_crowded else _lengths)(choices, page)
        plan = _plan(choices, step, lengths[1], page)
        priority = choices.integer(0, 3) if has_priorities else 0
        drawn.append(Drawn(lengths, replace(plan, priority=priority)))
        step += choices.pick((0, 0, 0, 1, 2) if is_crowded else (0, 0, 1, 2, 3, 6))
    repeated = [choices.pick(drawn) for _ in range(choices.pick((0, 1, 1, 2)))]
    if choices.sometimes(3):
        first = choices.integer(0, len(drawn) - 1)
        drawn[first : first + 1] = _session(choices, drawn[first], page)
        repeated.append(drawn[first])
    return drawn + [_repeating(choices, earlier, page) for earlier in repeated[-2:]]


def churn(choices: Choices, page: int) -> list[Drawn]:
    """Return many short requests for a few popular prompts, which the cache keeps and evicts.

    A prompt of whole pages has its last page computed anew each time, so copies of a page pile up.
    """
    most = max(1, 96 // page)
    pages = choices.pick((1, 2, 2, most, most))
    texts = [_plan(choices, 0, pages * page, page), RequestPlan(branch=4), RequestPlan(branch=5)]
    popular, drawn = [*[texts[0]] * 3, *texts], []
    for step in range(choices.integer(14, 20)):
        length = page * choices.pick((pages, choices.integer(1, pages)))
        length += choices.pick((0, 0, 1, 3))
        plan = replace(choices.pick(popular), arrives=step, aborted_after=None)
        drawn.append(Drawn((length, length), plan))
    return drawn


def stampede(choices: Choices, page: int) -> list[Drawn]:
    """Return requests that arrive together, share little, and all outgrow a page at about once."""
    drawn, has_priorities = [], choices.sometimes(4)
    for branch in range(1, choices.integer(3, 5) + 1):
        end = page * choices.pick((1, 1, 2, 2, 3))
        lengths = end - choices.integer(0, 2), end + choices.integer(2, 7)
        plan = _plan(choices, 0, lengths[1], page)
        priority = choices.integer(0, 3) if has_priorities else 0
        branch_at = choices.pick((0, 0, 0, 3, page))
        drawn.append(
            Drawn(lengths, replace(plan, branch=branch, branch_at=branch_at, priority=priority))
        )
    return drawn


def with_repeats(choices: Choices, drawn: list[Drawn], page: int) -> list[Drawn]:
    """Return these requests, and up to two that repeat one of them with its answer."""
    repeated = [choices.pick(drawn) for _ in range(choices.integer(0, 2))]
    return drawn + [_repeating(choices, earlier, page) for earlier in repeated]


def room_for_prompts(drawn: Iterable[Drawn], page_size: int) -> int:
    """Return the spare pages with which all the prompts fit, but only the longest can grow."""
    pages = sorted(math.ceil(each.lengths[0] / page_size) for each in drawn)
    return sum(pages[:-1])


def near_an_edge(choices: Choices, page: int, pages: int) -> int:
    """Return a length of up to this many pages, which is most often next to the end of a page."""
    offset = choices.pick((1, 0, 0, -1, -1, 2, -choices.integer(2, page - 1)))
    return max(1, page * choices.integer(1, pages) + offset)


def _lengths(choices: Choices, page: int) -> tuple[int, int]:
    """Return lengths with the end of a page near the start, the end or the middle of the answer."""
    decodes = choices.pick((0, 1, 2, 3, 5, 8, 12, 18))
    edge = near_an_edge(choices, page, pages=64 // page + 1)
    prompt = max(1, edge - choices.pick((0, decodes, choices.integer(0, decodes))))
    return prompt, prompt + decodes


def _outgrowing_a_page(choices: Choices, page: int) -> tuple[int, int]:
    end = page * choices.pick((1, 2, 2, 3))
    return end - choices.integer(0, 4), end + choices.integer(1, 8)


def _plan(choices: Choices, arrives: int, tokens: int, page: int) -> RequestPlan:
    plan = RequestPlan(
        arrives=arrives,
        aborted_after=choices.integer(1, 6) if choices.sometimes(6) else None,
        stops=choices.sometimes(3),
        salt=int(choices.sometimes(8)),
    )
    if choices.sometimes(3):
        return plan
    edge = near_an_edge(choices, page, pages=max(1, tokens // page))
    branch_at = choices.pick((0, 0, edge - 1, edge, choices.integer(0, tokens)))
    rejoins = choices.sometimes(3)
    return replace(plan, branch=choices.integer(1, 3), branch_at=branch_at, rejoins=rejoins)


def _session(choices: Choices, first: Drawn, page: int) -> list[Drawn]:
    """Return two turns of one session. The first is like this request, but ends near an edge."""
    tokens = near_an_edge(choices, page, pages=2)
    lengths = max(1, tokens - choices.integer(0, 6)), tokens
    prompt = tokens + choices.pick((1, 2, 5, page, page + 3))
    second = RequestPlan(resumes=True, stops=choices.sometimes(3))
    return [
        Drawn(lengths, replace(first.plan, aborted_after=None)),
        Drawn((prompt, prompt + choices.integer(0, 4)), second),
    ]


def _repeating(choices: Choices, earlier: Drawn, page: int) -> Drawn:
    """Return a request whose prompt is an earlier prompt, its answer and more, as in a chat.

    It reads whatever the earlier request left in the prefix cache, however that request ended.
    """
    (prompt, tokens), plan = earlier
    wait = choices.pick((0, 1, choices.integer(2, 12), *[tokens - prompt + 5] * 3))
    salt = plan.salt if choices.integer(0, 5) else plan.salt + 1
    own = replace(plan, arrives=plan.arrives + wait, aborted_after=None, stops=False, salt=salt)
    length = tokens + choices.pick((2, 2, 3, page + 1))
    return Drawn((length, length + choices.integer(0, 2)), own)
