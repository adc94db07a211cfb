"""Sweeps for each path that the target turns out to take, as wide as the device can afford."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from kvgate.core.choices import Choices
from kvgate.core.launches import Trace
from kvgate.properties.search import steps
from kvgate.properties.search.drawing import Profile

from ..capabilities import Capabilities
from ..case import Case
from ..sweep import Sweep
from .drawing import with_fine_int8_scales

_USUAL_TILE = 128  # This is assumed of a kernel whose constants cannot be read.
_LARGEST_TILE = 256
_LONG_PROMPT = 1024  # One prompt of this length can fill a GPU, so it may get a path of its own.
_DECODED_TILES = 16  # Decodes are cheap, and kernels split their keys over this many tiles.
_LEAST_WIDTH = 3
_MOST_NON_CAUSAL_SCORES = 2**25  # Without a causal mask, the oracle runs once for each length.


class Reach(NamedTuple):
    """How many paths a device can afford to sweep, and how large each sweep may be."""

    paths: int
    effort: int
    sequences: int
    calls: int
    elements: int  # in the queries of one call


INTERPRETED = Reach(paths=2, effort=300, sequences=130, calls=8, elements=2**20)
CPU = Reach(paths=6, effort=2**15, sequences=260, calls=16, elements=2**22)
GPU = Reach(paths=16, effort=2**25, sequences=70_000, calls=600, elements=2**25)

# A kind of sweep takes a width, and returns its longest sequence and its ranges at that width.
Kind = Callable[[int], tuple[tuple[int, int], Sweep]]


def cases(
    c: Capabilities,
    traced: list[tuple[Case, Trace]],
    opened: list[Case],
    profile: Profile,
    seed: int,
) -> Iterator[Case]:
    """Yield sweeps for the paths of passing cases. Each case in `opened` has found a new path."""
    choices, traces = Choices.seeded(f"{seed} sweeps"), dict(traced)
    interpreted = any(trace.kernels for trace in traces.values())
    reach = GPU if profile.gpu else INTERPRETED if interpreted else CPU
    if c.compiles_each_shape:
        reach = reach._replace(paths=2, calls=1)
    opened = [case for case in opened if _can_be_swept(case, c)]
    by_cost = sorted(choices.shuffled(traces), key=_cost_of_layer)
    paths = {
        _path(case, traces[case]): case for case in reversed(by_cost) if _can_be_swept(case, c)
    }

    def on_path_of(case: Case) -> list[Case]:
        kinds = _kinds(case, c, _largest_tile(traces.get(case, Trace())), case in opened)
        return _widest_of_each(choices, case, kinds, reach)

    causal = _most_different({path: case for path, case in paths.items() if case.causal})
    others = _most_different({path: case for path, case in paths.items() if not case.causal})
    for some, count in ((opened, reach.paths), (causal, reach.paths), (others, reach.paths // 2)):
        for found in islice(filter(None, map(on_path_of, some)), count * profile.repeats):
            yield from found


def of_layer(choices: Choices, layer: Case, c: Capabilities, gpu: bool) -> list[Case]:
    """Return narrow sweeps of decodes or of prefills, for a search that goes layer by layer."""
    case = layer.but(seqs=steps.adapted([(choices.pick((1, 2)), 9)], layer, c))
    kinds = _kinds(case, c, _USUAL_TILE, keeps_its_batch=False) if _can_be_swept(case, c) else []
    return _widest_of_each(choices, case, kinds, CPU if gpu else INTERPRETED)


def _widest_of_each(
    choices: Choices, case: Case, kinds: list[tuple[Kind, int]], reach: Reach
) -> list[Case]:
    plain = _plain(case).but(seed=choices.integer(0, 2**16))
    return [sweep for kind, most in kinds for sweep in _widest(plain, kind, most, reach)]


def _plain(case: Case) -> Case:
    hazards = ["shuffled_pages"] if case.paged else []
    cached = case.attn_type == "encoder_decoder"
    step = case.but(property="serving_sizes", inputs="census", hazards=hazards, cached=cached)
    return with_fine_int8_scales(step).reset(["padding", "copies", "first_sink_level"])


def _can_be_swept(case: Case, c: Capabilities) -> bool:
    if not case.against_the_oracle or case.excerpt:
        return False
    return steps.declared(_plain(case).but(seqs=[(1, 9 if case.paged else 1)], sweep=Sweep()), c)


def _cost_of_layer(case: Case) -> tuple[int, ...]:
    """Return a key that puts light layers first, and of those the ones that servers have."""
    is_odd = case.page_size < 16 or case.dtype == "float32" or (case.window or 99) < 64
    weight = case.heads * case.head_size // 256 + (case.window or 0) // 256
    return len(case.features - {"window"}), is_odd, weight


def _is_long_prompt(case: Case) -> bool:
    return len(case.seqs) == 1 and case.max_query_len >= _LONG_PROMPT


def _path(case: Case, trace: Trace) -> frozenset[object]:
    """Return the kernels that a case ran, with the facts by which launchers usually choose."""
    step = "decode" if case.paged and case.max_query_len == 1 else "prefill"
    if _is_long_prompt(case):
        step = "long prompt"
    mask = case.attn_type, case.causal, bool(case.window), bool(case.chunk)
    facts = tuple(trace.kernels), case.gqa_ratio == 1, case.quantized, case.fp8_query, case.latent
    return frozenset((step, mask, *x) for x in enumerate(facts))


def _most_different(paths: dict[frozenset[object], Case]) -> Iterator[Case]:
    """Yield each path's case, each time of the path with the most facts that are new."""
    left, covered = sorted(paths, key=lambda path: _cost_of_layer(paths[path])), set[object]()
    while left:
        path = max(left, key=lambda facts: len(facts - covered))
        left.remove(path)
        covered |= path
        yield paths[path]


