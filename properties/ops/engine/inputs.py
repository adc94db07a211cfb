"""Turn a case into its model and its requests."""

from functools import cache

import msgspec

from kvgate.core.choices import Choices

from .backend import Workload
from .case import Case
from .model import STOP, IdealModel, Request
from .parts import MOST_TOKENS, RequestPlan

_LETTERS = 8  # Each text has this many tokens that no other text has.
_PERIOD = 7
_NEW_TURN = STOP - 1  # A session's next turn begins with this token, which no text has.


def build(case: Case) -> Workload:
    layers = [
        msgspec.structs.asdict(layer) | {"owner": case.owner_of(number)}
        for number, layer in enumerate(case.layers)
    ]
    requests: list[Request] = []
    for (prompt, tokens), plan in zip(case.seqs, case.plans, strict=True):
        requests.append(_request(prompt, tokens, plan, requests[-1] if plan.resumes else None))
    return Workload(case, IdealModel(layers, requests, case.dtype, case.seed))


def _request(prompt: int, tokens: int, plan: RequestPlan, last_turn: Request | None) -> Request:
    text = _common_text()[: tokens + 1]
    end = min(plan.branch_at + 1, len(text)) if plan.rejoins else len(text)
    for position in range(plan.branch_at, end):
        text[position] += _LETTERS * plan.branch
    if last_turn:  # An engine must forget the last token of an answer, and take a new one there.
        kept = [*last_turn.prompt, *last_turn.answer[:-1], _NEW_TURN]
        text[: len(kept)] = kept
    if plan.stops:
        text[-1] = STOP
    aborted = plan.arrives + plan.aborted_after if plan.aborted_after else None
    session = last_turn or plan
    settings = plan.arrives, aborted, session.salt, session.priority, plan.resumes
    return Request(text[:prompt], text[prompt:], *settings)


@cache
def _common_text() -> list[int]:
    """Return a repeating phrase with some tokens changed, so n-gram drafts are right at times."""
    choices = Choices.seeded("the common text")
    return [
        choices.integer(0, _LETTERS - 1) if choices.sometimes(5) else position % _PERIOD
        for position in range(MOST_TOKENS + 1)
    ]
