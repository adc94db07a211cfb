"""Change a drawn trace as little as it takes for an engine with these capabilities to serve it."""

import math

from msgspec.structs import replace

from .backend import Capabilities
from .case import Case
from .parts import Layer


def fitted(case: Case, c: Capabilities) -> Case:
    if not c.sessions:
        case = case.with_plans(replace(plan, resumes=False) for plan in case.plans)
    if case.cuda_graphs and case.cuda_graphs not in c.graph_modes:
        case = case.but(cuda_graphs=min(c.graph_modes))
    if c.whole_page_chunks:
        page, limits = case.page_size, ("step_tokens", "chunk_tokens")
        given = {name: tokens for name in limits if (tokens := getattr(case, name))}
        case = case.but(**{name: math.ceil(x / page) * page for name, x in given.items()})
    if c.two_pools:
        case = case.but(layers=_for_two_pools(case.layers))
    lacking = max(0, c.room_after_prompt - case.room_after_prompt)
    return case.but(spare_length=case.spare_length + lacking)


def _for_two_pools(layers: tuple[Layer, ...]) -> list[Layer]:
    """Give each layer the window and the sizes of the first layer in its pool."""
    first: dict[bool, Layer] = {}
    return [
        replace(layer, **first.setdefault(bool(layer.window), layer).pool_fields())
        for layer in layers
    ]
