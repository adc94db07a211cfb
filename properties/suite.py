"""The cases of one run: the named edges, and what Hypothesis draws. A seed fixes them all."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import run_state_machine_as_test

from kvgate.core.capabilities import Capabilities
from kvgate.core.case import Case
from kvgate.properties import serving
from kvgate.properties.edges import edge_cases
from kvgate.properties.strategies import RECIPES, layers, served, steps

T = TypeVar("T")


class Profile(NamedTuple):
    layers: int  # each costs a compilation on a GPU
    repeats: int  # times each property's number of cases
    effort: int  # the most that a drawn case may cost
    gpu: bool = False


PROFILES = {
    ("quick", False): Profile(layers=240, repeats=1, effort=40),
    ("full", False): Profile(layers=900, repeats=5, effort=160),
    ("quick", True): Profile(layers=64, repeats=2, effort=400, gpu=True),
    ("full", True): Profile(layers=220, repeats=10, effort=1200, gpu=True),
    **{("edges", gpu): Profile(layers=0, repeats=0, effort=0, gpu=gpu) for gpu in (False, True)},
}  # by name, and whether the device is a GPU
_ROUNDS = 4  # of drawing again, to make up for what the backend refuses
_AUDITIONS = 3  # layers drawn for each one that is kept


def _settings(count: int, **more: Any) -> hypothesis.settings:
    return hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        **more,
    )


@contextmanager
def _without_local_constants() -> Iterator[None]:
    """Hypothesis draws constants from the user's source, so an edit would change a seed's cases."""
    nothing: object = getattr(providers, "Constants", tuple)()
    with mock.patch.object(providers, "_get_local_constants", lambda: nothing, create=True):
        yield


def examples(strategy: st.SearchStrategy[T], count: int, seed: str) -> list[T]:
    found: list[T] = []

    @hypothesis.seed(seed)
    @_settings(count)
    @hypothesis.given(strategy)
    def collect(example: T) -> None:
        found.append(example)

    with _without_local_constants():
        collect()
    return found


def _crossed(layer: Case) -> tuple[object, ...]:
    return *layer.layer[:7], layer.causal, *[layer.layout] * (layer.layout is not None)


def _pairs(layer: Case) -> set[tuple[object, object]]:
    facts = [*enumerate(_crossed(layer)), *((name, True) for name in sorted(layer.features))]
    return set(itertools.combinations(facts, 2))


@lru_cache(maxsize=16)
def _layers(capabilities: Capabilities, count: int, seed: str) -> list[Case]:
    """From each few layers, the one that crosses the most pairs of settings not yet crossed."""
    drawn = examples(layers(capabilities), count * _AUDITIONS, seed)
    drawn = [layer for layer in drawn if not capabilities.reasons_against(layer)]
    covered: set[tuple[object, object]] = set()
    kept = []
    for first in range(min(count, len(drawn))):
        kept.append(max(drawn[first::count], key=lambda layer: len(_pairs(layer) - covered)))
        covered |= _pairs(kept[-1])
    return kept


@lru_cache(maxsize=256)
def _drawn(capabilities: Capabilities, property: str, profile: Profile, seed: str) -> list[Case]:
    recipe = RECIPES[property]
    suited = list(filter(recipe.suits, _layers(capabilities, profile.layers, seed)))
    if not suited:
        return []
    count = recipe.cases * profile.repeats
    if property == "life_cycle":
        return scripts(capabilities, suited, count, profile.effort, f"{seed} {property}")
    strategy = st.sampled_from(suited).flatmap(
        lambda layer: steps(layer, capabilities, property, profile.effort)
    )
    # Hypothesis follows an example with near copies, which suits a search and wastes a budget.
    drawn, uses = examples(strategy, 2 * count, f"{seed} {property}"), Counter[object]()

    def repetition(case: Case) -> int:
        uses[case.layer] += 1
        return uses[case.layer]

    return sorted(dict.fromkeys(drawn), key=repetition)[:count]


def scripts(c: Capabilities, layers: list[Case], count: int, effort: int, seed: str) -> list[Case]:
    """Of a few times as many scripts, the affordable ones that do the most different things."""
    found: list[Case] = []
    starts = st.sampled_from(layers).flatmap(lambda layer: served(layer, c))
    machine: Any = hypothesis.seed(seed)(lambda: serving.Server(c, starts, found.append))
    with _without_local_constants():
        run_state_machine_as_test(
            machine, settings=_settings(10 * count, stateful_step_count=serving.RULES)
        )
    found.sort(key=lambda case: (case.effort > 3 * effort, -len({x[:2] for x in case.script})))
    best: dict[object, Case] = {}
    for case in found:
        best.setdefault(case.layer, case)
    return list(best.values())[:count]


class Suite(NamedTuple):
    cases: list[Case]
    edges: int  # how many of the first cases are named edges
    refusals: Counter[str]


def suite(
    capabilities: Capabilities,
    unsupported: Callable[[Case], str | None],
    property: str,
    profile: Profile,
    seed: int,
) -> Suite:
    refusals = Counter[str]()

    def accepts(case: Case) -> bool:
        if case.contradiction() or capabilities.reasons_against(case):
            return False
        refused = map(unsupported, case.steps() if case.script else [case])
        if reason := next(filter(None, refused), None):
            refusals[str(reason)] += 1
        return not reason

    edges = edge_cases(capabilities, property, accepts, seed * 1000, profile.gpu)
    wanted, cases = RECIPES[property].cases * profile.repeats, list[Case]()
    for round in range(_ROUNDS if wanted else 0):
        drawn = _drawn(capabilities, property, profile, f"{seed} {round}")
        cases += itertools.islice(filter(accepts, drawn), wanted - len(cases))
        if 2 * len(cases) >= wanted:
            break
    return Suite(edges + cases, len(edges), refusals)
