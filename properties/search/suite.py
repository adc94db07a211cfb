"""The cases of one run: the required ones, the named edges, and the drawn ones.

They follow from the seed, the declaration, the profile and the kind of device, and nothing else.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kvgate.core.choices import Choices
from kvgate.properties import operations
from kvgate.properties.search import steps
from kvgate.properties.search.drawing import Profile, Template
from kvgate.properties.search.required import required
from kvgate.properties.spec.capabilities import BaseCapabilities
from kvgate.properties.spec.coverage import Requirement

# The profiles, by their name and by whether the device is a GPU.
PROFILES = {
    ("quick", False): Profile(layers=240, repeats=1, effort=40),
    ("full", False): Profile(layers=900, repeats=5, effort=160),
    ("quick", True): Profile(layers=64, repeats=2, effort=400, gpu=True),
    ("full", True): Profile(layers=220, repeats=10, effort=1200, gpu=True),
    **{("edges", gpu): Profile(layers=0, repeats=0, effort=0, gpu=gpu) for gpu in (False, True)},
}

_ROUNDS = 4  # Cases are drawn this many times at most, to make up for those that are refused.
_USUAL_LAYERS = 16
_LAYERS_PER_KEPT = 3
_CASES_PER_SHAPE = 10  # for a target that compiles each shape


class Suite(NamedTuple):
    required: list[Any]  # Between them, these meet every requirement that can be met.
    edges: list[Any]
    drawn: list[Any]
    requirements: dict[Requirement, str]  # each with the backend's reason, if it refuses them all
    refusals: Counter[str]

    @property
    def cases(self) -> list[Any]:
        return [*self.edges, *self.required, *self.drawn]


def suite(
    c: BaseCapabilities,
    unsupported: Callable[[Any], str | None],
    property: str,
    profile: Profile,
    seed: int,
    every_value: bool = False,
) -> Suite:
    """Return one property's cases. With `every_value`, each declared value is required of it."""
    refusals, drawing = Counter[str](), operations.drawing_for(c)

    def refusal(case: Any) -> str | None:
        return next(filter(None, map(unsupported, case.steps() or [case])), None)

    def accepts(case: Any) -> bool:
        if not steps.declared(case, c):
            return False
        if reason := refusal(case):
            refusals[str(reason)] += 1
        return not reason

    edges = edge_cases(c, property, accepts, seed * 1000, profile.gpu)
    wanted, drawn = operations.property_named(property).cases * profile.repeats, list[Any]()
    if c.compiles_each_shape:
        wanted = math.ceil(wanted / _CASES_PER_SHAPE)
    for round in range(_ROUNDS if wanted else 0):
        choices = Choices.seeded(f"{seed} {round} {property}")
        own_layers = partial(layers, c, profile, f"{seed} {round}")
        more = drawing.drawn(choices, c, property, profile, own_layers)
        drawn += itertools.islice(filter(accepts, more), wanted - len(drawn))
        if 2 * len(drawn) >= wanted:
            break
    if c.compiles_each_shape:
        choices = Choices.seeded(f"{seed} {property} numbers")
        drawn += [x for case in drawn for x in _with_other_numbers(choices, case) if accepts(x)]
    compiled = layers(c, profile, f"{seed} 0") if profile.gpu else []
    cases, requirements = required(c, refusal, property, every_value, compiled)
    return Suite(cases, edges, drawn, requirements, refusals)


def _with_other_numbers(choices: Choices, case: Any) -> Iterator[Any]:
    """Yield cases whose tensors have the same shapes as this one's."""
    kinds = operations.property_named(case.property).inputs or case.INPUTS
    for inputs in itertools.islice(itertools.cycle(choices.shuffled(kinds)), _CASES_PER_SHAPE - 1):
        seed = choices.integer(0, 2**16)
        yield case.but(inputs=inputs, seed=seed).with_turn(seed)


def edge_cases(
    c: BaseCapabilities, property: str, accepts: Callable[[Any], bool], seed: int, gpu: bool = False
) -> list[Any]:
    """Return a property's named edge cases, each as near to its template as the backend allows."""
    templates = enumerate(edge_templates(c, property, gpu), seed)
    cases = (edge_case(c, template, accepts, number) for number, template in templates)
    return [case for case in cases if case]


def edge_templates(c: BaseCapabilities, property: str, gpu: bool) -> list[Template]:
    own = (
        {"property": each.name} | x for each in operations.declarable_in(c) for x in each.edges(c)
    )
    shared = operations.drawing_for(c).edges(c, property, gpu)
    return [template for template in (*own, *shared) if template["property"] == property]


def edge_case(
    c: BaseCapabilities, template: Template, accepts: Callable[[Any], bool], seed: int
) -> Any:
    """Return the accepted case that is nearest to a template, or None if there is none."""
    fitted = operations.drawing_for(c).fits(template, c, seed)
    return next(filter(accepts, (case.with_turn(seed) for case in fitted)), None)


def layers(c: BaseCapabilities, profile: Profile, seed: str, usual: bool = False) -> list[Any]:
    """Return the layers of a run. The `usual` ones have the sizes of served models."""
    if usual:
        return _layers(c, _USUAL_LAYERS * min(profile.repeats, 4), f"{seed} usual", usual)
    return _layers(c, profile.layers, seed, usual)


@lru_cache(maxsize=16)
def _layers(c: BaseCapabilities, count: int, seed: str, usual: bool) -> list[Any]:
    """Draw a few layers at a time, and keep the one with the most new pairs of settings."""
    choices, drawing = Choices.seeded(seed), operations.drawing_for(c)
    covered, kept = set[tuple[object, object]](), []

    def pairs(layer: Any) -> set[tuple[object, object]]:
        return set(itertools.combinations(drawing.facts(layer), 2))

    for _ in range(count if steps.simplest_layers(c) else 0):
        drawn = [drawing.layer(choices, c, usual) for _ in range(_LAYERS_PER_KEPT)]
        kept.append(max(drawn, key=lambda layer: len(pairs(layer) - covered)))
        covered |= pairs(kept[-1])
    return kept
