"""Cases that a target's own kernels ask for: on their tiles' edges, and down their rare paths.

Each is a variation of a case that has passed, so it most likely goes the same way.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from kvgate.core.choices import Choices
from kvgate.core.launches import Trace
from kvgate.properties.search import steps

from ..capabilities import Capabilities
from ..case import Case

Traced = tuple[Case, Trace]

_OFFSETS = (0, 1, -1, 2, -2)
_MOST_AIMED = 8  # branches that never ran, for each property


def on_tile_edges(
    choices: Choices, traced: list[Traced], c: Capabilities, property: str, effort: int, gpu: bool
) -> Iterator[Case]:
    """Endless. By turns they go to the kernel and to the branch that have had the fewest cases."""
    kernels: dict[str, list[Traced]] = {}
    branches: dict[str, list[Traced]] = {}
    for each in traced:
        for name in each[1].kernels:
            kernels.setdefault(name, []).append(each)
        for place in each[1].taken:
            branches.setdefault(place, []).append(each)
    counts = Counter({name: len(some) for name, some in (kernels | branches).items()})
    layers = {name: _by_layer(some, effort) for name, some in (kernels | branches).items()}
    varied = Counter[object]()
    for ways in itertools.cycle(filter(None, (kernels, branches))):
        some = layers[min(ways, key=counts.__getitem__)]
        # One way is compiled anew for each layer, so take a layer that has been varied little.
        drawn = [choices.pick(choices.pick(some)) for _ in range(3)]
        case, trace = min(drawn, key=lambda each: varied[each[0].layer])
        counts.update([*trace.kernels, *trace.taken])
        varied[case.layer] += 1
        units = sorted({x for constants in trace.kernels.values() for x in constants}) or [64]
        layer = _layer(choices, case.without_step(), c, units, 12 if gpu else 3)
        count = choices.pick((2, 4, 8, 16) if gpu else (1, 2, 3))
        models = sorted(case.seqs, key=lambda seq: -seq[0])[:1]
        models += [choices.pick(case.seqs) for _ in range(count - 1)]
        seqs = choices.shuffled(_sequence(choices, layer, seq, units) for seq in models)
        yield steps.with_lengths(choices, layer, c, property, steps.adapted(seqs, layer, c), effort)


def _by_layer(traced: list[Traced], effort: int) -> list[list[Traced]]:
    """Only those within `effort`, if there are any."""
    layers: dict[object, list[Traced]] = {}
    for each in [x for x in traced if x[0].effort <= effort] or traced:
        layers.setdefault(each[0].layer, []).append(each)
    return list(layers.values())


def _near(choices: Choices, length: int, units: list[int]) -> int:
    """On or next to a multiple of a tile, or of a split of several, not far from `length`."""
    multiples = [a * b for a in units for b in units if a * b <= length]
    unit = choices.pick([x for x in units if x <= 2 * length + 64] or [length])
    unit = choices.pick(multiples) if multiples and choices.sometimes(4) else unit
    count = max(1, length // unit + choices.pick((0, 1, 0, -1)))
    return max(1, count * unit + choices.pick(_OFFSETS))


def _layer(choices: Choices, layer: Case, c: Capabilities, units: list[int], one_in: int) -> Case:
    """Now and then with its window or its heads on a tile's edge, which may cost a compilation."""
    changed = layer
    if layer.window and choices.sometimes(one_in // 3 + 1):
        changed = layer.but(window=_near(choices, layer.window, units))
    elif choices.sometimes(2 * one_in):
        field = choices.pick(("gqa_ratio", "gqa_ratio", "kv_heads"))
        heads = _near(choices, 1, [unit for unit in units if unit <= 64] or [8])
        changed = layer.but(**{"kv_heads": 1} | {field: heads})
    return changed if steps.declared(changed, c) else layer


def _sequence(
    choices: Choices, layer: Case, model: tuple[int, int], units: list[int]
) -> tuple[int, int]:
    queries, keys = model
    if queries > 2:  # a tile of rows holds tokens, or tokens times a group's heads
        ratio = choices.pick((layer.gqa_ratio, layer.gqa_ratio, 1))
        queries = max(2, -(-_near(choices, queries * ratio, units) // ratio))
    queries = max(queries, 1)
    edge = _near(choices, max(1, keys - queries), units)
    # The edge is where the keys end, where the queries begin, or where a window does.
    before = choices.pick((0, queries, queries + (layer.window or 1) - 1))
    return queries, max(queries, edge + before)


def toward_unreached(
    choices: Choices, traced: list[Traced], c: Capabilities, property: str, effort: int
) -> Iterator[Case]:
    """For each branch that never ran: sizes that equal or pass the numbers in its condition."""
    taken = {place for _, trace in traced for place in trace.taken}
    nearest: dict[str, tuple[Case, tuple[int, ...]]] = {}
    for case, trace in sorted(traced, key=lambda each: each[0].effort):
        for place, numbers in trace.passed_by.items():
            if numbers and place not in taken:
                nearest.setdefault(place, (case, numbers))
    for case, numbers in itertools.islice(nearest.values(), _MOST_AIMED):
        layer, queries = case.without_step(), case.max_query_len
        for n in {numbers[-1], numbers[-1] + 1, *numbers[:2], sum(numbers[:2])}:
            for seqs in ([(queries, n)], [(n, n)], [(queries, queries + 2)] * min(n, 1000)):
                seqs = list(steps.adapted(seqs, layer, c))
                if layer.but(seqs=seqs).effort <= effort:
                    yield steps.with_lengths(choices, layer, c, property, tuple(seqs))
