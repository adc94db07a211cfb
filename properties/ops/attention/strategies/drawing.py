"""How cases are drawn: shapes and settings, never tensor elements.

A layer is what a kernel is compiled for; a step is lengths, numbers and hazards for a layer. Each
starts from something that the backend declares, and keeps only the changes that leave it so.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import islice, product
from typing import Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.core.sizes import Sizes, allows
from kvgate.properties.checks.property import Property
from kvgate.properties.checks.registry import PROPERTIES

from .. import sizes
from ..capabilities import Capabilities
from ..case import DEFAULTS, Case
from ..features import CASE_FEATURES, RARE_FEATURES
from ..hazards import HAZARDS
from ..rules import LIFE_CYCLE_HAZARDS, OPERATION_FIELDS
from .features import with_feature, with_features

Seqs = tuple[tuple[int, int], ...]

_TILES = (8, 16, 32, 64, 128, 256)
USUAL_WINDOWS = (128, 256, 512, 1024, 4096)
_USUAL = {
    "dtype": ("bfloat16", "bfloat16", "float16"),
    "page_size": (16, 16, 32, 64, 128, 256, 544, 1),
    "head_size": (128, 128, 64, 256, 96),
    "gqa_ratio": (4, 1, 8, 2, 6, 7, 16),
    "kv_heads": (8, 8, 1, 2, 4),
}
_MAX_POOL = 2**22  # elements; filling and watching more would dominate a case's time


def in_order(known: Iterable[str], declared: Collection[str]) -> list[str]:
    return [name for name in known if name in declared]


def declared(case: Case, c: Capabilities) -> bool:
    return not (case.contradiction() or c.reasons_against(case))


@cache
def simplest_layers(c: Capabilities) -> list[Case]:
    """The simplest declared layer of each attention type, layout and cache dtype that has one."""
    return list(dict.fromkeys(each_simplest_layer(c)))


def each_simplest_layer(c: Capabilities) -> Iterator[Case]:
    layouts = [None, *in_order(vocabulary.LAYOUTS, {*c.other_layouts} - {c.layout})]
    kinds = product(
        in_order(vocabulary.ATTN_TYPES, c.attn_types),
        layouts,
        in_order(vocabulary.KV_DTYPES, {*c.kv_dtypes, "auto"}),
    )
    for attn_type, layout, kv_dtype in kinds:
        kind = Case(attn_type=attn_type, kv_heads=sizes.kv_heads_near(c, 1))
        kind = kind.but(layout=layout, kv_dtype=kv_dtype)
        shapes = product(
            in_order(vocabulary.DTYPES, c.dtypes), sizes.head_sizes(c), sizes.page_sizes(c)
        )
        shaped = (
            kind.but(dtype=dtype, head_size=head, page_size=page, gqa_ratio=sizes.gqa_ratios(c)[0])
            for dtype, head, page in shapes
        )
        if not kind.contradiction() and (not kind.paged or kv_dtype in c.kv_dtypes):
            layers = (with_features(layer, (), c) for layer in shaped)
            yield from islice((layer for layer in layers if declared(layer, c)), 1)


def weighted(properties: Iterable[str]) -> list[str]:
    """Each property, repeated in about its share of a check."""
    return [name for name in properties for _ in range(1 + PROPERTIES[name].cases // 30)]


def _sizes(choices: Choices, usual: tuple[int, ...], given: Sizes, universe: range) -> list[int]:
    """Mostly the sizes that are known to matter, and now and then any that is declared."""
    if choices.sometimes(6):
        others = given if isinstance(given, tuple) else [x for x in universe if allows(given, x)]
        return list(others or usual)
    return list(usual)


def layer(choices: Choices, capabilities: Capabilities, usual: bool = False) -> Case:
    """A layer that is declared. There must be one: see `simplest_layers`.

    A `usual` one has the sizes that served models have, wherever those are declared.
    """
    c, found = capabilities, _kind_of_layer(choices, capabilities)

    def keep(changed: Case) -> bool:
        nonlocal found
        if not declared(changed, c):
            return False
        found = changed
        return True

    def vary(field: str, options: Iterable[Any]) -> None:
        """Take a random option, or else the first after it that the rest of the layer allows."""
        options = list(_USUAL[field] if usual and field in _USUAL else options)
        first = choices.integer(0, len(options) - 1)
        any(keep(found.but(**{field: x})) for x in options[first:] + options[:first])

    vary("dtype", in_order(vocabulary.DTYPES, c.dtypes))
    if found.paged:
        vary("page_size", _sizes(choices, sizes.page_sizes(c), c.page_sizes, sizes.EVERY_PAGE))
    if found.value_size is None:
        vary("head_size", _sizes(choices, sizes.head_sizes(c), c.head_sizes, sizes.EVERY_HEAD))
    vary("gqa_ratio", _sizes(choices, sizes.gqa_ratios(c), c.gqa_ratios, sizes.EVERY_RATIO))
    light = found.page_size * found.head_size <= 2**14 and found.gqa_ratio <= 8
    listed = c.kv_heads if isinstance(c.kv_heads, tuple) else None
    vary("kv_heads", listed or ((1, 2, 2, 3, 4) if light else (1, 2)))
    for name in CASE_FEATURES:
        one_in = 8 if usual and name != "window" else 3
        if name in c.requires or (
            name in c.features and name not in RARE_FEATURES and choices.sometimes(one_in)
        ):
            keep(with_feature(found, name, c, choices))
    if c.variants and choices.sometimes(3):
        keep(with_feature(found, "variant", c, choices))
    # Half the layers have none of the rarer features. The others have one, and now and then more.
    rare = in_order(RARE_FEATURES, c.features)
    counts = (0, 0, 0, 1) if usual else (0, 1, 0, 1, 0, 2, 0, 4)
    count = choices.pick(counts) if rare else 0
    for name in in_order(rare, {choices.pick(rare) for _ in range(count)}):
        keep(with_feature(found, name, c, choices))
    for field in ("window", "chunk") if usual else ():
        if getattr(found, field):
            vary(field, USUAL_WINDOWS)
    return found


def layer_of(case: Case) -> Case:
    """The case without its step."""
    step = "property", "inputs", "scale", "k_scale", "v_scale", "seqs", "padding", "cached"
    return case.but(
        **{name: DEFAULTS[name] for name in (*step, "hazards", "seed", *OPERATION_FIELDS)}
    )


def _kind_of_layer(choices: Choices, c: Capabilities) -> Case:
    """One of the simplest layers: mostly a decoder, in the first layout."""
    options = simplest_layers(c)
    for field, usual, more in (
        ("attn_type", "decoder", 6),
        ("layout", None, 8),
        ("kv_dtype", "auto", 1),
    ):
        values = list(dict.fromkeys(getattr(option, field) for option in options))
        value = choices.pick(values + [usual] * more if usual in values else values)
        options = [option for option in options if getattr(option, field) == value]
    return options[0]


def _length(choices: Choices, units: Iterable[int], small: int) -> int:
    """Short, or next to a multiple of a page, a tile or the window, or anything."""
    kind = choices.integer(0, 4)
    if kind in (0, 4):
        return choices.integer(1, small if kind == 0 else 12 * small)
    return max(1, choices.pick(units) * choices.pick((1, 1, 2, 3)) + choices.pick((1, 0, -1, 2)))


def _sequence(choices: Choices, layer: Case, min_queries: int) -> tuple[int, int]:
    units = [*_TILES, *[layer.page_size] * 4, *[layer.window or layer.page_size] * 2]
    if layer.topk:
        units += [layer.topk * layer.topk_block] * 4
    if layer.cp_ranks > 1:
        units += [layer.cp_ranks * n for n in (layer.cp_interleave, layer.page_size)] * 2
    kind = choices.pick(("decode", "decode", "speculative", "prefill", "chunk"))
    if kind == "decode":
        queries = 1
    elif kind == "speculative":
        queries = choices.integer(2, 9)
    else:
        queries = _length(choices, [max(1, tile // layer.gqa_ratio) for tile in _TILES[1:5]], 6)
    queries = max(queries, min_queries)
    if kind == "prefill":
        return queries, queries
    # Either the whole length or the context before this step falls near an edge.
    length = _length(choices, units, 24)
    return queries, length + queries if kind != "decode" and choices.sometimes(2) else length


def adapted(seqs: Iterable[tuple[int, int]], layer: Case, capabilities: Capabilities) -> Seqs:
    """The nearest lengths that mean something for this layer and backend."""
    result = []
    for queries, keys in seqs:
        if not layer.paged:
            queries = keys = min(queries if queries > 1 else keys, 520)
        queries = min(queries, capabilities.max_query_len or queries)
        if not layer.paged:
            keys = queries
        elif layer.attn_type == "decoder" and keys:
            keys = max(keys, queries)
        idle_decode = capabilities.max_query_len == 1 and not queries
        if not idle_decode and (keys or "no_empty_rows" not in capabilities.assumes):
            result.append((queries, keys))
    return tuple(result)


def _affordable(case: Case, effort: int, recipe: Property) -> Case:
    """Cut the costliest sequence down until the case is cheap, keeping the lengths' remainders."""
    seqs = list(case.seqs)
    while (cut := case.but(seqs=tuple(seqs))).effort > effort or cut.pool_elements > _MAX_POOL:
        index = max(range(len(seqs)), key=lambda i: case.but(seqs=(seqs[i],)).effort)
        queries, keys = seqs[index]
        crowded = cut.pool_elements > _MAX_POOL and len(seqs) > recipe.min_seqs
        if queries > max(3, recipe.min_queries) and not crowded:
            fewer = queries // 2 + 1
            seqs[index] = fewer, fewer if keys == queries else keys
        elif sum(q > 0 < n for q, n in seqs) > recipe.min_seqs:
            seqs.pop(index)
        elif case.paged and keys > max(2 * case.page_size, 128):
            seqs[index] = queries, keys - keys // 2 // case.page_size * case.page_size
        else:
            break
    return case.but(seqs=tuple(seqs))


