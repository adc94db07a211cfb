"""The sizes of a case that a kernel may compare with a threshold, and how to change each alone."""

from functools import lru_cache
from typing import TypeVar

from kvgate.properties.spec.case import MAX_SEQS, BaseCase

C = TypeVar("C", bound=BaseCase)


def of_the_step(case: BaseCase) -> dict[str, int]:
    """Return the sizes that change from step to step, and so need no new kernel."""
    found = {
        "sequences": len(case.seqs),
        "most keys": case.max_seq_len,
        "most queries": case.max_query_len,
        "fewest keys": min(keys for _, keys in case.seqs),
        "fewest queries": min(queries for queries, _ in case.seqs),
    }
    if len(set(case.seqs)) == 1:  # A launcher may have a path that only equal sequences take.
        found["equal sequences"] = len(case.seqs)
        found["equal queries"], found["equal keys"] = case.seqs[0]
    return found


@lru_cache(maxsize=4096)
def sizes(case: BaseCase) -> dict[str, int]:
    """Return the sizes of the step and of the layer. The caller must not change the result."""
    fields = {name: getattr(case, name) for name in (*case.VALUES, *case.OTHER_SIZES)}
    return of_the_step(case) | {name: size for name, size in fields.items() if type(size) is int}


def resized(case: C, name: str, size: int) -> C:
    """Return the case with one size changed. Raise a ValueError if no case can have that size."""
    if size < 1 or (name.endswith("sequences") and size > MAX_SEQS):
        raise ValueError(f"{name} cannot be {size}")
    if name not in of_the_step(case):
        return case.but(**{name: size})
    seqs = sorted(case.seqs, key=lambda seq: -seq[1])
    if name == "equal sequences":
        return case.but(seqs=seqs[:1] * size)
    if name == "sequences":  # The longest are kept, and new ones are like the shortest, but short.
        queries, keys = seqs[-1]
        short = (queries, keys) if len(seqs) > 1 else (1, min(keys, 9) if case.page_length else 1)
        return case.but(seqs=[*seqs, *[short] * size][:size])

    is_most, counts_keys = name.startswith("most"), name.endswith("keys")
    old = [keys if counts_keys else queries for queries, keys in seqs]
    new = [min(x, size) if is_most else max(x, size) for x in old]
    if name.startswith("equal"):
        new = [size] * len(old)
    new[old.index(max(old) if is_most else min(old))] = size
    change = _with_keys if counts_keys else _with_queries
    return case.but(seqs=[change(case, *seq, x) for seq, x in zip(seqs, new, strict=True)])


def _with_keys(case: BaseCase, queries: int, keys: int, new: int) -> tuple[int, int]:
    if _is_unpaged_encoder(case):
        return new, new
    return min(queries, new) if case.queries_are_keys else queries, new


def _with_queries(case: BaseCase, queries: int, keys: int, new: int) -> tuple[int, int]:
    if _is_unpaged_encoder(case):
        return new, new
    return new, keys - queries + new if case.queries_are_keys else keys


def _is_unpaged_encoder(case: BaseCase) -> bool:
    """Return whether each sequence must have as many keys as queries."""
    return not (case.queries_are_keys or case.page_length)