def _largest_tile(trace: Trace) -> int:
    constants = (x for each in trace.kernels.values() for x in each)
    tiles = (x for x in constants if x.bit_count() == 1 and x <= _LARGEST_TILE)
    return max(tiles, default=_USUAL_TILE)


def _kinds(case: Case, c: Capabilities, tile: int, keeps_its_batch: bool) -> list[tuple[Kind, int]]:
    """Return the kinds of sweep that stay on a case's path, each with the most width it needs."""
    queries, keys = max(case.seqs)
    span, reach = 2 * tile + 2, case.window or case.chunk or 0
    most_queries = c.max_query_len or 2**20

    def longer_prompts(width: int) -> tuple[tuple[int, int], Sweep]:
        return (queries + width - 1, keys + width - 1), Sweep(queries=width, batch=len(case.seqs))

    def longer_contexts(width: int) -> tuple[tuple[int, int], Sweep]:
        longest = queries, max(queries, keys) + width - 1
        return longest, Sweep(contexts=width, batch=len(case.seqs))

    def decodes(width: int) -> tuple[tuple[int, int], Sweep]:
        return (1, max(width, reach + width - 2)), Sweep(contexts=width, batch=min(width, span))

    def batch_sizes(width: int) -> tuple[tuple[int, int], Sweep]:
        return (1, reach + width), Sweep(contexts=width, batch=width, batches=width)

    def one_tile_of_queries(width: int) -> tuple[tuple[int, int], Sweep]:
        count = min(most_queries, tile // case.gqa_ratio + 2)
        return (count, count + reach + tile + width), Sweep(contexts=width, batch=width)

    def square(width: int) -> tuple[tuple[int, int], Sweep]:
        count = min(most_queries, width + 1)
        ranges = Sweep(queries=count - 1, contexts=width, batch=min(4 * span, width * (count - 1)))
        return (count, count + reach + width - 1), ranges

    def encoder_lengths(width: int) -> tuple[tuple[int, int], Sweep]:
        return (reach + width, reach + width), Sweep(queries=width, batch=width)

    if keeps_its_batch or _is_long_prompt(case):
        is_prompt = keys >= queries > max(1, keys - queries) and not c.max_query_len
        return [(longer_prompts if is_prompt else longer_contexts, span)]
    if not case.paged:
        return [(encoder_lengths, span)]
    if queries == 1:
        return [(decodes, max(_DECODED_TILES * span, case.page_size + 2)), (batch_sizes, span)]
    return [(one_tile_of_queries, max(span, case.page_size + 2)), (square, span)]


def _widest(plain: Case, kind: Kind, most: int, reach: Reach) -> Iterator[Case]:
    """Yield the widest sweep of a kind that is within reach, unless even a narrow one is not."""

    def at(width: int) -> Case:
        longest, sweep = kind(width)
        elements = longest[0] * plain.heads * max(plain.head_size, plain.value_channels)
        batch = min(sweep.batch, max(1, reach.elements // elements))
        return plain.but(seqs=[longest], sweep=replace(sweep, batch=batch))

    def is_too_large(width: int) -> bool:
        case = at(width)
        assert case.sweep is not None
        scores = 0 if case.causal else case.heads * case.sweep.non_causal_scores(case.seqs[0])
        if scores > _MOST_NON_CAUSAL_SCORES:
            return True
        sequences = case.sweep.sequences(case.seqs[0])
        calls = max(case.sweep.batches, -(-sequences // case.sweep.batch))
        within = sequences <= reach.sequences and calls <= reach.calls
        return not within or case.effort > reach.effort or bool(case.contradiction())

    widths = range(_LEAST_WIDTH, most + 1)
    if affordable := bisect_left(widths, True, key=is_too_large):
        yield at(widths[affordable - 1])