def hazards(
    choices: Choices, case: Case, capabilities: Capabilities, needs: str | None
) -> tuple[str, ...]:
    """Some that apply, and at least one of the kind `needs` if there is one."""
    usable = [n for n, h in HAZARDS.items() if h.applies(case) and not capabilities.waives(n)]
    chosen = set()
    # Each kind: one case in how many has it, and how many of its hazards at most.
    for kind, (one_in, most) in {"table": (2, 2), "strides": (3, 3), "other": (2, 2)}.items():
        if kind != needs and choices.sometimes(one_in):
            chosen |= _some(choices, usable, kind, most)
    if needs:
        chosen |= _some(choices, usable, needs, 1 if needs == "addresses" else 4)
    if case.topk and not choices.sometimes(4):
        chosen |= _some(choices, usable, "indices", 3)
    if case.paged and not choices.sometimes(5):
        chosen.add("shuffled_pages")
    return tuple(in_order(HAZARDS, chosen))


def _some(choices: Choices, usable: list[str], kind: str, most: int) -> set[str]:
    names = [name for name in usable if HAZARDS[name].kind == kind]
    return {choices.pick(names) for _ in range(most)} if names else set()


def lengths(
    choices: Choices,
    layer: Case,
    capabilities: Capabilities,
    min_seqs: int = 1,
    min_queries: int = 1,
) -> Seqs:
    count = max(min_seqs, choices.pick((1, 1, 2, 2, 3, 4, 6)))
    seqs = [_sequence(choices, layer, min_queries) for _ in range(count)]
    if choices.sometimes(4):
        idle = choices.pick([(1, 0), (0, 0), (0, seqs[0][1]), (1, 0), (2, 0)])
        seqs.insert(choices.integer(0, len(seqs)), idle)
    return adapted(seqs, layer, capabilities)


