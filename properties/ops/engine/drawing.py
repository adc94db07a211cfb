"""Draw models, settings and traces, and stage the events that a pass requires."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from kvgate.core.choices import SIMPLEST, Choices
from kvgate.properties.search import steps
from kvgate.properties.search.drawing import Drawing, Template

from . import edges, events, traffic
from .backend import Capabilities
from .case import Case
from .fitting import fitted
from .parts import LAYER_FEATURES, Layer

SOFTCAP = 2.0  # The model's scores are near 1, so a real model's cap would change none of them.
_SCORE_FEATURES = ("softcap", "alibi", "sinks")  # An engine's chunked layer takes none of these.
_LONGEST_ANSWER = 24  # Each token of an answer costs a step of the engine.
_SHORTEST_STRIDE = 16


class TraceDrawing(Drawing):
    def each_simplest_layer(self, c: Capabilities) -> Iterator[Case]:
        settings = itertools.product(*map(c.values, Case.VALUES))
        plain = (Case.unvalidated(dict(zip(Case.VALUES, x, strict=True))) for x in settings)
        cases = (_with_features(SIMPLEST, case, c.requires, c) for case in plain)
        return itertools.islice((case for case in cases if steps.declared(case, c)), 1)

    def layer(self, choices: Choices, c: Capabilities, usual: bool = False) -> Case:
        """Return a model with the settings that stay the same over several traces."""
        case = steps.simplest_layers(c)[0]
        for field in Case.VALUES:
            others = c.values(field)[1:3]
            if others and choices.sometimes(4):
                case = case.but(**{field: choices.pick(others)})
        layer = Layer(kv_heads=choices.pick((1, 1, 1, 2)), gqa_ratio=choices.pick((1, 1, 2, 4)))
        features = {*c.requires, *_some_features(choices)} & {*c.features}
        drawn = _with_features(choices, case.but(layers=[layer]), features, c)
        drawn = fitted(drawn, c)
        return drawn if steps.declared(drawn, c) else case

    def step(self, choices: Choices, layer: Case, c: Any, property: str, effort: int) -> Case:
        page, spare_pages = _stride(layer), choices.pick((0, 0, 1, 2, 3, 4))
        pages_in_a_stride = page // layer.page_size
        if c.admits_with_headroom and choices.sometimes(3):  # Little else makes it preempt.
            requests = traffic.stampede(choices, page)
            spare_pages = traffic.room_for_prompts(requests, layer.page_size)
            requests = traffic.with_repeats(choices, requests, page)
        elif layer.prefix_caching and choices.sometimes(3):
            requests = traffic.churn(choices, page)
            spare_pages = choices.integer(1, 8) * pages_in_a_stride
        else:
            requests = traffic.requests(choices, page, is_crowded=choices.sometimes(2))
            spare_pages *= pages_in_a_stride
        seqs, plans = zip(*requests, strict=True)
        case = layer.but(
            seqs=seqs,
            seed=choices.integer(0, 2**16),
            spare_pages=None if choices.sometimes(8) else spare_pages,
            spare_length=choices.pick((8, 0, 0, 1)),
            step_tokens=choices.pick(
                (None, page, page + 1, 2 * page, choices.integer(8, 5 * page))
            ),
            chunk_tokens=choices.integer(5, 2 * page) if choices.sometimes(4) else None,
            step_requests=choices.pick((None, None, None, 2, 3)),
        )
        return fitted(case.with_plans(plans), c).with_turn(case.seed)

    def edges(self, c: Capabilities, property: str, gpu: bool) -> Iterator[Template]:
        for layer in steps.simplest_layers(c):
            for template in edges.edges(_stride(layer), c):
                yield {"property": property} | template

    def staged(self, c: Capabilities) -> dict[str, Case]:
        staged = {}
        for case in steps.simplest_layers(c):
            for event, (features, changes) in _stagings(_stride(case), c).items():
                if set(features) <= set(c.features):
                    settings = _with_features(SIMPLEST, case, {*c.requires, *features}, c)
                    staged[event] = fitted(settings.but(**changes), c)
        return staged

    def probes(self, c: Any, refuses: Any) -> dict[str, tuple[Any, bool]]:
        return {}


def with_short_answers(choices: Choices, case: Case, c: Capabilities) -> Case:
    seqs = [(max(prompt, n - _LONGEST_ANSWER + 1), n) for prompt, n in case.seqs]
    return fitted(case.but(seqs=seqs), c)


def _stride(case: Case) -> int:
    """Return the length near whose multiples requests end: a page, or several if they are tiny."""
    return case.page_size * math.ceil(_SHORTEST_STRIDE / case.page_size)


def _some_features(choices: Choices) -> Iterator[str]:
    """Yield features, most often those under which the engine has the most to keep track of."""
    if not choices.sometimes(5):
        yield "prefix_caching"
    one_in = {"async_scheduling": 2, "speculation": 3, "cuda_graphs": 3, "kv_sharing": 8}
    yield from (name for name, odds in one_in.items() if choices.sometimes(odds))
    mask = choices.pick((None, None, "window", "window", "window", "chunked_local"))
    if mask:
        yield mask
    # No model has two of these. The targets for one layer try such pairs.
    if mask != "chunked_local" and choices.sometimes(4):
        yield choices.pick(_SCORE_FEATURES)


def _with_features(choices: Choices, case: Case, names: Iterable[str], c: Capabilities) -> Case:
    """Return the case with these features on, and with the layers of `c` if it has any."""
    names = set(names)
    case = case.but(**{name: name in names for name in ("prefix_caching", "async_scheduling")})
    if "speculation" in names:
        case = case.but(drafts=choices.pick((2, 1, 3, 5)))
    if "cuda_graphs" in names and "chunked_local" not in names:
        case = case.but(cuda_graphs=choices.pick(("decodes", "all")))
    if c.layers:
        chunk = _shortest_chunk(case.page_size)
        return case.but(layers=[replace(x, chunk=chunk) if x.chunk else x for x in c.layers])
    plain = replace(case.layers[0], **{x: getattr(Layer(), x) for x in LAYER_FEATURES.values()})
    chunked = replace(plain, chunk=_shortest_chunk(case.page_size))
    plain = replace(plain, alibi="alibi" in names, sinks="sinks" in names)
    plain = replace(plain, softcap=SOFTCAP if "softcap" in names else None)
    layers = []
    if "window" in names:
        layers.append(replace(plain, window=traffic.near_an_edge(choices, _stride(case), pages=2)))
    if not layers and ("chunked_local" not in names or names & {*_SCORE_FEATURES}):
        layers.append(plain)
    if "chunked_local" in names:
        layers.append(chunked)
    # A second kind of layer draws on the same pool, perhaps with pages of another size.
    if choices.sometimes(4 if layers == [plain] else 2):
        layers.append(replace(plain, head_size=plain.head_size * choices.pick((1, 1, 2))))
        if "window" in names and choices.sometimes(2):  # With three kinds, hits limit each other.
            layers.append(replace(plain, window=traffic.near_an_edge(choices, _stride(case), 3)))
    if "kv_sharing" in names:
        layers.append(replace(choices.pick(layers), shares_cache=True))
    return case.but(layers=layers)


def _shortest_chunk(page: int) -> int:
    """Return a length that is whole pages and whole tiles of keys, as real models' chunks are.

    An engine may double a layer's pages, to match the bytes of a layer with larger heads.
    """
    return math.lcm(2 * page, 32)


def _stagings(page: int, c: Capabilities) -> dict[str, tuple[tuple[str, ...], dict[str, Any]]]:
    """Return, for each event, the features and the fields of a trace in which it happens."""
    prompt = 2 * page + 3
    sharing = {
        "seqs": [(prompt, prompt + 6), (prompt + page, prompt + page + 2), (prompt, prompt + 2)],
        "requests": [
            {},
            {"arrives": 4},
            {"arrives": 5, "branch": 1, "branch_at": 3, "rejoins": True},
        ],
        "step_tokens": page + 5,
    }
    aborting = {
        "seqs": [(prompt, prompt + 9), (prompt, prompt + 3)],
        "requests": [{"aborted_after": 3}, {"arrives": 2, "branch": 1}],
    }
    crowded = {
        "seqs": [(2 * page - 2, 2 * page + 4)] * 5,
        "requests": [{"branch": number} for number in range(5)],
        "spare_pages": 4 if c.admits_with_headroom else 0,
    }
    session = {
        "seqs": [(prompt, prompt + 2), (prompt + 7, prompt + 9)],
        "requests": [{}, {"resumes": True}],
    }
    long_answer = {"seqs": [(prompt, prompt + _LONGEST_ANSWER - 1)]}
    stagings: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
        events.PREFIX_HIT: (("prefix_caching",), sharing),
        events.NEAR_MISS: (("prefix_caching",), sharing),
        events.CHUNKED: ((), sharing),
        events.MIXED: ((), aborting),
        events.ABORT: ((), aborting),
        events.NEXT_TURN: ((), session),
        events.PREEMPTION: ((), crowded),
        events.EVICTION: (("prefix_caching",), crowded),
        events.PAGE_LEFT_WINDOW: (("window",), long_answer),
        events.PADDED: (("cuda_graphs",), aborting),
        events.ACCEPTED: (("speculation",), long_answer),
        events.REJECTED: (("speculation",), long_answer),
    }
    if not c.sessions:
        del stagings[events.NEXT_TURN]
    if not _frees_behind_windows(c):
        del stagings[events.PAGE_LEFT_WINDOW]
    elif c.frees_behind_windows == "beside full layers" and not c.layers:
        both_kinds = {"layers": [Layer(window=page + 1), Layer()]}
        stagings[events.PAGE_LEFT_WINDOW] = ("window",), long_answer | both_kinds
    return stagings


def _frees_behind_windows(c: Capabilities) -> bool:
    if c.frees_behind_windows == "beside full layers":
        return not c.layers or not all(layer.window for layer in c.layers)
    return c.frees_behind_windows == "always"
