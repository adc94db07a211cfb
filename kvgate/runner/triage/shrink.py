"""Make a failing case as small as it can be while it fails in the same way.

Shrinking edits the case itself, and not a record of how the case was drawn. It therefore works on
named edge cases and on crashes too. The case's moves decide when the layer changes, since a new
layer may have to be compiled.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from kvgate.core.ladder import with_a_part_cut
from kvgate.core.verdict import Failure, Verdict
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest
from kvgate.runner.triage.signature import shows_as

_FEW_EARLIER = 3  # The cases of a history are shrunk too, if there are no more than this.


class Shrinker:
    def __init__(
        self,
        run: Callable[[list[BaseCase]], list[Verdict]],
        width: int,
        simplest: Simplest,
        deadline: float,
        is_new: Callable[[BaseCase, Failure], bool],
    ) -> None:
        """`run` is given up to `width` cases at once. The outcome does not depend on the width.

        `is_new` keeps the search from drifting into a failure that has been found already.
        """
        self._run, self._width, self._simplest = run, width, simplest
        self._deadline, self._is_new = deadline, is_new
        self._seen: dict[BaseCase, Verdict] = {}

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def smaller(self, case: BaseCase, failure: Failure) -> Iterator[tuple[BaseCase, Failure]]:
        """Yield ever smaller failing cases, each as soon as it is found."""
        moves = (_shorter_history, *case.moves(), self._simpler_history)
        before = None
        while case != before:
            before = case
            for move in moves:
                while found := self._first_failing(move(case, self._simplest), case, failure):
                    case, failure = found
                    yield found

    def _first_failing(
        self, cases: Iterable[BaseCase], larger: BaseCase, failure: Failure
    ) -> tuple[BaseCase, Failure] | None:
        valid = _valid(cases)
        while not self.out_of_time and (batch := list(islice(valid, self._width))):
            untried = [case for case in dict.fromkeys(batch) if case not in self._seen]
            self._seen.update(zip(untried, self._run(untried), strict=True))
            for case in batch:
                for found in self._seen[case].failures:
                    if shows_as(found, larger, failure) and self._is_new(case, found):
                        return case, found
        return None

    def _simpler_history(self, case: BaseCase, simplest: Simplest) -> Iterator[BaseCase]:
        history = case.history
        if len(history) > _FEW_EARLIER:
            return
        for index, earlier in enumerate(history):
            simpler = (each for move in earlier.moves() for each in move(earlier, simplest))
            for each in _valid(simpler):
                yield case.but(history=(*history[:index], each, *history[index + 1 :]))


def _valid(cases: Iterable[BaseCase]) -> Iterator[BaseCase]:
    """Yield the cases that can be run, each without the hazards that no longer apply to it."""
    for case in (each for each in cases if each.seqs):
        hazards = [name for name in case.hazards if case.HAZARDS[name].applies(case)]
        tidied = case.but(hazards=hazards)
        if not tidied.contradiction():
            yield tidied


def _shorter_history(case: BaseCase, simplest: Simplest) -> Iterator[BaseCase]:
    if len(case.history) > 1:
        ends = case.history[-1:], case.history[:1]
        for history in chain(ends, with_a_part_cut(case.history)):
            yield case.but(history=history)
