"""The cases of a run that is narrowed to a model's layers."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product

from kvgate.core import vocabulary
from kvgate.core.vocabulary import in_order
from kvgate.properties.search.drawing import Profile
from kvgate.properties.search.steps import adapted, declared
from kvgate.properties.search.suite import Suite, suite

from ..capabilities import Capabilities
from ..case import Case
from ..model_config import narrowed
from .features import with_features

_INPUTS = {"visibility": "keyed_census", "accuracy": "randn"}


def ways_to_serve(layer: Case, c: Capabilities) -> Iterator[Case]:
    """Yield the layer with each page size, cache dtype and dtype that the backend declares."""
    formats = in_order(vocabulary.KV_DTYPES, c.kv_dtypes) if layer.paged else ["auto"]
    for page_size, kv_dtype, dtype in product(
        c.values("page_size"), formats, in_order(vocabulary.DTYPES, c.dtypes)
    ):
        yield with_features(layer.but(page_size=page_size, kv_dtype=kv_dtype, dtype=dtype), (), c)


def reason_against(layer: Case, c: Capabilities) -> str | None:
    """Return why the backend takes the layer with none of its settings, or None if it takes it."""
    reasons = [c.reasons_against(case) for case in ways_to_serve(layer, c)]
    return None if not all(reasons) else min(reasons, key=len)[0]


def suite_for(
    layers: list[Case],
    c: Capabilities,
    unsupported: Callable[[Case], str | None],
    property: str,
    profile: Profile,
    seed: int,
    every_value: bool,
) -> Suite:
    """Return a property's cases with the model's head shapes, and a few with its exact layers."""
    whole = Suite([], [], [], {}, Counter())
    layers = [layer for layer in layers if not reason_against(layer, c)]
    for layer in layers:
        own = suite(narrowed(c, layer), unsupported, property, profile, seed, every_value)
        whole.required.extend(own.required)
        whole.edges.extend(own.edges)
        whole.drawn.extend(own.drawn[:: len(layers)])
        whole.requirements.update(own.requirements)
        whole.refusals.update(own.refusals)
        if property in _INPUTS:
            reach = min(layer.window or layer.chunk or layer.topk or 70, 2**15)
            step = layer.but(property=property, seqs=adapted([(1, reach + 9), (2, 40)], layer, c))
            hazards = ["shuffled_pages"] if layer.paged else []
            exact = ways_to_serve(step.but(inputs=_INPUTS[property], hazards=hazards), c)
            whole.edges.extend([x for x in exact if declared(x, c) and not unsupported(x)][:2])
    return whole
