"""Find which of a case's hazards change what the backend is given. Only those count as covered.

A hazard may have nothing to act on, as when a single page is shuffled, or another hazard may
override it. So the memory's layout is described with and without each hazard, and the descriptions
are compared. No tensor is built, because a pool may be huge.
"""

from collections.abc import Iterable

import numpy as np

from kvgate.reference.layouts import PARTS, Part

from .. import script
from ..capabilities import Capabilities
from ..case import Case
from ..features import sparse
from ..hazards import HAZARDS
from ..memory import placed, strides
from ..memory.placement import place

# Nothing overrides these, so they act wherever they apply.
_INDEPENDENT = ("idle_scales", "short_slot_mapping")


def effective_hazards(case: Case, c: Capabilities) -> tuple[str, ...]:
    describe = _describe_script if case.script else _describe_step
    layout = c.layout_of(case)
    whole = describe(c.as_placed(case), layout)

    def without(hazard: str) -> Case:
        return c.as_placed(case.but(hazards=[name for name in case.hazards if name != hazard]))

    return tuple(name for name in case.hazards if describe(without(name), layout) != whole)


def _describe_step(case: Case, layout: str) -> list[object]:
    counts = [n if case.attn_type == "encoder_decoder" else q for q, n in case.seqs]
    live = np.repeat([keys > 0 for _, keys in case.seqs], counts)
    found = _describe_activations(case, sum(counts))
    # The keys' poison appears only in padding rows, or around a key tensor that is allocated alone.
    apart = any([*views] == ["key"] for views, _ in strides.activations(case, sum(counts)))
    found.append(_poison(case, "padding", PARTS if case.padding or apart else ["value"]))
    found += [name for name in case.hazards if name in _INDEPENDENT and HAZARDS[name].applies(case)]
    found.append(placed.skipped_rows(case, len(live))[live].tobytes())
    if case.topk and _attends(case):
        found += [sparse.lists(case, seq).tobytes() for seq in range(len(case.seqs))]
    if not case.paged:
        return found
    placement = place(case)
    found += _strides(strides.caches(case, placement, layout))
    found += [slots.tobytes() for slots in placement.slots]
    regions = {name for name, slots in placement.unowned.items() if len(slots)}
    overwritten = placement.unowned["spare"][0] in placement.unowned["expired"]
    if case.csr or overwritten or placement.spare_page not in placement.table:
        regions.remove("spare")
    found += [_poison(case, name) for name in sorted(regions)]
    if not case.csr:
        far = "far_table" in case.hazards
        found += [placement.table.tobytes(), far, "strided_table" in case.hazards and not far]
    return found


def _attends(case: Case) -> bool:
    return "visibility" in case.PROPERTIES


def _describe_script(case: Case, layout: str) -> list[object]:
    steps = script.steps(case)
    evicts = any(request.evicted for step in steps for request in step.requests)
    first = case.step(steps[0])
    return [
        *_describe_activations(first, first.tokens),
        *_strides(strides.caches(first, place(first), layout)),
        _poison(case, "foreign"),
        evicts and "stale_ids" in case.hazards,
    ]


def _describe_activations(case: Case, new_rows: int) -> list[object]:
    nan_output = _attends(case) and ("nan_output" in case.hazards or case.fp8_output)
    rows = 0 if case.cached else new_rows + case.padding
    return [*_strides(strides.activations(case, rows)), nan_output]


def _strides(allocations: list[strides.Spaced]) -> list[object]:
    """Return each view's offset and strides. An axis of size 1 never uses its stride."""
    found: list[object] = []
    for views, _ in allocations:
        for name, (shape, steps, offset) in views.items():
            used = [step for step, size in zip(steps, shape, strict=True) if size > 1]
            found.append((name, offset, used))
    return found


def _poison(case: Case, region: str, parts: Iterable[Part] = PARTS) -> str:
    """Return a region's poison as text, because NaN does not equal itself."""
    return repr([placed.poison(case, region, part) for part in parts])
