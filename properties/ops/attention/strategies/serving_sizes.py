"""Steps as servers run them: the usual layers, on batches of every size that a budget allows."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvgate.core.choices import Choices
from kvgate.core.vocabulary import BITWISE
from kvgate.properties import operations
from kvgate.properties.search import steps, suite
from kvgate.properties.search.drawing import Profile

from ..capabilities import Capabilities
from ..case import Case

Lengths = list[tuple[int, int]]
# A kind of batch draws lengths for a layer. Its last argument is how often they may double.
Kind = Callable[[Choices, Case, int], Lengths]

_MANY_ROWS = 2**16  # This is one more than a CUDA grid can have on its second or third axis.


class Budget(NamedTuple):
    effort: int
    elements: int  # the most elements in the pages, and in the queries
    written: int = 0  # the most tokens in a cache write


SMALL = Budget(effort=120, elements=2**20)
LONGER = Budget(effort=300, elements=2**21)
LONGER_ON_A_GPU = Budget(effort=3000, elements=2**22)
INTERPRETED = Budget(effort=1000, elements=2**22, written=2**10)
CPU = Budget(effort=2**15, elements=2**23 + 2**21, written=2**12)
GPU = Budget(effort=2**20, elements=2**24 + 2**23, written=2**13)


def cases(
    c: Capabilities, interpreted: bool, property: str, profile: Profile, seed: int
) -> list[Case]:
    """Return cases that are as large as the device can afford. An interpreter affords the least."""
    choices = Choices.seeded(f"{seed} {property} large")
    layers = suite.layers(c, profile, f"{seed} 0", usual=True)
    budget, rounds = INTERPRETED if interpreted else CPU, profile.repeats
    if profile.gpu:
        budget, rounds = GPU, 4 * profile.repeats
    if property == "write":
        return list(_large_writes(choices, layers, c, budget, 2 + rounds))
    if property == "plan":  # These are costly, since each is run for several layers.
        layers = layers if profile.gpu else layers[: 0 if interpreted else 2]
        return list(_planned_steps(choices, layers, c))
    if property in BITWISE:  # Unless the bits must agree, judging one large step shows as much.
        count = 3 * profile.repeats if property in c.bitwise and not interpreted else 0
        return list(itertools.islice(_crowded_steps(choices, layers, c, property), count))
    found = list(_large_steps(choices, layers, c, budget, rounds))
    if not interpreted:
        found += _many_rows(choices, layers, c, budget)
    count = rounds if interpreted else 8 + rounds
    return [*found, *windowed_steps(choices, layers, c, budget, count)]


def _log_uniform(choices: Choices, first: int, last: int) -> int:
    """Draw a length from 2^first up to 2^(last + 1). It is often next to a round number."""
    power = 2 ** choices.integer(first, last)
    length = choices.integer(power, 2 * power - 1)
    if choices.sometimes(3):
        return max(power, length - length % max(1, power // 4) + choices.pick((0, 1, -1)))
    return length


def _decodes(choices: Choices, count: int, last: int) -> Lengths:
    return [(1, _log_uniform(choices, 0, last)) for _ in range(count)]


def _unrelated(choices: Choices, layer: Case, doublings: int) -> Lengths:
    """Draw a few sequences whose lengths have nothing in common."""
    seqs = [(1, _log_uniform(choices, doublings + 2, doublings + 3))]
    seqs += _decodes(choices, choices.integer(0, 2), doublings + 3)
    if choices.sometimes(2):
        queries = _log_uniform(choices, max(1, doublings - 3), max(1, doublings - 1))
        seqs.append((queries, queries + choices.pick((0, _log_uniform(choices, 0, doublings + 2)))))
    return choices.shuffled(seqs)


def _related(choices: Choices, layer: Case, doublings: int) -> Lengths:
    """Draw requests that began together, and so are within a page or two of each other."""
    unit = choices.pick((layer.page_size, layer.page_size, 256))
    least = _log_uniform(choices, doublings, doublings + 2) + min(
        layer.window or 0, 2 ** (doublings + 3)
    )
    longest = least - least % unit + unit + choices.pick((0, 0, 1, -1))
    queries, behind = choices.pick((1, 1, 1, 2, 5)), min(longest - 1, 2 * max(8, layer.page_size))
    others = [longest - choices.integer(0, max(0, behind)) for _ in range(choices.integer(1, 3))]
    return choices.shuffled((queries, max(queries, keys)) for keys in (longest, *others))


def _chunked_prefill(choices: Choices, layer: Case, doublings: int) -> Lengths:
    queries = _log_uniform(choices, 10 + doublings // 2, 10 + (doublings + 1) // 2) + 2**10 * (
        doublings == 0
    )
    chunk = queries, queries + _log_uniform(choices, 12, 12 + doublings)
    return choices.shuffled([chunk, *_decodes(choices, choices.integer(0, 3), 8 + doublings)])


def _mixed_batch(choices: Choices, layer: Case, doublings: int) -> Lengths:
    seqs = _decodes(choices, choices.integer(200, 300 + 100 * doublings), 7 + doublings)
    for index in range(0, len(seqs), 24):
        queries = _log_uniform(choices, 1, 4 + doublings)
        seqs[index] = queries, queries + choices.pick((0, seqs[index][1]))
    return choices.shuffled(seqs)


def _many_prompts(choices: Choices, layer: Case, doublings: int) -> Lengths:
    lengths = (_log_uniform(choices, 2, 6 + doublings) for _ in range(choices.integer(20, 60)))
    return [(length, length) for length in lengths]


def _long_context(choices: Choices, layer: Case, doublings: int) -> Lengths:
    longest = choices.pick((1, 1, 4)), 2**17 + choices.integer(0, 2 ** (12 + 2 * doublings))
    return choices.shuffled([longest, *_decodes(choices, choices.integer(0, 2), 8 + doublings)])


def past_the_window(layer: Case) -> Lengths:
    """Return a prefill of several tiles, whose windows all start well inside the sequence."""
    reach, queries = layer.window or layer.chunk or 0, max(40, 450 // layer.gqa_ratio)
    return [(queries, reach + reach // 4 + queries + 37) if layer.paged else (2 * reach + 390,) * 2]


_LARGE_KINDS = (_chunked_prefill, _mixed_batch, _long_context, _many_prompts)


def _lighter(layer: Case, c: Capabilities) -> Iterator[Case]:
    """Yield the layer, and then the same layer with ever fewer and smaller heads."""
    yield layer
    options = {
        "kv_heads": (1, 2, 4),
        "gqa_ratio": c.values("gqa_ratio"),
        "head_size": () if layer.value_size else c.values("head_size"),
    }
    for field, values in options.items():
        for value in sorted(values, reverse=True):
            if value < getattr(layer, field) and steps.declared(layer.but(**{field: value}), c):
                yield (layer := layer.but(**{field: value}))


def _affordable(case: Case, budget: Budget) -> bool:
    queries = case.copies * case.tokens * case.heads * case.head_size
    return max(case.elements, queries) <= budget.elements and case.effort <= budget.effort


def _fitted(
    choices: Choices, layer: Case, c: Capabilities, kind: Kind, doublings: int, budget: Budget
) -> Case | None:
    """Return a step within the budget. The lengths are cut first, and then the heads."""
    for lighter in _lighter(layer, c):
        for fewer in range(doublings, -1, -1):
            seqs = steps.adapted(kind(choices, lighter, fewer), lighter, c)
            if _affordable(lighter.but(seqs=seqs), budget):
                return steps.with_lengths(choices, lighter, c, "serving_sizes", seqs)
    return None


def small_step(choices: Choices, layer: Case, c: Capabilities) -> Case:
    """Return a step that even an interpreter can afford."""
    case = _fitted(choices, layer, c, choices.pick((_unrelated, _related)), 9, SMALL)
    return case or steps.step(choices, layer, c, "serving_sizes", SMALL.effort)


def longer_step(choices: Choices, layer: Case, c: Capabilities, property: str, gpu: bool) -> Case:
    """Return a step of any property, with a prefill of several tiles or with a long context."""
    recipe, budget = operations.property_named(property), LONGER_ON_A_GPU if gpu else LONGER
    seqs = list(steps.lengths(choices, layer, c, recipe.min_seqs, recipe.min_queries))
    if choices.sometimes(2):
        queries = _log_uniform(choices, 5, 9 if gpu else 7)
        seqs.append((queries, queries + choices.pick((0, _log_uniform(choices, 4, 9)))))
    else:
        seqs.append((choices.pick((1, 1, 1, 3)), _log_uniform(choices, 8, 14 if gpu else 12)))
    adapted = steps.adapted(seqs, layer, c)
    affordable = (x for x in _lighter(layer, c) if _affordable(x.but(seqs=adapted), budget))
    return steps.with_lengths(choices, next(affordable, layer), c, property, adapted, budget.effort)


def of_layer(choices: Choices, layer: Case, c: Capabilities, gpu: bool) -> list[Case]:
    """Return a large batch and a prefill past a window, if the device can afford them."""
    budget = CPU if gpu else INTERPRETED
    kind = choices.pick(_LARGE_KINDS) if layer.paged else _many_prompts
    large = _fitted(choices, layer, c, kind, 3, budget)
    return [*([large] if large else []), *windowed_steps(choices, [layer], c, budget, 1)]


def _large_steps(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget, rounds: int
) -> Iterator[Case]:
    """Yield every kind of large batch that fits the budget, once in each round."""
    for kind in _LARGE_KINDS * rounds:
        suited = [x for x in layers if x.paged or kind is _many_prompts]
        if suited and (case := _fitted(choices, choices.pick(suited), c, kind, 3, budget)):
            yield case


def windowed_steps(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget, count: int
) -> Iterator[Case]:
    """Yield steps with windows of any size, whose edges fall anywhere in a kernel's tiles."""
    suited = [x for x in layers if steps.declared(x.but(window=2), c)]
    for layer in itertools.islice(itertools.cycle(choices.shuffled(suited)), count):
        layer = layer.but(window=_log_uniform(choices, 8, 10), kv_heads=c.kv_heads_near(1))
        # With the fewest heads in a group, a tile spans the most tokens.
        ungrouped = layer.but(gqa_ratio=c.values("gqa_ratio")[0])
        if choices.sometimes(2) and steps.declared(ungrouped, c):
            layer = ungrouped
        if case := _fitted(choices, layer, c, lambda _, x, __: past_the_window(x), 0, budget):
            yield case.but(inputs="census")


