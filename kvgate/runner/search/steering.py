"""What a search has covered, and so what it should try next."""

import itertools
import zlib
from collections.abc import Iterator

import msgspec

from kvgate.core.choices import Choices
from kvgate.core.verdict import Verdict
from kvgate.properties.ops.attention.case import Case

_CLOSE = 0.3  # of a limit: below this, a case is not worth varying
_KEPT = 4  # cases for each judge


def _size(name: str, size: int) -> str:
    """Sizes behave by their magnitude, and by how many times two divides them."""
    return f"{name} {size.bit_length()} {min(size & -size, 32)}"


def _layer_facts(case: Case) -> list[str]:
    facts = [case.attn_type, case.dtype, case.kv_dtype, f"layout {case.layout}"]
    facts += [_size("head", case.head_size), _size("ratio", case.gqa_ratio)]
    facts += [case.row_format.name] if case.row_format else []
    facts += [_size("topk", case.topk)] if case.topk else []
    return [*facts, _size("page", case.page_size), *sorted(case.features)]


def combinations(case: Case, whole: bool = True) -> set[int]:
    """Pairs of a case's facts, and triples of its features and cache dtype, as checksums."""
    facts = _layer_facts(case)
    if whole:
        lengths = (
            f"queries {case.max_query_len.bit_length()}",
            f"keys {case.max_seq_len.bit_length()}",
        )
        facts += [case.property, case.inputs, *lengths, *case.hazards]
    triples = itertools.combinations([case.kv_dtype, *sorted(case.features)], 3)
    found = itertools.chain(itertools.combinations(facts, 2), triples)
    return {zlib.crc32("|".join(each).encode()) for each in found}


class Steering(msgspec.Struct):
    covered: set[int] = set()
    layers: int = 0  # how many have been chosen
    planned: set[int] = set()  # the combinations of those layers
    closest: dict[str, list[tuple[float, Case]]] = {}  # by judge: passing cases nearest its limit

    def novelty(self, case: Case) -> int:
        return len(combinations(case) - self.covered)

    def choose(self, layers: list[Case]) -> Case:
        """The one that crosses the most settings not yet crossed, whenever the others get run."""
        layer = max(layers, key=lambda each: len(combinations(each, False) - self.planned))
        self.planned |= combinations(layer, False)
        self.layers += 1
        return layer

    def record(self, case: Case, verdict: Verdict) -> None:
        if verdict.status in ("passed", "failed"):
            self.covered |= combinations(case.but(hazards=verdict.hazards))
        for judge, margin in verdict.margins.items() if verdict.status == "passed" else ():
            if margin > _CLOSE and not case.history:
                rivals = [*self.closest.get(judge, ()), (margin, case)]
                self.closest[judge] = sorted(rivals, key=lambda each: -each[0])[:_KEPT]

    def neighbours(self, choices: Choices) -> Iterator[Case]:
        """Of one case that came close to a limit: its layer, with other numbers and lengths."""
        close = [case for cases in self.closest.values() for _, case in cases]
        return _varied(choices.pick(close), choices) if close else iter(())


def _varied(case: Case, choices: Choices) -> Iterator[Case]:
    while True:
        seqs, index = list(case.seqs), choices.integer(0, len(case.seqs) - 1)
        queries, keys = seqs[index]
        if keys and case.paged and not case.script:
            longer = keys if keys < 4096 else -keys // 2
            seqs[index] = queries, max(queries, 1, keys + choices.pick((0, 1, -1, 7, longer)))
        yield case.but(seqs=tuple(seqs), seed=choices.integer(0, 2**16))
