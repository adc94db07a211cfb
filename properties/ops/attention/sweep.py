"""A sweep stands for every sequence in a range of lengths, in batches of a range of sizes."""

from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from kvgate.core.ladder import smaller_values
from kvgate.properties.spec.case import MAX_SEQS, Seqs

MAX_SWEPT = 2**18  # the most sequences in all the calls of one sweep

Lengths = tuple[int, int]  # a sequence's queries and keys
Extent = Annotated[int, Meta(ge=1, le=2**16)]
BatchSize = Annotated[int, Meta(ge=1, le=MAX_SEQS)]


class Sweep(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Each range counts down from its largest value, and stops at the least that makes sense.

    The case's one sequence is the longest. If that has 8 queries after 100 tokens of context, then
    `Sweep(queries=3, contexts=2)` stands for 6, 7 and 8 queries, each after 99 and 100 tokens.
    """

    queries: Extent = 1  # how many different numbers of queries
    contexts: Extent = 1  # how many different lengths of context
    batch: BatchSize = 1  # the most sequences in one call
    batches: BatchSize = 1  # how many different numbers of sequences the calls have

    def query_range(self, longest: Lengths) -> range:
        return _ending_at(longest[0], self.queries, least=1)

    def context_range(self, longest: Lengths) -> range:
        return _ending_at(longest[1] - longest[0], self.contexts, least=0)

    @property
    def batch_range(self) -> range:
        return _ending_at(self.batch, self.batches, least=1)

    def shapes(self, longest: Lengths) -> int:
        """Return how many different sequences the sweep has."""
        return len(self.query_range(longest)) * len(self.context_range(longest))

    def sequences(self, longest: Lengths) -> int:
        """Return about how many sequences the calls have in all. Shapes repeat to fill a call."""
        return max(self.shapes(longest), sum(self.batch_range))

    def calls(self, longest: Lengths) -> Iterator[Seqs]:
        """Yield the lengths of each call, until every shape and every size of batch has come."""
        queries, sizes = self.query_range(longest), self.batch_range
        shapes = cycle((q, q + c) for c in self.context_range(longest) for q in queries)
        left = self.shapes(longest)
        for number in count():
            if left <= 0 and number >= len(sizes):
                return
            size = sizes[number % len(sizes)]
            yield tuple(islice(shapes, size))
            left -= size

    def covering(self, longest: Lengths) -> Lengths:
        """Return the one prefill that has a query at each position where the sweep has one."""
        keys = longest[1]
        return keys - self.context_range(longest)[0], keys

    def longest_of_each_length(self, longest: Lengths) -> list[Lengths]:
        """Return, for each number of keys in turn, the sequence that has the most queries."""
        queries, least_context = self.query_range(longest), self.context_range(longest)[0]
        lengths = range(queries[0] + least_context, longest[1] + 1)
        return [(min(queries[-1], keys - least_context), keys) for keys in lengths]

    def non_causal_scores(self, longest: Lengths) -> int:
        """Return how many scores the oracle computes for each head under a non-causal mask."""
        return sum(queries * keys for queries, keys in self.longest_of_each_length(longest))

    def smaller(self, longest: Lengths) -> Iterator[tuple["Sweep", Lengths]]:
        """Yield each half of each range, and then smaller batches, with the longest sequence."""
        queries, keys = longest
        if half := len(span := self.context_range(longest)) // 2:
            yield replace(self, contexts=len(span) - half), (queries, keys - half)
            yield replace(self, contexts=half), longest
        if half := len(span := self.query_range(longest)) // 2:
            yield replace(self, queries=len(span) - half), (queries - half, keys - half)
            yield replace(self, queries=half), longest
        if half := len(span := self.batch_range) // 2:
            yield replace(self, batch=self.batch - half, batches=len(span) - half), longest
            yield replace(self, batches=half), longest
        for batch in smaller_values(self.batch) if len(span) == 1 else ():
            yield replace(self, batch=batch, batches=1), longest

    def words(self, longest: Lengths) -> str:
        queries, contexts = _words(self.query_range(longest)), _words(self.context_range(longest))
        return f"a sweep of queries {queries}, context {contexts}, batch {_words(self.batch_range)}"


def _ending_at(last: int, extent: int, least: int) -> range:
    return range(max(least, last - extent + 1), last + 1)


def _words(span: range) -> str:
    return f"{span.start:,} to {span.stop - 1:,}" if len(span) > 1 else f"{span.start:,}"
