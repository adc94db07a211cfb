"""Draw one step for a layer: its lengths, its numbers and its hazards, but never tensor elements.

A layer is what a kernel is compiled for. Each draw starts from something that the backend declares,
and keeps only the changes after which that is still so.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from kvgate.core.choices import Choices
from kvgate.core.sizes import Sizes, allows
from kvgate.core.vocabulary import in_order
from kvgate.properties import operations
from kvgate.properties.property import Property
from kvgate.properties.spec.capabilities import BaseCapabilities
from kvgate.properties.spec.case import BaseCase, Seqs

C = TypeVar("C", bound=BaseCase)

TILES = (8, 16, 32, 64, 128, 256)
_MOST_ELEMENTS = 2**22  # Filling and watching more would take most of a case's time.
# For each kind of hazard: one case in how many has it, and how many of its hazards at most.
_HAZARD_ODDS = {"table": (2, 2), "strides": (3, 3), "other": (2, 2)}


def declared(case: BaseCase, c: BaseCapabilities) -> bool:
    return not (case.contradiction() or c.reasons_against(case))


@cache
def simplest_layers(c: BaseCapabilities) -> list[Any]:
    """Return the simplest declared layer of each kind. Contradictory capabilities have none."""
    return list(dict.fromkeys(operations.drawing_for(c).each_simplest_layer(c)))


def weighted(properties: Iterable[str]) -> list[str]:
    """Return each property, repeated in about the share that it has of a check."""
    shares = {name: 1 + operations.property_named(name).cases // 30 for name in properties}
    return [name for name, share in shares.items() for _ in range(share)]


def usual_or_any(choices: Choices, usual: Iterable[int], given: Sizes, every: range) -> list[int]:
    """Return the sizes that are known to matter, or now and then all that are declared."""
    if choices.sometimes(6):
        others = given if isinstance(given, tuple) else [x for x in every if allows(given, x)]
        return list(others or usual)
    return list(usual)


def varied(
    choices: Choices, layer: C, c: BaseCapabilities, field: str, options: Iterable[Any]
) -> C:
    """Return the layer with a random option, or else the next option that the layer allows."""
    options = list(options)
    first = choices.integer(0, len(options) - 1)
    changed = (layer.but(**{field: x}) for x in options[first:] + options[:first])
    return next((each for each in changed if declared(each, c)), layer)


def lengths(
    choices: Choices, layer: BaseCase, c: BaseCapabilities, min_seqs: int = 1, min_queries: int = 1
) -> Seqs:
    count = max(min_seqs, choices.pick((1, 1, 2, 2, 3, 4, 6)))
    seqs = [_sequence(choices, layer, c, min_queries) for _ in range(count)]
    if choices.sometimes(4):
        idle = choices.pick([(1, 0), (0, 0), (0, seqs[0][1]), (1, 0), (2, 0)])
        seqs.insert(choices.integer(0, len(seqs)), idle)
    return adapted(seqs, layer, c)


def _sequence(
    choices: Choices, layer: BaseCase, c: BaseCapabilities, min_queries: int
) -> tuple[int, int]:
    query_units, key_units = operations.drawing_for(c).units(layer)
    kind = choices.pick(("decode", "decode", "speculative", "prefill", "chunk"))
    if kind == "decode":
        queries = 1
    elif kind == "speculative":
        queries = choices.integer(2, 9)
    else:
        queries = _length(choices, query_units, 6)
    queries = max(queries, min_queries)
    if kind == "prefill":
        return queries, queries
    # Either the whole length falls near an edge, or the context before this step does.
    length = _length(choices, key_units, 24)
    return queries, length + queries if kind != "decode" and choices.sometimes(2) else length


def _length(choices: Choices, units: Iterable[int], small: int) -> int:
    """Return a short length, or one next to a multiple of a unit, or any length."""
    kind = choices.integer(0, 4)
    if kind in (0, 4):
        return choices.integer(1, small if kind == 0 else 12 * small)
    return max(1, choices.pick(units) * choices.pick((1, 1, 2, 3)) + choices.pick((1, 0, -1, 2)))


def adapted(seqs: Iterable[tuple[int, int]], layer: BaseCase, c: BaseCapabilities) -> Seqs:
    """Return the nearest lengths that mean something for this layer and this backend."""
    result, drawing = [], operations.drawing_for(c)
    for given in seqs:
        queries, keys = drawing.nearest_lengths(*given, layer, c.max_query_len)
        is_idle_decode = c.max_query_len == 1 and not queries
        if not is_idle_decode and (keys or "no_empty_rows" not in c.assumes):
            result.append((queries, keys))
    return tuple(result)


def hazards(
    choices: Choices, case: BaseCase, c: BaseCapabilities, needs: str | None
) -> tuple[str, ...]:
    """Return some hazards that apply to the case, with one of the kind `needs` if there is one."""
    usable, chosen = c.usable_hazards(case), set(case.hazards)

    def some(kind: str, most: int) -> set[str]:
        names = [name for name in usable if case.HAZARDS[name].kind == kind]
        return {choices.pick(names) for _ in range(most)} if names else set()

    for kind, (one_in, most) in _HAZARD_ODDS.items():
        if kind != needs and choices.sometimes(one_in):
            chosen |= some(kind, most)
    if needs:
        chosen |= some(needs, 1 if needs == "addresses" else 4)
    chosen |= operations.drawing_for(c).further_hazards(choices, case, some)
    return tuple(in_order(case.HAZARDS, chosen))


def step(choices: Choices, layer: C, c: BaseCapabilities, property: str, effort: int) -> C:
    """Return a case of a property for this layer, which costs at most about `effort`."""
    recipe = operations.property_named(property)
    seqs = lengths(choices, layer, c, recipe.min_seqs, recipe.min_queries)
    return with_lengths(
        choices, layer, c, property, seqs, effort * (20 if recipe.cheap_tokens else 1)
    )


def with_lengths(
    choices: Choices,
    layer: C,
    c: BaseCapabilities,
    property: str,
    seqs: Seqs,
    effort: int | None = None,
) -> C:
    """Return a case of a property on these lengths, cut down if they cost more than `effort`."""
    recipe, drawing = operations.property_named(property), operations.drawing_for(c)
    settings = drawing.step_settings(choices, layer, c, recipe.inputs or layer.INPUTS)
    case = layer.but(property=property, seqs=seqs, **settings, seed=choices.integer(0, 2**16))
    case = recipe.vary(choices, case, c)
    case = recipe.fit(choices, case if effort is None else _affordable(case, effort, recipe), c)
    return case.but(hazards=hazards(choices, case, c, recipe.hazards)).with_turn(case.seed)


def _affordable(case: C, effort: int, recipe: Property) -> C:
    """Cut the costliest sequence until the case is cheap. Lengths keep their place in a page."""
    seqs, page = list(case.seqs), case.page_length
    while (cut := case.but(seqs=seqs)).effort > effort or cut.elements > _MOST_ELEMENTS:
        index = max(range(len(seqs)), key=lambda i: case.but(seqs=[seqs[i]]).effort)
        queries, keys = seqs[index]
        is_crowded = cut.elements > _MOST_ELEMENTS and len(seqs) > recipe.min_seqs
        if queries > max(3, recipe.min_queries) and not is_crowded:
            fewer = queries // 2 + 1
            seqs[index] = fewer, fewer if keys == queries else keys
        elif sum(q > 0 and n > 0 for q, n in seqs) > recipe.min_seqs:
            seqs.pop(index)
        elif page and keys > max(2 * page, 128):
            seqs[index] = queries, keys - keys // 2 // page * page
        else:
            break
    return case.but(seqs=seqs)
