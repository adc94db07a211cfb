"""A case of a merge. Its sequences say which rows of each state have no keys."""

from collections.abc import Iterator
from typing import Annotated, Self

from msgspec import Meta

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.spec.shrinking import Simplest, Trait, with_defaults


class MergeCase(Case):
    PROPERTIES = {
        "merge_states": "two attention states are weighed by their LSE",
        "merge_ranks": "the states of all ranks, weighed by their LSE, equal the whole",
    }

    merged_ranks: Annotated[int, Meta(ge=1, le=64)] = 2
    base_2: bool = False  # The LSEs that merge_ranks is given, and returns, are in base 2.
    context_first: bool = False  # In merge_states, state A of sequence 0 is over its context.

    def with_turn(self, turn: int) -> Self:
        context_first = self.property == "merge_states" and turn % 2 == 1
        return super().with_turn(turn).but(context_first=context_first)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.property == "merge_states" and (self.base_2 or self.merged_ranks != 2):
            yield "property must be merge_ranks for merged_ranks and base_2"
        if self.property == "merge_ranks" and self.cp_ranks not in (1, self.merged_ranks):
            yield "merged_ranks must equal cp_ranks"

    def layer_words(self) -> list[str]:
        words = super().layer_words()
        if self.property == "merge_ranks":
            words.append(f"{self.merged_ranks} ranks{' in base 2' if self.base_2 else ''}")
        return words

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        yield Trait("base_2", "with natural LSEs", self.but(base_2=False))
        yield Trait("merged_ranks", "with two ranks", self.but(merged_ranks=2))
        yield from super().traits(simplest)
        yield from with_defaults(self, ["context_first"], incidental=True)
