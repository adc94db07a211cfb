"""The cases that a pass depends on: one for each requirement that the declaration has room for."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.core.sizes import Sizes
from kvgate.properties.checks.registry import PROPERTIES
from kvgate.properties.ops.attention import sizes
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features import CASE_FEATURES
from kvgate.properties.ops.attention.features.packed_rows import format_from
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.strategies import drawing, serving
from kvgate.properties.ops.attention.strategies.drawing import in_order
from kvgate.properties.spec import coverage
from kvgate.properties.spec.coverage import Requirement

_MOST_LISTED = 128  # sizes that are each required; a longer list is sampled
_ATTEMPTS = 60  # random layers, when the backend refuses the plainer ones


class Required(NamedTuple):
    cases: list[Case]
    requirements: dict[Requirement, str]  # each with the backend's reason, if it refuses them all


def required(
    c: Capabilities,
    refusal: Callable[[Case], str | None],
    property: str,
    every_value: bool,
    layers: list[Case],
) -> Required:
    """Cases are made of `layers` where possible, since those are compiled anyway."""
    kinds: dict[str, Capabilities] = {coverage.LONG: c, coverage.ANY: c}
    if property in ("life_cycle", "addressing"):  # their lengths are not what they are about
        del kinds[coverage.LONG]
    if every_value:
        kinds |= dict.fromkeys((coverage.LONG_PREFILL, coverage.PREFILL, coverage.BATCH), c)
        kinds |= _narrowed_to_each_value(c)
    if property == "indexer_topk":
        kinds |= {
            f"topk {k}": dataclasses.replace(c, topk_sizes=[k]) for k in _listed(c.topk_sizes)
        }
    layers = sorted(layers, key=lambda x: (len(x.features), x.heads * x.head_size, x.page_size))
    found, met = Required([], {}), set[Requirement]()
    for kind, narrowed in kinds.items():
        wanted = Requirement(property, kind)
        for case in () if wanted in met else _candidates(wanted, c, narrowed, layers):
            if reason := refusal(case):
                found.requirements.setdefault(wanted, f"refused ({reason})")
            else:
                found.cases.append(case)
                met |= coverage.met_by(case)
                break
        if wanted in met:
            found.requirements[wanted] = ""
    return found


@cache
def first_case(c: Capabilities, property: str) -> Case | None:
    """Return the simplest declared case of a property, or None if the declaration allows none."""
    return next(_candidates(Requirement(property, coverage.ANY), c, c, []), None)


@cache
def never_judged(c: Capabilities, applicable: tuple[str, ...]) -> str | None:
    """Return a message if something is declared that no case of these properties can have."""
    return _operation_without_a_case(c, applicable) or _value_without_a_case(c, applicable)


def _operation_without_a_case(c: Capabilities, properties: Collection[str]) -> str | None:
    for name in in_order(vocabulary.OPERATIONS, properties):
        if first_case(c, name) is None:
            return (
                f'"{name}" is declared, but the other capabilities allow no case of it, so it '
                "would never be judged: declare it in a backend of its own"
            )
    return None


def _value_without_a_case(c: Capabilities, properties: Collection[str]) -> str | None:
    judging = ["visibility"] if "visibility" in properties else properties
    has_cache = any(name in c.attn_types for name in vocabulary.CACHED)
    for kind, narrowed in _narrowed_to_each_value(c).items():
        if kind == "kv_dtype auto" and not has_cache:  # the default, which nobody declared
            continue
        wanted = (Requirement(name, kind) for name in judging)
        if not any(next(_candidates(each, c, narrowed, []), None) for each in wanted):
            return (
                f"{kind.removeprefix('features ')} is declared, but the other capabilities allow "
                "no case with it, so it would never be judged"
            )
    return None


def _listed(declared: Sizes) -> tuple[int, ...]:
    """Return the sizes that are declared one by one, unless there are too many to require."""
    return declared if isinstance(declared, tuple) and len(declared) <= _MOST_LISTED else ()


def unsampled(c: Capabilities) -> list[str]:
    """A note for each list of sizes that is too long to test whole."""
    lists = {name: getattr(c, name) for name in ("page_sizes", "head_sizes", "gqa_ratios")}
    return [
        f"only a sample of the {len(values):,} declared {name} is checked"
        for name, values in lists.items()
        if isinstance(values, tuple) and len(values) > _MOST_LISTED
    ]


def _narrowed_to_each_value(c: Capabilities) -> dict[str, Capabilities]:
    """For each value that is declared by name, the capabilities whose cases all have it."""
    changes: dict[str, dict[str, Any]] = {}
    named = {
        "attn_type": in_order(vocabulary.ATTN_TYPES, c.attn_types),
        "dtype": in_order(vocabulary.DTYPES, c.dtypes),
        "kv_dtype": in_order(vocabulary.KV_DTYPES, c.kv_dtypes),
    }
    for field, names in named.items():
        changes |= {f"{field} {name}": {f"{field}s": [name]} for name in names}
    for field in ("page_size", "head_size", "gqa_ratio"):
        if isinstance(listed := getattr(c, f"{field}s"), tuple):
            values = listed if len(listed) <= _MOST_LISTED else getattr(sizes, f"{field}s")(c)
            changes |= {f"{field} {value}": {f"{field}s": [value]} for value in values}
    for count in c.kv_heads if isinstance(c.kv_heads, tuple) else ():
        changes[f"kv_heads {count}"] = {"kv_heads": [count]}
    for name in in_order(vocabulary.LAYOUTS, {*c.other_layouts} - {c.layout}):
        changes[f"layout {name}"] = {"other_layouts": [name]}
    for f in map(format_from, c.row_formats):
        changes[f"row_format {f.name}"] = {
            "row_formats": [f],
            "requires": {*c.requires, "packed_rows"},
        }
    for field, feature in (("topk_sizes", "token_sparse"), ("topk_blocks", "block_sparse")):
        for value in _listed(getattr(c, field)) if feature in c.features else ():
            name = "topk" if field == "topk_sizes" else "topk_block"
            changes[f"{name} {value}"] = {field: [value], "requires": {*c.requires, feature}}
    changes |= {f"variant {name}": {"variants": [name]} for name in c.variants}
    for name in in_order(CASE_FEATURES, c.features):
        changes[f"features {name}"] = {"requires": {*c.requires, name}}
    for name, field in (("uneven_heads", "uneven_sizes"), ("mla", "latent_sizes")):
        for key, value in getattr(c, field) if name in c.features else ():
            change = {"requires": {*c.requires, name}, field: [(key, value)]}
            changes[f"head_sizes {key}/{value}"] = change
    return {kind: dataclasses.replace(c, **change) for kind, change in changes.items()}


def _candidates(
    wanted: Requirement, c: Capabilities, narrowed: Capabilities, layers: list[Case]
) -> Iterator[Case]:
    """Declared cases that meet a requirement, the cheapest first."""
    choices, recipe = Choices.seeded(" ".join(wanted)), PROPERTIES[wanted.property]

    def every_layer() -> Iterator[Case]:
        yield from (layer for layer in layers if not narrowed.reasons_against(layer))
        yield from drawing.each_simplest_layer(narrowed)
        for _ in range(_ATTEMPTS if drawing.simplest_layers(narrowed) else 0):
            yield drawing.layer(choices, narrowed)

    for layer in filter(recipe.suits, every_layer()):
        for case in _cases(choices, layer, c, wanted, sizes.topk_sizes(narrowed)[0]):
            if wanted in coverage.met_by(case) and drawing.declared(case, c):
                yield case


def _cases(
    choices: Choices, layer: Case, c: Capabilities, wanted: Requirement, topk: int
) -> Iterator[Case]:
    property, recipe = wanted.property, PROPERTIES[wanted.property]
    if property == "life_cycle":
        yield serving.life_cycle(choices, layer, c)
        return
    keys, queries = coverage.long_length(layer) + 2, coverage.TILE_OF_QUERIES + 2
    lengths = [[(2, keys), (1, 9)], [(1, keys), (1, 9)], [(2, keys), (2, 9)], [(1, keys)]]
    if property == "split_merge":
        lengths = [[(1, keys)]]
    elif property in vocabulary.WRITES or wanted.kind == coverage.LONG_PREFILL:
        lengths = [[(queries, keys)], *lengths, [(queries, queries)]]
    lengths += [
        [(keys, keys), (9, 9)],
        [(keys, keys)],
        [(2, 9), (2, 5)],
        [(1, 9), (1, 5)],
        [(1, 2)],
    ]
    plain = layer.but(property=property, inputs=recipe.inputs[0])
    if plain.kv_dtype == "int8" and plain.scaling != "token_head":
        plain = plain.but(k_scale=0.037, v_scale=1.0 if plain.latent else 0.0625)
    for seqs in (seqs for seqs in lengths if len(seqs) >= recipe.min_seqs):
        case = plain.but(seqs=drawing.adapted(seqs, layer, c))
        if property in ("compress", "merge_ranks") and case.seqs:
            case = recipe.adjust(choices, case)
        if property == "rope_write" and case.head_size % 2:  # only pairs of channels rotate
            case = case.but(rotary_size=max(2, case.head_size - 1))
        if property == "indexer_topk":
            case = drawing.with_keys_to_choose_from(case.but(index_topk=topk))
        if case.max_query_len >= recipe.min_queries:
            usable = [n for n, h in HAZARDS.items() if h.applies(case) and not c.waives(n)]
            needed = [name for name in usable if HAZARDS[name].kind == recipe.hazards][:1]
            if needed or property != "addressing":
                yield case.but(hazards=in_order(usable, {"shuffled_pages", *needed}))