def step(
    choices: Choices, layer: Case, capabilities: Capabilities, property: str, effort: int
) -> Case:
    """A case of `property` for this layer, costing at most about `effort`."""
    recipe = PROPERTIES[property]
    seqs = lengths(choices, layer, capabilities, recipe.min_seqs, recipe.min_queries)
    # A write runs no attention, so its lengths cost little.
    effort *= 20 if property == "write" else 1
    return with_lengths(choices, layer, capabilities, property, seqs, effort)


def with_lengths(
    choices: Choices,
    layer: Case,
    capabilities: Capabilities,
    property: str,
    seqs: Seqs,
    effort: int | None = None,
) -> Case:
    """A case of `property` on these lengths, which are cut down if they cost more than `effort`."""
    recipe = PROPERTIES[property]
    unusable = {"near_cap": not layer.softcap, "loud_sinks": not layer.sinks}
    case = layer.but(
        property=property,
        seqs=seqs,
        inputs=choices.pick([name for name in recipe.inputs if not unusable.get(name)]),
        scale=choices.pick((None, None, 1.0, 0.05, 0.3)),
        **_scales(choices, layer),
        padding=choices.pick((0, 0, 1, 3, 17)),
        cached=layer.attn_type == "encoder_decoder" and choices.sometimes(2),
        seed=choices.integer(0, 2**16),
    )
    case = recipe.adjust(choices, case)
    if property == "indexer_topk" and not allows(capabilities.topk_sizes, case.index_topk):
        case = case.but(index_topk=choices.pick(sizes.topk_sizes(capabilities)))
    case = case if effort is None else _affordable(case, effort, recipe)
    if property == "indexer_topk":
        case = with_keys_to_choose_from(case)
    case = case.but(hazards=hazards(choices, case, capabilities, recipe.hazards))
    if (
        property in vocabulary.MERGES
        and case.seed % 2
        and not capabilities.waives("nan_empty_side")
    ):
        case = case.but(hazards=(*case.hazards, "nan_empty_side"))
    return case


def with_keys_to_choose_from(case: Case) -> Case:
    """Add a longer sequence to a case of the top-k, unless one has clearly more than k keys.

    Among k keys or fewer there is no choice to make, so any top-k would pass.
    """
    keys = case.index_topk + case.index_topk // 4 + 24
    if any(queries and n >= keys for queries, n in case.seqs):
        return case
    return case.but(seqs=[*case.seqs, (1, keys)])


def _scales(choices: Choices, layer: Case) -> dict[str, float]:
    names = ["k_scale"] if layer.latent else ["k_scale", "v_scale"]
    return {name: choices.pick(layer.usual_scales) for name in names}


def served(choices: Choices, layer: Case, capabilities: Capabilities) -> Case:
    """A case of the life cycle, but for its script."""
    usable = [name for name in LIFE_CYCLE_HAZARDS if not capabilities.waives(name)]
    return layer.but(
        property="life_cycle",
        inputs=choices.pick(PROPERTIES["life_cycle"].inputs),
        kv_heads=sizes.kv_heads_near(capabilities, min(layer.kv_heads, 2)),
        hazards=tuple(name for name in usable if choices.sometimes(3)),
        seed=choices.integer(0, 2**16),
        **_scales(choices, layer),
    )
