"""The ways to make a case of any operation simpler.

A trait is something that a case has and the simplest case lacks. Shrinking takes traits away and
makes sizes smaller. The traits that are left are what a failure needs, and tell it from others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from kvgate.core.ladder import smaller_values, with_a_part_cut

if TYPE_CHECKING:
    from kvgate.properties.spec.case import BaseCase

FEW_SEQUENCES = 8  # A batch with more than these is cut as a whole, not one sequence at a time.
_MOST_CUTS = 14  # These are the halves, quarters and eighths of a large batch.
_SHORT = 2100  # A sequence with more keys is too slow to shorten one page at a time.


class Simplest(msgspec.Struct, frozen=True):
    """The values that one backend takes of each field, the simplest first."""

    fields: tuple[tuple[str, tuple[str | int, ...]], ...]

    def __getitem__(self, field: str) -> tuple[Any, ...]:
        return dict(self.fields)[field]


class Trait(NamedTuple):
    name: str
    change: str  # This completes the sentence "The case passes ...".
    without: Any  # the case without the trait
    # A case must have some value here, so the trait counts only if the case passes without it.
    incidental: bool = False


Move = Callable[[Any, Simplest], Iterable[Any]]


def traits(case: BaseCase, simplest: Simplest) -> list[Trait]:
    """Return the traits that the case has, in the order in which to try taking them away."""
    return [trait for trait in case.traits(simplest) if trait.without != case]


def without_each_hazard(case: BaseCase) -> Iterator[Trait]:
    for hazard in case.hazards:
        others = [name for name in case.hazards if name != hazard]
        yield Trait(hazard, f"without {hazard}", case.but(hazards=others))


def with_defaults(
    case: BaseCase, fields: Iterable[str], incidental: bool = False
) -> Iterator[Trait]:
    for field in fields:
        if getattr(case, field) != (value := case.DEFAULTS[field]):
            yield Trait(field, f"with {field}={value}", case.but(**{field: value}), incidental)


def with_first_turn(case: BaseCase) -> Iterator[Trait]:
    return with_defaults(case, ("autotune", "guard_at_start"), incidental=True)


def with_plainer_lengths(case: BaseCase) -> Iterator[Trait]:
    def trait(name: str, change: str, seqs: list[tuple[int, int]]) -> Trait:
        return Trait(name, change, case.but(seqs=seqs))

    seqs = case.seqs
    yield Trait("padding", "without padding rows", case.but(padding=0))
    with_keys = [(q, n) for q, n in seqs if n] or [(q, q) for q, _ in seqs]
    yield trait("empty rows", "without empty rows", with_keys)
    yield trait("idle sequences", "when every sequence has a query", [(q, n) for q, n in seqs if q])
    yield trait("sequences", "with one sequence", [max(seqs, key=lambda x: (x[0] > 0, x[1]))])
    if case.queries_are_keys or case.page_length:
        yield trait("queries", "with one query", [(min(q, 1), n) for q, n in seqs])
    if case.queries_are_keys:
        yield trait("context", "with no cached context", [(q, min(q, n)) for q, n in seqs])


def with_simplest_values(
    case: BaseCase, simplest: Simplest, fields: Iterable[str]
) -> Iterator[Trait]:
    for field in fields:
        value, own = simplest[field][0], getattr(case, field)
        is_default_size = type(own) is int and own == case.DEFAULTS[field]
        yield Trait(field, f"with {field}={value}", case.but(**{field: value}), is_default_size)


def contrasts(case: BaseCase, simplest: Simplest) -> Iterator[Trait]:
    if case.inputs in case.EXTREME_INPUTS:
        yield Trait(case.inputs, "on randn inputs", case.with_inputs("randn"))
    first, *others = simplest["dtype"]
    if case.dtype == first and others:
        yield Trait(first, f"with dtype={others[0]}", case.but(dtype=others[0]), incidental=True)
    if case.queries_are_keys and not case.steps():
        seqs = [(2, n + 1) if q == 1 and n else (q, n) for q, n in case.seqs]
        yield Trait("decode", "with two queries", case.but(seqs=seqs), incidental=True)


def cut_to(case: BaseCase, most: int) -> Any:
    """Return the case with no sequence longer than `most` keys."""
    return case.but(seqs=[(min(q, most), most) if n > most else (q, n) for q, n in case.seqs])


def fewer_sequences(case: BaseCase, simplest: Simplest) -> Iterator[BaseCase]:
    seqs = case.seqs
    if 1 < len(seqs) <= FEW_SEQUENCES:
        yield from (case.but(seqs=(seq,)) for seq in seqs)
    for count in smaller_values(len(seqs)):
        yield case.but(seqs=seqs[:count])
        if count <= FEW_SEQUENCES:
            yield case.but(seqs=seqs[-count:])
    if len(seqs) <= FEW_SEQUENCES:
        yield from (case.but(seqs=seqs[:i] + seqs[i + 1 :]) for i in range(len(seqs)))
    else:
        yield from (case.but(seqs=fewer) for fewer in islice(with_a_part_cut(seqs), _MOST_CUTS))


def fewer_traits(case: BaseCase, simplest: Simplest) -> Iterator[BaseCase]:
    if len(case.hazards) > 1:
        yield case.but(hazards=())
    for trait in traits(case, simplest):
        if trait.name != "inputs" or not case.place_in_capture:  # A capture keeps its numbers.
            yield trait.without


def shorter_sequences(case: BaseCase, simplest: Simplest) -> Iterator[Any]:
    if len(case.seqs) > FEW_SEQUENCES:
        for cap in (n for n in (1, 2, 17) if n < case.max_seq_len):
            yield case.but(seqs=[(min(q, cap), min(n, cap)) for q, n in case.seqs])
        return
    for index, (queries, keys) in enumerate(case.seqs):
        fewer = smaller_values(queries)
        lengths = [(q, q) for q in fewer if keys] + [(q, keys) for q in fewer]
        lengths += [(q, keys - queries + q) for q in fewer if keys >= queries]
        least = queries if case.queries_are_keys else 1
        shorter = smaller_values(keys, least)
        if page := case.page_length:
            shorter += [keys % page + page, *([keys - page] if keys <= _SHORT else [])]
        lengths += [(queries, n) for n in shorter if least <= n < keys]
        for seq in lengths:
            yield case.but(seqs=(*case.seqs[:index], seq, *case.seqs[index + 1 :]))


def smaller_settings(
    case: BaseCase, simplest: Simplest, fields: Iterable[str] | None = None
) -> Iterator[Any]:
    """Yield cases with a plainer value in a field, for the traits that cannot go altogether."""
    for field in case.VALUES if fields is None else fields:
        order, value = simplest[field], getattr(case, field)
        if isinstance(value, str):
            plainer = order[: order.index(value)] if value in order else ()
        else:
            plainer = tuple(size for size in sorted(order) if size < value and value != order[0])
        yield from (case.but(**{field: other}) for other in plainer)
    yield from (case.but(padding=rows) for rows in smaller_values(case.padding))
    yield from (case.but(autotune=turn) for turn in range(1, min(case.autotune, 16)))


MOVES: tuple[Move, ...] = (fewer_sequences, fewer_traits, shorter_sequences, smaller_settings)
