"""What a run must have judged before it may pass.

A requirement is a property and a kind of case. The kernels that matter have a loop over pages and
a loop over tiles, and a case that goes round neither says little about them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kvgate.properties.spec.case import BaseCase

TILE_OF_KEYS, TILE_OF_QUERIES = 256, 128  # the largest that kernels commonly use

ANY = "any case"
LONG = "several pages and tiles of keys"
PREFILL = "several queries in a sequence"
LONG_PREFILL = "several tiles of queries"
BATCH = "several sequences"


class Requirement(NamedTuple):
    property: str
    kind: str  # one of those above, or a setting such as "page_size 544", on a long case
    is_event: bool = False  # The kind is something that must be seen to happen in the target.


def long_length(layer: BaseCase) -> int:
    """Return the fewest keys that fill more than two pages and more than the largest tile."""
    return 1 + max(TILE_OF_KEYS, 2 * layer.page_length)


def met_by(case: BaseCase, events: Iterable[str] = ()) -> set[Requirement]:
    """Return the requirements that a case meets, if these events happened while it ran."""
    kinds = {ANY}
    live = [(queries, keys) for queries, keys in case.seqs if queries and keys]
    if any(keys >= long_length(case) for _, keys in live):
        kinds.add(LONG)
        kinds |= {f"{name} {x}" for name, values in case.settings().items() for x in values}
    if any(queries > 1 for queries, _ in live):
        kinds.add(PREFILL)
    if any(queries > TILE_OF_QUERIES for queries, _ in live):
        kinds.add(LONG_PREFILL)
    if len(live) > 1:
        kinds.add(BATCH)
    seen = {Requirement(case.property, event, is_event=True) for event in events}
    return seen | {Requirement(case.property, kind) for kind in kinds}


def in_words(missing: dict[Requirement, str]) -> list[str]:
    """Return a line for each reason why requirements were not met, given each one's reason."""
    by_reason: dict[str, dict[str, list[str]]] = {}
    unseen = []
    for (property, kind, is_event), reason in missing.items():
        if is_event:
            unseen.append(f"a pass requires {kind} to happen: {reason}")
        else:
            by_reason.setdefault(reason, {}).setdefault(property, []).append(kind)
    return unseen + [
        f"{reason}, so nothing was judged of "
        + "; ".join(_phrase(property, kinds) for property, kinds in properties.items())
        for reason, properties in by_reason.items()
    ]


def _phrase(property: str, kinds: list[str]) -> str:
    if ANY in kinds:
        return property
    sizes = [kind for kind in kinds if kind in (LONG, PREFILL, LONG_PREFILL, BATCH)]
    settings = [kind.removeprefix("features ") for kind in kinds if kind not in sizes]
    if settings and LONG not in sizes:
        sizes.append(f"{LONG} with {', '.join(settings)}")
    return f"{property} on {', or '.join(sizes)}"
