"""Cases that are aimed at a target's own kernels: at the edges of their tiles.

Each is a variation of a case that has passed, so it most likely runs the same kernels.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from kvgate.core.choices import Choices
from kvgate.core.launches import Trace
from kvgate.properties import operations
from kvgate.properties.search import steps
from kvgate.properties.search.drawing import Profile

from ..capabilities import Capabilities
from ..case import Case

Traced = tuple[Case, Trace]

_OFFSETS = (0, 1, -1, 2, -2)


def cases(
    c: Capabilities, traced: list[Traced], property: str, profile: Profile, seed: int
) -> list[Case]:
    """Return variations of passing cases. `traced` pairs each with the Triton kernels it ran."""
    traced = [each for each in traced if each[0].against_the_oracle and each[1].kernels]
    choices = Choices.seeded(f"{seed} {property} steered")
    count = operations.property_named(property).cases * profile.repeats // (2 if profile.gpu else 5)
    effort = profile.effort * (3 if profile.gpu else 1)
    edges = on_tile_edges(choices, traced, c, property, effort, profile.gpu)
    return list(itertools.islice(edges, count))


def on_tile_edges(
    choices: Choices, traced: list[Traced], c: Capabilities, property: str, effort: int, gpu: bool
) -> Iterator[Case]:
    """Yield cases without end, in turn for the least tested kernel and the least tested branch."""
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
    for paths in itertools.cycle(filter(None, (kernels, branches))):
        some = layers[min(paths, key=counts.__getitem__)]
        # Each layer compiles a kernel anew, so prefer a layer that has been varied little.
        drawn = [choices.pick(choices.pick(some)) for _ in range(3)]
        case, trace = min(drawn, key=lambda each: varied[each[0].layer])
        counts.update([*trace.kernels, *trace.taken])
        varied[case.layer] += 1
        units = sorted({x for constants in trace.kernels.values() for x in constants}) or [64]
        layer = _varied_layer(choices, case.without_step(), c, units, 12 if gpu else 3)
        count = choices.pick((2, 4, 8, 16) if gpu else (1, 2, 3))
        originals = sorted(case.seqs, key=lambda seq: -seq[0])[:1]
        originals += [choices.pick(case.seqs) for _ in range(count - 1)]
        seqs = choices.shuffled(_varied_sequence(choices, layer, seq, units) for seq in originals)
        yield steps.with_lengths(choices, layer, c, property, steps.adapted(seqs, layer, c), effort)


def _by_layer(traced: list[Traced], effort: int) -> list[list[Traced]]:
    """Group the cases by layer. Leave out those that cost more than `effort`, unless all do."""
    layers: dict[object, list[Traced]] = {}
    for each in [x for x in traced if x[0].effort <= effort] or traced:
        layers.setdefault(each[0].layer, []).append(each)
    return list(layers.values())


def _near(choices: Choices, length: int, units: list[int]) -> int:
    """Return a number close to `length`, on or next to a multiple of a tile or of a split."""
    multiples = [a * b for a in units for b in units if a * b <= length]
    unit = choices.pick([x for x in units if x <= 2 * length + 64] or [length])
    unit = choices.pick(multiples) if multiples and choices.sometimes(4) else unit
    count = max(1, length // unit + choices.pick((0, 1, 0, -1)))
    return max(1, count * unit + choices.pick(_OFFSETS))


def _varied_layer(
    choices: Choices, layer: Case, c: Capabilities, units: list[int], one_in: int
) -> Case:
    """Return the layer, or now and then a copy whose window or heads end on a tile's edge."""
    changed = layer
    if layer.window and choices.sometimes(one_in // 3 + 1):
        changed = layer.but(window=_near(choices, layer.window, units))
    elif choices.sometimes(2 * one_in):
        field = choices.pick(("gqa_ratio", "gqa_ratio", "kv_heads"))
        heads = _near(choices, 1, [unit for unit in units if unit <= 64] or [8])
        changed = layer.but(**{"kv_heads": 1} | {field: heads})
    return changed if steps.declared(changed, c) else layer


def _varied_sequence(
    choices: Choices, layer: Case, original: tuple[int, int], units: list[int]
) -> tuple[int, int]:
    queries, keys = original
    if queries > 2:  # A tile's rows are tokens, or else the heads of each token's group.
        ratio = choices.pick((layer.gqa_ratio, layer.gqa_ratio, 1))
        queries = max(2, -(-_near(choices, queries * ratio, units) // ratio))
    queries = max(queries, 1)
    edge = _near(choices, max(1, keys - queries), units)
    # The edge is where the keys end, where the queries begin, or where the window begins.
    before = choices.pick((0, queries, queries + (layer.window or 1) - 1))
    return queries, max(queries, edge + before)
