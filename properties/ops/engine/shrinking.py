"""The ways to make a trace simpler. Each try starts an engine, so the moves propose few."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from kvgate.core.ladder import with_a_part_cut
from kvgate.properties.spec import shrinking
from kvgate.properties.spec.shrinking import Move, Simplest, Trait

from .parts import LAYER_FEATURES, Layer

if TYPE_CHECKING:
    from .case import Case

_SETTINGS = (
    *("cuda_graphs", "drafts", "async_scheduling", "prefix_caching", "spare_pages"),
    *("spare_length", "step_tokens", "chunk_tokens", "step_requests"),
)
# Each trait of the requests, with the words for a case without it and the fields of that case.
_OF_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "aborts": ("without aborts", {"aborted_after": None}),
    "stops": ("without stop tokens", {"stops": False}),
    "sessions": ("without sessions of several turns", {"resumes": False}),
    "salts": ("without salts", {"salt": 0}),
    "priorities": ("without priorities", {"priority": 0}),
    "branches": (
        "when all requests have one text",
        {"branch": 0, "branch_at": 0, "rejoins": False},
    ),
    "rejoins": ("when texts that differ go on differing", {"rejoins": False}),
    "arrivals": ("when all requests arrive at once", {"arrives": 0}),
}


def traits(case: Case, simplest: Simplest) -> Iterator[Trait]:
    yield Trait("layers", "with only its first layer", case.but(layers=case.layers[:1]))
    yield from shrinking.with_defaults(case, _SETTINGS)
    for name, field in LAYER_FEATURES.items():
        layers = [replace(x, **{field: getattr(Layer(), field)}) for x in case.layers]
        yield Trait(name, f"with {name} off", case.but(layers=layers))
    for field in ("kv_heads", "gqa_ratio", "head_size"):
        plain = getattr(Layer(), field)
        layers = [replace(x, **{field: plain}) for x in case.layers]
        yield Trait(field, f"with {field}={plain}", case.but(layers=layers))
    yield from shrinking.with_simplest_values(case, simplest, case.VALUES)
    for name, (change, fields) in _OF_REQUESTS.items():
        yield Trait(name, change, case.with_plans(replace(x, **fields) for x in case.plans))
    prompts = [(prompt, prompt) for prompt, _ in case.seqs]
    yield Trait("answers", "with answers of one token", case.but(seqs=prompts))
    longest = max(range(len(case.seqs)), key=lambda number: case.seqs[number][1])
    yield Trait("sequences", "with one request", case.with_requests([longest]))
    yield from shrinking.with_first_turn(case)


def _fewer_requests(case: Case, simplest: Simplest) -> Iterator[Case]:
    for numbers in with_a_part_cut(tuple(range(len(case.seqs)))):
        yield case.with_requests(numbers)


def _fewer_layers(case: Case, simplest: Simplest) -> Iterator[Case]:
    return (case.but(layers=layers) for layers in with_a_part_cut(case.layers))


def _shorter_windows(case: Case, simplest: Simplest) -> Iterator[Case]:
    """Shorten a window in all the layers that have it. A window of one key needs no cache."""
    for window in dict.fromkeys(layer.window for layer in case.layers if layer.window):
        for shorter in _smaller(window, least=2):
            layers = [replace(x, window=shorter) if x.window == window else x for x in case.layers]
            yield case.but(layers=layers)


def _plainer_requests(case: Case, simplest: Simplest) -> Iterator[Case]:
    """Take each trait away from one request alone, and let each request arrive sooner."""
    for number, plan in enumerate(case.plans):
        changed = [replace(plan, **fields) for _, fields in _OF_REQUESTS.values()]
        changed += [replace(plan, arrives=step) for step in _smaller(plan.arrives, least=1)]
        for each in changed:
            if each != plan:
                yield case.with_plans([*case.plans[:number], each, *case.plans[number + 1 :]])


def _shorter_requests(case: Case, simplest: Simplest) -> Iterator[Case]:
    page = case.page_size
    for number, (prompt, tokens) in enumerate(case.seqs):
        decodes = tokens - prompt
        lengths = [(prompt, prompt + fewer) for fewer in _smaller(decodes, least=0)]
        least = case.seqs[number - 1][1] + 1 if case.plans[number].resumes else 1
        prompts = [least, page + 1, prompt - page, prompt - (prompt - 1) % page]
        lengths += [(x, x + decodes) for x in prompts if least <= x < prompt]
        for seq in lengths:
            yield case.but(seqs=[*case.seqs[:number], seq, *case.seqs[number + 1 :]])


def _smaller(value: int, least: int) -> list[int]:
    return [x for x in dict.fromkeys([least, value // 2, value - 1]) if least <= x < value]


MOVES: tuple[Move, ...] = (
    *(_fewer_requests, _fewer_layers, shrinking.fewer_traits),
    *(_shorter_windows, _shorter_requests, _plainer_requests),
)
