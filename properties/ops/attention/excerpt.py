"""An excerpt names the part of a captured step that a case stands for. Shrinking cuts it down."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, Self

import msgspec

from kvgate.core.ladder import with_a_part_cut

Ranges = tuple[tuple[int, int], ...]  # They ascend, and each is [start, stop).


def indices(ranges: Ranges) -> tuple[int, ...]:
    return tuple(index for start, stop in ranges for index in range(start, stop))


def ranges_of(kept: Iterable[int]) -> Ranges:
    runs = (list(run) for _, run in groupby(enumerate(kept), key=lambda each: each[1] - each[0]))
    return tuple((run[0][1], run[-1][1] + 1) for run in runs)


def _count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


class Tokens(NamedTuple):
    """The queries and the keys that an excerpt keeps of one sequence."""

    seq: int
    queries: Ranges
    keys: Ranges


class Excerpt(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    file: str
    head_sizes: tuple[int, int]  # of K and V
    kv_heads: tuple[int, ...]
    group: tuple[int, ...]  # the query heads that are kept within each KV head's group
    sequences: tuple[Tokens, ...]

    def shapes(self) -> dict[str, Any]:
        """Return the fields of a case that follow from the excerpt."""
        return {
            "head_size": self.head_sizes[0],
            "value_size": None if self.head_sizes[0] == self.head_sizes[1] else self.head_sizes[1],
            "kv_heads": len(self.kv_heads),
            "gqa_ratio": len(self.group),
            "seqs": tuple((_count(each.queries), _count(each.keys)) for each in self.sequences),
        }

    def words(self) -> str:
        """Say which tokens and heads of the capture are kept."""
        parts = [
            f"sequence {kept.seq}: queries {_listed(kept.queries)}; keys {_listed(kept.keys)}"
            for kept in self.sequences[:4]
        ]
        kv_heads, group = list(self.kv_heads), list(self.group)
        parts.append(f"KV heads {kv_heads}, and of each one's query heads {group}")
        return f"in the capture these are {'; '.join(parts)}"

    def smaller(self, self_attention: bool) -> Iterator[Self]:
        """Yield excerpts with fewer sequences, heads, queries or keys, in that order."""
        for name in ("sequences", "kv_heads", "group"):
            for kept in with_a_part_cut(getattr(self, name)):
                yield msgspec.structs.replace(self, **{name: kept})
        for index, tokens in enumerate(self.sequences):
            for fewer in _fewer_tokens(tokens, self_attention):
                sequences = (*self.sequences[:index], fewer, *self.sequences[index + 1 :])
                yield msgspec.structs.replace(self, sequences=sequences)


def _listed(ranges: Ranges) -> str:
    shown = [f"{a}" if b == a + 1 else f"{a}-{b - 1}" for a, b in ranges[:6] if b > a]
    return ", ".join([*shown, "..."] if len(ranges) > 6 else shown) or "none"


def _fewer_tokens(tokens: Tokens, self_attention: bool) -> Iterator[Tokens]:
    """Yield fewer queries or keys. In self-attention, a query is cut along with its own key."""
    queries, keys = indices(tokens.queries), indices(tokens.keys)
    aligned = self_attention and len(keys) >= len(queries)
    context = keys[: len(keys) - len(queries)] if aligned else keys
    own = dict(zip(queries, keys[len(context) :], strict=False))
    for kept in with_a_part_cut(queries):
        kept_keys = (*context, *(own[query] for query in kept if aligned))
        yield Tokens(tokens.seq, ranges_of(kept), ranges_of(kept_keys))
        if aligned and kept == queries[-len(kept) :]:  # The cut queries' keys may stay as context.
            yield tokens._replace(queries=ranges_of(kept))
    for kept in with_a_part_cut(context):
        yield tokens._replace(keys=ranges_of((*kept, *own.values())))
    if len(context) == 1 and own:
        yield tokens._replace(keys=ranges_of(own.values()))
