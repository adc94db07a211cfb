"""Draw one example of a Hypothesis test, from any part of the gate's search.

A test has about a hundred examples, where the gate has thousands of cases. So an example is longer
than the gate's usual case, and has more hazards at once.
"""

from typing import Any

from kvgate.core.choices import Choices
from kvgate.core.vocabulary import BITWISE, in_order
from kvgate.properties import operations
from kvgate.properties.search import steps, suite
from kvgate.properties.spec.capabilities import BaseCapabilities


def example(choices: Choices, c: BaseCapabilities, simplest: dict[str, Any], gpu: bool) -> Any:
    """Return a case of one property. `simplest` maps each property to a layer that suits it."""
    drawing = operations.drawing_for(c)
    layer = drawing.layer(choices, c)
    suited = [name for name in simplest if operations.property_named(name).suits(layer)]
    # An operation that few layers suit must not depend on luck to be drawn at all.
    options = [x for x in simplest if x in suited or operations.owner_of(x).is_a_feature]
    name = choices.pick(_weighted(options or list(simplest)))
    case = _edge_case(choices, c, name, gpu) if choices.sometimes(3) else None
    if case is None:
        case = drawing.example(choices, layer if name in suited else simplest[name], c, name, gpu)
    return _with_more_hazards(choices, case, c) if choices.integer(0, 2) else case


def _weighted(properties: list[str]) -> list[str]:
    """Return the gate's weights, with more for large cases and for many kinds of numbers."""
    weighted = steps.weighted(properties)
    for name in properties:
        recipe = operations.property_named(name)
        is_large = recipe.large and name not in BITWISE
        weighted += [name] * (3 * is_large + max(0, len(recipe.inputs) - 2))
    return weighted


def _edge_case(choices: Choices, c: BaseCapabilities, property: str, gpu: bool) -> Any:
    """Return one of a property's named edge cases, or None if the one drawn does not fit."""
    templates = suite.edge_templates(c, property, gpu)
    if not templates:
        return None
    template, seed = choices.pick(templates), choices.integer(0, 2**16)
    return suite.edge_case(c, template, lambda case: steps.declared(case, c), seed)


def _with_more_hazards(choices: Choices, case: Any, c: BaseCapabilities) -> Any:
    """Add about half of the hazards that apply, but none that could crash the process."""
    for name in c.usable_hazards(case):
        if case.HAZARDS[name].kind != "addresses" and choices.sometimes(2):
            changed = case.but(hazards=in_order(case.HAZARDS, {*case.hazards, name}))
            case = changed if steps.declared(changed, c) else case
    return case
