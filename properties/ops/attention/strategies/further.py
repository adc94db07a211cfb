"""The cases that are drawn once a target has run, since they depend on what it turned out to be."""

import itertools

from kvgate.core.choices import Choices
from kvgate.properties import operations
from kvgate.properties.search import suite
from kvgate.properties.search.drawing import Profile

from ..capabilities import Capabilities
from ..case import Case
from . import serving_sizes, steered
from .steered import Traced

_AIMED_EFFORT = 600


def steered_cases(
    c: Capabilities, traced: list[Traced], property: str, profile: Profile, seed: int
) -> list[Case]:
    """`traced` are passing cases of plain attention, each with the Triton kernels that it ran."""
    choices = Choices.seeded(f"{seed} {property} steered")
    count = operations.property_named(property).cases * profile.repeats // (2 if profile.gpu else 5)
    effort = profile.effort * (3 if profile.gpu else 1)
    edges = steered.on_tile_edges(choices, traced, c, property, effort, profile.gpu)
    cases = list(itertools.islice(edges, count))
    if property == "visibility":
        cases += steered.toward_unreached(choices, traced, c, property, _AIMED_EFFORT)
    return cases


def large_cases(
    c: Capabilities, interpreted: bool, property: str, profile: Profile, seed: int
) -> list[Case]:
    """As large as the device can afford, which is least where kernels are interpreted."""
    choices = Choices.seeded(f"{seed} {property} large")
    layers = suite.layers(c, profile, f"{seed} 0", usual=True)
    if profile.gpu:
        budget, rounds = serving_sizes.GPU, 4 * profile.repeats
    elif interpreted:
        budget, rounds = serving_sizes.INTERPRETED, profile.repeats
    else:
        budget, rounds = serving_sizes.CPU, profile.repeats
    if property == "write":
        return list(serving_sizes.large_writes(choices, layers, c, budget, 2 + rounds))
    if property == "plan":  # each is run for several layers
        layers = layers if profile.gpu else layers[: 0 if interpreted else 2]
        return list(serving_sizes.planned_steps(choices, layers, c, serving_sizes.CPU))
    cases = list(serving_sizes.large_steps(choices, layers, c, budget, rounds))
    if not interpreted:
        cases += serving_sizes.many_rows(choices, layers, c, budget)
    count = rounds if interpreted else 8 + rounds
    cases += serving_sizes.windowed_steps(choices, layers, c, budget, count)
    budget = serving_sizes.SMALL if interpreted else budget
    return cases + list(serving_sizes.steps_at_the_window(choices, layers, c, budget))
