"""Track what a fuzzing search has covered, and choose what it should try next."""

import itertools
import zlib
from collections.abc import Iterator

import msgspec

from kvgate.core.choices import Choices
from kvgate.core.verdict import Verdict
from kvgate.properties.spec.case import BaseCase

_CLOSE = 0.3  # A case is worth varying if its error is over this share of its limit.
_KEPT = 4  # This many such cases are kept for each judge.


def _size(name: str, size: int) -> str:
    """Name a size by its magnitude and by its power-of-two factor, which kernels dispatch on."""
    return f"{name} {size.bit_length()} {min(size & -size, 32)}"


def combinations(case: BaseCase, whole: bool = True) -> set[int]:
    """Return a checksum for each pair of a case's facts, and each triple of its features.

    The way in which its numbers are stored counts as a feature. Unless `whole`, only the facts of
    the case's layer count.
    """
    settings = ((name, value) for name, values in case.settings().items() for value in values)
    facts = [_size(name, int(x)) if x.isdigit() else f"{name} {x}" for name, x in settings]
    if whole:
        queries, keys = case.max_query_len.bit_length(), case.max_seq_len.bit_length()
        facts += [case.property, case.inputs, f"queries {queries}", f"keys {keys}", *case.hazards]
    triples = itertools.combinations([case.storage, *sorted(case.features)], 3)
    found = itertools.chain(itertools.combinations(facts, 2), triples)
    return {zlib.crc32("|".join(each).encode()) for each in found}


class Steering(msgspec.Struct):
    covered: set[int] = set()
    layers: int = 0  # how many layers have been chosen
    planned: set[int] = set()  # the combinations of those layers
    # For each judge, the passing cases that came closest to its limit.
    closest: dict[str, list[tuple[float, BaseCase]]] = {}

    def novelty(self, case: BaseCase) -> int:
        return len(combinations(case) - self.covered)

    def choose(self, layers: list[BaseCase]) -> BaseCase:
        """Return the layer that has the most combinations which no chosen layer has had."""
        layer = max(layers, key=lambda each: len(combinations(each, False) - self.planned))
        self.planned |= combinations(layer, False)
        self.layers += 1
        return layer

    def record(self, case: BaseCase, verdict: Verdict) -> None:
        if verdict.status in ("passed", "failed"):
            self.covered |= combinations(case.but(hazards=verdict.hazards))
        for judge, margin in verdict.margins.items():
            if verdict.status == "passed" and margin > _CLOSE and not case.history:
                rivals = [*self.closest.get(judge, ()), (margin, case)]
                self.closest[judge] = sorted(rivals, key=lambda each: -each[0])[:_KEPT]

    def neighbours(self, choices: Choices) -> Iterator[BaseCase]:
        """Pick a case that came close to a limit, and yield it with other numbers and lengths."""
        close = [case for cases in self.closest.values() for _, case in cases]
        return _varied(choices.pick(close), choices) if close else iter(())


def _varied(case: BaseCase, choices: Choices) -> Iterator[BaseCase]:
    while True:
        seqs, index = list(case.seqs), choices.integer(0, len(case.seqs) - 1)
        queries, keys = seqs[index]
        if keys and (case.queries_are_keys or case.page_length) and not case.steps():
            longer = keys if keys < 4096 else -keys // 2
            seqs[index] = queries, max(queries, 1, keys + choices.pick((0, 1, -1, 7, longer)))
        seed = choices.integer(0, 2**16)
        yield case.but(seqs=seqs, seed=seed).with_turn(seed)