def _planned_steps(choices: Choices, layers: list[Case], c: Capabilities) -> Iterator[Case]:
    """Yield steps with more units of work than a GPU has SMs, so that a plan must share them."""
    for layer, kind in zip(layers, itertools.cycle((_mixed_batch, _many_prompts))):
        if case := _fitted(choices, layer, c, kind if layer.paged else _many_prompts, 1, CPU):
            yield case.but(property="plan", inputs="keyed_census")


def _crowded_steps(
    choices: Choices, layers: list[Case], c: Capabilities, property: str
) -> Iterator[Case]:
    """Yield batches that fill a GPU, as a launcher then shares out its work in another way.

    There is one for each type of attention, with a window and without.
    """
    suited = filter(operations.property_named(property).suits, layers)
    by_kind = {(x.attn_type, bool(x.window)): x for x in sorted(suited, key=_window_size)}
    for layer in sorted(by_kind.values(), key=lambda layer: not layer.paged):
        kind = _mixed_batch if layer.paged else _many_prompts
        if case := _fitted(choices, layer, c, kind, 2, CPU):
            yield case.but(property=property, inputs="randn")


def _window_size(layer: Case) -> int:
    return layer.window or 0


def _many_rows(choices: Choices, layers: list[Case], c: Capabilities, budget: Budget) -> list[Case]:
    """Return prefills and decodes of more than 2^16 rows, as copies of a small batch."""
    suited = [layer for layer in layers if not layer.but(copies=2).contradiction()]

    def fitting(seqs: Lengths) -> Iterator[Case]:
        for layer in (x for usual in choices.shuffled(suited) for x in _lighter(usual, c)):
            adapted = steps.adapted(seqs, layer, c)
            case = steps.with_lengths(choices, layer, c, "serving_sizes", adapted)
            case = case.but(copies=_MANY_ROWS // case.tokens + 1, inputs="keyed_census")
            if _affordable(case, budget):
                yield case

    prefills, decodes = [(40, 40), (24, 50)], [(1, 2), (1, 19), (1, 5)]
    batches = [decodes] if c.max_query_len == 1 else [prefills, decodes]
    return [case for seqs in batches for case in itertools.islice(fitting(seqs), 1)]


def _large_writes(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget, count: int
) -> Iterator[Case]:
    """Yield the writes of long prefills, on the layers that have the most KV heads."""
    last = budget.written.bit_length() - 2
    cached = [layer for layer in layers if layer.paged and not layer.shares_cache]
    suited = sorted(cached, key=lambda layer: -layer.kv_heads)[: max(1, len(cached) // 3)]
    for _ in range(count if suited else 0):
        layer, tokens = choices.pick(suited), _log_uniform(choices, 9, last)
        seqs = [(tokens, tokens + choices.integer(0, 100))]
        if c.max_query_len:
            seqs = [(c.max_query_len, 5)] * min(2**10, tokens // c.max_query_len + 1)
        for lighter in _lighter(layer, c):
            if _affordable(lighter.but(seqs=seqs), budget._replace(effort=2**30)):
                adapted = steps.adapted(seqs, lighter, c)
                yield steps.with_lengths(choices, lighter, c, "write", adapted)
                break
