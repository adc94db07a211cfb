"""The cases of one run: the required ones, the named edges, and the drawn ones.

They follow from the seed, the declaration, the profile and the kind of device, and nothing else.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from kvgate.core.choices import Choices
from kvgate.properties.checks.registry import PROPERTIES
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.strategies import drawing, serving, serving_sizes
from kvgate.properties.ops.attention.strategies.edges import edge_cases
from kvgate.properties.search.required import required
from kvgate.properties.spec.coverage import Requirement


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
_USUAL_LAYERS = 16
_LAYERS_PER_KEPT, _SCRIPTS_PER_KEPT = 3, 6


def _pairs(layer: Case) -> set[tuple[object, object]]:
    settings = *layer.layer[:7], layer.causal, layer.layout
    facts = [*enumerate(settings), *((name, True) for name in sorted(layer.features))]
    return set(itertools.combinations(facts, 2))


@lru_cache(maxsize=16)
def _layers(c: Capabilities, count: int, seed: str, usual: bool = False) -> list[Case]:
    """From each few layers, the one that crosses the most pairs of settings not yet crossed."""
    choices, covered, kept = Choices.seeded(seed), set[tuple[object, object]](), []
    for _ in range(count if drawing.simplest_layers(c) else 0):
        drawn = [drawing.layer(choices, c, usual) for _ in range(_LAYERS_PER_KEPT)]
        kept.append(max(drawn, key=lambda layer: len(_pairs(layer) - covered)))
        covered |= _pairs(kept[-1])
    return kept


def usual_layers(c: Capabilities, profile: Profile, seed: object) -> list[Case]:
    """Layers with the sizes of served models."""
    return _layers(c, _USUAL_LAYERS * min(profile.repeats, 4), f"{seed} usual", usual=True)


def _drawn(c: Capabilities, property: str, profile: Profile, seed: str) -> list[Case]:
    recipe, choices = PROPERTIES[property], Choices.seeded(f"{seed} {property}")
    if property == "serving_sizes":
        usual = itertools.cycle(usual_layers(c, profile, seed))
        usual_ones = itertools.islice(usual, recipe.cases * profile.repeats)
        return [serving_sizes.small_step(choices, layer, c) for layer in usual_ones]
    suited = choices.shuffled(filter(recipe.suits, _layers(c, profile.layers, seed)))
    layers = itertools.islice(itertools.cycle(suited), recipe.cases * profile.repeats)
    if property == "life_cycle":
        return [script(choices, suited, c, profile.effort) for _ in layers]
    cases = [drawing.step(choices, layer, c, property, profile.effort) for layer in layers]
    if property == "plan":  # kernels plan most for the layers that servers have
        for layer in usual_layers(c, profile, seed)[: len(cases) // 2]:
            small = serving_sizes.small_step(choices, layer, c)
            cases.insert(0, small.but(property=property, inputs=recipe.inputs[0]))
    return cases


def script(choices: Choices, layers: list[Case], c: Capabilities, effort: int) -> Case:
    """Of a few life cycles, an affordable one that does the most different things."""
    drawn = (serving.life_cycle(choices, choices.pick(layers), c) for _ in range(_SCRIPTS_PER_KEPT))
    return min(drawn, key=lambda x: (max(x.effort, 3 * effort), -len({s[:2] for s in x.script})))


class Suite(NamedTuple):
    required: list[Case]  # between them, they meet every requirement that can be met
    edges: list[Case]
    drawn: list[Case]
    requirements: dict[Requirement, str]  # each with the backend's reason, if it refuses them all
    refusals: Counter[str]

    @property
    def cases(self) -> list[Case]:
        return [*self.edges, *self.required, *self.drawn]


def suite(
    capabilities: Capabilities,
    unsupported: Callable[[Case], str | None],
    property: str,
    profile: Profile,
    seed: int,
    every_value: bool = False,
) -> Suite:
    """With `every_value`, this is the property under which each declared value is required."""
    c, refusals = capabilities, Counter[str]()

    def refusal(case: Case) -> str | None:
        return next(filter(None, map(unsupported, case.steps() or [case])), None)

    def accepts(case: Case) -> bool:
        if not drawing.declared(case, c):
            return False
        if reason := refusal(case):
            refusals[str(reason)] += 1
        return not reason

    edges = edge_cases(c, property, accepts, seed * 1000, profile.gpu)
    wanted, drawn = PROPERTIES[property].cases * profile.repeats, list[Case]()
    for round in range(_ROUNDS if wanted else 0):
        more = _drawn(c, property, profile, f"{seed} {round}")
        drawn += itertools.islice(filter(accepts, more), wanted - len(drawn))
        if 2 * len(drawn) >= wanted:
            break
    compiled = _layers(c, profile.layers, f"{seed} 0") if profile.gpu else []
    cases, requirements = required(c, refusal, property, every_value, compiled)
    return Suite(cases, edges, drawn, requirements, refusals)
