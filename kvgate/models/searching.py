"""Cases on real models' layers: the few with which every check begins, and long prefills."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from kvgate.models import table
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.strategies.models import ways_to_serve
from kvgate.properties.ops.attention.strategies.serving_sizes import past_the_window
from kvgate.properties.search.steps import adapted, declared

Refusal = Callable[[Case], str | None]

_INPUTS = {"visibility": "keyed_census", "accuracy": "randn"}
_MOST_EFFORT = 48  # a case gets a second KV head only if its effort stays within this


def first_cases(c: Capabilities, unsupported: Refusal, property: str, seed: int) -> list[Case]:
    """Return a property's cases for each kind of layer that the target takes.

    Visibility gets the first model of each kind. Accuracy gets the second model, and the third on
    an fp8 cache. A kind with fewer than three models uses its first models again.
    """
    if property not in _INPUTS:
        return []

    def case_on(layer: Case, fp8: bool) -> Case | None:
        steps = (_step(way, c, property, seed) for way in _ways(layer, c, fp8))
        return next((x for x in steps if declared(x, c) and not unsupported(x)), None)

    cases: list[Case] = []
    for (attn_type, features), models in table.by_kind().items():
        if attn_type not in c.attn_types or not features.issubset(c.features):
            continue
        layers = list(dict.fromkeys(each.layer.but(kv_heads=1) for each in models))
        plain = list(islice(filter(None, (case_on(layer, fp8=False) for layer in layers)), 2))
        if property == "visibility":
            cases += plain[:1]
            continue
        from_the_third = layers[2:] + layers[:2]
        fp8 = next(filter(None, (case_on(layer, fp8=True) for layer in from_the_third)), None)
        if fp8:
            cases += [*plain[1:2], fp8]
        else:
            cases += plain[1:2] or plain[:1]
    return cases


def windowed_prefills(c: Capabilities, layers: Iterable[Case], seed: int) -> list[Case]:
    """Return a prefill that is longer than the window or the chunk, for each layer with one."""
    cases: list[Case] = []
    for layer in dict.fromkeys(x.but(kv_heads=1) for x in layers if x.window or x.chunk):
        steps = (
            way.but(
                property="serving_sizes",
                seqs=adapted(past_the_window(way), way, c),
                hazards=["shuffled_pages"] if way.paged else [],
                seed=seed,
            )
            for way in _ways(layer, c, fp8=False)
        )
        cases += islice((case for case in steps if declared(case, c)), 1)
    return cases


def _ways(layer: Case, c: Capabilities, fp8: bool) -> Iterator[Case]:
    """Yield each way in which the target can store a layer. The usual bfloat16 comes first."""
    ways = sorted(ways_to_serve(layer, c), key=lambda way: way.dtype != "bfloat16")
    for way in ways:
        if (way.fp8 if fp8 else not way.quantized) and table.same_layer(way, layer):
            yield way


def _step(layer: Case, c: Capabilities, property: str, seed: int) -> Case:
    """Return a batch of a decode past the window and a chunk of a prefill."""
    reach = layer.window or layer.chunk or 64
    if not layer.paged:
        seqs = [(reach + 6, reach + 6), (5, 5)]
    elif property == "visibility" and reach <= 1024:
        seqs = [(1, reach + 37), (3, reach + 2)]
    else:
        seqs = [(1, reach + 37), (3, 21)]
    case = layer.but(
        property=property,
        inputs="peaked" if layer.softcap and property == "accuracy" else _INPUTS[property],
        seqs=adapted(seqs, layer, c),
        hazards=["shuffled_pages"] if layer.paged else [],
        seed=seed,
    )
    if case.fp8 and case.scaling != "token_head":
        case = case.but(k_scale=0.5, v_scale=1.0 if case.latent else 0.3)
    if not case.latent and 2 * case.effort <= _MOST_EFFORT:
        case = case.but(kv_heads=2)
    return case
