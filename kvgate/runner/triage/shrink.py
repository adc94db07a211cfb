"""Make a failing case as small as it can be while it fails in the same way.

This works on the case itself, not on a record of how it was drawn, so it also shrinks named edge
cases and crashes, and it changes the layer, which may need compiling, only by plan.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from kvgate.core.ladder import smaller_values, with_a_part_cut
from kvgate.core.verdict import Failure, Verdict
from kvgate.core.vocabulary import INPUTS
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features.base import Simplest
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.traits import traits, with_inputs
from kvgate.runner.triage.signature import shows_as

_MOST_CUTS = 14  # of a large batch: its halves, quarters and eighths
_FEW_EARLIER = 3  # cases of a history: few enough to shrink each


class Shrinker:
    def __init__(
        self,
        run: Callable[[list[Case]], list[Verdict]],
        width: int,
        simplest: Simplest,
        deadline: float,
        is_new: Callable[[Case, Failure], bool],
    ) -> None:
        """`run` takes up to `width` cases at once; the outcome does not depend on the width.

        `is_new` keeps the search from drifting into a failure that has been found already.
        """
        self._run, self._width, self._simplest = run, width, simplest
        self._deadline, self._is_new = deadline, is_new
        self._seen: dict[Case, Verdict] = {}

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def smaller(self, case: Case, failure: Failure) -> Iterator[tuple[Case, Failure]]:
        """Ever smaller failing cases, each as soon as it is found."""
        moves = (
            _shorter_history,
            _shorter_script,
            _smaller_excerpt,
            _fewer_sequences,
            self._fewer_traits,
            _shorter,
            self._plainer_values,
            self._simpler_history,
        )
        before = None
        while case != before:
            before = case
            for move in moves:
                while found := self._first_failing(move(case), case, failure):
                    case, failure = found
                    yield found

    def _first_failing(
        self, cases: Iterable[Case], larger: Case, failure: Failure
    ) -> tuple[Case, Failure] | None:
        valid = (_tidied(case) for case in cases if case.seqs and not _tidied(case).contradiction())
        while not self.out_of_time and (batch := list(islice(valid, self._width))):
            untried = [case for case in dict.fromkeys(batch) if case not in self._seen]
            self._seen.update(zip(untried, self._run(untried), strict=True))
            for case in batch:
                for found in self._seen[case].failures:
                    if shows_as(found, larger, failure) and self._is_new(case, found):
                        return case, found
        return None

    def _simpler_history(self, case: Case) -> Iterator[Case]:
        history = case.history
        for index, earlier in enumerate(history if len(history) <= _FEW_EARLIER else ()):
            for move in (_shorter_script, _fewer_sequences, self._fewer_traits, _shorter):
                for simpler in (_tidied(each) for each in move(earlier) if each.seqs):
                    if not simpler.contradiction():
                        yield case.but(history=(*history[:index], simpler, *history[index + 1 :]))

    def _fewer_traits(self, case: Case) -> Iterator[Case]:
        if len(case.hazards) > 1:
            yield case.but(hazards=())
        for trait in traits(case, self._simplest):
            if trait.without.excerpt == case.excerpt:  # a capture keeps its own numbers
                yield trait.without

    def _plainer_values(self, case: Case) -> Iterator[Case]:
        """For the traits that cannot go altogether."""
        if not case.excerpt:
            for inputs in INPUTS[: min(INPUTS.index(case.inputs), 6)]:
                yield with_inputs(case, inputs)
            if (renamed := with_inputs(case, case.inputs)) != case:
                yield renamed
        for field in ("attn_type", "kv_dtype", "dtype"):
            order, value = getattr(self._simplest, field), getattr(case, field)
            earlier = order[: order.index(value)] if value in order else []
            yield from (case.but(**{field: other}) for other in earlier)
        for field in ("gqa_ratio", "head_size"):
            order, value = getattr(self._simplest, field), getattr(case, field)
            if value != order[0]:
                yield from (case.but(**{field: size}) for size in sorted(order) if size < value)
        yield from (case.but(kv_heads=heads) for heads in smaller_values(case.kv_heads))
        yield from (case.but(copies=count) for count in smaller_values(case.copies, 2))
        if case.property == "indexer_topk":
            yield from (case.but(index_topk=k) for k in smaller_values(case.index_topk))
        yield from (case.but(padding=rows) for rows in smaller_values(case.padding))
        pages, old = self._simplest.page_size, case.page_size
        for page in [pages[0], *sorted(pages)] if old != pages[0] else []:
            # Keep each length's place among the pages.
            seqs = tuple(
                (q, max(min(q, n), n // old * page + min(n % old, page - 1))) for q, n in case.seqs
            )
            if page < old:
                yield case.but(page_size=page, seqs=seqs)


def _tidied(case: Case) -> Case:
    return case.but(hazards=tuple(name for name in case.hazards if HAZARDS[name].applies(case)))


def _shorter_history(case: Case) -> Iterator[Case]:
    if len(case.history) > 1:
        ends = case.history[-1:], case.history[:1]
        for history in chain(ends, with_a_part_cut(case.history)):
            yield case.but(history=history)


def _smaller_excerpt(case: Case) -> Iterator[Case]:
    for excerpt in (
        case.excerpt.smaller(case.attn_type != "encoder_decoder") if case.excerpt else ()
    ):
        yield case.but(excerpt=excerpt, **excerpt.shapes())


def _shorter_script(case: Case) -> Iterator[Case]:
    """Best of all, one of its steps fails on a fresh cache, and there is no script."""
    yield from (step.but(history=case.history) for step in case.steps())
    lines = case.script
    yield from (case.but(script=fewer) for fewer in with_a_part_cut(lines))
    for index, line in enumerate(lines):
        simpler = [line.replace(part, "", 1) for part in re.findall(r" \d:\d+", line)]
        for number in re.finditer(r"(?<=:)\d+|(?<=\d )\d+$", line):
            head, tail = line[: number.start()], line[number.end() :]
            simpler += [f"{head}{n}{tail}" for n in smaller_values(int(number[0]), 0)]
        yield from (case.but(script=(*lines[:index], x, *lines[index + 1 :])) for x in simpler)


def _fewer_sequences(case: Case) -> Iterator[Case]:
    seqs = case.seqs
    if 1 < len(seqs) <= 8:
        yield from (case.but(seqs=(seq,)) for seq in seqs)
    for count in smaller_values(len(seqs)):
        yield case.but(seqs=seqs[:count])
        if count <= 8:
            yield case.but(seqs=seqs[-count:])
    if len(seqs) <= 8:
        yield from (case.but(seqs=seqs[:i] + seqs[i + 1 :]) for i in range(len(seqs)))
    else:
        yield from (case.but(seqs=fewer) for fewer in islice(with_a_part_cut(seqs), _MOST_CUTS))


def _shorter(case: Case) -> Iterator[Case]:
    if len(case.seqs) > 8:
        for cap in (n for n in (1, 2, 17) if n < case.max_seq_len):
            yield case.but(seqs=tuple((min(q, cap), min(n, cap)) for q, n in case.seqs))
        return
    for feature in case.used_features:
        yield from feature.smaller(case)
    for index, (queries, keys) in enumerate(case.seqs):
        fewer = smaller_values(queries)
        lengths = [(q, q) for q in fewer if keys] + [(q, keys) for q in fewer]
        lengths += [(q, keys - queries + q) for q in fewer if keys >= queries]
        least = queries if case.attn_type == "decoder" else 1
        pages = [keys % case.page_size + case.page_size]
        if keys <= 2100:  # a longer case is too slow to shorten a page at a time
            pages.append(keys - case.page_size)
        lengths += [
            (queries, n) for n in (*smaller_values(keys, least), *pages) if least <= n < keys
        ]
        yield from (
            case.but(seqs=(*case.seqs[:index], seq, *case.seqs[index + 1 :])) for seq in lengths
        )
