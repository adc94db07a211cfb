"""Steps as servers run them: the usual layers, on batches of every size that a budget allows."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvgate.core.choices import Choices
from kvgate.properties.search import steps

from ..capabilities import Capabilities
from ..case import Case
from . import drawing

Lengths = list[tuple[int, int]]
# Draws a batch for a layer. The last argument is how many octaves it may span above its least.
Kind = Callable[[Choices, Case, int], Lengths]

_ROWS = 2**16  # one more than CUDA's grids have on their second and third axes


class Budget(NamedTuple):
    effort: int
    elements: int  # in the pages, and in the queries
    written: int = 0  # tokens of a cache write


SMALL = Budget(effort=120, elements=2**20)
INTERPRETED = Budget(effort=1000, elements=2**22, written=2**10)
CPU = Budget(effort=2**15, elements=2**23 + 2**21, written=2**12)
GPU = Budget(effort=2**20, elements=2**24 + 2**23, written=2**13)


def _in_an_octave(choices: Choices, first: int, last: int) -> int:
    """From 2^first to 2^(last + 1), each octave as likely, and often next to a round number."""
    power = 2 ** choices.integer(first, last)
    length = choices.integer(power, 2 * power - 1)
    if choices.sometimes(3):
        return max(power, length - length % max(1, power // 4) + choices.pick((0, 1, -1)))
    return length


def _decodes(choices: Choices, count: int, last: int) -> Lengths:
    return [(1, _in_an_octave(choices, 0, last)) for _ in range(count)]


def _few(choices: Choices, layer: Case, room: int) -> Lengths:
    """A few sequences whose lengths have nothing in common."""
    seqs = [(1, _in_an_octave(choices, room + 2, room + 3))]
    seqs += _decodes(choices, choices.integer(0, 2), room + 3)
    if choices.sometimes(2):
        queries = _in_an_octave(choices, max(1, room - 3), max(1, room - 1))
        seqs.append((queries, queries + choices.pick((0, _in_an_octave(choices, 0, room + 2)))))
    return choices.shuffled(seqs)


def _related(choices: Choices, layer: Case, room: int) -> Lengths:
    """Requests that began together, and so are within a page or two of each other."""
    unit = choices.pick((layer.page_size, layer.page_size, 256))
    least = _in_an_octave(choices, room, room + 2) + min(layer.window or 0, 2 ** (room + 3))
    longest = least - least % unit + unit + choices.pick((0, 0, 1, -1))
    queries, behind = choices.pick((1, 1, 1, 2, 5)), min(longest - 1, 2 * max(8, layer.page_size))
    others = [longest - choices.integer(0, max(0, behind)) for _ in range(choices.integer(1, 3))]
    return choices.shuffled((queries, max(queries, keys)) for keys in (longest, *others))


def _chunked_prefill(choices: Choices, layer: Case, room: int) -> Lengths:
    queries = _in_an_octave(choices, 10 + room // 2, 10 + (room + 1) // 2) + 2**10 * (room == 0)
    chunk = queries, queries + _in_an_octave(choices, 12, 12 + room)
    return choices.shuffled([chunk, *_decodes(choices, choices.integer(0, 3), 8 + room)])


def _mixed_batch(choices: Choices, layer: Case, room: int) -> Lengths:
    seqs = _decodes(choices, choices.integer(200, 300 + 100 * room), 7 + room)
    for index in range(0, len(seqs), 24):
        queries = _in_an_octave(choices, 1, 4 + room)
        seqs[index] = queries, queries + choices.pick((0, seqs[index][1]))
    return choices.shuffled(seqs)


def _many_prompts(choices: Choices, layer: Case, room: int) -> Lengths:
    lengths = (_in_an_octave(choices, 2, 6 + room) for _ in range(choices.integer(20, 60)))
    return [(length, length) for length in lengths]


def _long_context(choices: Choices, layer: Case, room: int) -> Lengths:
    longest = choices.pick((1, 1, 4)), 2**17 + choices.integer(0, 2 ** (12 + 2 * room))
    return choices.shuffled([longest, *_decodes(choices, choices.integer(0, 2), 8 + room)])


def past_the_window(layer: Case) -> Lengths:
    """Several tiles of queries, whose windows all start well inside the sequence."""
    reach, queries = layer.window or layer.chunk or 0, max(40, 450 // layer.gqa_ratio)
    return [(queries, reach + reach // 4 + queries + 37) if layer.paged else (2 * reach + 390,) * 2]


def _at_the_window(choices: Choices, layer: Case, room: int) -> Lengths:
    """Requests that just fill the window or chunk, or have outgrown it by a few tiles at most."""
    reach, queries = layer.window or layer.chunk or 0, choices.pick((1, 1, 1, 4))
    beyond = [-1, 0, 1, *(_in_an_octave(choices, 1, 6) for _ in range(2**room))]
    return choices.shuffled((queries, max(1, reach + keys)) for keys in beyond)


_LARGE = (_chunked_prefill, _mixed_batch, _long_context, _many_prompts)


def _lighter(layer: Case, c: Capabilities) -> Iterator[Case]:
    """The layer, and then the same with ever fewer and smaller heads."""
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
    choices: Choices, layer: Case, c: Capabilities, kind: Kind, room: int, budget: Budget
) -> Case | None:
    """The lengths give way first, as far as the kind of batch allows, and then the heads."""
    for lighter in _lighter(layer, c):
        for octaves in range(room, -1, -1):
            seqs = steps.adapted(kind(choices, lighter, octaves), lighter, c)
            if _affordable(lighter.but(seqs=seqs), budget):
                return steps.with_lengths(choices, lighter, c, "serving_sizes", seqs)
    return None


def small_step(choices: Choices, layer: Case, c: Capabilities) -> Case:
    """One that even an interpreter can afford."""
    case = _fitted(choices, layer, c, choices.pick((_few, _related)), 9, SMALL)
    return case or steps.step(choices, layer, c, "serving_sizes", SMALL.effort)


def large_steps(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget, rounds: int
) -> Iterator[Case]:
    """In each round, every kind of large batch that fits the budget."""
    for kind in _LARGE * rounds:
        suited = [x for x in layers if x.paged or kind is _many_prompts]
        if suited and (case := _fitted(choices, choices.pick(suited), c, kind, 3, budget)):
            yield case


def windowed_steps(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget, count: int
) -> Iterator[Case]:
    """With windows of any size, so that both their edges fall anywhere in a kernel's tiles."""
    suited = [x for x in layers if steps.declared(x.but(window=2), c)]
    for layer in itertools.islice(itertools.cycle(choices.shuffled(suited)), count):
        layer = layer.but(window=_in_an_octave(choices, 8, 10), kv_heads=c.kv_heads_near(1))
        ungrouped = layer.but(
            gqa_ratio=c.values("gqa_ratio")[0]
        )  # a tile then spans the most tokens
        if choices.sometimes(2) and steps.declared(ungrouped, c):
            layer = ungrouped
        if case := _fitted(choices, layer, c, lambda _, x, __: past_the_window(x), 0, budget):
            yield case.but(inputs="census")


