"""The cases that a pass depends on: one for each requirement that the declaration has room for."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from kvgate.core.choices import Choices
from kvgate.properties import operations
from kvgate.properties.search import steps
from kvgate.properties.spec import coverage
from kvgate.properties.spec.capabilities import MOST_LISTED, BaseCapabilities
from kvgate.properties.spec.coverage import Requirement

_ATTEMPTS = 60  # This many random layers are tried, if the backend refuses the plainer ones.


class Required(NamedTuple):
    cases: list[Any]
    requirements: dict[Requirement, str]  # each with the backend's reason, if it refuses them all


def required(
    c: BaseCapabilities,
    refusal: Callable[[Any], str | None],
    property: str,
    every_value: bool,
    layers: list[Any],
) -> Required:
    """Return a property's requirements and their cases, on `layers` wherever that is possible."""
    recipe = operations.property_named(property)
    kinds: dict[str, dict[str, Any]] = {coverage.LONG: {}} if recipe.needs_long_case else {}
    kinds[coverage.ANY] = {}
    if every_value:
        kinds |= {kind: {} for kind in (coverage.LONG_PREFILL, coverage.PREFILL, coverage.BATCH)}
        kinds |= c.each_value()
    layers = sorted(layers, key=lambda layer: (len(layer.features), layer.elements))
    found, met = Required([], {}), set[Requirement]()
    for kind, changes in (kinds | recipe.each_value(c)).items():
        wanted, narrowed = Requirement(property, kind), dataclasses.replace(c, **changes)
        for case in () if wanted in met else _candidates(wanted, c, narrowed, layers):
            if reason := refusal(case):
                found.requirements.setdefault(wanted, f"refused ({reason})")
            else:
                found.cases.append(case)
                met |= coverage.met_by(case)
                break
        if wanted in met:
            found.requirements[wanted] = ""
    for event, case in operations.drawing_for(c).staged(c).items():
        reason = refusal(case)
        wanted = Requirement(property, event, is_event=True)
        found.requirements[wanted] = f"refused ({reason})" if reason else ""
        found.cases.extend([] if reason else [case])
    return found


@cache
def first_case(c: BaseCapabilities, property: str) -> Any:
    """Return the simplest declared case of a property, or None if the declaration allows none."""
    return next(_candidates(Requirement(property, coverage.ANY), c, c, []), None)


@cache
def never_judged(c: BaseCapabilities, applicable: tuple[str, ...]) -> str | None:
    """Return a message if something is declared that no case of these properties can have."""
    for name in applicable:
        if operations.owner_of(name).is_a_feature and first_case(c, name) is None:
            return (
                f'"{name}" is declared, but the other capabilities allow no case of it, so it '
                "would never be judged: declare it in a backend of its own"
            )
    for kind, changes in c.each_value().items():
        wanted = (Requirement(name, kind) for name in operations.must_cover_each_value(applicable))
        narrowed = dataclasses.replace(c, **changes)
        if not any(next(_candidates(each, c, narrowed, []), None) for each in wanted):
            return (
                f"{kind.removeprefix('features ')} is declared, but the other capabilities allow "
                "no case with it, so it would never be judged"
            )
    return None


def unsampled(c: BaseCapabilities) -> list[str]:
    """Return a note for each list of sizes that is too long to test whole."""
    return [
        f"only a sample of the {len(sizes):,} declared {name} is checked"
        for name in c.sized_fields()
        if isinstance(sizes := getattr(c, name), tuple) and len(sizes) > MOST_LISTED
    ]


def _candidates(
    wanted: Requirement, c: BaseCapabilities, narrowed: BaseCapabilities, layers: list[Any]
) -> Iterator[Any]:
    """Yield the declared cases that meet a requirement, the cheapest first."""
    choices, drawing = Choices.seeded(f"{wanted.property} {wanted.kind}"), operations.drawing_for(c)

    def every_layer() -> Iterator[Any]:
        yield from (layer for layer in layers if not narrowed.reasons_against(layer))
        yield from drawing.each_simplest_layer(narrowed)
        for _ in range(_ATTEMPTS if steps.simplest_layers(narrowed) else 0):
            yield drawing.layer(choices, narrowed)

    for layer in filter(operations.property_named(wanted.property).suits, every_layer()):
        for case in _cases(
            choices, drawing.plain(choices, layer, c, wanted.property), narrowed, wanted
        ):
            if wanted in coverage.met_by(case) and steps.declared(case, c):
                yield case.with_turn(case.seed)


def _cases(choices: Choices, plain: Any, c: BaseCapabilities, wanted: Requirement) -> Iterator[Any]:
    """Yield a plain case at several lengths, since a backend may refuse some of them."""
    if plain.steps():
        yield plain
        return
    recipe = operations.property_named(wanted.property)
    keys, queries = coverage.long_length(plain) + 2, coverage.TILE_OF_QUERIES + 2
    lengths = [[(2, keys), (1, 9)], [(1, keys), (1, 9)], [(2, keys), (2, 9)], [(1, keys)]]
    if recipe.cheap_tokens or wanted.kind == coverage.LONG_PREFILL:
        lengths = [[(queries, keys)], *lengths, [(queries, queries)]]
    lengths += [
        [(keys, keys), (9, 9)],
        [(keys, keys)],
        [(2, 9), (2, 5)],
        [(1, 9), (1, 5)],
        [(1, 2)],
    ]
    for seqs in (seqs for seqs in lengths if len(seqs) >= recipe.min_seqs):
        case = recipe.fit(choices, plain.but(seqs=steps.adapted(seqs, plain, c)), c)
        usable = c.usable_hazards(case)
        needed = [name for name in usable if case.HAZARDS[name].kind == recipe.hazards][:1]
        if case.max_query_len >= recipe.min_queries and (needed or recipe.hazards != "addresses"):
            yield case.but(hazards=[x for x in usable if x in needed or x.startswith("shuffled")])