def steps_at_the_window(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget
) -> Iterator[Case]:
    """Each layer that can have a window, with so many decodes that their keys may stay unsplit."""
    for layer in layers:
        if not (layer.window or layer.chunk):
            layer = layer.but(window=choices.pick(drawing.USUAL_WINDOWS))
        if not (layer.paged and steps.declared(layer, c)):
            continue
        if case := _fitted(choices, layer, c, _at_the_window, 8, budget):
            yield case.but(inputs="census")


def planned_steps(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget
) -> Iterator[Case]:
    """With more units of work than a GPU has multiprocessors, so that a plan must hand them out."""
    for layer, kind in zip(layers, itertools.cycle((_mixed_batch, _many_prompts))):
        if case := _fitted(choices, layer, c, kind if layer.paged else _many_prompts, 1, budget):
            yield case.but(property="plan", inputs="keyed_census")


def many_rows(choices: Choices, layers: list[Case], c: Capabilities, budget: Budget) -> list[Case]:
    """More than 2^16 rows, of prefills and of decodes, as copies of a small batch."""
    suited = [layer for layer in layers if not layer.but(copies=2).contradiction()]

    def fitting(seqs: Lengths) -> Iterator[Case]:
        for layer in (x for usual in choices.shuffled(suited) for x in _lighter(usual, c)):
            adapted = steps.adapted(seqs, layer, c)
            case = steps.with_lengths(choices, layer, c, "serving_sizes", adapted)
            case = case.but(copies=_ROWS // case.tokens + 1, inputs="keyed_census")
            if _affordable(case, budget):
                yield case

    prefills, decodes = [(40, 40), (24, 50)], [(1, 2), (1, 19), (1, 5)]
    batches = [decodes] if c.max_query_len == 1 else [prefills, decodes]
    return [case for seqs in batches for case in itertools.islice(fitting(seqs), 1)]


def large_writes(
    choices: Choices, layers: list[Case], c: Capabilities, budget: Budget, count: int
) -> Iterator[Case]:
    """Of a long prefill, with as many KV heads as any of the layers has."""
    last = budget.written.bit_length() - 2
    cached = [layer for layer in layers if layer.paged and not layer.shares_cache]
    suited = sorted(cached, key=lambda layer: -layer.kv_heads)[: max(1, len(cached) // 3)]
    for _ in range(count if suited else 0):
        layer, tokens = choices.pick(suited), _in_an_octave(choices, 9, last)
        seqs = [(tokens, tokens + choices.integer(0, 100))]
        if c.max_query_len:
            seqs = [(c.max_query_len, 5)] * min(2**10, tokens // c.max_query_len + 1)
        for lighter in _lighter(layer, c):
            if _affordable(lighter.but(seqs=seqs), budget._replace(effort=2**30)):
                yield steps.with_lengths(
                    choices, lighter, c, "write", steps.adapted(seqs, lighter, c)
                )
                break
